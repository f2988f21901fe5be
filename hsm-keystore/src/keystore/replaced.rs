//! Records that were overwritten by a repair. One may hold the only copy of a version.

use super::Inner;
use super::error::{KeyError, Result};
use super::format::{VersionInfo, path};
use super::write::Found;
use crate::store::Transaction;

/// What each version's JSON begins with.
const VERSION_START: &[u8] = br#"{"info":"#;

impl Inner {
    pub(super) async fn set_aside(&self, found: &Found) -> Result<()> {
        for (shelf, value) in path::shelves(&found.name).iter().zip(&found.shelves) {
            let Some(value) = value else { continue };
            let write = vec![(path::replaced(shelf, value), Some(value.clone()))];
            self.store.commit(Transaction { expect: Vec::new(), write }).await?;
        }
        Ok(())
    }

    /// Cuts `doomed` out of all that was set aside for a name, and leaves the other versions.
    pub(super) async fn purge_set_aside(&self, name: &str, doomed: &[VersionInfo]) -> Result<()> {
        let traces: Vec<_> = doomed.iter().flat_map(traces_of).collect();
        for shelf in path::shelves(name) {
            for (path, old) in self.store.scan(&path::all_replaced(&shelf)).await? {
                let rest = without(&old, &traces);
                if rest.len() < old.len() {
                    let has_versions = starts_in(&rest).next().is_some();
                    let write = vec![(path.clone(), has_versions.then_some(rest))];
                    let cut =
                        self.store.commit(Transaction { expect: vec![(path, Some(old))], write });
                    cut.await?.then_some(()).ok_or(KeyError::Conflict)?;
                }
            }
        }
        Ok(())
    }
}

/// What shows a version in a damaged record. One wrong bit spoils one half of its ID at most.
fn traces_of(version: &VersionInfo) -> [String; 2] {
    let mut id = version.id.to_string();
    [id.split_off(id.len() / 2), id]
}

/// These values need not parse, so this goes by their text.
fn without(value: &[u8], traces: &[String]) -> Vec<u8> {
    let cuts: Vec<_> = [0].into_iter().chain(starts_in(value)).chain([value.len()]).collect();
    let pieces = cuts.windows(2).map(|cut| &value[cut[0]..cut[1]]);
    let is_spared = |piece: &&[u8]| {
        let text = String::from_utf8_lossy(piece);
        !traces.iter().any(|trace| text.contains(trace))
    };
    pieces.filter(is_spared).flatten().copied().collect()
}

fn starts_in(value: &[u8]) -> impl Iterator<Item = usize> {
    (0..value.len()).filter(|at| value[*at..].starts_with(VERSION_START))
}
