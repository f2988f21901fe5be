//! How the commands find, trust and log in to a server.

use std::fs;
use std::process::Command;

use kesbox_harness::{Node, Pki, Port, Run, tool};
use rcgen::date_time_ymd;

use super::{assert_mentions, json_of};

fn node_with_auth_off() -> Node {
    let mut node = Node::configured();
    node.set("tls.auth", "off").init().start();
    node
}

/// `identity info` with these variables and no others.
fn who_am_i(node: &Node, variables: &[(&str, &str)]) -> Command {
    let mut command = node.command(&["identity", "info", "--json"]);
    command.envs(variables.iter().copied());
    command
}

#[test]
fn every_variable_of_kes_works_and_the_first_one_wins() {
    let node = node_with_auth_off();
    let (url, api_key, ca) = (node.url(), node.root.api_key(), node.pki.ca_file());
    let [cert, key, ca] =
        [&node.root.cert_file, &node.root.key_file, &ca].map(|path| path.to_str().unwrap());
    let server = (&["MINIO_KES_SERVER", "KES_SERVER", "MINIO_KMS_KES_ENDPOINT"], &*url);
    let ca = (&["KESBOX_CA", "MINIO_KMS_KES_CAPATH", "SSL_CERT_FILE"], ca);
    let api_key = (&["MINIO_KES_API_KEY", "KES_API_KEY", "MINIO_KMS_KES_API_KEY"], &*api_key);
    let cert = (&["MINIO_KES_CERT_FILE", "KES_CLIENT_CERT", "MINIO_KES_CLIENT_CERT"], cert);
    let key = (&["MINIO_KES_KEY_FILE", "KES_CLIENT_KEY", "MINIO_KES_CLIENT_KEY"], key);

    for settings in [&[server, ca, api_key][..], &[server, ca, cert, key]] {
        for rank in 0..3 {
            // Empty before the one that counts, and unusable after it.
            let values = |value| {
                (0..3).map(move |at| {
                    if at < rank {
                        ""
                    } else if at == rank {
                        value
                    } else {
                        "/"
                    }
                })
            };
            let variables = settings
                .iter()
                .flat_map(|&(names, value)| names.iter().copied().zip(values(value)));
            let own = json_of(who_am_i(&node, &variables.collect::<Vec<_>>()));
            assert_eq!(own["identity"], *node.root.identity);
        }
    }
}

#[test]
fn flags_replace_variables_and_may_follow_arguments() {
    let node = node_with_auth_off();
    node.root_client().create_key("k");
    let (stranger, address) = (node.pki.client(), node.address().to_string());
    let flags =
        ["-s", &address, "-a", &node.root.api_key(), "-k", "-e", "tenant", "--color", "never"];
    let mut command = node.cli_as(&stranger, &["ls", "k"]);
    assert_eq!(
        command.env("MINIO_KES_SERVER", "/").env("KESBOX_CA", "absent").args(flags).succeeds(),
        "k\n"
    );

    let mut command = node.command(&["ls", "--server", &format!("http://{address}")]);
    command.env("MINIO_KES_API_KEY", stranger.api_key()).arg("--ca").arg(node.pki.ca_file());
    command
        .arg("--client-cert")
        .arg(&node.root.cert_file)
        .arg("--client-key")
        .arg(&node.root.key_file);
    assert_eq!(command.succeeds(), "k\n");
}

#[test]
fn missing_mixed_or_mismatched_credentials_are_explained() {
    let node = Node::configured();
    let (url, api_key, other) = (node.url(), node.root.api_key(), node.pki.client());
    let cert = ("KES_CLIENT_CERT", node.root.cert_file.to_str().unwrap());
    for (variables, explanation) in [
        (vec![], "no credentials: set MINIO_KES_API_KEY"),
        (vec![cert], "KES_CLIENT_CERT is set; set MINIO_KES_KEY_FILE too"),
        (vec![cert, ("KES_API_KEY", &api_key)], "both KES_API_KEY and KES_CLIENT_CERT"),
        (vec![("KES_API_KEY", &api_key[..50])], "KES_API_KEY: not an API key"),
        (vec![cert, ("KES_CLIENT_KEY", other.key_file.to_str().unwrap())], "does not belong"),
        (vec![cert, ("KES_CLIENT_KEY", "absent.key")], "cannot read absent.key"),
    ] {
        let error = who_am_i(&node, &variables).env("KES_SERVER", &url).fails();
        assert!(error.contains(explanation) && !error.contains(&api_key[8..30]), "{error}");
    }
}

