//! Each operation on one link, with the checks that keep a sick or swapped token from doing harm.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::error::Fault;
use super::iv_history::IvHistory;
use super::link::Link;
use super::protocol::{Bytes, Reply, Request};
use super::record::{Binding, Record};
use super::{Canary, HsmError, HsmSettings, Wrapped};

/// Generating RSA keys takes minutes on a small device.
const KEY_GENERATION_DEADLINE: Duration = Duration::from_secs(600);

pub struct Operations {
    pub settings: HsmSettings,
    pub canary: Mutex<Option<Canary>>,
    ivs: Mutex<IvHistory>,
}

pub enum Operation {
    Check,
    Request(Request),
}

impl Operation {
    /// Key generation that seemed to fail may have worked, and would leave two keys of one name.
    pub fn may_be_repeated(&self) -> bool {
        !matches!(self, Self::Request(Request::CreateKeys | Request::Capabilities))
    }
}

impl Operations {
    pub fn new(settings: HsmSettings) -> Self {
        Self { settings, canary: Mutex::default(), ivs: Mutex::default() }
    }

    pub async fn perform(&self, link: &Link, operation: &Operation) -> Result<Bytes, HsmError> {
        let Operation::Request(request) = operation else {
            return self.prove_health(link).await.map(|()| Bytes::default());
        };
        match request {
            Request::Wrap { .. } => self.wrap(link, request).await,
            Request::Unwrap { wrapped, .. } => self.unwrap(link, request, wrapped).await,
            _ if operation.may_be_repeated() => Ok(self.call_twice(link, request).await??),
            _ => Ok(link.call(request, KEY_GENERATION_DEADLINE).await?),
        }
    }

    /// Opens the canary, if there is one. A failure closes the link, so that nothing more is
    /// wrapped through it.
    pub async fn check_canary(&self, link: &Link) -> Result<(), HsmError> {
        let Some(Canary(wrapped)) = self.canary.lock().clone() else { return Ok(()) };
        self.remember_iv(&wrapped);
        let request = Request::Unwrap { wrapped, binding: Binding::CANARY };
        let error = match self.call(link, &request).await {
            Ok(answer) if *answer == Canary::ANSWER => return Ok(()),
            Ok(_) | Err(Fault::Ambiguous(_)) => match self.call(link, &probe()).await {
                Ok(_) => HsmError::WrongKey(self.settings.key.to_string()),
                Err(fault) => fault.into(),
            },
            Err(fault @ Fault::Exhausted(_)) => return Err(fault.into()),
            Err(fault) => fault.into(),
        };
        link.close(error.to_string());
        Err(error)
    }

    async fn wrap(&self, link: &Link, request: &Request) -> Result<Bytes, HsmError> {
        // Without this, a token with one fixed IV would get one record stored after every start.
        let see_first_iv = async || self.wrap_with_new_iv(link, &probe()).await.map(drop);
        link.first_iv_seen.get_or_try_init(see_first_iv).await?;
        let record = self.wrap_with_new_iv(link, request).await?;
        // A token that was swapped under us wraps and unwraps happily, with a key that we lose.
        // Any check that began after the wrap shows that, so wraps that end together share one.
        let wrapped = Instant::now();
        let mut passed = link.canary_passed.lock().await;
        if passed.is_none_or(|began| began <= wrapped) {
            let began = Instant::now();
            self.check_canary(link).await?;
            *passed = Some(began);
        }
        Ok(record)
    }

    async fn wrap_with_new_iv(&self, link: &Link, request: &Request) -> Result<Bytes, HsmError> {
        let record = self.call_twice(link, request).await??;
        if self.remember_iv(&Wrapped::from_bytes(record.to_vec())) {
            return Ok(record);
        }
        Err(HsmError::Misconfigured(format!(
            "the token repeated a GCM IV under {}, so the record was discarded; run `kesbox hsm \
             check` and use the mechanism that it recommends",
            self.settings.mechanism
        )))
    }

    async fn unwrap(
        &self,
        link: &Link,
        request: &Request,
        wrapped: &Wrapped,
    ) -> Result<Bytes, HsmError> {
        match self.call_twice(link, request).await? {
            Ok(secret) => {
                self.remember_iv(wrapped);
                Ok(secret)
            }
            Err(Fault::Ambiguous(_)) => Err(HsmError::RecordRefused),
            Err(fault) => Err(fault.into()),
        }
    }

    /// Repeats an ambiguous failure once the token has proved healthy, so that the input is not
    /// blamed for a fault that has passed.
    async fn call_twice(&self, link: &Link, request: &Request) -> Result<Reply, HsmError> {
        let reply = self.call(link, request).await;
        if !matches!(reply, Err(Fault::Ambiguous(_))) {
            return Ok(reply);
        }
        self.prove_health(link).await?;
        Ok(self.call(link, request).await)
    }

    async fn prove_health(&self, link: &Link) -> Result<(), HsmError> {
        if self.canary.lock().is_some() {
            return self.check_canary(link).await;
        }
        let reply = self.call(link, &probe()).await;
        if let Err(Fault::Ambiguous(reason)) = &reply {
            link.close(reason.clone());
        }
        Ok(reply.map(drop)?)
    }

    async fn call(&self, link: &Link, request: &Request) -> Reply {
        link.call(request, self.settings.timeout).await
    }

    /// Says whether the record's IV, if it has one, is new.
    fn remember_iv(&self, wrapped: &Wrapped) -> bool {
        let record = Record::decode(wrapped);
        record.as_ref().and_then(Record::iv).is_none_or(|iv| self.ivs.lock().insert(iv))
    }
}

/// Wraps the known answer. Whatever key the token holds, this works if the token does.
pub fn probe() -> Request {
    Request::Wrap { secret: Canary::ANSWER.to_vec().into(), binding: Binding::CANARY }
}
