//! The time and memory that one piece of work takes.

use std::ffi::OsString;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kesbox_harness::{Node, eventually};
use nix::sys::prctl::set_child_subreaper;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::time::TimeValLike;
use nix::sys::wait::wait;

use crate::markdown::{Table, figure, mebibytes, micros_each, millis};
use crate::parts::LONGEST_STEP;
use crate::report::median;
use crate::site::processes;
use crate::system;

pub const TABLE: Table<6> = Table {
    text_columns: 1,
    columns: [
        ("Work", 24),
        ("Size", 8),
        ("Wall ms", 7),
        ("CPU ms", 7),
        ("CPU µs each", 0),
        ("Peak MiB", 0),
    ],
};

#[derive(Clone, Copy)]
pub struct Usage {
    pub wall: Duration,
    /// Of every process that took part, HSM workers included.
    pub cpu: Duration,
    /// Of the largest of them.
    peak_kib: u64,
}

impl Usage {
    /// Runs a command of the harness, which must succeed, and returns its standard output too.
    pub fn of_command(command: &Command) -> Result<(Self, String)> {
        let mut timer = Command::new(std::env::current_exe()?);
        timer.args(["time", "--"]).arg(command.get_program()).args(command.get_args());
        timer.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        timer.current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
        let output = timer.stdin(Stdio::null()).output()?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{:?} failed: {errors}", command.get_args());

        let figures = errors.lines().last().context("the timer printed nothing")?;
        let (wall, cpu, peak_kib) = serde_json::from_str(figures)?;
        Ok((Self { wall, cpu, peak_kib }, String::from_utf8(output.stdout)?))
    }

    /// What `work` takes of a running node.
    pub fn of_node<T>(node: &Node, work: impl FnOnce() -> Result<T>) -> Result<(Self, T)> {
        let pids = processes(node);
        let (cpu_before, started) = (system::cpu_time(&pids)?, Instant::now());
        let result = work()?;
        let (wall, cpu) = (started.elapsed(), system::cpu_time(&pids)? - cpu_before);
        Ok((Self { wall, cpu, peak_kib: system::peak_kib(node.pid())? }, result))
    }

    /// Starts a node and waits until it says that it is ready.
    pub fn of_start(node: &mut Node) -> Result<Self> {
        let client = node.root_client();
        let started = Instant::now();
        node.start();
        eventually("the node is ready", || client.get("/v1/ready").status == 200);
        let (wall, cpu) = (started.elapsed(), system::cpu_time(&processes(node))?);
        Ok(Self { wall, cpu, peak_kib: system::peak_kib(node.pid())? })
    }

    /// The median times of several runs, and their highest memory.
    pub fn median_of(runs: usize, mut run: impl FnMut() -> Result<Self>) -> Result<Self> {
        let runs = (0..runs).map(|_| run()).collect::<Result<Vec<_>>>()?;
        let of = |time: fn(&Self) -> Duration| {
            let seconds = median(runs.iter().map(|run| time(run).as_secs_f64()));
            Duration::from_secs_f64(seconds.unwrap_or(0.0))
        };
        let peak_kib = runs.iter().map(|run| run.peak_kib).max().unwrap_or(0);
        Ok(Self { wall: of(|run| run.wall), cpu: of(|run| run.cpu), peak_kib })
    }

    /// Adds what the server took to answer this client.
    pub fn with_server(self, server: Self) -> Self {
        Self { cpu: self.cpu + server.cpu, peak_kib: self.peak_kib.max(server.peak_kib), ..self }
    }

    pub fn cells(self, work: &str, size: u64) -> [String; 6] {
        [
            work.into(),
            size.to_string(),
            figure(millis(self.wall)),
            figure(millis(self.cpu)),
            micros_each(self.cpu, size),
            mebibytes(self.peak_kib),
        ]
    }
}

/// Runs a command, and ends standard error with its usage.
///
/// This is a process of its own because the kernel keeps one peak for all of a process's
/// children, and starts each child's peak at its parent's.
#[derive(clap::Args)]
pub struct Timer {
    #[arg(required = true)]
    command: Vec<OsString>,
}

impl Timer {
    pub fn run(self) -> Result<()> {
        system::end_children_on_panic();
        thread::spawn(|| {
            thread::sleep(LONGEST_STEP);
            panic!("the command did not end");
        });
        // An HSM worker that outlives the command counts too.
        set_child_subreaper(true)?;
        let started = Instant::now();
        let status = Command::new(&self.command[0]).args(&self.command[1..]).status()?;
        let wall = started.elapsed();
        ensure!(status.success(), "it ended with {status}");
        while wait().is_ok() {}

        let usage = getrusage(UsageWho::RUSAGE_CHILDREN)?;
        let micros = (usage.user_time() + usage.system_time()).num_microseconds();
        let cpu = Duration::from_micros(micros as u64);
        eprintln!("\n{}", serde_json::to_string(&(wall, cpu, usage.max_rss()))?);
        Ok(())
    }
}
