//! Rereading the configuration and its TLS files, on SIGHUP and when they change.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use sd_notify::NotifyState;
use tokio::signal::unix::Signal;

use super::background;
use super::node::{Node, Settings};
use crate::artifacts::copy_place;
use crate::config::{Config, Overrides};
use kesbox_base::console;

const POLL: Duration = Duration::from_secs(1);

pub struct Reloader {
    path: PathBuf,
    flags: Overrides,
    /// The files of the latest attempt, as they were before it read them.
    watched: Vec<(PathBuf, Stamp)>,
}

/// Enough to notice a write, a rename or a swapped symbolic link; for a folder, to any file in it.
type Stamp = Vec<[i64; 4]>;

impl Reloader {
    pub fn first_load(path: &Path, flags: Overrides) -> Result<(Self, Config)> {
        let watched = vec![(path.to_owned(), Stamp::new())];
        let mut reloader = Self { path: path.to_owned(), flags, watched };
        let config = reloader.read()?;
        Ok((reloader, config))
    }

    /// Never returns.
    pub async fn run(mut self, node: &Arc<Node>, started_with: Config, mut hangup: Signal) {
        loop {
            let is_asked = tokio::select! {
                _ = hangup.recv() => true,
                () = self.changed() => false,
            };
            if is_asked && let Ok(now) = NotifyState::monotonic_usec_now() {
                let _ = sd_notify::notify(&[NotifyState::Reloading, now]);
            }
            let fault = self.reload(node, &started_with).await.err().map(|e| format!("{e:#}"));
            let earlier = std::mem::replace(&mut *node.reload_fault.lock(), fault.clone());
            match fault {
                None => tracing::info!("configuration reloaded"),
                Some(_) if fault == earlier && !is_asked => {}
                Some(fault) => tracing::error!("reload failed, keeping the old settings: {fault}"),
            }
            if is_asked {
                let _ = sd_notify::notify(&[NotifyState::Ready]);
            }
        }
    }

    /// Waits for a change and then for a pause, since half a file may parse without its `deny`.
    async fn changed(&self) {
        let loaded: Vec<_> = self.watched.iter().map(|(_, stamp)| stamp.clone()).collect();
        let mut previous = loaded.clone();
        loop {
            tokio::time::sleep(POLL).await;
            let now: Vec<_> = self.watched.iter().map(|(path, _)| stamp(path)).collect();
            if now != loaded && now == previous {
                return;
            }
            previous = now;
        }
    }

    fn read(&mut self) -> Result<Config> {
        // If this fails, it may be for one of these files, so they stay watched.
        self.watched.iter_mut().for_each(|(path, last)| *last = stamp(path));
        let config = Config::load(&self.path)?.overridden(&self.flags);
        let tls = config.tls()?;
        let paths = [self.path.clone(), tls.key, tls.cert].into_iter().chain(tls.client_ca);
        let stamped = |path: PathBuf| {
            let known = self.watched.iter().find(|(known, _)| *known == path);
            known.cloned().unwrap_or_else(|| (path.clone(), stamp(&path)))
        };
        self.watched = paths.chain(config.store_files.clone()).map(stamped).collect();
        Ok(config)
    }

    /// The files are checked, and a change of access is logged, before anything is replaced.
    async fn reload(&mut self, node: &Arc<Node>, started_with: &Config) -> Result<()> {
        let config = self.read()?;
        let settings = Settings::load(&config)?;
        let plan = node.rule_source.plan(&config)?;
        let change = config.as_change(settings.acceptor.authorities.as_deref())?;
        let replace = async {
            node.keystore.renew_tls(&config.store).await?;
            node.hsms.replace(&config)?;
            node.keystore.set_hsms(node.hsms.handles());
            node.rule_source.apply(plan).await?;
            node.settings.swap(settings.into()).acceptor.retire();
            Ok(())
        };
        // The files may take access away, so they count as changed until the log has room.
        let try_again = |_: &_| self.watched.iter_mut().for_each(|(_, stamp)| stamp.clear());
        node.audit.changes().configure(change, replace).await.inspect_err(try_again)??;

        node.keystore.set_cache(config.cache);
        node.keystore.set_copy(config.backup.as_ref().map(copy_place));
        node.rule_source.lease.set_length(config.cache.lease());
        console::set_levels(config.log.error, config.log.audit);
        for (setting, is_same) in [
            ("address", config.address == started_with.address),
            ("state", config.state == started_with.state),
            ("keystore", config.store.to_string() == started_with.store.to_string()),
            ("audit", config.audit == started_with.audit),
        ] {
            if !is_same {
                tracing::warn!("the new `{setting}` takes effect at the next start");
            }
        }
        background::apply(node, &config).await;
        Ok(())
    }
}

fn stamp(path: &Path) -> Stamp {
    let entries = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let files = entries.chain([path.to_owned()]).filter_map(|path| path.metadata().ok());
    files
        .map(|file| [file.ino() as i64, file.size() as i64, file.ctime(), file.ctime_nsec()])
        .collect()
}
