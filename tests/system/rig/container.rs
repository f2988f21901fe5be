//! A real systemd, booted by systemd-nspawn with a network of its own.

use std::fs::{self, File};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use kesbox_harness::{Daemon, Run, Signal, eventually};
use nix::sched::{CloneFlags, setns};
use tempfile::TempDir;

use super::build::{IMAGE_ROOT, binary, debian_root, in_tools, write};
use super::{Notice, watch};

/// Booting one moves the calling thread into its network, along with whatever that thread starts
/// afterwards. So tests reach it, and it reaches their servers, on loopback.
pub struct Container {
    nspawn: Option<Daemon>,
    folder: TempDir,
    options: Vec<String>,
    cgroup: PathBuf,
    leader: String,
}

impl Container {
    /// A clean Debian system.
    pub fn debian() -> Self {
        Self::start(&debian_root(), |_| Vec::new())
    }

    /// The appliance's own root. Folders stand for its partitions, and a file for the LUKS header.
    pub fn appliance() -> Self {
        Self::appliance_of(&binary())
    }

    /// The same, with another release's program in it.
    pub fn appliance_of(program: &Path) -> Self {
        Self::appliance_with(program, None)
    }

    /// The built-in token's folder stands for an HSM that both reach.
    pub fn appliance_with_token_of(other: &Self) -> Self {
        let token = other.path("state/hsm");
        let option = format!("--bind={}:/var/lib/kesbox/hsm", token.display());
        Self::appliance_with(&binary(), Some(option))
    }

    fn appliance_with(program: &Path, option: Option<String>) -> Self {
        Self::start(&IMAGE_ROOT, |folder| {
            fs::copy(program, folder.join("root/usr/bin/kesbox")).unwrap();
            write(&folder.join("state/appliance/disk.key"), "inner key");
            fs::create_dir(folder.join("boot")).unwrap();
            File::create(folder.join("luks")).unwrap().set_len(20 << 20).unwrap();
            let format = "cryptsetup luksFormat -q --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 luks state/appliance/disk.key";
            in_tools(folder, &Vec::from_iter(format.split(' '))).succeeds();
            let bind = |name, place| format!("--bind={}:{place}", folder.join(name).display());
            let options = [
                "--read-only".into(),
                "--tmpfs=/var:mode=755".into(),
                bind("state", "/var/lib/kesbox"),
                bind("boot", "/boot"),
                bind("luks", "/dev/disk/by-partlabel/kesbox-state"),
            ];
            options.into_iter().chain(option).collect()
        })
    }

    /// A path in its folder: `root` is its root, and `state` an appliance's encrypted partition.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A program to run inside, as root.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("nsenter");
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin").env("HOME", "/root");
        command.args(["--all", "--root", "--wd", "--target", &self.leader]).args(arguments);
        command
    }

    pub fn shell(&self, script: &str) -> Command {
        self.command(&["bash", "-euo", "pipefail", "-c", &format!("cd /root\n{script}")])
    }

    /// Waits for an appliance's first notice since it booted.
    pub fn notice(&mut self) -> Notice {
        let notice =
            watch(self.nspawn.as_mut().unwrap(), "the console has a notice", Notice::first_in);
        self.wait_for_unit("kesbox-gateway.service");
        notice
    }

    /// Starts the software of an unenrolled appliance afresh, in the same network.
    pub fn restart_control(&mut self) -> Notice {
        let seen = self.nspawn.as_ref().unwrap().log().len();
        self.command(&["systemctl", "restart", "kesbox-control"]).succeeds();
        // The old process may show one more notice as it goes, which has no code.
        watch(self.nspawn.as_mut().unwrap(), "a new notice", |log| {
            let latest = seen + log[seen..].rfind("kesbox image ")?;
            Notice::first_in(&log[latest..]).filter(|notice| notice.code.is_some())
        })
    }

    pub fn wait_for_unit(&self, unit: &str) {
        eventually(unit, || self.command(&["systemctl", "is-active", unit]).run().code == Some(0));
    }

    pub fn enter_network(&self) {
        setns(self.network(), CloneFlags::CLONE_NEWNET).unwrap();
    }

    /// Makes a port on its loopback answer on that of the calling thread's network too.
    pub fn forward(&self, port: u16) {
        let address = (Ipv4Addr::LOCALHOST, port);
        let (listener, network) = (TcpListener::bind(address).unwrap(), self.network());
        thread::spawn(move || {
            setns(network, CloneFlags::CLONE_NEWNET).unwrap();
            for near in listener.incoming().map(Result::unwrap) {
                if let Ok(far) = TcpStream::connect(address) {
                    kesbox_harness::relay(near, far);
                }
            }
        });
    }

    /// Kills everything in it, and boots it again with a new network.
    pub fn power_cycle(&mut self) {
        self.cut_power();
        self.boot();
    }

    /// What an update, or its rollback, comes to for an appliance's state.
    pub fn power_cycle_into(&mut self, program: &Path) {
        self.cut_power();
        fs::copy(program, self.path("root/usr/bin/kesbox")).unwrap();
        self.boot();
    }

    fn start(root: &Path, prepare: impl FnOnce(&Path) -> Vec<String>) -> Self {
        let folder = TempDir::with_prefix("kesbox-test-").unwrap();
        Command::new("cp").arg("-a").arg(root).arg(folder.path().join("root")).succeeds();
        let groups = Command::new("findmnt").args(["-nfo", "TARGET", "-t", "cgroup2"]).succeeds();
        let cgroup = Path::new(groups.trim()).join(folder.path().file_name().unwrap());
        let options = prepare(folder.path());
        let mut container = Self { nspawn: None, folder, options, cgroup, leader: String::new() };
        container.boot();
        container
    }

    fn boot(&mut self) {
        fs::create_dir(&self.cgroup).unwrap();
        let nspawn = "systemd-nspawn --boot --private-network --console=read-only \
                      --system-call-filter=@memlock --register=no --keep-unit --link-journal=no --resolv-conf=off --timezone=off";
        // It sees the other containers' folders too, one of which may hold its token.
        let all = self.folder.path().parent().unwrap();
        let mut command = in_tools(all, &Vec::from_iter(nspawn.split_whitespace()));
        command.arg("--directory").arg(self.path("root"));
        let nspawn = self
            .nspawn
            .insert(Daemon::start(command.args(&self.options).env("CGROUP", &self.cgroup)));
        let processes = self.cgroup.join("payload/init.scope/cgroup.procs");
        self.leader = nspawn.wait_for("systemd starts", |_| {
            fs::read_to_string(&processes).ok()?.lines().next().map(str::to_owned)
        });
        self.wait_for_unit("multi-user.target");
        self.enter_network();
    }

    fn network(&self) -> File {
        File::open(format!("/proc/{}/ns/net", self.leader)).unwrap()
    }

    fn cut_power(&mut self) {
        if let Some(mut nspawn) = self.nspawn.take() {
            nspawn.end(Signal::SIGKILL);
        }
        let mut remove = Command::new("find");
        remove.arg(&self.cgroup).args(["-depth", "-type", "d", "-delete"]);
        eventually("its processes are gone", || remove.run().code == Some(0));
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if thread::panicking() {
            let journal = self.command(&["journalctl", "--no-pager", "--lines=60"]).run();
            eprintln!("--- end of the container's journal\n{}", journal.stdout);
        }
        self.cut_power();
    }
}
