//! The disk's bindings on swtpm and a LUKS header in a file, where a boot costs next to nothing.

use std::cell::RefCell;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use kesbox::appliance::bindings::{Binding, Boot, Volume};
use kesbox_harness::{Daemon, Run, Signal, eventually};
use kesbox_policy::Digest;
use tempfile::TempDir;

use crate::rig::assert_contains;
use crate::rig::build::in_tools;

const TCTI: &str = "swtpm:path=tpm.sock";
const KEY: &str = "key";
/// Stands for `cryptsetup open --token-only --token-id=N`, which takes only the kernel's TPM. It
/// unlocks a copy of the header that has no other token.
const OPEN: &str = r#"
    cp now/luks copy
    for id in 0 1 2; do [ --token-id=$id = $3 ] || cryptsetup token remove --token-id=$id copy || :; done
    systemd-cryptenroll copy --unlock-tpm2-device=$SYSTEMD_TPM2_DEVICE --recovery-key"#;
/// The kernel's resource manager would do the flushing.
const RUN: &str = r#""$0" "$@"; tpm2 flushcontext --transient-object"#;

struct Machine {
    tpm: Option<Daemon>,
    folder: TempDir,
    /// Copies of the header and the TPM, one after each step that changed either.
    moments: RefCell<Vec<String>>,
}

