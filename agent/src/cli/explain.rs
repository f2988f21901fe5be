//! `kesbox policy explain`.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use kesbox_policy::{Identity, Operation, Quoted, Request, Rules};
use percent_encoding::percent_decode_str;
use serde::Serialize;

use super::output::{Format, print_json};
use crate::bundles::review::decide;
use crate::bundles::{read_bundle, sources};

#[derive(clap::Args)]
pub struct Explain {
    /// An identity, or its label
    identity: String,

    /// A request's path, such as /v1/key/generate/my-key
    path: String,

    /// The bundle, signed or not, or its source folder
    #[arg(long, value_name = "PATH")]
    bundle: PathBuf,

    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Explanation<'a> {
    identity: Identity,
    label: Option<&'a str>,
    policy: Option<&'a str>,
    path: &'a str,
    allowed: bool,
    rule: &'a str,
    note: Option<String>,
}

impl Explain {
    pub fn run(self) -> Result<()> {
        let rules = self.rules()?;
        let identity = self.identity_in(&rules)?;
        let path = percent_decode_str(self.path.trim()).decode_utf8_lossy();
        let request = Request::parse(&path).with_context(|| {
            format!("{} is not a route; `kesbox status --api` lists them", Quoted(&path))
        })?;
        let (allowed, rule) = decide(&rules, &identity, &request);
        let policy = rules.policy_of(&identity);
        let explanation = Explanation {
            identity,
            label: policy.and_then(|policy| policy.label(&identity)),
            policy: policy.map(|policy| policy.name()),
            path: request.path(),
            allowed,
            rule,
            note: note(&request),
        };
        if self.format.json {
            return print_json(&explanation);
        }
        let hash = identity.to_string();
        let rows = [
            ("Decision", Some(if allowed { "allowed" } else { "refused" })),
            ("Rule", Some(rule)),
            ("Identity", Some(&hash)),
            ("Label", explanation.label),
            ("Path", Some(explanation.path)),
            ("Note", explanation.note.as_deref()),
        ];
        let rows = rows.into_iter().filter_map(|(name, value)| Some((name, value?)));
        self.format.rows(&Vec::from_iter(rows))
    }

    fn rules(&self) -> Result<Rules> {
        Ok(match self.bundle.is_dir() {
            true => sources::build(&self.bundle)?.candidate.preview()?,
            false => read_bundle(&self.bundle)?.candidate().preview()?,
        })
    }

    fn identity_in(&self, rules: &Rules) -> Result<Identity> {
        if let Ok(identity) = self.identity.parse() {
            return Ok(identity);
        }
        let label = Quoted(&self.identity);
        let mut labelled = rules.labels().remove(self.identity.trim()).unwrap_or_default();
        ensure!(labelled.len() < 2, "several identities have the label {label}; give the hash");
        match labelled.pop_first() {
            Some(only) => Ok(only),
            None => bail!("{label} is neither an identity (64 hexadecimal digits) nor a label"),
        }
    }
}

/// What would surprise someone who only read the rules.
fn note(request: &Request) -> Option<String> {
    let operation = request.operation();
    let path = |operation: &Operation| format!("{}{}", operation.path(), request.argument());
    if !request.has_valid_argument() {
        Some("the name is invalid, so even an allowed request gets a 400".to_owned())
    } else if operation.must_be_spelled_out() {
        Some(format!("only an allow rule that begins {} grants this", operation.path()))
    } else if operation.judged_as() != [operation] {
        let paths = Vec::from_iter(operation.judged_as().iter().map(path));
        Some(format!("judged as {}; a deny on its own path counts too", paths.join(" and ")))
    } else {
        None
    }
}
