//! Putting settings in force: their files, the firewall and the network.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::running::Running;
use crate::appliance::remote::task::Task;
use crate::appliance::settings::Settings;
use crate::appliance::{RUNTIME, firewall, system};
use crate::files::{self, Access};
use crate::worker_units;

/// `/etc/kesbox`, `/etc/kesbox-hsm` and `/etc/kesbox-hsm-next` lead into this link.
const IN_FORCE: &str = "/run/kesbox/settings";
const UNITS: &str = "/run/systemd/system";
const NETWORK: &str = "/run/systemd/network";
/// networkd acts after `reload` returns. Until it has, the old address could confirm the new one.
const NETWORK_START: Duration = Duration::from_secs(3);

#[derive(Default)]
pub(super) struct Installer {
    in_force: Option<Staged>,
}

/// Settings written out in memory, each part readable only by the user who needs it.
pub(super) struct Staged(TempDir);

impl Staged {
    pub fn new(settings: Option<&Settings>) -> Result<Self> {
        let folder = TempDir::with_prefix_in("settings-", RUNTIME)?;
        fs::set_permissions(&folder, Permissions::from_mode(0o711))?;
        for (path, file) in settings.iter().flat_map(|settings| &settings.content.files) {
            let (reader, path) = match path.split_once('/') {
                Some(("network", _)) => continue,
                Some(("hsm" | "hsm-next", _)) => ("kesbox-hsm", path.clone()),
                _ => ("kesbox", format!("agent/{path}")),
            };
            write_for(reader, folder.path(), path.as_ref(), &file.0).context(path)?;
        }
        Ok(Self(folder))
    }

    /// Has the agent's user read the configuration, since root should not follow its paths.
    pub fn checked(settings: &Settings) -> Result<Self> {
        let staged = Self::new(Some(settings))?;
        Running::start(&Task::CheckConfig(staged.0.path().join("agent")))?.end()?;
        Ok(staged)
    }
}

impl Installer {
    /// Leaves the agent stopped. With no settings, the appliance is as it was when new.
    pub fn install(&mut self, staged: Staged, settings: Option<&Settings>) -> Result<()> {
        firewall::apply(settings.map(|settings| &settings.sheet.firewall))?;
        configure_network(settings)?;
        // Secrets are bound to the settings that they came with. An agent that ran on would pair
        // its own trust file with the next settings' PIN, or its logged-in worker with their rules.
        system::systemctl(&["stop", system::AGENT])?;
        let link = staged.0.path().join("link");
        symlink(&staged.0, &link)?;
        fs::rename(link, IN_FORCE)?;
        self.in_force = Some(staged);
        add_workers()
    }
}

/// A worker that later settings leave out has no PIN and cannot start, so its units may stay.
fn add_workers() -> Result<()> {
    let sockets = worker_units::write("/".as_ref(), UNITS.as_ref())?;
    if !sockets.is_empty() {
        system::systemctl(&["daemon-reload"])?;
        system::run(Command::new("systemctl").arg("start").args(sockets))?;
    }
    Ok(())
}

fn write_for(reader: &str, root: &Path, path: &Path, content: &[u8]) -> Result<()> {
    files::create_private_folder(&root.join(files::folder_of(path)))?;
    fs::write(root.join(path), content)?;
    let group = system::user(reader)?.gid.as_raw();
    for part in path.ancestors().filter(|part| !part.as_os_str().is_empty()) {
        let mode = if part == path { 0o640 } else { 0o750 };
        chown(root.join(part), None, Some(group))?;
        fs::set_permissions(root.join(part), Permissions::from_mode(mode))?;
    }
    Ok(())
}

fn configure_network(settings: Option<&Settings>) -> Result<()> {
    let all = settings.iter().flat_map(|settings| &settings.content.files);
    let wanted: BTreeMap<_, _> = all
        .filter_map(|(path, file)| {
            Some((Path::new(NETWORK).join(path.strip_prefix("network/")?), file.0.clone()))
        })
        .collect();
    fs::create_dir_all(NETWORK)?;
    let mut present = BTreeMap::new();
    for entry in fs::read_dir(NETWORK)? {
        let path = entry?.path();
        present.insert(path.clone(), fs::read(path)?);
    }
    if present == wanted {
        return Ok(());
    }
    present.keys().try_for_each(fs::remove_file)?;
    wanted.iter().try_for_each(|(path, content)| files::write(path, content, Access::Everyone))?;
    system::run(Command::new("networkctl").arg("reload"))?;
    std::thread::sleep(NETWORK_START);
    Ok(())
}
