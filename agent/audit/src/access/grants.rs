//! Who the rules let use a key, from when to when, by replaying every node's changes.
//!
//! Where the logs leave doubt, an identity is taken to have had access: a node that was stopped, or
//! had lost its lease, counts as serving its last rules.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use jiff::Timestamp;
use kesbox_policy::{Digest, Identity, Operation, Request, Rules};
use serde::Serialize;

use crate::format::Chain;
use crate::read::details::{
    Block, BlockSource, Configuration, Signatures, Unblock, block_in, details_of,
};
use crate::read::entry::Entry;
use crate::read::filter::operation_name;
use crate::read::provenance::bundle_in;
use crate::read::reader::Node;
use crate::read::survey::Gap;

/// A time during which at least one node gave an identity one permission.
#[derive(Serialize)]
pub struct Grant {
    #[serde(flatten)]
    pub permission: Permission,
    pub from: String,
    /// `None` if it holds where the logs end.
    pub until: Option<String>,
    /// The action of the change that ended it.
    pub ended_by: Option<String>,
    pub nodes: BTreeSet<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Permission {
    pub identity: Identity,
    pub label: Option<String>,
    /// `None` for root.
    pub policy: Option<String>,
    pub operations: Vec<&'static str>,
    /// `None` under inline policies.
    pub bundle: Option<Digest>,
    /// Who had signed the bundle, as the node loaded it.
    pub signers: Vec<String>,
}

pub struct Grants {
    /// Each operation that is asked about, with its path for the key.
    paths: Vec<(Operation, String)>,
    identity: Option<String>,
    period: (Option<String>, Option<String>),
    nodes: BTreeMap<String, NodeRules>,
    /// The time of each node's last record.
    ends: BTreeMap<String, String>,
    /// The nodes of which no change is missing.
    whole: BTreeSet<String>,
    blocks: BTreeMap<Identity, Blocked>,
    /// The version of the bundle that lifts a block, by the block's ID.
    lifted: BTreeMap<String, u64>,
    /// Each with the nodes that give it now.
    open: BTreeMap<Permission, (Grant, BTreeSet<String>)>,
    closed: Vec<Grant>,
}

#[derive(Default)]
struct NodeRules {
    configured: Option<Configured>,
    /// A configuration that awaits its outcome, and when it was logged.
    proposed: Option<(String, Configured)>,
    /// The bundle's version, and what it permits.
    bundle: Option<(u64, Vec<Permission>)>,
    /// Whether the fleet has gone on without it.
    is_gone: bool,
    gives: BTreeSet<Permission>,
}

struct Configured {
    root: Option<Identity>,
    /// Empty if the node awaits a bundle.
    inline: Vec<Permission>,
}

/// An identity's latest block.
struct Blocked {
    id: String,
    at: Timestamp,
    nodes: BTreeSet<String>,
}

impl Grants {
    pub fn new(
        key: &str,
        operations: &[Operation],
        identity: Option<String>,
        period: (Option<String>, Option<String>),
        nodes: &[Node],
        gaps: &[Gap],
    ) -> Self {
        let paths = operations.iter().map(|it| (*it, format!("{}{key}", it.path()))).collect();
        let ends = nodes.iter().map(|node| (node.node.clone(), node.until.clone())).collect();
        let mut whole = BTreeSet::from_iter(nodes.iter().map(|node| node.node.clone()));
        whole
            .retain(|node| gaps.iter().all(|gap| gap.chain != Chain::Changes || gap.node != *node));
        let (nodes, blocks, lifted, open, closed) = Default::default();
        Self { paths, identity, period, nodes, ends, whole, blocks, lifted, open, closed }
    }

