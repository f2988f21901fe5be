//! `/v1/metrics`, under KES's names. Its SDK fails on a second series in any family but the three
//! that count by status code, so everything else is in `/v1/node/metrics`.

use std::time::Duration;

use axum::response::Response;
use kesbox_policy::Operation;

use super::Process;
use super::exposition::Page;
use kesbox_base::console;
use kesbox_node::gate::Vitals;

pub(crate) fn for_kes(node: &Vitals) -> Response {
    let mut page = Page::default();
    add_to(&mut page, node);
    page.into_reply()
}

pub(super) fn add_to(page: &mut Page, node: &Vitals) {
    let is_counted = |operation: &Operation| {
        ["/v1/key/", "/v1/policy/", "/v1/identity/"].iter().any(|p| operation.path().starts_with(p))
    };
    let totals = node.requests.totals(Operation::ALL.into_iter().filter(is_counted).map(Some));
    for (name, help, statuses) in [
        ("kes_http_request_success", "Requests answered with 2xx.", 200..300),
        ("kes_http_request_error", "Requests answered with 4xx.", 400..500),
        ("kes_http_request_failure", "Requests answered with 5xx.", 500..600),
    ] {
        let mut family = page.counter(name, help);
        for (status, count) in totals.by_status.range(statuses) {
            family.series(&[("code", &status.to_string())], *count);
        }
    }
    page.gauge("kes_http_request_active", "Requests in progress.").is(node.requests.active());
    page.histogram("kes_http_response_time", "Seconds to answer.").durations(&[], &totals, 10_000);
    page.counter("kes_log_audit_events", "Audit lines sent to subscribers.")
        .is(node.status.audit.lines_streamed);
    page.counter("kes_log_error_events", "Console lines sent to subscribers.")
        .is(console::lines_delivered());

    let process = Process::now();
    let uptime = Duration::from_millis(node.uptime.as_millis() as u64 / 10 * 10);
    page.gauge("kes_system_up_time", "Seconds since the start.").is(uptime);
    page.gauge("kes_system_num_cpu", "CPUs present.").is(process.cpus);
    page.gauge("kes_system_num_cpu_used", "CPUs serving.").is(node.requests.cores().len());
    page.gauge("kes_system_num_threads", "Threads.").is(process.threads);
    page.gauge("kes_system_mem_heap_used", "Resident heap, in bytes.").is(process.heap);
    page.gauge("kes_system_mem_stack_used", "Main stack, in bytes.").is(process.stack);
    page.gauge("kes_system_mem_heap_objects", "Cached keys; allocations are not counted.")
        .is(node.keys.cached_keys);
}
