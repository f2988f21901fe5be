//! What a job said on the appliance, for the operator to read.

use std::cell::RefCell;
use std::fmt::{self, Write};

use anyhow::Result;
use kesbox_jobs::{Meter, Output};
use serde::{Deserialize, Serialize};

/// A report travels as one message, so only the end of a long output is kept.
const OUTPUT_LIMIT: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub output: String,
    /// Why the job failed, if it did.
    pub error: Option<String>,
}

/// Also serves, unread, for a job of which only the outcome is sent.
#[derive(Default)]
pub(super) struct Transcript(RefCell<String>);

impl Report {
    pub(super) fn of(job: impl FnOnce(&dyn Output) -> Result<()>) -> Self {
        let transcript = Transcript::default();
        let error = job(&transcript).err().map(|error| end_of(format!("{error:#}")));
        Self { output: end_of(transcript.0.take()), error }
    }
}

impl Output for Transcript {
    fn write_fmt(&self, text: fmt::Arguments) -> Result<()> {
        Ok(self.0.borrow_mut().write_fmt(text)?)
    }

    fn meter(&self, _unit: &'static str) -> Meter {
        Box::new(|_| {})
    }
}

fn end_of(text: String) -> String {
    match text.ceil_char_boundary(text.len().saturating_sub(OUTPUT_LIMIT)) {
        0 => text,
        cut => format!("({cut} bytes left out)\n{}", &text[cut..]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_job_keeps_the_end_of_what_it_said() {
        let report = Report::of(|out| {
            writeln!(out, "{}last", "é".repeat(OUTPUT_LIMIT))?;
            anyhow::bail!("Error: not the end")
        });
        assert!(report.output.starts_with("(262150 bytes left out)\né"), "{:.40}", report.output);
        assert!(report.output.ends_with("élast\n"));
        assert_eq!(report.error.as_deref(), Some("Error: not the end"));
    }
}
