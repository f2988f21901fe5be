//! The documented cut-over, under the real MinIO.
//!
//! A kesbox filled from the same KES store stands in for KES. The two nodes share no token or store.

use kesbox_harness::{Minio, Node, Run, Token};

use super::Kes;

#[test]
fn minio_keeps_reading_across_a_move_and_on_the_way_back() {
    let (kes, mut old) = (Kes::with_vectors(), Node::configured());
    let mut new = Node::with(old.pki.clone(), Token::create().into(), old.root.clone());
    kes.migrate_to(old.init()).succeeds();
    old.start();

    let mut minio = Minio::configured();
    minio
        .env("MINIO_KMS_KES_ENDPOINT", old.url())
        .env("MINIO_KMS_KES_KEY_NAME", "created")
        .env("MINIO_KMS_KES_CERT_FILE", &old.root.cert_file)
        .env("MINIO_KMS_KES_KEY_FILE", &old.root.key_file)
        .env("MINIO_KMS_KES_CAPATH", old.pki.ca_file())
        .start();
    let buckets = [("default", "sse-s3"), ("legacy", "sse-kms legacy-xchacha")];
    for (bucket, encryption) in buckets {
        minio.make_bucket(bucket);
        let mut set = minio.mc(&["encrypt", "set"]);
        set.args(encryption.split(' ')).arg(format!("local/{bucket}")).succeeds();
    }

    // Each stage writes objects of its own, and reads those of every stage so far.
    let mut objects = Vec::new();
    let mut stage = |minio: &Minio, name: &str| {
        for (bucket, _) in buckets {
            let object = format!("local/{bucket}/{name}");
            minio
                .mc(&["pipe", "--part-size", "5MiB", &object])
                .run_with_input(object.as_bytes())
                .success();
            assert!(minio.mc(&["stat", &object]).succeeds().contains("SSE-"));
            objects.push(object);
        }
        for object in &objects {
            assert_eq!(&minio.mc(&["cat", object]).succeeds(), object);
        }
    };
    let point_at = |minio: &mut Minio, nodes: &[&Node]| {
        let endpoints = Vec::from_iter(nodes.iter().map(|node| node.url())).join(",");
        minio.stop().env("MINIO_KMS_KES_ENDPOINT", endpoints).start();
    };
    stage(&minio, "before");

    kes.migrate_to(new.init()).succeeds();
    point_at(&mut minio, &[&old, new.start()]);
    stage(&minio, "both");

    point_at(&mut minio, &[&new]);
    old.stop();
    stage(&minio, "after");

    point_at(&mut minio, &[old.start()]);
    new.stop();
    stage(&minio, "back");
}
