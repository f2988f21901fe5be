//! The plugin by itself, called as the API server calls it.

use std::os::unix::fs::PermissionsExt;

use kesbox::kms::messages::*;
use kesbox_harness::{PATIENCE, assert_mentions, eventually_some};
use prost::Message;

use super::*;

/// An error is gRPC's code.
type Answer<T> = std::result::Result<T, u8>;

impl Site {
    fn send(&self, method: &str, body: Vec<u8>) -> Answer<Vec<u8>> {
        let client = reqwest::blocking::Client::builder().unix_socket(self.path("kms.sock"));
        let client = client.http2_prior_knowledge().no_proxy().timeout(PATIENCE).build().unwrap();
        let response = client.post(format!("http://localhost/{method}")).body(body).send().unwrap();
        match response.headers().get("grpc-status") {
            Some(code) => Err(code.to_str().unwrap().parse().unwrap()),
            None => Ok(response.bytes().unwrap().into()),
        }
    }

    fn call<T: Message + Default>(&self, method: &str, request: impl Message) -> Answer<T> {
        let body = self.send(&format!("v2.KeyManagementService/{method}"), frame(&request))?;
        Ok(unframe(&body).unwrap())
    }

    fn status(&self) -> Answer<String> {
        self.call("Status", StatusRequest {}).map(|status: StatusResponse| status.key_id)
    }

    fn encrypt(&self, plaintext: &[u8]) -> Answer<EncryptResponse> {
        self.call("Encrypt", EncryptRequest { plaintext: plaintext.into() })
    }

    fn decrypt(&self, ciphertext: &[u8], key_id: &str) -> Answer<Vec<u8>> {
        let request = DecryptRequest { ciphertext: ciphertext.into(), key_id: key_id.into() };
        self.call("Decrypt", request).map(|opened: DecryptResponse| opened.plaintext)
    }

    /// The ID on which Status and Encrypt agree.
    #[track_caller]
    fn key_id(&self) -> String {
        let (id, sealed) = (self.status().unwrap(), self.encrypt(b"seed").unwrap());
        assert_eq!(sealed.key_id, id);
        assert_eq!(self.decrypt(&sealed.ciphertext, &id).unwrap(), b"seed");
        id
    }
}

#[test]
fn the_key_id_changes_once_for_each_change_of_key_and_never_returns() {
    let mut site = Site::running();
    let mut plugin = start(&mut site.unit());
    let mut ids = vec![site.key_id()];
    site.nodes[0].local(&["backup", "first"]).succeeds();
    let mut expect_new = |id: String| {
        assert!(!ids.contains(&id), "{id} is in {ids:?}");
        ids.push(id.clone());
        id
    };

    // One of the two rotations is made where the plugin's node has yet to hear of it.
    for through in [1, 0] {
        let before = site.key_id();
        site.rotate(through);
        eventually("the ID changes", || site.status().unwrap() != before);
        let id = expect_new(site.key_id());
        // While one node hangs the other answers, whether or not it has heard.
        for paused in [0, 1] {
            site.nodes[paused].signal(Signal::SIGSTOP);
            assert_eq!(site.key_id(), id);
            site.nodes[paused].signal(Signal::SIGCONT);
        }
        plugin.end(Signal::SIGKILL);
        plugin = start(&mut site.unit());
        assert_eq!(site.key_id(), id);
    }

    // Version 1 is current again, and then another version 2.
    assert!(plugin.end(Signal::SIGTERM).success() && !site.path("kms.sock").exists());
    site.restore("first");
    let _plugin = start(&mut site.unit());
    assert!(expect_new(site.key_id()).starts_with("kesbox1:kubernetes:1:"));
    site.rotate(0);
    site.wait_until_all_encrypt_with("2");
    let last = expect_new(site.key_id());

    site.etcd.signal(0, Signal::SIGSTOP);
    let during_the_outage = site.status();
    site.etcd.signal(0, Signal::SIGCONT);
    assert_eq!(during_the_outage.unwrap(), last);
}

