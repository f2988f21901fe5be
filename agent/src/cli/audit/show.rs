//! `kesbox audit show`

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufWriter, Write};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, anyhow, ensure};
use jiff::Timestamp;
use jiff::civil::Date;
use kesbox_policy::Digest;
use serde_json::{Map, Value};

use super::{LogArgs, bundle};
use crate::audit::{Entry, Filter, Provenances, Reader};
use crate::cli::output::{Format, Inert, Stdout, print_line};
use crate::config::scalar::Period;
use crate::inert::inert_json;

const OUTPUT_BUFFER: usize = 64 << 10;
/// How many digits of a hash a line shows.
const SHOWN_DIGITS: usize = 12;

#[derive(clap::Args)]
pub struct Show {
    #[command(flatten)]
    log: LogArgs,

    /// From this time: 2027-01-02T15:04:05Z, 2027-01-02 (UTC), or 2h for two hours ago
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    since: Option<Timestamp>,

    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    until: Option<Timestamp>,

    /// Only this client's records; the 12 digits that are shown will do
    #[arg(long, value_parser = parse_identity)]
    identity: Option<String>,

    /// Only requests for this key, and changes to it
    #[arg(long, value_name = "NAME")]
    key: Option<String>,

    /// Only requests with this status, such as 403 or 5xx
    #[arg(long, value_parser = parse_status)]
    status: Option<RangeInclusive<u16>>,

    /// Only what this bundle decided, and its loading
    #[arg(long, value_name = "DIGEST")]
    bundle: Option<Digest>,

    /// Only changes to keys, trust, bundles and the configuration
    #[arg(long)]
    changes: bool,

    /// Print the checkpoints too
    #[arg(long)]
    checkpoints: bool,

    #[command(flatten)]
    format: Format,
}

impl Show {
    pub fn run(self) -> Result<()> {
        let reader = Reader::open(&self.log.paths()?)?;
        let Self { since, until, identity, key, status, bundle, changes, .. } = self;
        ensure!(
            since.zip(until).is_none_or(|(since, until)| since < until),
            "--since must be before --until; of two ages, --since takes the greater"
        );
        let filter = Filter { since, until, identity, key, status, bundle, only_changes: changes };
        let mut out = BufWriter::with_capacity(OUTPUT_BUFFER, Stdout);
        let (mut footnotes, mut has_shown) = (Footnotes::default(), false);
        filter.run(reader, |entry, is_chosen| {
            let is_shown = is_chosen && (self.checkpoints || entry.event != Some("checkpoint"));
            has_shown |= is_shown;
            match (self.format.json, is_shown) {
                (true, true) => write_inert(&mut out, entry.line, inert_json),
                (true, false) => Ok(()),
                (false, true) => {
                    footnotes.observe(entry, true)?;
                    write_inert(&mut out, &describe(entry)?, |text| Inert(text).to_string())
                }
                (false, false) => footnotes.observe(entry, false),
            }
        })?;
        out.flush()?;
        if !has_shown && !self.format.json {
            eprintln!("No record matches. `kesbox audit verify` shows how far back the log goes.");
        }
        footnotes.print(&self.format)
    }
}

/// Writes a line, sparing the usual one the cost of `escape`.
fn write_inert(out: &mut impl Write, line: &str, escape: fn(&str) -> String) -> Result<()> {
    match line.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte)) {
        true => out.write_all(line.as_bytes())?,
        false => out.write_all(escape(line).as_bytes())?,
    }
    Ok(out.write_all(b"\n")?)
}

fn describe(entry: &Entry) -> Result<String> {
    let Entry { time, method, path, rule, .. } = entry;
    let identity = entry.identity.map_or("-", abbreviated);
    let bundle = entry.policy_bundle_sha256.map_or("-", abbreviated);
    let Some(event) = entry.event else {
        let (status, micros) = (entry.status.unwrap_or(0), entry.duration_us.unwrap_or(0));
        let address = entry.address.unwrap_or("-");
        let cut = if entry.path_length.is_some() { "…" } else { "" };
        // The path is the client's choice, so it comes last, where it can pass for nothing else.
        return Ok(format!(
            "{time} {identity:12} {status} {address} {micros}us bundle {bundle} ({rule}) \
             {method} {path}{cut}"
        ));
    };

    let mut fields: Map<String, Value> = serde_json::from_str(entry.line)?;
    if let Some(Value::Object(details)) = fields.remove("details") {
        fields.extend(details);
    }
    // A bundle's own fields are for the footnotes.
    let told = ["time", "event", "identity", "action", "outcome"];
    fields.retain(|name, _| {
        !told.contains(&&**name) && !["archive", "manifest", "signatures"].contains(&&**name)
    });
    let what = match (entry.action, entry.outcome) {
        (Some(action), outcome) => format!("{action} {}", outcome.unwrap_or("begun")),
        (None, _) => event.to_owned(),
    };
    let fields: String = fields.iter().map(|(name, value)| format!(" {name}={value}")).collect();
    Ok(format!("{time} {identity:12} {what}{fields}"))
}

fn abbreviated(hash: &str) -> &str {
    &hash[..hash.floor_char_boundary(SHOWN_DIGITS)]
}

/// What explains the records shown: their bundles, and the changes that have no outcome.
#[derive(Default)]
struct Footnotes {
    provenances: Provenances,
    digests: BTreeSet<String>,
    unfinished: BTreeMap<String, String>,
}

impl Footnotes {
    fn observe(&mut self, entry: &Entry, is_shown: bool) -> Result<()> {
        let is_new = |digest: &&str| is_shown && !self.digests.contains(*digest);
        if let Some(digest) = entry.policy_bundle_sha256.filter(is_new) {
            self.digests.insert(digest.to_owned());
        }
        match (entry.id, entry.outcome) {
            (Some(id), None) if is_shown => {
                drop(self.unfinished.insert(id.into(), describe(entry)?))
            }
            (Some(id), Some(_)) => drop(self.unfinished.remove(id)),
            _ => {}
        }
        self.provenances.observe(entry)
    }

    fn print(&self, format: &Format) -> Result<()> {
        for digest in &self.digests {
            let digest = digest.parse()?;
            print_line("")?;
            match self.provenances.get(&digest) {
                Some(provenance) => bundle::print(provenance, format)?,
                None => print_line(format_args!("Note: {}", bundle::not_logged(&digest)))?,
            }
        }
        if !self.unfinished.is_empty() {
            print_line("")?;
            format.heading("No outcome yet: still running, or cut short by a crash")?;
        }
        let in_order: BTreeSet<_> = self.unfinished.values().collect();
        in_order.into_iter().try_for_each(|change| print_line(Inert(change)))
    }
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

fn parse_status(text: &str) -> Result<RangeInclusive<u16>> {
    const EXPECTED: &str = "expected a status like 403 or 5xx";
    let bound = |digit| text.replace(['x', 'X'], digit).parse::<u16>().context(EXPECTED);
    let (low, high) = (bound("0")?, bound("9")?);
    ensure!(low >= 100 && high < 600 && [0, 9, 99].contains(&(high - low)), EXPECTED);
    Ok(low..=high)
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
    fn a_status_is_a_code_or_a_class() {
        assert_eq!(parse_status("403").unwrap(), 403..=403);
        assert_eq!(parse_status("5XX").unwrap(), 500..=599);
        for text in ["4x3", "xxx", "40", "600", "denied"] {
            assert!(parse_status(text).is_err(), "{text}");
        }
    }
}
