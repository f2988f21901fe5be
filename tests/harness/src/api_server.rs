//! The real `kube-apiserver`, with an etcd of its own.

use std::fs;

use reqwest::Method;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Client, Daemon, Etcd, Port, Protocol, tool};

pub struct ApiServer {
    server: Option<Daemon>,
    pub etcd: Etcd,
    /// It may do anything.
    pub client: Client,
    port: Port,
    folder: TempDir,
}

impl ApiServer {
    pub fn configured() -> Self {
        let (folder, key) = (TempDir::new().unwrap(), rcgen::KeyPair::generate().unwrap());
        fs::write(folder.path().join("accounts.key"), key.serialize_pem()).unwrap();
        fs::write(folder.path().join("accounts.pub"), key.public_key_pem()).unwrap();
        let (etcd, port) = (Etcd::cluster(1), Port::reserve());
        let admin = etcd
            .pki
            .issue(key, |it| it.distinguished_name.push(rcgen::DnType::CommonName, "admin"));
        let tls = etcd.pki.client_tls(Some(&admin), &rustls::version::TLS13);
        let client = Client::new(&format!("https://{}", port.address()), tls, Protocol::Http1);
        Self { server: None, etcd, client, port, folder }
    }

    /// Starts it anew, with further flags, and waits until it is ready.
    pub fn restart(&mut self, flags: &[&str]) {
        self.kill();
        let (own, etcd) = (self.etcd.pki.server(), &self.etcd);
        let mut command = tool("kube-apiserver");
        command.current_dir(&self.folder).args(flags).args([
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=127.1.0.0/24",
            "--service-account-issuer=https://127.0.0.1",
            "--service-account-key-file=accounts.pub",
            "--service-account-signing-key-file=accounts.key",
            "--disable-admission-plugins=ServiceAccount",
            "--authorization-mode=AlwaysAllow",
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

    pub fn kill(&mut self) {
        self.server = None;
    }

    /// Expects success, and no warning.
    #[track_caller]
    pub fn send(&self, method: Method, path: &str, body: &Value) {
        let response = self.client.request(method, path).json(body).send().unwrap();
        assert_eq!(response.headers().get("warning"), None);
        assert!(response.status().is_success(), "{}", response.text().unwrap());
    }
}
