//! The notice on the screen and the serial port, which are for reading only.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::fcntl::OFlag;

use super::Control;
use crate::appliance::{GATEWAY_PORT, system};
use crate::inert::Inert;

/// The serial port, if there is one, and the screen.
const DEVICES: [&str; 2] = ["/dev/console", "/dev/tty0"];
/// For whoever plugs in a serial cable later.
const REPEAT: Duration = Duration::from_mins(1);

pub(super) fn keep_current(control: &Control) {
    let (mut shown, mut shown_at) = (String::new(), Instant::now());
    loop {
        let text = notice(control).unwrap_or_else(|error| format!("\nError: {error:#}\n"));
        if text != shown || shown_at.elapsed() > REPEAT {
            show(&text);
            (shown, shown_at) = (text, Instant::now());
        }
        sleep(Duration::from_secs(1));
    }
}

pub(super) fn show(text: &str) {
    let flags = (OFlag::O_NOCTTY | OFlag::O_NONBLOCK).bits();
    for device in DEVICES {
        let opened = File::options().write(true).custom_flags(flags).open(device);
        let _ = opened.and_then(|mut device| device.write_all(text.as_bytes()));
    }
}

fn notice(control: &Control) -> Result<String> {
    let code = format!("  Code         {}\n", control.code);
    let (situation, code) = match (&control.state, control.view().confirmed) {
        (Err(reason), _) => (format!("LOCKED: {}", Inert(reason)), code),
        (Ok(_), None) => ("waiting for `kesbox appliance enrol`".to_owned(), code),
        (Ok(_), Some(settings)) => {
            (format!("{} in fleet {}", settings.content.name, settings.sheet.fleet), String::new())
        }
    };
    let address = |ip| format!("  Address      {}\n", std::net::SocketAddr::new(ip, GATEWAY_PORT));
    let addresses: String = system::addresses()?.into_iter().map(address).collect();
    let (version, fingerprint) = (system::version()?, control.fingerprint);
    Ok(format!(
        "\nkesbox image {version}: {situation}\n{addresses}  Fingerprint  {fingerprint}\n{code}\n"
    ))
}
