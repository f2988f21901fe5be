//! A token of the test's own, and handles to it.

use std::path::{Path, PathBuf};
use std::time::Instant;

use kesbox_harness::{FaultyHsm, PATIENCE, Run, Token, tool};
use kesbox_keystore::hsm::{Hsm, HsmError, HsmSettings, Worker};
use tempfile::TempDir;

pub const WORKER: &str = env!("CARGO_BIN_EXE_kesbox-test-worker");
pub const SECRET: &[u8] = &[0x5e; 64];

pub struct Rig {
    pub token: Token,
    pub settings: HsmSettings,
    pub state: TempDir,
}

impl Rig {
    pub fn new() -> Self {
        let token = Token::create();
        let env = [("SOFTHSM2_CONF".into(), token.conf().display().to_string())].into();
        let module = PathBuf::from("libsofthsm2.so");
        let worker = Worker::Child { module, pin_file: token.pin_file(), env };
        let mut settings = HsmSettings::new(Token::uri("wrap-1").parse().unwrap(), worker);
        settings.timeout = PATIENCE;
        Self { token, settings, state: TempDir::new().unwrap() }
    }

    /// Reaches the token through the fault module.
    pub fn faulty() -> (Self, FaultyHsm) {
        let (mut rig, faults) = (Self::new(), FaultyHsm::create());
        let (name, value) = faults.variable();
        rig.use_module(FaultyHsm::module(), name, value);
        (rig, faults)
    }

    pub fn use_module(&mut self, path: PathBuf, variable: &str, value: &Path) {
        let Worker::Child { module, env, .. } = &mut self.settings.worker else { unreachable!() };
        *module = path;
        env.insert(variable.into(), value.display().to_string());
    }

    pub fn with_mechanism(mut self, mechanism: &str) -> Self {
        self.settings.mechanism = mechanism.parse().unwrap();
        self
    }

    pub fn start(&self) -> Hsm {
        Hsm::start(self.settings.clone(), vec![WORKER.into()], self.state.path()).unwrap()
    }

    pub fn start_on(&self, uri: &str) -> Hsm {
        let settings = HsmSettings { key: uri.parse().unwrap(), ..self.settings.clone() };
        Hsm::start(settings, vec![WORKER.into()], self.state.path()).unwrap()
    }

    /// A handle as a server has it: with keys, and a canary set.
    pub async fn initialised(&self) -> Hsm {
        let hsm = self.start();
        hsm.create_or_adopt_keys().await.unwrap();
        hsm.set_canary(hsm.new_canary().await.unwrap());
        hsm
    }

    /// Runs OpenSC's tool on the token, as an operator would.
    pub fn pkcs11_tool(&self, arguments: &str) -> String {
        tool("pkcs11-tool")
            .env("SOFTHSM2_CONF", self.token.conf())
            .args(["--module", Token::MODULE, "--token-label", Token::LABEL, "--pin", Token::PIN])
            .args(arguments.split(' '))
            .succeeds()
    }
}

/// Checks the HSM until the outcome is the wanted one.
pub async fn check_until(hsm: &Hsm, wanted: impl Fn(&Result<(), HsmError>) -> bool) {
    let began = Instant::now();
    loop {
        let outcome = hsm.check().await;
        if wanted(&outcome) {
            return;
        }
        assert!(began.elapsed() < PATIENCE, "the HSM stays at {outcome:?}");
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
}

#[track_caller]
pub fn assert_says<T>(outcome: Result<T, HsmError>, words: &str) {
    let message = outcome.err().expect("it should have failed").to_string();
    assert!(message.contains(words), "{message}");
}
