//! The results as Markdown, printed as they come and aligned to be read as text too.

use std::cell::RefCell;
use std::time::Duration;

#[derive(Default)]
pub struct Page(RefCell<String>);

pub struct Table<const N: usize> {
    /// How many columns hold text; the rest hold figures.
    pub text_columns: usize,
    /// Each title, and the least width.
    pub columns: [(&'static str, usize); N],
}

impl Page {
    pub fn say(&self, line: &str) {
        println!("{line}");
        self.0.borrow_mut().extend([line, "\n"]);
    }

    pub fn paragraph(&self, text: &str) {
        self.say(&format!("\n{text}"));
    }

    pub fn heading<const N: usize>(&self, table: &Table<N>) {
        let rule = |column| {
            let end = if column < table.text_columns { '-' } else { ':' };
            format!("{}{end}", "-".repeat(table.width(column) - 1))
        };
        self.say("");
        self.row(table, &table.columns.map(|(title, _)| title.into()));
        self.row(table, &std::array::from_fn(rule));
    }

    pub fn row<const N: usize>(&self, table: &Table<N>, cells: &[String; N]) {
        let padded = cells.iter().enumerate().map(|(column, cell)| {
            let width = table.width(column);
            if column < table.text_columns {
                format!(" {cell:width$} |")
            } else {
                format!(" {cell:>width$} |")
            }
        });
        self.say(&format!("|{}", padded.collect::<String>()));
    }

    pub fn into_text(self) -> String {
        self.0.into_inner()
    }
}

impl<const N: usize> Table<N> {
    fn width(&self, column: usize) -> usize {
        let (title, least) = self.columns[column];
        title.chars().count().max(least)
    }
}

/// Three significant digits, or a dash.
pub fn figure(value: impl Into<Option<f64>>) -> String {
    let Some(value) = value.into() else { return "-".into() };
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}

/// A dash for zero, which is memory that could not be measured.
pub fn mebibytes(kib: u64) -> String {
    figure((kib > 0).then_some(kib as f64 / 1024.0))
}

pub fn millis(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

pub fn micros_each(total: Duration, count: u64) -> String {
    figure((count > 0).then(|| millis(total) * 1e3 / count as f64))
}
