//! Times and ages, as people type them.

use std::time::{Duration, SystemTime};

use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::friendly::SpanParser;
use jiff::fmt::temporal::DateTimeParser;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SpanRelativeTo, Timestamp};

const TIME_FORMS: &str = "type a time like '2026-03-01 14:05:30', 2026-03-01, 9:05 or yesterday, \
                          with a zone like UTC, +01:00 or Europe/Berlin if it is not local; or an age like '10m ago'";
const AGE_FORMS: &str = "type a number with its unit, like 90s, 10m, 12h, 7d, 1w or '1d 12h'";
/// The longest abbreviation of a zone, such as `CEST`.
const MAX_ABBREVIATION_LEN: usize = 4;

/// `now`, `10m ago`, or a day, a time of day or both, with a zone unless it is local. A day alone is its start.
pub(crate) fn parse_time(text: &str) -> Result<SystemTime, String> {
    let zone = match TimeZone::try_system() {
        // A machine with no zone set keeps UTC, but a misspelt one must not pass for that.
        Err(_) if std::env::var_os("TZ").is_none() => Some(TimeZone::UTC),
        zone => zone.ok(),
    };
    let time = time_in(text, zone.as_ref(), Timestamp::now())?;
    SystemTime::try_from(time).map_err(|_| "that is outside this system's range of times".into())
}

fn time_in(text: &str, local: Option<&TimeZone>, now: Timestamp) -> Result<Timestamp, String> {
    // Only a time with its offset is a timestamp, and jiff would ignore a zone in brackets after that.
    if let (true, Ok(time)) = (text.contains(':') && !text.contains('['), text.trim().parse()) {
        return Ok(time);
    }
    let words: Vec<_> = text.split_whitespace().collect();
    match words[..] {
        [word] if word.eq_ignore_ascii_case("now") => return Ok(now),
        [ref age @ .., word] if word.eq_ignore_ascii_case("ago") => {
            let age = parse_age(&age.join(" "))?;
            return now.checked_sub(age).map_err(|_| "that is too long ago".into());
        }
        _ => {}
    }
    let text = words.join(" ").to_ascii_lowercase();
    let Parts { day, clock, offset, zone_name } = Parts::of(&text);
    if day.is_empty() && clock.is_empty() {
        return Err(TIME_FORMS.into());
    }
    let date = (!["", "today", "yesterday"].contains(&day)).then(|| parse_date(day)).transpose()?;
    let time = (!clock.is_empty()).then(|| parse_clock(clock)).transpose()?;
    let (offset, named) = (parse_zone(offset)?, parse_zone(zone_name)?);
    let zone = offset.as_ref().or(named.as_ref()).or(local);
    let zone = zone.ok_or("TZ names no known time zone; mend it, or add a zone such as UTC")?;
    let today = zone.to_datetime(now).date();
    let default = if day == "yesterday" { today.yesterday().map_err(no_such_time)? } else { today };
    let date = date.unwrap_or(default);
    let instant = match time {
        Some(time) => only_instant(date.to_datetime(time), zone)?,
        // Where the clocks change at midnight, this is the day's first moment all the same.
        None => zone.to_timestamp(date.into()).map_err(no_such_time)?,
    };
    if named.as_ref().is_some_and(|named| named.to_offset(instant) != zone.to_offset(instant)) {
        return Err("that zone had another offset then; type only one of the two".into());
    }
    if day.is_empty() && instant > now {
        return Err(format!(
            "that time is still to come today; type 'yesterday {clock}', or add the date"
        ));
    }
    Ok(instant)
}

fn no_such_time(_: jiff::Error) -> String {
    format!("no such time; {TIME_FORMS}")
}

/// The parts of a time in lower case. Any of them may be empty.
struct Parts<'a> {
    day: &'a str,
    clock: &'a str,
    offset: &'a str,
    zone_name: &'a str,
}

impl<'a> Parts<'a> {
    fn of(text: &'a str) -> Self {
        let is_name =
            |word: &str| word.starts_with(char::is_alphabetic) && !["am", "pm"].contains(&word);
        let in_brackets = text.strip_suffix(']').and_then(|rest| rest.split_once('['));
        let last_word = text.rsplit_once(' ').filter(|(_, word)| is_name(word));
        let (text, zone_name) = in_brackets.or(last_word).unwrap_or((text, ""));
        let separators: &[char] = if is_name(text) { &[' '] } else { &[' ', 't'] };
        let (day, rest) = match text.split_once(separators).unwrap_or((text, "")) {
            (first, _) if first.contains(':') || parse_clock(text).is_ok() => ("", text),
            parts => parts,
        };
        let (clock, offset) = rest.split_at(rest.find(['z', '+', '-']).unwrap_or(rest.len()));
        Self { day, clock: clock.trim(), offset: offset.trim(), zone_name }
    }
}

fn parse_date(text: &str) -> Result<Date, String> {
    let numbers: Vec<_> = text.split(['-', '/', '.']).collect();
    match numbers[..] {
        [year, _, _] if year.len() == 4 => {
            Date::strptime("%Y-%m-%d", numbers.join("-")).map_err(no_such_time)
        }
        [_, _, _] => {
            Err("countries order day and month differently; type the year first, like 2026-03-01"
                .into())
        }
        _ => Err(TIME_FORMS.into()),
    }
}

