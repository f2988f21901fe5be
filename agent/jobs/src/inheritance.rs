//! Telling the operator which rules a copy brings with it, and what a store made of it awaits.

use anyhow::Result;
use kesbox_base::inert::Inert;
use kesbox_base::time::date;
use kesbox_keystore::Backup;
use kesbox_node::InheritedRules;
use kesbox_policy::Quoted;

use crate::{Output, Session};

/// Returns whether the copy has a bundle.
pub(crate) fn show(copy: &Backup, out: &dyn Output) -> Result<bool> {
    let fleets = InheritedRules::of(copy)?;
    if fleets.is_empty() {
        writeln!(out, "The copy holds no bundle and no blocks.")?;
    }
    for InheritedRules { fleet, bundle, blocks } in &fleets {
        let bundle = bundle.as_ref().map_or("damaged".into(), |bundle| {
            format!("version {}, {}", bundle.manifest().version, bundle.digest())
        });
        writeln!(out, "The copy's bundle for fleet {} is {bundle}.", Inert(fleet))?;
        let Some(blocks) = blocks else {
            writeln!(out, "Its list of blocked identities is damaged.")?;
            continue;
        };
        writeln!(out, "Blocked identities in it: {}", blocks.len())?;
        for block in blocks {
            writeln!(out, "- {}, since {}", block.identity, date(block.at))?;
        }
    }
    Ok(!fleets.is_empty())
}

/// A copy from before the first bundle would take any bundle that was ever signed.
pub(crate) fn must_resume(session: &Session, has_bundle: bool) -> bool {
    has_bundle || session.config.bundles.is_some()
}

pub(crate) fn show_awaited(copy: &Backup, out: &dyn Output) -> Result<()> {
    let Some(id) = copy.awaits()? else { return Ok(()) };
    writeln!(
        out,
        "Bundles, blocks and deletes from after that copy are not in it. So no node serves this \
         store until it has a new bundle with this line in its manifest:\nresumes: \"{id}\""
    )
}

pub(crate) fn show_doubts(names: &[String], out: &dyn Output) -> Result<()> {
    names.iter().map(|name| Quoted(name)).try_for_each(|name| {
        writeln!(
            out,
            "The copy ends with rival changes to key {name}. All their versions decrypt, and a new \
             one encrypts. If they were creating it, its HMACs may differ from those given then."
        )
    })
}
