//! A progress bar on standard error, drawn only on a terminal and gone when the work ends.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

pub struct Progress(ProgressBar);

impl Progress {
    /// `unit` is what is counted, in the plural.
    pub fn new(unit: &'static str) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} {msg}, {eta}");
        let bar = ProgressBar::no_length().with_style(style.expect("the template is valid"));
        Self(bar.with_message(unit).with_finish(ProgressFinish::AndClear))
    }

    pub fn show(&self, done: usize, total: usize) {
        self.0.set_length(total as u64);
        self.0.set_position(done as u64);
    }
}
