//! One single-threaded runtime for each core. A connection stays on the core that it is given.

use std::rc::Rc;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use tokio::net::TcpListener;
use tokio::runtime::{Builder, LocalOptions};
use tokio::sync::mpsc;
use tokio_util::task::TaskTracker;

use super::admission::Admission;
use super::connection::Core;
use super::life::{self, Arrival};
use super::service::Service;
use kesbox_node::Node;
use kesbox_node::gate::Gate;

pub struct Cores {
    admission: Arc<Admission>,
    threads: Vec<CoreThread>,
}

struct CoreThread {
    arrivals: mpsc::Sender<Arrival>,
    connections: TaskTracker,
    thread: JoinHandle<()>,
}

impl Cores {
    pub(crate) fn start<S: Service>(node: &Arc<Node>) -> std::io::Result<Self> {
        let admission = Arc::new(Admission::new()?);
        let threads = Gate::all_of(node).into_iter().map(|gate| {
            let core = Core { gate, admission: admission.clone() };
            let (arrivals, queue) = mpsc::channel(16);
            let connections = TaskTracker::new();
            let tracked = connections.clone();
            let builder = std::thread::Builder::new().name("kesbox-core".into());
            let thread = builder.spawn(move || run::<S>(core, queue, tracked))?;
            Ok(CoreThread { arrivals, connections, thread })
        });
        Ok(Self { threads: threads.collect::<std::io::Result<_>>()?, admission })
    }

    /// Hands each new connection to the core that has the fewest. Never returns.
    pub async fn accept_from(&self, listener: TcpListener) {
        loop {
            let accepted = listener.accept().await;
            match accepted.and_then(|(tcp, address)| Ok((tcp.into_std()?, address))) {
                Ok((tcp, address)) => {
                    let seat = self.admission.handshakes.enter(address.ip());
                    if let Some(core) = self.threads.iter().min_by_key(|core| core.load()) {
                        let _ = core.arrivals.send(Arrival { tcp, address, seat }).await;
                    }
                }
                Err(error) => {
                    tracing::error!("cannot accept a connection: {error}");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Waits for the connections to end, which they do once the node is stopping.
    pub async fn drained(self) {
        let threads: Vec<_> = self.threads.into_iter().map(|core| core.thread).collect();
        for thread in threads {
            let _ = tokio::task::spawn_blocking(|| thread.join()).await;
        }
    }
}

impl CoreThread {
    fn load(&self) -> usize {
        self.connections.len() + self.arrivals.max_capacity() - self.arrivals.capacity()
    }
}

fn run<S: Service>(core: Core, mut queue: mpsc::Receiver<Arrival>, connections: TaskTracker) {
    kesbox_base::scheduling::set_may_interrupt(true);
    let runtime = Builder::new_current_thread().enable_all().build_local(LocalOptions::default());
    runtime.expect("descriptors are reserved for the runtimes").block_on(async {
        let core = Rc::new(core);
        while let Some(arrival) = queue.recv().await {
            connections.spawn_local(life::serve::<S>(core.clone(), arrival));
        }
        connections.close();
        connections.wait().await;
    });
}
