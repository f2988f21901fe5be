//! Setting up and checking a token, and keeping its library and secrets in their place.

use std::fs;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use kesbox_harness::{
    Daemon, FaultyHsm, Gcm, Node, Run, Signal, Token, eventually, repository, tool,
};
use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;

#[test]
fn the_trial_script_makes_a_token_that_serves_and_never_overwrites_one() {
    let mut node = Node::configured();
    let mut script = tool("bash");
    script.arg(repository().join("softhsm-setup/create-token.sh")).arg(node.path("my trial"));
    let settings: Value = serde_saphyr::from_str(&script.succeeds()).unwrap();
    assert!(script.fails().contains("name a new folder"));
    node.set("hsm", settings["hsm"].clone()).set("hsm.timeout", "30s").init().start();
    node.root_client().create_key("first");
    assert!(node.path("my trial/officer.pin").is_file());
}

#[test]
fn check_names_the_mechanism_with_which_the_server_then_works() {
    for (gcm, mechanism) in [(Gcm::Appended, "aes-gcm-appended-iv"), (Gcm::Absent, "rsa-oaep-sha1")]
    {
        let mut node = Node::configured();
        let hsm = FaultyHsm::attach(&mut node);
        hsm.change(|faults| (faults.gcm, faults.small_rsa) = (gcm, true));
        let outcome = node.local(&["hsm", "check"]).run();
        assert!(outcome.stdout.contains(&format!("mechanism: {mechanism}\n")), "{outcome:?}");
        assert!(outcome.stdout.contains("`kesbox init` creates it"), "{outcome:?}");
        assert!(outcome.failure().contains(&format!("set hsm.mechanism to {mechanism}")));

        node.set("hsm.mechanism", mechanism).init().start();
        node.root_client().create_key("key");
        let data_key = node.root_client().generate("key", b"");
        let report = node.local(&["hsm", "check", "--json"]).succeeds();
        let report: Value = serde_json::from_str(&report).unwrap();
        assert_eq!(report["settings"]["mechanism"], mechanism);
        assert_eq!(report["trials"]["aes-gcm"]["works"], false);
        assert!(report["trials"]["hsm.key"]["seconds"]["unwrap"].as_f64().unwrap() > 0.0);
        let client = node.restart().root_client();
        assert_eq!(
            client.decrypt("key", &data_key.ciphertext, b"").bytes("plaintext"),
            data_key.plaintext
        );
    }
}

#[test]
fn only_the_worker_loads_the_vendors_library_and_it_ends_with_the_server() {
    let mut node = Node::configured();
    // The loader's own record, as the maps of an undumpable process cannot be read.
    let record = node.path("loaded");
    node.init().env("LD_DEBUG", "files").env("LD_DEBUG_OUTPUT", &record).start();
    node.root_client().create_key("key");
    let loaded = |pid: u32| fs::read_to_string(record.with_extension(pid.to_string())).unwrap();
    let [worker] = node.worker_pids()[..] else { panic!("there should be one worker") };
    assert!(loaded(worker).contains("libsofthsm2"));
    assert!(loaded(node.pid()).contains("libc.so") && !loaded(node.pid()).contains("libsofthsm2"));

    node.kill();
    eventually("the worker ends", || {
        fs::read_to_string(format!("/proc/{worker}/stat"))
            .map_or(true, |stat| stat.contains(") Z "))
    });
}

#[test]
fn neither_the_server_nor_a_worker_of_its_own_can_dump_core() {
    let mut node = Node::configured();
    node.init();
    let with_cores_allowed = |kesbox: Command| {
        let mut command = tool("bash");
        command
            .args(["--norc", "-c", r#"ulimit -c hard && exec "$0" "$@""#])
            .current_dir(node.path(""));
        command.env("SOFTHSM2_CONF", node.token.conf()).arg(kesbox.get_program());
        command.args(kesbox.get_args());
        command
    };
    let has_no_core = |pid: u32| {
        let limits = fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
        let line = limits.lines().find_map(|line| line.strip_prefix("Max core file size"));
        line.unwrap().split_whitespace().eq(["0", "0", "bytes"])
    };

    let mut server = Daemon::start(&mut with_cores_allowed(node.local(&["server"])));
    server.wait_for_line("listening on");
    assert!(has_no_core(server.pid()));

    // As systemd starts it, with nothing inherited from the server.
    let (_ours, theirs) = UnixStream::pair().unwrap();
    let worker = node.command(&["hsm", "worker", Token::MODULE, "hsm.pin", "state"]);
    let mut worker = with_cores_allowed(worker).stdin(OwnedFd::from(theirs)).spawn().unwrap();
    let name = format!("/proc/{}/comm", worker.id());
    eventually("the worker is up", || fs::read_to_string(&name).unwrap() == "kesbox-hsm\n");
    assert!(has_no_core(worker.id()));

    kill(Pid::from_raw(worker.id() as i32), Signal::SIGABRT).unwrap();
    for end in [worker.wait().unwrap(), server.end(Signal::SIGABRT)] {
        assert_eq!((end.signal(), end.core_dumped()), (Some(Signal::SIGABRT as i32), false));
    }
}
