//! From Vault's method and path to one of the operations that rules name.

use http::Method;
use kesbox_policy::Operation;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route<'a> {
    Encrypt,
    Decrypt,
    DataKey {
        shows_plaintext: bool,
    },
    Rewrap,
    /// The path may name the algorithm.
    Hmac(Option<&'a str>),
    Create,
    Read,
    Configure,
    Rotate,
    Delete,
    List,
    SealStatus,
    Leader,
    Health,
    LookUpToken,
    RenewToken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoRoute {
    Path,
    Method,
}

/// The part of `path` after its mount, if it is under one of `mounts`.
pub fn under_mount<'a>(path: &'a str, mounts: &[String]) -> Option<&'a str> {
    let path = path.strip_prefix("/v1/")?;
    mounts.iter().find_map(|mount| path.strip_prefix(mount)?.strip_prefix('/'))
}

/// Also gives the key's name, which the gate has yet to check.
pub fn find<'a>(
    method: &Method,
    path: &'a str,
    query: &str,
    mounts: &[String],
) -> Result<(Route<'a>, &'a str), NoRoute> {
    let is_write = matches!(*method, Method::PUT | Method::POST);
    let is_get = *method == Method::GET;
    let Some(rest) = under_mount(path, mounts) else {
        let (route, is_right_method) = match path {
            "/v1/sys/seal-status" => (Route::SealStatus, is_get),
            "/v1/sys/leader" => (Route::Leader, is_get),
            "/v1/sys/health" => (Route::Health, is_get || *method == Method::HEAD),
            "/v1/auth/token/lookup-self" => (Route::LookUpToken, is_get || is_write),
            "/v1/auth/token/renew-self" => (Route::RenewToken, is_write),
            _ => return Err(NoRoute::Path),
        };
        return if is_right_method { Ok((route, "")) } else { Err(NoRoute::Method) };
    };
    let mut parts = rest.split('/');
    let (route, name) = match [(); 4].map(|()| parts.next()) {
        [Some("keys"), None | Some(""), None, _] => {
            let asks_for_list = query.split('&').any(|pair| matches!(pair, "list=true" | "list=1"));
            let is_list = method == "LIST" || (is_get && asks_for_list);
            return if is_list { Ok((Route::List, "")) } else { Err(NoRoute::Method) };
        }
        [_, Some(""), ..] | [_, _, Some(""), _] => return Err(NoRoute::Path),
        [Some("keys"), Some(name), None, _] if is_get => return Ok((Route::Read, name)),
        [Some("keys"), Some(name), None, _] if *method == Method::DELETE => {
            return Ok((Route::Delete, name));
        }
        [Some("keys"), Some(name), None, _] => (Route::Create, name),
        [Some("keys"), Some(name), Some("rotate"), None] => (Route::Rotate, name),
        [Some("keys"), Some(name), Some("config"), None] => (Route::Configure, name),
        [Some("encrypt"), Some(name), None, _] => (Route::Encrypt, name),
        [Some("decrypt"), Some(name), None, _] => (Route::Decrypt, name),
        [Some("rewrap"), Some(name), None, _] => (Route::Rewrap, name),
        [Some("hmac"), Some(name), algorithm, None] => (Route::Hmac(algorithm), name),
        [Some("datakey"), Some(form @ ("plaintext" | "wrapped")), Some(name), None] => {
            (Route::DataKey { shows_plaintext: form == "plaintext" }, name)
        }
        _ => return Err(NoRoute::Path),
    };
    if is_write { Ok((route, name)) } else { Err(NoRoute::Method) }
}

impl Route<'_> {
    /// KES's path for it, which is what the rules judge and the audit log records.
    pub fn path(self, name: &str) -> String {
        [self.operation().path(), name].concat()
    }

    pub fn operation(self) -> Operation {
        match self {
            Self::Encrypt => Operation::KeyEncrypt,
            Self::Decrypt => Operation::KeyDecrypt,
            Self::DataKey { .. } => Operation::KeyGenerate,
            Self::Rewrap => Operation::KeyRewrap,
            Self::Hmac(_) => Operation::KeyHmac,
            Self::Create => Operation::KeyCreate,
            // No setting of Vault's can be changed here, so all that this does is describe the key.
            Self::Read | Self::Configure => Operation::KeyDescribe,
            Self::Rotate => Operation::KeyRotate,
            Self::Delete => Operation::KeyDelete,
            Self::List => Operation::KeyList,
            Self::SealStatus | Self::Leader => Operation::Version,
            Self::Health => Operation::Ready,
            Self::LookUpToken | Self::RenewToken => Operation::IdentitySelf,
        }
    }
}
