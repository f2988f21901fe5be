//! QEMU with Secure Boot and a TPM. The guest reaches nothing but a token that we run for it.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};
use std::process::Command;

use kesbox_harness::{Daemon, Port, Run, Signal, Token, eventually};
use tempfile::TempDir;

use super::build::{in_tools, write};
use super::{Notice, watch};

pub struct Vm {
    /// QEMU, then the TPM.
    running: Option<[Daemon; 2]>,
    /// How much of the console has been looked at.
    seen: usize,
    folder: TempDir,
    pub agent: Port,
    pub gateway: Port,
}

impl Vm {
    /// Where the guest finds its network HSM.
    pub const HSM: (&str, u16) = ("10.0.2.100", 1792);

    /// A machine that is switched off, with the image on its disk and its certificate in the firmware.
    pub fn create(image: &Path) -> Self {
        let folder = TempDir::with_prefix("kesbox-test-").unwrap();
        let vm = Self {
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
        vm.trust("secure-boot.crt");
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
        vm
    }

    /// Resets the firmware's keys to one certificate in its folder.
    pub fn trust(&self, certificate: &str) {
        let key = format!("6b6573b0-0000-4000-8000-000000000001 {certificate}");
        self.sh(&format!(
            "virt-fw-vars -i /usr/share/OVMF/OVMF_VARS_4M.fd -o firmware.fd \
             --set-pk {key} --add-kek {key} --add-db {key} --secure-boot"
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
             -chardev socket,id=t,path=tpm.sock -tpmdev emulator,id=t0,chardev=t -device tpm-tis,tpmdev=t0 \
             -drive if=none,id=d,format=raw,file=disk.raw -device virtio-blk-pci,drive=d,bootindex=1 \
             -device virtio-rng-pci -device virtio-net-pci,netdev=n,romfile= \
             -fw_cfg name=opt/org.tianocore/IPv4PXESupport,string=n \
             -fw_cfg name=opt/org.tianocore/IPv6PXESupport,string=n",
        );
        let (agent, gateway, (host, port)) =
            (self.agent.address(), self.gateway.address(), Self::HSM);
        qemu.arg("-netdev").arg(format!(
            "user,id=n,restrict=on,ipv6=off,hostfwd=tcp:{agent}-:7373,hostfwd=tcp:{gateway}-:7374,\
             guestfwd=tcp:{host}:{port}-cmd:/bin/sh hsm.sh"
        ));
        qemu.args(["-object", "filter-dump,id=f,netdev=n,queue=rx,maxlen=38,file=sent.pcap"]);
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
        self.wait_for_text("BdsDxe: starting");
        self.wait_for("the console has a notice", |text| {
            let address = text.find("10.0.2.15:7374")?;
            Notice::first_in(&text[text[..address].rfind("kesbox image")?..])
        })
    }

    /// Waits for text on the console. Later waits look only beyond it.
    pub fn wait_for_text(&mut self, wanted: &str) {
        self.seen += self.wait_for(wanted, |text| text.find(wanted)) + wanted.len();
    }

    /// Everything on the console since it was switched on.
    pub fn console(&self) -> String {
        self.running.as_ref().expect("it is off")[0].log()
    }

    /// Whether the guest has sent a packet to this port of the HSM's host, which QEMU then drops.
    pub fn has_sent_to_port(&self, port: u16) -> bool {
        let host = Self::HSM.0.parse::<Ipv4Addr>().unwrap().octets();
        // The IP header ends with the destination, and the two ports follow it.
        let is_match = |bytes: &[u8]| bytes[..4] == host && bytes[6..] == port.to_be_bytes();
        fs::read(self.path("sent.pcap")).unwrap().windows(8).any(is_match)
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
