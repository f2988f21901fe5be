//! Endless input, reset streams and replies left unread stop nobody, and cost little memory.

use std::io::ErrorKind::{TimedOut, WouldBlock};
use std::io::Read;
use std::time::Duration;

use kesbox_harness::{Credentials, Fleet, Load, Method, Node, Run, eventually};
use reqwest::blocking::Body;
use serde_json::json;

use crate::frames::{Frames, GO_AWAY, HEADERS, RESET};

/// How many streams a stranger may have open on one connection.
const STREAMS: usize = 100;
const MOST_GROWTH_KIB: u64 = 48 << 10;

/// Runs `flood` as a stranger beside an authorised client. What it returns stays open meanwhile.
fn withstands<T>(flood: impl FnOnce(&Node, &Credentials) -> T) {
    let (fleet, mut node) = (Fleet::create(), Node::configured());
    fleet.attach(&mut node).init();
    fleet.release(1, &node.root.identity, json!({"idle": {"allow": ["/v1/status"]}}));
    node.start().wait_for_line("the node is ready");
    node.root_client().create_key("k");
    let load = Load::round_trips(node.root_client(), "k");
    let before = peak_memory_kib(&node);

    let _held = flood(&node, &node.pki.client());
    load.wait_for_rounds(20);
    node.root_client().generate("k", b"");
    load.finish().assert_no_failures();
    let growth = peak_memory_kib(&node) - before;
    println!("the peak grew by {growth} KiB");
    assert!(growth < MOST_GROWTH_KIB);
}

pub fn peak_memory_kib(node: &Node) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", node.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
    peak.unwrap().trim().parse().unwrap()
}

/// Waits until the server has answered or refused `count` streams. False if it has had enough.
fn answered(frames: &mut Frames, mut count: usize) -> bool {
    while count > 0 {
        match frames.receive().map(|frame| frame.kind) {
            Ok(HEADERS | RESET) => count -= 1,
            Err(error) if matches!(error.kind(), TimedOut | WouldBlock) => panic!("no answer"),
            Ok(GO_AWAY) | Err(_) => return false,
            Ok(_) => {}
        }
    }
    true
}

#[test]
fn input_far_past_each_limit_is_refused_without_being_kept() {
    withstands(|node, stranger| {
        let root = node.root_client();
        let endless = || Body::new(std::io::repeat(b' ').take(1 << 30));
        for (client, path, status) in [
            (&root, "/v1/key/generate/k", 400),
            (&root, "/v1/key/bulk/generate/k", 400),
            (&root, "/v1/bundle/push", 400),
            (&node.client(stranger), "/v1/key/generate/k", 403),
            (&node.client(stranger), "/v1/bundle/push", 403),
        ] {
            // The client may notice that its body was cut off before it notices the reply.
            let _ = client.try_send(Method::POST, path, endless());
            let records = ["audit", "show", "--json", "--status", &status.to_string()];
            eventually("it is refused", || node.local(&records).succeeds().contains(path));
        }
        let nested = format!(r#"{{"x":{}"#, "[".repeat(999_000));
        root.send(Method::POST, "/v1/key/generate/k", nested).is_error(400, "invalid request body");
        let items = format!("[{}{{}}]", "{},".repeat(1_300_000));
        assert_eq!(root.send(Method::POST, "/v1/key/bulk/generate/k", items).status, 400);
    });
}

#[test]
fn streams_reset_as_soon_as_they_are_opened_stop_nobody() {
    withstands(|node, stranger| {
        for _ in 0..10 {
            let mut frames = Frames::connect(node, stranger);
            for _ in 0..20 {
                for _ in 0..STREAMS / 2 {
                    let id = frames.request("POST", "/v1/key/generate/k");
                    frames.reset(id);
                }
                frames.request("GET", "/version");
                if frames.send().is_err() || !answered(&mut frames, 1) {
                    break;
                }
            }
            (0..50 * STREAMS).for_each(|_| {
                let id = frames.request("POST", "/v1/key/generate/k");
                frames.reset(id);
            });
            // The server may hang up on this.
            let _ = frames.send();
        }
    });
}

#[test]
fn replies_that_are_never_read_stop_nobody() {
    withstands(|node, stranger| {
        let untidy = format!("//{}", "~".repeat(15_000));
        let fill = |_| {
            let mut frames = Frames::connect(node, stranger);
            frames.stream.sock.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
            for _ in 0..3 {
                (0..STREAMS).for_each(|_| _ = frames.request("GET", &untidy));
                if frames.send().is_err() {
                    break;
                }
            }
            frames
        };
        (0..32).map(fill).collect::<Vec<_>>()
    });
}

#[test]
fn pushes_that_never_end_are_turned_away_and_not_queued() {
    withstands(|node, stranger| {
        let start = |_| {
            let mut frames = Frames::connect(node, stranger);
            (0..STREAMS).for_each(|_| _ = frames.unfinished_request("PUT", "/v1/bundle/push", 400));
            frames.send().unwrap();
            assert!(answered(&mut frames, STREAMS));
            frames
        };
        let held: Vec<_> = (0..16).map(start).collect();
        assert!(node.metric(r#"kesbox_requests_total{route="/v1/bundle/push",code="403"}"#) > 0.0);
        let permitted = node.root_client().send(Method::PUT, "/v1/bundle/push", "no bundle");
        assert_eq!(permitted.status, 400, "{}", permitted.text);
        held
    });
}

/// Such a stream no longer counts as open, but stays in memory until its connection ends.
#[test]
fn resetting_streams_whose_replies_are_held_back_ends_the_connection() {
    withstands(|node, stranger| {
        for caller in [stranger, &node.root] {
            let mut frames = Frames::connect(node, caller);
            let is_still_served = (0..100).all(|_| {
                let ids: Vec<_> =
                    (0..STREAMS).map(|_| frames.request("GET", "/v1/nowhere")).collect();
                let is_served = frames.send().is_ok() && answered(&mut frames, STREAMS);
                ids.into_iter().for_each(|id| frames.reset(id));
                is_served
            });
            assert!(!is_still_served);
        }
    });
}
