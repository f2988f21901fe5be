//! HTTP/2, on h2 directly: all of a connection's streams run in its one task, so that the
//! requests of one read are answered in one write.

use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures_util::future::OptionFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use h2::server::{Builder, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response};
use http_body_util::BodyExt;
use kesbox_node::gate::{aside, drawing_once};
use tokio::sync::oneshot;
use tokio_rustls::server::TlsStream;

use super::batched::Batched;
use super::body::Source;
use super::meter::Unsent;
use super::service::Service;
use super::socket::Socket;
use super::windows::Windows;
use super::{Connection, HEADER_LIMIT, RequestBody};

const STREAMS: u32 = 1024;
const STRANGERS_STREAMS: u32 = 100;
/// Roughly what h2 holds for a stream, and what we hold for a request and each of its headers.
const STREAM_BYTES: usize = 768;
const REQUEST_BYTES: usize = 2048;
const HEADER_BYTES: usize = 128;
/// How long a reply that overtook its request has before the stream is reset.
const HEAD_START: Duration = Duration::from_secs(1);

pub(super) async fn serve<S: Service>(
    connection: Rc<Connection>,
    stream: TlsStream<Socket>,
    closing: oneshot::Receiver<()>,
) {
    let streams = if connection.is_known { STREAMS } else { STRANGERS_STREAMS };
    let mut windows = Windows::new(connection.is_known);
    let stream = Batched::new(stream);
    let handshake = Builder::new()
        .max_concurrent_streams(streams)
        // A refusal resets its stream while the body may still be on its way.
        .max_concurrent_reset_streams(streams as usize)
        // A client that gives up on all its requests at once is not yet an attacker.
        .max_pending_accept_reset_streams(streams as usize)
        .initial_connection_window_size(windows.of_connection())
        .max_header_list_size(HEADER_LIMIT as u32)
        .handshake(&stream);
    let Some(Ok(mut http)) = stream.drive(Box::pin(handshake)).await else { return };

    let mut closing = closing.fuse();
    let mut waiting = FuturesUnordered::new();
    let mut in_h2 = connection.meter.hold(0);
    let turn = |context: &mut Context| {
        if closing.poll_unpin(context).is_ready() {
            http.graceful_shutdown();
        }
        let mut arrived = Vec::new();
        // Every accept encodes the replies so far, so all are accepted before any is answered.
        while let Poll::Ready(accepted) = http.poll_accept(context) {
            let Some(Ok((request, mut reply))) = accepted else { return Poll::Ready(()) };
            // A stream that the client has reset no longer counts for h2, but its work goes on.
            let has_room = waiting.len() + arrived.len() < 2 * streams as usize;
            if has_room && !connection.is_distrusted.get() {
                if arrived.is_empty() {
                    arrived.reserve(http.num_wired_streams().saturating_sub(waiting.len()));
                }
                arrived.push((request, reply));
            } else {
                reply.send_reset(Reason::REFUSED_STREAM);
            }
        }
        // h2 holds on to a reset stream whose reply the client never made room for.
        let wired = http.num_wired_streams();
        if wired > 4 * streams as usize {
            return Poll::Ready(());
        }
        // Most new streams are gone by the next turn, so they count only from then.
        in_h2.set(wired.saturating_sub(arrived.len()) * STREAM_BYTES);
        // Sending wakes this task again, after the core's other connections have had a turn.
        drawing_once(arrived.len(), || {
            // Most finish at once, and each then leaves its box to the next, still in cache.
            let mut spare = None;
            for (request, reply) in arrived {
                let mut place = spare.take().unwrap_or_else(|| Box::pin(OptionFuture::default()));
                place.set(Some(exchange::<S>(&connection, request, reply)).into());
                match place.poll_unpin(context) {
                    Poll::Ready(_) => spare = Some(place),
                    Poll::Pending => waiting.push(place),
                }
            }
            while let Poll::Ready(Some(_)) = waiting.poll_next_unpin(context) {}
        });
        if windows.adjust(&mut http, &connection.long_bodies) {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    };
    stream.drive(poll_fn(turn)).await;
}

fn exchange<S: Service>(
    connection: &Rc<Connection>,
    request: Request<RecvStream>,
    mut reply: SendResponse<Unsent>,
) -> impl Future<Output = Option<()>> {
    let (head, body) = request.into_parts();
    let mut body = RequestBody::new(connection, &head, Source::Http2(body));
    let mut held = connection.meter.hold(weight_of(&head));
    async move {
        let response = S::respond(connection, &head, &mut body).await;
        let unsent = connection.meter.hold(response.body().size_hint().lower() as usize);
        body.skip(&head).await;
        let rest = send(response, &head.method, &mut reply, |bytes| {
            connection.meter.unsent(bytes, body.room.take())
        });
        drop((head, unsent));
        held.set(REQUEST_BYTES);
        if let Some((body, stream)) = rest {
            return aside(|| send_as_it_comes(connection, body, stream)).await;
        }
        if body.is_abandoned() {
            aside(|| tokio::time::sleep(HEAD_START)).await;
        }
        None
    }
}

fn weight_of(head: &Parts) -> usize {
    let headers = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len());
    let path = head.uri.path_and_query().map_or(0, |path| path.as_str().len());
    let authority = head.uri.authority().map_or(0, |authority| authority.as_str().len());
    let line = head.method.as_str().len() + authority + path;
    REQUEST_BYTES + line + head.headers.len() * HEADER_BYTES + headers.sum::<usize>()
}

/// Returns the body and its stream only if more of it is still to come.
fn send(
    response: Response<Body>,
    method: &Method,
    reply: &mut SendResponse<Unsent>,
    count: impl FnOnce(Bytes) -> Unsent,
) -> Option<(Body, SendStream<Unsent>)> {
    let (mut head, mut body) = response.into_parts();
    let is_empty = body.is_end_stream();
    if is_empty {
        head.headers.insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
    }
    let is_done = is_empty || *method == Method::HEAD;
    let mut stream = reply.send_response(Response::from_parts(head, ()), is_done).ok()?;
    if !is_done && body.size_hint().exact().is_some() {
        let whole = body.frame().now_or_never()??.ok()?.into_data().ok()?;
        let _ = stream.send_data(count(whole), true);
        return None;
    }
    (!is_done).then_some((body, stream))
}

/// Takes from the body no faster than the client reads, so a slow reader costs no memory here.
async fn send_as_it_comes(
    connection: &Connection,
    mut body: Body,
    mut stream: SendStream<Unsent>,
) -> Option<()> {
    let count = |bytes| connection.meter.unsent(bytes, None);
    loop {
        let frame = tokio::select! {
            frame = body.frame() => frame,
            _ = poll_fn(|context| stream.poll_reset(context)) => return None,
        };
        let Some(frame) = frame else { return stream.send_data(count(Bytes::new()), true).ok() };
        let data = frame.ok()?.into_data().ok()?;
        stream.reserve_capacity(data.len());
        while stream.capacity() == 0 {
            poll_fn(|context| stream.poll_capacity(context)).await?.ok()?;
        }
        stream.send_data(count(data), false).ok()?;
    }
}
