//! The check that comes before anyone signs an appliance's order, or releases a share for it.

use anyhow::{Context, Result};
use kesbox_policy::{Trust, UnverifiedBundle};

use crate::appliance::protocol::Fingerprint;
use crate::appliance::remote::order::{KIND, Order};

#[derive(clap::Args)]
pub struct OfferArgs {
    /// For an order: the appliance's fingerprint, as you yourself read it on its console
    #[arg(long, env = "KESBOX_FINGERPRINT")]
    fingerprint: Option<Fingerprint>,
}

impl OfferArgs {
    /// Bundles of other kinds pass.
    pub fn check(&self, bundle: &UnverifiedBundle, trust: &Trust) -> Result<()> {
        if bundle.manifest().kind != KIND {
            return Ok(());
        }
        let order = Order::of_bundle(bundle.candidate())?;
        let appliance = self.fingerprint.context(
            "an order is checked against its appliance; give --fingerprint as you yourself read it \
             on the console, never one that came with the order",
        )?;
        order.require_offered(bundle.manifest(), appliance, trust)
    }
}
