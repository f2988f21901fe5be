//! KES's commands, run as a person or a script would.

mod connection;
mod identities;
mod keys;
mod output;
mod views;

use std::process::Command;

use kesbox_harness::{Run, assert_mentions};
use serde_json::Value;

/// Expects success, and one line of JSON with nothing round it.
#[track_caller]
fn json_of(mut command: Command) -> Value {
    let printed = command.succeeds();
    assert_eq!(printed.lines().count(), 1, "{printed}");
    serde_json::from_str(&printed).unwrap()
}