    pub fn observe(&mut self, entry: &Entry) -> Result<()> {
        let (name, mut time) = (&*entry.node, entry.time.to_owned());
        let action = entry.action.unwrap_or_default();
        match (action, entry.outcome) {
            // These three take effect once they are logged.
            ("bundle", None) => self.load(entry)?,
            ("block", None) => self.block(entry)?,
            ("unblock", None) => {
                let Some(Block { id, .. }) = block_in(entry)? else { return Ok(()) };
                let Unblock { lifted_by } = details_of(entry)?;
                self.lifted.extend(lifted_by.map(|version| (id, version)));
            }
            ("configuration", None) => {
                let Configuration { root, fleet, policies } = details_of(entry)?;
                let rules = Rules::new(root.filter(|_| fleet.is_none()), policies);
                // The node refuses a configuration whose rules are faulty.
                let inline = rules.map_or(Vec::new(), |rules| self.permissions(&rules, None, &[]));
                self.node(name).proposed = Some((time, Configured { root, inline }));
                return Ok(());
            }
            ("configuration", Some("done")) => {
                let Some((logged, configured)) = self.node(name).proposed.take() else {
                    return Ok(());
                };
                (time, self.node(name).configured) = (logged, Some(configured));
            }
            ("recover", Some("done")) => self.leave_behind(entry, u64::MAX),
            _ => return Ok(()),
        }
        Vec::from_iter(self.nodes.keys().cloned())
            .iter()
            .for_each(|name| self.update(name, &time, action));
        Ok(())
    }

    /// The grants that held at some time in the period, in order of their start. `acted_as` are
    /// the identities under which the one that is asked about was seen.
    pub fn finish(mut self, acted_as: &BTreeSet<String>) -> Vec<Grant> {
        std::mem::take(&mut self.open).into_values().for_each(|(grant, _)| self.close(grant));
        let mut grants = std::mem::take(&mut self.closed);
        grants.retain(|Grant { permission: Permission { identity, .. }, .. }| {
            self.is_asked(identity) || acted_as.contains(&identity.to_string())
        });
        grants.sort_by(|a, b| (&a.from, &a.permission).cmp(&(&b.from, &b.permission)));
        grants
    }

    fn is_asked(&self, identity: &Identity) -> bool {
        self.identity.as_ref().is_none_or(|start| identity.to_string().starts_with(start))
    }

    fn node(&mut self, name: &str) -> &mut NodeRules {
        self.nodes.entry(name.to_owned()).or_default()
    }

    fn load(&mut self, entry: &Entry) -> Result<()> {
        let Some((_, bundle)) = bundle_in(entry)? else { return Ok(()) };
        let manifest = bundle.manifest();
        for unblock in &manifest.unblock {
            self.lifted.entry(unblock.block.clone()).or_insert(manifest.version);
        }
        let signers = Vec::from_iter(
            details_of::<Signatures>(entry)?.signatures.iter().map(ToString::to_string),
        );
        let permissions =
            self.permissions(&bundle.candidate().preview()?, Some(*bundle.digest()), &signers);
        self.node(&entry.node).bundle = Some((manifest.version, permissions));
        self.leave_behind(entry, manifest.version);
        Ok(())
    }

    /// A block holds on each node from when that node logs it, as one that is cut off from the store
    /// knows nothing of it. It also holds on nodes whose logs have ended, and on all that run beside
    /// the first release. A node that starts later may be of a store that was recovered without it.
    fn block(&mut self, entry: &Entry) -> Result<()> {
        let Some(Block { identity, id, at }) = block_in(entry)? else { return Ok(()) };
        let BlockSource { from_store } = details_of(entry)?;
        self.node(&entry.node);
        let has_ended = |name| self.ends.get(name).is_some_and(|end| **end < *entry.time);
        let holds_on = |name| from_store.is_none() || name == &entry.node || has_ended(name);
        let nodes = BTreeSet::from_iter(self.nodes.keys().filter(|name| holds_on(*name)).cloned());
        match self.blocks.get_mut(&identity) {
            Some(known) if known.id == id => known.nodes.extend(nodes),
            Some(known) if known.at > at => {}
            _ => drop(self.blocks.insert(identity, Blocked { id, at, nodes })),
        }
        Ok(())
    }

