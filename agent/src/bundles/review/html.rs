//! The review as one page, with no script and nothing to fetch.

use std::fmt::Display;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::cases::Outcome;
use super::changes::{AccessChange, PolicyChange};
use super::traffic::{Flip, Replay};
use super::{Review, Who};
use crate::inert::Inert;

impl Review {
    pub fn to_html(&self) -> String {
        let manifest = &self.candidate.manifest;
        let title = format!("Review of version {} for fleet {}", manifest.version, manifest.fleet);
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy"
                        content="default-src 'none'; style-src 'unsafe-inline'";
                    title { (title) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body { main { h1 { (title) } (self.sections()) } }
            }
        };
        page.into_string()
    }

    fn sections(&self) -> Markup {
        let alerts = self.alerts();
        html! {
            @let is_calm = self.risks.is_empty();
            p.verdict.passed[self.passed && is_calm].risky[self.passed && !is_calm] {
                (text(self.verdict()))
            }
            @for risk in &self.risks {
                div.row.risk { span.tag.bad { (risk.kind.title()) } div { (text(&risk.text)) "." } }
            }
            @for blind_spot in self.blind_spots() { p.quiet { (blind_spot) } }
            dl { @for (name, value) in self.facts() { dt { (name) } dd { (text(value)) } } }

            h2 { "Root, keys, purge list and blocks" }
            @if alerts.is_empty() { p.quiet { "No change." } }
            @for alert in alerts { p.alert { (text(alert)) } }

            h2 { "Access" }
            @if self.access.is_empty() { p.quiet { "Nobody gains or loses access." } }
            @for change in &self.access { (access(change)) }

            h2 { "Recorded traffic" }
            @if let Some(replay) = &self.traffic { (traffic(replay)) }
            @else { p.quiet { "None given." } }

            h2 { "Cases" }
            p.quiet[self.cases.is_none()] { (self.cases_summary()) }
            @if let Some(cases) = &self.cases {
                @for broken in cases.iter().filter(|case| !case.passed) { (case(broken)) }
                @if cases.iter().any(|case| case.passed) {
                    details {
                        summary { "Passed cases" }
                        @for passed in cases.iter().filter(|case| case.passed) { (case(passed)) }
                    }
                }
            }

            h2 { "Policies" }
            @if self.policies.is_empty() { p.quiet { "No change." } }
            @for change in &self.policies { (policy(change)) }

            h2 { "Warnings" }
            @if self.warnings.is_empty() { p.quiet { "None." } }
            @for warning in &self.warnings { p.alert { (text(warning)) } }
        }
    }
}

fn access(change: &AccessChange) -> Markup {
    html! {
        section.card {
            h3 { (change.movement()) }
            @for one in &change.who { (who(one)) }
            @for (is_gain, access) in change.rows() {
                div.row {
                    @if is_gain { span.tag.more { "gains" } } @else { span.tag.less { "loses" } }
                    div {
                        (access.operations.join(", "))
                        @if let Some(names) = &access.names { " on " code { (text(names)) } }
                        @for (index, except) in access.except.iter().enumerate() {
                            (if index == 0 { " except " } else { ", " }) code { (text(except)) }
                        }
                    }
                }
            }
        }
    }
}

fn traffic(replay: &Replay) -> Markup {
    html! {
        p { (text(replay.summary())) }
        @for (is_allowed, flips) in replay.directions() {
            @for one in &flips.list { (flip(is_allowed, one)) }
            @if flips.unlisted > 0 { p.quiet { (flips.unlisted) " more like these are not listed." } }
        }
    }
}

fn flip(is_allowed: bool, flip: &Flip) -> Markup {
    html! {
        div.row {
            @if is_allowed { span.tag.more { "now allowed" } }
            @else { span.tag.less { "now refused" } }
            div {
                (flip.requests) " × " code { (text(&flip.path)) }
                (who(&flip.who))
                div.quiet {
                    (text(&flip.rule_before)) " → " (text(&flip.rule_after))
                    br; "last at " (text(&flip.last_seen))
                }
            }
        }
    }
}

fn case(case: &Outcome) -> Markup {
    html! {
        div.row {
            @if case.passed { span.tag.good { "passed" } } @else { span.tag.bad { "broken" } }
            div {
                (case.demand()) " " code { (text(&case.path)) }
                @if let Some(one) = &case.broken_for { (who(one)) }
                @else { div.who { (text(&case.identity)) } }
                div.quiet { (text(&case.reason)) }
            }
        }
    }
}

fn policy(change: &PolicyChange) -> Markup {
    html! {
        section.card {
            h3 { (change.name) " " span.quiet { (change.change) } }
            @for line in &change.lines.added { ins { "+ " (text(line)) } }
            @for line in &change.lines.removed { del { "− " (text(line)) } }
        }
    }
}

fn who(who: &Who) -> Markup {
    html! {
        div.who {
            @if let Some(label) = &who.label { bdi { (text(label)) } " " }
            span.hash { (who.identity.to_string()) }
        }
    }
}

/// Maud escapes markup. This also spells out the characters that would hide or reorder text.
fn text(value: impl Display) -> String {
    Inert(value).to_string()
}
