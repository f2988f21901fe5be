//! Medians and ratios of the rounds, as a table.

use std::time::Duration;

use crate::load::Sample;
use crate::servers::Kind;

const HEADING: [&str; 10] = [
    "Scenario",
    "Server",
    "CPU µs",
    "× floor",
    "Vault ×",
    "Requests/s",
    "p50 ms",
    "p99 ms",
    "Busy",
    "Peak MiB",
];
const WIDTHS: [usize; 10] = [16, 8, 8, 7, 7, 10, 7, 7, 4, 8];
const TEXT_COLUMNS: usize = 2;
const SOAK: Duration = Duration::from_secs(10);

pub const LEGEND: &str = "\
CPU is the server's, HSM worker included, for each request or, in bulk, for each key. \"× floor\" \
is that over the floor's, which runs on HTTP/1.1 with 32 connections except beside handshakes. \
\"Vault ×\" is Vault's over it. Busy is the share of its core that the server used.";

/// The rounds of one scenario on one server.
pub struct Runs {
    pub server: Kind,
    /// Data keys or messages in a request.
    pub items: usize,
    pub samples: Vec<Sample>,
}

pub struct Row {
    pub scenario: &'static str,
    pub server: Kind,
    /// `None` for a server whose processes are unknown.
    pub cpu_micros: Option<f64>,
    cells: [String; 10],
    /// The memory through the last round, if that was long enough to show a leak.
    soak_kib: Option<[u64; 10]>,
}

/// One row for each server. A ratio is taken within each round, whose runs are seconds apart,
/// so that a machine that changes pace disturbs it less.
pub fn rows(scenario: &'static str, all: &[Runs]) -> Vec<Row> {
    let peer = |kind| all.iter().find(|runs| runs.server == kind);
    let ratio = |over: Option<&Runs>, under: Option<&Runs>| {
        median(over?.cpu_micros().zip(under?.cpu_micros()).map(|(over, under)| over / under))
    };
    let row = |runs: &Runs| {
        let of = |figure: fn(&Sample) -> f64| median(runs.samples.iter().map(figure));
        let cpu_micros = median(runs.cpu_micros());
        let peak_kib =
            runs.samples.iter().flat_map(|sample| sample.peak_kib).max().filter(|&kib| kib > 0);
        let cells = [
            scenario.to_owned(),
            runs.server.to_string(),
            figure(cpu_micros),
            figure(ratio(Some(runs), peer(Kind::Floor))),
            figure(ratio(peer(Kind::Vault), Some(runs))),
            figure(of(|sample| sample.requests as f64 / sample.elapsed.as_secs_f64())),
            figure(of(|sample| millis(sample.p50))),
            figure(of(|sample| millis(sample.p99))),
            of(|sample| sample.cpu.div_duration_f64(sample.elapsed))
                .map_or("-".into(), |share| format!("{:.0}%", share * 100.0)),
            figure(peak_kib.map(|kib| kib as f64 / 1024.0)),
        ];
        let soak =
            runs.samples.last().filter(|sample| sample.elapsed >= SOAK && peak_kib.is_some());
        let soak_kib = soak.map(|sample| sample.peak_kib);
        Row { scenario, server: runs.server, cpu_micros, cells, soak_kib }
    };
    all.iter().map(row).collect()
}

/// The first two lines of a Markdown table, aligned to be read as text too.
pub fn heading() -> String {
    let rules = std::array::from_fn(|column| {
        let end = if column < TEXT_COLUMNS { '-' } else { ':' };
        format!("{}{end}", "-".repeat(WIDTHS[column] - 1))
    });
    format!("{}\n{}", line(&HEADING.map(String::from)), line(&rules))
}

impl Row {
    pub fn line(&self) -> String {
        line(&self.cells)
    }

    pub fn memory_trend(&self) -> Option<String> {
        let tenths = self.soak_kib?.map(|kib| figure(Some(kib as f64 / 1024.0))).join(", ");
        Some(format!("\nMiB in each tenth of {} on {}: {tenths}.", self.scenario, self.server))
    }
}

/// Three significant digits, or a dash.
pub fn figure(value: Option<f64>) -> String {
    let Some(value) = value else { return "-".into() };
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

impl Runs {
    fn cpu_micros(&self) -> impl Iterator<Item = f64> {
        let per_item = |sample: &Sample| {
            millis(sample.cpu) * 1e3 / (sample.requests as f64 * self.items as f64)
        };
        self.samples.iter().map(per_item)
    }
}

fn line(cells: &[String; 10]) -> String {
    let padded = cells.iter().zip(WIDTHS).enumerate().map(|(column, (cell, width))| {
        if column < TEXT_COLUMNS {
            format!(" {cell:width$} |")
        } else {
            format!(" {cell:>width$} |")
        }
    });
    format!("|{}", padded.collect::<String>())
}

/// Leaves out what could not be measured, which shows as zero or infinity.
fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.filter(|value| value.is_normal()).collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(server: Kind, items: usize, cpu_millis: [u64; 3]) -> Runs {
        let sample = |cpu| Sample {
            requests: 1000,
            elapsed: Duration::from_secs(1),
            cpu: Duration::from_millis(cpu),
            p50: Duration::from_micros(250),
            p99: Duration::from_millis(12),
            peak_kib: [cpu * 1024; 10],
        };
        Runs { server, items, samples: cpu_millis.map(sample).into() }
    }

    #[test]
    fn ratios_are_medians_of_rounds_and_count_each_item() {
        let all = [
            runs(Kind::Floor, 1, [10, 20, 40]),
            runs(Kind::Kesbox, 10, [200, 800, 400]),
            runs(Kind::External, 1, [0, 0, 0]),
        ];
        let rows = rows("s", &all);
        assert_eq!(
            rows[1].cells[2..],
            ["40.0", "2.00", "-", "1000", "0.250", "12.0", "40%", "800"]
        );
        assert_eq!(rows[2].cells[2..], ["-", "-", "-", "1000", "0.250", "12.0", "-", "-"]);
    }
}
