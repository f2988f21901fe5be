//! One request: route, method, identity, policy, name, handler, and always the audit record.

use std::pin::pin;
use std::time::{Instant, SystemTime};

use axum::response::{IntoResponse, Redirect, Response};
use http::StatusCode;
use http::header::ACCEPT;
use http::request::Parts;
use kesbox_policy::{Operation, Refusal, Request, Rules, is_valid_name};
use percent_encoding::percent_decode_str;

use super::error::{ApiError, Result, excerpt};
use super::handlers::{self, Call};
use super::path;
use super::transport::{Connection, RequestBody};
use crate::audit::RequestRecord;
use crate::routes::route;

/// Recorded when the client leaves before the reply is ready.
const ABANDONED: u16 = 499;

pub(super) async fn respond(
    connection: &Connection,
    head: &Parts,
    body: &mut RequestBody,
) -> Response {
    // One snapshot decides the whole request.
    let rules = connection.core.node.rules.load();
    let raw = head.uri.path();
    let path =
        if raw.contains('%') { percent_decode_str(raw).decode_utf8_lossy() } else { raw.into() };
    let mut exchange = Exchange::begin(connection, head.method.as_str(), &path, &rules);
    let response = exchange.answer(head, body).await.unwrap_or_else(|error| exchange.fail(error));
    exchange.status = response.status().as_u16();
    response
}

/// Accounts for a request that the HTTP library refused before its method and path were known.
pub(super) fn record_unreadable(connection: &Connection, status: StatusCode) {
    let rules = connection.core.node.rules.load();
    Exchange::begin(connection, "", "", &rules).status = status.as_u16();
}

/// Audits and counts its request when dropped, so that no way out can skip that.
struct Exchange<'a> {
    connection: &'a Connection,
    method: &'a str,
    path: &'a str,
    rules: &'a Rules,
    started: Instant,
    operation: Option<Operation>,
    rule: &'a str,
    status: u16,
}

impl<'a> Exchange<'a> {
    fn begin(connection: &'a Connection, method: &'a str, path: &'a str, rules: &'a Rules) -> Self {
        connection.was_used.set(true);
        connection.core.metrics.begin_request();
        let started = Instant::now();
        Self {
            connection,
            method,
            path,
            rules,
            started,
            operation: None,
            rule: "",
            status: ABANDONED,
        }
    }

    /// The checks run in KES's order, and the first to fail answers.
    async fn answer(&mut self, head: &Parts, body: &mut RequestBody) -> Result {
        let request = match self.find_route(head) {
            Ok(request) => request,
            Err(response) => return Ok(*response),
        };
        let (connection, operation) = (self.connection, request.operation());
        let node = &connection.core.node;
        let access = node.settings.load().api.of(operation);

        // The two routes that say why a node refuses are the only ones to outlive its audit log.
        let explains = matches!(operation, Operation::NodeStatus | Operation::NodeMetrics);
        if !node.audit.is_writable() && !explains {
            return Err(ApiError::UNAUDITED);
        }
        let deadline = (self.started + access.timeout).into();
        if access.is_open {
            self.rule = Rules::OPEN_ROUTE;
            return handlers::within(deadline, Box::pin(handlers::probe(node, operation))).await;
        }

        let identity = connection.identity.as_ref().ok_or(ApiError::NO_CERTIFICATE)?;
        let permit = match self.rules.check(identity, &request) {
            Ok(permit) => permit,
            Err(refusal) if operation == Operation::BundlePush => {
                self.rule = refusal.rule();
                let rescue = Box::pin(handlers::bundles::rescue(connection, *identity, head, body));
                let outcome = handlers::within(deadline, rescue).await;
                return outcome.inspect(|_| self.rule = "the pushed bundle");
            }
            Err(refusal) => return Err(self.refuse(refusal)),
        };
        self.rule = permit.rule();
        let mut call = Call { connection, head, rules: self.rules, permit, body };
        handlers::within(deadline, pin!(handlers::handle(&mut call))).await
    }

    fn find_route(&mut self, head: &Parts) -> Result<Request<'a>, Box<Response>> {
        let request = Request::parse(self.path);
        // A valid name has no dot or slash, which spares the busy routes the search for them.
        if !request.is_some_and(|request| is_valid_name(request.argument()))
            && let Some(corrected) = path::corrected(head.uri.path())
        {
            return Err(Redirect::temporary(&corrected).into_response().into());
        }
        let Some(request) = request else {
            return Err((StatusCode::NOT_FOUND, "404 page not found\n").into_response().into());
        };
        self.operation = Some(request.operation());
        let route = route(request.operation());
        if !route.accepts(&head.method) {
            let (received, expected) = (excerpt(self.method), route.method.as_str());
            let message = format!("received method '{received}' expected '{expected}'");
            let error = ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message);
            return Err(([(ACCEPT, expected)], error).into_response().into());
        }
        Ok(request)
    }

    #[cold]
    fn fail(&self, error: ApiError) -> Response {
        if error.has_cause() {
            self.log(|method, path, ip, identity| {
                tracing::error!(
                    { req.method = method, req.path = path, req.ip = ip, req.identity = identity },
                    "{error}"
                );
            });
        }
        error.into_response()
    }

    #[cold]
    fn refuse(&mut self, refusal: Refusal<'a>) -> ApiError {
        self.rule = refusal.rule();
        if refusal.is_for_want_of_rules() {
            return ApiError::NO_RULES;
        }
        self.log(|method, path, ip, identity| {
            tracing::warn!(
                req.method = method,
                req.path = path,
                req.ip = ip,
                req.identity = identity,
                rule = self.rule,
                "prohibited by policy"
            );
        });
        ApiError::PROHIBITED
    }

    fn log(&self, line: impl FnOnce(&str, &str, &str, &str)) {
        if self.connection.core.node.log_limit.allows() {
            let identity = self.connection.identity.map(|id| id.to_string()).unwrap_or_default();
            let address = self.connection.address.to_string();
            line(&excerpt(self.method), &excerpt(self.path), &address, &identity);
        }
    }
}

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        let Connection { core, client, identity, .. } = self.connection;
        let duration = self.started.elapsed();
        core.metrics.end_request(self.operation, self.status, duration);
        core.recorder.record(&RequestRecord {
            time: SystemTime::now() - duration,
            client,
            known: identity.is_some_and(|identity| self.rules.knows(&identity)),
            method: self.method,
            path: self.path,
            status: self.status,
            duration,
            rule: self.rule,
            bundle: self.rules.bundle(),
        });
    }
}
