//! The answers that a first run needs, from flags or from the operator.

use std::io::{self, BufRead, Read};
use std::net::IpAddr;
use std::path::{self, PathBuf};

use anyhow::{Context, Result, ensure};
use kesbox_keystore::hsm::Pin;
use kesbox_policy::Quoted;
use rustls::pki_types::DnsName;
use zeroize::Zeroizing;

use crate::artifacts::Location;
use crate::cli::output::print_raw;
use crate::cli::recover::{FILE_LIMIT, read_public_key};
use crate::config::Address;
use crate::files;
use crate::setup::{Folder, Holder, Plan};
use crate::signing::SignerFile;

#[derive(clap::Args, Default, PartialEq)]
pub struct Answers {
    /// The signers' files, from `kesbox signer init`: a primary's and a secondary's at least
    #[arg(long = "signer", value_name = "FILE", num_args = 1..)]
    signers: Vec<String>,

    /// Each custodian's SSH or age public key, or a file that holds it
    #[arg(long = "custodian", value_name = "KEY", num_args = 1..)]
    custodians: Vec<String>,

    /// How many custodians it takes to recover [default: 2]
    #[arg(long, value_name = "K")]
    threshold: Option<String>,

    /// The HSM's token, such as pkcs11:token=kesbox
    #[arg(long, value_name = "URI")]
    token: Option<String>,

    /// The HSM's PKCS#11 library [under the package, default: as in worker.env]
    #[arg(long)]
    module: Option<String>,

    /// A variable that the library reads; repeatable
    #[arg(long, value_name = "NAME=VALUE", value_parser = variable)]
    hsm_env: Vec<(String, String)>,

    /// Where the continuous copy goes: a folder, or s3://BUCKET/PREFIX with the AWS_* variables
    #[arg(long, value_name = "PLACE")]
    copy_to: Option<String>,

    /// The names and addresses by which clients reach this node, for its certificate
    #[arg(long = "host", value_name = "NAME", num_args = 1..)]
    hosts: Vec<String>,

    /// Listen on IP:PORT or :PORT [default: 127.0.0.1:7373]
    #[arg(long = "addr", value_name = "ADDRESS")]
    address: Option<String>,

    /// The name of the nodes that share these keys and policies [default: prod]
    #[arg(long)]
    fleet: Option<String>,
}

impl Answers {
    /// If one that has no default is missing, it asks for all that are missing.
    pub fn into_plan(self, folder: &Folder) -> Result<Plan> {
        let lists = [&self.signers, &self.custodians, &self.hosts];
        let asks = lists.iter().any(|list| list.is_empty())
            || self.token.is_none()
            || self.copy_to.is_none();
        let one =
            |given: Option<String>, flag: &str, question: &str, default| match (given, default) {
                (Some(given), _) => Ok(given),
                (None, Some(default)) if !asks => Ok(String::from(default)),
                (None, _) => ask(flag, question, default),
            };
        let several = |given: Vec<String>, flag, question| match given.is_empty() {
            true => ask(flag, question, None)
                .map(|line| line.split_whitespace().map(str::to_owned).collect()),
            false => Ok(given),
        };

        let signers = several(self.signers, "signer", "The signers' files")?;
        let signers =
            signers.iter().map(|it| Ok(SignerFile::read(it.as_ref())?.public_half().clone()));
        let signers = signers.collect::<Result<_>>()?;
        let custodians = several(self.custodians, "custodian", "The custodians' public key files")?;
        let custodians = custodians.into_iter().zip(1..).map(holder).collect::<Result<_>>()?;
        let threshold = one(self.threshold, "threshold", "Custodians needed", Some("2"))?;
        let threshold = threshold.parse().context("the threshold is a number from 2 to 255")?;
        let token = one(self.token, "token", "The HSM's token, as pkcs11:token=LABEL", None)?;
        let module = match folder.is_packaged() {
            true => one(self.module, "module", "Its library, unless worker.env has it", Some(""))?,
            false => one(self.module, "module", "Its PKCS#11 library", None)?,
        };
        let module = (!module.is_empty()).then(|| PathBuf::from(module)).map(|module| {
            if module.components().count() == 1 { Ok(module) } else { path::absolute(module) }
        });
        let copy_to = one(self.copy_to, "copy-to", "A folder or bucket for the copy", None)?;
        let copy_to = match copy_to.parse() {
            Ok(Location::Folder(path)) => path::absolute(path)?.to_string_lossy().into_owned(),
            _ => copy_to,
        };
        let hosts = several(self.hosts, "host", "The names by which clients reach this node")?;
        for host in &hosts {
            let is_valid = host.parse::<IpAddr>().is_ok() || DnsName::try_from(&**host).is_ok();
            ensure!(is_valid, "{} is no host name or address; leave out any port", Quoted(host));
        }
        let address = one(self.address, "addr", "Where to listen", Some("127.0.0.1:7373"))?;
        Ok(Plan {
            format: Plan::FORMAT,
            address: address.parse::<Address>().map_err(anyhow::Error::msg)?.0,
            fleet: one(self.fleet, "fleet", "The fleet's name", Some("prod"))?,
            module: module.transpose()?,
            hsm_env: self.hsm_env,
            hosts,
            token,
            copy_to,
            signers,
            custodians,
            threshold,
        })
    }
}

pub fn read_pin(file: &path::Path) -> Result<Zeroizing<String>> {
    Pin::read(file)?;
    files::read_text(file, FILE_LIMIT).map(Zeroizing::new)
}

pub fn ask_pin() -> Result<Zeroizing<String>> {
    let ask = |prompt| rpassword::prompt_password(prompt).map(Zeroizing::new);
    let pin = ask("The HSM's PIN: ").context("there is no terminal; give --pin-file")?;
    // A mistyped one would cost an attempt.
    ensure!(!pin.is_empty() && pin == ask("Once more: ")?, "the PINs are empty or differ");
    Ok(pin)
}

fn holder((name, number): (String, usize)) -> Result<Holder> {
    let key = read_public_key(&name).with_context(|| format!("custodian {number}"))?;
    Ok(Holder { name, public_key: key.to_string() })
}

fn variable(text: &str) -> Result<(String, String)> {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    let pair = text.split_once('=').filter(|(name, _)| is_name(name));
    pair.map(|(name, value)| (name.into(), value.into())).context("write NAME=VALUE")
}

fn ask(flag: &str, question: &str, default: Option<&str>) -> Result<String> {
    let shown = default.filter(|it| !it.is_empty()).map(|it| format!(" [{it}]"));
    print_raw(format!("{question}{}: ", shown.unwrap_or_default()).as_bytes())?;
    let mut line = String::new();
    io::stdin().lock().take(FILE_LIMIT).read_line(&mut line)?;
    let answer = Some(line.trim()).filter(|answer| !answer.is_empty()).or(default);
    answer.map(str::to_owned).with_context(|| format!("no answer; give one, or --{flag}"))
}
