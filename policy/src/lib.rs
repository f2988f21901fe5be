//! Who may do what, and who says so: rules, bundles, signatures and trust.
//!
//! Everything here is a pure decision. Nothing reads a file, a socket or the clock.

#![forbid(unsafe_code)]

mod alternative;
mod bundle;
mod compare;
mod denial;
mod fault;
mod identity;
mod issued;
mod listing;
mod operation;
mod pattern;
mod policy;
mod rate;
mod rules;
mod text;
mod trust;

pub use bundle::{
    BundleError, Candidate, Endorsement, Expected, MAX_ARCHIVE_SIZE, MAX_UNPACKED_SIZE, Manifest,
    Succession, Unblock, UnverifiedBundle, VerifiedBundle,
};
pub use bundle::{DeletedVersion, KeyRule, Period, Purge};
pub use compare::{Access, access_gained};
pub use fault::{
    MAX_ALTERNATIVES, MAX_RULE_LENGTH, MAX_WILDCARD_SEGMENTS, PolicyError, PolicyFault, RuleFault,
};
pub use identity::{Digest, Identity, NotAHash};
pub use issued::{ClientName, IssuedClient, IssuedSource, Issuer};
pub use operation::{Operation, Request};
pub use policy::{
    MAX_IDENTITIES, MAX_POLICIES, MAX_RULES, MAX_RULES_PER_POLICY, Policy, PolicySource, Warning,
};
pub use rate::{Rate, Rates};
pub use rules::{Permit, Refusal, Rules};
pub use text::{MAX_TEXT_LENGTH, Quoted, is_valid_name, listing_prefix};
pub use trust::{
    Attestation, KeyVersion, MAX_TRUST_SIZE, PublicKey, Role, Signature, SignatureFault, Signer,
    Trust, TrustError, TrustFile,
};
