//! Reading a request's body, which happens only after the request is authorised.

use axum::body::HttpBody;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;

const LONG: usize = 64 << 10;

pub(crate) enum RequestBody {
    Http1(hyper::body::Incoming),
    Http2(h2::RecvStream),
}

impl RequestBody {
    /// Whether the client said that there is no body, as opposed to streaming an empty one.
    pub(crate) fn is_declared_empty(&self, head: &http::request::Parts) -> bool {
        match self {
            Self::Http1(body) => body.size_hint().exact() == Some(0),
            // h2 shows a stream as ended only once its last frame, even an empty one, is read.
            Self::Http2(body) => {
                body.is_end_stream()
                    || head.headers.get(http::header::CONTENT_LENGTH).is_some_and(|n| n == "0")
            }
        }
    }

    /// Gives nothing if the body is broken off or longer than `limit`.
    pub(crate) async fn read(&mut self, limit: usize) -> Option<Bytes> {
        let mut first = Bytes::new();
        let mut joined = BytesMut::new();
        while let Some(chunk) = self.next_chunk().await {
            let chunk = chunk.ok()?;
            if first.len() + joined.len() + chunk.len() > limit {
                return None;
            }
            // Nearly every body is one chunk, and is not copied.
            if first.is_empty() && joined.is_empty() {
                first = chunk;
            } else if !chunk.is_empty() {
                // A long body gets all its room at once. What it leaves unused is never touched.
                if joined.len() >= LONG {
                    joined.reserve(limit - joined.len());
                }
                joined.extend_from_slice(&std::mem::take(&mut first));
                joined.extend_from_slice(&chunk);
            }
        }
        Some(if joined.is_empty() { first } else { joined.freeze() })
    }

    async fn next_chunk(&mut self) -> Option<Result<Bytes, ()>> {
        Some(match self {
            Self::Http1(body) => {
                body.frame().await?.map(|frame| frame.into_data().unwrap_or_default()).map_err(drop)
            }
            Self::Http2(body) => (body.data().await?)
                .and_then(|chunk| body.flow_control().release_capacity(chunk.len()).map(|()| chunk))
                .map_err(drop),
        })
    }
}
