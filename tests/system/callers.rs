//! An operator who is being removed, and holds on to their connections.

use clap::Parser;
use kesbox::appliance::client::{Appliance, ApplianceArgs};
use kesbox::appliance::protocol::{Request, Status};
use kesbox_harness::{Credentials, Run, eventually};
use serde_json::json;

use crate::appliance::enrolled;
use crate::rig::{Site, assert_contains};

fn as_operator(site: &Site, operator: &Credentials) -> Appliance {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        appliance: ApplianceArgs,
    }
    let (fingerprint, key) = (&site.notice.fingerprint, operator.api_key());
    let flags = ["", "--appliance", "127.0.0.1", "--fingerprint", fingerprint, "--api-key", &key];
    Flags::parse_from(flags).appliance.connect().unwrap()
}

#[test]
fn one_operator_neither_takes_every_seat_nor_outlasts_their_removal() {
    let (_appliance, mut site) = enrolled();
    let leaver = site.pki.client();
    site.sheet["operators"] = json!([site.operator.identity, leaver.identity]);
    site.apply_settings().succeeds();
    site.sheet["operators"] = json!([site.operator.identity]);
    let removal = site.pack_settings();
    let (removal, leaver) = (site.signed(removal), as_operator(&site, &leaver));

    // Silent connections fill only their own seats, and end by themselves.
    let mut silent = [(); 4].map(|()| leaver.open().unwrap());
    assert_contains(&leaver.open().err().unwrap().to_string(), "4 connections");
    site.status();
    for channel in &mut silent {
        assert_contains(&channel.receive::<()>().unwrap_err().to_string(), "the connection broke");
    }
    eventually("the seats are free", || leaver.status().is_ok());

    let mut uploading = leaver.request(&Request::Apply).unwrap();
    let mut waiting = leaver.open().unwrap();
    site.apply(&removal).succeeds();
    assert!(waiting.send(&Request::Status).and_then(|()| waiting.receive::<Status>()).is_err());
    // Closed from the far end, where control would otherwise have said that no answer came.
    assert_eq!(uploading.receive::<()>().unwrap_err().to_string(), "the connection broke");
}
