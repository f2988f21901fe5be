//! Two signers, their trust file and an artifact store: all it takes to run nodes in signed mode.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Minio, Node, Run, Signer, kesbox};

/// ```no_run
/// # use kesbox_harness::{Fleet, Node};
/// let (fleet, mut node) = (Fleet::create(), Node::configured());
/// let app = node.pki.client();
/// let policies = serde_json::json!({"app": {"allow": ["/v1/key/*/app-*"], "identities": [app.identity]}});
/// fleet.release(1, &node.root.identity, policies);
/// fleet.attach(&mut node).init().start();
/// ```
pub struct Fleet {
    pub primary: Signer,
    pub secondary: Signer,
    /// The artifact store's address: the folder `path("artifacts")` unless MinIO is used.
    pub store: String,
    folder: TempDir,
    environment: Vec<(&'static str, String)>,
}

/// A bundle file that `bundle build` wrote.
#[derive(Clone)]
pub struct Bundle {
    pub file: PathBuf,
    pub digest: String,
}

impl Fleet {
    pub const NAME: &str = "prod";
    pub const PRIMARY: &str = "policy-bundle-primary";
    pub const SECONDARY: &str = "policy-bundle-secondary";

    /// Ann is the primary with an Ed25519 token, and Bob the secondary with a P-256 one.
    pub fn create() -> Self {
        Self::of(
            Signer::with_token(Self::PRIMARY, "ann", "ed25519"),
            Signer::with_token(Self::SECONDARY, "bob", "p256"),
        )
    }

    pub fn of(primary: Signer, secondary: Signer) -> Self {
        let folder = TempDir::new().unwrap();
        let store = folder.path().join("artifacts").display().to_string();
        fs::create_dir(&store).unwrap();
        let fleet = Self { primary, secondary, store, folder, environment: Vec::new() };
        fleet.trust(&fleet.primary).arg(fleet.secondary.file()).succeeds();
        fleet
    }

    /// Makes a bucket the artifact store.
    pub fn use_minio(&mut self, minio: &Minio) -> &mut Self {
        minio.make_bucket("artifacts");
        self.store = "s3://artifacts/kesbox".into();
        self.environment = vec![
            ("AWS_ENDPOINT_URL", minio.url()),
            ("AWS_ACCESS_KEY_ID", Minio::ACCESS_KEY.into()),
            ("AWS_SECRET_ACCESS_KEY", Minio::SECRET_KEY.into()),
        ];
        self
    }

    /// Configures a node to poll this fleet's store, and to read its very trust file.
    pub fn attach<'a>(&self, node: &'a mut Node) -> &'a mut Node {
        for (name, value) in &self.environment {
            node.env(name, value);
        }
        let (trust, store) = (self.trust_file(), &self.store);
        node.set(
            "bundles",
            json!({"fleet": Self::NAME, "trust": trust, "store": store, "poll": "100ms"}),
        )
    }

    /// Builds, signs twice and publishes. `policies` maps names to `{allow, deny, identities}`.
    pub fn release(&self, version: u64, root: &str, policies: Value) -> Bundle {
        let bundle = self.signed(&Self::manifest(version, root), policies);
        self.publish(&bundle).succeeds();
        bundle
    }

    /// [`Fleet::release`] for the store whose recovery or restore has `printed` this.
    pub fn resume(&self, printed: &str, version: u64, root: &str, policies: Value) -> Bundle {
        let bundle = self.signed(&Self::resuming(printed, version, root), policies);
        self.publish(&bundle).succeeds();
        bundle
    }

    #[track_caller]
    pub fn resuming(printed: &str, version: u64, root: &str) -> Value {
        let id = printed.lines().find_map(|line| line.strip_prefix("resumes: ")).expect(printed);
        let mut manifest = Self::manifest(version, root);
        manifest["resumes"] = serde_json::from_str(id).unwrap();
        manifest
    }

    /// A manifest to pass on, as it is or changed.
    pub fn manifest(version: u64, root: &str) -> Value {
        json!({
            "fleet": Self::NAME,
            "version": version,
            "created_at": "2026-05-27T09:00:00Z",
            "author": "ann",
            "ticket": format!("SEC-{version}"),
            "root": root,
        })
    }

    /// Builds a bundle, and has both signers sign it.
    pub fn signed(&self, manifest: &Value, policies: Value) -> Bundle {
        let bundle = self.build(manifest, policies);
        self.sign(&self.primary, &bundle).succeeds();
        self.sign(&self.secondary, &bundle).succeeds();
        bundle
    }

    /// Builds an unsigned bundle.
    pub fn build(&self, manifest: &Value, policies: Value) -> Bundle {
        let folder = tempfile::tempdir_in(&self.folder).unwrap().keep();
        let (sources, file) = (folder.join("sources"), folder.join("bundle.tar.gz"));
        fs::create_dir_all(sources.join("policies")).unwrap();
        fs::write(sources.join("manifest.yaml"), manifest.to_string()).unwrap();
        for (name, policy) in policies.as_object().expect("policies by name") {
            fs::write(sources.join(format!("policies/{name}.yaml")), policy.to_string()).unwrap();
        }
        let printed =
            kesbox().args(["bundle", "build"]).arg(sources).arg("--out").arg(&file).succeeds();
        Bundle { file, digest: printed.trim().to_owned() }
    }

    /// `bundle sign`, which does not ask, whatever the risks.
    pub fn sign(&self, signer: &Signer, bundle: &Bundle) -> Command {
        let mut command =
            self.command(&["bundle", "sign", "--accept-risks", "--digest", &bundle.digest]);
        command.arg(&bundle.file);
        signer.equip(command)
    }

    /// `bundle publish`.
    pub fn publish(&self, bundle: &Bundle) -> Command {
        let mut command = self.command(&["bundle", "publish", "--store", &self.store]);
        command.arg(&bundle.file);
        command
    }

    /// `signer trust`.
    pub fn trust(&self, signer: &Signer) -> Command {
        let mut command = self.command(&["signer", "trust"]);
        command.arg(signer.file());
        command
    }

    /// `signer rotate`.
    pub fn rotate(&self, signer: &Signer) -> Command {
        signer.equip(self.command(&["signer", "rotate"]))
    }

    /// `bundle resign`.
    pub fn resign(&self, signer: &Signer) -> Command {
        signer.equip(self.command(&["bundle", "resign", "--store", &self.store]))
    }

    /// `signer retire`, checked against the store.
    pub fn retire(&self, signer: &Signer) -> Command {
        signer.equip(self.command(&["signer", "retire", "--store", &self.store]))
    }

    /// `kesbox ARGS --trust FILE`, with the store's credentials.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = kesbox();
        command.args(args).arg("--trust").arg(self.trust_file());
        command.envs(self.environment.iter().cloned());
        command
    }

    pub fn trust_file(&self) -> PathBuf {
        self.path("trust.json")
    }

    /// Where a folder store keeps a published bundle.
    pub fn stored(&self, bundle: &Bundle) -> PathBuf {
        self.path(format!("artifacts/bundles/{}.tar.gz", bundle.digest))
    }

    /// A path in the fleet's temporary folder.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }
}
