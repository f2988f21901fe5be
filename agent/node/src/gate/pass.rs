//! The proof that the gate has allowed a request, with one type for each operation.

use std::marker::PhantomData;
use std::sync::Arc;

use kesbox_keystore::aside;
use kesbox_policy::{Identity, Operation, Rates, Request};

use super::exchange::Exchange;
use crate::Node;
use crate::failure::{Failure, Result};
use crate::peer::Peer;
use crate::verdict::Grounds;

/// Lets its holder perform `Op` once, on the name that was judged and will be recorded.
#[must_use]
pub struct Pass<'a, Op> {
    pub(super) exchange: &'a Exchange<'a>,
    /// The key's or policy's name, the identity, or the listing pattern. It is valid.
    pub(super) name: &'a str,
    operation: PhantomData<Op>,
}

macro_rules! passes {
    ($($name:ident)*) => {
        /// The operations as types.
        pub mod op {
            $(pub struct $name;)*
            /// A push that the rules refuse, and that the pushed bundle may itself permit.
            pub struct Rescue;
        }

        /// A door matches on this, so an operation that it leaves out does not compile.
        pub enum Allowed<'a> {
            $($name(Pass<'a, op::$name>),)*
            Rescue(Pass<'a, op::Rescue>),
        }

        impl<'a> Allowed<'a> {
            #[inline]
            fn of(exchange: &'a Exchange<'a>, request: Request<'a>) -> Self {
                match request.operation() {
                    $(Operation::$name => Self::$name(Pass::new(exchange, request)),)*
                }
            }
        }
    };
}

passes! {
    KeyGenerate KeyDecrypt KeyEncrypt KeyHmac KeyDescribe KeyCreate KeyImport KeyList KeyDelete
    KeyBulkGenerate KeyBulkDecrypt KeyRewrap KeyRotate KeyRestore KeyPurge KeyVersions Version
    Ready Status Api Metrics AuditLog ErrorLog PolicyDescribe PolicyRead PolicyList
    IdentityDescribe IdentityList IdentitySelf IdentityBlock BundlePush BundleActive NodeStatus
    NodeMetrics OpenApi KeyRotateHmac KeyRetire KeyListDeleted
}

impl Exchange<'_> {
    /// Checks the audit log, the lease, the rules, the caller's rate and the name.
    #[inline]
    pub async fn allow(&self) -> Result<Allowed<'_>> {
        let request = self.request().ok_or(Failure::Prohibited)?;
        let rates = match self.admit(request.operation()) {
            Some(rates) => rates,
            None => aside(|| self.judge()).await,
        };
        match rates.and_then(|rates| self.spend(rates)) {
            Ok(()) if request.has_valid_argument() => Ok(Allowed::of(self, request)),
            Ok(()) => Err(Failure::InvalidName),
            Err(Failure::Prohibited | Failure::NoRules(_))
                if request.operation() == Operation::BundlePush =>
            {
                Ok(Allowed::Rescue(Pass::new(self, request)))
            }
            Err(failure) => Err(failure),
        }
    }
}

impl<'a, Op> Pass<'a, Op> {
    fn new(exchange: &'a Exchange<'a>, request: Request<'a>) -> Self {
        Self { exchange, name: request.argument(), operation: PhantomData }
    }

    pub fn name(&self) -> &'a str {
        self.name
    }

    /// Only a route that is open to probes can lack one.
    pub fn identity(&self) -> Result<Identity> {
        self.exchange.identity.get().ok_or(Failure::NoCertificate)
    }

    /// For judging the caller again, under rules that may take it for someone else.
    pub(super) fn peer(&self) -> Result<&'a Arc<Peer>> {
        self.exchange.caller.peer.as_ref().ok_or(Failure::NoCertificate)
    }

    pub fn named_identity(&self) -> Option<Identity> {
        self.exchange.request()?.argument_as_identity()
    }

    pub(super) fn node(&self) -> &'a Arc<Node> {
        &self.exchange.gate.node
    }

    /// What the rules say of another operation on the same name.
    pub(super) async fn judge_as(&self, operation: Operation) -> Result<(Result<Rates>, Grounds)> {
        let path = [operation.path(), self.name].concat();
        let request = Request::parse(&path).ok_or(Failure::Prohibited)?;
        Ok(self.node().judge(self.peer()?, &request, 0).await)
    }

    /// Runs a change to its end even if the client leaves.
    pub(super) async fn detach<T: Send + 'static>(
        &self,
        change: impl Future<Output = T> + Send + 'static,
    ) -> Result<T> {
        self.node().control.spawn(change).await.map_err(|_| Failure::Stopping)
    }
}
