//! Migration, and through it the refusals that all orders share.

use std::fs;

use kesbox_harness::vectors::{self, bytes, text};
use kesbox_harness::{Fleet, Run};
use kesbox_keystore::recovery::Custodian;
use serde_json::json;

use super::offered_by_an_appliance_of;
use crate::appliance::enrolled;
use crate::rig::build::write;
use crate::rig::{Container, Site, assert_contains};

const FROM: &[&str] = &["--from", "kes.yml"];
const MIGRATE: &[&str] = &["migrate", "--from", "kes.yml"];

fn put_kes_store(site: &Site) {
    write(&site.fleet.path("kes.yml"), "keystore: {fs: {path: kes}}");
    for entry in vectors::keystore().read_dir().unwrap().map(Result::unwrap) {
        write(&site.fleet.path("kes").join(entry.file_name()), fs::read(entry.path()).unwrap());
    }
}

impl Site {
    pub(super) fn assert_serves_kes_keys(&self) {
        let client = self.client();
        for vector in vectors::list("keys", 12) {
            let reply =
                client.get(&format!("/v1/key/describe/{}", text(&vector, "name"))).ok().json();
            for field in ["algorithm", "created_at", "created_by"] {
                assert_eq!(reply[field], vector["describe"][field], "{vector}");
            }
        }
        for vector in vectors::list("ciphertexts", 109) {
            let (ciphertext, context) = (bytes(&vector, "ciphertext"), bytes(&vector, "context"));
            let reply = client.decrypt(text(&vector, "key"), &ciphertext, &context);
            assert_eq!(reply.ok().json()["plaintext"], vector["plaintext"], "{vector}");
        }
    }
}

#[track_caller]
fn assert_nothing_moved(site: &Site) {
    site.client().get("/v1/key/describe/created").is_error(404, "key does not exist");
}

#[test]
fn an_order_needs_two_signatures_and_its_own_input_and_works_once() {
    let (_appliance, site) = enrolled();
    put_kes_store(&site);
    let order = site.draft(MIGRATE);
    assert_contains(&site.run(&order, FROM).fails(), "not signed");
    site.sign(&site.fleet.primary, &order).succeeds();
    assert_contains(&site.run(&order, FROM).fails(), "secondary");
    let (strangers, forged) = (Fleet::create(), site.draft(MIGRATE));
    let mut sign = strangers.sign(&strangers.primary, &forged);
    sign.env("KESBOX_FINGERPRINT", &site.notice.fingerprint);
    assert_contains(&sign.fails(), "not in your trust file");
    let (forged, fingerprint) = offered_by_an_appliance_of(&strangers, forged);
    for signer in [&strangers.primary, &strangers.secondary] {
        strangers.sign(signer, &forged).env("KESBOX_FINGERPRINT", &fingerprint).succeeds();
    }
    assert_contains(&site.run(&forged, FROM).fails(), "signature");
    let expired = site.order(&[MIGRATE, &["--valid-for", "0s"]].concat());
    assert_contains(&site.run(&expired, FROM).fails(), "expired");

    assert_contains(&site.check(&order, FROM).succeeds(), "It names this input");
    site.sign(&site.fleet.secondary, &order).succeeds();
    assert_contains(&site.apply(&order).fails(), "kind");
    assert_contains(&site.run(&order, &[]).fails(), "needs --from");
    let planted = site.fleet.path("kes/planted");
    fs::copy(site.fleet.path("kes/created"), &planted).unwrap();
    assert_contains(&site.check(&order, FROM).fails(), "not the input that the order names");
    assert_contains(&site.run(&order, FROM).fails(), "not the input that the order names");
    write(&planted, "no key");
    assert_contains(&site.run(&order, FROM).fails(), "--skip NAME");
    assert_nothing_moved(&site);

    // None of that has used it up.
    let flags = [FROM, &["--skip", "planted"]].concat();
    assert_contains(&site.run(&order, &flags).succeeds(), "Moved and checked  12");
    site.assert_serves_kes_keys();
    assert_contains(&site.run(&order, &flags).fails(), "has been used");
    let records = site.records_of(&order);
    assert_eq!(records.len(), 2);
    assert_eq!((&records[0]["action"], &records[1]["outcome"]), (&json!("order"), &json!("done")));
    assert_contains(&site.carry_out("finish-move", &[]).succeeds(), "No move was under way");
}

#[test]
fn keys_are_not_moved_to_custodians_whom_the_signers_never_saw() {
    let (_appliance, mut site) = enrolled();
    put_kes_store(&site);
    let unseen = site.sheet["recovery"]["custodians"][0].take();
    site.sheet["recovery"]["custodians"][0] = json!(Custodian::generate().1.to_string());
    site.apply_settings().succeeds();
    assert_contains(&site.carry_out("migrate", FROM).fails(), unseen.as_str().unwrap());
    assert_nothing_moved(&site);
}

#[test]
fn an_order_is_for_one_appliance_its_settings_and_its_boot() {
    let (mut appliance, mut site) = enrolled();
    put_kes_store(&site);
    let order = site.order(MIGRATE);
    site.apply_settings().succeeds();
    assert_contains(&site.run(&order, FROM).fails(), "is for settings");

    let order = site.order(MIGRATE);
    appliance.power_cycle();
    site.wait_until_ready();
    assert_contains(&site.run(&order, FROM).fails(), "one-time key");
    assert_nothing_moved(&site);

    // A namesake in the same fleet, which comes to have the very same settings.
    let server_key = fs::read(site.fleet.path("settings/secrets/server.key")).unwrap();
    site.remove("secrets/server.key");
    let shared = site.pack_settings();
    let shared = site.signed(shared);
    site.apply(&shared).succeeds();
    let order = site.order(MIGRATE);
    drop(appliance);

    let mut namesake = Container::appliance();
    site.notice = namesake.notice();
    site.sheet["version"] = json!(1);
    site.put("secrets/server.key", server_key);
    site.enrol_and_serve(&["--trial-token"]);
    site.apply(&shared).succeeds();
    assert_contains(&site.check(&order, FROM).fails(), "for another appliance");
    assert_contains(&site.run(&order, FROM).fails(), "for another appliance");
    assert_nothing_moved(&site);
}
