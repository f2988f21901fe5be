//! Taking an order: every check comes first, then it is used up, logged and carried out.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kesbox_keystore::recovery::{PrivateKey, Share};
use zeroize::Zeroizing;

use super::outcome_of;
use crate::appliance::channel::Channel;
use crate::appliance::control::callers::Caller;
use crate::appliance::control::running::{Record, Running};
use crate::appliance::control::{Control, state};
use crate::appliance::remote::offer::{Offer, Target};
use crate::appliance::remote::order::{Action, INPUT_LIMIT, KIND, Order};
use crate::appliance::remote::task::Task;
use crate::appliance::remote::{Reply, Report};
use crate::appliance::settings::{File, SealingKey};
use crate::appliance::stored;
use crate::appliance::system::{self, AGENT};
use crate::audit;
use crate::files::MIB;

/// Holds the version of the last order that was begun.
const LAST_ORDER: &str = "order.json";
/// Room for what age adds to an input.
const SEALING_OVERHEAD: u64 = MIB;

impl Control {
    /// What the next order must name, and the private half of its one-time key.
    pub(super) fn offer(&self, client: &mut Channel) -> Result<(Offer, Arc<SealingKey>)> {
        let settings = self.enrolled()?;
        let digest = settings.content.digest;
        let key = match &mut *self.remote.one_time_key.lock() {
            Some((made_under, key)) if *made_under == digest => key.clone(),
            slot => slot.insert((digest, SealingKey::generate().into())).1.clone(),
        };
        let target = Target {
            name: settings.content.name.clone(),
            settings: digest,
            one_time_key: key.recipient(),
            keys: Running::start(&Task::KeyPlaces)?.relay(client)?,
            custodians: settings.sheet.custodians(),
        };
        let last: Option<u64> = stored::read(&state::path(LAST_ORDER))?;
        let version = last.unwrap_or(0) + 1;
        Ok((Offer { fleet: settings.sheet.fleet.clone(), version, target }, key))
    }

    pub(super) fn carry_out_order(&self, caller: &Caller, client: &mut Channel) -> Result<()> {
        let bundle = client.receive_bundle()?;
        let _turn = self.begin_change(caller)?;
        let verified = self.verify(&bundle, KIND)?;
        let order = Order::of_bundle(verified.bundle().candidate())?;
        let (offer, key) = self.offer(client)?;
        order.require_fits(verified.manifest().version, &offer)?;
        if order.action == Action::Accept {
            order.require_loss(&Running::start(&Task::Loss)?.relay(client)?)?;
        }
        client.send(&Reply::Done(()))?;

        let shares: Vec<File> = client.receive()?;
        let input = receive_input(client, &key)?;
        order.require_input(input.as_deref().map(Vec::as_slice))?;
        let shares = open_released(&order, &shares, &key)?;

        // It is used up before the work begins. An order that fails halfway has had an effect, and
        // an operator who can make it fail must not get to repeat that effect.
        stored::write(&state::path(LAST_ORDER), &offer.version)?;
        let action = order.action;
        let record = || Record::begin(caller.brings(audit::Action::Order, &verified));
        let work = || -> Result<Report> {
            let task = Task::Order { order: order.into(), fleet: offer.fleet, shares };
            let mut task = Running::start(&task)?;
            task.channel.send_stream(&input.unwrap_or_default()[..])?;
            task.relay(client)
        };
        let (record, report) = if action == Action::NewAuditLog {
            system::systemctl(&["stop", AGENT])?;
            let report = work();
            (record(), report)
        } else {
            (Ok(record()?), work())
        };
        // SoftHSM does not sync a wrapping key that it has made.
        nix::unistd::sync();
        if matches!(action, Action::Recover | Action::Restore | Action::NewAuditLog) {
            system::systemctl(&["start", "--no-block", AGENT])?;
        }

        let outcome = outcome_of(&report);
        // After a failure the key stays, so that the custodians need not release their shares again.
        if outcome.is_ok() {
            *self.remote.one_time_key.lock() = None;
        }
        record?.finish(outcome);
        client.send(&Reply::Done(report?))
    }
}

/// It comes sealed, so that the gateway, which faces the network, never holds KES's keys.
fn receive_input(client: &mut Channel, key: &SealingKey) -> Result<Option<Zeroizing<Vec<u8>>>> {
    let mut sealed = Vec::new();
    client.receive_stream(&mut sealed, INPUT_LIMIT + SEALING_OVERHEAD)?;
    let open = || Ok(key.decrypt(&sealed).context("cannot open the order's input")?.into());
    (!sealed.is_empty()).then(open).transpose()
}

/// Catches the usual mistakes while the order can still be used.
fn open_released(order: &Order, shares: &[File], key: &SealingKey) -> Result<Vec<Share>> {
    let action = order.action;
    match action {
        // A store that has no recovery key yet has no shares.
        Action::Custodians => {}
        _ if action.takes_shares() => {
            ensure!(!shares.is_empty(), "`{action}` needs the released shares, with --share");
        }
        _ => ensure!(shares.is_empty(), "`{action}` takes no shares"),
    }
    let key = [PrivateKey::parse(&key.expose(), || None)?];
    let opened = shares.iter().zip(1..).map(|(File(share), number)| {
        Share::decrypt(share, &key).with_context(|| {
            format!(
                "file {number} of --share was not released for this order; its custodian does \
                 that with `kesbox appliance order release`"
            )
        })
    });
    opened.collect()
}
