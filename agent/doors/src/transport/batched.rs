//! The TLS stream as the HTTP libraries see it: however often they try, a turn reads until the
//! socket is empty once, and writes once.
//!
//! h2 reads and flushes for each stream that it accepts, and hyper several times for each request.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io::{IoSlice, Result, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;

use super::socket::Socket;

pub(super) struct Batched {
    stream: RefCell<TlsStream<Socket>>,
    /// The task is then already registered to be woken by more input.
    has_run_dry: Cell<bool>,
}

impl Batched {
    pub(super) fn new(stream: TlsStream<Socket>) -> Self {
        Self { stream: stream.into(), has_run_dry: false.into() }
    }

    /// Sends what `work` has written at the end of each of its turns. Gives `None` if that fails.
    pub(super) async fn drive<T>(&self, mut work: impl Future<Output = T> + Unpin) -> Option<T> {
        poll_fn(|context| {
            self.has_run_dry.set(false);
            let outcome = Pin::new(&mut work).poll(context);
            match self.poll_send(context) {
                Poll::Ready(Err(_)) => Poll::Ready(None),
                _ => outcome.map(Some),
            }
        })
        .await
    }

    fn poll_send(&self, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut *self.stream.borrow_mut()).poll_flush(context)
    }

    pub(super) fn socket(&mut self) -> &mut Socket {
        self.stream.get_mut().get_mut().0
    }
}

impl AsyncRead for &Batched {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        out: &mut ReadBuf,
    ) -> Poll<Result<()>> {
        if self.has_run_dry.get() {
            return Poll::Pending;
        }
        let read = Pin::new(&mut *self.stream.borrow_mut()).poll_read(context, out);
        self.has_run_dry.set(read.is_pending());
        read
    }
}

/// It does not say that it is vectored, so that h2 copies replies of up to 1 KiB together, and they
/// share a TLS record.
impl AsyncWrite for &Batched {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<Result<usize>> {
        // rustls queues up to 64 KiB, and then takes no more.
        let queue = || self.stream.borrow_mut().get_mut().1.writer().write_vectored(parts);
        Poll::Ready(match queue()? {
            0 => ready!(self.poll_send(context)).and_then(|()| queue()),
            queued => Ok(queued),
        })
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut *self.stream.borrow_mut()).poll_shutdown(context)
    }
}
