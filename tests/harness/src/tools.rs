//! Finding the programs under test and those they are tested with.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A command for a program that `tests/install-tools.sh` installs.
pub fn tool(name: &str) -> Command {
    let installed = env::home_dir().map(|home| home.join(".cache/kesbox/tools/bin"));
    let search_path = env::var_os("PATH").unwrap_or_default();
    let program = (installed.into_iter().chain(env::split_paths(&search_path)))
        .map(|folder| folder.join(name))
        .find(|program| program.is_file())
        .unwrap_or_else(|| panic!("{name} is not installed; run tests/install-tools.sh"));
    isolated(&program)
}

/// A command for the `kesbox` that was built with the running test or benchmark.
pub fn kesbox() -> Command {
    let program = build_folder().join("kesbox");
    assert!(program.is_file(), "{} is missing; build the whole workspace", program.display());
    isolated(&program)
}

/// `target/debug` or `target/release`, whichever holds the running executable.
pub fn build_folder() -> PathBuf {
    let mut folder = env::current_exe().unwrap();
    folder.pop();
    if folder.ends_with("deps") {
        folder.pop();
    }
    folder
}

/// The root of the source tree.
pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap()
}

/// The first block of code that holds `marker`, in a page under docs/.
#[track_caller]
pub fn manual_block(page: &str, marker: &str) -> String {
    let text = std::fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let block = text.split("```").skip(1).step_by(2).find(|block| block.contains(marker));
    let Some(block) = block else { panic!("no block of {page} has {marker:?}") };
    block.split_once('\n').unwrap().1.to_owned()
}

/// The developer's own servers, credentials and proxies must not reach a program under test.
fn isolated(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear();
    for name in ["PATH", "TMPDIR", "RUST_BACKTRACE", "LLVM_PROFILE_FILE"] {
        command.envs(env::var_os(name).map(|value| (name, value)));
    }
    command
}
