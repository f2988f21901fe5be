//! Which boots the TPM opens a LUKS volume for.
//!
//! Each admitted image has a key slot, whose secret is sealed to that image's measurements under a
//! parent key of its own. The parent is random and exists only in the TPM, so once it is evicted
//! even a saved copy of the volume's header is of no use.
//!
//! No step touches the binding that opened the volume until another stands for the same boot, and a
//! parent goes only after its slots. The power may therefore fail anywhere.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use kesbox_policy::Digest;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// Persistent handles in the owner's range: for the running image, and for the next.
const PARENTS: [u32; 2] = [0x8100_6b00, 0x8100_6b01];
/// Without `noda`, the TPM would count power cuts as guesses, and in the end lock itself.
const PARENT_ATTRIBUTES: &str =
    "fixedtpm|fixedparent|sensitivedataorigin|userwithauth|noda|restricted|decrypt";

pub struct Volume<'a> {
    pub partition: &'a Path,
    /// A folder in memory.
    pub scratch: &'a Path,
    /// Runs a program and returns its output.
    pub run: &'a dyn Fn(&mut Command) -> Result<String>,
}

/// One of the header's TPM tokens.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Binding {
    token: u32,
    slots: Vec<String>,
    parent: Option<u32>,
}

impl Binding {
    fn can_be_withdrawn(&self) -> bool {
        self.parent.is_some_and(|parent| PARENTS.contains(&parent))
    }
}

#[derive(Clone, Copy)]
pub enum Boot {
    Running,
    /// One that differs from the running one only in leaving this in PCR 4.
    Next(Digest),
}