#[test]
fn a_node_that_has_missed_a_rotation_does_not_take_the_key_id_back() {
    let etcd = Etcd::cluster(3);
    let leader = etcd.leader();
    let follower = (leader + 1) % 3;
    let site = Site::on(etcd, [follower, leader]);
    site.wait_until_all_encrypt_with("1");
    site.etcd.signal(follower, Signal::SIGSTOP);
    eventually("it rotates", || site.nodes[1].cli(&["key", "rotate", KEY]).run().code == Some(0));

    // Each new plugin asks the first node first, which encrypts under version 1 from its cache.
    let ids = [(); 2].map(|()| {
        let _plugin = start(&mut site.unit());
        site.key_id()
    });
    assert!(ids[0] == ids[1] && !ids[0].starts_with("kesbox1:kubernetes:1:"), "{ids:?}");
    let stale = site.nodes[0].root_client().post(&format!("/v1/key/generate/{KEY}"), json!({}));
    assert_eq!(stale.header("kesbox-key-version"), Some("1"));
}

#[test]
fn bad_calls_and_bad_places_are_refused() {
    let site = Site::running();
    let socket = site.path("kms.sock");
    fs::write(&socket, "precious").unwrap();
    assert_mentions(&site.unit().fails(), &["not a socket"]);
    fs::rename(&socket, site.path("kms.sock.history")).unwrap();
    assert_mentions(&site.unit().fails(), &["history is damaged"]);
    fs::remove_file(site.path("kms.sock.history")).unwrap();
    let set_mode =
        |mode| fs::set_permissions(&site.folder, PermissionsExt::from_mode(mode)).unwrap();
    set_mode(0o1777);
    assert_mentions(&site.unit().fails(), &["every user can write"]);
    set_mode(0o755);

    // The failing check makes it read the right certificate.
    site.present(&site.nodes[0].pki.client());
    let plugin = start(&mut site.unit());
    assert_eq!(socket.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_mentions(&site.unit().fails(), &["another program"]);
    site.present(&site.identity);
    assert_eq!(site.status(), Err(7));
    let (id, sealed) = (site.key_id(), site.encrypt(&[1; 980]).unwrap().ciphertext);
    assert_eq!(sealed.len(), 1024);

    let foreign = site.nodes[0].root_client().generate(KEY, b"").ciphertext;
    for (ciphertext, key_id, code) in [
        (&sealed[1..], id.clone(), 3),
        (&foreign, id.clone(), 3),
        (&[], id.clone(), 3),
        (&[0; 1025], id.clone(), 3),
        (&sealed, String::new(), 3),
        (&sealed, id.replace(KEY, "../other"), 3),
        (&sealed, id.replace(KEY, "other"), 7),
    ] {
        assert_eq!(site.decrypt(ciphertext, &key_id), Err(code), "{key_id}");
    }
    // A recovery from the continuous copy may have given the version another number.
    assert_eq!(site.decrypt(&sealed, &id.replace(":1:", ":2:")).unwrap(), [1; 980]);
    for length in [0, 981] {
        assert_eq!(site.encrypt(&vec![0; length]).unwrap_err(), 3);
    }
    for (body, code) in [
        (&b""[..], 3),
        (b"\0\0\0\0\x09short", 3),
        (b"\0\0\0\0\x02\x0a\x7f", 3),
        (b"\x01\0\0\0\0", 12),
        (&[0; 65_542], 8),
    ] {
        assert_eq!(site.send("v2.KeyManagementService/Encrypt", body.into()), Err(code));
    }
    assert_eq!(site.send("v1beta1.KeyManagementService/Version", vec![0; 5]), Err(12));

    // A key that is deleted by mistake stops the writes, and comes back under the same ID.
    site.nodes[0].cli(&["key", "rm", KEY]).succeeds();
    eventually("the plugin notices", || site.status() == Err(5));
    site.nodes[0].cli(&["key", "restore", KEY]).succeeds();
    assert_eq!(eventually_some("it recovers", || site.status().ok()), id);

    // What was stored under an earlier key still opens.
    drop(plugin);
    site.nodes[0].root_client().create_key("other");
    let flags = ["kms-plugin", "--key", "other", "--socket"];
    let _plugin = start(site.nodes[0].cli(&flags).arg(socket));
    assert!(site.key_id().starts_with("kesbox1:other:1:"));
    assert_eq!(site.decrypt(&sealed, &id).unwrap(), [1; 980]);
}
