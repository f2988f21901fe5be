//! Containers, virtual machines, and the operator who manages them.

pub mod build;
mod container;
pub mod ntp;
mod site;
mod vm;

use std::process::Command;
use std::time::{Duration, Instant};

use kesbox_harness::{Daemon, Outcome};

pub use self::container::Container;
pub use self::site::{Notice, Site};
pub use self::vm::{Hardware, Vm};

/// An emulated boot takes a minute or two of an idle core.
const LONG_PATIENCE: Duration = Duration::from_mins(15);

/// For commands that outlast the harness's patience: builds, and whatever waits for a boot.
pub fn run_slowly(command: &mut Command) -> Outcome {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
    Outcome { command: format!("{command:?}"), code: output.status.code(), stdout, stderr }
}

#[track_caller]
pub fn wait_long<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(started.elapsed() < LONG_PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(500));
    }
}

/// Waits until a machine's console shows what `probe` looks for.
#[track_caller]
fn watch<T>(machine: &mut Daemon, what: &str, probe: impl Fn(&str) -> Option<T>) -> T {
    wait_long(what, || {
        let has_ended = machine.exit_status().is_some();
        let found = probe(&machine.log());
        assert!(!machine.log().contains("kesbox cannot start"), "control failed before {what}");
        assert!(found.is_some() || !has_ended, "the machine stopped before {what}");
        found
    })
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}