#[test]
fn a_server_that_is_down_is_passed_over() {
    let (node, closed) = (Node::running(), Port::reserve());
    let (up, down) = (node.address(), closed.address());
    node.cli(&["key", "create", "k"]).env("MINIO_KES_SERVER", format!("{down}, {up}")).succeeds();
    let error = node.cli(&["ls"]).env("MINIO_KES_SERVER", down.to_string()).fails();
    assert_mentions(&error, &[&down.to_string(), "Connection refused", "--server"]);
}

#[test]
fn the_server_is_verified_against_the_given_ca_alone() {
    let (mut node, foreign) = (Node::running(), Pki::create());
    let mut unknown = node.cli(&["ls"]);
    unknown.env("KESBOX_CA", foreign.ca_file()).env("SSL_CERT_FILE", node.pki.ca_file());
    assert_mentions(&unknown.fails(), &["certificate", "--ca"]);
    unknown.arg("--insecure").succeeds();

    let elsewhere = node.pki.issue(Pki::ed25519_key(), |params| {
        *params = rcgen::CertificateParams::new(["kes.example".to_owned()]).unwrap();
    });
    node.set("tls.cert", elsewhere.cert_file.to_str())
        .set("tls.key", elsewhere.key_file.to_str())
        .restart();
    for trusted in [node.pki.ca_file(), elsewhere.cert_file] {
        let error = node.cli(&["ls"]).env("KESBOX_CA", trusted).fails();
        assert_mentions(&error, &["kes.example", "Connect by a name"]);
    }
}

#[test]
fn certificates_from_openssl_and_from_identity_new_work_at_both_ends() {
    let mut node = node_with_auth_off();
    let folder = node.path("");
    let openssl =
        |args: &str| tool("openssl").current_dir(&folder).args(args.split(' ')).succeeds();
    openssl(
        "req -x509 -newkey rsa:2048 -nodes -keyout a.key -out a.crt -subj /CN=a -addext subjectAltName=IP:127.0.0.1",
    );
    node.command(&["identity", "new", "--key", "b.key", "--cert", "b.crt", "--ip", "127.0.0.1"])
        .succeeds();
    // With no extensions, OpenSSL 3.0 writes a version 1 certificate.
    openssl("req -new -key a.key -subj /CN=old -out old.csr");
    openssl("x509 -req -in old.csr -key a.key -out old.crt");
    openssl("pkcs8 -topk8 -in a.key -passout pass:sesame -out locked.key");
    fs::create_dir(node.path("cas")).unwrap();

    let root = node.command(&["identity", "of", "a.crt"]).succeeds();
    for name in ["a", "b"] {
        let cert = format!("{name}.crt");
        fs::copy(node.path(&cert), node.path("cas").join(&cert)).unwrap();
        node.set("tls.cert", cert)
            .set("tls.key", format!("{name}.key"))
            .set("admin.identity", &*root)
            .restart();
        for (cert, key) in [("a.crt", "a.key"), ("old.crt", "locked.key")] {
            let mut command =
                node.cli(&["ls", "--ca", "cas", "--client-cert", cert, "--client-key", key]);
            command.env("MINIO_KMS_KES_KEY_PASSWORD", "sesame").succeeds();
        }
    }
}

#[test]
fn a_refused_certificate_or_request_says_what_to_do() {
    let node = Node::running();
    let error = node.cli(&["ls", "-a", &node.root.api_key()]).fails();
    assert_mentions(
        &error,
        &["refused the client certificate", "API key works only where tls.auth is off"],
    );

    let expired =
        node.pki.issue(Pki::ed25519_key(), |params| params.not_after = date_time_ymd(2020, 1, 1));
    assert_mentions(&node.cli_as(&expired, &["ls"]).fails(), &["renew it for the same key"]);

    let stranger = node.pki.client();
    let error = node.cli_as(&stranger, &["key", "dek", "k"]).fails();
    assert_mentions(
        &error,
        &["Error: prohibited by policy", &stranger.identity, "/v1/key/generate/k"],
    );
}
