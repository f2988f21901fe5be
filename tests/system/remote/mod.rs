//! What an operator does without a shell, on the appliance's own root in a container.

mod fleet;
mod migration;
mod records;
mod recovery;
mod store;

use std::fs;
use std::process::Command;

use kesbox::appliance::protocol::Fingerprint;
use kesbox::appliance::remote::offer::Offer;
use kesbox::appliance::remote::order::Order;
use kesbox::bundles::{read_bundle, read_trust};
use kesbox_harness::{Bundle, Fleet, Run, kesbox};
use kesbox_policy::{Identity, Manifest, UnverifiedBundle};
use rcgen::{KeyPair, PublicKeyData};
use serde_json::Value;

use crate::rig::Site;

/// What an author could make of a draft by hand.
fn edited(draft: Bundle, edit: impl FnOnce(&mut Order)) -> Bundle {
    let honest = read_bundle(&draft.file).unwrap();
    let mut content = Order::of_bundle(honest.candidate()).unwrap();
    edit(&mut content);
    let edited = UnverifiedBundle::from(content.to_bundle(honest.manifest()).unwrap());
    fs::write(&draft.file, edited.to_archive()).unwrap();
    Bundle { digest: edited.digest().to_string(), ..draft }
}

/// The draft with its offer signed by a made-up appliance, and that one's fingerprint.
fn offered_by_an_appliance_of(signers: &Fleet, draft: Bundle) -> (Bundle, String) {
    let (key, trust) = (KeyPair::generate().unwrap(), read_trust(&signers.trust_file()).unwrap());
    let Manifest { fleet, version, .. } = read_bundle(&draft.file).unwrap().manifest().clone();
    let draft = edited(draft, |order| {
        let offer = Offer { fleet, version, target: order.appliance.clone() };
        order.offer_signature = Some(offer.sign(&trust, &key).unwrap().signature);
    });
    let identity = Identity::of_public_key(&key.subject_public_key_info());
    (draft, Fingerprint::of(&identity).to_string())
}

impl Site {
    /// An unsigned order, from an action and its flags.
    fn draft(&self, arguments: &[&str]) -> Bundle {
        let file = tempfile::tempdir_in(self.fleet.path("")).unwrap().keep().join("order.tar.gz");
        let mut new = self.command(&["order", "new", "--author", "ann", "--ticket", "OPS-2"]);
        Bundle { digest: new.args(arguments).arg("-o").arg(&file).succeeds().trim().into(), file }
    }

    fn order(&self, arguments: &[&str]) -> Bundle {
        self.signed(self.draft(arguments))
    }

    fn run(&self, order: &Bundle, flags: &[&str]) -> Command {
        let mut command = self.command(&["order", "run"]);
        command.arg(&order.file).args(flags);
        command
    }

    fn check(&self, order: &Bundle, flags: &[&str]) -> Command {
        let mut command = self.command(&["order", "check"]);
        command.arg(&order.file).args(flags);
        command
    }

    /// Drafts and signs an order that takes no shares, and returns the command that runs it.
    fn carry_out(&self, action: &str, flags: &[&str]) -> Command {
        self.run(&self.order(&[&[action], flags].concat()), flags)
    }

    /// `kesbox ARGUMENTS` at the operator's desk.
    fn at_desk(&self, arguments: &[&str]) -> Command {
        let mut command = kesbox();
        command.args(arguments).current_dir(self.fleet.path(""));
        command
    }

    fn records_of(&self, bundle: &Bundle) -> Vec<Value> {
        self.changes(&["--bundle", &bundle.digest])
    }
}
