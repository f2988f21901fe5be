//! What is measured.

/// Items in one bulk call.
pub const BULK_ITEMS: usize = 1000;
pub const LARGE_MESSAGE: usize = 512 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Generate,
    Decrypt,
    Hmac,
    BulkGenerate,
    BulkDecrypt,
    EncryptLarge,
    DecryptLarge,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    /// One connection, which is how MinIO calls.
    Http2 {
        streams: usize,
    },
    Http1 {
        connections: usize,
    },
    /// A new connection for each request.
    Handshakes {
        resumed: bool,
    },
    /// One HTTP/1.1 connection that pauses between its requests.
    Quiet,
    /// HTTP/1.1 connections that send a few bytes at a time.
    Trickle {
        connections: usize,
    },
}

#[derive(Clone, Copy)]
pub struct Scenario {
    pub name: &'static str,
    pub work: Work,
    pub transport: Transport,
}

pub const BUSY_HTTP2: Transport = Transport::Http2 { streams: 64 };
pub const BUSY_HTTP1: Transport = Transport::Http1 { connections: 32 };
const HEAVY_HTTP2: Transport = Transport::Http2 { streams: 4 };
const HEAVY_HTTP1: Transport = Transport::Http1 { connections: 4 };

/// Small requests come first, so that their memory figures hold nothing left by large ones.
pub const SCENARIOS: [Scenario; 18] = [
    Scenario::new("generate-h2", Work::Generate, BUSY_HTTP2),
    Scenario::new("generate-h2-8", Work::Generate, Transport::Http2 { streams: 8 }),
    Scenario::new("generate-h2-1", Work::Generate, Transport::Http2 { streams: 1 }),
    Scenario::new("decrypt-h2", Work::Decrypt, BUSY_HTTP2),
    Scenario::new("hmac-h2", Work::Hmac, BUSY_HTTP2),
    Scenario::new("generate-h1", Work::Generate, BUSY_HTTP1),
    Scenario::new("decrypt-h1", Work::Decrypt, BUSY_HTTP1),
    Scenario::new("hmac-h1", Work::Hmac, BUSY_HTTP1),
    Scenario::new("handshake", Work::Generate, Transport::Handshakes { resumed: false }),
    Scenario::new("resumption", Work::Generate, Transport::Handshakes { resumed: true }),
    Scenario::new("bulk-generate-h2", Work::BulkGenerate, HEAVY_HTTP2),
    Scenario::new("bulk-decrypt-h2", Work::BulkDecrypt, HEAVY_HTTP2),
    Scenario::new("bulk-generate-h1", Work::BulkGenerate, HEAVY_HTTP1),
    Scenario::new("bulk-decrypt-h1", Work::BulkDecrypt, HEAVY_HTTP1),
    Scenario::new("512k-encrypt-h2", Work::EncryptLarge, HEAVY_HTTP2),
    Scenario::new("512k-decrypt-h2", Work::DecryptLarge, HEAVY_HTTP2),
    Scenario::new("512k-encrypt-h1", Work::EncryptLarge, HEAVY_HTTP1),
    Scenario::new("512k-decrypt-h1", Work::DecryptLarge, HEAVY_HTTP1),
];

impl Scenario {
    const fn new(name: &'static str, work: Work, transport: Transport) -> Self {
        Self { name, work, transport }
    }

    pub fn named(name: &str) -> Self {
        SCENARIOS.into_iter().find(|scenario| scenario.name == name).expect("it is a scenario")
    }

    /// What the floor runs beside this scenario. It parses nothing, so it has no HTTP/2, and
    /// it can only tell requests apart while each fits in one read.
    pub fn on_the_floor(self) -> Option<Self> {
        match (self.work, self.transport) {
            (Work::EncryptLarge | Work::DecryptLarge, _) => None,
            (_, Transport::Handshakes { .. }) => Some(self),
            (_, Transport::Http2 { streams: 1 }) => {
                Some(Self::new(self.name, Work::Generate, Transport::Http1 { connections: 1 }))
            }
            _ => Some(Self::new(self.name, Work::Generate, BUSY_HTTP1)),
        }
    }

    /// The data keys or messages in one request.
    pub fn items(self) -> usize {
        if matches!(self.work, Work::BulkGenerate | Work::BulkDecrypt) { BULK_ITEMS } else { 1 }
    }
}
