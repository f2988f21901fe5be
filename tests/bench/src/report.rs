//! Medians and ratios of the rounds, as a table.

use crate::load::Sample;
use crate::markdown::{Table, figure, mebibytes, millis};
use crate::servers::Kind;

pub const TABLE: Table<12> = Table {
    text_columns: 2,
    columns: [
        ("Scenario", 16),
        ("Server", 8),
        ("CPU µs", 8),
        ("× floor", 7),
        ("Vault ×", 7),
        ("Requests/s", 10),
        ("p50 ms", 7),
        ("p99 ms", 7),
        ("Busy", 4),
        ("Peak MiB", 8),
        ("Anon MiB", 8),
        ("× other", 7),
    ],
};

pub const LEGEND: &str = "\
CPU is the server's, HSM worker included, for each request or, in bulk, for each key. \"× floor\" \
is that over the floor's, which runs on HTTP/1.1 with 32 connections, or one beside a single stream, except beside handshakes. \
\"Vault ×\" is Vault's over it. Busy is the share of its core that the server used. Peak \
is resident memory, which counts the program's file in agent and worker alike; Anon leaves files out. \
\"× other\" is CPU over that of the kesbox at --other.";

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
    pub cells: [String; 12],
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
        let most = |kib: fn(&Sample) -> u64| runs.samples.iter().map(kib).max().unwrap_or(0);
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
            mebibytes(most(|sample| sample.peak_kib)),
            mebibytes(most(|sample| sample.anonymous_kib)),
            figure(ratio(Some(runs), peer(Kind::Other))),
        ];
        Row { scenario, server: runs.server, cpu_micros, cells }
    };
    all.iter().map(row).collect()
}

impl Runs {
    fn cpu_micros(&self) -> impl Iterator<Item = f64> {
        let per_item = |sample: &Sample| {
            millis(sample.cpu) * 1e3 / (sample.requests as f64 * self.items as f64)
        };
        self.samples.iter().map(per_item)
    }
}

/// Leaves out what could not be measured, which shows as zero or infinity.
pub fn median(values: impl Iterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.filter(|value| value.is_normal()).collect();
    values.sort_by(f64::total_cmp);
    Some((values.get(values.len() / 2)? + values[(values.len() - 1) / 2]) / 2.0)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn runs(server: Kind, items: usize, cpu_millis: [u64; 3]) -> Runs {
        let sample = |cpu| Sample {
            requests: 1000,
            elapsed: Duration::from_secs(1),
            cpu: Duration::from_millis(cpu),
            p50: Duration::from_micros(250),
            p99: Duration::from_millis(12),
            peak_kib: cpu * 1024,
            anonymous_kib: cpu * 512,
        };
        Runs { server, items, samples: cpu_millis.map(sample).into() }
    }

    #[test]
    fn ratios_are_medians_of_rounds_and_count_each_item() {
        let all = [
            runs(Kind::Floor, 1, [10, 20, 40]),
            runs(Kind::Kesbox, 10, [200, 800, 400]),
            runs(Kind::External, 1, [0, 0, 0]),
            runs(Kind::Other, 1, [10, 40, 20]),
        ];
        let rows = rows("s", &all);
        assert_eq!(
            rows[1].cells[2..],
            ["40.0", "2.00", "-", "1000", "0.250", "12.0", "40%", "800", "400", "2.00"]
        );
        assert_eq!(
            rows[2].cells[2..],
            ["-", "-", "-", "1000", "0.250", "12.0", "-", "-", "-", "-"]
        );
    }
}
