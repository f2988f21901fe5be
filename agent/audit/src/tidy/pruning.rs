//! Bringing the requests' chains back within their shares.

use anyhow::Result;

use super::folding::Folding;
use super::holdings::Holdings;
use crate::format::Chain;
use crate::read::source::Source;
use crate::write::chains::Chains;

#[derive(Default)]
pub struct Pruner {
    folding: Folding,
    holdings: Holdings,
}

impl Pruner {
    /// Prunes once, and says whether there was need. What it carries may call for another turn.
    pub fn prune_requests(&mut self, chains: &Chains) -> Result<bool> {
        let requests = chains.bounded(Chain::Requests);
        let Some(excess) = requests.excess()? else { return Ok(false) };
        let (source, _) = Source::snapshot(requests.appender.folder.path())?;
        // With half of the chain for lines that are carried, each pass through it frees the rest.
        let room = requests.usage().limit / 2;
        let noisy = || self.holdings.noisy(&source, &excess.segments, room);
        let noisy = requests.is_upgraded().then(noisy);
        self.folding.fold(chains, &source, excess.first_kept(), noisy.as_ref())?;
        requests.remove(&excess).map(|()| true)
    }
}
