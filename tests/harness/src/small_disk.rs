//! A file system that a test can fill up. It needs no privileges, and no other process sees it.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use crate::{Daemon, Node, Run, eventually, tool};

/// A tmpfs in a mount namespace of its own, which a node sees as its folder `disk`.
pub struct SmallDisk {
    holder: Daemon,
    mount: PathBuf,
}

impl SmallDisk {
    /// Every command of the node runs in the namespace from now on. Put things on the disk with
    /// settings such as `node.set("state", "disk/state")`.
    pub fn attach(node: &mut Node, mebibytes: usize) -> Self {
        let mount = node.path("disk");
        fs::create_dir(&mount).unwrap();
        let script = r#"mount -t tmpfs -o "size=$1" tmpfs "$0" && echo mounted && exec sleep 3600"#;
        let mut holder = Daemon::start(
            (tool("unshare").args(["--user", "--map-root-user", "--mount", "sh", "-c", script]))
                .arg(&mount)
                .arg(format!("{mebibytes}m")),
        );
        holder.wait_for_line("mounted");
        let target = format!("--target={}", holder.pid());
        let folder = format!("--wdns={}", node.path("").display());
        node.run_through(&["nsenter", &target, &folder, "-U", "-m", "--preserve-credentials"]);
        Self { holder, mount }
    }

    /// How the test itself reaches a file on the disk.
    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/root{}/{name}", self.holder.pid(), self.mount.display()).into()
    }

    /// Takes up all the room but `spare` bytes.
    pub fn fill(&self, spare: u64) {
        let mut filler = File::create(self.path("filler")).unwrap();
        let full = std::iter::repeat_with(|| filler.write_all(&[0; 1 << 16])).find_map(Result::err);
        assert_eq!(full.unwrap().kind(), ErrorKind::StorageFull);
        filler.set_len(filler.metadata().unwrap().len().saturating_sub(spare)).unwrap();
    }

    /// `mode` is `ro` or `rw`.
    pub fn remount(&self, mode: &str) {
        let (target, option) =
            (format!("--target={}", self.holder.pid()), format!("remount,bind,{mode}"));
        let flags = [&*target, "-U", "-m", "--preserve-credentials", "mount", "-o", &option];
        // It is refused while any file is open for writing.
        eventually("the disk is remounted", || {
            tool("nsenter").args(flags).arg(&self.mount).run().code == Some(0)
        });
    }

    pub fn clear(&self) {
        fs::remove_file(self.path("filler")).unwrap();
    }
}
