//! Choosing records.

use std::ops::RangeInclusive;

use anyhow::Result;
use jiff::Timestamp;
use kesbox_policy::Digest;

use super::entry::Entry;
use super::reader::Reader;
use crate::format::event::format_time;

/// A record is chosen if it meets every condition that is set.
#[derive(Default)]
pub struct Filter {
    pub since: Option<Timestamp>,
    /// Records of this very moment are left out, so that periods can adjoin.
    pub until: Option<Timestamp>,
    /// An identity or its beginning, in lower case.
    pub identity: Option<String>,
    pub key: Option<String>,
    pub status: Option<RangeInclusive<u16>>,
    pub bundle: Option<Digest>,
    pub only_changes: bool,
}

impl Filter {
    /// Calls `visit` with each chosen record and `true`. It also sees the changes that are not
    /// chosen, with `false`, because they explain the records that are.
    pub fn run(
        &self,
        mut reader: Reader,
        mut visit: impl FnMut(&Entry, bool) -> Result<()>,
    ) -> Result<()> {
        reader.narrow(self.since, self.until);
        if self.only_changes {
            reader.narrow_to_changes();
        }
        let (since, until) = (self.since.map(format_time), self.until.map(format_time));
        let bundle = self.bundle.map(|digest| digest.to_string());

        while let Some(entry) = reader.next_entry()? {
            let is_change = entry.action.is_some();
            let has_status = |wanted: &RangeInclusive<u16>| {
                entry.status.is_some_and(|status| wanted.contains(&status))
            };
            let is_by =
                |wanted| entry.identity.is_some_and(|identity| identity.starts_with(wanted));
            let is_chosen = (is_change || !self.only_changes)
                && since.as_deref().is_none_or(|since| entry.time >= since)
                && until.as_deref().is_none_or(|until| entry.time < until)
                && self.identity.as_deref().is_none_or(is_by)
                && (bundle.is_none() || entry.policy_bundle_sha256 == bundle.as_deref())
                && self.status.as_ref().is_none_or(has_status)
                && (self.key.is_none() || entry.key() == self.key.as_deref());
            if is_chosen || is_change {
                visit(&entry, is_chosen)?;
            }
        }
        Ok(())
    }
}
