//! HTTP/2, on h2 directly: all of a connection's streams run in its one task, so that the
//! requests of one read are answered in one write.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::Poll;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use http::header::CONTENT_LENGTH;
use http::{HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use tokio::sync::oneshot;
use tokio_rustls::server::TlsStream;

use super::socket::Socket;
use super::{Connection, HEADER_LIMIT, RequestBody};
use crate::kes::dispatch;

const STREAMS: u32 = 1024;
const WINDOW: u32 = 2 << 20;
/// A client that no policy names cannot make us hold more than the protocol's defaults.
const STRANGERS_STREAMS: u32 = 100;
const STRANGERS_WINDOW: u32 = 65_535;

pub(super) async fn serve(
    connection: Rc<Connection>,
    stream: TlsStream<Socket>,
    closing: oneshot::Receiver<()>,
) {
    let (streams, window) =
        if connection.is_known { (STREAMS, WINDOW) } else { (STRANGERS_STREAMS, STRANGERS_WINDOW) };
    let handshake = Builder::new()
        .max_concurrent_streams(streams)
        // A refusal resets its stream while the body may still be on its way.
        .max_concurrent_reset_streams(streams as usize)
        // A client that gives up on all its requests at once is not yet an attacker.
        .max_pending_accept_reset_streams(streams as usize)
        .initial_window_size(window)
        .initial_connection_window_size(window)
        .max_header_list_size(HEADER_LIMIT as u32)
        .handshake(stream);
    let Ok(mut http) = Box::pin(handshake).await else { return };

    let mut closing = closing.fuse();
    let mut exchanges = FuturesUnordered::new();
    poll_fn(|context| {
        if closing.poll_unpin(context).is_ready() {
            http.graceful_shutdown();
        }
        // Every accept flushes, so nothing is answered until all that has arrived is accepted.
        while let Poll::Ready(accepted) = http.poll_accept(context) {
            let Some(Ok((request, mut reply))) = accepted else { return Poll::Ready(()) };
            // A stream that the client has reset no longer counts for h2, but its work goes on.
            if exchanges.len() < 2 * streams as usize {
                exchanges.push(exchange(&connection, request, reply));
            } else {
                reply.send_reset(Reason::REFUSED_STREAM);
            }
        }
        // h2 holds on to a reset stream whose reply the client never made room for.
        if http.num_wired_streams() > 4 * streams as usize {
            return Poll::Ready(());
        }
        // Sending wakes this task again, after the core's other connections have had a turn.
        while let Poll::Ready(Some(_)) = exchanges.poll_next_unpin(context) {}
        Poll::Pending
    })
    .await;
}

fn exchange(
    connection: &Connection,
    request: Request<RecvStream>,
    mut reply: SendResponse<Bytes>,
) -> impl Future<Output = Option<()>> {
    let (head, body) = request.into_parts();
    let mut body = RequestBody::Http2(body);
    async move {
        let response = dispatch::respond(connection, &head, &mut body).await;
        let (body, stream) = send(response, &head.method, &mut reply)?;
        Box::pin(send_as_it_comes(body, stream)).await
    }
}

/// Returns the body and its stream only if more of it is still to come.
fn send(
    response: Response<Body>,
    method: &Method,
    reply: &mut SendResponse<Bytes>,
) -> Option<(Body, SendStream<Bytes>)> {
    let (mut head, mut body) = response.into_parts();
    let is_empty = body.is_end_stream();
    if is_empty {
        head.headers.insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
    }
    let is_done = is_empty || *method == Method::HEAD;
    let mut stream = reply.send_response(Response::from_parts(head, ()), is_done).ok()?;
    if !is_done && body.size_hint().exact().is_some() {
        let _ = stream.send_data(body.frame().now_or_never()??.ok()?.into_data().ok()?, true);
        return None;
    }
    (!is_done).then_some((body, stream))
}

/// Takes from the body no faster than the client reads, so a slow reader costs no memory here.
async fn send_as_it_comes(mut body: Body, mut stream: SendStream<Bytes>) -> Option<()> {
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            _ = poll_fn(|context| stream.poll_reset(context)) => return None,
        };
        let Some(frame) = frame else { return stream.send_data(Bytes::new(), true).ok() };
        let data = frame.ok()?.into_data().ok()?;
        stream.reserve_capacity(data.len());
        while stream.capacity() == 0 {
            poll_fn(|context| stream.poll_capacity(context)).await?.ok()?;
        }
        stream.send_data(data, false).ok()?;
    }
}
