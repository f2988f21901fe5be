//! `kesbox doctor`: tries each part of a set-up, and says how to mend what is wrong.

use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kesbox_jobs::Session;
use kesbox_keystore::hsm::Worker;
use kesbox_keystore::{Status, StoreSettings};
use kesbox_node::artifacts::Location;
use kesbox_node::disks::Disks;
use kesbox_node::status::{ConfiguredHsm, Fault};
use kesbox_policy::Expected;
use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{AccessFlags, access};
use serde_json::json;

use super::output::{Inert, cost_of_a_dead_disk, date, print_json, print_line};
use crate::bundles::read_trust;
use crate::config::{BundleSettings, Config, Overrides};
use crate::files::MIB;
use crate::signing::BlockingArtifacts;
use crate::tls::{Acceptor, EXPIRY_WARNING};

#[derive(clap::Args)]
pub struct Args {
    /// The configuration file
    #[arg(long, value_name = "FILE")]
    config: PathBuf,
    #[command(flatten)]
    overrides: Overrides,
    /// Print each finding as a line of JSON
    #[arg(long)]
    json: bool,
}

type Check = fn(&Config) -> Result<Vec<Finding>>;

/// What a check found, short of a fault.
enum Finding {
    Good(String),
    Warning(String),
}

use Finding::{Good, Warning};

impl Args {
    pub(super) fn of(config: PathBuf) -> Self {
        Self { config, overrides: Overrides::default(), json: false }
    }

    pub fn run(self) -> Result<()> {
        let config = Config::load(&self.config)?.overridden(&self.overrides);
        let checks: [(&str, Check); 6] = [
            ("address", address),
            ("tls", tls),
            ("secrets", secrets),
            ("keys", keys),
            ("policy", policy),
            ("outage", |config| Ok(outage(config))),
        ];
        let mut faults = 0;
        for (part, check) in checks {
            let print = |verdict: &str, text: String| match self.json {
                true => print_json(
                    &json!({"verdict": verdict.to_lowercase(), "part": part, "message": text}),
                ),
                false => print_line(format!("{verdict:8} {part:8} {}", Inert(text))),
            };
            match check(&config) {
                Ok(findings) => findings.into_iter().try_for_each(|finding| match finding {
                    Good(text) => print("ok", text),
                    Warning(text) => print("warning", text),
                })?,
                Err(error) => {
                    faults += 1;
                    print("FAULT", format!("{error:#}"))?;
                }
            }
        }
        ensure!(faults == 0, "{faults} of the checks found a fault");
        Ok(())
    }
}

fn address(config: &Config) -> Result<Vec<Finding>> {
    let address = config.address;
    Ok(vec![match std::net::TcpListener::bind(address) {
        Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {
            Warning(format!("{address} is in use; unless that is kesbox, change `address`"))
        }
        bound => {
            let remedy = "use an address of this machine and a port from 1024 up";
            bound.with_context(|| format!("cannot listen on {address}; {remedy}"))?;
            Good(format!("{address} is free"))
        }
    }])
}

fn tls(config: &Config) -> Result<Vec<Finding>> {
    let acceptor = Acceptor::load(&config.tls()?)?;
    let findings = acceptor.expiries().map(|(setting, expiry)| {
        let (left, text) = (Timestamp::now().duration_until(expiry), date(expiry));
        ensure!(left.is_positive(), "{setting} expired on {text}; replace the file");
        Ok(if left < EXPIRY_WARNING {
            Warning(format!("{setting} expires on {text}; replace the file"))
        } else {
            Good(format!("{setting} is valid until {text}"))
        })
    });
    let flaws = acceptor.ca_flaws.iter().map(|flaw| Ok(Warning(format!("tls.ca: {flaw}"))));
    findings.chain(flaws).collect()
}

fn secrets(config: &Config) -> Result<Vec<Finding>> {
    let pins = config.hsms.iter().chain(&config.next_hsm).filter_map(|hsm| match &hsm.worker {
        Worker::Child { pin_file, .. } => Some(pin_file.clone()),
        Worker::Socket(_) => None,
    });
    let is_public =
        |path: &Path| path.metadata().is_ok_and(|file| file.permissions().mode() & 0o4 != 0);
    let public = pins.chain(config.tls().map(|tls| tls.key)).filter(|path| is_public(path));
    let mut findings: Vec<_> = public
        .map(|path| Warning(format!("every user may read {}; run chmod o-r on it", path.display())))
        .collect();
    let (lockable, _) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    if lockable < 4 * MIB {
        let remedy = "raise it with `ulimit -l` or LimitMEMLOCK=";
        findings.push(Warning(format!("only {lockable} bytes of keys can be locked; {remedy}")));
    }
    if findings.is_empty() {
        findings.push(Good("the key and PIN files are private, and memory can be locked".into()));
    }
    Ok(findings)
}

