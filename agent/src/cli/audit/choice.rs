//! The filters that all queries take.

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use jiff::civil::Date;
use kesbox_policy::Operation;

use crate::audit::{Filter, operation_name};
use crate::config::scalar::Period;

/// How many digits of a hash a line shows.
const SHOWN_DIGITS: usize = 12;

#[derive(clap::Args)]
pub struct Choice {
    /// From this time: 2027-01-02T15:04:05Z, 2027-01-02 (UTC), or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,

    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,

    /// Only this client's records; the 12 digits that are shown will do
    #[arg(long, value_parser = parse_identity)]
    identity: Option<String>,

    /// Only these operations, such as decrypt, rotate or identity/block
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = parse_operation)]
    operation: Vec<Operation>,
}

impl Choice {
    pub fn into_filter(self) -> Result<Filter> {
        let Self { since, until, identity, operation } = self;
        ensure!(
            since.zip(until).is_none_or(|(since, until)| since < until),
            "--since must be before --until; of two ages, --since takes the greater"
        );
        Ok(Filter { since, until, identity, operations: operation, ..Filter::default() })
    }
}

pub fn abbreviated(hash: &str) -> &str {
    &hash[..hash.floor_char_boundary(SHOWN_DIGITS)]
}

pub fn parse_time(text: &str) -> Result<Timestamp> {
    if let Ok(Period(ago)) = text.parse() {
        return Ok(Timestamp::now().checked_sub(ago)?);
    }
    // A time of day without a zone is refused: its writer and this machine may not share one.
    let is_date = text.len() == "2027-01-02".len();
    let time = match is_date {
        true => {
            text.parse::<Date>().and_then(|date| jiff::tz::Offset::UTC.to_timestamp(date.into()))
        }
        false => text.parse(),
    };
    time.map_err(|_| anyhow!("expected a time like 2027-01-02T15:04:05Z, 2027-01-02 or 2h"))
}

fn parse_identity(text: &str) -> Result<String> {
    let digits = text.trim().to_ascii_lowercase();
    ensure!(
        (SHOWN_DIGITS..=64).contains(&digits.len())
            && digits.bytes().all(|b| b.is_ascii_hexdigit()),
        "expected an identity, or at least its first {SHOWN_DIGITS} hexadecimal digits"
    );
    Ok(digits)
}

/// Takes an operation's name or any end of its route. `list` is thus the keys', as `ls` is.
fn parse_operation(text: &str) -> Result<Operation> {
    let ending = format!("/{}", text.trim_matches('/'));
    let find = |fits: &dyn Fn(&Operation) -> bool| {
        <[_; 1]>::try_from(Vec::from_iter(Operation::ALL.into_iter().filter(fits))).ok()
    };
    let found = find(&|it| operation_name(*it) == text)
        .or_else(|| find(&|it| it.path().trim_end_matches('/').ends_with(&ending)));
    let names = || Operation::ALL.map(operation_name).join(", ");
    found.map(|[only]| only).with_context(|| format!("expected one of {}", names()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_need_a_zone_unless_they_are_dates_or_ages() {
        let midnight = parse_time("2027-01-02T00:00:00Z").unwrap();
        assert_eq!(parse_time("2027-01-02").unwrap(), midnight);
        assert_eq!(parse_time("2027-01-02 01:00+01:00").unwrap(), midnight);
        assert!(parse_time("2h").unwrap() < parse_time("1h").unwrap());
        for text in ["2027-01-02T10:00:00", "2027-13-02", "yesterday", ""] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_operation_is_its_name_or_its_route() {
        for operation in Operation::ALL {
            assert_eq!(parse_operation(operation_name(operation)).unwrap(), operation);
            assert_eq!(parse_operation(operation.path()).unwrap(), operation);
        }
        assert_eq!(parse_operation("block").unwrap(), Operation::IdentityBlock);
        assert!(parse_operation("").is_err() && parse_operation("open").is_err());
    }
}
