//! Dates and times in the spellings that SQLite's own functions take, to the microsecond.

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, date};
use mvcc_log_cdc::Value;

/// SQLite's `auto` modifier takes these for Julian days, and other numbers for seconds since 1970.
const JULIAN_DAYS: std::ops::Range<f64> = 0.0..5_373_484.5;
const JULIAN_DAY_OF_1970: f64 = 2_440_587.5;
/// SQLite's date for a time by itself.
const NO_DATE: Date = date(2000, 1, 1);

/// The moment in UTC, if it is in the years 1 to 9999.
pub(super) fn read(value: Value<'_>) -> Option<DateTime> {
    let moment = match value {
        Value::Integer(integer) => of_number(integer as f64),
        Value::Real(real) => of_number(real),
        Value::Text(text) => {
            of_text(text).or_else(|| of_number(str::from_utf8(text).ok()?.trim().parse().ok()?))
        }
        Value::Null | Value::Blob(_) => None,
    };
    moment.filter(|moment| moment.year() >= 1)
}

fn of_number(number: f64) -> Option<DateTime> {
    // A real holds a Julian day only to some tens of microseconds.
    let microseconds = if JULIAN_DAYS.contains(&number) {
        ((number - JULIAN_DAY_OF_1970) * 86_400_000.0).round() * 1000.0
    } else {
        (number * 1e6).round()
    };
    let since = SignedDuration::from_micros(microseconds as i64);
    DateTime::from(date(1970, 1, 1)).checked_add(since).ok().filter(|_| number.is_finite())
}

fn of_text(text: &[u8]) -> Option<DateTime> {
    let mut rest = Rest(text.trim_ascii_end());
    let (mut month_start, mut seconds) = (NO_DATE, 0);
    if text.get(4) == Some(&b'-') {
        let year = rest.digits(4, 9999)?;
        let month = rest.after(b"-")?.digits(2, 12)?;
        let day = rest.after(b"-")?.digits(2, 31).filter(|&day| day > 0)?;
        // As in SQLite, the 31st of a shorter month is a day of the next.
        month_start = Date::new(year as i16, month as i8, 1).ok()?;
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
    fn spellings_mean_what_they_do_to_sqlite() {
        let sqlite = rusqlite::Connection::open_in_memory().unwrap();
        let spellings = "2025-01-02|2025-01-02 03:04|2025-01-02T03:04:05|2025-01-02  03:04:05.678|2025-01-02T03:04:05.6Z|\
            2025-01-02 03:04:05 -08:30 |2024-12-31 23:30+14:00|2025-02-31 10:00Z|2025-01-02 24:00+01:00|03:04|03:04:05.25+01:00|\
            2460677.5|2460677.627836|1735787045|1735787045.5|-86400|0001-01-01|9999-12-31 23:59:59.999|\
            |2025-13-01|2025-01-00|2025-1-2|2025-01-02 3:04|2025-01-02 03:60|2025-01-02 03:04:05.|2025-01-02 03:04 UTC|\
            02/01/2025|1735787045000|yesterday|infinity|nan|2025-01-02x";
        for text in spellings.split('|') {
            let ask = "SELECT strftime('%Y-%m-%dT%H:%M:%f', ?, 'auto')";
            let expected: Option<String> = sqlite.query_row(ask, [text], |row| row.get(0)).unwrap();
            let found = read(Value::Text(text.as_bytes())).map(|moment| format!("{moment:.3}"));
            assert_eq!(found, expected, "{text:?}");
        }
        let [short, usual] =
            ["03:04+0130", "03:04+01:30"].map(|text| read(Value::Text(text.as_bytes())));
        assert_eq!(short.unwrap(), usual.unwrap());
        let finest = read(Value::Text(b"2025-01-02 03:04:05.1234567")).unwrap();
        assert_eq!(finest.to_string(), "2025-01-02T03:04:05.123456");
    }
}
