//! Signers, signing, publishing and rotation, on real tokens, Vault and MinIO.

pub mod office;
mod publish;
mod rotation;
mod sign;
mod signers;
mod under_load;
mod vault;

use std::fs;
use std::io::Read;
use std::path::Path;
use std::process::Command;

use kesbox_harness::{Bundle, Fleet, Run};
use kesbox_policy::{Role, UnverifiedBundle};
use serde_json::{Value, json};

const APP: &str = "3ecfcdf38fcbe141ae26a1030f81e96b753365a46760ae6b578698a97c59fd22";

fn policies() -> Value {
    json!({"app": {"allow": ["/v1/key/generate/app-*"], "identities": [APP]}})
}

fn unsigned(fleet: &Fleet, version: u64) -> Bundle {
    fleet.build(&Fleet::manifest(version, "disabled"), policies())
}

fn signed(fleet: &Fleet, version: u64) -> Bundle {
    fleet.signed(&Fleet::manifest(version, "disabled"), policies())
}

fn released(fleet: &Fleet, version: u64) -> Bundle {
    fleet.release(version, "disabled", policies())
}

fn verify(fleet: &Fleet, file: &Path) -> Command {
    let mut command = fleet.command(&["bundle", "verify"]);
    command.arg(file);
    command
}

fn read(file: &Path) -> UnverifiedBundle {
    UnverifiedBundle::read(&fs::read(file).unwrap()).unwrap()
}

/// Like `policy-bundle-primary v2`.
fn signed_by(file: &Path, role: Role) -> String {
    let signature = read(file).signature(role).cloned().expect("no signature");
    format!("{} {}", signature.signer, signature.key_version)
}

/// Every file in an archive, read without the code under test.
fn entries(file: &Path) -> Vec<(String, Vec<u8>)> {
    let mut archive =
        tar::Archive::new(flate2::read::GzDecoder::new(fs::File::open(file).unwrap()));
    let entries = archive.entries().unwrap().map(|entry| {
        let (mut entry, mut content) = (entry.unwrap(), Vec::new());
        entry.read_to_end(&mut content).unwrap();
        (entry.path().unwrap().display().to_string(), content)
    });
    entries.collect()
}

/// Changes a policy in an archive, and leaves the checksums and signatures as they were.
fn tamper(file: &Path) {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), <_>::default()));
    for (path, content) in entries(file) {
        let content = String::from_utf8(content).unwrap().replace("app-*", "*");
        let mut header = tar::Header::new_ustar();
        header.set_size(content.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, path, content.as_bytes()).unwrap();
    }
    fs::write(file, archive.into_inner().unwrap().finish().unwrap()).unwrap();
}

/// Gives `bundle` the signature that one role made for another bundle.
fn borrow_signature(bundle: &Bundle, role: Role, from: &Bundle) {
    let signature = read(&from.file).signature(role).unwrap().clone();
    fs::write(&bundle.file, read(&bundle.file).with_signature(role, signature).to_archive())
        .unwrap();
}

#[track_caller]
fn refuses(command: &mut Command, reason: &str) {
    let error = command.fails();
    assert!(error.contains(reason), "expected {reason:?} in: {error}");
}

#[track_caller]
fn prints(command: &mut Command, text: &str) {
    let output = command.succeeds();
    assert!(output.contains(text), "expected {text:?} in: {output}");
}
