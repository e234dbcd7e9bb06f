//! Times and ages, as people type them.

use std::time::{Duration, SystemTime};

use jiff::civil::DateTime;
use jiff::fmt::friendly::SpanParser;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SpanRelativeTo, Timestamp};

const TIME_FORMS: &str = "type a local time like '2026-03-01 14:05:30', one with its offset like \
                          2026-03-01T14:05:30Z, or an age like '10m ago'";
const AGE_FORMS: &str = "type a number with its unit, like 90s, 10m, 12h, 7d, 1w or '1d 12h'";

/// RFC 3339, a local `2026-03-01 14:05[:30[.123]]`, or `10m ago`.
pub(crate) fn parse_time(text: &str) -> Result<SystemTime, String> {
    let zone = match TimeZone::try_system() {
        // A machine with no zone set keeps UTC, but a misspelt one must not pass for that.
        Err(_) if std::env::var_os("TZ").is_none() => Some(TimeZone::UTC),
        zone => zone.ok(),
    };
    let time = time_in(text, zone.as_ref(), Timestamp::now())?;
    SystemTime::try_from(time).map_err(|_| "that is outside this system's range of times".into())
}

fn time_in(text: &str, zone: Option<&TimeZone>, now: Timestamp) -> Result<Timestamp, String> {
    let text = text.trim();
    if let Some(age) = text.strip_suffix(" ago") {
        return now.checked_sub(parse_age(age)?).map_err(|_| "that is too long ago".into());
    }
    // jiff would take a bare date for its midnight, and would ignore a zone in brackets.
    if !text.contains(':') || text.contains('[') {
        return Err(TIME_FORMS.into());
    }
    if let Ok(time) = text.parse() {
        return Ok(time);
    }
    let local: DateTime = text.parse().map_err(|_| format!("no such time; {TIME_FORMS}"))?;
    let zone = zone
        .ok_or_else(|| format!("TZ names no known time zone; mend it, or type {local}Z for UTC"))?;
    let spelled = |offset: Offset| match offset.to_timestamp(local) {
        Ok(time) => time.display_with_offset(offset).to_string(),
        Err(_) => format!("{local}{offset}"),
    };
    match zone.to_ambiguous_timestamp(local).offset() {
        AmbiguousOffset::Unambiguous { offset } => {
            offset.to_timestamp(local).map_err(|_| format!("no such time; {TIME_FORMS}"))
        }
        AmbiguousOffset::Fold { before, after } => Err(format!(
            "the clocks went back, so that time came twice; type {} for the first or {} for the second",
            spelled(before),
            spelled(after)
        )),
        AmbiguousOffset::Gap { before, after } => Err(format!(
            "the clocks went forward over that time; type one with its offset, like {} or {}",
            spelled(after),
            spelled(before)
        )),
    }
}

/// `7d`, `12h`, `90s`, `1w` or `1d 12h`. A day is 24 hours.
pub(crate) fn parse_age(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let span = SpanParser::new().parse_span(text).map_err(|_| AGE_FORMS)?;
    if span.get_years() != 0 || span.get_months() != 0 {
        return Err("months and years vary in length; type days, like 30d".into());
    }
    let age = span.to_duration(SpanRelativeTo::days_are_24_hours()).map_err(|_| AGE_FORMS)?;
    Duration::try_from(age).map_err(|_| format!("an age has no minus and no 'ago'; {AGE_FORMS}"))
}

/// RFC 3339, in UTC.
pub(crate) fn format_time(time: SystemTime) -> String {
    Timestamp::try_from(time).map_or_else(|error| error.to_string(), |time| format!("{time:.6}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn in_berlin(text: &str) -> Result<String, String> {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2026-03-29T12:00:00Z".parse().unwrap();
        time_in(text, Some(&zone), now).map(|time| time.to_string())
    }

    #[test]
    fn each_form_of_time_is_read() {
        for (text, expected) in [
            ("2026-03-01T14:05:30Z", "2026-03-01T14:05:30Z"),
            ("2026-03-01 14:05:30.5-05:00", "2026-03-01T19:05:30.5Z"),
            ("2026-03-01 14:05", "2026-03-01T13:05:00Z"),
            ("2026-07-01T14:05:30", "2026-07-01T12:05:30Z"),
            (" 2026-03-01 14:05:30.123\n", "2026-03-01T13:05:30.123Z"),
            ("10m ago", "2026-03-29T11:50:00Z"),
            // The clocks changed in between.
            ("1d ago", "2026-03-28T12:00:00Z"),
        ] {
            assert_eq!(in_berlin(text).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn a_doubtful_time_is_refused_with_what_to_type() {
        for (text, advice) in [
            ("2026-10-25 02:30", "2026-10-25T02:30:00+02:00 for the first"),
            ("2026-10-25 02:30", "2026-10-25T02:30:00+01:00 for the second"),
            ("2026-03-29 02:30", "went forward"),
            ("2026-03-01", TIME_FORMS),
            ("20260301", TIME_FORMS),
            ("1772373930", TIME_FORMS),
            ("14:05", TIME_FORMS),
            ("2026-02-30 14:05", TIME_FORMS),
            ("2026-03-01 14:05[Asia/Tokyo]", TIME_FORMS),
            ("2026-03-01 2:05 PM", TIME_FORMS),
            ("10m", TIME_FORMS),
            ("", TIME_FORMS),
            ("10 ago", AGE_FORMS),
            ("-10m ago", AGE_FORMS),
            ("7000000d ago", "too long ago"),
        ] {
            let error = in_berlin(text).unwrap_err();
            assert!(error.contains(advice), "{text}: {error}");
        }
    }

    #[test]
    fn an_unknown_zone_matters_only_to_a_local_time() {
        let without_zone = |text| time_in(text, None, Timestamp::UNIX_EPOCH);
        assert!(without_zone("2026-03-01 14:05").unwrap_err().contains("TZ"));
        assert_eq!(without_zone("1970-01-01T00:00:00Z"), Ok(Timestamp::UNIX_EPOCH));
        assert_eq!(
            parse_time("1970-01-01T00:00:01Z"),
            Ok(SystemTime::UNIX_EPOCH + Duration::from_secs(1))
        );
    }

    #[test]
    fn ages_have_units_of_fixed_length() {
        for (text, seconds) in [
            ("90s", 90),
            ("10m", 600),
            ("12h", 43_200),
            ("7d", 604_800),
            ("1w", 604_800),
            ("1d 12h", 129_600),
            ("2 days", 172_800),
            ("0s", 0),
        ] {
            assert_eq!(parse_age(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        for text in ["", "7", "0", "1mo", "1M", "1y", "-1d", "1d ago", "99999999999999999999d"] {
            assert!(parse_age(text).unwrap_err().contains("type "), "{text}");
        }
    }
}
