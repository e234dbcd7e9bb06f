//! Dates and times as applications store them in SQLite: text in the spellings of its date functions, and numbers.

use std::ops::Range;

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time, date};
use mvcc_log_cdc::Value;

/// SQLite's `auto` modifier takes these for Julian days.
const JULIAN_DAYS: Range<f64> = 0.0..5_373_484.5;
/// The years 1900 to 2199.
const LIKELY_JULIAN_DAYS: Range<f64> = 2_415_020.5..2_524_593.5;
const JULIAN_DAY_OF_1970: f64 = 2_440_587.5;
/// The years 1 to 9999. A number outside them cannot be seconds.
const POSSIBLE_SECONDS: Range<f64> = -62_135_596_800.0..253_402_300_800.0;
/// From 3 to 136 years before or after 1970. As milliseconds, these are all within 50 days of its start.
const LIKELY_SECONDS: Range<f64> = 1e8..4_294_967_296.0;
/// Seconds that stand for "never" or "for ever". As milliseconds they would be days of the 1960s and 1970s.
const SENTINEL_SECONDS: [f64; 4] =
    [-62_135_596_800.0, 9_999_999_999.0, 253_402_214_400.0, 253_402_300_799.0];
/// About 300 years. A larger number may be microseconds, or digits such as 20250102030405.
const LIKELY_MILLISECONDS: f64 = 1e13;
const MILLISECONDS_PER_DAY: f64 = 86_400_000.0;
/// SQLite's date for a time by itself.
const NO_DATE: Date = date(2000, 1, 1);

/// How a column's values are turned into moments.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::postgres) enum Reading {
    /// Nothing is cut off, and a number has to be likely in just one unit.
    Strict,
    /// What the type has no room for is cut off.
    Cut,
    /// Every number has this unit.
    In(Unit),
    /// As by SQLite's date functions, which guess and cut.
    Lenient,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::postgres) enum Unit {
    JulianDays,
    Seconds,
    Milliseconds,
    Microseconds,
    Nanoseconds,
}

/// What follows a type's name to choose its reading.
const SUFFIXES: [(&str, Reading); 6] = [
    ("cut", Reading::Cut),
    ("julian", Reading::In(Unit::JulianDays)),
    ("s", Reading::In(Unit::Seconds)),
    ("ms", Reading::In(Unit::Milliseconds)),
    ("us", Reading::In(Unit::Microseconds)),
    ("ns", Reading::In(Unit::Nanoseconds)),
];

impl Reading {
    pub(super) fn named(suffix: &str) -> Option<Self> {
        SUFFIXES.iter().find(|(name, _)| *name == suffix).map(|(_, reading)| *reading)
    }

    pub(super) fn suffix(self) -> Option<&'static str> {
        SUFFIXES.iter().find(|(_, reading)| *reading == self).map(|(name, _)| *name)
    }

    fn cuts_fractions(self) -> bool {
        matches!(self, Self::Cut | Self::Lenient | Self::In(Unit::Nanoseconds))
    }

    /// `None` if the number is about as likely in two units.
    fn unit_of(self, number: f64) -> Option<Unit> {
        // Prisma stores the first days of 1970 as whole days, which would pass for seconds.
        let is_whole_days = number % MILLISECONDS_PER_DAY == 0.0;
        Some(match self {
            Self::In(unit) => unit,
            _ if number == 0.0 || !POSSIBLE_SECONDS.contains(&number) => Unit::Milliseconds,
            Self::Lenient if JULIAN_DAYS.contains(&number) => Unit::JulianDays,
            Self::Lenient => Unit::Seconds,
            _ if LIKELY_JULIAN_DAYS.contains(&number) => Unit::JulianDays,
            _ if LIKELY_SECONDS.contains(&number.abs()) && !is_whole_days => Unit::Seconds,
            _ if number.abs() < LIKELY_SECONDS.end || SENTINEL_SECONDS.contains(&number) => {
                return None;
            }
            _ => Unit::Milliseconds,
        })
    }
}

/// The moment in UTC, if it is in the years 1 to 9999.
pub(super) fn read(value: Value<'_>, reading: Reading) -> Option<DateTime> {
    let moment = match (number(value), value) {
        (Some(number), _) => of_number(number, reading),
        (None, Value::Text(text)) if has_date(text) || reading == Reading::Lenient => {
            of_text(text, reading)
        }
        _ => None,
    };
    moment.filter(|moment| moment.year() >= 1)
}

pub(super) fn read_date(value: Value<'_>, reading: Reading) -> Option<Date> {
    let moment = read(value, reading)?;
    (moment.time() == Time::midnight() || reading == Reading::Cut).then(|| moment.date())
}

