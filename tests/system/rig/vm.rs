//! QEMU with Secure Boot and a TPM. The guest reaches nothing but a token and a clock that we
//! run for it.

use std::fs::{self, File};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;

use kesbox_harness::{Daemon, Port, Run, Signal, Token, eventually};
use tempfile::TempDir;

use super::build::{in_tools, write};
use super::{Notice, ntp, watch};

#[derive(Clone, Copy)]
pub enum Hardware {
    Virtio,
    /// An NVMe disk, Intel network cards, a firmware TPM and a screen.
    Server,
    /// A SATA disk, an older card and a TPM chip.
    OlderServer,
}

pub struct Vm {
    hardware: Hardware,
    /// QEMU, then the TPM.
    running: Option<[Daemon; 2]>,
    /// How much of the console has been looked at.
    seen: usize,
    folder: TempDir,
    pub agent: Port,
    pub gateway: Port,
}

impl Hardware {
    fn devices(self) -> String {
        match self {
            Self::Virtio => "-device virtio-blk-pci,drive=d,bootindex=1 -device virtio-rng-pci \
                             -device virtio-net-pci,netdev=n,romfile= -device tpm-tis,tpmdev=t0"
                .into(),
            Self::Server => format!(
                "-device nvme,serial=1,drive=d,bootindex=1 -device VGA,romfile= \
                 -device e1000e,netdev=n,romfile= -device tpm-crb,tpmdev=t0 \
                 -device igb,netdev=ntp,mac={},romfile= -netdev dgram,id=ntp,\
                 local.type=unix,local.path=card.sock,remote.type=unix,remote.path=ntp.sock",
                ntp::CARD
            ),
            Self::OlderServer => "-device ide-hd,drive=d,bootindex=1 \
                                  -device e1000,netdev=n,romfile= -device tpm-tis,tpmdev=t0"
                .into(),
        }
    }
}

impl Vm {
    /// Where the guest finds its network HSM.
    pub const HSM: (&str, u16) = ("10.0.2.100", 1792);
    /// What the firmware prints at each boot.
    pub const BOOT: &str = "BdsDxe: starting";

    /// A machine that is switched off, with the image on its disk and its certificate in the firmware.
    pub fn create(image: &Path, hardware: Hardware) -> Self {
        let folder = TempDir::with_prefix("kesbox-test-").unwrap();
        let vm = Self {
            hardware,
            running: None,
            seen: 0,
            folder,
            agent: Port::reserve(),
            gateway: Port::reserve(),
        };
        Command::new("cp")
            .arg(image.join("disk.raw"))
            .arg(image.join("secure-boot.crt"))
            .arg(vm.path(""))
            .succeeds();
        File::options().write(true).open(vm.path("disk.raw")).unwrap().set_len(4 << 30).unwrap();
        vm.trust(&["secure-boot.crt"]);
        vm.replace_tpm();

        fs::create_dir(vm.path("tokens")).unwrap();
        write(
            &vm.path("softhsm2.conf"),
            format!("directories.tokendir = {}\n", vm.path("tokens").display()),
        );
        let (label, pin, so_pin) = (Token::LABEL, Token::PIN, Token::SO_PIN);
        vm.sh(&format!(
            "softhsm2-util --init-token --free --label {label} --pin {pin} --so-pin {so_pin}"
        ));
        vm.set_hsm_online(true);
        ntp::serve(&vm.path("ntp.sock"), &vm.path("card.sock"));
        vm
    }

    /// Resets the firmware's keys to certificates in its folder.
    pub fn trust(&self, certificates: &[&str]) {
        let owner = "6b6573b0-0000-4000-8000-000000000001";
        let db: String =
            certificates.iter().map(|file| format!(" --add-db {owner} {file}")).collect();
        let key = format!("{owner} {}", certificates[0]);
        self.sh(&format!(
            "virt-fw-vars -i /usr/share/OVMF/OVMF_VARS_4M.fd -o firmware.fd \
             --set-pk {key} --add-kek {key} {db} --secure-boot"
        ));
    }

