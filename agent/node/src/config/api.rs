//! `api`: timeouts, and the routes that probes may call without a certificate.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, ensure};
use kesbox_policy::{Operation, Quoted};
use serde::Deserialize;

use super::scalar::{Period, Scalar, Switch, duration};
use crate::routes::route;

pub(super) type Section = BTreeMap<RoutePath, Option<RouteSection>>;

#[derive(Deserialize, PartialEq, Eq, PartialOrd, Ord)]
#[serde(try_from = "String")]
pub(super) struct RoutePath(Operation);

#[derive(Deserialize, Default)]
#[serde(deny_unknown_fields)]
pub(super) struct RouteSection {
    skip_auth: Option<Scalar<Switch>>,
    timeout: Option<Scalar<Period>>,
}

#[derive(Clone)]
pub struct ApiSettings([RouteAccess; Operation::ALL.len()]);

#[derive(Clone, Copy)]
pub struct RouteAccess {
    /// Whether the route answers with no regard to the caller's identity.
    pub is_open: bool,
    pub timeout: Duration,
}

impl ApiSettings {
    pub(super) fn new(section: Section) -> Result<Self> {
        let mut routes = Operation::ALL.map(|operation| RouteAccess {
            is_open: operation == Operation::Version,
            timeout: route(operation).timeout,
        });
        for (RoutePath(operation), settings) in section {
            let RouteSection { skip_auth, timeout } = settings.unwrap_or_default();
            let access = &mut routes[operation as usize];
            access.is_open |= skip_auth.is_some_and(|Scalar(Switch(skip))| skip);
            ensure!(
                !access.is_open || route(operation).may_be_open,
                "api: skip_auth cannot open {}; it is for /v1/ready, /v1/status, /v1/metrics, \
                 /v1/node/metrics and /v1/api",
                operation.path()
            );
            let timeout = duration(timeout).filter(|timeout| !timeout.is_zero());
            access.timeout = timeout.unwrap_or(access.timeout);
        }
        Ok(Self(routes))
    }

    pub fn of(&self, operation: Operation) -> RouteAccess {
        self.0[operation as usize]
    }

    /// The routes that `skip_auth` has opened.
    pub fn open_probes(&self) -> impl Iterator<Item = Operation> {
        let is_opened = |route: &Operation| *route != Operation::Version && self.of(*route).is_open;
        Operation::ALL.into_iter().filter(is_opened)
    }
}

impl TryFrom<String> for RoutePath {
    type Error = String;

    fn try_from(path: String) -> Result<Self, String> {
        let operation = Operation::ALL.into_iter().find(|operation| operation.path() == path);
        operation.map(Self).ok_or_else(|| {
            format!("{} is no route; spell it as `kesbox status --api` does", Quoted(&path))
        })
    }
}
