//! The benchmark still runs. These runs are far too short to say anything about speed.

use std::fs;
use std::process::Command;

use kesbox_harness::{Node, harness_user};

fn briefly(args: &[&str]) -> Command {
    let mut command = harness_user(env!("CARGO_BIN_EXE_kesbox-bench"));
    command.args(args).args(["--seconds", "0.05", "--rounds", "1", "--crowd", "20"]);
    command
}

/// The benchmark bounds each of its steps. On a busy machine all of them together outlast the
/// harness's patience, and a benchmark that is killed leaves its servers running.
#[track_caller]
fn printed_by(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let printed = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{printed}{}", String::from_utf8_lossy(&output.stderr));
    printed
}

/// The scenario, server and CPU time of each row.
fn rows(table: &str) -> Vec<[&str; 3]> {
    let lines = table.lines().filter(|line| line.starts_with('|')).skip(2);
    lines.map(|line| [1, 2, 3].map(|column| line.split('|').nth(column).unwrap().trim())).collect()
}

#[test]
#[ignore = "needs conda-forge"]
fn every_server_is_measured_and_warm_keys_need_no_unwrap() {
    let printed = printed_by(&mut briefly(&["decrypt-h2"]));
    let rows = rows(&printed);
    assert!(
        rows.iter()
            .map(|row| row[1])
            .eq(["floor", "kesbox", "transit", "inline", "crowded", "vault"])
    );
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
    command.arg("--cert").arg(&node.root.cert_file).arg("--key").arg(&node.root.key_file);
    let printed = printed_by(&mut command);

    assert!(rows(&printed).iter().map(|row| row[0]).eq(scenarios), "{printed}");
    assert_eq!(fs::read_to_string(node.path("out.md")).unwrap(), printed);
    let chart = fs::read_to_string(node.path("out.svg")).unwrap();
    assert!(
        rows(&printed).iter().all(|row| chart.contains(&format!(">{} µs<", row[2]))),
        "{chart}"
    );
}

/// A part checks its own results, so it is enough that it ends well and prints its rows.
#[track_caller]
fn assert_part_prints(args: &[&str], first_cells: &[&str]) {
    let printed = printed_by(&mut briefly(args));
    assert!(rows(&printed).iter().map(|row| row[0]).eq(first_cells.iter().copied()), "{printed}");
}

#[test]
fn a_fleet_unwraps_a_warm_key_once_on_each_node() {
    let printed = printed_by(&mut briefly(&["fleet", "--requests", "10", "--cold-keys", "4"]));
    let lines = printed.lines().filter(|line| line.starts_with('|')).skip(2).take(6);
    let unwraps = lines.map(|line| line.split('|').nth(5).unwrap().trim());
    assert!(unwraps.eq(["1", "1", "1", "3", "3", "3"]), "{printed}");
}

#[test]
fn a_quiet_client_is_measured_beside_each_neighbour() {
    let busy = ["generate-h2", "generate-h1", "handshake", "bulk-generate-h2", "512k-encrypt-h2"];
    assert_part_prints(&["cores"], &[&["nobody"][..], &busy, &["slow senders"]].concat());
}

#[test]
fn the_other_routes_are_measured() {
    let printed = printed_by(&mut briefly(&["routes"]));
    assert!(rows(&printed).iter().any(|row| row[0] == "/v1/key/restore/NAME"), "{printed}");
}

#[test]
#[ignore = "needs conda-forge"]
fn creates_are_measured_on_each_store() {
    let servers = ["kesbox, SQLite", "kesbox, etcd of 1", "kesbox, etcd of 3", "vault, Raft"];
    assert_part_prints(&["writes"], &servers.repeat(3));
}

#[test]
#[ignore = "needs conda-forge"]
fn minio_is_measured_with_each_key() {
    assert_part_prints(&["minio"], &["Put", "Put", "Get", "Get", "List", "List"].repeat(2));
}

#[test]
fn bundles_are_measured_at_two_sizes() {
    assert_part_prints(
        &["bundle"],
        &[
            "push to a node",
            "start to ready",
            "bundle verify",
            "bundle build",
            "bundle review",
            "bundle sign, primary",
            "bundle sign, secondary",
            "bundle publish",
        ]
        .repeat(2),
    );
}

#[test]
#[ignore = "needs conda-forge"]
fn commands_are_measured_beside_vaults() {
    let commands = [
        ["kesbox key dek", "vault write datakey"],
        ["kesbox key encrypt", "vault write encrypt"],
        ["kesbox ls", "vault list"],
    ];
    assert_part_prints(&["cli"], commands.as_flattened());
}

#[test]
fn a_store_is_measured_from_migration_to_recovery() {
    let start = "start to ready";
    let life = [
        "migrate",
        "first start after it",
        start,
        "ls",
        "store check",
        "backup",
        "hsm rewrap",
        "recover",
    ];
    assert_part_prints(&["keys", "--keys", "20"], &[&[start][..], &life, &life].concat());
}

#[test]
fn an_audit_log_is_measured_at_two_lengths() {
    let each =
        ["audit verify", "bundle review", "audit show, one key", "audit access", "audit export"];
    let rows = [&each[..], &each, &["audit access, a year of counts"]].concat();
    assert_part_prints(&["audit", "--records", "10"], &rows);
}

#[test]
fn a_soak_shows_ten_laps() {
    let printed = printed_by(&mut briefly(&["soak", "--soak-seconds", "1"]));
    assert_eq!(rows(&printed).len(), 10, "{printed}");
}