impl Machine {
    fn new() -> Self {
        let folder = TempDir::with_prefix("kesbox-test-").unwrap();
        let mut machine = Self { tpm: None, folder, moments: RefCell::default() };
        machine.sh("mkdir -p now/tpm && swtpm_setup --tpm2 --tpmstate now/tpm --pcr-banks sha256
             echo inner >key && truncate -s 4M now/luks
             cryptsetup luksFormat -q --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 \
                 --luks2-keyslots-size=2M now/luks key");
        machine.boot("a");
        machine
    }

    /// Cuts the power, and measures `image` as the firmware would.
    fn boot(&mut self, image: &str) {
        self.cut_power();
        let swtpm = "swtpm socket --tpm2 --tpmstate dir=now/tpm --flags not-need-init,startup-clear \
                     --server type=unixio,path=tpm.sock --ctrl type=unixio,path=tpm.sock.ctrl";
        self.tpm = Some(Daemon::start(&mut self.tool(&Vec::from_iter(swtpm.split_whitespace()))));
        eventually("the TPM listens", || {
            self.path("tpm.sock").exists() && self.path("tpm.sock.ctrl").exists()
        });
        self.measure(4, image);
    }

    fn cut_power(&mut self) {
        if let Some(mut tpm) = self.tpm.take() {
            tpm.end(Signal::SIGKILL);
            self.sh("rm -f tpm.sock* now/tpm/.lock");
        }
    }

    fn measure(&self, pcr: u8, program: &str) {
        let digest = hex::encode(Digest::of(program.as_bytes()).as_bytes());
        self.sh(&format!("tpm2 pcrextend {pcr}:sha256={digest}"));
    }

    fn open(&self) -> Option<Binding> {
        self.with_volume(|volume| volume.open("state")).ok()
    }

    fn opens_for(&mut self, image: &str) -> bool {
        self.boot(image);
        self.open().is_some()
    }

    /// Boots a confirmed image.
    fn settle_on(&mut self, image: &str) {
        self.boot(image);
        let own = self.open().unwrap_or_else(|| panic!("{image} is locked out"));
        self.with_volume(|volume| volume.keep_only(&own, KEY.as_ref(), |_| Ok(()))).unwrap();
    }

    fn admit(&self, image: &str) {
        let measured = [[0; 32], *Digest::of(image.as_bytes()).as_bytes()].concat();
        let next = Boot::Next(Digest::of(&measured));
        self.with_volume(|volume| volume.admit(next, KEY.as_ref())).unwrap();
    }

    fn bind_anew(&self) {
        self.with_volume(|volume| volume.bind_anew(KEY.as_ref())).unwrap();
    }

    /// Runs `check` on the machine as a power cut after each step of `change` would leave it.
    fn interrupt(&mut self, change: impl FnOnce(&mut Self), check: impl Fn(&mut Self)) {
        self.moments.take();
        change(self);
        let moments = self.moments.take();
        assert!(moments.len() >= 2, "{moments:?}");
        for moment in moments {
            self.cut_power();
            self.sh(&format!("rm -r now && cp -r {moment} now"));
            check(self);
        }
    }

    fn with_volume<T>(&self, work: impl FnOnce(&Volume) -> T) -> T {
        let run = |command: &mut Command| self.run(command);
        work(&Volume { partition: "now/luks".as_ref(), scratch: self.folder.path(), run: &run })
    }

    fn run(&self, command: &Command) -> Result<String> {
        let opens = command.get_args().any(|word| word == "open");
        let mut tool = self.tool(&["sh", "-ec", if opens { OPEN } else { RUN }]);
        let outcome = tool.arg(command.get_program()).args(command.get_args()).run();
        ensure!(outcome.code == Some(0), "{command:?}: {}", outcome.stderr);
        let changes = ["evictcontrol", "--unlock-key-file", "luksKillSlot", "remove"];
        if command.get_args().any(|word| changes.iter().any(|change| word == *change)) {
            let copy = self.sh("copy=$(mktemp -dp .) && cp -rT now $copy && echo $copy");
            self.moments.borrow_mut().push(copy.trim().to_owned());
        }
        Ok(outcome.stdout)
    }

    fn sh(&self, script: &str) -> String {
        self.tool(&["sh", "-ec", script]).succeeds()
    }

    fn tool(&self, words: &[&str]) -> Command {
        let mut command = in_tools(self.folder.path(), words);
        command.env("TPM2TOOLS_TCTI", TCTI).env("SYSTEMD_TPM2_DEVICE", TCTI);
        command
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

#[test]
fn a_withdrawn_image_stays_out_even_with_a_saved_header() {
    let mut machine = Machine::new();
    machine.bind_anew();
    assert!(!machine.opens_for("b"));
    for pcr in [2, 7, 12, 13, 15] {
        machine.boot("a");
        machine.measure(pcr, "something else");
        assert!(machine.open().is_none(), "PCR {pcr}");
    }

    machine.boot("a");
    let withdrawn = machine.open().unwrap();
    machine.admit("b");
    let saved = fs::read(machine.path("now/luks")).unwrap();
    machine.settle_on("b");
    // Keeping only what is gone would leave nothing.
    let kept = machine.with_volume(|volume| volume.keep_only(&withdrawn, KEY.as_ref(), |_| Ok(())));
    assert_contains(&kept.unwrap_err().to_string(), "no longer in its header");
    // This one's parent takes the place of the first.
    machine.admit("c");
    fs::write(machine.path("now/luks"), saved).unwrap();
    assert!(!machine.opens_for("a"));
    assert!(machine.opens_for("b"));
}

#[test]
fn no_power_cut_in_an_update_or_its_rollback_locks_the_disk() {
    let mut machine = Machine::new();
    machine.bind_anew();
    let tries_again = |machine: &mut Machine| {
        machine.settle_on("a");
        assert!(!machine.opens_for("b"));
        machine.boot("a");
        machine.admit("b");
        assert!(machine.opens_for("b"));
    };
    machine.interrupt(|machine| machine.admit("b"), tries_again);
    machine.interrupt(|machine| machine.settle_on("a"), tries_again);

    machine.sh("cp now/luks saved");
    let finishes = |machine: &mut Machine| {
        machine.settle_on("b");
        machine.sh("cp saved now/luks");
        assert!(!machine.opens_for("a"));
    };
    machine.interrupt(|machine| machine.settle_on("b"), finishes);
}

#[test]
fn no_power_cut_in_replacing_the_first_releases_binding_locks_the_disk() {
    let mut machine = Machine::new();
    machine
        .sh("systemd-cryptenroll now/luks --unlock-key-file=key --tpm2-device=auto --tpm2-pcrs=7");
    assert!(machine.opens_for("any"));
    let finishes = |machine: &mut Machine| {
        machine.settle_on("b");
        assert!(!machine.opens_for("a"));
        assert!(machine.opens_for("b"));
    };
    machine.interrupt(|machine| machine.settle_on("b"), finishes);
}

#[test]
fn a_new_volume_adopts_no_parent_and_a_trial_of_the_tpm_leaves_none() {
    let machine = Machine::new();
    machine
        .sh("systemd-cryptenroll now/luks --unlock-key-file=key --tpm2-device=auto --tpm2-pcrs=7");
    let first_releases = machine.open().unwrap();
    let check = |has_custodians| {
        machine.with_volume(|volume| volume.check_can_keep_only(&first_releases, has_custodians))
    };
    assert_contains(&check(false).unwrap_err().to_string(), "no custodians");
    check(true).unwrap();

    let prepare = |is_new| machine.with_volume(|volume| volume.prepare_creation(is_new));
    assert_ne!(prepare(true).unwrap(), prepare(true).unwrap());
    assert_contains(&prepare(true).unwrap_err().to_string(), "clear the TPM");
    assert!(prepare(false).is_ok() && check(true).is_err() && machine.open().is_some());
}
