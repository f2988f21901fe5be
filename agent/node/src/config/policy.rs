//! `policy`: KES's inline policies, whose identities may come from the environment.

use std::collections::BTreeMap;

use kesbox_policy::PolicySource;
use serde::Deserialize;

use super::scalar::Scalar;

pub(super) type Section = BTreeMap<String, Option<Policy>>;

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct Policy {
    allow: Option<Vec<String>>,
    deny: Option<Vec<String>>,
    identities: Option<Vec<Scalar<Holder>>>,
}

/// An identity's text. The rules judge it later, and find a fault's line by searching for the
/// text, which they cannot do if there is none.
struct Holder(String);

impl std::str::FromStr for Holder {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().is_empty() { Err("an identity is empty") } else { Ok(Self(text.into())) }
    }
}

pub(super) fn sources(section: Section) -> BTreeMap<String, PolicySource> {
    let source = |Policy { allow, deny, identities }| PolicySource {
        allow: allow.unwrap_or_default(),
        deny: deny.unwrap_or_default(),
        identities: identities.into_iter().flatten().map(|Scalar(Holder(text))| text).collect(),
        ..PolicySource::default()
    };
    section.into_iter().map(|(name, policy)| (name, source(policy.unwrap_or_default()))).collect()
}
