//! What a request's body may look like.

use kesbox_harness::{Method, Node};
use serde_json::json;

use super::{BAD_BODY, on_every_transport, streamed};

const GENERATE: &str = "/v1/key/generate/k";

fn node_with_key() -> Node {
    let node = Node::running();
    node.root_client().create_key("k");
    node
}

#[test]
fn json_is_read_as_leniently_as_go_reads_it() {
    let node = node_with_key();
    on_every_transport(&node, &node.root, |client, _| {
        for (body, context) in [
            (r#"{"context":"aGk="}"#, &b"hi"[..]),
            (" \r\n{ \"context\" :\t\"aGk=\" }", b"hi"),
            (r#"{"CONTEXT":"aGk="}"#, b"hi"),
            (r#"{"cont\u0065xt":"\u0061Gk="}"#, b"hi"),
            (r#"{"extra":{"context":[1,{"a":"}"}]},"context":"aGk=","more":null}"#, b"hi"),
            (r#"{"context":"aGk="} and then anything"#, b"hi"),
            (r#"{"context":"aG\r\nk="}"#, b"hi"),
            (r#"{"context":"aGl="}"#, b"hi"),
            (r#"{"context":[104,105]}"#, b"hi"),
            (r#"{"context":"\/\/8="}"#, &[0xff, 0xff]),
            (r#"{"context":null}"#, b""),
            (r#"{"context":""}"#, b""),
            ("{}", b""),
            ("null", b""),
        ] {
            println!("{body}");
            let made = client.send(Method::POST, GENERATE, streamed(body));
            let opened = client.decrypt("k", &made.bytes("ciphertext"), context);
            assert_eq!(opened.bytes("plaintext"), made.bytes("plaintext"));
        }
    });
}

#[test]
fn what_go_refuses_is_refused() {
    let node = node_with_key();
    on_every_transport(&node, &node.root, |client, _| {
        for body in [
            r#"{"context":"aGk"}"#,
            r#"{"context":"__8="}"#,
            r#"{"context":"aG k="}"#,
            r#"{"context":7}"#,
            r#"{"context":[256]}"#,
            r#"{"context":"aGk=""#,
            r#"{"context":"aGk=",}"#,
            r#"["aGk="]"#,
            r#""aGk=""#,
            " ",
        ] {
            println!("{body}");
            for operation in ["generate", "encrypt", "decrypt"] {
                client
                    .send(Method::POST, &format!("/v1/key/{operation}/k"), body)
                    .is_error(400, BAD_BODY);
            }
        }
        client.post("/v1/key/hmac/k", json!({"message": "aGk"})).is_error(400, BAD_BODY);
    });
}

/// After a failover KES's SDK sends an empty body of undeclared length. Taking it for "no
/// context" would issue a data key that its owner could never decrypt.
#[test]
fn only_generate_takes_an_empty_body_and_only_a_declared_one() {
    let node = node_with_key();
    on_every_transport(&node, &node.root, |client, _| {
        let made = client.send(Method::POST, GENERATE, "");
        client.decrypt("k", &made.bytes("ciphertext"), b"").ok();
        client.send(Method::POST, GENERATE, streamed("")).is_error(400, BAD_BODY);

        for operation in ["encrypt", "decrypt", "hmac", "bulk/generate", "bulk/decrypt"] {
            let path = format!("/v1/key/{operation}/k");
            client.send(Method::POST, &path, "").is_error(400, BAD_BODY);
            client.send(Method::POST, &path, streamed("")).is_error(400, BAD_BODY);
        }
    });
}

#[test]
fn the_limit_is_a_million_bytes_whether_declared_or_not() {
    let node = node_with_key();
    let padded = |length: usize| format!("{{{}}}", " ".repeat(length - 2));
    on_every_transport(&node, &node.root, |client, _| {
        client.send(Method::POST, GENERATE, padded(1_000_000)).ok();
        client.send(Method::POST, GENERATE, streamed(&padded(1_000_000))).ok();
        client.send(Method::POST, GENERATE, padded(1_000_001)).is_error(400, BAD_BODY);
        client.send(Method::POST, GENERATE, streamed(&padded(1_000_001))).is_error(400, BAD_BODY);
    });
}

#[test]
fn routes_without_a_body_ignore_one() {
    let node = Node::running();
    on_every_transport(&node, &node.root, |client, name| {
        client.send(Method::POST, &format!("/v1/key/create/{name}"), streamed("not JSON")).ok();
        client.send(Method::GET, &format!("/v1/key/describe/{name}"), "not JSON").ok();
        client.send(Method::DELETE, &format!("/v1/key/delete/{name}"), "not JSON").ok();
    });
}

#[test]
fn query_content_type_and_enclave_are_ignored() {
    let node = node_with_key();
    on_every_transport(&node, &node.root, |client, _| {
        let request = client.request(Method::POST, "/v1/key/generate/k?enclave=other&x=/../y");
        let request = request.header("content-type", "text/html").header("kes-enclave", "other");
        assert_eq!(request.body("{}").send().unwrap().status(), 200);
    });
}
