//! The review for a terminal.

use std::fmt::Display;
use std::io::{self, Write};

use super::changes::AccessChange;
use super::traffic::Replay;
use super::{Review, counted};
use crate::inert::Inert;

/// Every line passes through here, so nothing from a bundle or a log can steer the terminal.
struct Lines<'a>(&'a mut dyn Write);

impl Review {
    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_verdict(out)?;
        let out = &mut Lines(out);
        out.line(0, "")?;
        for (name, value) in self.facts() {
            out.line(0, format_args!("{name:10} {value}"))?;
        }
        out.list("Root, keys, purge list and blocks", "No change.", self.alerts().into_iter())?;

        out.heading("Access")?;
        if self.access.is_empty() {
            out.line(1, "Nobody gains or loses access.")?;
        }
        self.access.iter().try_for_each(|change| write_access(out, change))?;

        out.heading("Policies")?;
        if self.policies.is_empty() {
            out.line(1, "No change.")?;
        }
        for policy in &self.policies {
            out.line(1, format_args!("{} ({})", policy.name, policy.change))?;
            for (sign, lines) in [('+', &policy.lines.added), ('-', &policy.lines.removed)] {
                lines.iter().try_for_each(|line| out.line(2, format_args!("{sign} {line}")))?;
            }
        }

        out.heading("Recorded traffic")?;
        match &self.traffic {
            Some(replay) => write_traffic(out, replay)?,
            None => out.line(1, "None given.")?,
        }

        out.heading("Cases")?;
        out.line(1, self.cases_summary())?;
        for case in self.cases.iter().flatten().filter(|case| !case.passed) {
            let who = case.broken_for.as_ref().map_or(case.identity.clone(), |who| who.to_string());
            out.line(1, format_args!("BROKEN  {} {} for {who}", case.demand(), case.path))?;
            out.line(5, &case.reason)?;
        }

        out.list("Warnings", "None.", self.warnings.iter())?;
        // In a terminal, the opening has scrolled away by now.
        out.line(0, "")?;
        self.write_verdict(out.0)
    }

    fn write_verdict(&self, out: &mut dyn Write) -> io::Result<()> {
        let out = &mut Lines(out);
        out.line(0, self.verdict())?;
        for risk in &self.risks {
            out.line(1, format_args!("! {:13} {}.", risk.kind.title(), risk.text))?;
        }
        self.blind_spots().try_for_each(|blind_spot| out.line(1, blind_spot))
    }

    pub(super) fn cases_summary(&self) -> String {
        self.cases.as_ref().map_or("None given.".to_owned(), |cases| {
            let passed = cases.iter().filter(|case| case.passed).count();
            format!("{passed} of {} passed.", counted(cases.len() as u64, "case", "cases"))
        })
    }
}

fn write_access(out: &mut Lines, change: &AccessChange) -> io::Result<()> {
    out.line(1, change.movement())?;
    change.who.iter().try_for_each(|who| out.line(2, who))?;
    for (is_gain, access) in change.rows() {
        let verb = if is_gain { "gains" } else { "loses" };
        let mut row = format!("{verb} {}", access.operations.join(", "));
        row.extend(access.names.iter().map(|names| format!(" on {names}")));
        if !access.except.is_empty() {
            row += &format!(" except {}", access.except.join(", "));
        }
        out.line(3, row)?;
    }
    Ok(())
}

fn write_traffic(out: &mut Lines, replay: &Replay) -> io::Result<()> {
    out.line(1, replay.summary())?;
    for (is_allowed, flips) in replay.directions() {
        let verdict = if is_allowed { "now allowed" } else { "now refused" };
        for flip in &flips.list {
            out.line(1, format_args!("{verdict}  {} × {}", flip.requests, flip.path))?;
            out.line(2, format_args!("by {}, last at {}", flip.who, flip.last_seen))?;
            out.line(2, format_args!("{} → {}", flip.rule_before, flip.rule_after))?;
        }
        if flips.unlisted > 0 {
            out.line(1, format_args!("{verdict}  {} more, not listed", flips.unlisted))?;
        }
    }
    Ok(())
}

impl Lines<'_> {
    fn line(&mut self, depth: usize, text: impl Display) -> io::Result<()> {
        writeln!(self.0, "{:indent$}{}", "", Inert(text), indent = 2 * depth)
    }

    fn heading(&mut self, text: &str) -> io::Result<()> {
        self.line(0, "")?;
        self.line(0, text)
    }

    fn list(
        &mut self,
        heading: &str,
        if_empty: &str,
        mut items: impl ExactSizeIterator<Item: Display>,
    ) -> io::Result<()> {
        self.heading(heading)?;
        if items.len() == 0 {
            return self.line(1, if_empty);
        }
        items.try_for_each(|item| self.line(1, item))
    }
}
