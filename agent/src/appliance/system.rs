//! The running system, as systemd's tools and the kernel show it.

use std::io::Write;
use std::net::IpAddr;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::unistd::User;

use super::protocol::Health;
use crate::files;

pub const AGENT: &str = "kesbox.service";

pub struct Agent {
    pub health: Health,
    /// Its own word on its readiness, or systemd's on why it does not run.
    pub says: String,
    pub has_crashed: bool,
    is_starting: bool,
}

/// Runs a program to its end and returns its output. A failure quotes what it said.
pub fn run(command: &mut Command) -> Result<String> {
    run_with_input(command, b"")
}

/// The program must read all of `input` before it writes much.
pub fn run_with_input(command: &mut Command, input: &[u8]) -> Result<String> {
    let program = command.get_program().display().to_string();
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot run {program}"))?;
    // A program that stops reading explains itself below.
    let _ = child.stdin.take().expect("it is piped").write_all(input);
    let output = child.wait_with_output()?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{program} failed ({}): {}", output.status, last_lines(&said));
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn systemctl(arguments: &[&str]) -> Result<String> {
    run(Command::new("systemctl").args(arguments))
}

pub fn agent() -> Result<Agent> {
    let shown =
        systemctl(&["show", AGENT, "--property=SubState,StatusErrno,StatusText,NRestarts,Job"])?;
    let property = |name| value_of(&shown, name).unwrap_or_default();
    let (health, says) = match (property("SubState"), property("StatusErrno")) {
        ("running", "0") => (Health::Ready, property("StatusText").to_owned()),
        ("running", _) => (Health::Up, property("StatusText").to_owned()),
        (state, _) => (Health::Down, format!("not running ({state})")),
    };
    let has_crashed = property("NRestarts") != "0";
    Ok(Agent { health, says, has_crashed, is_starting: !property("Job").is_empty() })
}

/// The health that a change must keep. An agent that has just been started gets time to reach it,
/// or a change made at that moment would be held to too low a mark.
pub fn wait_for_health() -> Result<Health> {
    const LONGEST_START: Duration = Duration::from_secs(15);
    let mut started = Instant::now();
    loop {
        let agent = agent()?;
        // systemd ends a start that takes too long, and that counts as a crash.
        if agent.is_starting && !agent.has_crashed {
            started = Instant::now();
        } else if agent.health == Health::Ready || started.elapsed() > LONGEST_START {
            return Ok(agent.health);
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}

pub fn failed_units() -> Result<Vec<String>> {
    let listed = systemctl(&["list-units", "--failed", "--plain", "--no-legend"])?;
    Ok(listed.lines().filter_map(|line| line.split(' ').next()).map(str::to_owned).collect())
}

/// The version of the image that is running.
pub fn version() -> Result<u64> {
    let release = files::read_text("/usr/lib/os-release".as_ref(), files::MIB)?;
    let version =
        value_of(&release, "IMAGE_VERSION").and_then(|v| v.trim_matches('"').parse().ok());
    version.context("this system is not a kesbox appliance")
}

pub fn addresses() -> Result<Vec<IpAddr>> {
    let addresses = nix::ifaddrs::getifaddrs()?.filter_map(|interface| {
        let address = interface.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or(address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    });
    Ok(addresses.filter(|address: &IpAddr| !address.is_loopback()).collect())
}

pub fn user(name: &str) -> Result<User> {
    User::from_name(name)?.with_context(|| format!("there is no user {name}"))
}

fn last_lines(text: &str) -> String {
    let lines: Vec<_> = text.trim().lines().collect();
    lines[lines.len().saturating_sub(3)..].join(" ")
}

fn value_of<'a>(lines: &'a str, name: &str) -> Option<&'a str> {
    lines.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='))
}
