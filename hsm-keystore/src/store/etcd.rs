//! The store under one prefix of an etcd cluster.

use std::error::Error as _;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use etcd_client::{
    Channel, Client, Compare, CompareOp, ConnectOptions, Error, GetOptions, GetResponse, KvClient,
    Txn, TxnOp, TxnOpResponse, TxnResponse, WatchOptions, WatchStream,
};
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::time::{sleep, timeout};
use tonic::Code;

use super::etcd_channel::{self, EtcdTls};
use super::{Entry, Range, Result, Scratch, StoreError, Transaction};

/// How long one member may take to answer.
const ATTEMPT: Duration = Duration::from_secs(3);
/// How long to go on trying, once every member has been asked: enough for an election.
const PATIENCE: Duration = Duration::from_secs(4);
const PAUSE: Duration = Duration::from_millis(100);
const REWATCH: Duration = Duration::from_millis(500);
/// etcd counts the whole rest of a range for every page, so pages should not be small.
const PAGE_OF_VALUES: usize = 2_000;
const PAGE_OF_PATHS: usize = 20_000;
const LARGEST_REPLY: usize = 1 << 30;
const COMPACTIONS_OUTRUN: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EtcdSettings {
    /// `https://HOST:PORT`, or `http://` on loopback.
    pub endpoints: Vec<String>,
    pub prefix: String,
    pub tls: Option<EtcdTls>,
}

pub struct Etcd {
    cluster: Arc<ArcSwap<Cluster>>,
    preferred: AtomicUsize,
    prefix: String,
}

struct Cluster {
    settings: EtcdSettings,
    /// One for each endpoint. A balancer would go on sending calls to a member that has hung.
    clients: Vec<Client>,
}

enum Fault {
    /// The revision that a range began at has been compacted away.
    Compacted,
    Other(StoreError),
}

impl Etcd {
    pub async fn new(settings: &EtcdSettings) -> Result<Self> {
        let cluster = ArcSwap::from_pointee(Cluster::new(settings).await?).into();
        // The slash keeps the stores "a" and "ab" apart.
        let prefix = format!("{}/", settings.prefix.trim_end_matches('/'));
        Ok(Self { cluster, preferred: 0.into(), prefix })
    }

    /// Calls in flight and watches keep their connections for as long as those last.
    pub async fn renew_tls(&self, new: &EtcdSettings) -> Result<()> {
        let old = &self.cluster.load_full().settings;
        // The files for another cluster would lock this node out of its own.
        if old.endpoints == new.endpoints && old.prefix == new.prefix && old.tls != new.tls {
            self.cluster.store(Cluster::new(new).await?.into());
        }
        Ok(())
    }

    pub async fn read(&self, paths: Vec<String>) -> Result<Vec<Option<Vec<u8>>>> {
        let gets: Vec<_> = paths.iter().map(|path| TxnOp::get(self.key(path), None)).collect();
        let values = values_in(&self.transact(Txn::new().and_then(gets)).await?.0);
        if values.len() != paths.len() {
            return Err(StoreError::Failed("etcd left part of a read unanswered".into()));
        }
        Ok(values)
    }

    pub async fn range(&self, range: Range) -> Result<Vec<Entry>> {
        let push = |entries: &mut Vec<_>, entry| {
            entries.push(entry);
            Ok(())
        };
        self.gather(&range, || Ok(Vec::new()), push).await
    }

    pub async fn snapshot(&self, range: Range) -> Result<Scratch> {
        self.gather(&range, Scratch::new, |copy, (path, value)| copy.put(&path, &value)).await
    }

    pub async fn commit(&self, transaction: Transaction) -> Result<bool> {
        let witness = transaction.write.first().cloned();
        let compares = transaction.expect.into_iter().map(|(path, value)| match value {
            Some(value) => Compare::value(self.key(&path), CompareOp::Equal, value),
            None => Compare::version(self.key(&path), CompareOp::Equal, 0),
        });
        let writes = transaction.write.into_iter().map(|(path, value)| match value {
            Some(value) => TxnOp::put(self.key(&path), value, None),
            None => TxnOp::delete(self.key(&path), None),
        });
        let look = witness.iter().map(|(path, _)| TxnOp::get(self.key(path), None));
        let txn = Txn::new()
            .when(compares.collect::<Vec<_>>())
            .and_then(writes.collect::<Vec<_>>())
            .or_else(look.collect::<Vec<_>>());

        let (reply, was_repeated) = self.transact(txn).await?;
        // An earlier attempt may be the very write that made this one's expectations fail.
        let is_ours = || witness.is_some_and(|(_, value)| values_in(&reply) == [value]);
        Ok(reply.succeeded() || (was_repeated && is_ours()))
    }

    /// Offers a write whose condition never holds. etcd applies its quota and its permissions to
    /// both branches of a transaction, whichever is taken.
    pub async fn check_room(&self, path: &str) -> Result<()> {
        let never = Compare::version(self.key(path), CompareOp::Less, 0);
        let write = TxnOp::put(self.key(path), [], None);
        self.transact(Txn::new().when([never]).and_then([write])).await.map(drop)
    }

