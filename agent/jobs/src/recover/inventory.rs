//! Opening every seal of a copy, to learn what it would give back.

use anyhow::{Result, ensure};
use kesbox_base::inert::Inert;
use kesbox_keystore::{Opened, Progress, Unsealed, Version};

use crate::Output;

#[derive(Default)]
pub struct Inventory {
    /// Names with at least one version, deleted ones included.
    pub keys: usize,
    pub versions: usize,
    /// What the copy should hold and cannot give back.
    pub faults: Vec<String>,
}

impl Inventory {
    pub fn of(copy: &Unsealed, progress: impl Fn(Progress)) -> Result<Self> {
        Self::visiting(copy, progress, |_, _| Ok(()))
    }

    pub fn show(&self, taken: &str, out: &dyn Output) -> Result<()> {
        let Self { keys, versions, faults } = self;
        faults.iter().try_for_each(|fault| writeln!(out, "- {}", Inert(fault)))?;
        writeln!(
            out,
            "Opened {keys} keys with {versions} versions, deleted ones included, in the copy of {taken}."
        )
    }

    pub fn expect_complete(&self) -> Result<()> {
        let count = self.faults.len();
        ensure!(count == 0, "{count} of the store's records cannot be recovered from this copy");
        Ok(())
    }

    /// Also hands each name's versions, oldest first, to `visit`.
    pub(super) fn visiting(
        copy: &Unsealed,
        progress: impl Fn(Progress),
        mut visit: impl FnMut(&str, &[Version]) -> Result<()>,
    ) -> Result<Self> {
        let mut inventory = Self { faults: copy.faults()?, ..Self::default() };
        for (done, name) in copy.names().enumerate() {
            let name = &name?;
            progress(Progress { done, total: copy.name_count() });
            match copy.versions(name) {
                Ok(Opened { versions, faults }) => {
                    inventory.faults.extend(faults.iter().map(ToString::to_string));
                    inventory.keys += usize::from(!versions.is_empty());
                    inventory.versions += versions.len();
                    visit(name, &versions)?;
                }
                Err(fault) => inventory.faults.push(fault.to_string()),
            }
        }
        Ok(inventory)
    }
}