    /// Ends the rules before `version` on the nodes that have logged nothing since this change.
    fn leave_behind(&mut self, entry: &Entry, version: u64) {
        for (name, node) in &mut self.nodes {
            node.is_gone |= self.ends.get(name).is_some_and(|end| **end < *entry.time)
                && node.bundle.as_ref().is_none_or(|(own, _)| *own < version);
        }
    }

    fn permissions(
        &self,
        rules: &Rules,
        bundle: Option<Digest>,
        signers: &[String],
    ) -> Vec<Permission> {
        let is_asked = |it: &Identity| {
            // The key that is asked about may turn out to be one of a named client's.
            self.is_asked(it) || rules.issued_client(it).is_some()
        };
        let permission = |identity: Identity| {
            let is_allowed =
                |path| Request::parse(path).is_some_and(|it| rules.check(&identity, &it).is_ok());
            let allowed = self.paths.iter().filter(|(_, path)| is_allowed(path));
            let operations =
                Vec::from_iter(allowed.map(|(operation, _)| operation_name(*operation)));
            let policy = rules.policy_of(&identity);
            (!operations.is_empty()).then(|| Permission {
                identity,
                label: policy.and_then(|policy| policy.label(&identity)).map(str::to_owned),
                policy: policy.map(|policy| policy.name().to_owned()),
                operations,
                bundle,
                signers: signers.to_vec(),
            })
        };
        rules.identities().into_iter().filter(is_asked).filter_map(permission).collect()
    }

    /// Opens and closes grants so that they match what one node gives from `time` on.
    fn update(&mut self, name: &str, time: &str, action: &str) {
        let gives = self.given_by(name);
        let gave = std::mem::replace(&mut self.node(name).gives, gives.clone());
        for permission in gives.difference(&gave) {
            let (grant, giving) = self.open.entry(permission.clone()).or_insert_with(|| {
                let (permission, from) = (permission.clone(), time.to_owned());
                let grant =
                    Grant { permission, from, until: None, ended_by: None, nodes: BTreeSet::new() };
                (grant, BTreeSet::new())
            });
            grant.nodes.insert(name.to_owned());
            giving.insert(name.to_owned());
        }
        for permission in gave.difference(&gives) {
            let Some((grant, mut giving)) = self.open.remove(permission) else { continue };
            giving.remove(name);
            if giving.is_empty() {
                self.close(Grant {
                    until: Some(time.into()),
                    ended_by: Some(action.into()),
                    ..grant
                });
            } else {
                self.open.insert(permission.clone(), (grant, giving));
            }
        }
    }

    fn given_by(&self, name: &str) -> BTreeSet<Permission> {
        let node = &self.nodes[name];
        let (version, permissions) = match (&node.bundle, &node.configured) {
            _ if node.is_gone => return BTreeSet::new(),
            // A first start loads its bundle before it logs its configuration, and then serves.
            (_, None) if self.whole.contains(name) => return BTreeSet::new(),
            (Some((version, permissions)), _) => (*version, permissions),
            (None, Some(configured)) => (0, &configured.inline),
            (None, None) => return BTreeSet::new(),
        };
        let holds = |Permission { identity, policy, .. }: &&Permission| {
            // A bundle's root counts only if the node names it too.
            let is_named = node.configured.as_ref().is_none_or(|it| it.root == Some(*identity));
            let is_blocked = self.blocks.get(identity).is_some_and(|blocked| {
                blocked.nodes.contains(name)
                    && self.lifted.get(&blocked.id).is_none_or(|by| version < *by)
            });
            (policy.is_some() || is_named) && !is_blocked
        };
        permissions.iter().filter(holds).cloned().collect()
    }

    fn close(&mut self, grant: Grant) {
        let (since, until) = &self.period;
        // After a clock was set back, a grant can end before it begins.
        let start = grant.until.iter().fold(&grant.from, Ord::min);
        let end = grant.until.as_ref().map(|end| end.max(&grant.from));
        if until.as_ref().is_none_or(|until| start < until)
            && end.zip(since.as_ref()).is_none_or(|(end, since)| end > since)
        {
            self.closed.push(grant);
        }
    }
}
