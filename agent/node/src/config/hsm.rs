//! `hsm`: the wrapping keys, and the workers that reach them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use kesbox_keystore::MOST_HSMS;
use kesbox_keystore::hsm::{HsmSettings, KeyUri, Mechanism, Worker};
use serde::Deserialize;

use super::scalar::{Period, Scalar, Switch, duration};

#[derive(Deserialize, Clone)]
#[serde(deny_unknown_fields)]
pub(super) struct Section {
    key: Scalar<KeyUri>,
    module: Option<Scalar<PathBuf>>,
    pin_file: Option<Scalar<PathBuf>>,
    env: Option<BTreeMap<String, Scalar<String>>>,
    socket: Option<Scalar<PathBuf>>,
    mechanism: Option<Scalar<Mechanism>>,
    /// Never taken over by `next` or a standby, which may be a device that has no need of it.
    exportable: Option<Scalar<Switch>>,
    timeout: Option<Scalar<Period>>,
    sessions: Option<Scalar<usize>>,
    next: Option<Box<Section>>,
    standby: Option<Vec<Section>>,
}

/// The name of the setting behind an entry of [`Config::hsms`](super::Config::hsms).
pub fn setting_of(place: usize) -> String {
    place.checked_sub(1).map_or("hsm".into(), |standby| format!("hsm.standby[{standby}]"))
}

impl Section {
    /// `hsm` and its standbys, and `hsm.next`.
    pub(super) fn settings(
        mut self,
        base: &Path,
    ) -> Result<(Vec<HsmSettings>, Option<HsmSettings>)> {
        let (next, standbys) = (self.next.take(), self.standby.take().unwrap_or_default());
        ensure!(
            standbys.len() < MOST_HSMS,
            "hsm.standby: a store has at most {MOST_HSMS} HSMs in all, and this names {}",
            standbys.len() + 1
        );
        let mut all = vec![self.clone().one(base).context("hsm")?];
        for standby in standbys {
            let name = setting_of(all.len());
            let settings = standby.inheriting(self.clone()).one(base).context(name.clone())?;
            ensure!(
                !all.iter()
                    .any(|other| (&other.key, &other.worker) == (&settings.key, &settings.worker)),
                "{name} repeats a key and the way to it, so it would stand in for nothing"
            );
            all.push(settings);
        }
        let next = next.map(|next| next.inheriting(self).one(base).context("hsm.next"));
        Ok((all, next.transpose()?))
    }

    /// A new key is often in the same token, so what `next` or a standby leaves out is as in `hsm`.
    fn inheriting(self, current: Self) -> Self {
        let is_child = self.socket.is_none();
        Self {
            socket: self.socket.or(current.socket.filter(|_| self.module.is_none())),
            module: self.module.or(current.module.filter(|_| is_child)),
            pin_file: self.pin_file.or(current.pin_file.filter(|_| is_child)),
            env: self.env.or(current.env.filter(|_| is_child)),
            mechanism: self.mechanism.or(current.mechanism),
            timeout: self.timeout.or(current.timeout),
            sessions: self.sessions.or(current.sessions),
            ..self
        }
    }

    fn one(self, base: &Path) -> Result<HsmSettings> {
        ensure!(self.next.is_none(), "a store moves to one key at a time; remove the inner `next`");
        ensure!(self.standby.is_none(), "list every standby directly under `hsm`");
        let worker = match (self.socket, self.module, self.pin_file, self.env) {
            (Some(Scalar(socket)), None, None, None) => Worker::Socket(base.join(socket)),
            (None, Some(Scalar(module)), Some(Scalar(pin_file)), env) => Worker::Child {
                // A bare name is looked up in the system's module folders.
                module: if module.components().count() > 1 { base.join(module) } else { module },
                pin_file: base.join(pin_file),
                env: env.into_iter().flatten().map(|(name, Scalar(value))| (name, value)).collect(),
            },
            _ => bail!("set either `module` and `pin_file`, or only the `socket` of a worker"),
        };
        let defaults = HsmSettings::new(self.key.0, worker);
        let settings = HsmSettings {
            mechanism: self.mechanism.map_or(defaults.mechanism, Scalar::into_inner),
            is_exportable: self.exportable.is_some_and(|Scalar(Switch(is_on))| is_on),
            timeout: duration(self.timeout).unwrap_or(defaults.timeout),
            sessions: self.sessions.map_or(defaults.sessions, Scalar::into_inner),
            ..defaults
        };
        ensure!(!settings.timeout.is_zero(), "`timeout` must be more than zero");
        Ok(settings)
    }
}
