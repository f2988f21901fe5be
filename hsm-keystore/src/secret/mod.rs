//! Keeping key material out of swap, core dumps and other processes.

#[allow(unsafe_code)]
mod locked;

use std::io;

use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

pub use locked::{Locked, unlocked_bytes};

/// Forbids core dumps and debuggers for this process, and proves that it can lock memory.
///
/// Call it before the first secret is read.
pub fn harden_process() -> io::Result<()> {
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    prctl::set_dumpable(false)?;

    let (_, most) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    setrlimit(Resource::RLIMIT_MEMLOCK, most, most)?;
    drop(Locked::new(0u8));
    if unlocked_bytes() > 0 {
        return Err(io::Error::other(format!(
            "cannot lock memory for keys: the limit is {most} bytes; raise it to 8 MiB or more \
             (`ulimit -l 8192`, or LimitMEMLOCK=8M in a systemd unit)"
        )));
    }
    Ok(())
}
