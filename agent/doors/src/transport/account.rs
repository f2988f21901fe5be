//! Keeps a connection's entry in the ledger up to date.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;

use super::Connection;
use super::ledger::Holder;

/// The ledger hears only of whole steps, so that small requests never take its lock.
const STEP: usize = 8 << 10;

struct Account<'a> {
    connection: &'a Connection,
    holder: Holder,
    bytes: usize,
}

/// Runs the connection's task, and reports what it holds at the end of each of its turns.
pub(super) async fn charged<F: Future<Output = ()>>(
    connection: Rc<Connection>,
    protocol: impl FnOnce(Rc<Connection>) -> F,
) {
    let mut account = Account { connection: &connection, holder: connection.holder(), bytes: 0 };
    let mut protocol = pin!(protocol(connection.clone()));
    poll_fn(|context| {
        // Or every connection could add to the excess before the closed ones have had their turn.
        if connection.core.admission.ledger_of(account.holder).is_overdrawn() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        let outcome = protocol.as_mut().poll(context);
        account.report(connection.meter.bytes() / STEP * STEP);
        outcome
    })
    .await;
}

impl Account<'_> {
    fn report(&mut self, bytes: usize) {
        if bytes == self.bytes {
            return;
        }
        let Connection { core, task, .. } = self.connection;
        let task = task.get().expect("it is set before the task first runs");
        if self.bytes == 0 {
            self.holder = self.connection.holder();
        }
        let before = std::mem::replace(&mut self.bytes, bytes);
        let loser = core.admission.ledger_of(self.holder).update(self.holder, task, before, bytes);
        if let Some(loser) = loser
            && core.gate.node().log_limit.allows()
        {
            tracing::warn!(
                "closed a connection of {loser}, whose unfinished requests and unread replies \
                 take too much memory"
            );
        }
    }
}

impl Drop for Account<'_> {
    fn drop(&mut self) {
        self.report(0);
    }
}
