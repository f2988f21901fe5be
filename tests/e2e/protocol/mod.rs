//! KES's wire contract, as its clients rely on it.

mod access;
mod bodies;
mod bulk;
mod handshake;
mod keys;
mod refusals;
mod routing;
mod service;
mod spellings;
mod views;

use std::io::{Cursor, Read, Write};
use std::net::TcpStream;

use kesbox_harness::{Client, Credentials, Node, PATIENCE, Protocol};
use reqwest::blocking::Body;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ClientConnection, StreamOwned};
use serde_json::Value;

const PROHIBITED: &str = "prohibited by policy";
const NO_KEY: &str = "key does not exist";
const NOT_AUTHENTIC: &str = "decryption failed: ciphertext is not authentic";
const BAD_BODY: &str = "invalid request body";

/// Runs `check` over both HTTP versions on both TLS versions. It also gets a name that no other
/// of its runs has.
fn on_every_transport(node: &Node, caller: &Credentials, mut check: impl FnMut(&Client, &str)) {
    for (tls_name, version) in [("tls13", &TLS13), ("tls12", &TLS12)] {
        for (http_name, protocol, spoken) in [
            ("h2", Protocol::Http2, reqwest::Version::HTTP_2),
            ("h1", Protocol::Http1, reqwest::Version::HTTP_11),
        ] {
            let name = format!("{http_name}-{tls_name}");
            println!("on {name}");
            let client =
                Client::new(&node.url(), node.pki.client_tls(Some(caller), version), protocol);
            assert_eq!(client.get("/version").ok().version, spoken);
            check(&client, &name);
        }
    }
}

/// A body of undeclared length, as KES's SDK sends them.
fn streamed(text: &str) -> Body {
    Body::new(Cursor::new(text.to_owned()))
}

/// The names of an object's fields, in order, with spaces between.
fn fields(object: &Value) -> String {
    let mut names: Vec<&str> = object.as_object().unwrap().keys().map(String::as_str).collect();
    names.sort_unstable();
    names.join(" ")
}

/// One HTTP/1.1 exchange on a new connection, with the path sent exactly as it is spelt.
fn verbatim(
    node: &Node,
    tls: &ClientConfig,
    method_and_path: &str,
) -> std::io::Result<(String, ClientConnection)> {
    let tcp = TcpStream::connect(node.address())?;
    tcp.set_read_timeout(Some(PATIENCE))?;
    let connection = ClientConnection::new(tls.clone().into(), node.address().ip().into()).unwrap();
    let mut stream = StreamOwned::new(connection, tcp);
    let headers = "host: localhost\r\ncontent-length: 0\r\nconnection: close";
    stream.write_all(format!("{method_and_path} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    Ok((reply, stream.conn))
}
