//! The YAML that people write: our configuration, KES's, policy sources and review cases.
//!
//! Every parser is given the same input. Nothing that a configuration names is contacted.

use std::collections::BTreeMap;

use kesbox::bundles::review::{Cases, Evidence, Review};
use kesbox::bundles::sources;
use kesbox::config::Config;
use kesbox::migrate::{Equivalent, KesFacts, KesStore};
use kesbox_policy::{Candidate, PolicySource, Rules};

use crate::support::{Scratch, accepted, assert_inert};

const MANIFEST: &[u8] = include_bytes!("../seeds/config/manifest.yaml");
const POLICY: &[u8] = include_bytes!("../seeds/config/policy.yaml");

pub fn check(input: &[u8]) -> bool {
    let has = |word: &[u8]| input.windows(word.len()).any(|window| window == word);
    // Loading reads the files in `keystore.etcd.tls`, which could be any on this machine.
    if has(b"etcd") && has(b"ca") {
        return false;
    }
    let scratch = Scratch::new();
    let file = scratch.write("input.yaml", input);
    let is_ours = accepted(Config::load(&file)).is_some_and(|config| {
        accepted(config.tls()).is_some() & accepted(config.inline_rules()).is_some()
    });
    let has_kes_store = accepted(KesStore::read(&file)).is_some();
    let translates = [false, true].map(|old_kes| check_translation(&scratch, old_kes));
    let are_cases = accepted(Cases::read(&file)).is_some_and(|cases| {
        let evidence = Evidence { cases: Some(cases), ..Evidence::default() };
        Review::of(&build(&scratch, MANIFEST, POLICY).unwrap(), evidence).is_ok()
    });
    let are_sources = [(input, POLICY), (MANIFEST, input)]
        .map(|(manifest, policy)| check_sources(&scratch, manifest, policy));
    is_ours || has_kes_store && translates == [true; 2] || are_cases || are_sources.contains(&true)
}

/// The inline policies and the sources that a migration writes must say the same.
fn check_translation(scratch: &Scratch, old_kes: bool) -> bool {
    let facts = KesFacts { old_kes, ..KesFacts::default() };
    let translated = accepted(Equivalent::of(&scratch.path("input.yaml"), &facts));
    let Some(translated) = translated else { return false };
    translated.notes.iter().for_each(|note| assert_inert(note));
    let written = accepted(translated.write(&scratch.path(&format!("old-{old_kes}"))));
    let Some([config, folder]) = written else { return false };
    let inline = Config::load(&config).unwrap().inline_rules().unwrap();
    let bundled = sources::build(&folder).unwrap().candidate.preview().unwrap();
    assert_eq!((inline.root(), policies(&inline)), (bundled.root(), policies(&bundled)));
    true
}

fn check_sources(scratch: &Scratch, manifest: &[u8], policy: &[u8]) -> bool {
    let Some(built) = build(scratch, manifest, policy) else { return false };
    let (copy, rules) = (Scratch::new(), built.preview().unwrap());
    sources::write(&copy.path(""), built.manifest(), &policies(&rules)).unwrap();
    assert_eq!(sources::build(&copy.path("")).unwrap().candidate.digest(), built.digest());

    let [manifest, policy] = [manifest, policy].map(|file| {
        let text = str::from_utf8(file).unwrap().trim_start_matches('\u{feff}');
        format!("\u{feff}{}", text.replace("\r\n", "\n").replace('\n', "\r\n"))
    });
    if let Some(from_windows) = build(scratch, manifest.as_bytes(), policy.as_bytes()) {
        assert_eq!(from_windows.digest(), built.digest());
    }
    true
}

fn build(scratch: &Scratch, manifest: &[u8], policy: &[u8]) -> Option<Candidate> {
    scratch.write("sources/manifest.yaml", manifest);
    scratch.write("sources/policies/app.yaml", policy);
    let built = accepted(sources::build(&scratch.path("sources")))?;
    built.warnings.iter().for_each(|warning| assert_inert(warning));
    Some(built.candidate)
}

fn policies(rules: &Rules) -> BTreeMap<String, PolicySource> {
    rules.policies().map(|policy| (policy.name().into(), policy.source().clone())).collect()
}
