//! Child processes: commands that finish, and servers that run until they are dropped.

use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::process::{Child, Command, ExitStatus, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::NamedTempFile;

use crate::wait::{eventually_some, poll};

/// Runs a command to its end, within [`PATIENCE`](crate::PATIENCE).
pub trait Run {
    fn run_with_input(&mut self, input: &[u8]) -> Outcome;

    fn run(&mut self) -> Outcome {
        self.run_with_input(b"")
    }

    /// Expects exit status 0 and returns standard output.
    #[track_caller]
    fn succeeds(&mut self) -> String {
        self.run().success()
    }

    /// Expects exit status 1 and returns standard error.
    #[track_caller]
    fn fails(&mut self) -> String {
        self.run().failure()
    }
}

/// What a finished command left behind.
#[derive(Debug)]
pub struct Outcome {
    pub command: String,
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Expects exit status 0 and returns standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{}\n{}{}", self.command, self.stdout, self.stderr);
        self.stdout
    }

    /// Expects exit status 1 and returns standard error.
    #[track_caller]
    pub fn failure(self) -> String {
        assert_eq!(self.code, Some(1), "{}\n{}{}", self.command, self.stdout, self.stderr);
        self.stderr
    }
}

impl Run for Command {
    fn run_with_input(&mut self, input: &[u8]) -> Outcome {
        let [mut stdin, stdout, stderr] = [(); 3].map(|()| tempfile::tempfile().unwrap());
        stdin.write_all(input).unwrap();
        stdin.rewind().unwrap();
        self.stdin(stdin).stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());

        let mut child = Guard::spawn(self);
        let status = poll(|| child.0.try_wait().unwrap());
        drop(child);
        let (command, stdout, stderr) = (describe(self), text_of(stdout), text_of(stderr));
        let status = status.unwrap_or_else(|| panic!("{command} did not end\n{stdout}{stderr}"));
        Outcome { command, code: status.code(), stdout, stderr }
    }
}

/// A running program. Dropping it kills it, and prints the end of its log if the test is failing.
pub struct Daemon {
    command: String,
    child: Guard,
    log: NamedTempFile,
}

impl Daemon {
    pub fn start(command: &mut Command) -> Self {
        let log = tempfile::Builder::new().append(true).tempfile().unwrap();
        let output = || log.as_file().try_clone().unwrap();
        command.stdin(Stdio::null()).stdout(output()).stderr(output());
        Self { command: describe(command), child: Guard::spawn(command), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.0.id()
    }

    pub fn children(&self) -> Vec<u32> {
        children_of(self.pid())
    }

    /// Standard output and standard error so far, interleaved.
    pub fn log(&self) -> String {
        text_of(self.log.reopen().unwrap())
    }

    /// Polls until `probe` finds a value, and fails at once if the program ends first.
    #[track_caller]
    pub fn wait_for<T>(&mut self, what: &str, mut probe: impl FnMut(&Self) -> Option<T>) -> T {
        eventually_some(what, || {
            let status = self.exit_status();
            let found = probe(self);
            if let (None, Some(status)) = (&found, status) {
                panic!("{} ended ({status}) before {what}", self.command);
            }
            found
        })
    }

    /// Waits for a whole log line that holds `text`, and returns it.
    #[track_caller]
    pub fn wait_for_line(&mut self, text: &str) -> String {
        self.wait_for(&format!("its log has {text:?}"), |daemon| daemon.line_with(text))
    }

    pub(crate) fn line_with(&self, text: &str) -> Option<String> {
        let log = self.log();
        let mut whole_lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        whole_lines.find(|line| line.contains(text)).map(str::to_owned)
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Sends `signal`, unless the program has ended already, and waits for its end.
    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        if self.exit_status().is_none() {
            self.signal(signal);
        }
        eventually_some("the program ends", || self.exit_status())
    }

    /// `None` while the program runs.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.0.try_wait().unwrap()
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<&str> = log.lines().collect();
            let end = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- end of the log of {}\n{end}", self.command);
        }
    }
}

/// Expects each of `parts` in what a program printed.
#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// The processes that any thread of `parent` has started and not yet reaped.
pub fn children_of(parent: u32) -> Vec<u32> {
    let parent = parent.to_string();
    let child_at = |entry: fs::DirEntry| {
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        // The program's name, in brackets, is followed by the state and the parent.
        let is_ours = stat.rsplit_once(") ")?.1.split(' ').nth(1)? == parent;
        entry.file_name().to_str()?.parse().ok().filter(|_| is_ours)
    };
    fs::read_dir("/proc").unwrap().flatten().filter_map(child_at).collect()
}

struct Guard(Child);

impl Guard {
    fn spawn(command: &mut Command) -> Self {
        Self(command.spawn().unwrap_or_else(|error| panic!("{}: {error}", describe(command))))
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn describe(command: &Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}

fn text_of(mut file: File) -> String {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes)).unwrap();
    String::from_utf8_lossy(&bytes).into_owned()
}
