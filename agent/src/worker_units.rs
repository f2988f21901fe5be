//! systemd units for any number of HSM workers, all made from those of the first.
//!
//! A template unit would not do: systemd names the service of an `Accept=yes` socket after the
//! connection, so the socket's own instance never reaches it.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::files::{self, MIB};

/// Each folder in it that has a `secrets/pin` stands for one more worker.
const SETTINGS: &str = "etc/kesbox-hsm";
const TEMPLATES: &str = "usr/lib/systemd/system";
/// The first would hide its variables from an appliance's signers, and the second has units already.
const RESERVED: [&str; 2] = ["secrets", "next"];

/// Writes the units that `units` lacks, for the system under `root`. Returns their sockets.
pub fn write(root: &Path, units: &Path) -> Result<Vec<String>> {
    let settings = root.join(SETTINGS);
    if !fs::exists(&settings)? {
        return Ok(Vec::new());
    }
    let template =
        |suffix| files::read_text(&root.join(TEMPLATES).join(format!("kesbox-hsm{suffix}")), MIB);
    let mut sockets = Vec::new();
    for entry in fs::read_dir(&settings).with_context(|| settings.display().to_string())? {
        let entry = entry?;
        let name = entry.file_name().display().to_string();
        let socket = format!("kesbox-hsm-{name}.socket");
        if !entry.path().join("secrets/pin").exists() || fs::exists(units.join(&socket))? {
            continue;
        }
        if !is_worker_name(&name) {
            tracing::error!(
                "{:?} gets no worker; name it with a-z, 0-9 and -, and not {RESERVED:?}",
                entry.path()
            );
            continue;
        }
        let service = template("@.service")?.replace("/etc/%p/", &format!("/{SETTINGS}/{name}/"));
        let wanted = format!("[Unit]\nWants={socket}\nAfter={socket}\n");
        // The socket last, since it is what marks the worker as made.
        for (file, text) in [
            (format!("kesbox-hsm-{name}@.service"), service),
            (format!("kesbox.service.d/hsm-{name}.conf"), wanted.clone()),
            (format!("sockets.target.d/kesbox-hsm-{name}.conf"), wanted),
            (socket.clone(), template(".socket")?),
        ] {
            let path = units.join(file);
            fs::create_dir_all(files::folder_of(&path))?;
            fs::write(&path, text).with_context(|| path.display().to_string())?;
        }
        sockets.push(socket);
    }
    Ok(sockets)
}

/// It goes into unit files, and into the path of a socket.
fn is_worker_name(name: &str) -> bool {
    !RESERVED.contains(&name)
        && name.len() <= 64
        && name.bytes().all(|c| matches!(c, b'a'..=b'z' | b'0'..=b'9' | b'-'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_folder_with_a_pin_and_a_plain_name_gets_units_of_its_own_once() {
        let (root, units) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let put = |path: String, text: &str| {
            fs::create_dir_all(files::folder_of(&root.path().join(&path))).unwrap();
            fs::write(root.path().join(path), text).unwrap();
        };
        assert_eq!(write(root.path(), units.path()).unwrap(), [""; 0]);
        put(
            format!("{TEMPLATES}/kesbox-hsm.socket"),
            include_str!("../../systemd/kesbox-hsm.socket"),
        );
        put(
            format!("{TEMPLATES}/kesbox-hsm@.service"),
            include_str!("../../systemd/kesbox-hsm@.service"),
        );
        for file in [
            "secrets/pin",
            "spare/secrets/pin",
            "vendor/client.conf",
            "a\nUser=root/secrets/pin",
            "secrets/secrets/pin",
            "next/secrets/pin",
        ] {
            put(format!("{SETTINGS}/{file}"), "");
        }
        assert_eq!(write(root.path(), units.path()).unwrap(), ["kesbox-hsm-spare.socket"]);
        let service = fs::read_to_string(units.path().join("kesbox-hsm-spare@.service")).unwrap();
        assert!(
            service.contains("pin:/etc/kesbox-hsm/spare/secrets/pin\n")
                && !service.contains("/etc/%p")
        );
        assert_eq!(write(root.path(), units.path()).unwrap(), [""; 0]);
    }
}
