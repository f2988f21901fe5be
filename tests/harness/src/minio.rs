//! The real MinIO server, and `mc` to drive it.

use std::ffi::{OsStr, OsString};
use std::net::TcpStream;
use std::process::Command;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::{Credentials, Daemon, Node, Port, Run, tool};

/// A MinIO on plain HTTP. To `mc` it is the alias `local`.
pub struct Minio {
    server: Option<Daemon>,
    folder: TempDir,
    port: Port,
    environment: Vec<(OsString, OsString)>,
    /// Its own folder, or the URLs of all the drives of its cluster.
    drives: Vec<String>,
}

impl Minio {
    pub const ACCESS_KEY: &str = "test-access-key";
    pub const SECRET_KEY: &str = "test-secret-key";

    pub fn running() -> Self {
        let mut minio = Self::configured();
        minio.start();
        minio
    }

    pub fn configured() -> Self {
        let folder = TempDir::new().unwrap();
        let drives = vec![folder.path().join("data").display().to_string()];
        Self { server: None, folder, port: Port::reserve(), environment: Vec::new(), drives }
    }

    /// The nodes of a distributed MinIO. None serves until most of them are launched.
    pub fn cluster<const N: usize>() -> [Self; N] {
        let nodes = [(); N].map(|()| Self::configured());
        let drives = Vec::from_iter(nodes.iter().map(|node| node.url() + &node.drives[0]));
        nodes.map(|mut node| {
            // In a container, MinIO otherwise waits for its name to resolve to more than loopback.
            node.env("_MINIO_SERVER_LOCAL", node.port.address().to_string());
            Self { drives: drives.clone(), ..node }
        })
    }

    /// Sets a variable for the server's next start.
    pub fn env(&mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> &mut Self {
        self.environment.push((name.as_ref().into(), value.as_ref().into()));
        self
    }

    /// From its next start, takes its keys from `nodes`, as the holder of `credentials`.
    pub fn use_kms(&mut self, nodes: &[&Node], credentials: &Credentials, key: &str) -> &mut Self {
        let endpoints: Vec<_> = nodes.iter().map(|node| node.url()).collect();
        self.env("MINIO_KMS_KES_ENDPOINT", endpoints.join(","))
            .env("MINIO_KMS_KES_KEY_NAME", key)
            .env("MINIO_KMS_KES_CERT_FILE", &credentials.cert_file)
            .env("MINIO_KMS_KES_KEY_FILE", &credentials.key_file)
            .env("MINIO_KMS_KES_CAPATH", nodes[0].pki.ca_file())
    }

    /// Starts the server, on the same port and data each time, and waits until it serves.
    pub fn start(&mut self) -> &mut Self {
        self.launch().wait_until_it_serves()
    }

    pub fn launch(&mut self) -> &mut Self {
        let address = self.port.address();
        let server = Daemon::start(
            tool("minio")
                .args(["server", "--address", &address.to_string()])
                .args(&self.drives)
                .env("HOME", self.folder.path())
                .env("MINIO_ROOT_USER", Self::ACCESS_KEY)
                .env("MINIO_ROOT_PASSWORD", Self::SECRET_KEY)
                .env("MINIO_UPDATE", "off")
                .env("MINIO_CALLHOME_ENABLE", "off")
                .env("MINIO_BROWSER", "off")
                // Lets it use a folder on the root disk, and skips a large buffer pool.
                .env("MINIO_CI_CD", "on")
                .envs(self.environment.iter().cloned()),
        );
        self.server = Some(server);
        self
    }

    pub fn wait_until_it_serves(&mut self) -> &mut Self {
        let mut server = self.server.take().expect("MinIO is not launched");
        server.wait_for("MinIO listens", |_| TcpStream::connect(self.port.address()).ok());
        server.wait_for_line("Docs: ");
        server
            .wait_for("MinIO serves", |_| self.mc(&["ls", "local"]).run().code.filter(|&c| c == 0));
        self.server = Some(server);
        self
    }

    pub fn stop(&mut self) -> &mut Self {
        self.server.take().expect("MinIO is not running").end(Signal::SIGTERM);
        self
    }

    pub fn pid(&self) -> u32 {
        self.server.as_ref().expect("MinIO is not running").pid()
    }

    /// `http://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("http://{}", self.port.address())
    }

    /// Where the objects are stored.
    pub fn data_folder(&self) -> std::path::PathBuf {
        self.folder.path().join("data")
    }

    pub fn make_bucket(&self, name: &str) {
        self.mc(&["mb", &format!("local/{name}")]).succeeds();
    }

    /// `mc ARGS`, as MinIO's root user.
    pub fn mc(&self, args: &[&str]) -> Command {
        let alias =
            format!("http://{}:{}@{}", Self::ACCESS_KEY, Self::SECRET_KEY, self.port.address());
        let mut command = tool("mc");
        command
            .args(["--no-color", "--quiet"])
            .args(args)
            .env("HOME", self.folder.path())
            .env("MC_HOST_local", alias)
            .env("MC_UPDATE", "off")
            .env("MINIO_UPDATE", "off");
        command
    }
}
