//! One request, from its arrival to its audit record.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use http::Response;
use kesbox_audit::{Recorder, RequestRecord};
use kesbox_base::inert::excerpt;
use kesbox_keystore::crypto::Dialect;
use kesbox_keystore::{Calendar, Moment, aside};
use kesbox_policy::{Identity, Operation, Permit, Rates, Request, Rules};

use super::Caller;
use crate::Node;
use crate::failure::{Failure, Result};
use crate::request_metrics::CoreMetrics;
use crate::routes::route;
use crate::shares::Lane;
use crate::verdict::Grounds;

/// Recorded when the client leaves before the reply is ready.
const ABANDONED: u16 = 499;

/// One core's way in. Each has its own audit buffer and counters.
pub struct Gate {
    pub(super) node: Arc<Node>,
    recorder: Recorder,
    metrics: Arc<CoreMetrics>,
    calendar: Calendar,
}

/// Audits and counts its request when dropped, so that no way out can skip that.
pub struct Exchange<'a> {
    pub(super) gate: &'a Gate,
    pub(super) caller: &'a Caller,
    /// Who the latest decision took the caller for.
    pub(super) identity: Cell<Option<Identity>>,
    pub(super) method: &'a str,
    pub(super) path: &'a str,
    pub(super) started: Moment,
    request: Option<Request<'a>>,
    /// The lease and the rules at arrival, and what those rules allow.
    lease_end: Moment,
    rules: &'a Arc<Rules>,
    permit: Option<Permit<'a>>,
    is_permit_used: Cell<bool>,
    /// Takes the permit's place in the record.
    later: Cell<Option<Box<Grounds>>>,
    status: Cell<u16>,
    door: Cell<Option<&'static str>>,
    pub(super) dialect: Cell<Dialect>,
    pub(super) used: UsedVersions,
}

/// The numbers of the key versions that a request used, for its reply and its audit record.
#[derive(Default)]
pub(super) struct UsedVersions {
    /// The one that encrypted, or that opened a single ciphertext.
    pub only: Cell<Option<u32>>,
    /// Transit's label for the one that opened a single ciphertext.
    pub label: Cell<Option<u32>>,
    /// In a rewrap or a bulk decrypt, each that opened a ciphertext, in ascending order.
    pub opened: RefCell<Vec<u32>>,
}

impl Gate {
    /// One for each core.
    pub fn all_of(node: &Arc<Node>) -> Vec<Self> {
        let gate = |metrics: &Arc<CoreMetrics>| Self {
            node: node.clone(),
            recorder: node.audit.recorder(),
            metrics: metrics.clone(),
            calendar: Calendar::default(),
        };
        node.metrics.cores().iter().map(gate).collect()
    }

    pub fn node(&self) -> &Arc<Node> {
        &self.node
    }

    pub fn metrics(&self) -> &Arc<CoreMetrics> {
        &self.metrics
    }

    /// Lets `answer` serve one request, and records it. `path` is KES's, without escapes, whatever
    /// the door: it is what the rules judge, what names the key, and what the record holds.
    pub async fn serve<Body>(
        &self,
        caller: &Caller,
        method: &str,
        path: &str,
        answer: impl AsyncFnOnce(&Exchange) -> Response<Body>,
    ) -> Response<Body> {
        self.metrics.begin_request();
        let (started, lease_end) = (Moment::now(), self.node.rule_source.lease.end());
        let rules = self.node.rules.load();
        let request = Request::parse(path);
        let identity = caller.identity_under(&rules);
        let asked = identity.as_ref().zip(request.as_ref());
        let exchange = Exchange {
            gate: self,
            caller,
            identity: identity.into(),
            method,
            path,
            started,
            request,
            lease_end,
            rules: &rules,
            permit: asked.and_then(|(identity, request)| rules.check(identity, request).ok()),
            is_permit_used: false.into(),
            later: None.into(),
            status: ABANDONED.into(),
            door: None.into(),
            dialect: Cell::default(),
            used: UsedVersions::default(),
        };
        let response = answer(&exchange).await;
        exchange.status.set(response.status().as_u16());
        response
    }
}

