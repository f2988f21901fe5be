//! An operator's desk: a folder of settings, two signers, three custodians, and the commands.

use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use kesbox_harness::{
    Bundle, Client, Credentials, DataKey, Fleet, Pki, Protocol, Run, Signer, eventually, kesbox,
    repository,
};
use kesbox_keystore::recovery::Custodian;
use serde_json::{Value, json};

use super::build::write;
use super::{run_slowly, wait_long};

/// What an appliance's console shows.
#[derive(Clone, Debug, Default)]
pub struct Notice {
    /// Such as `kesbox image 1: waiting for …`.
    pub headline: String,
    pub fingerprint: String,
    pub code: Option<String>,
}

pub struct Site {
    pub fleet: Fleet,
    pub pki: Pki,
    /// The root identity too.
    pub operator: Credentials,
    /// `appliance.yaml` and `config.yaml`, written out before each use.
    pub sheet: Value,
    pub config: Value,
    /// Of the appliance that it is talking to.
    pub name: &'static str,
    pub notice: Notice,
    agent: SocketAddr,
    gateway: SocketAddr,
}

impl Notice {
    pub(super) fn first_in(console: &str) -> Option<Self> {
        let console = console.replace('\r', "");
        let (notice, _) = console[console.find("kesbox image ")?..].split_once("\n\n")?;
        let field = |name| {
            notice
                .lines()
                .find_map(|line| line.trim().strip_prefix(name))
                .map(|v| v.trim().to_owned())
        };
        let headline = notice.lines().next()?.to_owned();
        Some(Self { headline, fingerprint: field("Fingerprint")?, code: field("Code") })
    }
}

impl Site {
    /// For a container, which has the appliance's own ports on loopback.
    pub fn for_container(notice: Notice) -> Self {
        let [agent, gateway] = [7373, 7374].map(|port| SocketAddr::from(([127, 0, 0, 1], port)));
        let mut site = Self::new(notice, agent, gateway);
        site.config["address"] = json!(agent);
        site
    }

    /// The example settings, filled in.
    pub fn new(notice: Notice, agent: SocketAddr, gateway: SocketAddr) -> Self {
        let example = |name| {
            let text = fs::read_to_string(repository().join("image/example-settings").join(name));
            serde_saphyr::from_str::<Value>(&text.unwrap()).unwrap()
        };
        let (fleet, pki) = (Fleet::create(), Pki::create());
        let (operator, server) = (pki.client(), pki.server());
        let custodians = [1, 2, 3].map(|number| {
            let (private, public) = Custodian::generate();
            write(&fleet.path(format!("custodian-{number}.key")), &*private);
            public.to_string()
        });
        let (mut sheet, mut config) = (example("appliance.yaml"), example("config.yaml"));
        sheet["operators"] = json!([operator.identity]);
        sheet["recovery"]["custodians"] = json!(custodians);
        sheet["confirm_within"] = json!("5m");
        config["admin"]["identity"] = json!(operator.identity);
        config["hsm"]["timeout"] = json!("30s");

        let site =
            Self { fleet, pki, operator, sheet, config, name: "kms-1", notice, agent, gateway };
        site.put("ca.crt", fs::read(site.pki.ca_file()).unwrap());
        site.use_certificate(&server);
        site
    }

    /// Writes a file into the folder of settings.
    pub fn put(&self, path: &str, content: impl AsRef<[u8]>) {
        write(&self.fleet.path("settings").join(path), content);
    }

    pub fn remove(&self, path: &str) {
        fs::remove_file(self.fleet.path("settings").join(path)).unwrap();
    }

    pub fn use_certificate(&self, server: &Credentials) {
        self.put("server.crt", fs::read(&server.cert_file).unwrap());
        self.put("secrets/server.key", fs::read(&server.key_file).unwrap());
    }

