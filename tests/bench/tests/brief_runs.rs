//! The benchmark still runs. These runs are far too short to say anything about speed.

use std::fs;
use std::process::Command;

use kesbox_harness::{Node, Run};

fn briefly(args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_kesbox-bench"));
    command.args(args).args(["--seconds", "0.05", "--rounds", "1", "--crowd", "20"]);
    command
}

/// The scenario, server and CPU time of each row.
fn rows(table: &str) -> Vec<[&str; 3]> {
    let lines = table.lines().filter(|line| line.starts_with('|')).skip(2);
    lines.map(|line| [1, 2, 3].map(|column| line.split('|').nth(column).unwrap().trim())).collect()
}

#[test]
fn every_server_is_measured_and_warm_keys_need_no_unwrap() {
    let printed = briefly(&["decrypt-h2"]).succeeds();
    let rows = rows(&printed);
    assert!(rows.iter().map(|row| row[1]).eq(["floor", "kesbox", "inline", "crowded", "vault"]));
    assert!(rows.iter().all(|row| row[2].parse::<f64>().is_ok()), "{printed}");
    assert!(printed.ends_with("measured requests: 0.\n"), "{printed}");
}

#[test]
fn any_address_can_be_measured_and_the_results_saved() {
    let node = Node::running();
    let scenarios = ["hmac-h1", "resumption", "bulk-generate-h1", "512k-encrypt-h2"];
    let mut command = briefly(&scenarios);
    command.current_dir(node.path("")).args(["--markdown", "out.md", "--svg", "out.svg"]);
    command.args([
        "--servers",
        "external",
        "--address",
        &node.url(),
        "--pid",
        &node.pid().to_string(),
    ]);
    command.arg("--ca").arg(node.pki.ca_file());
    let printed = command
        .arg("--cert")
        .arg(&node.root.cert_file)
        .arg("--key")
        .arg(&node.root.key_file)
        .succeeds();

    assert!(rows(&printed).iter().map(|row| row[0]).eq(scenarios), "{printed}");
    assert_eq!(fs::read_to_string(node.path("out.md")).unwrap(), printed);
    let chart = fs::read_to_string(node.path("out.svg")).unwrap();
    assert!(
        rows(&printed).iter().all(|row| chart.contains(&format!(">{} µs<", row[2]))),
        "{chart}"
    );
}