    pub fn replace_tpm(&self) {
        self.sh("rm -rf tpm && mkdir tpm && swtpm_setup --tpm2 --tpmstate tpm --pcr-banks sha256");
    }

    /// Applies to new connections.
    pub fn set_hsm_online(&self, online: bool) {
        let serve = format!("exec p11-kit remote {} 2>/dev/null\n", Token::MODULE);
        write(&self.path("hsm.sh"), if online { &serve } else { "" });
    }

    /// Switches it on, with strings for the firmware to pass to the system.
    pub fn power_on(&mut self, smbios: &[&str]) {
        let swtpm = "swtpm socket --tpm2 --tpmstate dir=tpm --ctrl type=unixio,path=tpm.sock";
        let _ = fs::remove_file(self.path("tpm.sock"));
        let tpm = Daemon::start(&mut self.tool(swtpm));
        eventually("the TPM listens", || self.path("tpm.sock").exists());

        let mut qemu = self.tool(
            "qemu-system-x86_64 -nodefaults -display none -serial stdio \
             -machine q35,smm=on -accel tcg -cpu max -m 2048 \
             -global driver=cfi.pflash01,property=secure,value=on \
             -drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.secboot.fd \
             -drive if=pflash,format=raw,file=firmware.fd \
             -chardev socket,id=t,path=tpm.sock -tpmdev emulator,id=t0,chardev=t \
             -drive if=none,id=d,format=raw,file=disk.raw \
             -fw_cfg name=opt/org.tianocore/IPv4PXESupport,string=n \
             -fw_cfg name=opt/org.tianocore/IPv6PXESupport,string=n",
        );
        let (agent, gateway, (host, port)) =
            (self.agent.address(), self.gateway.address(), Self::HSM);
        qemu.arg("-netdev").arg(format!(
            "user,id=n,restrict=on,ipv6=off,hostfwd=tcp:{agent}-:7373,hostfwd=tcp:{gateway}-:7374,\
             guestfwd=tcp:{host}:{port}-cmd:/bin/sh hsm.sh"
        ));
        qemu.args(self.hardware.devices().split_whitespace());
        for text in smbios {
            qemu.arg("-smbios").arg(format!("type=11,value={text}"));
        }
        (self.running, self.seen) = (Some([Daemon::start(&mut qemu), tpm]), 0);
    }

    pub fn cut_power(&mut self) {
        for mut part in self.running.take().expect("it is off") {
            part.end(Signal::SIGKILL);
        }
        // QEMU ends a moment after the script that started it.
        eventually("its ports are free", || TcpListener::bind(self.gateway.address()).is_ok());
    }

    /// Waits for the next boot, and returns its first notice that has an address.
    pub fn next_boot(&mut self) -> Notice {
        self.wait_for_text(Self::BOOT);
        self.wait_for("the console has a notice", |text| {
            let address = text.find("10.0.2.15:7374")?;
            Notice::first_in(&text[text[..address].rfind("kesbox image")?..])
        })
    }

    /// Waits for text on the console. Later waits look only beyond it.
    pub fn wait_for_text(&mut self, wanted: &str) {
        self.seen += self.wait_for(wanted, |text| text.find(wanted)) + wanted.len();
    }

    /// How often it has booted since it was switched on.
    pub fn boots(&self) -> usize {
        self.console().matches(Self::BOOT).count()
    }

    /// Everything on the console since it was switched on.
    pub fn console(&self) -> String {
        self.running.as_ref().expect("it is off")[0].log()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Runs a script in the tools tree, in its folder.
    pub fn sh(&self, script: &str) -> String {
        self.tool("sh -c").arg(script).succeeds()
    }

    fn wait_for<T>(&mut self, what: &str, probe: impl Fn(&str) -> Option<T>) -> T {
        let qemu = &mut self.running.as_mut().expect("it is off")[0];
        watch(qemu, what, |text| probe(&text[self.seen..]))
    }

    fn tool(&self, words: &str) -> Command {
        let mut command = in_tools(self.folder.path(), &Vec::from_iter(words.split_whitespace()));
        command.env("SOFTHSM2_CONF", self.path("softhsm2.conf"));
        command
    }
}