    /// Watches on every member, so that one which is cut off delays nothing. A watch starts from
    /// the present and yields on each connection, so compaction cannot make it miss a change.
    pub fn changes(&self, prefix: &str) -> BoxStream<'static, ()> {
        let watches = (0..self.cluster.load().clients.len()).map(|member| {
            let (cluster, key) = (self.cluster.clone(), self.key(prefix));
            stream::unfold(None, move |watch| {
                let (cluster, key) = (cluster.clone(), key.clone());
                async move { Some(((), Some(next_event(&cluster, member, key, watch).await))) }
            })
            .boxed()
        });
        stream::select_all(watches).ready_chunks(1024).map(drop).boxed()
    }

    /// Begins again with an `empty` collection if a compaction overtakes it.
    async fn gather<T>(
        &self,
        range: &Range,
        empty: fn() -> Result<T>,
        add: fn(&mut T, Entry) -> Result<()>,
    ) -> Result<T> {
        for _ in 0..COMPACTIONS_OUTRUN {
            let mut all = empty()?;
            match self.pages(range, |entry| add(&mut all, entry)).await {
                Err(Fault::Compacted) => continue,
                other => return Ok(other.map(|()| all)?),
            }
        }
        Err(Fault::Compacted.into())
    }

    /// Reads all pages at the revision of the first.
    async fn pages(
        &self,
        range: &Range,
        mut take: impl FnMut(Entry) -> Result<()>,
    ) -> std::result::Result<(), Fault> {
        let page = if range.with_values { PAGE_OF_VALUES } else { PAGE_OF_PATHS };
        let (mut taken, mut start, mut revision) = (0, self.key(&range.start), 0);
        loop {
            let wanted = range.limit.map_or(usize::MAX, |limit| limit - taken);
            if wanted == 0 {
                return Ok(());
            }
            let mut options = (GetOptions::new().with_range(self.key(&range.end())))
                .with_limit(wanted.min(page) as i64)
                .with_revision(revision);
            if !range.with_values {
                options = options.with_keys_only();
            }
            let get = |mut kv: KvClient| {
                let (start, options) = (start.clone(), options.clone());
                async move { kv.get(start, Some(options)).await }
            };
            let (mut reply, _): (GetResponse, _) = self.call(get).await?;
            if revision == 0 {
                revision = reply.header().map_or(0, |header| header.revision());
            }
            for (key, value) in reply.take_kvs().into_iter().map(|kv| kv.into_key_value()) {
                let path = key.get(self.prefix.len()..).unwrap_or_default();
                take((String::from_utf8_lossy(path).into_owned(), value)).map_err(Fault::Other)?;
                (start, taken) = (key, taken + 1);
            }
            if !reply.more() {
                return Ok(());
            }
            start.push(0);
        }
    }

    async fn transact(&self, txn: Txn) -> Result<(TxnResponse, bool)> {
        let send = |mut kv: KvClient| {
            let txn = txn.clone();
            async move { kv.txn(txn).await }
        };
        Ok(self.call(send).await?)
    }

    /// Asks one member after another until one answers. Also says whether it had to ask again.
    async fn call<T, Reply: Future<Output = std::result::Result<T, Error>>>(
        &self,
        ask: impl Fn(KvClient) -> Reply,
    ) -> std::result::Result<(T, bool), Fault> {
        let (started, first) = (Instant::now(), self.preferred.load(Relaxed));
        let Cluster { settings, clients } = &*self.cluster.load_full();
        let mut reasons = vec![String::new(); clients.len()];
        let mut attempts = 0;
        while attempts < clients.len() || started.elapsed() < PATIENCE {
            let index = (first + attempts) % clients.len();
            if attempts > 0 && index == first {
                sleep(PAUSE).await;
            }
            let kv = clients[index].kv_client().max_decoding_message_size(LARGEST_REPLY);
            let reason = match timeout(ATTEMPT, ask(kv)).await {
                Ok(Ok(reply)) => {
                    self.preferred.store(index, Relaxed);
                    return Ok((reply, attempts > 0));
                }
                Ok(Err(error)) => match final_fault(&error) {
                    Some(fault) => return Err(fault),
                    None => describe(&error),
                },
                Err(_) => format!("no answer in {ATTEMPT:?}"),
            };
            reasons[index] = format!("{}: {reason}", settings.endpoints[index]);
            attempts += 1;
        }
        Err(Fault::Other(StoreError::Unreachable(reasons.join("; "))))
    }

    fn key(&self, path: &str) -> Vec<u8> {
        format!("{}{path}", self.prefix).into_bytes()
    }
}

