//! What the kernel knows of a server's processes, and where they run.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;

const THIS_THREAD: Pid = Pid::from_raw(0);

pub struct Cores {
    all: CpuSet,
    server: usize,
    load: usize,
}

impl Cores {
    /// The first and the last core that this process may use, which are unlikely to be two
    /// threads of one.
    pub fn choose() -> Result<Self> {
        let all = sched_getaffinity(THIS_THREAD)?;
        let cores: Vec<_> =
            (0..CpuSet::count()).filter(|&core| all.is_set(core) == Ok(true)).collect();
        match cores[..] {
            [server, .., load] => Ok(Self { all, server, load }),
            _ => bail!("the benchmark needs two cores: one for the server and one for the load"),
        }
    }

    /// Confines what `start` starts to the server's core, and all that follows to the load's.
    pub fn start_apart<T>(&self, start: impl FnOnce() -> Result<T>) -> Result<T> {
        move_to(self.server)?;
        let started = start();
        move_to(self.load).and(started)
    }

    /// Lets this thread, and what it starts from now on, run on any core.
    pub fn use_all(&self) -> Result<()> {
        Ok(sched_setaffinity(THIS_THREAD, &self.all)?)
    }
}

fn move_to(core: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(core)?;
    Ok(sched_setaffinity(THIS_THREAD, &only)?)
}

/// A release build aborts on a panic, and so drops none of the servers that it started.
pub fn end_children_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        for child in kesbox_harness::children_of(std::process::id()) {
            let _ = kill(Pid::from_raw(child as i32), Signal::SIGKILL);
        }
    }));
}

pub fn allow_many_connections() -> Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

/// User and system time of all their threads.
pub fn cpu_time(pids: &[u32]) -> Result<Duration> {
    let of = |&pid: &u32| {
        let time = clock_getcpuclockid(Pid::from_raw(pid as i32)).and_then(|clock| clock.now());
        time.map(Duration::from).with_context(|| format!("process {pid} is gone"))
    };
    pids.iter().map(of).sum()
}

/// The CPU time, in clock ticks, of each thread that has this name.
pub fn thread_ticks(pid: u32, name: &str) -> Result<Vec<u64>> {
    let after_name = format!("({name}) ");
    let of = |thread: fs::DirEntry| {
        let stat = fs::read_to_string(thread.path().join("stat")).ok()?;
        let user_and_system = stat.split_once(&after_name)?.1.split(' ').skip(11).take(2);
        user_and_system.map(|ticks| ticks.parse::<u64>().ok()).sum::<Option<u64>>()
    };
    Ok(fs::read_dir(format!("/proc/{pid}/task"))?.flatten().filter_map(of).collect())
}

/// Resident memory. Pages that the processes share count once for each.
pub fn resident_kib(pids: &[u32]) -> Result<u64> {
    memory_kib(pids, "VmRSS")
}

/// The part of it that is their own: heaps and stacks, without the pages of program files.
pub fn anonymous_kib(pids: &[u32]) -> Result<u64> {
    memory_kib(pids, "RssAnon")
}

/// The most that the process has had resident since it started.
pub fn peak_kib(pid: u32) -> Result<u64> {
    memory_kib(&[pid], "VmHWM")
}

fn memory_kib(pids: &[u32], name: &str) -> Result<u64> {
    let of = |pid| {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        field(&status, name)?.strip_suffix(" kB")?.parse::<u64>().ok()
    };
    pids.iter().map(|pid| of(pid).with_context(|| format!("process {pid} is gone"))).sum()
}

pub fn processor() -> String {
    let info = fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    field(&info, "model name").unwrap_or(std::env::consts::ARCH).to_owned()
}

fn field<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.split_once(':')?.1.trim()))
}
