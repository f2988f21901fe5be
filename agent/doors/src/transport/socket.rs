//! A TCP connection that reads long messages in long pieces.
//!
//! rustls asks for 4 KiB at a time, and each read is a system call. A buffered reader would hold
//! its buffer for as long as the connection is open; this one has none between messages.

use std::io::{IoSlice, Result};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::coop;
use tokio::time::timeout;
use tokio_util::io::poll_read_buf;

use super::meter::{Meter, Waiting};

const READ_AHEAD: usize = 64 << 10;
/// The most that the kernel queues beyond what the client has made room for. Its default is megabytes.
const KERNEL_QUEUE: u32 = 64 << 10;
/// What the kernel, rustls and the HTTP library hold between them when the client does not read.
const WRITE_BUFFERS: usize = 160 << 10;

pub(super) struct Socket {
    pub(super) tcp: TcpStream,
    /// Off at first, so that a stranger cannot make us hold a buffer.
    pub(super) may_read_ahead: bool,
    ahead: BytesMut,
    was_last_read_full: bool,
    pub(super) meter: Rc<Meter>,
    blocked: Option<Waiting>,
}

impl Socket {
    pub(super) fn new(tcp: TcpStream) -> Result<Self> {
        socket2::SockRef::from(&tcp).set_tcp_notsent_lowat(KERNEL_QUEUE)?;
        Ok(Self {
            tcp,
            may_read_ahead: false,
            ahead: BytesMut::new(),
            was_last_read_full: false,
            meter: Rc::default(),
            blocked: None,
        })
    }

    fn note_blockage(&mut self, written: Poll<Result<usize>>) -> Poll<Result<usize>> {
        match written {
            Poll::Ready(_) => self.blocked = None,
            Poll::Pending => {
                self.blocked.get_or_insert_with(|| self.meter.wait_to_send(WRITE_BUFFERS));
            }
        }
        written
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<Result<()>> {
        let socket = self.get_mut();
        if socket.ahead.is_empty() {
            let tcp = Pin::new(&mut socket.tcp);
            if !(socket.may_read_ahead && socket.was_last_read_full) {
                ready!(tcp.poll_read(context, out))?;
                socket.was_last_read_full = out.remaining() == 0;
                return Poll::Ready(Ok(()));
            }
            let mut ahead = BytesMut::with_capacity(READ_AHEAD);
            socket.was_last_read_full =
                ready!(poll_read_buf(tcp, context, &mut ahead))? > out.remaining();
            socket.ahead = ahead;
        } else {
            // What is read ahead counts towards the connection's turn too.
            ready!(coop::poll_proceed(context)).made_progress();
        }
        let length = socket.ahead.len().min(out.remaining());
        out.put_slice(&socket.ahead[..length]);
        socket.ahead.advance(length);
        if socket.ahead.is_empty() {
            socket.ahead = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<Result<usize>> {
        let written = Pin::new(&mut self.tcp).poll_write(context, bytes);
        self.note_blockage(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<Result<usize>> {
        match parts {
            // The kernel has a shorter way for a single part.
            [only] => self.poll_write(context, only),
            _ => {
                let written = Pin::new(&mut self.tcp).poll_write_vectored(context, parts);
                self.note_blockage(written)
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.tcp).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.tcp).poll_shutdown(context)
    }
}

/// Closing with input unread resets the connection, which can destroy the reply on its way.
pub(super) async fn close_after_reply(tcp: &mut TcpStream) {
    let _ = tcp.shutdown().await;
    let (mut unread, mut sink) = (tcp.take(16 << 20), tokio::io::sink());
    let _ = timeout(Duration::from_secs(1), tokio::io::copy(&mut unread, &mut sink)).await;
}