fn parse_clock(text: &str) -> Result<Time, String> {
    let forms = ["%H:%M", "%H:%M:%S%.f", "%I:%M %p", "%I:%M:%S%.f %p", "%I %p"];
    // 9:5 may be five past nine, or a slip for 9:50.
    let has_two_digits = |rest: &str| rest.bytes().take_while(u8::is_ascii_digit).count() == 2;
    let is_whole = text.split(':').skip(1).all(has_two_digits);
    let time = forms.iter().find_map(|form| Time::strptime(form, text.replace(',', ".")).ok());
    time.filter(|_| is_whole).ok_or_else(|| format!("no such time; {TIME_FORMS}"))
}

/// `None` for an empty text.
fn parse_zone(text: &str) -> Result<Option<TimeZone>, String> {
    let advice = "type UTC, an offset like -06:00, or a name like America/Chicago";
    let is_abbreviation =
        text.len() <= MAX_ABBREVIATION_LEN && text.bytes().all(|byte| byte.is_ascii_alphabetic());
    match text {
        "" => Ok(None),
        "z" | "utc" | "gmt" => Ok(Some(TimeZone::UTC)),
        _ if is_abbreviation => {
            Err(format!("an abbreviation can stand for several zones; {advice}"))
        }
        _ => match DateTimeParser::new().parse_time_zone(text) {
            // A POSIX rule such as UTC+2 counts westwards, against what most people mean.
            Ok(zone) if zone.iana_name().is_some() || text.starts_with(['+', '-']) => {
                Ok(Some(zone))
            }
            _ => Err(format!("this machine knows no such zone; {advice}")),
        },
    }
}

/// The moment at which the zone's clocks showed `local`, if there is exactly one.
fn only_instant(local: DateTime, zone: &TimeZone) -> Result<Timestamp, String> {
    let spelled = |offset: Offset| match offset.to_timestamp(local) {
        Ok(time) => time.display_with_offset(offset).to_string(),
        Err(_) => format!("{local}{offset}"),
    };
    match zone.to_ambiguous_timestamp(local).offset() {
        AmbiguousOffset::Unambiguous { offset } => offset.to_timestamp(local).map_err(no_such_time),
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
    if text.split(|letter: char| !letter.is_alphabetic()).any(|unit| unit == "M") {
        return Err("M can mean minutes or months; type m for minutes, or days like 30d".into());
    }
    let text = text.trim().to_ascii_lowercase();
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
            ("2026-03-01", "2026-02-28T23:00:00Z"),
            ("2026/3/1 9:05", "2026-03-01T08:05:00Z"),
            ("2026-03-01t14:05z", "2026-03-01T14:05:00Z"),
            ("2026-03-01 14:05 utc", "2026-03-01T14:05:00Z"),
            ("2026-03-01 UTC", "2026-03-01T00:00:00Z"),
            ("2026-03-01 9:05:30.5 +0530", "2026-03-01T03:35:30.5Z"),
            ("2026-03-01 14:05:30 +0000 UTC", "2026-03-01T14:05:30Z"),
            ("2026-03-01 14:05 asia/tokyo", "2026-03-01T05:05:00Z"),
            ("2026-03-01 14:05[Asia/Tokyo]", "2026-03-01T05:05:00Z"),
            ("2026-10-25T02:30+01:00[Europe/Berlin]", "2026-10-25T01:30:00Z"),
            ("2026-03-01 2:05\u{202f}PM", "2026-03-01T13:05:00Z"),
            ("2026-03-01 12:05am", "2026-02-28T23:05:00Z"),
            // That day began at one o'clock.
            ("2018-11-04 America/Sao_Paulo", "2018-11-04T03:00:00Z"),
            ("9:05", "2026-03-29T07:05:00Z"),
            ("9 am", "2026-03-29T07:00:00Z"),
            ("9:05Z", "2026-03-29T09:05:00Z"),
            // It is the next day there already.
            ("0:30 Pacific/Auckland", "2026-03-29T11:30:00Z"),
            ("NOW", "2026-03-29T12:00:00Z"),
            ("today", "2026-03-28T23:00:00Z"),
            ("Yesterday", "2026-03-27T23:00:00Z"),
            ("yesterday 23:15 UTC", "2026-03-28T23:15:00Z"),
            ("7D AGO", "2026-03-22T12:00:00Z"),
            ("5 MIN Ago", "2026-03-29T11:55:00Z"),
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
            ("2:30", "went forward"),
            ("2026-11-01 1:30 America/Chicago", "came twice"),
            ("01/02/2024", "year first"),
            ("1.2.24 9:05", "year first"),
            ("24-01-02", "year first"),
            ("2026-03-01 14:05 CST", "abbreviation"),
            ("2026-07-01 14:05 EST", "abbreviation"),
            ("2026-03-01 14:05 UTC+2", "no such zone"),
            ("2026-03-01 14:05 Mars/Olympus", "no such zone"),
            ("2026-03-01T14:05+02:00[Asia/Tokyo]", "another offset"),
            ("5M ago", "minutes or months"),
            ("9:5", TIME_FORMS),
            ("2026-03-01 9", TIME_FORMS),
            ("2026-03", TIME_FORMS),
            ("tomorrow", TIME_FORMS),
            ("20260301", TIME_FORMS),
            ("1772373930", TIME_FORMS),
            ("14:05", "yesterday 14:05"),
            ("2026-02-30 14:05", TIME_FORMS),
            ("2026-03-01 14:05 PM", TIME_FORMS),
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
