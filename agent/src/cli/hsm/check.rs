//! `kesbox hsm check`

use std::time::Duration;

use anyhow::{Context, Result, bail};
use kesbox_keystore::hsm::{Capabilities, HsmSettings, Mechanism, Outcome};
use kesbox_node::config::hsm_setting;
use serde_json::{Value, json};

use crate::cli::output::{Format, Inert, print_json, print_line};
use crate::cli::store::ConfigArg;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArg,
    /// Check `hsm.next`, the key that the store is to move to
    #[arg(long)]
    next: bool,
    /// Check an entry of `hsm.standby`, counted from 0
    #[arg(long, value_name = "N", conflicts_with = "next", num_args = 0..=1, default_missing_value = "0")]
    standby: Option<u8>,
    #[command(flatten)]
    format: Format,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let session = self.config.session()?;
        let (config, place) = (&session.config, self.standby.map_or(0, |at| usize::from(at) + 1));
        let (hsm, settings) = match self.next {
            true => (session.next_hsm()?.zip(config.next_hsm.as_ref()))
                .context("the configuration has no hsm.next")?,
            false => {
                let lacking = || format!("the configuration has no {}", hsm_setting(place));
                let settings = config.hsms.get(place).with_context(lacking)?;
                (session.hsm_at(place)?, settings)
            }
        };
        let capabilities = session.block_on(hsm.capabilities())?;
        let report = Report { capabilities, settings };
        if self.format.json { print_json(&report.json()) } else { report.print(&self.format) }?;
        report.verdict()
    }
}

struct Report<'a> {
    capabilities: Capabilities,
    settings: &'a HsmSettings,
}

impl Report<'_> {
    fn print(&self, format: &Format) -> Result<()> {
        let capabilities = &self.capabilities;
        let token: Vec<_> =
            capabilities.token.iter().map(|(name, value)| (&**name, value)).collect();
        format.rows(&token)?;
        print_line("")?;
        let rows = self.trials().into_iter().map(|(name, outcome)| match outcome {
            Ok(times) => {
                let times = times.iter().map(|(step, time)| format!("{step} {time:.1?}"));
                [name, "yes".into(), times.collect::<Vec<_>>().join(", ")]
            }
            Err(why) => [name, "no".into(), why],
        });
        format.table(["Tried", "Works", "Median time, or why not"], &rows.collect::<Vec<_>>())?;
        if capabilities.configured_key.is_none() {
            print_line("\nThe token does not have hsm.key yet; `kesbox init` creates it.")?;
        }
        for label in &capabilities.leftovers {
            print_line(format_args!("Remove the scratch key {} by hand.", Inert(label)))?;
        }
        let Some(mechanism) = self.mechanism() else { return Ok(()) };
        print_line(format_args!(
            "\nSettings to use:\n  hsm:\n    mechanism: {mechanism}\n    timeout: {}s\n    sessions: {}",
            self.timeout().as_secs(),
            self.sessions()
        ))
    }

    fn json(&self) -> Value {
        let trials = self.trials().into_iter().map(|(name, outcome)| match outcome {
            Ok(times) => {
                let seconds = times.into_iter().map(|(step, time)| (step, time.as_secs_f64()));
                (name, json!({"works": true, "seconds": Value::from_iter(seconds)}))
            }
            Err(why) => (name, json!({"works": false, "reason": why})),
        });
        let settings = self.mechanism().map(|mechanism| {
            json!({
                "mechanism": mechanism.to_string(),
                "timeout": format!("{}s", self.timeout().as_secs()),
                "sessions": self.sessions(),
            })
        });
        json!({
            "token": Value::from_iter(self.capabilities.token.clone()),
            "trials": Value::from_iter(trials),
            "leftovers": self.capabilities.leftovers,
            "settings": settings,
        })
    }

    fn verdict(&self) -> Result<()> {
        let configured = self.settings.mechanism;
        match (&self.capabilities.configured_key, self.mechanism()) {
            (_, None) => bail!("no wrapping mechanism works on this token"),
            (_, Some(best)) if best != configured => {
                bail!("{configured} does not work on this token; set hsm.mechanism to {best}")
            }
            (Some(Err(why)), _) => bail!("hsm.key does not work: {}", Inert(why)),
            _ if self.capabilities.p256.is_err() => {
                bail!("audit checkpoints need P-256, which fails")
            }
            _ => Ok(()),
        }
    }

    fn trials(&self) -> Vec<(String, Outcome<Times>)> {
        let capabilities = &self.capabilities;
        let wrapping = capabilities.mechanisms.iter().map(|(mechanism, outcome)| {
            let times = |(wrap, unwrap)| vec![("wrap", wrap), ("unwrap", unwrap)];
            (mechanism.to_string(), outcome.clone().map(times))
        });
        let single = |name: &str, step, outcome: &Outcome| {
            (name.to_owned(), outcome.clone().map(|time| vec![(step, time)]))
        };
        wrapping
            .chain([
                single("p256", "sign", &capabilities.p256),
                single("ed25519", "sign", &capabilities.ed25519),
            ])
            .chain(capabilities.configured_key.iter().map(|key| single("hsm.key", "unwrap", key)))
            .collect()
    }

    /// The configured mechanism if it works, since a store may depend on it; otherwise the best.
    fn mechanism(&self) -> Option<Mechanism> {
        let configured = self.settings.mechanism;
        let key_works = matches!(self.capabilities.configured_key, Some(Ok(_)));
        let works = key_works || self.wrap_time(configured).is_some();
        works.then_some(configured).or(self.capabilities.best_mechanism())
    }

    /// Leaves room for the queue inside a token that cannot serve every session at once.
    fn timeout(&self) -> Duration {
        let wrap = self.mechanism().and_then(|mechanism| self.wrap_time(mechanism));
        let queue = wrap.unwrap_or_default() * self.sessions() as u32
            / self.capabilities.parallelism.max(1);
        let whole_seconds = Duration::from_secs(queue.as_secs() + 1);
        whole_seconds.clamp(HsmSettings::DEFAULT_TIMEOUT, HsmSettings::MAX_TIMEOUT)
    }

    /// The worker holds two more: one for its login and one for checks.
    fn sessions(&self) -> usize {
        let allowed =
            self.capabilities.max_sessions.map_or(u64::MAX, |limit| limit.saturating_sub(2));
        allowed.clamp(1, self.settings.sessions as u64) as usize
    }

    fn wrap_time(&self, wanted: Mechanism) -> Option<Duration> {
        let (_, outcome) =
            self.capabilities.mechanisms.iter().find(|(tried, _)| *tried == wanted)?;
        outcome.as_ref().ok().map(|(wrap, _)| *wrap)
    }
}

/// The median time of each step of a trial.
type Times = Vec<(&'static str, Duration)>;
