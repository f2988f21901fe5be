//! `kesbox audit follow`

use std::io::{BufWriter, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::LogArgs;
use super::show::write_inert;
use crate::audit::{Cursor, Feed};
use crate::cli::output::Stdout;
use crate::inert::inert_json;

const POLL: Duration = Duration::from_millis(200);

#[derive(clap::Args)]
pub struct Follow {
    #[command(flatten)]
    log: LogArgs,

    /// Go on from where this file says the last run ended, and update it; created if absent
    #[arg(long, value_name = "FILE")]
    cursor: Option<PathBuf>,

    /// Stop at the end of the log instead of waiting for more
    #[arg(long)]
    once: bool,

    // The output is always JSON, and scripts may say so as they do elsewhere.
    #[arg(long, hide = true)]
    json: bool,
}

impl Follow {
    pub fn run(self) -> Result<()> {
        let cursor = self.cursor.as_deref().map(Cursor::read).transpose()?.flatten();
        let mut feed = Feed::open(&self.log.one_folder()?, cursor.as_ref(), None)?;
        let mut out = BufWriter::new(Stdout);
        loop {
            if feed.round(|_, json| write_inert(&mut out, str::from_utf8(json)?, inert_json))? {
                out.flush()?;
                // Only now: being killed before this repeats records, and loses none.
                self.cursor.iter().try_for_each(|path| feed.cursor().save(path))?;
            } else if self.once {
                return Ok(());
            } else {
                std::thread::sleep(POLL);
            }
        }
    }
}
