//! The floor: the least that any server on this TLS library can do for a request.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs::{Ticketer, default_provider};
use rustls::server::WebPkiClientVerifier;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;

use crate::tls;

pub const LISTENING: &str = "listening on ";

/// As long as a reply to generate.
pub const BODY: &str = concat!(
    r#"{"plaintext":"AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA=","ciphertext":""#,
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA",
    "AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA==\"}\n"
);

/// Answers each read with one fixed reply, on a free loopback port, until it is killed.
#[derive(clap::Args)]
pub struct Floor {
    ca: PathBuf,
    cert: PathBuf,
    key: PathBuf,
}

impl Floor {
    #[tokio::main(flavor = "current_thread")]
    pub async fn serve(self) -> Result<()> {
        let (provider, roots) = (Arc::new(default_provider()), tls::roots(&self.ca)?.into());
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots, provider.clone()).build()?;
        let (chain, key) = tls::key_pair(&self.cert, &self.key)?;
        let mut config = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(verifier)
            .with_single_cert(chain, key)?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        config.ticketer = Ticketer::new()?;
        let acceptor = TlsAcceptor::from(Arc::new(config));

        let head = "HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length";
        let reply = &*format!("{head}: {}\r\n\r\n{BODY}", BODY.len()).leak();
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        eprintln!("{LISTENING}{}", listener.local_addr()?);
        loop {
            tokio::spawn(answer(listener.accept().await?.0, acceptor.clone(), reply));
        }
    }
}

async fn answer(tcp: TcpStream, acceptor: TlsAcceptor, reply: &str) -> std::io::Result<()> {
    tcp.set_nodelay(true)?;
    let mut stream = acceptor.accept(tcp).await?;
    let mut request = [0; 2048];
    while stream.read(&mut request).await? > 0 {
        stream.write_all(reply.as_bytes()).await?;
        stream.flush().await?;
    }
    Ok(())
}
