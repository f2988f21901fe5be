//! What the package's units need besides the node's own folder.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use kesbox_policy::Quoted;
use nix::unistd::{User, chown};
use zeroize::Zeroizing;

use super::fresh::{self, Readers};
use super::{Folder, Plan};
use crate::artifacts::Location;

pub const SAMPLE_CONFIG: &str = include_str!("../../../packaging/config.yaml");
pub const PIN: &str = "/etc/kesbox-hsm/secrets/pin";
pub const SOCKET: &str = "/run/kesbox-hsm.sock";
pub const STATE: &str = "/var/lib/kesbox/agent";

const SAMPLE_WORKER_ENV: &str = include_str!("../../../packaging/worker.env");
const WORKER_ENV: &str = "/etc/kesbox-hsm/worker.env";
const DROP_IN: &str = "/etc/systemd/system/kesbox.service.d/continuous-copy.conf";
/// A session token is left out, since it would expire under the server.
const S3_VARIABLES: [&str; 7] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT_URL_S3",
    "AWS_CA_BUNDLE",
];

pub fn check(plan: &Plan) -> Result<()> {
    if let Some(text) = worker_env(plan)? {
        ensure!(
            fresh::is_absent_or(WORKER_ENV.as_ref(), SAMPLE_WORKER_ENV)?,
            "{WORKER_ENV} has been edited; leave out --module and --hsm-env, and see that it \
             has these settings:\n{}",
            text.trim_start_matches(SAMPLE_WORKER_ENV).trim()
        );
    }
    match plan.copy_to.parse()? {
        Location::Folder(_) => fresh::require_absent_or(DROP_IN.as_ref(), &drop_in(plan)?),
        _ => s3_environment().map(drop),
    }
}

pub fn prepare(folder: &Folder, plan: &Plan, server: &User) -> Result<()> {
    if let Some(text) = worker_env(plan)? {
        fresh::create_over_sample(
            WORKER_ENV.as_ref(),
            SAMPLE_WORKER_ENV,
            &text,
            crate::files::Access::Owner,
        )?;
    }
    let give = |path: &Path| {
        crate::files::create_private_folder(path)?;
        chown(path, Some(server.uid), Some(server.gid))
            .with_context(|| format!("cannot give {} to the user kesbox", path.display()))
    };
    give(&folder.file(Folder::SHARES))?;
    if let Location::Folder(copy) = plan.copy_to.parse()? {
        give(&copy)?;
        return fresh::create(DROP_IN.as_ref(), &drop_in(plan)?, Readers::Everyone);
    }
    fresh::create(&folder.file("secrets/environment"), &s3_environment()?, Readers::Only(None))
}

fn worker_env(plan: &Plan) -> Result<Option<String>> {
    let module =
        plan.module.iter().map(|it| assignment("KESBOX_HSM_MODULE", &it.to_string_lossy()));
    let others = plan.hsm_env.iter().map(|(name, value)| assignment(name, value));
    let lines = module.chain(others).collect::<Result<String>>()?;
    Ok((!lines.is_empty()).then(|| format!("{SAMPLE_WORKER_ENV}\n{lines}")))
}

fn drop_in(plan: &Plan) -> Result<String> {
    let is_plain = |c: char| c.is_alphanumeric() || "/._-".contains(c);
    let path = &plan.copy_to;
    ensure!(path.chars().all(is_plain), "{} must be of letters, digits and /._-", Quoted(path));
    // With the dash, a lost mount stops the copy and not the server.
    Ok(format!("[Service]\nReadWritePaths=-{path}\n"))
}

fn s3_environment() -> Result<Zeroizing<String>> {
    let mut text = Zeroizing::new(String::new());
    for (place, name) in S3_VARIABLES.into_iter().enumerate() {
        match std::env::var(name) {
            Ok(value) => text.push_str(&assignment(name, &value)?),
            Err(_) => ensure!(place >= 2, "set {name}, which the server needs for the copy"),
        }
    }
    Ok(text)
}

/// Between single quotes, systemd takes everything but a single quote as it stands.
fn assignment(name: &str, value: &str) -> Result<String> {
    ensure!(!value.contains(['\'', '\n']), "{name} cannot hold a single quote or a line break");
    Ok(format!("{name}='{value}'\n"))
}
