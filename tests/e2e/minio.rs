//! The real MinIO server and `mc`, under the policy that `docs/minio.md` gives.

use std::fs;
use std::path::Path;

use kesbox_harness::{Minio, Node, Run, eventually, repository};
use serde_json::Value;

/// Above `mc`'s part size, so that it goes up in parts.
const LARGE: usize = 20 << 20;
const MARKER: &str = "a line that must not reach the disk in the clear\n";

#[test]
#[ignore = "needs conda-forge"]
fn minio_runs_on_an_api_key() {
    let mut node = Node::configured();
    let made = node.command(&["identity", "new", "--json"]).succeeds();
    let made: Value = serde_json::from_str(&made).unwrap();
    node.set("tls.auth", "off");
    let mut minio = pair(&mut node, made["identity"].as_str().unwrap());
    minio.env("MINIO_KMS_KES_API_KEY", made["api_key"].as_str().unwrap());
    store_and_read_back(node, minio);
}

#[test]
#[ignore = "needs conda-forge"]
fn minio_runs_on_certificate_files() {
    let mut node = Node::configured();
    let own = node.pki.client();
    let mut minio = pair(&mut node, &own.identity);
    minio.env("MINIO_KMS_KES_CERT_FILE", own.cert_file).env("MINIO_KMS_KES_KEY_FILE", own.key_file);
    store_and_read_back(node, minio);
}

#[test]
#[ignore = "needs conda-forge"]
fn minio_reads_an_encrypted_key_from_identity_new_and_outlives_a_restart_of_kesbox() {
    let mut node = Node::configured();
    let mut new =
        node.command(&["identity", "new", "--key", "m.key", "--cert", "m.crt", "--encrypt"]);
    new.env("MINIO_KMS_KES_KEY_PASSWORD", "sesame").succeeds();
    let identity = node.command(&["identity", "of", "m.crt"]).succeeds();
    // A self-signed certificate is admitted by listing it as an authority.
    let mut minio = pair(node.set("tls.ca", "m.crt"), &identity);
    minio
        .env("MINIO_KMS_KES_CERT_FILE", node.path("m.crt"))
        .env("MINIO_KMS_KES_KEY_FILE", node.path("m.key"));
    minio.env("MINIO_KMS_KES_KEY_PASSWORD", "sesame").start().make_bucket("photos");
    minio
        .mc(&["pipe", "--enc-s3", "local/photos", "local/photos/a"])
        .run_with_input(b"cat")
        .success();

    node.stop();
    assert_eq!(minio.mc(&["cat", "local/photos/a"]).run().stdout, "");
    node.start();
    eventually("MinIO reads again", || minio.mc(&["cat", "local/photos/a"]).run().stdout == "cat");
}

/// Starts the node with the documented policy, and points a MinIO at it.
fn pair(node: &mut Node, identity: &str) -> Minio {
    let page = fs::read_to_string(repository().join("docs/minio.md")).unwrap();
    let block = page.split_once("```yaml\n").unwrap().1.split_once("```").unwrap().0;
    let documented: Value = serde_saphyr::from_str(block).unwrap();
    node.set("policy", documented["policy"].clone()).env("MINIO_IDENTITY", identity).init().start();

    let mut minio = Minio::configured();
    minio
        .env("MINIO_KMS_KES_ENDPOINT", node.url())
        .env("MINIO_KMS_KES_CAPATH", node.pki.ca_file())
        .env("MINIO_KMS_KES_KEY_NAME", "minio-default");
    minio
}

fn store_and_read_back(mut node: Node, mut minio: Minio) {
    node.root_client().create_key("another-teams");
    minio.start();
    administer_keys(&minio);

    let objects = [("small", MARKER.to_owned()), ("large", MARKER.repeat(LARGE / MARKER.len()))];
    let buckets =
        [("by-s3", &["sse-s3"][..], "SSE-S3"), ("by-kms", &["sse-kms", "minio-photos"], "SSE-KMS")];
    for (bucket, encryption, reported) in buckets {
        minio.make_bucket(bucket);
        minio.mc(&["encrypt", "set"]).args(encryption).arg(format!("local/{bucket}")).succeeds();
        for (name, content) in &objects {
            let (file, object) = (node.path(name), format!("local/{bucket}/{name}"));
            fs::write(&file, content).unwrap();
            minio.mc(&["cp", file.to_str().unwrap(), &object]).succeeds();
            let stat = minio.mc(&["stat", &object]).succeeds();
            assert!(stat.contains(reported), "{stat}");
            let etag = stat.lines().find(|line| line.starts_with("ETag")).unwrap();
            assert_eq!(etag.contains('-'), *name == "large", "only parts are counted in an {etag}");
        }
    }
    assert!(files_without_marker(&minio.data_folder()) >= 4);
    assert!(!node.log().contains("/v1/key/generate/"), "something was refused:\n{}", node.log());

    minio.stop();
    node.restart();
    minio.start();
    for (bucket, ..) in buckets {
        let listing = minio.mc(&["ls", "--json", &format!("local/{bucket}")]).succeeds();
        for (name, content) in &objects {
            assert!(
                listing.contains(&format!(r#""size":{},"key":"{name}""#, content.len())),
                "{listing}"
            );
            assert!(minio.mc(&["cat", &format!("local/{bucket}/{name}")]).succeeds() == *content);
        }
    }
    assert!(!node.log().contains("prohibited"), "{}", node.log());

    // The objects depend on kesbox's key, not on anything that MinIO kept.
    node.cli(&["key", "rm", "minio-photos"]).succeeds();
    minio.mc(&["cat", "local/by-kms/small"]).fails();
    assert_eq!(minio.mc(&["cat", "local/by-s3/small"]).succeeds(), MARKER);
}

fn administer_keys(minio: &Minio) {
    let kms = |operation: &str, args: &[&str]| {
        minio.mc(&["admin", "kms", "key", operation, "local"]).args(args).run()
    };
    kms("create", &["minio-photos"]).success();
    kms("create", &["minio-photos"]).failure();
    for key in ["minio-default", "minio-photos"] {
        let status: Value =
            serde_json::from_str(&kms("status", &[key, "--json"]).success()).unwrap();
        assert_eq!(status, serde_json::json!({"keyId": key, "status": "success"}));
    }
    let listing = kms("list", &[]).success();
    assert!(listing.contains("minio-default") && listing.contains("minio-photos"), "{listing}");
    assert!(!listing.contains("another-teams"), "{listing}");
    kms("create", &["not-minios"]).failure();

    let info: Value =
        serde_json::from_str(&minio.mc(&["admin", "info", "local", "--json"]).succeeds()).unwrap();
    assert_eq!(info["info"]["services"]["kmsStatus"][0]["status"], "online", "{info}");
}

/// Counts the files beneath a folder, and checks that none holds the marker.
fn files_without_marker(path: &Path) -> usize {
    match fs::read_dir(path) {
        Ok(entries) => entries.flatten().map(|entry| files_without_marker(&entry.path())).sum(),
        // MinIO's temporary files may be gone by now.
        Err(_) => fs::read(path).map_or(0, |bytes| {
            assert_eq!(memchr::memmem::find(&bytes, MARKER.as_bytes()), None, "{}", path.display());
            1
        }),
    }
}
