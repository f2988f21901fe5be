//! The flags and variables that say which server to call, and as whom.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use reqwest::Url;
use zeroize::Zeroizing;

use super::Client;
use super::credentials::Credentials;
use crate::tls::client::Trust;

const DEFAULT_SERVER: &str = "127.0.0.1:7373";

// Of each list, the first variable that is set and not empty counts.
const SERVER: &[&str] = &["MINIO_KES_SERVER", "KES_SERVER", "MINIO_KMS_KES_ENDPOINT"];
const API_KEY: &[&str] = &["MINIO_KES_API_KEY", "KES_API_KEY", "MINIO_KMS_KES_API_KEY"];
const KEY_FILE: &[&str] = &["MINIO_KES_KEY_FILE", "KES_CLIENT_KEY", "MINIO_KES_CLIENT_KEY"];
const CERT_FILE: &[&str] = &["MINIO_KES_CERT_FILE", "KES_CLIENT_CERT", "MINIO_KES_CLIENT_CERT"];
const CA: &[&str] = &["KESBOX_CA", "MINIO_KMS_KES_CAPATH"];

// Flatten this into every command that calls a server.
#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct ConnectionArgs {
    /// Servers, comma-separated and tried in order [env: MINIO_KES_SERVER] [default: 127.0.0.1:7373]
    #[arg(short, long, value_name = "ADDRESS")]
    server: Option<String>,

    #[command(flatten)]
    access: AccessArgs,

    /// Accepted and ignored, as in KES
    #[arg(short, long, hide = true)]
    enclave: Option<String>,
}

// As whom to call a server, and how to know it.
#[derive(clap::Args)]
pub struct AccessArgs {
    #[command(flatten)]
    credentials: CredentialArgs,

    /// Trust only the CAs in this file or folder, not the system's [env: KESBOX_CA]
    #[arg(long, value_name = "PATH", conflicts_with = "insecure")]
    ca: Option<PathBuf>,

    /// Accept any server certificate, and so anyone who intercepts the connection
    #[arg(short = 'k', long)]
    insecure: bool,
}

#[derive(clap::Args)]
pub struct CredentialArgs {
    /// API key; other users can see arguments, so prefer the variable [env: MINIO_KES_API_KEY]
    #[arg(short, long, value_name = "KEY", conflicts_with_all = ["client_cert", "client_key"])]
    api_key: Option<String>,

    /// Client certificate, instead of an API key [env: MINIO_KES_CERT_FILE]
    #[arg(long, value_name = "FILE", requires = "client_key")]
    client_cert: Option<PathBuf>,

    /// Private key of the client certificate [env: MINIO_KES_KEY_FILE]
    #[arg(long, value_name = "FILE", requires = "client_cert")]
    client_key: Option<PathBuf>,
}

impl ConnectionArgs {
    /// Reads the credentials. The connection itself opens with the first request.
    pub fn connect(&self) -> Result<Client> {
        let servers = match (&self.server, variable(SERVER)?) {
            (Some(list), _) => parse_servers(list).context("--server")?,
            (None, Some((name, list))) => parse_servers(&list).context(name)?,
            (None, None) => parse_servers(DEFAULT_SERVER)?,
        };
        self.access.client_for(servers)
    }
}

impl AccessArgs {
    /// `list` is comma-separated.
    pub fn connect_to(&self, list: &str) -> Result<Client> {
        self.client_for(parse_servers(list)?)
    }

    fn client_for(&self, servers: Vec<Url>) -> Result<Client> {
        let credentials = self.credentials.read()?;
        let trust = match (self.insecure, self.ca.as_deref(), variable(CA)?) {
            (true, ..) => Trust::Anyone,
            (_, None, Some((name, path))) => {
                Trust::authorities(Some(Path::new(&*path))).context(name)?
            }
            (_, path, _) => Trust::authorities(path)?,
        };
        Client::new(servers, trust.into_tls(Some(credentials.certified_key))?, credentials.identity)
    }
}

impl CredentialArgs {
    /// Accepts any server that holds its certificate's key. The caller must compare that key with
    /// the one it expects before it sends anything.
    pub fn tls_for_a_pinned_server(&self) -> Result<rustls::ClientConfig> {
        Trust::Anyone.into_tls(Some(self.read()?.certified_key))
    }

    /// Flags replace all of the variables, so the two are never mixed.
    fn read(&self) -> Result<Credentials> {
        if let Some(key) = &self.api_key {
            return Credentials::from_api_key(&key.parse().context("--api-key")?);
        }
        if let (Some(cert), Some(key)) = (&self.client_cert, &self.client_key) {
            return Credentials::from_files(cert, key);
        }
        match (variable(API_KEY)?, variable(CERT_FILE)?, variable(KEY_FILE)?) {
            (Some((name, key)), None, None) => {
                Credentials::from_api_key(&key.parse().context(name)?)
            }
            (None, Some((_, cert)), Some((_, key))) => {
                Credentials::from_files(Path::new(&*cert), Path::new(&*key))
            }
            (Some((one, _)), Some((other, _)), _) | (Some((one, _)), _, Some((other, _))) => {
                bail!("both {one} and {other} are set; keep either the API key or the two files")
            }
            (None, Some((name, _)), None) => bail!("{name} is set; set {} too", KEY_FILE[0]),
            (None, None, Some((name, _))) => bail!("{name} is set; set {} too", CERT_FILE[0]),
            (None, None, None) => bail!(
                "no credentials: set {}, or {} and {}\n`kesbox identity new` makes new ones.",
                API_KEY[0],
                CERT_FILE[0],
                KEY_FILE[0]
            ),
        }
    }
}

fn variable(names: &[&'static str]) -> Result<Option<(&'static str, Zeroizing<String>)>> {
    for &name in names {
        match std::env::var_os(name).map(|value| value.into_string()) {
            Some(Ok(value)) if !value.is_empty() => return Ok(Some((name, value.into()))),
            Some(Err(_)) => bail!("{name} is not UTF-8 text"),
            _ => {}
        }
    }
    Ok(None)
}

fn parse_servers(list: &str) -> Result<Vec<Url>> {
    let entries = list.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    let servers = entries.map(parse_server).collect::<Result<Vec<_>>>()?;
    ensure!(!servers.is_empty(), "no address is given; write HOST:PORT");
    Ok(servers)
}

fn parse_server(entry: &str) -> Result<Url> {
    let host = ["https://", "http://"].iter().find_map(|scheme| entry.strip_prefix(scheme));
    let host = host.unwrap_or(entry).trim_end_matches('/');
    Url::parse(&format!("https://{host}"))
        .ok()
        .filter(|_| !host.contains(['/', '\\', '?', '#', '@', '{']))
        .with_context(|| format!("{entry:?} is not a server's address; write HOST:PORT"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_server_becomes_https() {
        let servers = parse_servers("a:7373, http://b:1/,https://[::1]:2,c,").unwrap();
        let servers: Vec<&str> = servers.iter().map(Url::as_str).collect();
        assert_eq!(servers, ["https://a:7373/", "https://b:1/", "https://[::1]:2/", "https://c/"]);
    }

    #[test]
    fn anything_but_a_host_and_port_is_refused() {
        for list in ["", ",", "a:port", "ftp://a", "a:1/kes", "me@a", "a?b", "kes{1...3}:7373"] {
            assert!(parse_servers(list).is_err(), "{list}");
        }
    }
}
