//! `kesbox identity`: making credentials, and finding out whose they are.

mod block;
mod new;

use std::path::Path;

use anyhow::{Context, Result};
use kesbox_policy::{Identity, Operation};
use zeroize::Zeroizing;

use super::input;
use super::ls::Listing;
use super::output::{self, Format};
use super::policy::rule_rows;
use crate::client::{self, ApiKey, ConnectionArgs, route};
use crate::tls::{key_pair, pem};
use crate::wire::{self, IdentityInfo};

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct IdentityArgs {
    /// Print the identity of an API key or a certificate, or the API key of an Ed25519 key file;
    /// `-` reads standard input. With nothing, print a new API key
    #[arg(value_name = "KEY_OR_FILE")]
    source: Option<String>,

    #[command(subcommand)]
    command: Option<IdentityCommand>,
}

#[derive(clap::Subcommand)]
enum IdentityCommand {
    /// Make an API key and, if asked, its key and certificate files
    New(new::New),
    /// Print the identity of an API key, a certificate, a request, or a public or private key
    Of {
        /// An API key, or a PEM or DER file [default: standard input]
        #[arg(value_name = "KEY_OR_FILE")]
        source: Option<String>,
    },
    /// Ask the server about an identity
    Info(Info),
    /// List the identities that the server knows
    Ls(Listing),
    /// Cut an identity off on every node, until a signed bundle lifts the block
    Block(block::Block),
}

impl IdentityArgs {
    pub fn run(self) -> Result<()> {
        match (self.command, self.source) {
            (Some(IdentityCommand::New(command)), _) => command.run(),
            (Some(IdentityCommand::Of { source }), _) => {
                print_bare(&Source::read(source)?.identity().to_string())
            }
            (Some(IdentityCommand::Info(command)), _) => command.run(),
            (Some(IdentityCommand::Ls(listing)), _) => listing.run(Operation::IdentityList),
            (Some(IdentityCommand::Block(command)), _) => command.run(),
            (None, None) => print_bare(&ApiKey::generate().expose()),
            (None, source) => match Source::read(source)? {
                Source::PrivateKey(key) => print_bare(&key.expose()),
                other => print_bare(&other.identity().to_string()),
            },
        }
    }
}

/// As in KES, a pipe gets no newline.
fn print_bare(text: &str) -> Result<()> {
    output::print_raw(text.as_bytes())?;
    if output::is_terminal() { output::print_line("") } else { Ok(()) }
}

enum Source {
    ApiKey(ApiKey),
    PrivateKey(ApiKey),
    Other(Identity),
}

impl Source {
    /// A mistyped API key must not be echoed as the name of a missing file.
    fn is_file_name(text: &str) -> bool {
        text != "-" && !text.trim().starts_with("kes:") && text.parse::<ApiKey>().is_err()
    }

    fn read(argument: Option<String>) -> Result<Self> {
        match argument {
            Some(path) if Self::is_file_name(&path) => {
                let text = pem::read_as_pem(Path::new(&path))?;
                Self::parse(&text).context(path)
            }
            argument => Self::parse(&input::text_or_stdin(argument, "API key")?),
        }
    }

    fn parse(text: &str) -> Result<Self> {
        if let Some(identity) = pem::parse_identity(text)? {
            Ok(Self::Other(identity))
        } else if text.contains("-----") {
            let key = pem::parse_private_key(text, || client::key_password("Password: "))?;
            let key = Zeroizing::new(key);
            let api_key = ApiKey::from_private_key(&key).map(Self::PrivateKey);
            api_key.or_else(|_| key_pair::identity_of(&key).map(Self::Other))
        } else {
            text.parse().map(Self::ApiKey).context("expected a PEM file or an API key")
        }
    }

    fn identity(&self) -> Identity {
        match self {
            Self::ApiKey(key) | Self::PrivateKey(key) => key.identity(),
            Self::Other(identity) => *identity,
        }
    }
}

#[derive(clap::Args)]
struct Info {
    /// The identity [default: the caller's own]
    identity: Option<String>,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Info {
    fn run(self) -> Result<()> {
        let client = self.connection.connect()?;
        // The server compares the text, as KES does, and knows hashes in lower case.
        let tidy = |text: String| text.parse().map_or(text, |hash: Identity| hash.to_string());
        let (identity, path) = match self.identity.map(tidy) {
            Some(identity) => (identity.clone(), route(Operation::IdentityDescribe, &identity)),
            None => (client.identity().to_string(), route(Operation::IdentitySelf, "")),
        };
        let context = || format!("identity {}", output::Inert(&identity));
        let mut info: IdentityInfo = client.get(&path).with_context(context)?;
        if self.format.json {
            info.identity.get_or_insert(identity);
            return output::print_json(&info);
        }
        let mut rows = vec![("Identity", identity)];
        rows.extend(info.label.map(|label| ("Label", label)));
        rows.extend(info.admin.then(|| ("Role", "root: may do anything".to_owned())));
        rows.extend(info.policy.map(|name| ("Policy", name)));
        rows.extend(info.blocked.map(|wire::Block { at, by, block, .. }| {
            ("BLOCKED", format!("since {}, by {by}, as block {block}", output::date(at)))
        }));
        // No server knows when an identity was made, whatever the reply's field is called.
        let date = output::date(info.created_at);
        rows.push(match info.bundle_version {
            Some(version) => ("Bundle", format!("version {version}, dated {date}")),
            None => ("Node start", date),
        });
        rows.extend(rule_rows(info.allow, info.deny));
        self.format.rows(&rows)
    }
}
