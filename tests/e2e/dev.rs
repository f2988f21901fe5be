//! `kesbox server --dev`, used by pasting what it prints.

use std::path::Path;
use std::process::Command;

use kesbox_harness::{Daemon, Run, Signal, build_folder, kesbox};

/// Starts the server, and returns it with the lines that it says to paste.
fn start(home: &Path) -> (Daemon, String) {
    let mut command = kesbox();
    command.args(["server", "--dev", "--addr", "127.0.0.1:0"]).env("HOME", home).current_dir("/");
    let mut server = Daemon::start(&mut command);
    server.wait_for_line("# To change the policies");
    let log = server.log();
    let pasted = log.lines().filter(|line| line.starts_with("export ") || line.starts_with('/'));
    let pasted = pasted.collect::<Vec<_>>().join("\n");
    (server, pasted)
}

fn shell(script: &str) -> Command {
    let mut command = Command::new("bash");
    let path = format!("{}:/usr/bin:/bin", build_folder().display());
    command.args(["-ec", script]).env_clear().env("PATH", path);
    command
}

#[test]
fn what_it_prints_works_and_everything_survives_a_restart() {
    let home = tempfile::Builder::new().prefix("a user's home").tempdir().unwrap();
    let (mut server, pasted) = start(home.path());
    let key: serde_json::Value = serde_json::from_str(&shell(&pasted).succeeds()).unwrap();
    assert!(server.end(Signal::SIGTERM).success());

    let (_server, pasted) = start(home.path());
    let exports: Vec<_> = pasted.lines().filter(|line| line.starts_with("export ")).collect();
    let exports = exports.join("\n");
    let decrypt = format!("{exports}\nkesbox key decrypt my-key {}", key["ciphertext"]);
    assert!(shell(&decrypt).succeeds().contains(key["plaintext"].as_str().unwrap()));

    let as_minio = format!("{exports}\nunset MINIO_KES_API_KEY\nkesbox key");
    shell(&format!("{as_minio} create minio-default")).succeeds();
    assert!(shell(&format!("{as_minio} rm my-key")).fails().contains("prohibited by policy"));
}

#[test]
fn a_folder_that_softhsm_would_take_for_another_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let error =
        kesbox().args(["server", "--dev", "--dev-dir"]).arg(folder.path().join("#1")).fails();
    assert!(error.contains("without #"), "{error}");
}

#[test]
fn a_folder_with_other_files_is_left_alone() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes"), "mine").unwrap();
    let error = kesbox().args(["server", "--dev", "--dev-dir"]).arg(folder.path()).fails();
    assert!(error.contains("not a finished development folder"), "{error}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
