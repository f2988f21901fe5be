//! What reaches terminals and pipes, and exit statuses.

use std::fs::{self, File};
use std::process::Command;

use kesbox_harness::{Node, Run, WebServer, kesbox, tool};
use serde_json::json;

use super::{assert_mentions, json_of};

/// What the command shows when its standard output is a terminal.
fn on_terminal(command: Command) -> String {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line: Vec<_> = words.map(|word| format!("'{}'", word.display())).collect();
    let mut script = tool("script");
    script.args(["--quiet", "--return", "--command", &line.join(" "), "/dev/null"]);
    script.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    script.env("NO_COLOR", "1").succeeds().replace("\r\n", "\n")
}

#[test]
fn a_terminal_gets_labels_where_a_pipe_gets_json() {
    let mut node = Node::configured();
    node.policy("app", &["/v1/status"], &[], &[]).init().start().root_client().create_key("k");
    assert_eq!(on_terminal(node.cli(&["ls"])), "Key\nk\n");
    assert_eq!(on_terminal(node.cli(&["ls", "--json"])), "[\"k\"]\n");
    assert_eq!(on_terminal(node.cli(&["ls", "--color", "always"])), "\x1b[1mKey\x1b[0m\nk\n");
    assert_mentions(
        &on_terminal(node.cli(&["key", "dek", "k"])),
        &["plaintext:  ", "\nciphertext:  "],
    );
    assert_mentions(
        &on_terminal(node.cli(&["policy", "show", "app"])),
        &["Allow       /v1/status\n"],
    );
    assert_mentions(&on_terminal(node.cli(&["metric", "--once"])), &["replies within 10ms"]);
    let identity = on_terminal(node.command(&["identity", "of", &node.root.api_key()]));
    assert_eq!(identity, format!("{}\n", node.root.identity));
}

#[test]
fn text_from_a_server_cannot_steer_the_terminal() {
    const HOSTILE: &str = "a\x1b]0;title\x07\nError: b\u{9b}2J\u{202e}";
    let node = Node::configured();
    let date = "2026-01-01T00:00:00Z";
    for (path, reply) in [
        ("list/a", json!({"names": [HOSTILE]})),
        ("list/cut", json!({"names": ["cut"], "continue_at": HOSTILE})),
        ("describe/a", json!({"name": HOSTILE, "algorithm": HOSTILE, "created_at": date})),
        ("describe/odd", json!({"name": "a", "algorithm": "a", "created_at": HOSTILE})),
    ] {
        let file = node.path("site/v1/key").join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, reply.to_string()).unwrap();
    }
    let server = WebServer::serving(&node.path("site"), &node.pki);
    let cli = |args: &[&str]| {
        let mut command = node.cli(args);
        command.env("MINIO_KES_SERVER", server.url());
        command
    };

    assert_eq!(json_of(cli(&["ls", "a", "--json"])), json!([HOSTILE]));
    let cut_short = cli(&["ls", "cut"]).fails();
    assert_mentions(&cut_short, &["cut the list short"]);
    for (printed, lines) in [
        (cli(&["ls", "a"]).succeeds(), 1),
        (cli(&["ls", "a", "--json"]).succeeds(), 1),
        (cli(&["key", "info", "a"]).succeeds(), 4),
        (cli(&["key", "info", "odd"]).fails(), 1),
        (cut_short, 1),
    ] {
        assert_eq!(printed.lines().count(), lines, "{printed:?}");
        assert!(printed.chars().all(|c| matches!(c, ' '..='~' | '\n')), "{printed:?}");
    }
}

#[test]
fn text_from_a_file_cannot_steer_the_terminal() {
    let node = Node::configured();
    fs::write(node.config_file(), r#"log: {error: "${\e[2J}"}"#).unwrap();
    for command in [&["doctor"][..], &["audit", "show", "\x1b[2J"]] {
        let error = node.local(command).fails();
        assert!(error.contains("[2J") && !error.contains('\x1b'), "{error:?}");
    }
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let node = Node::running();
    node.root_client().create_key("k");
    for args in
        [&["ls"][..], &["key", "dek", "k"], &["metric"], &["identity"], &["completions", "bash"]]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = node.cli(args).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), &output.stderr[..]), (Some(141), &b""[..]), "{args:?}");
    }
    let full =
        node.cli(&["key", "dek", "k"]).stdout(File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(full.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&full.stderr), &["cannot write to standard output"]);
}

#[test]
fn usage_errors_exit_with_2() {
    for args in [
        &[][..],
        &["key"],
        &["key", "create"],
        &["ls", "-p", "-i"],
        &["update"],
        &["metric", "--rate", "5"],
    ] {
        let outcome = kesbox().args(args).run();
        assert_eq!((outcome.code, &*outcome.stdout), (Some(2), ""), "{args:?}");
    }
    for flag in ["-v", "--version"] {
        assert_eq!(
            kesbox().arg(flag).succeeds(),
            format!("kesbox {}\n", env!("CARGO_PKG_VERSION"))
        );
    }
    assert_mentions(
        &kesbox().arg("--auto-completion").env("SHELL", "/bin/zsh").succeeds(),
        &["#compdef kesbox"],
    );
}
