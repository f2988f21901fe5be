//! Just enough of an HTTP/2 client (RFC 9113).

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Instant;

use anyhow::{Result, bail, ensure};
use bytes::{Buf, BufMut, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWrite};

use super::{Load, Stream, hpack};

const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const PING: u8 = 6;
const GOAWAY: u8 = 7;
const WINDOW_UPDATE: u8 = 8;

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;

const ENABLE_PUSH: u16 = 2;
const INITIAL_WINDOW_SIZE: u16 = 4;

const FRAME_HEADER: usize = 9;
const LARGEST_FRAME: usize = 16_384;
const DEFAULT_WINDOW: i64 = 65_535;
/// The windows that Go's client grants. Any one reply fits in a stream's.
const STREAM_WINDOW: u32 = 4 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;

/// Keeps `streams` requests in flight until the load stops, and awaits their replies.
pub(super) async fn repeat(stream: &mut Stream, load: &Load, streams: usize) -> Result<()> {
    let mut connection = Connection::new(load);
    (0..streams).try_for_each(|_| connection.request())?;
    let mut input = BytesMut::new();
    while !connection.open.is_empty() {
        connection.send_bodies();
        input.reserve(4 * LARGEST_FRAME);
        let read = write_until_readable(stream, &mut connection.output, &mut input).await?;
        ensure!(read > 0, "the server closed the connection");
        while let Some(frame) = Frame::parse(&input) {
            connection.receive(&frame)?;
            input.advance(FRAME_HEADER + frame.payload.len());
        }
    }
    Ok(())
}

/// Never waits on a write alone, as the server may be waiting for us to read.
async fn write_until_readable(
    stream: &mut Stream,
    output: &mut BytesMut,
    input: &mut BytesMut,
) -> std::io::Result<usize> {
    poll_fn(|context| {
        while !output.is_empty() {
            let Poll::Ready(written) = Pin::new(&mut *stream).poll_write(context, output)? else {
                break;
            };
            output.advance(written);
        }
        let _pending = Pin::new(&mut *stream).poll_flush(context)?;
        pin!(stream.read_buf(input)).poll(context)
    })
    .await
}

struct Connection<'a> {
    load: &'a Load,
    output: BytesMut,
    /// In the order of their IDs.
    open: VecDeque<Request>,
    next_id: u32,
    /// For each call, on any stream but the first.
    headers: Vec<Vec<u8>>,
    /// What the server will still take on the connection, and at first on each stream.
    window: i64,
    initial_window: i64,
    /// What we have received and not yet granted again.
    received: u32,
}

struct Request {
    id: u32,
    call: usize,
    started: Instant,
    sent: usize,
    /// What the server has granted beyond the initial window.
    granted: i64,
    reply: Vec<u8>,
}

