//! What can be asked of a server, and how a path names it.

use crate::identity::Identity;
use crate::text::{is_valid_name, listing_prefix};

/// How rules grant an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grant {
    /// Needs no rule.
    Open,
    /// Any allow rule that matches its path.
    Matching,
    /// Only an allow rule that begins with its path. A wildcard written for KES, which had no such
    /// route, must not reach it.
    SpelledOut,
    /// Allowed when all of these are, with the same argument, and its own path is not denied.
    As(&'static [Operation]),
}

macro_rules! operations {
    ($($name:ident $path:literal $grant:expr,)*) => {
        /// One route of the API.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Operation { $($name,)* }

        impl Operation {
            /// Every operation; `operation as usize` is its index here.
            pub const ALL: [Self; [$($path),*].len()] = [$(Self::$name),*];

            /// The route's path. It ends in `/` if an argument follows.
            pub const fn path(self) -> &'static str {
                match self { $(Self::$name => $path,)* }
            }

            pub(crate) const fn grant(self) -> Grant {
                use {Grant::*, Operation::*};
                match self { $($name => $grant,)* }
            }
        }
    };
}

// Paths are tried in this order, so the busiest come first. None is a prefix of another.
operations! {
    KeyGenerate      "/v1/key/generate/"          Matching,
    KeyDecrypt       "/v1/key/decrypt/"           Matching,
    KeyEncrypt       "/v1/key/encrypt/"           Matching,
    KeyHmac          "/v1/key/hmac/"              Matching,
    KeyDescribe      "/v1/key/describe/"          Matching,
    KeyCreate        "/v1/key/create/"            Matching,
    KeyImport        "/v1/key/import/"            Matching,
    KeyList          "/v1/key/list/"              Matching,
    KeyDelete        "/v1/key/delete/"            Matching,
    KeyBulkGenerate  "/v1/key/bulk/generate/"     As(&[KeyGenerate]),
    KeyBulkDecrypt   "/v1/key/bulk/decrypt/"      As(&[KeyDecrypt]),
    KeyRewrap        "/v1/key/rewrap/"            As(&[KeyDecrypt, KeyEncrypt]),
    KeyRotate        "/v1/key/rotate/"            SpelledOut,
    KeyRotateHmac    "/v1/key/rotate-hmac/"       SpelledOut,
    KeyRetire        "/v1/key/retire/"            SpelledOut,
    KeyListDeleted   "/v1/key/deleted/"           SpelledOut,
    KeyRestore       "/v1/key/restore/"           SpelledOut,
    KeyPurge         "/v1/key/purge/"             SpelledOut,
    KeyVersions      "/v1/key/versions/"          SpelledOut,
    Version          "/version"                   Open,
    Ready            "/v1/ready"                  Matching,
    Status           "/v1/status"                 Matching,
    Api              "/v1/api"                    Matching,
    Metrics          "/v1/metrics"                Matching,
    AuditLog         "/v1/log/audit"              Matching,
    ErrorLog         "/v1/log/error"              Matching,
    PolicyDescribe   "/v1/policy/describe/"       Matching,
    PolicyRead       "/v1/policy/read/"           Matching,
    PolicyList       "/v1/policy/list/"           Matching,
    IdentityDescribe "/v1/identity/describe/"     Matching,
    IdentityList     "/v1/identity/list/"         Matching,
    IdentitySelf     "/v1/identity/self/describe" Open,
    IdentityBlock    "/v1/identity/block/"        SpelledOut,
    BundlePush       "/v1/bundle/push"            SpelledOut,
    BundleActive     "/v1/bundle/active"          SpelledOut,
    NodeStatus       "/v1/node/status"            SpelledOut,
    NodeMetrics      "/v1/node/metrics"           SpelledOut,
    OpenApi          "/v1/node/openapi"           SpelledOut,
}

// Sets of operations are kept as the bits of a `u64`.
const _: () = assert!(Operation::ALL.len() <= 64);

impl Operation {
    /// Whether a name, an identity or a listing prefix follows the path.
    pub const fn takes_argument(self) -> bool {
        matches!(self.path().as_bytes().last(), Some(b'/'))
    }

    /// Whether the argument is a listing prefix.
    pub const fn is_listing(self) -> bool {
        matches!(self, Self::KeyList | Self::KeyListDeleted | Self::PolicyList | Self::IdentityList)
    }

    /// Whether only a rule that begins with this operation's path grants it.
    pub const fn must_be_spelled_out(self) -> bool {
        matches!(self.grant(), Grant::SpelledOut)
    }

    /// The operations that must all be allowed for this one to be: itself, unless it is a bulk
    /// call or a rewrap.
    pub fn judged_as(&self) -> &[Self] {
        match self.grant() {
            Grant::As(others) => others,
            _ => std::slice::from_ref(self),
        }
    }

    /// Whether it only tells how the node is doing, which matters most when the node is unwell.
    pub const fn reports_health(self) -> bool {
        use Operation::*;
        matches!(self, Version | Api | Ready | Status | Metrics | NodeStatus | NodeMetrics)
    }

    pub(crate) const fn bit(self) -> u64 {
        1 << self as u32
    }
}

/// A path, split once into its operation and argument, so that what is authorised is what is used.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Request<'a> {
    operation: Operation,
    argument: &'a str,
    path: &'a str,
}

impl<'a> Request<'a> {
    /// Finds the route of a percent-decoded path. The argument is not validated: KES answers 403
    /// before 400. A listing without its final slash is taken as if the slash were there.
    pub fn parse(path: &'a str) -> Option<Self> {
        Operation::ALL.into_iter().find_map(|operation| {
            let route = operation.path();
            match path.strip_prefix(route) {
                Some(argument) if argument.is_empty() || operation.takes_argument() => {
                    Some(Self { operation, argument, path })
                }
                None if operation.is_listing() && route.strip_suffix('/') == Some(path) => {
                    Some(Self { operation, argument: "", path: route })
                }
                _ => None,
            }
        })
    }

    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The whole rest of the path after the route; empty if the route takes none.
    pub fn argument(&self) -> &'a str {
        self.argument
    }

    /// The argument as an identity. Only lower case counts: rules compare text, so another
    /// spelling of the same identity would slip past a deny rule.
    pub fn argument_as_identity(&self) -> Option<Identity> {
        self.argument.parse().ok().filter(|id: &Identity| id.to_string() == self.argument)
    }

    /// Whether the argument is the name or listing prefix that the route takes.
    pub fn has_valid_argument(&self) -> bool {
        match self.operation {
            operation if operation.is_listing() => listing_prefix(self.argument).is_some(),
            operation => !operation.takes_argument() || is_valid_name(self.argument),
        }
    }

    pub fn path(&self) -> &'a str {
        self.path
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_route_parses_to_itself() {
        for (index, operation) in Operation::ALL.into_iter().enumerate() {
            assert_eq!(operation as usize, index);
            let argument = if operation.takes_argument() { "a/b" } else { "" };
            let path = format!("{}{argument}", operation.path());
            let request = Request::parse(&path).unwrap();
            assert_eq!((request.operation(), request.argument()), (operation, argument));
        }
    }

    #[test]
    fn only_listings_may_lack_their_slash() {
        assert_eq!(Request::parse("/v1/key/list"), Request::parse("/v1/key/list/"));
        for path in ["", "/", "/v1/key/create", "/v1/status/", "/v1/statusx", "/v1/key/listx"] {
            assert_eq!(Request::parse(path), None, "{path}");
        }
    }
}
