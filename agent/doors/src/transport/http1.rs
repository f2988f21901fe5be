//! HTTP/1.1, on hyper.

use std::convert::Infallible;
use std::pin::pin;
use std::rc::Rc;

use http::StatusCode;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::sync::oneshot;
use tokio_rustls::server::TlsStream;

use super::connection::close_after_reply;
use super::socket::Socket;
use super::{Connection, HEADER_LIMIT, RequestBody, repoll};
use crate::kes::dispatch;

pub(super) async fn serve(
    connection: Rc<Connection>,
    mut stream: TlsStream<Socket>,
    closing: oneshot::Receiver<()>,
) {
    let connection = &*connection;
    let service = service_fn(|request: http::Request<_>| {
        let (head, body) = request.into_parts();
        let mut body = RequestBody::Http1(body);
        async move {
            let response = dispatch::respond(connection, &head, &mut body).await;
            // The core first answers all that it has read, and then sends the replies in a row.
            // A client on this machine is woken once for them, at a fifth of a request's cost.
            tokio::task::yield_now().await;
            Ok::<_, Infallible>(response)
        }
    });
    let mut builder = Builder::new();
    builder
        .writev(true)
        .auto_date_header(false)
        .header_read_timeout(None)
        .max_header_size(HEADER_LIMIT);
    {
        let mut http = pin!(builder.serve_connection(TokioIo::new(&mut stream), service));
        tokio::select! {
            biased;
            outcome = repoll::eagerly(http.as_mut()) => {
                if let Some(status) = outcome.err().and_then(|error| refusal(&error)) {
                    dispatch::record_unreadable(connection, status).await;
                }
            }
            _ = closing => {
                http.as_mut().graceful_shutdown();
                let _ = http.await;
            }
        }
    }
    // A client that is idle has nothing on its way, and would hold up a shutdown.
    if connection.was_used.get() && !connection.core.gate.node().stopping.is_cancelled() {
        close_after_reply(&mut stream.get_mut().0.tcp).await;
    }
}

/// What hyper has answered to a request that it could not read.
fn refusal(error: &hyper::Error) -> Option<StatusCode> {
    if error.is_parse_too_large() {
        return Some(StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE);
    }
    error.is_parse().then_some(StatusCode::BAD_REQUEST)
}