impl Cluster {
    async fn new(settings: &EtcdSettings) -> Result<Self> {
        if settings.endpoints.is_empty() {
            return Err(StoreError::Misconfigured("keystore.etcd.endpoints is empty".into()));
        }
        let mut clients = Vec::new();
        for endpoint in &settings.endpoints {
            let refuse =
                |why| StoreError::Misconfigured(format!("etcd endpoint {endpoint}: {why}"));
            let channel =
                etcd_channel::to(endpoint, settings.tls.as_ref(), ATTEMPT).map_err(refuse)?;
            let options = ConnectOptions::new().with_require_leader(true);
            let client = Client::from_channel(Channel::Tonic(channel), Some(options)).await;
            clients.push(client.map_err(|error| refuse(describe(&error)))?);
        }
        Ok(Self { settings: settings.clone(), clients })
    }
}

/// Waits for the next message, of which the first on a new watch is its confirmation.
async fn next_event(
    cluster: &ArcSwap<Cluster>,
    member: usize,
    key: Vec<u8>,
    mut watch: Option<WatchStream>,
) -> WatchStream {
    loop {
        if watch.is_none() {
            let mut client = cluster.load().clients[member].clone();
            let opening = client.watch(key.clone(), Some(WatchOptions::new().with_prefix()));
            watch = timeout(ATTEMPT, opening).await.ok().and_then(std::result::Result::ok);
        }
        if let Some(mut open) = watch.take()
            && matches!(open.message().await, Ok(Some(message)) if !message.canceled())
        {
            return open;
        }
        sleep(REWATCH).await;
    }
}

fn values_in(reply: &TxnResponse) -> Vec<Option<Vec<u8>>> {
    let value_in = |response| match response {
        TxnOpResponse::Get(mut got) => Some(got.take_kvs().pop().map(|kv| kv.into_key_value().1)),
        _ => None,
    };
    reply.op_responses().into_iter().filter_map(value_in).collect()
}

/// The fault that an error stands for, unless another member or a later moment may do better.
fn final_fault(error: &Error) -> Option<Fault> {
    let Error::GRpcStatus(status) = error else { return None };
    match status.code() {
        Code::Unavailable
        | Code::DeadlineExceeded
        | Code::Cancelled
        | Code::Unknown
        | Code::Internal => None,
        // From 3.6 on, a learner answers with this code. Before, it was `Unavailable`.
        Code::FailedPrecondition if status.message().ends_with("not supported for learner") => None,
        Code::ResourceExhausted if status.message().ends_with("too many requests") => None,
        Code::OutOfRange => Some(Fault::Compacted),
        Code::ResourceExhausted if status.message().ends_with("database space exceeded") => {
            let remedy = "compact and defragment it, then run `etcdctl alarm disarm`";
            Some(Fault::Other(StoreError::Full(format!("etcd is over its quota; {remedy}"))))
        }
        _ => Some(Fault::Other(StoreError::Failed(describe(error)))),
    }
}

const NOT_AUTHORISED: [&str; 2] =
    ["etcdserver: user name is empty", "etcdserver: permission denied"];

fn describe(error: &Error) -> String {
    let (outer, cause) = match error {
        Error::GRpcStatus(status) => (status.message().to_owned(), status.source()),
        Error::TransportError(transport) => (transport.to_string(), transport.source()),
        other => (other.to_string(), None),
    };
    let innermost = std::iter::successors(cause, |&cause| cause.source()).last();
    // Those of the system and of the TLS handshake name their cause. HTTP/2's name a symptom.
    let is_plain = |io: &io::Error| {
        matches!(io.kind(), io::ErrorKind::Other | io::ErrorKind::ConnectionRefused)
    };
    match innermost {
        Some(cause) if cause.downcast_ref().is_some_and(is_plain) => cause.to_string(),
        None if NOT_AUTHORISED.contains(&&*outer) => format!(
            "{outer}; etcd takes the common name of keystore.etcd.tls.cert for the user, who needs \
             a role that may read and write the prefix"
        ),
        None if outer.starts_with("etcdserver:") => outer,
        cause => format!(
            "{}; if that lasts, check that this is etcd's client port, that http:// or https:// \
             fits it, and that etcd trusts keystore.etcd.tls.cert",
            cause.map_or(outer, ToString::to_string)
        ),
    }
}

impl From<Fault> for StoreError {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Compacted => Self::Failed(
                "etcd compacts its history faster than it can be read; let it keep more".into(),
            ),
            Fault::Other(error) => error,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_learner_or_a_busy_member_sends_a_call_on_to_the_next() {
        for (code, message, is_final) in [
            (Code::FailedPrecondition, "etcdserver: rpc not supported for learner", false),
            (Code::ResourceExhausted, "etcdserver: too many requests", false),
            (Code::ResourceExhausted, "etcdserver: mvcc: database space exceeded", true),
            (Code::FailedPrecondition, "etcdserver: authentication is not enabled", true),
        ] {
            let error = Error::GRpcStatus(tonic::Status::new(code, message));
            assert_eq!(final_fault(&error).is_some(), is_final, "{message}");
        }
    }
}
