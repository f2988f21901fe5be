//! Printing results, for people and for scripts.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use clap::ColorChoice;
pub use kesbox_base::time::date;
use serde::Serialize;

pub use crate::inert::Inert;
use crate::inert::inert_json;

static PIPE_CLOSED: AtomicBool = AtomicBool::new(false);

/// Standard output. Where `println!` panics once the reader has left, as `head` does, writing
/// here fails, and the command then ends without a message.
pub struct Stdout;

impl Write for Stdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        io::stdout().write(bytes).map_err(explain)
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stdout().flush().map_err(explain)
    }
}

fn explain(error: io::Error) -> io::Error {
    PIPE_CLOSED.fetch_or(error.kind() == io::ErrorKind::BrokenPipe, Ordering::Relaxed);
    io::Error::new(error.kind(), format!("cannot write to standard output: {error}"))
}

/// Whether a write to [`Stdout`] found its reader gone.
pub fn pipe_closed() -> bool {
    PIPE_CLOSED.load(Ordering::Relaxed)
}

pub fn is_terminal() -> bool {
    io::stdout().is_terminal()
}

/// Prints bytes as they are, with no newline.
pub fn print_raw(bytes: &[u8]) -> Result<()> {
    Stdout.write_all(bytes)?;
    Ok(Stdout.flush()?)
}

/// Prints our own text; wrap any that is not in [`Inert`].
pub fn print_line(line: impl Display) -> Result<()> {
    Ok(writeln!(Stdout, "{line}")?)
}

/// Prints one value on one line.
pub fn print_json(value: &impl Serialize) -> Result<()> {
    print_line(inert_json(&serde_json::to_string(value)?))
}

/// Prints labels and inert values in two columns.
pub fn print_rows(rows: &[(&str, impl Display)]) -> Result<()> {
    Format::default().rows(rows)
}

// The flags of every KES command that displays something.
#[derive(clap::Args, Default)]
pub struct Format {
    /// Print JSON and nothing else
    #[arg(long)]
    pub json: bool,

    /// When to print labels in bold
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    color: ColorChoice,
}

impl Format {
    /// For the commands that, as in KES, print JSON into a pipe unasked.
    pub fn json_or_piped(&self) -> bool {
        self.json || !is_terminal()
    }

    pub fn heading(&self, text: &str) -> Result<()> {
        print_line(self.bold(text))
    }

    pub fn rows(&self, rows: &[(&str, impl Display)]) -> Result<()> {
        let width = rows.iter().map(|(label, _)| width_of(label)).max().unwrap_or(0);
        rows.iter().try_for_each(|(label, value)| {
            let label = self.bold(&format!("{:width$}", Inert(label)));
            print_line(format_args!("{label}  {}", Inert(value)))
        })
    }

    /// Prints a heading and inert cells in aligned columns.
    pub fn table<const N: usize>(&self, heading: [&str; N], rows: &[[String; N]]) -> Result<()> {
        let mut widths = heading.map(str::len);
        for (column, cell) in rows.iter().flat_map(|row| row.iter().enumerate()) {
            widths[column] = widths[column].max(width_of(cell));
        }
        let line = |cells: [&str; N]| {
            let cells =
                cells.iter().zip(widths).map(|(cell, width)| format!("{:width$}  ", Inert(cell)));
            cells.collect::<String>().trim_end().to_owned()
        };
        self.heading(&line(heading))?;
        rows.iter().try_for_each(|row| print_line(line(row.each_ref().map(String::as_str))))
    }

    fn bold(&self, text: &str) -> String {
        let wanted = match self.color {
            ColorChoice::Auto => is_terminal() && std::env::var_os("NO_COLOR").is_none(),
            choice => choice == ColorChoice::Always,
        };
        if wanted { format!("\x1b[1m{text}\x1b[0m") } else { text.to_owned() }
    }
}

/// Capped, so that one overlong cell does not stretch every line.
fn width_of(cell: &str) -> usize {
    cell.chars().count().min(100)
}

/// For a store that has custodians, and no continuous copy.
pub fn cost_of_a_dead_disk(versions: u64) -> String {
    format!(
        "a dead disk would cost all data under the {versions} key versions that are in no backup, \
         and undo the deletes and blocks since the last one; set `backup.to`"
    )
}