impl<'a> Exchange<'a> {
    /// `None` if the path names no operation.
    pub fn request(&self) -> Option<Request<'a>> {
        self.request
    }

    /// Names the door in the audit record, for any door but KES's.
    pub fn came_through(&self, door: &'static str) {
        self.door.set(Some(door));
    }

    /// How much longer the request may take.
    pub fn time_left(&self) -> Duration {
        let api = &self.gate.node.settings.load().api;
        let timeout = self.request.map(|request| api.of(request.operation()).timeout);
        timeout.unwrap_or_default().saturating_sub(self.started.elapsed())
    }

    /// Tells the operator more about a failure than the caller is told.
    pub fn log_error(&self, error: impl Display) {
        self.log(|method, path, ip, identity| {
            tracing::error!(
                { req.method = method, req.path = path, req.ip = ip, req.identity = identity },
                "{error}"
            );
        });
    }

    /// The checks that come before the rate's and the name's, in KES's order. Gives `None` unless
    /// the permit and the lease of the request's arrival settle it.
    #[inline]
    pub(super) fn admit(&self, operation: Operation) -> Option<Result<Rates>> {
        let node = &self.gate.node;
        // The two routes that say why a node refuses are the only ones to outlive its audit log.
        let explains = matches!(operation, Operation::NodeStatus | Operation::NodeMetrics);
        if !node.audit.is_writable() && !explains {
            return Some(Err(Failure::Unaudited(None)));
        }
        if route(operation).may_be_open && node.settings.load().api.of(operation).is_open {
            self.decided_by(Rules::OPEN_ROUTE);
            return Some(Ok(Rates::default()));
        }
        let permit = self.permit.as_ref().filter(|_| self.started < self.lease_end)?;
        self.is_permit_used.set(true);
        Some(Ok(permit.rates()))
    }

    #[inline]
    pub(super) fn spend(&self, rates: Rates) -> Result<()> {
        let (Some(rate), Some(identity)) = (rates.requests, self.identity.get()) else {
            return Ok(());
        };
        self.gate.node.shares.spend(identity, Lane::Requests, rate)
    }

    /// For the moment of use. A slow body or a pause may have outlasted the rules or the lease.
    #[inline]
    pub async fn confirm(&self) -> Result<Rates> {
        let is_same = Arc::ptr_eq(self.rules, &self.gate.node.rules.load());
        // Under the same rules, only a certificate's end changes who the caller is.
        let is_still = |permit: &Permit| {
            self.caller.identity_under(self.rules).as_ref() == Some(permit.identity())
        };
        match &self.permit {
            Some(permit) if is_same && Moment::now() < self.lease_end && is_still(permit) => {
                Ok(permit.rates())
            }
            _ => aside(|| self.judge()).await,
        }
    }

    pub(super) fn decided_by(&self, rule: &str) {
        let rules = self.gate.node.rules.load_full();
        let identity = self.caller.identity_under(&rules);
        self.later.set(Some(Grounds { rule: rule.to_owned(), rules, identity }.into()));
    }

    /// Puts a decision on record, and a refusal in the console log too.
    pub(super) fn conclude<T>(&self, outcome: Result<T>, grounds: Grounds) -> Result<T> {
        let is_push = self.request.is_some_and(|asked| asked.operation() == Operation::BundlePush);
        self.identity.set(grounds.identity);
        // A refused push may yet be a rescue.
        if matches!(outcome, Err(Failure::Prohibited)) && !is_push {
            self.log(|method, path, ip, identity| {
                tracing::warn!(
                    req.method = method,
                    req.path = path,
                    req.ip = ip,
                    req.identity = identity,
                    rule = grounds.rule,
                    "prohibited by policy"
                );
            });
        }
        self.later.set(Some(grounds.into()));
        outcome
    }

    pub(super) async fn judge(&self) -> Result<Rates> {
        let peer = self.caller.peer.as_ref().ok_or(Failure::NoCertificate)?;
        let request = self.request.as_ref().ok_or(Failure::Prohibited)?;
        let (outcome, grounds) = self.gate.node.judge(peer, request, 0).await;
        self.conclude(outcome, grounds)
    }

    fn log(&self, line: impl FnOnce(&str, &str, &str, &str)) {
        if self.gate.node.log_limit.allows() {
            let identity = self.identity.get().map(|id| id.to_string()).unwrap_or_default();
            let address = self.caller.address.to_string();
            line(&excerpt(self.method), &excerpt(self.path), &address, &identity);
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let (now, status, later) = (Moment::now(), self.status.get(), self.later.take());
        let duration = now.since(self.started);
        let (rule, rules) = match (&later, &self.permit) {
            (Some(grounds), _) => (&*grounds.rule, &grounds.rules),
            (None, Some(permit)) if self.is_permit_used.get() => (permit.rule(), self.rules),
            (None, _) => ("", self.rules),
        };
        let identity = later.as_ref().map_or(self.identity.get(), |grounds| grounds.identity);
        let operation = self.request.map(|request| request.operation());
        // Only an open route is permitted to a stranger, which spares most requests the search.
        let is_named = later.is_none() && !["", Rules::OPEN_ROUTE].contains(&rule);
        self.gate.metrics.end_request(operation, status, duration);
        self.gate.recorder.record(&RequestRecord {
            time: self.gate.calendar.date_of(now) - duration,
            client: &self.caller.for_audit(identity, rules),
            known: is_named || identity.is_some_and(|identity| rules.knows(&identity)),
            door: self.door.get(),
            method: self.method,
            path: self.path,
            status,
            duration,
            key_version: self.used.only.get(),
            opened_versions: self.used.opened.get_mut(),
            rule,
            bundle: rules.bundle(),
        });
    }
}
