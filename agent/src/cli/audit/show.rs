//! `kesbox audit show`

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufWriter, Write};
use std::ops::RangeInclusive;

use anyhow::{Context, Result, ensure};
use kesbox_policy::Digest;
use serde_json::{Map, Value};

use super::choice::{Choice, abbreviated};
use super::{LogArgs, bundle, tell_of};
use crate::audit::{Entry, Filter, Labels, Provenances};
use crate::cli::output::{Format, Inert, Stdout, print_json, print_line};
use crate::inert::inert_json;

const OUTPUT_BUFFER: usize = 64 << 10;

#[derive(clap::Args)]
pub struct Show {
    #[command(flatten)]
    log: LogArgs,

    #[command(flatten)]
    choice: Choice,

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
        let Self { key, status, bundle, changes, format, .. } = self;
        let filter =
            Filter { key, status, bundle, only_changes: changes, ..self.choice.into_filter()? };
        let reader = filter.open(&self.log.paths()?)?;
        let (mut gaps, has_several) = (reader.gaps().to_vec(), reader.nodes().len() != 1);
        if format.json {
            gaps.drain(..).try_for_each(|gap| print_json(&gap))?;
        }
        let mut out = BufWriter::with_capacity(OUTPUT_BUFFER, Stdout);
        let (mut footnotes, mut has_shown) = (Footnotes::default(), false);
        let (mut labels, mut json) = (Labels::default(), Vec::new());
        filter.run(reader, |entry, is_chosen| {
            let is_shown = is_chosen && (self.checkpoints || entry.event != Some("checkpoint"));
            has_shown |= is_shown;
            labels.observe(entry);
            match (format.json, is_shown) {
                (true, true) => {
                    labels.write_json(entry, &mut json);
                    write_inert(&mut out, str::from_utf8(&json)?, inert_json)
                }
                (true, false) => Ok(()),
                (false, true) => {
                    let text = describe(entry, &labels, has_several)?;
                    footnotes.observe(entry, Some(&text))?;
                    write_inert(&mut out, &text, |text| Inert(text).to_string())
                }
                (false, false) => footnotes.observe(entry, None),
            }
        })?;
        out.flush()?;
        if !has_shown && !format.json {
            eprintln!("No record matches.");
        }
        footnotes.print(&format)?;
        tell_of(&gaps);
        Ok(())
    }
}

/// Writes a line, sparing the usual one the cost of `escape`.
pub fn write_inert(out: &mut impl Write, line: &str, escape: fn(&str) -> String) -> Result<()> {
    match line.bytes().fold(true, |plain, byte| plain & (b' '..=b'~').contains(&byte)) {
        true => out.write_all(line.as_bytes())?,
        false => out.write_all(escape(line).as_bytes())?,
    }
    Ok(out.write_all(b"\n")?)
}

fn describe(entry: &Entry, labels: &Labels, names_node: bool) -> Result<String> {
    let Entry { time, node, method, path, rule, .. } = entry;
    let time = if names_node && !node.is_empty() { &format!("{time} {node}") } else { *time };
    let mut identity = entry.identity.map_or("-", abbreviated).to_owned();
    identity.extend(labels.of_entry(entry).map(|label| format!(" [{label}]")));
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
    let blocked = fields.get("block").and_then(|block| labels.of(block["identity"].as_str()?));
    fields.extend(blocked.map(|label| ("blocked".to_owned(), label.into())));
    // A bundle's own fields are for the footnotes.
    let told = ["time", "event", "identity", "action", "outcome", "node", "label"];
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

/// What explains the records shown: their bundles, and the changes that have no outcome.
#[derive(Default)]
struct Footnotes {
    provenances: Provenances,
    digests: BTreeSet<String>,
    unfinished: BTreeMap<String, String>,
}

impl Footnotes {
    fn observe(&mut self, entry: &Entry, shown_as: Option<&str>) -> Result<()> {
        let is_new = |digest: &&str| shown_as.is_some() && !self.digests.contains(*digest);
        if let Some(digest) = entry.policy_bundle_sha256.filter(is_new) {
            self.digests.insert(digest.to_owned());
        }
        match (entry.id, entry.outcome) {
            (Some(id), None) => self.unfinished.extend(shown_as.map(|it| (id.into(), it.into()))),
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
    fn a_status_is_a_code_or_a_class() {
        assert_eq!(parse_status("403").unwrap(), 403..=403);
        assert_eq!(parse_status("5XX").unwrap(), 500..=599);
        for text in ["4x3", "xxx", "40", "600", "denied"] {
            assert!(parse_status(text).is_err(), "{text}");
        }
    }
}
