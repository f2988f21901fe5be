//! Fills a development folder by running the commands that operators and signers run.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use kesbox_policy::{KeyRule, Manifest, PolicySource};

use super::{CERTIFICATE, CONFIG, FINISHED, MINIO_KEY, ROOT_KEY, SOFTHSM_CONFIG, shell_word};
use crate::bundles::{read_bundle, sources};
use crate::client::{ApiKey, CertificateSpec};
use crate::files::{self, Access};

const BUILD: &str = "bundle build policy-sources --out bundle.tar.gz";
const PUBLISH: &str = "bundle publish bundle.tar.gz --trust trust.json --store artifacts";
const ROLES: [&str; 2] = ["primary", "secondary"];

pub(super) fn create(folder: &Path) -> Result<()> {
    let setup = Setup(folder);
    let (root, minio) = (setup.api_key(ROOT_KEY)?, setup.api_key(MINIO_KEY)?);
    setup.certificate()?;
    setup.tokens()?;
    let config = include_str!("kesbox.yaml")
        .replace("@ROOT@", &root.identity().to_string())
        .replace("@SOFTHSM2_CONF@", &serde_json::to_string(&folder.join(SOFTHSM_CONFIG))?);
    setup.write(CONFIG, &config)?;
    setup.kesbox(&format!("init --config {CONFIG} --no-recovery"))?;
    setup.signers()?;
    setup.first_bundle(&root, &minio)?;
    setup.readme()
}

struct Setup<'a>(&'a Path);

impl Setup<'_> {
    fn api_key(&self, file: &str) -> Result<ApiKey> {
        let key = ApiKey::generate();
        self.write(file, &key.expose())?;
        Ok(key)
    }

    fn certificate(&self) -> Result<()> {
        let key = ApiKey::generate();
        let certificate = key.certificate(CertificateSpec {
            common_name: Some("kesbox development server".into()),
            addresses: vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            host_names: vec!["localhost".into()],
            lifetime: Duration::from_hours(10 * 365 * 24),
        })?;
        self.write("server.key", &key.to_pkcs8().to_pem("PRIVATE KEY", pkcs8::LineEnding::LF)?)?;
        self.write(CERTIFICATE, &certificate.pem())
    }

    fn tokens(&self) -> Result<()> {
        let tokens = self.0.join("tokens");
        files::create_private_folder(&tokens)?;
        self.write(SOFTHSM_CONFIG, &format!("directories.tokendir = {}\n", tokens.display()))?;
        for label in ["kesbox", ROLES[0], ROLES[1]] {
            let [pin, officer] =
                [(); 2].map(|()| hex::encode(kesbox_keystore::crypto::random::<12>()));
            self.write(&format!("{label}.pin"), &pin)?;
            let init =
                format!("--init-token --free --label {label} --pin {pin} --so-pin {officer}");
            self.run("softhsm2-util".as_ref(), &init)
                .context("--dev needs SoftHSM2; on Debian, `apt install softhsm2`")?;
        }
        Ok(())
    }

    fn signers(&self) -> Result<()> {
        for role in ROLES {
            self.kesbox(&format!(
                "signer init {role}.signer --name dev-{role} --holder {role} \
                 --module libsofthsm2.so --token pkcs11:token={role} --pin-file {role}.pin"
            ))?;
            self.kesbox(&format!("signer trust {role}.signer --trust trust.json"))?;
        }
        Ok(())
    }

    fn first_bundle(&self, root: &ApiKey, minio: &ApiKey) -> Result<()> {
        let identity = minio.identity().to_string();
        let policy = PolicySource {
            allow: crate::routes::MINIO_RULES.map(str::to_owned).into(),
            identities: vec![identity.clone()],
            labels: [(identity, "MinIO".into())].into(),
            ..PolicySource::default()
        };
        let mut manifest = Manifest::new(
            "dev",
            1,
            Timestamp::now(),
            ROLES[0],
            "first-bundle",
            Some(root.identity()),
        );
        // MinIO's users and settings stay for good under the version that first encrypted them.
        manifest.keys.insert(KeyRule {
            pattern: "minio-default".into(),
            rotate_every: None,
            protect: true,
        });
        let policies = BTreeMap::from([("minio".to_owned(), policy)]);
        sources::write(&self.0.join("policy-sources"), &manifest, &policies)?;
        self.kesbox(BUILD)?;
        let digest = *read_bundle(&self.0.join("bundle.tar.gz"))?.digest();
        for role in ROLES {
            self.kesbox(&format!("{} --digest {digest} --accept-risks", sign(role)))?;
        }
        files::create_private_folder(&self.0.join("artifacts"))?;
        self.kesbox(PUBLISH)
    }

    fn readme(&self) -> Result<()> {
        let (folder, softhsm) = (shell_word(self.0), shell_word(&self.0.join(SOFTHSM_CONFIG)));
        let [primary, secondary] = ROLES.map(sign);
        let text = format!(
            "This folder belongs to `kesbox server --dev`. Remove it to start again.\n\n\
             Here you play both signers. To change the policies, edit policy-sources/policies,\n\
             raise the version in policy-sources/manifest.yaml, and run:\n\n\
             cd {folder}\n\
             export SOFTHSM2_CONF={softhsm}\n\
             kesbox {BUILD}\nkesbox {primary} --store artifacts\nkesbox {secondary} --store artifacts\n\
             kesbox {PUBLISH}\n"
        );
        self.write(FINISHED, &text)
    }

    fn write(&self, name: &str, text: &str) -> Result<()> {
        files::write(&self.0.join(name), text.as_bytes(), Access::Owner)
    }

    fn kesbox(&self, arguments: &str) -> Result<()> {
        self.run(std::env::current_exe()?.as_os_str(), arguments)
    }

    /// The arguments hold no path from outside the folder, so splitting them at spaces is safe.
    fn run(&self, program: &OsStr, arguments: &str) -> Result<()> {
        let output = Command::new(program)
            .args(arguments.split_whitespace())
            .current_dir(self.0)
            .env("SOFTHSM2_CONF", self.0.join(SOFTHSM_CONFIG))
            .output()
            .with_context(|| format!("cannot run {}", program.display()))?;
        let errors = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{} failed: {}", program.display(), errors.trim());
        Ok(())
    }
}

fn sign(role: &str) -> String {
    format!(
        "bundle sign bundle.tar.gz --signer {role}.signer --trust trust.json --pin-file {role}.pin"
    )
}
