//! Saying what a long command leaves behind when it is told to stop.

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

pub const OF_RESTORE: &str = "Nodes refuse an unfinished store, and the same command replaces it. \
    If that finds the store complete, go on with `kesbox init --join`";
pub const OF_READING: &str = "Nothing has been changed";

/// The jobs are safe to kill, so there is nothing to undo. `left` must hold at every moment.
pub fn explain(left: impl Into<String>) -> Result<()> {
    let (left, runtime) =
        (left.into(), tokio::runtime::Builder::new_current_thread().enable_io().build()?);
    let kinds = [SignalKind::interrupt(), SignalKind::terminate()];
    let [first, second] = runtime.block_on(async { kinds.map(signal) });
    let (mut first, mut second) = (first?, second?);
    std::thread::spawn(move || {
        let kind = runtime.block_on(async {
            tokio::select! {
                _ = first.recv() => kinds[0],
                _ = second.recv() => kinds[1],
            }
        });
        eprintln!("Interrupted. {left}.");
        std::process::exit(128 + kind.as_raw_value());
    });
    Ok(())
}
