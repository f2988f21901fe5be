//! Answers the agent's requests from one token.

use std::sync::{Arc, OnceLock};

use cryptoki::session::Session;
use parking_lot::Mutex;

use super::{WorkerPaths, capabilities, login_record};
use crate::hsm::device::{Algorithm, CHECKPOINT_LABEL, KeyName, SigningKey, Token, WrappingKey};
use crate::hsm::error::Fault;
use crate::hsm::protocol::{self, Reply, Request};
use crate::hsm::{KeyUri, Mechanism, Pin};

pub struct Service {
    paths: WorkerPaths,
    connection: OnceLock<Result<Connection, Fault>>,
    login: OnceLock<Result<Vec<u8>, Fault>>,
}

struct Connection {
    token: Token,
    name: KeyName,
    mechanism: Mechanism,
    wrapping_key: Found<WrappingKey>,
    checkpoint_key: Found<SigningKey>,
}

/// A key that is looked up when first needed, as it may not exist at login.
struct Found<T>(Mutex<Option<Arc<T>>>);

impl Service {
    pub fn new(paths: WorkerPaths) -> Self {
        Self { paths, connection: OnceLock::new(), login: OnceLock::new() }
    }

    pub fn answer(&self, request: Request) -> Reply {
        let reply = match request {
            Request::Hello { version: protocol::VERSION } => Vec::new(),
            Request::Hello { .. } => {
                let problem = "the HSM worker is from another release; restart both services";
                return Err(Fault::Misconfigured(problem.into()));
            }
            Request::FindToken { key, mechanism, is_exportable } => {
                self.connection.get_or_init(|| self.connect(&key, mechanism, is_exportable));
                self.connection().map(|_| Vec::new())?
            }
            Request::LogIn { ticket } => self.login.get_or_init(|| self.log_in(&ticket)).clone()?,
            Request::CreateKeys => self.on_token(|to, session| {
                let is_new = WrappingKey::create_or_adopt(session, &to.name, to.mechanism)?;
                let checkpoint_key =
                    KeyName::labelled(CHECKPOINT_LABEL).exportable_if(to.name.is_exportable);
                SigningKey::create_or_adopt(session, &checkpoint_key, Algorithm::P256)?;
                Ok(vec![is_new.into()])
            })?,
            Request::Wrap { secret, binding } => self.on_token(|to, session| {
                Ok(to.wrapping_key(session)?.wrap(session, &secret, binding)?.as_bytes().to_vec())
            })?,
            Request::Unwrap { wrapped, binding } => {
                return self.on_token(|to, session| {
                    to.wrapping_key(session)?.unwrap(session, &wrapped, binding)
                });
            }
            Request::SignCheckpoint { digest } => self.on_token(|to, session| {
                Ok(to.checkpoint_key(session)?.sign(session, &digest)?.to_vec())
            })?,
            Request::CheckpointPublicKey => {
                self.on_token(|to, session| Ok(to.checkpoint_key(session)?.public_key()))?
            }
            Request::Capabilities => {
                let to = self.connection()?;
                let capabilities = capabilities::run(&to.token, &to.name, to.mechanism)?;
                postcard::to_stdvec(&capabilities).expect("text and numbers always encode")
            }
        };
        Ok(reply.into())
    }

    pub fn finalize(self) {
        if let Some(Ok(connection)) = self.connection.into_inner() {
            connection.token.finalize();
        }
    }

    fn connect(
        &self,
        key: &str,
        mechanism: Mechanism,
        is_exportable: bool,
    ) -> Result<Connection, Fault> {
        let uri = key.parse::<KeyUri>().map_err(|error| Fault::Misconfigured(error.to_string()))?;
        Ok(Connection {
            token: login_record::find_token(&self.paths, uri.token())?,
            name: KeyName::of(&uri).exportable_if(is_exportable),
            mechanism,
            wrapping_key: Found(Mutex::default()),
            checkpoint_key: Found(Mutex::default()),
        })
    }

    fn log_in(&self, ticket: &[u8]) -> Result<Vec<u8>, Fault> {
        let pin = Pin::read(&self.paths.pin_file)
            .map_err(|error| Fault::Misconfigured(error.to_string()))?;
        login_record::log_in(&self.paths, &self.connection()?.token, &pin, ticket)
    }

    fn connection(&self) -> Result<&Connection, Fault> {
        let outcome = self.connection.get().ok_or_else(|| Fault::Broken("not connected".into()))?;
        outcome.as_ref().map_err(Fault::clone)
    }

    fn on_token<T>(
        &self,
        work: impl FnOnce(&Connection, &Session) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let connection = self.connection()?;
        connection.token.with_session(|session| work(connection, session))
    }
}

impl Connection {
    fn wrapping_key(&self, session: &Session) -> Result<Arc<WrappingKey>, Fault> {
        self.wrapping_key.get_or(|| WrappingKey::find(session, &self.name, self.mechanism))
    }

    fn checkpoint_key(&self, session: &Session) -> Result<Arc<SigningKey>, Fault> {
        let name = KeyName::labelled(CHECKPOINT_LABEL);
        self.checkpoint_key.get_or(|| SigningKey::find_proven(session, &name))
    }
}

impl<T> Found<T> {
    fn get_or(&self, find: impl FnOnce() -> Result<T, Fault>) -> Result<Arc<T>, Fault> {
        let mut slot = self.0.lock();
        match &*slot {
            Some(key) => Ok(Arc::clone(key)),
            None => Ok(Arc::clone(slot.insert(Arc::new(find()?)))),
        }
    }
}
