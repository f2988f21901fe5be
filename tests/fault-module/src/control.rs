//! What each call goes through before it reaches SoftHSM2.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use cryptoki_sys::CK_RV;

use crate::{CALLS_FILE, Call, FAULTS_FILE, FOLDER_VARIABLE, Fault, Faults};

/// The faults of the moment. There are none once the test has removed its folder.
pub fn faults() -> Faults {
    let text = fs::read(folder().join(FAULTS_FILE));
    text.map(|text| serde_json::from_slice(&text).unwrap()).unwrap_or_default()
}

/// Counts, delays and perhaps fails a call. Says whether its output is to be garbled.
pub fn enter(call: Call) -> Result<bool, CK_RV> {
    // Read first: once a test sees the count, this call has met the fault.
    let mut now = faults();
    if let Ok(mut calls) = File::options().append(true).open(folder().join(CALLS_FILE)) {
        calls.write_all(&[call as u8]).unwrap();
    }
    thread::sleep(now.latency);
    loop {
        match now.fault.filter(|_| now.only.is_none_or(|only| only == call)) {
            None => return Ok(false),
            Some(Fault::Garbage) => return Ok(true),
            Some(Fault::Code(code)) => return Err(code),
            Some(Fault::Crash) => std::process::abort(),
            Some(Fault::Hang) => thread::park(),
            Some(Fault::Pause) => {
                thread::sleep(Duration::from_millis(50));
                now = faults();
            }
            Some(Fault::Chatter) => {
                println!("fault module: {call:?}");
                return Ok(false);
            }
        }
    }
}

fn folder() -> PathBuf {
    std::env::var_os(FOLDER_VARIABLE).expect("the test names a folder").into()
}
