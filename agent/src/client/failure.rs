//! Turning refusals and broken connections into messages that say what to do next.

use std::error::Error;
use std::fmt;
use std::io::Read;

use kesbox_policy::{Identity, Operation};
use percent_encoding::percent_decode_str;
use reqwest::Url;
use reqwest::blocking::Response;
use rustls::AlertDescription as Alert;

use super::address_of;
use crate::inert::Inert;
use crate::tls::{self, Distrust, DistrustKind};
use crate::wire::{BLOCKED_HEADER, Message};

const MESSAGE_LIMIT: u64 = 8192;

/// The server answered, with a status other than 200.
#[derive(Debug)]
pub struct Refused {
    pub status: u16,
    /// As the server sent it; displaying the error makes it inert.
    pub message: String,
    path: String,
    identity: Identity,
    is_blocked: bool,
}

impl Refused {
    pub(super) fn read(response: Response, identity: Identity) -> Self {
        let status = response.status();
        let path = percent_decode_str(response.url().path()).decode_utf8_lossy().into_owned();
        let is_blocked = response.headers().contains_key(BLOCKED_HEADER);
        let mut body = Vec::new();
        // The status alone still makes a message if the body breaks off.
        let _ = response.take(MESSAGE_LIMIT).read_to_end(&mut body);
        let message = match serde_json::from_slice(&body) {
            Ok(Message { message }) => message,
            Err(_) => String::from_utf8_lossy(&body).trim().to_owned(),
        };
        let message = if message.is_empty() { status.to_string() } else { message };
        Self { status: status.as_u16(), message, path, identity, is_blocked }
    }

    fn remedy(&self) -> Option<String> {
        let Self { identity, path, .. } = self;
        let remedy = match (self.status, self.message.as_str()) {
            _ if self.is_blocked => {
                return Some(format!(
                    "Identity {identity} is blocked; only a signed bundle lifts the block."
                ));
            }
            (403, "prohibited by policy" | "not authorized: insufficient permissions") => {
                return Some(format!(
                    "Identity {identity} may not call {}; `kesbox identity info` shows its rules.",
                    Inert(path)
                ));
            }
            (404, "key does not exist") if path.starts_with(Operation::KeyRestore.path()) => {
                "No key of that name is deleted: it has been purged, or was never there."
            }
            (404, "key does not exist") => {
                "`kesbox key ls` lists the keys, and `kesbox key restore` brings back a deleted one."
            }
            (404, "policy does not exist") => "`kesbox policy ls` lists the policies.",
            (404, "identity does not exist") if path == Operation::IdentitySelf.path() => {
                "It is not root and has no policy; have it added to a policy's `identities`."
            }
            (404, "identity does not exist") => "`kesbox identity ls` lists those with a policy.",
            (404, "404 page not found") => {
                "The server lacks this route; is it KES, or an older kesbox?"
            }
            (400, "key already exists") => {
                "Choose another name; `kesbox key rotate` gives an existing key a new version."
            }
            (400, "decryption failed: ciphertext is not authentic") => {
                "The key's name and the context must be those it was encrypted with."
            }
            (400, message) if message.ends_with("contains invalid characters") => {
                "A name is 1 to 80 of A-Z a-z 0-9 _ -, and neither begins nor ends with -."
            }
            (400, message) if message.starts_with("listing pattern") => {
                "Give the beginning of a name; a * may stand only at its end."
            }
            (_, message) if message.contains("deleted version") => {
                "`kesbox key versions NAME` shows which versions are deleted."
            }
            (503, "this node has no valid policy") => {
                "The server's log says why. Publish a signed bundle, or use `kesbox bundle push`."
            }
            (503, "the audit log cannot be written") => {
                "Make room on the disk of its state folder; the server then resumes by itself."
            }
            (500.., _) => "`kesbox status` and the server's log tell what is failing.",
            _ => return None,
        };
        Some(remedy.to_owned())
    }
}

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", Inert(&self.message))?;
        self.remedy().map_or(Ok(()), |remedy| write!(f, "\n{remedy}"))
    }
}

impl Error for Refused {}

/// Says why a request got no reply.
pub(super) fn explain(server: &Url, error: &reqwest::Error) -> String {
    let cause = tls::client::root_cause(error);
    let remedy = match (cause.downcast_ref::<Distrust>(), cause.downcast_ref()) {
        (Some(distrust), _) => trust_remedy(distrust.kind),
        (_, Some(error)) => tls_remedy(error),
        _ if error.is_connect() => {
            "Start the server, or name the right one with --server or MINIO_KES_SERVER."
        }
        _ => {
            "The request may or may not have been carried out; the server's log tells, and also \
             shows whether it refused the client certificate."
        }
    };
    format!(
        "no reply from {}: {}\n{remedy}",
        address_of(server),
        Inert(tls::client::explain(cause))
    )
}

fn trust_remedy(kind: DistrustKind) -> &'static str {
    match kind {
        DistrustKind::WrongName => {
            "Connect by a name or address that the server's certificate lists."
        }
        DistrustKind::OutOfDate => {
            "Renew the server's certificate, or correct this machine's clock."
        }
        DistrustKind::UnknownIssuer => {
            "Give the CA of the server's certificate with --ca or KESBOX_CA."
        }
        DistrustKind::Flawed => "Have the server's certificate issued again.",
    }
}

fn tls_remedy(error: &rustls::Error) -> &'static str {
    match error {
        rustls::Error::AlertReceived(Alert::CertificateExpired) => {
            "By the server's clock, the client certificate is out of date. Correct the clock, or \
             renew it for the same key to keep its identity."
        }
        rustls::Error::AlertReceived(_) => {
            "The server refused the client certificate. It must come from the server's tls.ca and \
             allow client authentication; an API key works only where tls.auth is off."
        }
        _ => "Check that this address is a key server's HTTPS port.",
    }
}
