//! The real `kube-apiserver`, with an etcd of its own.

use kesbox_harness::{Client, Method, Port, Protocol, Reply, b64, tool, unb64};

use super::*;

const SECRETS: &str = "/api/v1/namespaces/default/secrets";

struct Cluster {
    server: Option<Daemon>,
    etcd: Etcd,
    client: Client,
    port: Port,
}

impl Cluster {
    fn configured(site: &Site) -> Self {
        // The manual's timeout suits a machine that is not running other tests.
        let config = site.localised(&block("EncryptionConfiguration")).replace("3s}", "60s}");
        fs::write(site.path("encryption.yaml"), config).unwrap();
        let key = rcgen::KeyPair::generate().unwrap();
        fs::write(site.path("accounts.key"), key.serialize_pem()).unwrap();
        fs::write(site.path("accounts.pub"), key.public_key_pem()).unwrap();
        let (etcd, port) = (Etcd::cluster(1), Port::reserve());
        let admin = etcd
            .pki
            .issue(key, |it| it.distinguished_name.push(rcgen::DnType::CommonName, "admin"));
        let tls = etcd.pki.client_tls(Some(&admin), &rustls::version::TLS13);
        let client = Client::new(&format!("https://{}", port.address()), tls, Protocol::Http1);
        Self { server: None, etcd, client, port }
    }

    /// It has then forgotten every key, and has asked the plugin for its ID.
    fn restart(&mut self, site: &Site) {
        self.server = None;
        let (own, etcd) = (self.etcd.pki.server(), &self.etcd);
        let mut command = tool("kube-apiserver");
        command.current_dir(&site.folder).args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.1.0.0/24",
            "--service-account-issuer=https://127.0.0.1",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=ServiceAccount",
            "--authorization-mode=AlwaysAllow",
            "--encryption-provider-config=encryption.yaml",
            &format!("--secure-port={}", self.port.address().port()),
            &format!("--etcd-servers={}", etcd.endpoints()[0]),
        ]);
        for (flag, file) in [
            ("--tls-cert-file", &own.cert_file),
            ("--tls-private-key-file", &own.key_file),
            ("--client-ca-file", &etcd.pki.ca_file()),
            ("--etcd-cafile", &etcd.pki.ca_file()),
            ("--etcd-certfile", &etcd.client.cert_file),
            ("--etcd-keyfile", &etcd.client.key_file),
        ] {
            command.arg(flag).arg(file);
        }
        let is_there =
            |path| self.client.try_send(Method::GET, path, "").is_ok_and(|it| it.status == 200);
        let needed = ["/readyz", "/api/v1/namespaces/default", "/api/v1/namespaces/kube-system"];
        let server = self.server.insert(Daemon::start(&mut command));
        server.wait_for("it is ready", |_| needed.into_iter().all(is_there).then_some(()));
    }

    #[track_caller]
    fn send(&self, method: Method, path: &str, body: &Value) {
        let response = self.client.request(method, path).json(body).send().unwrap();
        assert!(response.status().is_success(), "{}", response.text().unwrap());
    }

    fn create(&self, name: &str) {
        let secret = json!({"metadata": {"name": name}, "data": {"password": b64("hunter2")}});
        self.send(Method::POST, SECRETS, &secret);
    }

    fn read(&self, name: &str) -> Reply {
        self.client.get(&format!("{SECRETS}/{name}"))
    }

    /// Expects the Secret to open, and to lie in etcd under this version of the key.
    #[track_caller]
    fn has(&self, name: &str, version: u32) {
        assert_eq!(unb64(&self.read(name).json()["data"]["password"]), b"hunter2");
        let path = format!("/registry/secrets/default/{name}");
        let stored = self.etcd.ctl(&["get", "--print-value-only", &path]).succeeds();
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
    cluster.send(Method::POST, check, &manifest);

    // The plugin is left running, and its node is gone when it is next asked.
    site.rotate(0);
    site.wait_until_all_encrypt_with("2");
    site.nodes[0].local(&["backup", "rotated"]).succeeds();
    site.nodes[0].kill();
    cluster.restart(&site);
    cluster.create("new");
    cluster.send(Method::PUT, &format!("{SECRETS}/rewritten"), &cluster.read("rewritten").json());
    let expected = [("old", 1), ("rewritten", 2), ("new", 2)];
    expected.iter().for_each(|(name, version)| cluster.has(name, *version));

    drop(plugin);
    cluster.server = None;
    cluster.etcd.kill_all();
    site.restore("rotated");
    cluster.etcd.start_all();
    let _plugin = start(&mut in_pod);
    cluster.restart(&site);
    expected.iter().for_each(|(name, version)| cluster.has(name, *version));
}
