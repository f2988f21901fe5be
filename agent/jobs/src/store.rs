//! Checking the key store, and putting it right.

use std::fs::{self, DirEntry};

use anyhow::{Context, Result, bail, ensure};
use kesbox_audit::{Action, Change};
use kesbox_base::files;
use kesbox_base::inert::Inert;
use kesbox_base::time::date;
use kesbox_keystore::{
    Backup, Finding, KeyError, Keystore, LARGEST_DOCUMENT, LostHeader, NEWEST_FORMAT, Survey,
};
use kesbox_node::config::Config;

use crate::{Output, Session, inheritance};

/// Keeps an audit record or an order that lists a large loss within bounds.
const MOST_FINDINGS_LISTED: usize = 1000;

pub struct NamedBackup {
    pub backup: Backup,
    /// What the audit log calls it.
    pub name: String,
}

pub fn survey(session: &Session) -> Result<Survey> {
    Ok(session.block_on(session.keystore()?.survey())?)
}

pub fn first_findings(survey: &Survey) -> Vec<String> {
    survey.findings.iter().take(MOST_FINDINGS_LISTED).map(ToString::to_string).collect()
}

pub fn check(session: &Session, out: &dyn Output) -> Result<()> {
    let survey = survey(session)?;
    expect_sound(&survey, out)?;
    let lacking = session.block_on(session.keystore()?.count_missing_copies())?;
    if lacking > 0 {
        let remedy = "a server or `kesbox hsm add` makes it";
        writeln!(out, "{lacking} key versions lack a copy under an HSM; {remedy}.")?;
    }
    writeln!(out, "The store is sound: {}, deleted ones included.", contents(&survey))
}

/// Gives up what the store has lost, if `code` is the one for that loss.
pub fn accept(session: &Session, code: Option<&str>, out: &dyn Output) -> Result<()> {
    let (keystore, survey) = (session.keystore()?, survey(session)?);
    list_findings(&survey, out)?;
    if !survey.has_loss() {
        // A running server that could not write down what it saw may know of a loss that this
        // survey cannot find. It goes on only after an acceptance, so there is one even now.
        session.apply(Change::new(Action::StoreAccept), keystore.accept(&survey))?;
        return writeln!(out, "The store has everything that this node has seen.");
    }
    if code.map(str::trim) != Some(&survey.code()) {
        let stale = if code.is_some() { "that code is not the one for this list; " } else { "" };
        bail!(
            "{stale}nothing has been changed. Data under a missing key or version cannot be read, \
             and a missing delete or block is undone. If no newer copy of the store exists, run \
             this again with --confirm {}",
            survey.code()
        );
    }
    let change = (Change::new(Action::StoreAccept).with("went_back", &survey.went_back))
        .with("count", survey.findings.len())
        .with("findings", first_findings(&survey));
    session.apply(change, keystore.accept(&survey))?;
    writeln!(out, "This node now takes the store as it is. Every other node needs the same.")
}

/// Puts back the header and single records, from this node's own copies or from a backup.
pub fn mend(session: &Session, from: Option<&NamedBackup>, out: &dyn Output) -> Result<()> {
    let (config, backup) = (&session.config, from.map(|from| &from.backup));
    let change = |finding: String| {
        let name = from.map(|from| &from.name);
        Change::new(Action::StoreMend).with("backup", name).with("finding", finding)
    };
    let looking = LostHeader::find(&config.store, session.hsms()?, &config.state, backup);
    if let Some(header) = session.block_on(looking)? {
        let change = change("the header is not the one that was last written".into());
        session.apply(change, header.put_back())?;
        writeln!(out, "Put back the header.")?;
    }

    // The node keeps its last bundle and blocks there, which may be newer than any backup.
    let own_files = fs::read_dir(config.bundles_folder()).into_iter().flatten();
    let read = |entry: DirEntry| files::read(&entry.path(), LARGEST_DOCUMENT as u64).ok();
    let copies: Vec<_> = own_files.flatten().filter_map(read).collect();

    for finding in survey(session)?.findings {
        if let Finding::Damaged { fault: KeyError::Newer(_), .. } = finding {
            continue;
        }
        let mending = session.keystore()?.mend(&finding, backup, &copies);
        let outcome = match session.apply(change(finding.to_string()), mending)? {
            true if matches!(finding, Finding::Unsealed { .. }) => "Sealed",
            true => "Put back",
            false => "Found no usable copy of",
        };
        writeln!(out, "{outcome} {}.", Inert(finding.subject().to_string()))?;
    }
    check(session, out)
}

