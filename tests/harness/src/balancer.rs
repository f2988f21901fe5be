//! A TCP load balancer with one server behind it at a time.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub struct Balancer {
    address: SocketAddr,
    /// `None` once it is dropped.
    behind: Arc<Mutex<Option<SocketAddr>>>,
}

impl Balancer {
    pub fn before(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, behind) =
            (listener.local_addr().unwrap(), Arc::new(Mutex::new(Some(server))));
        let balancer = Self { address, behind: behind.clone() };
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let Some(server) = *behind.lock().unwrap() else { return };
                if let Ok(far) = TcpStream::connect(server) {
                    relay(near, far);
                }
            }
        });
        balancer
    }

    /// Open connections stay where they are.
    pub fn point_at(&self, server: SocketAddr) {
        *self.behind.lock().unwrap() = Some(server);
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address)
    }
}

impl Drop for Balancer {
    fn drop(&mut self) {
        *self.behind.lock().unwrap() = None;
        let _wakes_the_listener = TcpStream::connect(self.address);
    }
}

/// Copies both ways in the background, until each side has finished.
pub fn relay(near: TcpStream, far: TcpStream) {
    let (near, far) = (Arc::new(near), Arc::new(far));
    for (from, to) in [(near.clone(), far.clone()), (far, near)] {
        thread::spawn(move || {
            let _ = to.set_nodelay(true).and_then(|()| io::copy(&mut &*from, &mut &*to));
            to.shutdown(Shutdown::Write)
        });
    }
}
