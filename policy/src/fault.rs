//! Why a rule or a policy is refused.

use crate::identity::Identity;
use crate::text::{MAX_TEXT_LENGTH, Quoted};

/// The most alternatives that the braces in one segment of a deny rule may multiply out to.
pub const MAX_ALTERNATIVES: usize = 1024;

/// The longest rule, in bytes.
pub const MAX_RULE_LENGTH: usize = 256;

/// The most different segments in one set of policies that need more than a plain or final `*`.
/// Each becomes an automaton, which costs far more than a comparison.
pub const MAX_WILDCARD_SEGMENTS: usize = 4096;

const A_SOUND_DENIAL: &str = "it must match a route that needs a rule, with a whole name or \
    identity where the route takes one, as /v1/key/delete/app-* does";

/// Why a rule is malformed, or forbids less than it appears to.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RuleFault {
    #[error("is longer than {MAX_RULE_LENGTH} bytes")]
    TooLong,
    #[error("contains {0:?}, which no path can hold; remove it")]
    Character(char),
    #[error("must begin with \"/\" or \"*\", as in /v1/key/generate/my-key")]
    Start,
    #[error("contains \"**\"; a single final * already matches any rest of the path")]
    DoubleStar,
    #[error("is a malformed glob: {0}")]
    Glob(String),
    #[error("is past the limit of {MAX_WILDCARD_SEGMENTS} different wildcard segments")]
    TooManyWildcards,
    #[error("forbids nothing: {A_SOUND_DENIAL}")]
    DeniesNothing,
    #[error("has an alternative, {}, that forbids nothing: {A_SOUND_DENIAL}", Quoted(.0))]
    DeadAlternative(String),
    #[error(
        "names the listing of deleted keys; write delete to forbid deleting, or list to hide names"
    )]
    Deleted,
    #[error("has braces with no comma in them; write * for any name, or {{a,b}} for a choice")]
    NoChoice,
    #[error(
        "has {} in brackets, which match one character and list each once, as in [0-9a-f]; \
         write {{a,b}} for a choice of words or numbers",
        Quoted(.0)
    )]
    Class(String),
    #[error("has more than {MAX_ALTERNATIVES} alternatives in one segment; split it")]
    TooManyAlternatives,
}

/// Why a set of policies is refused.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("policy {}: {fault}", Quoted(.policy))]
pub struct PolicyError {
    pub policy: String,
    pub fault: PolicyFault,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PolicyFault {
    #[error("a name takes 1 to 80 of A-Z a-z 0-9 _ -, and cannot begin or end with -")]
    Name,
    #[error("rule {} {fault}", Quoted(.rule))]
    Rule { rule: String, fault: RuleFault },
    #[error("{} is not an identity; `kesbox identity of CERTIFICATE` prints one", Quoted(.0))]
    Identity(String),
    /// The text is not shown, since it is a client's whole secret.
    #[error("an API key stands among the identities; `kesbox identity of KEY` prints its identity")]
    ApiKey(String),
    #[error("identity {identity} is also in policy {}; it can have only one", Quoted(.other))]
    IdentityInTwoPolicies { identity: Identity, other: String },
    #[error("the client {} {why}", Quoted(.name))]
    Issued { name: String, why: &'static str },
    #[error("the client {} of this CA is also in policy {}; list it once", Quoted(.name), Quoted(.other))]
    IssuedTwice { name: String, other: String },
    #[error("identity {0} is the root identity, which cannot have a policy")]
    RootHasPolicy(Identity),
    #[error("{} has a label but is not among the identities; add it or drop the label", Quoted(.0))]
    LabelWithoutIdentity(String),
    #[error("label {} must be one line of at most {MAX_TEXT_LENGTH} visible bytes", Quoted(.0))]
    Label(String),
    #[error("past the limit of {limit} {what}")]
    Limit { limit: usize, what: &'static str },
}
