//! Where a job's output goes when a command runs it.

use std::fmt;
use std::io::Write;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use kesbox_jobs::{Meter, Output};

use super::output::Stdout;

pub struct Terminal;

impl Output for Terminal {
    fn write_fmt(&self, text: fmt::Arguments) -> Result<()> {
        Ok(Stdout.write_fmt(text)?)
    }

    /// A bar on standard error, drawn only on a terminal and gone when the step ends.
    fn meter(&self, unit: &'static str) -> Meter {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}, {eta}");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        let bar = bar.with_message(unit).with_finish(ProgressFinish::AndClear);
        Box::new(move |at| {
            bar.set_length(at.total as u64);
            bar.set_position(at.done as u64);
        })
    }
}
