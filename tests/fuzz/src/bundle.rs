//! What two people might sign: a manifest with policies, settings, an update or an order.
//!
//! The input's parts are the files. They are checksummed, sealed if secret, and signed.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use kesbox::appliance::remote::order::{self, Order};
use kesbox::appliance::settings::{self, SealingKey, Settings};
use kesbox::appliance::update::{self, Update};
use kesbox::bundles::review::{Evidence, Review};
use kesbox::signing::show_content;
use kesbox_policy::{Candidate, Digest, Expected, Manifest, Trust, UnverifiedBundle};

use crate::support::{TRUST, accepted, assert_inert, gzip, parts, signed};

static SEALING_KEY: LazyLock<SealingKey> = LazyLock::new(SealingKey::generate);

pub fn check(input: &[u8]) -> bool {
    let bundle = pack(input).and_then(|archive| accepted(UnverifiedBundle::read(&archive)));
    let Some(bundle) = bundle else { return false };
    let (candidate, kind) = (bundle.candidate(), bundle.manifest().kind.as_str());
    let expected = Expected { kind, fleet: None };
    let bundle = signed(&bundle);
    assert_prints_inertly(|out| show_content(out, &bundle, &TRUST).unwrap());
    let Some(verified) = accepted(TRUST.verify(&bundle, expected)) else { return false };

    let grants_nothing = verified.rules(bundle.manifest().root_identity()).identities().is_empty();
    assert!(kind == Manifest::POLICY || grants_nothing);
    match kind {
        Manifest::POLICY => check_policies(candidate),
        settings::KIND => check_settings(candidate),
        update::KIND => Update::of_bundle(candidate).is_ok_and(|update| {
            assert!(update.files.len() == 3 && !update.files.keys().any(|name| name.contains('/')));
            true
        }),
        order::KIND => Order::of_bundle(candidate).is_ok_and(|order| {
            let rewritten = order.to_bundle(candidate.manifest()).unwrap();
            let again = Order::of_bundle(&rewritten).unwrap().to_bundle(candidate.manifest());
            assert_eq!(again.unwrap().digest(), rewritten.digest());
            true
        }),
        _ => false,
    }
}

fn check_policies(candidate: &Candidate) -> bool {
    let sources = |candidate: &Candidate| {
        let rules = candidate.preview().unwrap();
        BTreeMap::from_iter(rules.policies().map(|one| (one.name().into(), one.source().clone())))
    };
    let rebuilt = Candidate::build(candidate.manifest(), sources(candidate)).unwrap();
    assert_eq!((rebuilt.manifest(), sources(&rebuilt)), (candidate.manifest(), sources(candidate)));

    let review = Review::of(candidate, Evidence::default()).unwrap();
    assert_prints_inertly(|out| review.write_text(out).unwrap());
    assert!(!review.to_html().contains("<script"));
    true
}

fn check_settings(candidate: &Candidate) -> bool {
    let Ok(settings) = Settings::of_bundle(candidate, "a", &SEALING_KEY, None) else {
        return false;
    };
    // An appliance that could not read back what it stored would not come up again.
    let stored = serde_json::to_vec(&settings.content).unwrap();
    assert_eq!(serde_json::from_slice::<Settings>(&stored).unwrap().trust, settings.trust);
    let mut path_parts = settings.content.files.keys().flat_map(|path| path.split('/'));
    assert!(path_parts.all(|part| !matches!(part, "" | "." | "..")));
    true
}

fn assert_prints_inertly(print: impl FnOnce(&mut Vec<u8>)) {
    let mut out = Vec::new();
    print(&mut out);
    str::from_utf8(&out).unwrap().split('\n').for_each(assert_inert);
}

fn pack(input: &[u8]) -> Option<Vec<u8>> {
    let parts = parts(input);
    let carried = parts.iter().find(|(path, _)| path == "trust.json");
    let carried = carried.and_then(|(_, text)| Trust::parse(str::from_utf8(text).ok()?).ok());
    let signers = carried.as_ref().unwrap_or(&TRUST);
    let seal = |(path, content): (String, Vec<u8>)| match path.contains("secrets/") {
        true => {
            settings::seal(&path, &content, signers, &[SEALING_KEY.recipient().parse().unwrap()])
                .unwrap()
        }
        false => (path, content),
    };
    let mut files = BTreeMap::from_iter(parts.into_iter().map(seal));
    let line = |(path, content): (&String, &Vec<u8>)| format!("{} {path}\n", Digest::of(content));
    files.insert("checksums.txt".into(), String::from_iter(files.iter().map(line)).into());

    let mut tar = tar::Builder::new(Vec::new());
    for (path, content) in files {
        let mut header = tar::Header::new_old();
        header.as_old_mut().name.get_mut(..path.len())?.copy_from_slice(path.as_bytes());
        header.set_size(content.len() as u64);
        header.set_cksum();
        tar.append(&header, &*content).unwrap();
    }
    Some(gzip(&tar.into_inner().unwrap()))
}
