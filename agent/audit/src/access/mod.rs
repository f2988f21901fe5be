//! Who could use a key, and who did.

mod grants;

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::Result;
use jiff::Timestamp;
use kesbox_policy::{Digest, Identity, Operation, Request};
use serde::Serialize;

use self::grants::Grants;
pub use self::grants::{Grant, Permission};
use crate::format::event::format_time;
use crate::read::entry::Entry;
use crate::read::filter::{Filter, is_any_of, operation_name};
use crate::read::labels::Labels;
use crate::read::provenance::{Provenance, Provenances};
use crate::read::reader::{Node, Reader, Scope};
use crate::read::survey::Gap;

/// What it is to use a key, unless the question names other operations.
const USES: [Operation; 4] =
    [Operation::KeyGenerate, Operation::KeyDecrypt, Operation::KeyEncrypt, Operation::KeyHmac];

pub struct Question {
    pub key: String,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    /// An identity or its beginning, in lower case.
    pub identity: Option<String>,
    pub operations: Vec<Operation>,
}

#[derive(Serialize)]
pub struct Access {
    pub key: String,
    pub nodes: Vec<Node>,
    pub could: Vec<Grant>,
    pub did: Vec<Use>,
    /// Successful requests that were counted without their key's name, and may have been for this.
    pub unnamed: BTreeMap<Identity, u64>,
    /// Those that `could` and `did` name.
    pub bundles: Vec<Provenance>,
    pub gaps: Vec<Gap>,
}

/// One identity's successful requests for one operation.
#[derive(Serialize)]
pub struct Use {
    pub identity: Identity,
    pub label: Option<String>,
    pub operation: &'static str,
    pub requests: u64,
    pub first: String,
    pub last: String,
    pub versions: BTreeSet<u32>,
    pub bundles: BTreeSet<String>,
    pub nodes: BTreeSet<String>,
}

impl Question {
    pub fn answer(self, paths: &[PathBuf]) -> Result<Access> {
        let Self { key, since, until, identity, operations } = self;
        let operations = if operations.is_empty() { USES.to_vec() } else { operations };
        let filter = Filter { since, until, identity: identity.clone(), ..Filter::default() };
        let reader = Reader::within(
            paths,
            Scope { since, until, only_changes: false, only_successes: true },
        )?;
        let (nodes, mut gaps) = (reader.nodes().to_vec(), reader.gaps().to_vec());
        let period = (since.map(format_time), until.map(format_time));
        let mut grants = Grants::new(&key, &operations, identity, period, &nodes, &gaps);
        let (mut labels, mut provenances) = (Labels::default(), Provenances::default());
        let (mut did, mut unnamed) = (BTreeMap::new(), BTreeMap::<_, u64>::new());
        let mut acted_as = BTreeSet::new();

        filter.run(reader, |entry, _| {
            if entry.action.is_some() {
                labels.observe(entry);
                provenances.observe(entry)?;
                return grants.observe(entry);
            }
            if entry.is_gap() {
                gaps.push(serde_json::from_str(entry.line)?);
            }
            if let Some(name) = entry.client_key.and(entry.identity)
                && !acted_as.contains(name)
            {
                acted_as.insert(name.to_owned());
            }
            let Some(identity) = entry.identity.filter(|_| entry.has_succeeded()) else {
                return Ok(());
            };
            if entry.path.is_empty() || is_any_of(entry, &operations) {
                match entry.key() {
                    Some(name) if name == key => {
                        note_use(&mut did, identity.parse()?, entry, &labels)
                    }
                    Some(_) => {}
                    None => {
                        let count = unnamed.entry(identity.parse()?).or_default();
                        *count = count.saturating_add(entry.requests());
                    }
                }
            }
            Ok(())
        })?;

        let (could, did) = (grants.finish(&acted_as), Vec::from_iter(did.into_values()));
        let used =
            did.iter().flat_map(|it| &it.bundles).flat_map(|digest| digest.parse::<Digest>());
        let named = could.iter().flat_map(|grant| grant.permission.bundle).chain(used);
        let bundles = named.filter_map(|digest| provenances.take(&digest)).collect();
        Ok(Access { key, nodes, could, did, unnamed, bundles, gaps })
    }
}

fn note_use(
    did: &mut BTreeMap<(Identity, Operation), Use>,
    identity: Identity,
    entry: &Entry,
    labels: &Labels,
) {
    let Some(operation) = Request::parse(&entry.path).map(|it| it.operation()) else { return };
    let known = did.entry((identity, operation)).or_insert_with(|| Use {
        identity,
        label: None,
        operation: operation_name(operation),
        requests: 0,
        first: entry.time.to_owned(),
        last: String::new(),
        versions: BTreeSet::new(),
        bundles: BTreeSet::new(),
        nodes: BTreeSet::new(),
    });
    known.requests = known.requests.saturating_add(entry.requests());
    if entry.time < &*known.first {
        entry.time.clone_into(&mut known.first);
    }
    if entry.last_time() > &*known.last {
        entry.last_time().clone_into(&mut known.last);
    }
    known.versions.extend(entry.key_version.iter().chain(&entry.opened_versions));
    let mut is_new = false;
    for (set, name) in
        [(&mut known.bundles, entry.policy_bundle_sha256), (&mut known.nodes, Some(&entry.node))]
    {
        is_new |= name.is_some_and(|name| !set.contains(name) && set.insert(name.to_owned()));
    }
    if is_new {
        known.label = labels.of_entry(entry).map(str::to_owned);
    }
}
