//! The real `kube-apiserver`, with an etcd of its own.

use kesbox_harness::{ApiServer, Method, Reply, b64, unb64};

use super::*;

const SECRETS: &str = "/api/v1/namespaces/default/secrets";

struct Cluster(ApiServer);

impl Cluster {
    fn configured(site: &Site) -> Self {
        // The manual's timeout suits a machine that is not running other tests.
        let config = site.localised(&block("EncryptionConfiguration")).replace("3s}", "60s}");
        fs::write(site.path("encryption.yaml"), config).unwrap();
        Self(ApiServer::configured())
    }

    /// It has then forgotten every key, and has asked the plugin for its ID.
    fn restart(&mut self, site: &Site) {
        let config = site.path("encryption.yaml");
        self.0.restart(&[&format!("--encryption-provider-config={}", config.display())]);
    }

    fn create(&self, name: &str) {
        let secret = json!({"metadata": {"name": name}, "data": {"password": b64("hunter2")}});
        self.0.send(Method::POST, SECRETS, &secret);
    }

    fn read(&self, name: &str) -> Reply {
        self.0.client.get(&format!("{SECRETS}/{name}"))
    }

    /// Expects the Secret to open, and to lie in etcd under this version of the key.
    #[track_caller]
    fn has(&self, name: &str, version: u32) {
        assert_eq!(unb64(&self.read(name).json()["data"]["password"]), b"hunter2");
        let path = format!("/registry/secrets/default/{name}");
        let stored = self.0.etcd.ctl(&["get", "--print-value-only", &path]).succeeds();
        assert!(stored.starts_with("k8s:enc:kms:v2:kesbox:"), "{stored}");
        assert!(stored.contains(&format!("kesbox1:{KEY}:{version}:")), "{stored}");
        assert!(!stored.contains("hunter2"));
    }
}

/// The static Pod, and what it would run.
fn pod(site: &Site) -> (Value, Command) {
    let text = fs::read_to_string(repository().join("packaging/kms-plugin.yaml")).unwrap();
    let local: Value = serde_saphyr::from_str(&site.localised(&text)).unwrap();
    let (container, mut command) = (&local["spec"]["containers"][0], kesbox());
    let word = |value: &Value| value.as_str().unwrap().to_owned();
    command.args(container["command"].as_array().unwrap()[1..].iter().map(word));
    for variable in container["env"].as_array().unwrap() {
        command.env(word(&variable["name"]), word(&variable["value"]));
    }
    (serde_saphyr::from_str(&text).unwrap(), command)
}

#[test]
#[ignore = "needs conda-forge"]
fn secrets_survive_a_rotation_a_restore_restarts_and_the_loss_of_a_node() {
    let mut site = Site::running();
    let (mut cluster, plugin) = (Cluster::configured(&site), start(&mut site.unit()));
    cluster.restart(&site);
    for name in ["old", "rewritten"] {
        cluster.create(name);
        cluster.has(name, 1);
    }
    let (manifest, mut in_pod) = pod(&site);
    let check = "/api/v1/namespaces/kube-system/pods?dryRun=All&fieldValidation=Strict";
    cluster.0.send(Method::POST, check, &manifest);

    // The plugin is left running, and its node is gone when it is next asked.
    site.rotate(0);
    site.wait_until_all_encrypt_with("2");
    site.nodes[0].local(&["backup", "rotated"]).succeeds();
    site.nodes[0].kill();
    cluster.restart(&site);
    cluster.create("new");
    cluster.0.send(Method::PUT, &format!("{SECRETS}/rewritten"), &cluster.read("rewritten").json());
    let expected = [("old", 1), ("rewritten", 2), ("new", 2)];
    expected.iter().for_each(|(name, version)| cluster.has(name, *version));

    drop(plugin);
    cluster.0.kill();
    cluster.0.etcd.kill_all();
    site.restore("rotated");
    cluster.0.etcd.start_all();
    let _plugin = start(&mut in_pod);
    cluster.restart(&site);
    expected.iter().for_each(|(name, version)| cluster.has(name, *version));
}
