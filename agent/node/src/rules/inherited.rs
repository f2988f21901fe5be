//! The rules that a copy of the store holds, for whoever makes a store of it.

use anyhow::Result;
use kesbox_keystore::Backup;
use kesbox_policy::UnverifiedBundle;

use super::blocks::Blocks;
use super::records::{BLOCKS_DOCUMENT, BUNDLE_DOCUMENT};
use crate::status::Block;

/// One fleet's. What the copy holds damaged is `None`.
pub struct InheritedRules {
    pub fleet: String,
    pub bundle: Option<UnverifiedBundle>,
    pub blocks: Option<Vec<Block>>,
}

impl InheritedRules {
    /// Empty for a store that has accepted no bundle.
    pub fn of(copy: &Backup) -> Result<Vec<Self>> {
        let all_blocks = copy.documents(BLOCKS_DOCUMENT)?;
        let of_fleet = |(name, archive): (String, Option<Vec<u8>>)| {
            let fleet = name[BUNDLE_DOCUMENT.len()..].to_owned();
            let bundle = archive.and_then(|archive| UnverifiedBundle::read(&archive).ok());
            let version = bundle.as_ref().map_or(0, |bundle| bundle.manifest().version);
            let own = all_blocks.iter().find(|(name, _)| name[BLOCKS_DOCUMENT.len()..] == fleet);
            let blocks =
                own.map_or(Some(Blocks::default()), |(_, json)| Blocks::parse(json.as_ref()?).ok());
            let blocks = blocks.map(|blocks| blocks.in_force(version).cloned().collect());
            Self { fleet, bundle, blocks }
        };
        Ok(copy.documents(BUNDLE_DOCUMENT)?.into_iter().map(of_fleet).collect())
    }
}
