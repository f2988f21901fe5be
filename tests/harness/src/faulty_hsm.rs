//! Controls the module in `tests/fault-module`, which adds latency and faults to SoftHSM2.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use kesbox_fault_module::{CALLS_FILE, FAULTS_FILE, FOLDER_VARIABLE};
pub use kesbox_fault_module::{Call, Fault, Faults, Gcm};
use tempfile::TempDir;

use crate::{Node, build_folder};

/// ```no_run
/// # use kesbox_harness::{Call, Fault, FaultyHsm, Node};
/// let mut node = Node::configured();
/// let hsm = FaultyHsm::attach(&mut node);
/// node.init().start();
/// hsm.change(|faults| faults.latency = std::time::Duration::from_millis(150));
/// hsm.fail(Fault::Hang);
/// hsm.recover();
/// let unwraps_and_checks = hsm.count(Call::Decrypt);
/// ```
pub struct FaultyHsm {
    folder: TempDir,
    faults: Mutex<Faults>,
}

impl FaultyHsm {
    /// Starts out with no fault.
    pub fn create() -> Self {
        let hsm = Self { folder: TempDir::new().unwrap(), faults: Mutex::default() };
        fs::write(hsm.folder.path().join(CALLS_FILE), "").unwrap();
        hsm
    }

    pub fn attach(node: &mut Node) -> Self {
        let hsm = Self::create();
        hsm.share_with(node);
        hsm
    }

    /// Makes a node reach its token through this module.
    pub fn share_with(&self, node: &mut Node) {
        let (name, value) = self.variable();
        node.set("hsm.module", Self::module().to_str().unwrap()).env(name, value);
    }

    /// Cargo builds it because this crate depends on it.
    pub fn module() -> PathBuf {
        build_folder().join("deps/libkesbox_fault_module.so")
    }

    /// What a process that loads the module needs in its environment.
    pub fn variable(&self) -> (&'static str, &Path) {
        (FOLDER_VARIABLE, self.folder.path())
    }

    /// Takes effect from the next call, in every process.
    pub fn change(&self, change: impl FnOnce(&mut Faults)) {
        let mut faults = self.faults.lock().unwrap();
        change(&mut faults);
        let draft = self.folder.path().join("draft");
        fs::write(&draft, serde_json::to_vec(&*faults).unwrap()).unwrap();
        fs::rename(draft, self.folder.path().join(FAULTS_FILE)).unwrap();
    }

    pub fn fail(&self, fault: Fault) {
        self.change(|faults| (faults.fault, faults.only) = (Some(fault), None));
    }

    pub fn fail_only(&self, call: Call, fault: Fault) {
        self.change(|faults| (faults.fault, faults.only) = (Some(fault), Some(call)));
    }

    pub fn recover(&self) {
        self.change(|faults| (faults.fault, faults.impostor) = (None, None));
    }

    /// How many such calls have begun, in all processes.
    pub fn count(&self, call: Call) -> usize {
        let calls = fs::read(self.folder.path().join(CALLS_FILE)).unwrap();
        calls.iter().filter(|&&byte| byte == call as u8).count()
    }
}
