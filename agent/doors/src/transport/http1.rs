//! HTTP/1.1, on hyper.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll};

use axum::body::{Body, HttpBody};
use futures_util::FutureExt;
use http::header::CONNECTION;
use http::{HeaderValue, StatusCode};
use hyper::body::{Frame, SizeHint};
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;
use tokio_rustls::server::TlsStream;

use super::batched::Batched;
use super::body::Source;
use super::meter::{Meter, Unsent};
use super::room::Room;
use super::service::Service;
use super::socket::{Socket, close_after_reply};
use super::{Connection, HEADER_LIMIT, RequestBody};

/// hyper keeps its buffer while the connection is open, and would let it grow to 400 KiB.
const BUFFER: usize = 64 << 10;

pub(super) async fn serve<S: Service>(
    connection: Rc<Connection>,
    stream: TlsStream<Socket>,
    closing: oneshot::Receiver<()>,
) {
    let connection = &connection;
    let service = service_fn(|request: http::Request<_>| {
        let (head, body) = request.into_parts();
        let mut body = RequestBody::new(connection, &head, Source::Http1(body));
        async move {
            let mut response = S::respond(connection, &head, &mut body).await;
            body.skip(&head).await;
            if body.is_abandoned() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            let response = response.map(|reply| Metered {
                reply,
                meter: connection.meter.clone(),
                room: body.room.take(),
            });
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = Builder::new();
    builder
        .writev(true)
        .max_buf_size(BUFFER)
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_header_size(HEADER_LIMIT);
    let (mut stream, mut closing) = (Batched::new(stream), closing.fuse());
    let outcome = {
        let mut http = pin!(builder.serve_connection(TokioIo::new(&stream), service));
        let turn = |context: &mut Context| {
            if closing.poll_unpin(context).is_ready() {
                // A request that has arrived is still answered.
                if !connection.is_distrusted.get()
                    && let ended @ Poll::Ready(_) = http.as_mut().poll(context)
                {
                    return ended;
                }
                http.as_mut().graceful_shutdown();
            }
            http.as_mut().poll(context)
        };
        stream.drive(poll_fn(turn)).await
    };
    if let Some(status) = outcome.and_then(|outcome| refusal(&outcome.err()?)) {
        S::record_unreadable(connection, status).await;
    }
    // A client that is idle has nothing on its way, and would hold up a shutdown.
    if connection.was_used.get() && !connection.core.gate.node().stopping.is_cancelled() {
        close_after_reply(&mut stream.socket().tcp).await;
    }
}

/// A reply whose parts are counted from when hyper takes them, which it does at once.
struct Metered {
    reply: Body,
    meter: Rc<Meter>,
    room: Option<Box<Room>>,
}

impl HttpBody for Metered {
    type Data = Unsent;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Unsent>, axum::Error>>> {
        let Self { reply, meter, room } = self.get_mut();
        let frame = Pin::new(reply).poll_frame(context);
        frame.map_ok(|frame| frame.map_data(|bytes| meter.unsent(bytes, room.take())))
    }

    fn is_end_stream(&self) -> bool {
        self.reply.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.reply.size_hint()
    }
}

/// What hyper has answered to a request that it could not read.
fn refusal(error: &hyper::Error) -> Option<StatusCode> {
    if error.is_parse_too_large() {
        return Some(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);
    }
    error.is_parse().then_some(StatusCode::BAD_REQUEST)
}