    /// `kesbox appliance ARGUMENTS` as the operator, in the fleet's folder.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = kesbox();
        command.arg("appliance").args(arguments).current_dir(self.fleet.path(""));
        command.env("KESBOX_APPLIANCE", self.gateway.to_string());
        command.env("KESBOX_FINGERPRINT", &self.notice.fingerprint);
        command.envs(self.notice.code.iter().map(|code| ("KESBOX_CODE", code)));
        command.env("MINIO_KES_API_KEY", self.operator.api_key());
        command
    }

    /// Packs and signs the settings as they now are. The store's shares land in the fleet's
    /// `recovery-shares`.
    pub fn enrol(&self, flags: &[&str]) -> Command {
        self.enrol_with(&self.signed(self.pack_same_version()), flags)
    }

    pub fn enrol_with(&self, settings: &Bundle, flags: &[&str]) -> Command {
        let mut command = self.command(&["enrol", "--name", self.name]);
        command.arg(&settings.file).args(flags);
        command
    }

    /// Enrols, and pushes a first policy bundle, in which the operator is root.
    pub fn enrol_and_serve(&self, flags: &[&str]) {
        self.wait_for_status("the gateway answers", |_| true);
        run_slowly(&mut self.enrol(flags)).success();
        self.push_policies(1);
    }

    pub fn push_policies(&self, version: u64) {
        self.push(&self.fleet.release(version, &self.operator.identity, json!({})));
    }

    /// Lets the store serve whose recovery or restore has `printed` this.
    pub fn resume(&self, printed: &str) {
        let bundle = self.fleet.resume(printed, 1000, &self.operator.identity, json!({}));
        eventually("the agent listens", || TcpStream::connect(self.agent).is_ok());
        self.push(&bundle);
    }

    fn push(&self, bundle: &Bundle) {
        let mut push = kesbox();
        push.args(["bundle", "push", "--server", &self.agent.to_string(), "--ca"])
            .arg(self.pki.ca_file());
        push.env("MINIO_KES_CERT_FILE", &self.operator.cert_file);
        push.env("MINIO_KES_KEY_FILE", &self.operator.key_file).arg(&bundle.file).succeeds();
        self.wait_until_ready();
    }

    /// Packs the settings, unsigned, under the next version.
    pub fn pack_settings(&mut self) -> Bundle {
        self.sheet["version"] = json!(self.sheet["version"].as_u64().unwrap() + 1);
        self.pack_same_version()
    }

    pub fn pack_same_version(&self) -> Bundle {
        self.write_settings();
        let key = self.status()["sealing_key"].as_str().unwrap().to_owned();
        self.pack(&["settings", "settings", "--seal-to", &key])
    }

    pub fn pack_update(&self, files: &Path) -> Bundle {
        self.pack(&["update", files.to_str().unwrap(), "--fleet", Fleet::NAME])
    }

    pub fn signed(&self, bundle: Bundle) -> Bundle {
        self.sign(&self.fleet.primary, &bundle).succeeds();
        self.sign(&self.fleet.secondary, &bundle).succeeds();
        bundle
    }

    /// `bundle sign`, by someone who has read the appliance's console.
    pub fn sign(&self, signer: &Signer, bundle: &Bundle) -> Command {
        let mut command = self.fleet.sign(signer, bundle);
        command.env("KESBOX_FINGERPRINT", &self.notice.fingerprint);
        command
    }

    pub fn apply(&self, bundle: &Bundle) -> Command {
        self.command(&["apply", bundle.file.to_str().unwrap()])
    }

    /// Packs, signs and applies the settings as they now are.
    pub fn apply_settings(&mut self) -> Command {
        let bundle = self.pack_settings();
        self.apply(&self.signed(bundle))
    }

    pub fn update(&self, bundle: &Bundle, files: &Path) -> Command {
        self.command(&["update", bundle.file.to_str().unwrap(), files.to_str().unwrap()])
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&self.command(&["status", "--json"]).run().stdout).unwrap()
    }

    #[track_caller]
    pub fn wait_for_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        wait_long(what, || {
            let printed = self.command(&["status", "--json"]).run().stdout;
            serde_json::from_str(&printed).ok().filter(&holds)
        })
    }

    #[track_caller]
    pub fn wait_until_ready(&self) -> Value {
        self.wait_for_status("the agent is ready", |status| status["agent"] == "ready")
    }

    /// A client of the key server, as root.
    pub fn client(&self) -> Client {
        let tls = self.pki.client_tls(Some(&self.operator), &rustls::version::TLS13);
        Client::new(&self.url(), tls, Protocol::Http1)
    }

    pub fn new_key(&self, name: &str) -> DataKey {
        self.client().create_key(name);
        self.client().generate(name, b"")
    }

    #[track_caller]
    pub fn assert_decrypts(&self, name: &str, data_key: &DataKey) {
        let reply = self.client().decrypt(name, &data_key.ciphertext, b"");
        assert_eq!(reply.ok().bytes("plaintext"), data_key.plaintext);
    }

    /// The audit log's changes that pass a filter of `audit show`: each intent, then its outcome.
    pub fn changes(&self, filter: &[&str]) -> Vec<Value> {
        self.command(&["audit-export", "-o", "whole.zst"]).succeeds();
        let export = self.fleet.path("whole.zst");
        let shown = kesbox()
            .args(["audit", "show", "--json", "--changes"])
            .args(filter)
            .arg(&export)
            .succeeds();
        fs::remove_file(export).unwrap();
        shown.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// What the audit log says became of each image, such as `update-rollback 2`.
    pub fn fates_of_images(&self) -> Vec<String> {
        let fate = |change: Value| {
            Some(format!("{} {}", change["action"].as_str()?, change["details"]["image"].as_u64()?))
        };
        self.changes(&[]).into_iter().filter_map(fate).collect()
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.agent)
    }

    /// The private key of custodian 1, 2 or 3.
    pub fn custodian(&self, number: u8) -> PathBuf {
        self.fleet.path(format!("custodian-{number}.key"))
    }

    pub fn write_settings(&self) {
        self.put("appliance.yaml", self.sheet.to_string());
        self.put("config.yaml", self.config.to_string());
        self.put("trust.json", fs::read(self.fleet.trust_file()).unwrap());
    }

    pub fn pack(&self, arguments: &[&str]) -> Bundle {
        let file = tempfile::tempdir_in(self.fleet.path("")).unwrap().keep().join("bundle.tar.gz");
        let mut pack = self.command(&["pack"]);
        pack.args(arguments).args(["--author", "ann", "--ticket", "OPS-1", "--out"]).arg(&file);
        Bundle { digest: pack.succeeds().trim().to_owned(), file }
    }
}
