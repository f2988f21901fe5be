//! Who may do what, and who says so: rules, bundles, signatures and trust.
//!
//! Everything here is a pure decision. Nothing reads a file, a socket or the clock.

#![forbid(unsafe_code)]

mod identity;
mod operation;
mod pattern;
mod policy;
mod rules;
mod text;

pub use identity::{Digest, Identity, NotAHash};
pub use operation::{Operation, Request};
pub use pattern::{MAX_RULE_LENGTH, MAX_WILDCARD_SEGMENTS, RuleFault};
pub use policy::{
    MAX_IDENTITIES, MAX_POLICIES, MAX_RULES, MAX_RULES_PER_POLICY, Policy, PolicyError,
    PolicyFault, PolicySource, Warning,
};
pub use rules::{Permit, Refusal, Rules};
pub use text::{MAX_NAME_LENGTH, MAX_TEXT_LENGTH, Quoted, is_valid_name, listing_prefix};
