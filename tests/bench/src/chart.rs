//! The results as an SVG bar chart.

use crate::markdown::figure;
use crate::report::Row;
use crate::servers::Kind;

const WIDTH: usize = 760;
const SCENARIO_X: usize = 16;
const SERVER_X: usize = 210;
const BAR_X: usize = 218;
const LONGEST_BAR: f64 = 460.0;
const LINE: usize = 16;
const GAP: usize = 12;

/// CPU time for each request, one group of bars for each scenario.
pub fn svg(rows: &[Row]) -> String {
    let mut shapes = Vec::new();
    let mut y = 64;
    for group in rows.chunk_by(|a, b| a.scenario == b.scenario) {
        let bars: Vec<_> =
            group.iter().filter_map(|row| Some((row.server, row.cpu_micros?))).collect();
        let longest = bars.iter().map(|&(_, micros)| micros).fold(0.0, f64::max);
        if !bars.is_empty() {
            shapes.push(text(SCENARIO_X, y, r#"font-weight="bold""#, group[0].scenario));
        }
        for (server, micros) in bars {
            let (top, length) = (y - 10, (micros / longest * LONGEST_BAR).max(1.0));
            let label = format!("{} µs", figure(Some(micros)));
            shapes.extend([
                text(SERVER_X, y, r#"text-anchor="end""#, &server.to_string()),
                format!(
                    r#"<rect x="{BAR_X}" y="{top}" width="{length:.1}" height="12" fill="{}"/>"#,
                    colour(server)
                ),
                text(BAR_X + length as usize + 6, y, "", &label),
            ]);
            y += LINE;
        }
        y += GAP;
    }
    let title = "Server CPU time for each request (in bulk, for each key)";
    [
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{y}" viewBox="0 0 {WIDTH} {y}""#),
        r##"  font-family="sans-serif" font-size="12" fill="#1f2328">"##.into(),
        format!(r#"<title>{title}</title><rect width="100%" height="100%" fill="white"/>"#),
        text(SCENARIO_X, 22, r#"font-size="15" font-weight="bold""#, title),
        text(SCENARIO_X, 40, "", "Shorter is better. Each group has its own linear scale."),
        shapes.join("\n"),
        "</svg>\n".into(),
    ]
    .join("\n")
}

fn text(x: usize, y: usize, attributes: &str, content: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" {attributes}>{content}</text>"#)
}

fn colour(server: Kind) -> &'static str {
    match server {
        Kind::Floor => "#9aa4af",
        Kind::Kesbox => "#0b62d6",
        Kind::Transit | Kind::Inline | Kind::Crowded => "#7db1f5",
        Kind::Vault => "#d98a1f",
        Kind::Other | Kind::External => "#8250df",
    }
}