/// A time of day without a date. One with an offset is converted to UTC.
pub(super) fn read_time(value: Value<'_>, reading: Reading) -> Option<Time> {
    match value {
        // The end of a day would come out as its start.
        Value::Text(text) if text.starts_with(b"24") && reading != Reading::Lenient => None,
        Value::Text(text) if !has_date(text) => Some(of_text(text, reading)?.time()),
        _ => None,
    }
}

/// The unit in which a number is read, if it could be a moment in another one too.
pub(super) fn guessed_unit(value: Value<'_>, reading: Reading) -> Option<Unit> {
    let number = number(value)?.as_real();
    let is_certain = matches!(reading, Reading::In(_))
        || number == 0.0
        || (!POSSIBLE_SECONDS.contains(&number) && number.abs() < LIKELY_MILLISECONDS);
    reading.unit_of(number).filter(|_| !is_certain)
}

pub(super) fn is_number(value: Value<'_>) -> bool {
    number(value).is_some()
}

fn has_date(text: &[u8]) -> bool {
    text.get(4) == Some(&b'-')
}

#[derive(Clone, Copy)]
enum Number {
    Whole(i64),
    Real(f64),
}

impl Number {
    fn as_real(self) -> f64 {
        match self {
            Self::Whole(whole) => whole as f64,
            Self::Real(real) => real,
        }
    }
}

fn number(value: Value<'_>) -> Option<Number> {
    let number = match value {
        Value::Integer(whole) => Number::Whole(whole),
        Value::Real(real) => Number::Real(real),
        Value::Text(text) if !has_date(text) => {
            let text = str::from_utf8(text).ok()?.trim();
            text.parse().map(Number::Whole).or_else(|_| text.parse().map(Number::Real)).ok()?
        }
        _ => return None,
    };
    number.as_real().is_finite().then_some(number)
}

fn of_number(number: Number, reading: Reading) -> Option<DateTime> {
    let times = |factor: i64| match number {
        Number::Whole(whole) => whole.checked_mul(factor),
        // A real holds a present moment only to some tenths of a microsecond.
        Number::Real(real) => Some((real * factor as f64).round() as i64),
    };
    let microseconds = match reading.unit_of(number.as_real())? {
        // A real holds a Julian day only to some tens of microseconds.
        Unit::JulianDays => {
            let days = number.as_real() - JULIAN_DAY_OF_1970;
            ((days * MILLISECONDS_PER_DAY).round() * 1000.0) as i64
        }
        Unit::Seconds => times(1_000_000)?,
        Unit::Milliseconds => times(1000)?,
        Unit::Microseconds => times(1)?,
        Unit::Nanoseconds => match number {
            Number::Whole(whole) => whole.div_euclid(1000),
            Number::Real(real) => (real / 1000.0).floor() as i64,
        },
    };
    DateTime::from(date(1970, 1, 1)).checked_add(SignedDuration::from_micros(microseconds)).ok()
}

fn of_text(text: &[u8], reading: Reading) -> Option<DateTime> {
    let mut rest = Rest(text.trim_ascii_end());
    let (mut month_start, mut seconds) = (NO_DATE, 0);
    if has_date(text) {
        let year = rest.digits(4, 9999)?;
        let month = rest.after(b"-")?.digits(2, 12)?;
        month_start = Date::new(year as i16, month as i8, 1).ok()?;
        // To SQLite, the 31st of a shorter month is a day of the next.
        let days = if reading == Reading::Lenient { 31 } else { month_start.days_in_month() };
        let day = rest.after(b"-")?.digits(2, days.into()).filter(|&day| day > 0)?;
        seconds = (day - 1) * 86_400;
        while rest.after(b" \tT").is_some() {}
        if rest.0.is_empty() {
            return DateTime::from(month_start)
                .checked_add(SignedDuration::from_secs(seconds))
                .ok();
        }
    }
    seconds += rest.digits(2, 24)? * 3600 + rest.after(b":")?.digits(2, 59)? * 60;
    let mut microseconds = 0;
    if rest.after(b":").is_some() {
        seconds += rest.digits(2, 59)?;
        if rest.after(b".").is_some() {
            microseconds = rest.digits(1, 9)? * 100_000;
            let mut weight = 10_000;
            while let Some(digit) = rest.digits(1, 9) {
                if weight == 0 && digit != 0 && !reading.cuts_fractions() {
                    return None;
                }
                (microseconds, weight) = (microseconds + digit * weight, weight / 10);
            }
        }
    }
    seconds -= rest.offset()?;
    let since = SignedDuration::from_micros(seconds * 1_000_000 + microseconds);
    DateTime::from(month_start).checked_add(since).ok().filter(|_| rest.0.is_empty())
}

/// The text that is not read yet.
struct Rest<'a>(&'a [u8]);

