//! Loopback ports that no other test takes, even while the server on them restarts.

use std::net::{Ipv4Addr, SocketAddr, TcpListener, UdpSocket};
use std::sync::atomic::{AtomicU32, Ordering};

/// Below Linux's ephemeral range, so no outgoing connection lands on one of ours.
const FIRST: u32 = 12_000;
const COUNT: u32 = 20_000;

/// A claim on a free TCP port, which lasts until it is dropped.
pub struct Port {
    /// The UDP port of the same number serves as a lock between test processes.
    lock: UdpSocket,
}

impl Port {
    pub fn reserve() -> Self {
        static TRIED: AtomicU32 = AtomicU32::new(0);
        (0..COUNT)
            .find_map(|_| {
                let step = TRIED.fetch_add(1, Ordering::Relaxed);
                let number = FIRST + (std::process::id() * 97 + step) % COUNT;
                let address = (Ipv4Addr::LOCALHOST, number as u16);
                let lock = UdpSocket::bind(address).ok()?;
                TcpListener::bind(address).ok().map(|_| Self { lock })
            })
            .expect("no loopback port is free")
    }

    /// `127.0.0.1:PORT`.
    pub fn address(&self) -> SocketAddr {
        self.lock.local_addr().unwrap()
    }
}
