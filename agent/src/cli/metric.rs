//! `kesbox metric`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use kesbox_policy::Operation;
use serde::Serialize;

use super::output::{self, Format, Inert};
use crate::client::ConnectionArgs;
use crate::config::scalar::Period;

const RESPONSE_TIME: &str = "kes_http_response_time";
const UP_TIME: &str = "kes_system_up_time";
/// The server sends these only once they have counted something.
const REQUEST_COUNTERS: [&str; 3] =
    ["kes_http_request_success", "kes_http_request_error", "kes_http_request_failure"];

#[derive(clap::Args)]
pub struct Metric {
    /// The time between readings
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    rate: Period,

    /// Take one reading and stop
    #[arg(long)]
    once: bool,

    #[command(flatten)]
    format: Format,

    #[command(flatten)]
    connection: ConnectionArgs,
}

impl Metric {
    pub fn run(self) -> Result<()> {
        ensure!(!self.rate.0.is_zero(), "--rate must be more than zero, such as 5s");
        let client = self.connection.connect()?;
        loop {
            let text = client.get_bytes(Operation::Metrics.path())?;
            self.print(&Reading::parse(&String::from_utf8_lossy(&text))?)?;
            if self.once {
                return Ok(());
            }
            std::thread::sleep(self.rate.0);
        }
    }

    fn print(&self, reading: &Reading) -> Result<()> {
        if self.format.json_or_piped() {
            return output::print_json(reading);
        }
        let duration = |nanoseconds| format!("{:?}", std::time::Duration::from_nanos(nanoseconds));
        let totals = reading.totals.iter().map(|(name, &value)| {
            [name.clone(), if name == UP_TIME { duration(value) } else { value.to_string() }]
        });
        let buckets = (reading.buckets.iter()).map(|(&bound, count)| {
            [format!("replies within {}", duration(bound)), count.to_string()]
        });
        self.format.table(["Metric", "Value"], &totals.chain(buckets).collect::<Vec<_>>())?;
        output::print_line("")
    }
}

/// The form that KES's command prints: whole numbers, with times in nanoseconds.
#[derive(Serialize)]
struct Reading {
    /// Each metric, summed over its labels.
    #[serde(flatten)]
    totals: BTreeMap<String, u64>,
    /// The number of replies that took no longer than each bound.
    #[serde(rename = "kes_http_response_time")]
    buckets: BTreeMap<u64, u64>,
}

impl Reading {
    fn parse(prometheus_text: &str) -> Result<Self> {
        let totals = REQUEST_COUNTERS.map(|name| (name.to_owned(), 0)).into();
        let mut reading = Self { totals, buckets: BTreeMap::new() };
        for line in prometheus_text.lines().filter(|line| line.starts_with("kes_")) {
            reading.add(line).with_context(|| format!("not a metric: {:.200}", Inert(line)))?;
        }
        Ok(reading)
    }

    fn add(&mut self, line: &str) -> Option<()> {
        let nanoseconds = |seconds: f64| (seconds * 1e9).round() as u64;
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.split_once('{').unwrap_or((series, ""));
        let value: f64 = value.parse().ok()?;
        match name.strip_prefix(RESPONSE_TIME) {
            Some("_bucket") => {
                let bound: f64 = labels.split_once("le=\"")?.1.split_once('"')?.0.parse().ok()?;
                self.buckets.extend(bound.is_finite().then(|| (nanoseconds(bound), value as u64)));
            }
            Some(_) => {}
            None => {
                let value = if name == UP_TIME { nanoseconds(value) } else { value as u64 };
                let total = self.totals.entry(name.to_owned()).or_default();
                *total = total.saturating_add(value);
            }
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_summed_and_times_become_nanoseconds() {
        let text = r#"# TYPE kes_http_request_error counter
kes_http_request_error{code="400"} 2
kes_http_request_error{code="404"} 3
kes_http_response_time_bucket{le="0.01"} 4
kes_http_response_time_bucket{le="+Inf"} 5
kes_http_response_time_sum 0.3
kes_system_mem_heap_used 1.5e+06
kes_system_up_time 1.25
"#;
        let expected = serde_json::json!({
            "kes_http_request_success": 0,
            "kes_http_request_error": 5,
            "kes_http_request_failure": 0,
            "kes_http_response_time": {"10000000": 4},
            "kes_system_mem_heap_used": 1_500_000,
            "kes_system_up_time": 1_250_000_000,
        });
        assert_eq!(serde_json::to_value(Reading::parse(text).unwrap()).unwrap(), expected);
        assert!(Reading::parse("kes_system_up_time soon").is_err());
    }
}