impl Rest<'_> {
    fn digits(&mut self, count: usize, highest: i64) -> Option<i64> {
        let (digits, rest) = self.0.split_at_checked(count)?;
        let add = |sum, &digit: &u8| Some(sum * 10 + i64::from(char::from(digit).to_digit(10)?));
        let number = digits.iter().try_fold(0, add).filter(|&number| number <= highest)?;
        self.0 = rest;
        Some(number)
    }

    fn after(&mut self, one_of: &[u8]) -> Option<&mut Self> {
        self.0 = self.0.split_first().filter(|(first, _)| one_of.contains(first))?.1;
        Some(self)
    }

    /// The zone's offset in seconds. PostgreSQL prints one without minutes, or with seconds, and `%z` has no colon.
    fn offset(&mut self) -> Option<i64> {
        self.0 = self.0.trim_ascii_start();
        let sign = if self.0.starts_with(b"-") { -1 } else { 1 };
        if self.0.is_empty() || self.after(b"Zz").is_some() {
            return Some(0);
        }
        let mut seconds = self.after(b"+-")?.digits(2, 15)? * 3600;
        for weight in [60, 1] {
            if self.after(b":").is_some() || !self.0.is_empty() {
                seconds += self.digits(2, 59)? * weight;
            }
        }
        Some(sign * seconds)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lenient_spellings_mean_what_they_do_to_sqlite() {
        let sqlite = rusqlite::Connection::open_in_memory().unwrap();
        let spellings = "2025-01-02|2025-01-02 03:04|2025-01-02T03:04:05|2025-01-02  03:04:05.678|2025-01-02T03:04:05.6Z|\
            2025-01-02 03:04:05 -08:30 |2024-12-31 23:30+14:00|2025-02-31 10:00Z|2025-01-02 24:00+01:00|03:04|03:04:05.25+01:00|\
            2460677.5|2460677.627836|1735787045|1735787045.5|-86400|0001-01-01|9999-12-31 23:59:59.999|\
            |2025-13-01|2025-01-00|2025-1-2|2025-01-02 3:04|2025-01-02 03:60|2025-01-02 03:04:05.|2025-01-02 03:04 UTC|\
            02/01/2025|yesterday|infinity|nan|2025-01-02x";
        for text in spellings.split('|') {
            let ask = "SELECT strftime('%Y-%m-%dT%H:%M:%f', ?, 'auto')";
            let expected: Option<String> = sqlite.query_row(ask, [text], |row| row.get(0)).unwrap();
            let found = read(Value::Text(text.as_bytes()), Reading::Lenient)
                .map(|moment| format!("{moment:.3}"));
            assert_eq!(found, expected, "{text:?}");
        }
    }

    #[test]
    fn a_moment_is_right_or_refused_and_a_guess_is_known_as_one() {
        use Unit::{JulianDays, Milliseconds, Seconds};
        for (text, suffix, expected, guess) in [
            ("1735787045123", "", "2025-01-02T03:04:05.123", None),
            ("-2208988800000", "", "1900-01-01T00:00:00", None),
            ("0", "", "1970-01-01T00:00:00", None),
            ("44582400000", "", "1971-06-01T00:00:00", Some(Milliseconds)),
            ("253402300799999", "", "9999-12-31T23:59:59.999", Some(Milliseconds)),
            ("1735787045.5", "", "2025-01-02T03:04:05.5", Some(Seconds)),
            ("2460677.5", "", "2025-01-02T00:00:00", Some(JulianDays)),
            ("2025", "", "", None),
            ("20250102", "", "", None),
            ("864000000", "", "", None),
            ("253402300799", "", "", None),
            ("1735787045123456", "", "", None),
            ("864000000", "ms", "1970-01-11T00:00:00", None),
            ("253402300799", "s", "9999-12-31T23:59:59", None),
            ("9223372036854775807", "s", "", None),
            ("1735787045123457", "us", "2025-01-02T03:04:05.123457", None),
            ("1735787045123456999", "ns", "2025-01-02T03:04:05.123456", None),
            ("1900-01-01 00:00:00 +00:00", "", "1900-01-01T00:00:00", None),
            ("2025-01-02 03:04+0130", "", "2025-01-02T01:34:00", None),
            ("2025-01-02 03:04:05.1234560", "", "2025-01-02T03:04:05.123456", None),
            ("2025-01-02 03:04:05.1234567", "", "", None),
            ("2025-01-02 03:04:05.1234567", "cut", "2025-01-02T03:04:05.123456", None),
            ("2025-02-29", "", "", None),
            ("03:04", "", "", None),
        ] {
            let (value, reading) =
                (Value::Text(text.as_bytes()), Reading::named(suffix).unwrap_or(Reading::Strict));
            let found = read(value, reading);
            assert_eq!(found.map(|at| at.to_string()).unwrap_or_default(), expected, "{text}");
            assert_eq!(found.and(guessed_unit(value, reading)), guess, "{text}");
        }
    }
}
