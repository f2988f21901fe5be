//! Whose each identity is, going by the rules that the log has shown so far.

use std::collections::{BTreeMap, HashMap};

use kesbox_policy::{Identity, IssuedClient, PolicySource};

use super::details::{Configuration, details_of};
use super::entry::Entry;
use super::provenance::bundle_in;
use crate::format::event::write_json;

/// An identity keeps its last label once the rules no longer name it.
#[derive(Default)]
pub struct Labels {
    labels: HashMap<String, String>,
    /// The bundle last looked into. Every start logs it again.
    bundle: String,
}

impl Labels {
    /// Rules that cannot be read give no labels, and hide no record.
    pub fn observe(&mut self, entry: &Entry) {
        let policies = match (entry.event, entry.action, entry.policy_bundle_sha256) {
            (Some("change"), Some("configuration"), _) => {
                let Ok(Configuration { policies, .. }) = details_of(entry) else { return };
                policies
            }
            (Some("change"), Some("bundle"), Some(digest)) if digest != self.bundle => {
                digest.clone_into(&mut self.bundle);
                let Ok(Some((_, bundle))) = bundle_in(entry) else { return };
                let files = bundle.candidate().files();
                let parse = |(path, json): (&str, _)| {
                    Some((path.into(), serde_json::from_slice(json).ok()?))
                };
                files.filter_map(parse).collect::<BTreeMap<String, PolicySource>>()
            }
            _ => return,
        };
        let issued =
            policies.values().flat_map(|policy| &policy.issued).flat_map(IssuedClient::new);
        self.labels.extend(issued.map(|client| (client.identity.to_string(), client.label)));
        for (identity, label) in policies.into_values().flat_map(|policy| policy.labels) {
            self.labels.extend(identity.parse().map(|it: Identity| (it.to_string(), label)));
        }
    }

    pub fn of(&self, identity: &str) -> Option<&str> {
        self.labels.get(identity).map(String::as_str)
    }

    /// The label of the identity that made a request or change.
    pub fn of_entry<'a>(&'a self, entry: &'a Entry) -> Option<&'a str> {
        entry.label.as_deref().or_else(|| self.of(entry.identity?))
    }

    /// Replaces `out` with the record as it is stored, and its `node` and `label` at the end.
    pub fn write_json(&self, entry: &Entry, out: &mut Vec<u8>) {
        out.clear();
        let Some(open) = entry.line.strip_suffix('}').filter(|_| entry.lacks_node) else {
            return out.extend_from_slice(entry.line.as_bytes());
        };
        out.extend_from_slice(open.as_bytes());
        out.extend_from_slice(br#","node":"#);
        write_json(out, &entry.node);
        if let Some(label) = self.of_entry(entry) {
            out.extend_from_slice(br#","label":"#);
            write_json(out, label);
        }
        out.push(b'}');
    }
}