fn keys(config: &Config) -> Result<Vec<Finding>> {
    let session = Session::new(&config.path)?;
    let keystore = session.keystore()?;
    session.block_on(keystore.check_hsms());
    let latency = session.block_on(keystore.ready());
    if latency.is_ok() {
        access(&config.state, AccessFlags::W_OK).with_context(|| {
            format!("cannot write to {}; give it to the server's user", config.state.display())
        })?;
        session.block_on(keystore.check_writes());
        // Whatever stops the count is among the faults below.
        session.block_on(keystore.count_missing_copies()).ok();
    }
    let status = Status { store: latency.clone(), ..keystore.status() };
    let mut faults = Fault::of_storage(&status, &Disks::of(config).measure());
    let hsms = ConfiguredHsm::all(&session.serving_hsms()?, &status);
    faults.extend(Fault::of_hsms(&hsms, &status));
    let faults =
        Vec::from_iter(faults.iter().map(|(fault, why)| format!("{}: {why}", fault.name())));
    ensure!(faults.is_empty(), faults.join("; "));
    let latency = latency?;
    let holds =
        |hsm: &ConfiguredHsm| Good(format!("the HSM holds this store's wrapping key, {}", hsm.key));
    let mut findings = Vec::from_iter(hsms.iter().map(holds));
    findings.push(Good(format!("the store answers in {latency:.1?}")));
    for (applies, warning) in [
        (
            status.recovery.is_none(),
            "there is no recovery key; add one with `kesbox recover custodians`",
        ),
        (
            status.versions_in_no_backup > 0 && config.backup.is_none(),
            "some key versions are in no backup; run `kesbox backup`",
        ),
        (
            matches!(&config.store, StoreSettings::Sqlite { path } if is_on_the_network(path)),
            "the store is on a network file system, where two machines that share it can destroy \
             it; use a local disk or etcd",
        ),
        (
            status.rewrapping,
            "a rewrap is unfinished, or a removal is; run `kesbox hsm rewrap` or `hsm remove` again",
        ),
        (
            status.format == Some(1) || status.accepts_earlier_key,
            "the store is not wholly in the newest format and under its latest key; once every \
             node runs this release, run `kesbox store upgrade`",
        ),
    ] {
        findings.extend(applies.then(|| Warning(warning.into())));
    }
    findings.extend(continuous_copy(&session)?);
    Ok(findings)
}

fn is_on_the_network(path: &Path) -> bool {
    // NFS, and SMB under its two drivers, as statfs(2) lists them.
    const KINDS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];
    nix::sys::statfs::statfs(path)
        .is_ok_and(|disk| KINDS.contains(&(disk.filesystem_type().0 as u32)))
}

fn continuous_copy(session: &Session) -> Result<Vec<Finding>> {
    let (config, keystore) = (&session.config, session.keystore()?);
    let (status, copy) = (keystore.status(), keystore.copy_status());
    let Some(place) = copy.as_ref().and_then(|copy| copy.place.as_ref()) else {
        let remedy = "this node creates no key until it has `backup.to` as the others do";
        ensure!(copy.is_none(), "the store keeps a continuous copy; {remedy}");
        let cost = status.recovery.map(|_| cost_of_a_dead_disk(status.versions_in_no_backup));
        return Ok(Vec::from_iter(cost.map(|cost| Warning(format!("no continuous copy: {cost}")))));
    };
    let mut findings = vec![Good(match session.block_on(keystore.inspect_copy())? {
        true => format!("the continuous copy in {place} reads back whole"),
        false => format!("the server will begin the continuous copy in {place}"),
    })];
    let disk = |path: &Path| path.metadata().ok().map(|file| file.dev());
    let folder = config.backup.as_ref().map(|backup| &backup.location);
    if let (Some(Location::Folder(folder)), StoreSettings::Sqlite { path }) =
        (folder, &config.store)
        && disk(folder) == disk(path)
    {
        findings.push(Warning("it is on the store's own disk, and would die with it".into()));
    }
    Ok(findings)
}

fn policy(config: &Config) -> Result<Vec<Finding>> {
    let rules = config.inline_rules()?;
    let warnings = config.warnings(&rules).into_iter().map(Warning);
    if let Some(bundles) = &config.bundles {
        return Ok(warnings.chain([published_bundle(bundles)?]).collect());
    }
    ensure!(
        !rules.identities().is_empty(),
        "admin.identity is no identity and there are no policies, so nobody is served; \
         set `bundles`"
    );
    let unsigned = "whoever can edit this file decides who has access; set `bundles` to need two";
    Ok(warnings.chain([Warning(unsigned.into())]).collect())
}

fn published_bundle(settings: &BundleSettings) -> Result<Finding> {
    let (trust, fleet) = (read_trust(&settings.trust)?, &settings.fleet);
    let Some(store) = &settings.store else {
        return Ok(Good("the trust file is valid; bundles come by `kesbox bundle push`".into()));
    };
    let remedy = format!("nothing is published for fleet {fleet}; run `kesbox bundle publish`");
    let bundle = BlockingArtifacts::open(store)?.published(fleet)?.context(remedy)?;
    let bundle = trust.verify(&bundle, Expected::policy(Some(fleet))).context(
        "the published bundle does not verify; mend the trust file or publish another bundle",
    )?;
    Ok(Good(format!("version {} verifies: {}", bundle.manifest().version, bundle.digest())))
}

fn outage(config: &Config) -> Vec<Finding> {
    let lease = humantime::format_duration(config.cache.lease());
    vec![Good(format!(
        "keys in use ride out {lease} without the HSM or the store; cache.expiry.offline raises that"
    ))]
}
