//! The container image, run as the Helm chart says, and MinIO set up as docs/helm.md says.

mod pod;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kesbox_harness::chart::render;
use kesbox_harness::{
    Balancer, Client, Credentials, Etcd, Fleet, Load, Minio, Node, Port, Protocol, Run, Token,
    assert_mentions, eventually, manual_block, repository, tool,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use self::pod::{Pod, list, text};
use crate::rig::build::{binary, write};
use crate::rig::run_slowly;

/// A store that `founder` has created, and the image, Secrets and claims that its pods need.
struct Site {
    founder: Node,
    etcd: Etcd,
    fleet: Fleet,
    minio: Credentials,
    ports: [Port; 2],
    folder: TempDir,
}

impl Site {
    fn create() -> Self {
        let (mut founder, etcd, fleet) = (Node::configured(), Etcd::cluster(1), Fleet::create());
        let minio = founder.pki.client();
        let allow = ["/v1/key/*/minio-*", "/v1/status", "/v1/api"];
        let policies = json!({"minio": {"allow": allow, "identities": [minio.identity]}});
        fleet.release(1, "disabled", policies);
        etcd.attach(&mut founder).init();
        let (ports, folder) = ([(); 2].map(|()| Port::reserve()), TempDir::new().unwrap());
        let site = Self { founder, etcd, fleet, minio, ports, folder };

        site.unpack_image();
        site.tls_secret("kesbox-tls", &site.founder.pki.server(), &site.founder.pki.ca_file());
        site.tls_secret("kesbox-etcd", &site.etcd.client, &site.etcd.pki.ca_file());
        site.tls_secret("minio-kesbox", &site.minio, &site.founder.pki.ca_file());
        write(&site.path("secrets/kesbox-hsm/pin"), Token::PIN);
        write(&site.path("secrets/kesbox-hsm/softhsm2.conf"), "directories.tokendir = /token\n");
        site.claim("token", &site.founder.token.objects());
        site.claim("bundles", site.fleet.store.as_ref());
        site
    }

    /// SoftHSM2 stands for a vendor's library.
    fn unpack_image(&self) {
        write(&self.path("vendor/opt/vendor/libvendor.so"), fs::read(Token::MODULE).unwrap());
        let crypto = "dpkg-query -S '*/libcrypto.so.3' | cut -d: -f1";
        let mut build = Command::new(repository().join("packaging/build-container.sh"));
        build.arg(binary()).arg(self.path("")).env("KESBOX_VENDOR", self.path("vendor"));
        // Debian 13's OpenSSL also loads the two compression libraries.
        let crypto = tool("sh").args(["-c", crypto]).succeeds();
        build.env("KESBOX_PACKAGES", format!("{} zlib1g libzstd1", crypto.trim()));
        let archive = run_slowly(&mut build).success();
        fs::create_dir(self.path("layout")).unwrap();
        tool("tar").args(["-xf", archive.trim(), "-C"]).arg(self.path("layout")).succeeds();
        let image = format!("layout:{}", archive.rsplit('_').nth(1).unwrap());
        tool("umoci")
            .current_dir(&self.folder)
            .args(["unpack", "--image", &image, "image"])
            .succeeds();
    }

    fn tls_secret(&self, name: &str, own: &Credentials, ca: &Path) {
        for (key, file) in
            [("tls.crt", &*own.cert_file), ("tls.key", &own.key_file), ("ca.crt", ca)]
        {
            write(&self.path(&format!("secrets/{name}/{key}")), fs::read(file).unwrap());
        }
    }

    fn claim(&self, name: &str, content: &Path) {
        let claim = self.path(&format!("claims/{name}"));
        fs::create_dir_all(self.path("claims")).unwrap();
        tool("cp").arg("-a").arg(content).arg(&claim).succeeds();
        tool("chown").args(["-R", "65532:65532"]).arg(claim).succeeds();
    }

    fn pod(&self, ordinal: usize) -> Pod {
        let claim = |name| json!({"name": name, "persistentVolumeClaim": {"claimName": name}});
        let objects = render(&json!({
            "trust": fs::read_to_string(self.fleet.trust_file()).unwrap(),
            "config": {
                "address": self.ports[ordinal].address(),
                "hsm": {"timeout": "30s"},
                "keystore": {"etcd": {"endpoints": self.etcd.endpoints()}},
                "bundles": {"store": "/bundles"},
                "cache": {"expiry": {"any": "1h"}},
            },
            "workers": {"main": {
                "env": {"SOFTHSM2_CONF": "/etc/kesbox-hsm/softhsm2.conf"},
                "volumeMounts": [{"name": "token", "mountPath": "/token"}],
            }},
            "volumes": [claim("token"), claim("bundles")],
            "volumeMounts": [{"name": "bundles", "mountPath": "/bundles", "readOnly": true}],
        }));
        let name = format!("kesbox-{ordinal}");
        Pod::scheduled(self.folder.path(), &name, &objects, self.client(&self.url(ordinal), None))
    }

    fn url(&self, ordinal: usize) -> String {
        format!("https://{}", self.ports[ordinal].address())
    }

    fn client(&self, url: &str, credentials: Option<&Credentials>) -> Client {
        let tls = self.founder.pki.client_tls(credentials, &rustls::version::TLS13);
        Client::new(url, tls, Protocol::Http2)
    }

    /// MinIO with the tenant's variables, and its Secret where they expect it.
    fn tenant(&self, service: &str) -> Minio {
        let tenant: Value = serde_saphyr::from_str(&manual_block("helm.md", "spec:")).unwrap();
        let (spec, mut minio) = (&tenant["spec"], Minio::configured());
        let secret = text(&spec["additionalVolumes"][0]["secret"]["secretName"]);
        let secret = self.path("secrets").join(secret);
        for variable in list(&spec["env"]) {
            let value = text(&variable["value"])
                .replace(
                    text(&spec["additionalVolumeMounts"][0]["mountPath"]),
                    secret.to_str().unwrap(),
                )
                .replace("https://kesbox.keys.svc:7373", service);
            minio.env(text(&variable["name"]), value);
        }
        minio
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}

fn holds_pin(root: &Path) -> bool {
    let mut grep = tool("grep");
    grep.current_dir(root).args(["-rqF", Token::PIN, "etc", "run", "tmp", "var"]);
    grep.run().code == Some(0)
}

#[test]
#[ignore = "needs conda-forge"]
fn its_pods_serve_minio_through_a_drain_and_an_outage_of_the_hsm() {
    let site = Site::create();
    let rootfs = site.path("image/rootfs");
    assert_eq!(tool("ls").arg(rootfs.join("bin/")).succeeds(), "kesbox\n");
    assert!(!fs::read_to_string(rootfs.join("etc/passwd")).unwrap().contains(":0:"));
    let image = fs::read(site.path("image/config.json")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&image).unwrap()["process"]["user"]["uid"], 65532);

    let [first, mut second] = [0, 1].map(|ordinal| {
        let mut pod = site.pod(ordinal);
        pod.start_sidecar();
        assert_mentions(&pod.start_server(), &["has joined the key store"]);
        eventually("the pod has started", || pod.passes("startupProbe"));
        pod
    });
    assert_eq!(first.roots().map(|root| holds_pin(&root)), [false, true]);
    let doctor =
        first.exec(&["kesbox", "doctor", "--config", "/etc/kesbox/config.yaml"]).succeeds();
    assert_mentions(&doctor, &["the HSM holds this store's wrapping key"]);

    let service = Balancer::before(site.ports[0].address());
    let mut minio = site.tenant(&service.url());
    minio.start().make_bucket("photos");
    minio.mc(&["encrypt", "set", "sse-s3", "local/photos"]).succeeds();
    let put = |name| minio.mc(&["pipe", name]).run_with_input(b"a cat").success();
    let get = |name| minio.mc(&["cat", name]).succeeds();
    put("local/photos/before");
    assert_mentions(&minio.mc(&["stat", "local/photos/before"]).succeeds(), &["SSE-S3"]);

    let load = Load::round_trips(site.client(&service.url(), Some(&site.minio)), "minio-default");
    load.wait_for_rounds(5);
    first.delete(|| service.point_at(site.ports[1].address()));
    load.wait_for_rounds(5);
    load.finish().assert_no_failures();
    assert_eq!(get("local/photos/before"), "a cat");

    // Without its sidecar, a pod has no HSM. The one with cached keys stays, and the new one waits.
    second.kill_sidecar();
    eventually("the outage shows", || !second.passes("startupProbe"));
    assert!(second.passes("readinessProbe") && second.passes("livenessProbe"));
    put("local/photos/during");
    let mut first = site.pod(0);
    assert_mentions(&first.start_server(), &["already"]);
    assert!(!first.passes("startupProbe") && !first.passes("readinessProbe"));

    for pod in [&mut first, &mut second] {
        pod.start_sidecar();
        eventually("the pod is ready", || pod.passes("startupProbe"));
    }
    first.exec(&["kesbox", "audit", "verify", "--config", "/etc/kesbox/config.yaml"]).succeeds();
    drop(second);
    service.point_at(site.ports[0].address());
    minio.stop().start();
    assert_eq!(minio.mc(&["cat", "local/photos/during"]).succeeds(), "a cat");
}
