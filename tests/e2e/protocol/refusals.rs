//! A refusal reaches every client, whenever its body comes, and costs it nothing more.

use std::io::{Read, Write};

use kesbox_harness::{Credentials, Node, Run, tool};

use super::{BAD_BODY, PROHIBITED};
use crate::limits::connect;

const PYTHON: &str = r#"
import http.client, ssl, sys, time
port, ca, cert, key = sys.argv[1:]
context = ssl.create_default_context(cafile=ca)
context.verify_flags &= ~ssl.VERIFY_X509_STRICT
context.load_cert_chain(cert, key)
client = http.client.HTTPSConnection("127.0.0.1", int(port), context=context)
for path in ["/v1/key/generate/k", "/v1/nowhere", "/version"]:
    for size in [2, 900_000]:
        client.putrequest("PUT", path)
        client.putheader("Content-Length", size)
        client.endheaders()
        time.sleep(0.05)
        client.send(b" " * size)
        reply = client.getresponse()
        reply.read()
        client.request("GET", "/version")
        second = client.getresponse()
        second.read()
        print(reply.status, second.status)
"#;

#[test]
fn python_goes_on_after_a_refusal_that_came_before_its_body() {
    let node = Node::running();
    let stranger = node.pki.server();
    let mut python = tool("python3");
    python.args(["-c", PYTHON, &node.address().port().to_string()]);
    let output =
        python.args([node.pki.ca_file(), stranger.cert_file, stranger.key_file]).succeeds();
    assert_eq!(output, ["403 200\n", "404 200\n", "405 200\n"].map(|line| line.repeat(2)).concat());
}

fn curl(node: &Node, caller: &Credentials, version: &str, path: &str, body: &[u8]) -> String {
    std::fs::write(node.path("body"), body).unwrap();
    let mut curl = tool("curl");
    curl.args(["-sS", "--noproxy", "*", version, "-w", "%{http_code}", "--data-binary"]);
    curl.arg(format!("@{}", node.path("body").display())).arg("--cacert").arg(node.pki.ca_file());
    curl.arg("--cert").arg(&caller.cert_file).arg("--key").arg(&caller.key_file);
    curl.arg(format!("{}{path}", node.url())).succeeds()
}

#[test]
fn curl_always_gets_the_status_and_the_message() {
    // OpenSSL 3.0 cannot read the harness's Ed25519 key files.
    let (mut node, path) = (Node::configured(), "/v1/key/generate/k");
    let [app, stranger] = [(); 2].map(|()| node.pki.server());
    node.policy("app", &[path], &[], &[&app]).init().start().root_client().create_key("k");
    let padded = |size: usize| format!("{{}}{}", " ".repeat(size - 2)).into_bytes();
    let reply = |message, status| format!("{{\"message\":\"{message}\"}}\n{status}");
    for version in ["--http2", "--http1.1"] {
        for size in [2; 12].into_iter().chain([20_000, 900_000]) {
            let output = curl(&node, &stranger, version, path, &padded(size));
            assert_eq!(output, reply(PROHIBITED, 403), "{version} {size}");
        }
        assert!(curl(&node, &app, version, path, &padded(1_000_000)).ends_with("200"));
        for size in [1_000_001, 5_000_000] {
            let output = curl(&node, &app, version, path, &padded(size));
            assert_eq!(output, reply(BAD_BODY, 400), "{version} {size}");
        }
    }
}

#[test]
fn a_body_that_will_not_be_read_is_neither_invited_nor_waited_for() {
    let node = Node::running();
    let stranger = node.pki.client();
    for (caller, headers, status) in [
        (&node.root, "Content-Length: 5000000\r\nExpect: 100-continue", 400),
        (&node.root, "Content-Length: 1000001", 400),
        (&node.root, "Content-Length: 1000000000", 400),
        (&stranger, "Content-Length: 2\r\nExpect: 100-continue", 403),
        (&stranger, "Content-Length: 2", 403),
    ] {
        let mut stream = connect(&node, caller);
        write!(stream, "PUT /v1/key/generate/k HTTP/1.1\r\nHost: x\r\n{headers}\r\n\r\n").unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{reply}");
        assert!(reply.contains("connection: close"), "{reply}");
    }
    node.wait_for_line("over the limit of 1000000 bytes");
}
