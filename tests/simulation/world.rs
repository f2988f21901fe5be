//! Machines that share a store, and the time that passes for them.
//!
//! Each node has a runtime of its own. To pause a node is to leave its runtime alone while the
//! clock goes on, as for a suspended machine, and to kill it is to drop the runtime.

use std::fs::{self, File};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use kesbox_keystore::simulation::{self, FakeStore, Hardware};
use kesbox_keystore::{Keystore, Moment};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::{Builder, LocalOptions, LocalRuntime};

use super::calls::{Ask, Event};
use super::signers::{Release, trust_file};
use super::{ADMIN, APPS, LEASE, SECOND};
use crate::config::Config;
use crate::gate::Gate;
use crate::hsms::start_hsm;
use crate::{Node, background};

const STEP: Duration = Duration::from_millis(20);

pub struct World {
    pub store: FakeStore,
    pub machines: Vec<Machine>,
    /// Every call so far, in the order of their starts.
    pub events: Vec<Rc<Event>>,
    /// The length that the gates take the lease to have.
    pub lease_at_gate: Duration,
}

pub struct Machine {
    pub hardware: Hardware,
    pub process: Option<Process>,
    pub is_paused: bool,
    config: Config,
    _folder: TempDir,
}

pub struct Process {
    pub runtime: LocalRuntime,
    pub gate: Rc<Gate>,
    pub node: Arc<Node>,
}

impl World {
    /// Nodes that serve version 1, under which both applications may use every key.
    pub fn running(nodes: usize) -> Self {
        Self::with_lease_at_gate(nodes, LEASE)
    }

    pub fn with_lease_at_gate(nodes: usize, lease_at_gate: Duration) -> Self {
        Self::new(nodes, lease_at_gate, &json!([]))
    }

    pub fn with_standby(nodes: usize) -> Self {
        Self::new(nodes, LEASE, &json!([{"key": "pkcs11:token=unused;object=standby"}]))
    }

    fn new(nodes: usize, lease_at_gate: Duration, standbys: &Value) -> Self {
        simulation::advance(1000 * SECOND);
        let store = FakeStore::default();
        let machines =
            (0..nodes).map(|index| Machine::new(&store, index == 0, index + 1 < nodes, standbys));
        let mut world =
            Self { machines: machines.collect(), store, events: Vec::new(), lease_at_gate };
        (0..nodes).for_each(|node| world.start(node));
        world.done(0, ADMIN, Ask::push(Release::new(1, &APPS)));
        world.pass(SECOND);
        world
    }

    pub fn start(&mut self, index: usize) {
        let machine = &mut self.machines[index];
        machine.hardware.plug_in();
        let runtime = paused_runtime();
        let node = Arc::new(runtime.block_on(Node::open(&machine.config)).unwrap());
        node.rule_source.lease.set_length(self.lease_at_gate);
        runtime.block_on(async { drop(background::follow_rules(&node)) });
        let keystore = node.keystore.clone();
        runtime.spawn_local(async move { keystore.keep_copies().await });
        let gate = Gate::all_of(&node).remove(0).into();
        (machine.process, machine.is_paused) = (Some(Process { runtime, gate, node }), false);
    }

    pub fn kill(&mut self, index: usize) {
        self.machines[index].kill();
        self.events.iter().filter(|event| event.node == index).for_each(|event| event.cut_short());
    }

    pub fn node(&self, index: usize) -> &Node {
        &self.machines[index].process.as_ref().expect("it is running").node
    }

    pub fn pass(&mut self, time: Duration) {
        (0..time.div_duration_f64(STEP).ceil() as u64).for_each(|_| self.step());
    }

    /// Returns how long it took.
    #[track_caller]
    pub fn pass_until(&mut self, mut is_over: impl FnMut(&mut Self) -> bool) -> Duration {
        let began = Moment::now();
        while !is_over(self) {
            assert!(began.elapsed() < 60 * SECOND, "it did not happen within a minute");
            self.step();
        }
        began.elapsed()
    }

    fn step(&mut self) {
        simulation::advance(STEP);
        let awake = self.machines.iter().filter(|machine| !machine.is_paused);
        for Process { runtime, node, .. } in awake.flat_map(|machine| &machine.process) {
            runtime.block_on(async { tokio::time::sleep(STEP).await });
            // The audit log is real, and its disk must take no simulated time.
            while !node.audit.changes().is_idle() {
                std::thread::sleep(Duration::from_micros(100));
            }
        }
    }
}

impl Machine {
    fn new(store: &FakeStore, is_first: bool, trusts_new_key: bool, standbys: &Value) -> Self {
        let folder = TempDir::new().unwrap();
        let own = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
        let config = json!({
            "admin": {"identity": ADMIN},
            "tls": {"key": "tls.key", "cert": "tls.crt", "auth": "off"},
            "hsm": {"socket": "unused", "key": "pkcs11:token=unused;object=unused", "standby": standbys},
            "keystore": {"etcd": {"endpoints": ["unused"]}},
            "cache": {"expiry": {"any": format!("{LEASE:?}")}},
            "bundles": {"fleet": "prod", "trust": "trust.json"},
        });
        for (name, content) in [
            ("config.yml", config.to_string()),
            ("tls.key", own.signing_key.serialize_pem()),
            ("tls.crt", own.cert.pem()),
            ("trust.json", trust_file(trusts_new_key)),
        ] {
            fs::write(folder.path().join(name), content).unwrap();
        }
        let config = Config::load(&folder.path().join("config.yml")).unwrap();

        let hardware = Hardware { store: store.by_another_cable(), ..Hardware::default() };
        hardware.plug_in();
        let hsm = start_hsm(&config.hsms[0], &config.state).unwrap();
        let joined = paused_runtime().block_on(async {
            match is_first {
                true => Keystore::init(&config.store, &hsm, None, &config.state).await,
                false => Keystore::join(&config.store, vec![hsm], &config.state).await,
            }
        });
        joined.unwrap();
        Self { hardware, process: None, is_paused: false, config, _folder: folder }
    }

    fn kill(&mut self) {
        if self.process.take().is_some() {
            // The audit log's thread lets go of the folder once it has written what it holds.
            File::open(&self.config.state).unwrap().lock().unwrap();
        }
    }
}

fn paused_runtime() -> LocalRuntime {
    let mut builder = Builder::new_current_thread();
    builder.enable_time().start_paused(true).build_local(LocalOptions::default()).unwrap()
}
