//! Choosing records.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use kesbox_policy::{Digest, Operation, Request};

use super::details::block_in;
use super::entry::Entry;
use super::reader::{Reader, Scope};
use crate::format::event::format_time;

/// A record is chosen if it meets every condition that is set.
#[derive(Default)]
pub struct Filter {
    pub since: Option<Timestamp>,
    /// Records of this very moment are left out, so that periods can adjoin.
    pub until: Option<Timestamp>,
    /// An identity or its beginning, in lower case. A block is its too.
    pub identity: Option<String>,
    pub key: Option<String>,
    /// Any of these. A bulk call or a rewrap is also what it consists of.
    pub operations: Vec<Operation>,
    pub status: Option<RangeInclusive<u16>>,
    pub bundle: Option<Digest>,
    pub only_changes: bool,
}

impl Filter {
    /// A reader that passes over most of what cannot be chosen.
    pub fn open(&self, paths: &[PathBuf]) -> Result<Reader> {
        let Self { since, until, only_changes, .. } = *self;
        let only_successes = self.status.as_ref().is_some_and(|status| *status.end() < 300);
        Reader::within(paths, Scope { since, until, only_changes, only_successes })
    }

    /// Calls `visit` with each chosen record and `true`. It also sees the changes that are not
    /// chosen, with `false`, because they explain the records that are.
    pub fn run(
        &self,
        mut reader: Reader,
        mut visit: impl FnMut(&Entry, bool) -> Result<()>,
    ) -> Result<()> {
        let (since, until) = (self.since.map(format_time), self.until.map(format_time));
        let bundle = self.bundle.map(|digest| digest.to_string());
        let mut blocks = HashSet::new();

        while let Some(entry) = reader.next_entry()? {
            let is_change = entry.action.is_some();
            let has_status = |wanted: &RangeInclusive<u16>| {
                entry.status.is_some_and(|status| wanted.contains(&status))
            };
            let is_of_identity = match &self.identity {
                Some(wanted) => concerns(&entry, wanted, &mut blocks)?,
                None => true,
            };
            let is_in_time = since.as_deref().is_none_or(|since| entry.last_time() >= since)
                && until.as_deref().is_none_or(|until| entry.time < until);
            let matches = || {
                (is_change || !self.only_changes)
                    && is_of_identity
                    && (bundle.is_none() || entry.policy_bundle_sha256 == bundle.as_deref())
                    && self.status.as_ref().is_none_or(has_status)
                    && (self.key.is_none() || entry.key() == self.key.as_deref())
                    && (self.operations.is_empty() || is_any_of(&entry, &self.operations))
            };
            let is_chosen = is_in_time && (entry.is_gap() || matches());
            if is_chosen || is_change {
                visit(&entry, is_chosen)?;
            }
        }
        Ok(())
    }
}

/// What queries call an operation: its route, without `/v1/` and `key/`.
pub fn operation_name(operation: Operation) -> &'static str {
    let route = operation.path().trim_matches('/');
    route.trim_start_matches("v1/").trim_start_matches("key/")
}

pub(crate) fn is_any_of(entry: &Entry, operations: &[Operation]) -> bool {
    if let Some(action) = entry.action {
        return operations.iter().any(|&operation| match operation {
            Operation::IdentityBlock => matches!(action, "block" | "unblock"),
            Operation::BundlePush => action == "bundle",
            _ => action.strip_prefix("key-") == Some(operation_name(operation)),
        });
    }
    Request::parse(&entry.path).map(|request| request.operation()).is_some_and(|own| {
        operations.contains(&own) || own.judged_as().iter().any(|part| operations.contains(part))
    })
}

/// `blocks` are the changes found to block or unblock the identity, whose outcomes do not name it.
fn concerns(entry: &Entry, wanted: &str, blocks: &mut HashSet<String>) -> Result<bool> {
    let blocked = block_in(entry)?.map(|block| block.identity.to_string());
    if blocked.is_some_and(|identity| identity.starts_with(wanted)) {
        blocks.extend(entry.id.map(str::to_owned));
    }
    let named = entry.path.strip_prefix(Operation::IdentityBlock.path());
    let mut identities = [entry.identity, entry.client_key, named].into_iter().flatten();
    Ok(identities.any(|identity| identity.starts_with(wanted))
        || entry.id.is_some_and(|id| blocks.contains(id)))
}
