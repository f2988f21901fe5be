//! Asking whichever server answers. Every call of the plugin's may be repeated without harm.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;

use super::messages::{Code, Fault, Result};
use crate::client::{Client, ConnectionArgs, Refused};
use crate::wire::DETAILS_HEADER;

/// How long a server has before the next is asked too. Kubernetes allows a call three seconds.
const HEAD_START: Duration = Duration::from_millis(300);
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Servers {
    connection: Arc<ConnectionArgs>,
    clients: Mutex<Vec<Client>>,
    /// The one that answered last.
    preferred: AtomicUsize,
}

impl Servers {
    pub fn connect(connection: ConnectionArgs) -> anyhow::Result<Self> {
        let clients = clients(&connection)?.into();
        Ok(Self { connection: connection.into(), clients, preferred: 0.into() })
    }

    /// Reads the certificates again, which may have been renewed.
    pub async fn reconnect(&self) {
        let connection = self.connection.clone();
        match spawn_blocking(move || clients(&connection)).await.expect("it does not panic") {
            Ok(clients) => *self.clients.lock() = clients,
            Err(error) => tracing::warn!("keeping the earlier credentials: {error:#}"),
        }
    }

    /// The first success. A refusal is not final, since that server may be behind the others.
    pub async fn ask<T: Send + 'static>(
        &self,
        call: impl Fn(&Client) -> anyhow::Result<T> + Send + Sync + 'static,
    ) -> Result<T> {
        let mut waiting = Vec::from_iter(self.clients.lock().iter().cloned().enumerate());
        waiting.rotate_left(self.preferred.load(Relaxed));
        let (mut waiting, mut running) = (waiting.into_iter(), JoinSet::new());
        let (call, mut faults) = (Arc::new(call), Vec::new());
        loop {
            if let Some((index, client)) = waiting.next() {
                let call = call.clone();
                running.spawn_blocking(move || (index, call(&client)));
            }
            let Ok(ended) = timeout(HEAD_START, running.join_next()).await else { continue };
            match ended.map(|ended| ended.expect("no call panics")) {
                Some((index, Ok(answer))) => {
                    self.preferred.store(index, Relaxed);
                    return Ok(answer);
                }
                Some((_, Err(error))) => faults.push(fault(&error)),
                None => {
                    // One server's refusal says more than another's silence.
                    let telling = faults.into_iter().min_by_key(|it| it.code == Code::Unavailable);
                    return Err(telling.expect("there is at least one server"));
                }
            }
        }
    }
}

fn clients(connection: &ConnectionArgs) -> anyhow::Result<Vec<Client>> {
    let client =
        connection.connect()?.with_timeout(PATIENCE).with_header(DETAILS_HEADER, "true")?;
    Ok(client.each_server().map(|(_, client)| client).collect())
}

fn fault(error: &anyhow::Error) -> Fault {
    let code = match error.downcast_ref().map(|refused: &Refused| refused.status) {
        Some(400) => Code::InvalidArgument,
        Some(403) => Code::PermissionDenied,
        Some(404) => Code::NotFound,
        _ => Code::Unavailable,
    };
    code.because(format!("{error:#}").replace('\n', ". "))
}
