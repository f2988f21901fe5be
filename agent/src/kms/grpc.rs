//! As much of gRPC as three unary methods need.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, Request, Response};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::net::UnixStream;
use tokio::time::timeout;
use zeroize::Zeroizing;

use super::messages::{Code, Fault, LARGEST_MESSAGE, PREFIX, Result, frame, unframe};
use super::service::Service;
use crate::inert::{Inert, excerpt};

/// Further calls on a connection wait in the client.
const CALLS_AT_ONCE: u32 = 64;
const LONGEST_CALL: Duration = Duration::from_secs(30);
const LARGEST_HEAD: u32 = 16 << 10;
const STATUS: &str = "grpc-status";

pub async fn serve(stream: UnixStream, service: Arc<Service>) -> Option<()> {
    let mut settings = h2::server::Builder::new();
    settings.max_concurrent_streams(CALLS_AT_ONCE).max_header_list_size(LARGEST_HEAD);
    let mut connection = settings.handshake(stream).await.ok()?;
    loop {
        let (request, responder) = connection.accept().await?.ok()?;
        tokio::spawn(answer(request, responder, service.clone()));
    }
}

async fn answer(
    request: Request<RecvStream>,
    mut responder: SendResponse<Bytes>,
    service: Arc<Service>,
) -> std::result::Result<(), h2::Error> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    let outcome = tokio::select! {
        outcome = timeout(LONGEST_CALL, call(&service, path, body)) => {
            outcome.unwrap_or_else(|_| Err(Code::Unavailable.because("the call took too long")))
        }
        _ = poll_fn(|context| responder.poll_reset(context)) => {
            Err(Code::Unavailable.because("the caller gave up"))
        }
    };
    let mut response = Response::new(());
    response.headers_mut().insert(CONTENT_TYPE, http::HeaderValue::from_static("application/grpc"));
    match outcome {
        Ok(body) => {
            let mut stream = responder.send_response(response, false)?;
            stream.send_data(Bytes::from_owner(Zeroizing::new(body)), false)?;
            let mut trailers = HeaderMap::new();
            trailers.insert(STATUS, 0.into());
            stream.send_trailers(trailers)
        }
        Err(Fault { code, message }) => {
            tracing::warn!("{} failed: {}", Inert(excerpt(path)), Inert(&message));
            const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');
            let message = utf8_percent_encode(&message, ESCAPED).to_string();
            let headers = response.headers_mut();
            headers.insert(STATUS, (code as u16).into());
            headers.insert("grpc-message", message.try_into().expect("it is printable ASCII"));
            responder.send_response(response, true).map(drop)
        }
    }
}

async fn call(service: &Service, path: &str, body: RecvStream) -> Result<Vec<u8>> {
    let body = read(body).await?;
    match path.strip_prefix("/v2.KeyManagementService/") {
        Some("Status") => Ok(frame(&service.status(unframe(&body)?).await?)),
        Some("Encrypt") => Ok(frame(&service.encrypt(unframe(&body)?).await?)),
        Some("Decrypt") => Ok(frame(&service.decrypt(unframe(&body)?).await?)),
        _ => Err(Code::Unimplemented.because("only KMS v2 is served; set apiVersion: v2")),
    }
}

async fn read(mut stream: RecvStream) -> Result<Zeroizing<Vec<u8>>> {
    let mut body = Zeroizing::new(Vec::new());
    while let Some(chunk) = stream.data().await {
        let chunk = chunk.map_err(|error| Code::Unavailable.because(error))?;
        let _ = stream.flow_control().release_capacity(chunk.len());
        if body.len() + chunk.len() > PREFIX + LARGEST_MESSAGE {
            let why = format!("the message is over the limit of {LARGEST_MESSAGE} bytes");
            return Err(Code::ResourceExhausted.because(why));
        }
        body.extend_from_slice(&chunk);
    }
    Ok(body)
}
