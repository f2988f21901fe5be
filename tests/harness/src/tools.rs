//! Finding the programs under test and those they are tested with.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Set for a program that a test starts, if that test may not use conda-forge's programs.
const UNMARKED: &str = "KESBOX_TEST_IS_UNMARKED";

/// A command for a program that `make test-tools` or `make conda-tools` installs.
pub fn tool(name: &str) -> Command {
    let cache = env::home_dir().unwrap().join(".cache/kesbox");
    let mut conda_lines = include_str!("../../conda-programs.txt").lines();
    if conda_lines.any(|line| line.split(' ').next() == Some(name)) {
        assert!(
            !is_unmarked_test(),
            "{name} comes from conda-forge, which `make test` does without. Mark this test \
             #[ignore = \"needs conda-forge\"], and run it with `-- --ignored` or `make test-conda`"
        );
        // Callers find a program's libraries beside it, so the link is followed.
        let program = cache.join("conda/bin").join(name).canonicalize();
        return isolated(
            &program.unwrap_or_else(|_| panic!("{name} is not installed; run make conda-tools")),
        );
    }
    let search_path = env::var_os("PATH").unwrap_or_default();
    let program = ([cache.join("tools/bin")].into_iter().chain(env::split_paths(&search_path)))
        .map(|folder| folder.join(name))
        .find(|program| program.is_file())
        .unwrap_or_else(|| panic!("{name} is not installed; run make test-tools"));
    isolated(&program)
}

/// A command for a program that itself calls [`tool`], and is held to what this test may use.
pub fn harness_user(program: &str) -> Command {
    let mut command = Command::new(program);
    command.envs(is_unmarked_test().then_some((UNMARKED, "1")));
    command
}

/// Marked tests run only when ignored ones are asked for. Cargo keeps test programs in `deps`.
fn is_unmarked_test() -> bool {
    let is_test = env::current_exe().unwrap().parent().unwrap().ends_with("deps");
    let runs_marked = env::args().any(|word| word == "--ignored" || word == "--include-ignored");
    (is_test && !runs_marked) || env::var_os(UNMARKED).is_some()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unmarked_test_is_refused_a_program_from_conda_forge_and_told_the_mark() {
        // In a run of its own, since this one may have asked for marked tests too.
        let mut unmarked = Command::new(env::current_exe().unwrap());
        unmarked.args(["--ignored", "a_marked_test_gets"]).env(UNMARKED, "1");
        let printed = String::from_utf8(unmarked.output().unwrap().stdout).unwrap();
        assert!(printed.contains("Mark this test #[ignore"), "{printed}");
    }

    #[test]
    #[ignore = "needs conda-forge"]
    fn a_marked_test_gets_a_program_from_conda_forge() {
        assert!(tool("minio").arg("--version").output().unwrap().status.success());
    }
}
