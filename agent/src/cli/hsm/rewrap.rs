//! `kesbox hsm rewrap`

use anyhow::{Context, Result, bail};
use kesbox_keystore::Rewrapped;
use kesbox_keystore::hsm::HsmError;

use crate::audit::{Action, Change};
use crate::cli::output::print_line;
use crate::cli::progress::Progress;
use crate::cli::store::ConfigArg;
use crate::session::Session;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArg,
    /// Only create the key that `hsm.next` names, so that every node can reach it before the move
    #[arg(long)]
    prepare: bool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let session = Session::open(&self.config.path)?;
        let ([old, new], [_, next]) = (&session.config.hsms[..], &session.hsms[..]) else {
            bail!("name the new wrapping key under `hsm.next` in the configuration of every node");
        };
        let (old, new) = (old.key.to_string(), new.key.to_string());
        if !self.prepare {
            // A mistyped label must not become a key that no other node has.
            session.block_on(next.check()).map_err(|error| match error {
                HsmError::Misconfigured(_) => anyhow::Error::new(error)
                    .context("cannot use `hsm.next`; if its key is new, run with --prepare first"),
                _ => anyhow::Error::new(error).context("cannot use `hsm.next`"),
            })?;
        }
        let is_new = session.block_on(next.create_or_adopt_keys()).context("hsm.next")?;
        if self.prepare {
            let verb = if is_new { "Created" } else { "Found" };
            return print_line(format_args!(
                "{verb} {new}. Give every node this `hsm.next`, then run this without --prepare."
            ));
        }

        let bar = Progress::new("keys");
        let moving = session.keystore.rewrap(next, |step| bar.show(step.done, step.total));
        let change = Change::new(Action::Rewrap).with("from", &old).with("to", &new);
        let Rewrapped { names, versions } = (session.apply(change, moving))
            .context("the rewrap is unfinished; keep both keys, and run it again to resume")?;
        drop(bar);
        print_line(format_args!(
            "Moved {versions} versions. All {names} keys, deleted ones included, now need only {new}.\n\
             Make `hsm.next` the `hsm` of every node, and take a new backup: earlier ones need the \
             old key, or the recovery shares."
        ))
    }
}
