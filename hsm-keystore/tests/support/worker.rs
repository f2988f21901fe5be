//! The HSM worker without the agent around it, for this crate's tests.

use kesbox_keystore::hsm::worker::{self, WorkerPaths};

fn main() -> std::io::Result<std::convert::Infallible> {
    let mut paths = std::env::args_os().skip_while(|argument| argument != "--").skip(1);
    let mut next = || paths.next().expect("usage: -- MODULE PIN_FILE STATE_DIR").into();
    worker::run(WorkerPaths { module: next(), pin_file: next(), state_dir: next() })
}
