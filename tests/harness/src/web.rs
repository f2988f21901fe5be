//! A folder served over HTTPS.

use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::{PATIENCE, Pki};

/// Answers GET with files, and does not announce their length.
pub struct WebServer {
    address: SocketAddr,
    stopped: Arc<AtomicBool>,
}

impl WebServer {
    pub fn serving(folder: &Path, pki: &Pki) -> Self {
        let own = pki.server();
        let provider = rustls::crypto::aws_lc_rs::default_provider();
        let tls = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .and_then(|tls| tls.with_no_client_auth().with_single_cert(own.chain(), own.key()));
        let (tls, folder) = (Arc::new(tls.unwrap()), folder.to_owned());
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), stopped: Arc::default() };
        let stopped = server.stopped.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !stopped.load(SeqCst)) {
                // A client may rightly hang up: on our certificate, or on a file's size.
                let _ = answer(socket, tls.clone(), &folder);
            }
        });
        server
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }
}

impl Drop for WebServer {
    fn drop(&mut self) {
        self.stopped.store(true, SeqCst);
        let _wakes_the_listener = TcpStream::connect(self.address);
    }
}

fn answer(socket: TcpStream, tls: Arc<ServerConfig>, folder: &Path) -> io::Result<()> {
    socket.set_read_timeout(Some(PATIENCE))?;
    let mut stream = StreamOwned::new(ServerConnection::new(tls).unwrap(), socket);
    let lines = BufReader::new(&mut stream).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let path = head.first().and_then(|line| line.split(' ').nth(1)).unwrap_or_default();
    let (status, body) = match fs::read(folder.join(path.trim_start_matches('/'))) {
        Ok(content) => ("200 OK", content),
        Err(error) if error.kind() == io::ErrorKind::NotFound => ("404 Not Found", Vec::new()),
        Err(_) => ("500 Internal Server Error", Vec::new()),
    };
    write!(stream, "HTTP/1.1 {status}\r\nConnection: close\r\n\r\n")?;
    stream.write_all(&body)?;
    stream.conn.send_close_notify();
    stream.flush()
}