impl<'a> Connection<'a> {
    fn new(load: &'a Load) -> Self {
        let mut output = BytesMut::from(&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..]);
        let mut settings = Vec::new();
        for (setting, value) in [(ENABLE_PUSH, 0), (INITIAL_WINDOW_SIZE, STREAM_WINDOW)] {
            settings.put_u16(setting);
            settings.put_u32(value);
        }
        put_frame(&mut output, SETTINGS, 0, 0, &settings);
        put_frame(&mut output, WINDOW_UPDATE, 0, 0, &CONNECTION_WINDOW.to_be_bytes());
        Self {
            load,
            output,
            open: VecDeque::new(),
            next_id: 1,
            headers: (0..load.calls.len()).map(|call| hpack::later_block(load, call)).collect(),
            window: DEFAULT_WINDOW,
            initial_window: DEFAULT_WINDOW,
            received: 0,
        }
    }

    fn request(&mut self) -> Result<()> {
        let (id, call) = (self.next_id, self.load.next_call());
        ensure!(id < 1 << 31, "the connection has used up its stream IDs; shorten the run");
        self.next_id += 2;
        let block =
            if id == 1 { &hpack::first_block(self.load, call) } else { &self.headers[call] };
        put_frame(&mut self.output, HEADERS, END_HEADERS, id, block);
        let mut request =
            Request { id, call, started: Instant::now(), sent: 0, granted: 0, reply: Vec::new() };
        request.send_body(self.load, self.initial_window, &mut self.window, &mut self.output);
        self.open.push_back(request);
        Ok(())
    }

    /// Goes on with the bodies that had to wait for a window.
    fn send_bodies(&mut self) {
        for request in &mut self.open {
            request.send_body(self.load, self.initial_window, &mut self.window, &mut self.output);
        }
    }

    fn receive(&mut self, frame: &Frame) -> Result<()> {
        let mut payload = frame.payload;
        let position = self.open.binary_search_by_key(&frame.stream, |request| request.id).ok();
        match (frame.kind, position) {
            (HEADERS, _) => {
                let is_ok = hpack::starts_with_status_200(payload) && frame.flags & END_STREAM == 0;
                ensure!(is_ok, "a reply was empty, or its status was not 200");
            }
            (DATA, Some(position)) => {
                self.open[position].reply.extend(payload);
                self.grant(payload.len() as u32);
                if frame.flags & END_STREAM != 0 {
                    self.finish(position)?;
                }
            }
            (WINDOW_UPDATE, Some(position)) => {
                self.open[position].granted += i64::from(payload.try_get_u32()?)
            }
            (WINDOW_UPDATE, None) if frame.stream == 0 => {
                self.window += i64::from(payload.try_get_u32()?)
            }
            (SETTINGS, _) if frame.flags & ACK == 0 => {
                while !payload.is_empty() {
                    if let (INITIAL_WINDOW_SIZE, size) =
                        (payload.try_get_u16()?, payload.try_get_u32()?)
                    {
                        self.initial_window = size.into();
                    }
                }
                put_frame(&mut self.output, SETTINGS, ACK, 0, &[]);
            }
            (PING, _) if frame.flags & ACK == 0 => {
                put_frame(&mut self.output, PING, ACK, 0, payload)
            }
            (RST_STREAM, Some(_)) => bail!("the server reset a stream: {}", payload.escape_ascii()),
            (GOAWAY, _) => bail!("the server ended the connection: {}", payload.escape_ascii()),
            _ => {}
        }
        Ok(())
    }

    fn grant(&mut self, bytes: u32) {
        self.received += bytes;
        if self.received > CONNECTION_WINDOW / 2 {
            let received = std::mem::take(&mut self.received);
            put_frame(&mut self.output, WINDOW_UPDATE, 0, 0, &received.to_be_bytes());
        }
    }

    fn finish(&mut self, position: usize) -> Result<()> {
        let request = self.open.remove(position).expect("the position was just found");
        self.load.calls[request.call].check(&request.reply)?;
        self.load.record(request.started);
        if self.load.running.get() { self.request() } else { Ok(()) }
    }
}

impl Request {
    fn send_body(
        &mut self,
        load: &Load,
        initial_window: i64,
        window: &mut i64,
        output: &mut BytesMut,
    ) {
        let body = &load.calls[self.call].body;
        loop {
            let room = (initial_window + self.granted - self.sent as i64).min(*window).max(0);
            let size = (body.len() - self.sent).min(room as usize).min(LARGEST_FRAME);
            if size == 0 {
                return;
            }
            let flags = if self.sent + size == body.len() { END_STREAM } else { 0 };
            put_frame(output, DATA, flags, self.id, &body[self.sent..][..size]);
            self.sent += size;
            *window -= size as i64;
        }
    }
}

struct Frame<'a> {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: &'a [u8],
}

impl<'a> Frame<'a> {
    fn parse(input: &'a [u8]) -> Option<Self> {
        let (mut header, rest) = input.split_at_checked(FRAME_HEADER)?;
        let payload = rest.get(..header.get_uint(3) as usize)?;
        Some(Self {
            kind: header.get_u8(),
            flags: header.get_u8(),
            stream: header.get_u32(),
            payload,
        })
    }
}

fn put_frame(output: &mut BytesMut, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    output.put_uint(payload.len() as u64, 3);
    output.put_slice(&[kind, flags]);
    output.put_u32(stream);
    output.put_slice(payload);
}