impl Volume<'_> {
    /// Maps the volume as `name`, and returns the binding that served. The header is not
    /// authenticated, so this is the only one that is known to be ours.
    pub fn open(&self, name: &str) -> Result<Binding> {
        let mut refusal = anyhow!("it is bound to no TPM");
        for binding in self.bindings()? {
            let token = format!("--token-id={}", binding.token);
            match (self.run)(self.cryptsetup(&["open", "--token-only", &token]).arg(name)) {
                Ok(_) => return Ok(binding),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }

    /// Withdraws every other binding.
    ///
    /// The first release sealed to whatever its key signs, under the TPM's shared parent. Such a
    /// binding is replaced, and `remember` is told before it goes.
    pub fn keep_only(
        &self,
        own: &Binding,
        key: &Path,
        remember: impl FnOnce(&Binding) -> Result<()>,
    ) -> Result<()> {
        self.withdraw_all_but(Some(own))?;
        if own.can_be_withdrawn() {
            return Ok(());
        }
        let replacement = self.admit(Boot::Running, key)?;
        remember(&replacement)?;
        self.withdraw_all_but(Some(&replacement))
    }

    /// Withdraws every binding, and admits the running boot.
    pub fn bind_anew(&self, key: &Path) -> Result<()> {
        self.withdraw_all_but(None)?;
        self.admit(Boot::Running, key).map(drop)
    }

    /// Adds a binding beside at most one other. `key` is a file that opens the volume.
    pub fn admit(&self, boot: Boot, key: &Path) -> Result<Binding> {
        let parent = self.new_parent()?;
        let mut enrol = Command::new("systemd-cryptenroll");
        enrol.arg(self.partition).arg("--unlock-key-file").arg(key).arg("--tpm2-public-key=");
        (self.run)(enrol.args(sealing_options(parent, boot)))?;
        let added = self.bindings()?.into_iter().find(|binding| binding.parent == Some(parent));
        added.context("systemd-cryptenroll added no key slot")
    }

    /// The options with which systemd-repart binds a new volume to the running boot. It gets them
    /// even if the volume seems to exist, since its defaults would admit other images.
    ///
    /// A parent that is there already may have been planted, so none is adopted. None is evicted
    /// either, in case the volume exists after all.
    pub fn prepare_creation(&self, is_new: bool) -> Result<[String; 4]> {
        let parent = if is_new { self.new_parent()? } else { PARENTS[0] };
        Ok(sealing_options(parent, Boot::Running))
    }

    /// Fails if the TPM would refuse what [`Volume::keep_only`] has to do for this binding, or if
    /// that would add ways to lose the volume.
    pub fn check_can_keep_only(&self, own: &Binding, has_custodians: bool) -> Result<()> {
        if own.can_be_withdrawn() {
            return Ok(());
        }
        ensure!(
            has_custodians,
            "under this image, new firmware in a card locks the disk, and there are no custodians \
             to open it; once the previous image is back, apply settings that have `recovery`"
        );
        let trial = self.new_parent().and_then(|parent| self.evict(parent));
        trial.context("the TPM cannot bind the disk to this image alone")
    }

    fn withdraw_all_but(&self, kept: Option<&Binding>) -> Result<()> {
        let bindings = self.bindings()?;
        ensure!(
            kept.is_none_or(|kept| bindings.contains(kept)),
            "the key slot that opened the disk is no longer in its header"
        );
        for binding in bindings.iter().filter(|binding| Some(*binding) != kept) {
            for slot in &binding.slots {
                (self.run)(self.cryptsetup(&["luksKillSlot", "--batch-mode"]).arg(slot))?;
            }
            let token = format!("--token-id={}", binding.token);
            (self.run)(&mut self.cryptsetup(&["token", "remove", &token]))?;
        }
        for parent in self.parents_held()? {
            if Some(parent) != kept.and_then(|kept| kept.parent) {
                self.evict(parent)?;
            }
        }
        Ok(())
    }

    fn bindings(&self) -> Result<Vec<Binding>> {
        #[derive(Deserialize)]
        struct Header {
            tokens: BTreeMap<u32, Token>,
        }
        #[derive(Deserialize)]
        struct Token {
            r#type: String,
            keyslots: Vec<String>,
            /// The TPM library's serialisation of the parent, which begins with its handle.
            tpm2_srk: Option<String>,
        }
        let handle_in = |text: String| {
            Some(u32::from_be_bytes(*BASE64_STANDARD.decode(text).ok()?.first_chunk()?))
        };
        let header = (self.run)(&mut self.cryptsetup(&["luksDump", "--dump-json-metadata"]))?;
        let Header { tokens } = serde_json::from_str(&header).context("the header is damaged")?;
        let ours = tokens.into_iter().filter(|(_, token)| token.r#type == "systemd-tpm2");
        let bindings = ours.map(|(token, Token { keyslots, tpm2_srk, .. })| Binding {
            token,
            slots: keyslots,
            parent: tpm2_srk.and_then(handle_in),
        });
        Ok(bindings.collect())
    }

    fn parents_held(&self) -> Result<Vec<u32>> {
        let listed = self.tpm(&["getcap", "handles-persistent"])?.to_lowercase();
        Ok(PARENTS.into_iter().filter(|parent| listed.contains(&format!("{parent:#x}"))).collect())
    }

    /// The parent is not a primary key, because the TPM would derive that again for anyone.
    fn new_parent(&self) -> Result<u32> {
        let held = self.parents_held()?;
        let handle = PARENTS.into_iter().find(|parent| !held.contains(parent)).context(
            "two images are admitted already; if this is a new disk, clear the TPM in the firmware",
        )?;
        let folder = TempDir::new_in(self.scratch)?;
        let [primary, public, private, loaded] = ["primary", "public", "private", "loaded"]
            .map(|name| folder.path().join(name).display().to_string());
        let kind = ["--key-algorithm=ecc256:aes128cfb", "--attributes", PARENT_ATTRIBUTES];
        let parts = ["-C", &primary, "--public", &public, "--private", &private];
        self.tpm(&[&["createprimary", "--hierarchy=o", "-c", &primary], &kind[..]].concat())?;
        self.tpm(&[&["create"], &parts[..], &kind].concat())?;
        self.tpm(&[&["load", "-c", &loaded], &parts[..]].concat())?;
        self.tpm(&["evictcontrol", "--hierarchy=o", "-c", &loaded, &format!("{handle:#x}")])?;
        Ok(handle)
    }

    fn evict(&self, parent: u32) -> Result<()> {
        self.tpm(&["evictcontrol", "--hierarchy=o", "-c", &format!("{parent:#x}")]).map(drop)
    }

    fn tpm(&self, arguments: &[&str]) -> Result<String> {
        (self.run)(Command::new("tpm2").args(arguments))
    }

    fn cryptsetup(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("cryptsetup");
        command.args(arguments).arg(self.partition);
        command
    }
}

/// The same firmware drivers (PCR 2), boot loader and image (4) and Secure Boot keys (7), with
/// nothing added to the command line, credentials or initrd (12, 13), and no volume opened yet (15).
///
/// PCR 11 would not do in place of 2 and 4. An image measures itself into that one, so any program
/// that Secure Boot admits could put another image's value there.
fn sealing_options(parent: u32, boot: Boot) -> [String; 4] {
    let programs = match boot {
        Boot::Running => "4:sha256".to_owned(),
        Boot::Next(value) => format!("4:sha256={}", hex::encode(value.as_bytes())),
    };
    let untouched = [12, 13, 15].map(|pcr| format!("{pcr}:sha256={}", "0".repeat(64))).join("+");
    [
        "--tpm2-device=auto".into(),
        format!("--tpm2-seal-key-handle={parent:#x}"),
        format!("--tpm2-pcrs=2:sha256+{programs}+7:sha256+{untouched}"),
        "--tpm2-public-key-pcrs=".into(),
    ]
}
