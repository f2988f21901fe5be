//! Just enough of an HTTP/1.1 client.

use anyhow::{Context, Result, bail, ensure};
use httparse::Status::{Complete, Partial};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Endpoint, Load, PAUSE, Stream};
use crate::calls::{Api, Call};

const REPLY_LIMIT: usize = 4 << 20;
const TRICKLE_BYTES: usize = 8;

/// KES's SDK never declares a body's length, and Vault's clients do.
pub(super) fn encode(endpoint: &Endpoint, call: &Call) -> Vec<u8> {
    let mut head = format!("POST {} HTTP/1.1\r\nhost: {}\r\n", call.path, endpoint.address);
    for (name, value) in endpoint.api.headers() {
        head += &format!("{name}: {value}\r\n");
    }
    if matches!(endpoint.api, Api::Transit { .. }) {
        head += &format!("content-length: {}\r\n\r\n", call.body.len());
        return [head.as_bytes(), &call.body].concat();
    }
    head += &format!("transfer-encoding: chunked\r\n\r\n{:x}\r\n", call.body.len());
    [head.as_bytes(), &call.body, b"\r\n0\r\n\r\n"].concat()
}

/// Sends the next call and checks its reply.
pub(super) async fn exchange(stream: &mut Stream, load: &Load, buffer: &mut Vec<u8>) -> Result<()> {
    let index = load.next_call();
    stream.write_all(&load.http1[index]).await?;
    stream.flush().await?;
    check_reply(stream, &load.calls[index], buffer).await
}

/// The same, from a client on a very slow link.
pub(super) async fn trickle(stream: &mut Stream, load: &Load, buffer: &mut Vec<u8>) -> Result<()> {
    let index = load.next_call();
    for piece in load.http1[index].chunks(TRICKLE_BYTES) {
        stream.write_all(piece).await?;
        stream.flush().await?;
        tokio::time::sleep(10 * PAUSE).await;
    }
    check_reply(stream, &load.calls[index], buffer).await
}

async fn check_reply(stream: &mut Stream, call: &Call, buffer: &mut Vec<u8>) -> Result<()> {
    buffer.clear();
    let (start, length) = loop {
        read_more(stream, buffer).await?;
        if let Some(head) = parse_head(buffer)? {
            break head;
        }
    };
    let is_whole = |body: &[u8]| match length {
        Some(length) => body.len() >= length,
        // JSON holds no bare line break, so this can only be the last chunk.
        None => body.ends_with(b"\r\n0\r\n\r\n"),
    };
    while !is_whole(&buffer[start..]) {
        read_more(stream, buffer).await?;
    }
    match length {
        Some(_) => call.check(&buffer[start..]),
        None => call.check(&join_chunks(&buffer[start..]).context("bad chunks")?),
    }
}

async fn read_more(stream: &mut Stream, buffer: &mut Vec<u8>) -> Result<()> {
    ensure!(buffer.len() < REPLY_LIMIT, "the reply is over {REPLY_LIMIT} bytes");
    buffer.reserve(16 << 10);
    ensure!(stream.read_buf(buffer).await? > 0, "the server closed the connection");
    Ok(())
}

/// Where the body starts, and its length unless it is chunked.
fn parse_head(bytes: &[u8]) -> Result<Option<(usize, Option<usize>)>> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut head = httparse::Response::new(&mut headers);
    let start = match head.parse(bytes)? {
        Partial => return Ok(None),
        Complete(start) if head.code == Some(200) => start,
        Complete(_) => {
            bail!("the server answered {}", bytes[..bytes.len().min(400)].escape_ascii())
        }
    };
    let length =
        head.headers.iter().find(|header| header.name.eq_ignore_ascii_case("content-length"));
    let length = length.map(|header| anyhow::Ok(str::from_utf8(header.value)?.parse()?));
    Ok(Some((start, length.transpose()?)))
}

fn join_chunks(mut chunks: &[u8]) -> Option<Vec<u8>> {
    let mut body = Vec::with_capacity(chunks.len());
    while !chunks.is_empty() {
        let Ok(Complete((start, size))) = httparse::parse_chunk_size(chunks) else { return None };
        let (chunk, rest) = chunks[start..].split_at_checked(size as usize)?;
        body.extend(chunk);
        chunks = rest.strip_prefix(b"\r\n")?;
    }
    Some(body)
}