/// Converts the store to the newest format, under a new store key. Nodes serve throughout.
pub fn upgrade(session: &Session, out: &dyn Output) -> Result<()> {
    let keystore = session.keystore()?;
    if !session.block_on(keystore.needs_upgrade())? {
        return writeln!(out, "The store is in format {NEWEST_FORMAT} already.");
    }
    let change = Change::new(Action::StoreUpgrade).with("format", NEWEST_FORMAT);
    let names = (session.apply(change, keystore.upgrade(out.meter("keys"))))
        .context("not every record is converted; put right what is wrong, and run this again")?
        .names;
    writeln!(
        out,
        "The store's {names} keys are in format {NEWEST_FORMAT}, which earlier releases refuse."
    )?;
    writeln!(out, "Take a new backup. Earlier backups and the recovery shares still open.")
}

/// Writes a backup into an empty store.
pub fn restore(session: &Session, from: &NamedBackup, out: &dyn Output) -> Result<()> {
    let (Config { store, state, .. }, backup) = (&session.config, &from.backup);
    session.block_on(Backup::check_vacant(store))?;
    session.create_state_folder()?;
    let (taken_at, has_bundle) = (backup.taken_at(), inheritance::show(backup, out)?);
    if !session.block_on(backup.is_a_move(store, state))? {
        let must_resume = inheritance::must_resume(session, has_bundle);
        let in_doubt = session.block_on(backup.start_afresh(session.hsms()?, must_resume))?;
        inheritance::show_doubts(&in_doubt, out)?;
    }
    let change = Change::new(Action::StoreRestore).with("backup", &from.name);
    let change = change.with("taken_at", taken_at).with("resumes", backup.awaits()?);
    session.apply(change, backup.restore(store))?;
    writeln!(out, "Restored the backup of {} to {store}.", date(taken_at))?;
    inheritance::show_awaited(backup, out)?;

    if !session.has_joined()? {
        let joining = Keystore::join(store, session.hsms()?, state);
        session.block_on(joining).context("this node could not join it (`kesbox init --join`)")?;
    }
    check(session, out)
}

/// Lists the findings, and fails with what to do about them.
pub(crate) fn expect_sound(survey: &Survey, out: &dyn Output) -> Result<()> {
    list_findings(survey, out)?;
    ensure!(
        survey.went_back.is_none(),
        "the store has gone back; put the right one back, or run `kesbox store accept`"
    );
    let count = |is: fn(&Finding) -> bool| survey.findings.iter().filter(|it| is(it)).count();
    let newer = count(|it| matches!(it, Finding::Damaged { fault: KeyError::Newer(_), .. }));
    ensure!(newer == 0, "{newer} of the store's records need a newer release of kesbox");
    let unsealed = count(|it| matches!(it, Finding::Unsealed { .. }));
    let refused = survey.findings.len() - unsealed;
    ensure!(
        refused == 0,
        "{refused} of the store's records are refused; `kesbox store mend` takes them from an \
         earlier backup, and `kesbox store accept` gives up those that are missing or behind"
    );
    ensure!(
        unsealed == 0,
        "{unsealed} keys are not sealed to the custodians; run `kesbox store mend`"
    );
    Ok(())
}

/// Such as "3 keys with 5 versions".
pub(crate) fn contents(survey: &Survey) -> String {
    format!("{} keys with {} versions", survey.names, survey.versions)
}

fn list_findings(survey: &Survey, out: &dyn Output) -> Result<()> {
    if let Some(why) = &survey.went_back {
        writeln!(out, "The store has gone back: {why}.")?;
    }
    survey.findings.iter().try_for_each(|finding| writeln!(out, "- {}", Inert(finding.to_string())))
}
