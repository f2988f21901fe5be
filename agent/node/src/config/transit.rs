//! `transit`: the paths under which Vault's Transit API is served.

use anyhow::{Result, ensure};
use kesbox_policy::{Operation, Quoted, is_valid_name};
use serde::Deserialize;

use super::scalar::Scalar;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    mounts: Option<Vec<Scalar<String>>>,
}

impl Section {
    /// Without outer slashes, and the longest first, so that `a/b` is not taken for `a`.
    pub(super) fn mounts(self) -> Result<Vec<String>> {
        let Some(written) = self.mounts else { return Ok(vec!["transit".into()]) };
        let mut mounts = Vec::new();
        for Scalar(text) in written {
            let (mount, text) = (text.trim().trim_matches('/'), Quoted(&text));
            ensure!(
                mount.split('/').all(is_valid_name),
                "transit.mounts: {text} is not a path of names made of A-Z a-z 0-9 _ -"
            );
            let of_kes = Operation::ALL.iter().filter_map(|route| route.path().split('/').nth(2));
            let first = mount.split('/').next();
            ensure!(
                of_kes.chain(["sys", "auth"]).all(|taken| Some(taken) != first),
                "transit.mounts: {text} would hide other routes; choose another path"
            );
            mounts.push(mount.to_owned());
        }
        mounts.sort_by_key(|mount| std::cmp::Reverse(mount.len()));
        Ok(mounts)
    }
}
