//! What the kernel says of this process.

use nix::unistd::{SysconfVar, sysconf};

pub(crate) struct Process {
    pub(crate) cpus: usize,
    pub(crate) threads: u64,
    /// Resident bytes that no file backs.
    pub(crate) heap: u64,
    pub(crate) stack: u64,
}

impl Process {
    pub(crate) fn now() -> Self {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let field = |name| {
            let value = status.lines().find_map(|line| line.strip_prefix(name));
            value.and_then(|value| value.split_whitespace().next()?.parse().ok()).unwrap_or(0)
        };
        Self {
            cpus: sysconf(SysconfVar::_NPROCESSORS_ONLN).ok().flatten().unwrap_or(1) as usize,
            threads: field("Threads:"),
            heap: field("RssAnon:") * 1024,
            stack: field("VmStk:") * 1024,
        }
    }
}
