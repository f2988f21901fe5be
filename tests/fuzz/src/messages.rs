//! What passes between our processes: the HSM worker's frames, the wrapped records in them, and
//! the appliance's channel. Every parser is given the same input.

use std::io::{self, Cursor};

use kesbox::appliance::channel::Channel;
use kesbox::appliance::protocol::{Request, Status};
use kesbox::appliance::remote::{Report, receive_reply};
use kesbox_keystore::hsm::fuzzing;

use crate::support::assert_inert;

const STREAM_LIMIT: usize = 64;

pub fn check(input: &[u8]) -> bool {
    // A second spelling of a record would let it be altered unnoticed.
    let is_record = fuzzing::record(input).inspect(|again| assert_eq!(again, input)).is_some();
    // Few mutations keep a frame's length right, so the input is also tried as a frame's body.
    let framed = [&(input.len() as u32).to_be_bytes(), input].concat();
    let message = [b"M", &framed[..]].concat();
    is_record | check_frame(input) | check_frame(&framed) | check_talk(input) | check_talk(&message)
}

fn check_frame(frame: &[u8]) -> bool {
    let decoders: [fn(&[u8]) -> _; 2] = [fuzzing::request, fuzzing::reply];
    let is_stable = |recode: fn(&[u8]) -> Option<Vec<u8>>| {
        recode(frame).inspect(|once| assert_eq!(recode(once).as_ref(), Some(once))).is_some()
    };
    decoders.map(is_stable).contains(&true)
}

fn check_talk(input: &[u8]) -> bool {
    let channel = || Channel::new(Cursor::new(input.to_vec()));
    let is_request = heard(channel().receive::<Request>()).is_some_and(|request| {
        // The gateway passes on what it read, and control must read the same.
        let passed_on = serde_json::to_vec(&request).unwrap();
        let again: Request = serde_json::from_slice(&passed_on).unwrap();
        assert_eq!(format!("{again:?}"), format!("{request:?}"));
        true
    });
    let mut stream = Vec::new();
    let is_stream = heard(channel().receive_stream(&mut stream, STREAM_LIMIT as u64)).is_some();
    assert!(stream.len() <= STREAM_LIMIT);
    let reply = receive_reply::<Report>(&mut channel(), io::sink(), STREAM_LIMIT as u64);
    is_request | is_stream | heard(reply).is_some() | heard(channel().receive::<Status>()).is_some()
}

/// The other side's account of a failure may have several lines.
fn heard<T>(outcome: anyhow::Result<T>) -> Option<T> {
    outcome.inspect_err(|error| format!("{error:#}").split('\n').for_each(assert_inert)).ok()
}
