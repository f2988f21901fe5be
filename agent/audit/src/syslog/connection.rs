//! One TLS connection to a receiver, whose orderly end shows that all of it was read.

use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustls::{ClientConfig, ClientConnection, StreamOwned};

use super::SyslogSettings;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Long, since a slow receiver has all the sockets' buffers to read before it can close.
const TIMEOUT: Duration = Duration::from_mins(5);
const BUFFER: usize = 16 << 10;

pub struct Connection(BufWriter<StreamOwned<ClientConnection, TcpStream>>);

impl Connection {
    pub fn open(settings: &SyslogSettings, tls: ClientConfig) -> Result<Self> {
        let mut socket = Err(ErrorKind::NotFound.into());
        for address in (&*settings.host, settings.port).to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let mut socket = socket?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let mut tls = ClientConnection::new(tls.into(), settings.host.clone().try_into()?)?;
        tls.complete_io(&mut socket)?;
        Ok(Self(BufWriter::with_capacity(BUFFER, StreamOwned::new(tls, socket))))
    }

    pub fn writer(&mut self) -> &mut impl Write {
        &mut self.0
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    /// Succeeds if the receiver closes its end only after we have closed ours. A socket that is
    /// closed with bytes unread, or that gets some afterwards, resets the connection.
    pub fn close(self) -> Result<()> {
        let mut stream = self.0.into_inner().map_err(io::IntoInnerError::into_error)?;
        stream.sock.set_nonblocking(true)?;
        match stream.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            Err(error) if error.kind() != ErrorKind::UnexpectedEof => return Err(error.into()),
            _ => bail!("the receiver ended the connection; its log may say why"),
        }
        stream.sock.set_nonblocking(false)?;
        stream.conn.send_close_notify();
        stream.flush()?;
        stream.sock.shutdown(Shutdown::Write)?;
        match stream.read(&mut [0]) {
            Ok(count) => ensure!(count == 0, "it answers, which no syslog receiver does"),
            // Not every receiver ends its TLS before it closes.
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
            Err(error) => return Err(error.into()),
        }
        // Its end may have crossed our last bytes. The socket has a peer until TCP has settled that.
        let deadline = Instant::now() + TIMEOUT;
        while stream.sock.peer_addr().is_ok() {
            ensure!(Instant::now() < deadline, "the receiver does not close the connection");
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(stream.sock.take_error()?.map_or(Ok(()), Err)?)
    }
}
