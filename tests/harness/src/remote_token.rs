//! A token behind `p11-kit server`, which stands in for a network HSM.

use std::fs;
use std::path::{Path, PathBuf};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::{Daemon, Node, Token, tool};

/// The server forks a process for each client, so a fault is dealt to all of them.
pub struct RemoteToken {
    server: Option<Daemon>,
    folder: TempDir,
}

impl RemoteToken {
    /// Serves a node's token, and makes the node reach it through the server.
    pub fn attach(node: &mut Node) -> Self {
        let mut remote = Self { server: None, folder: TempDir::new().unwrap() };
        remote.serve(&node.token);
        let program = PathBuf::from(tool("p11-kit").get_program());
        let module = program.with_file_name("../lib/pkcs11/p11-kit-client.so");
        node.set("hsm.module", module.to_str().unwrap())
            .env("P11_KIT_SERVER_ADDRESS", format!("unix:path={}", remote.socket().display()));
        remote
    }

    /// Starts a new server at the same address.
    pub fn serve(&mut self, token: &Token) {
        self.kill();
        let socket = self.socket();
        let mut command = tool("p11-kit");
        command.env("SOFTHSM2_CONF", token.conf()).args(["server", "--foreground", "--name"]);
        command.arg(&socket).args(["--provider", Token::MODULE]);
        command.arg(format!("pkcs11:token={}", Token::LABEL));
        let server = self.server.insert(Daemon::start(&mut command));
        server.wait_for("p11-kit listens", |_| Path::exists(&socket).then_some(()));
    }

    /// Every call blocks, on new connections too, until [`RemoteToken::resume`].
    pub fn freeze(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    pub fn kill(&mut self) {
        // Frozen first, so that it cannot fork a process that would be missed.
        self.freeze();
        self.signal(Signal::SIGKILL);
        self.server = None;
        let _ = fs::remove_file(self.socket());
    }

    fn signal(&self, signal: Signal) {
        let Some(server) = &self.server else { return };
        let before = server.children();
        server.signal(signal);
        for child in before.into_iter().chain(server.children()) {
            // Its client may have left meanwhile.
            let _ = kill(Pid::from_raw(child as i32), signal);
        }
    }

    fn socket(&self) -> PathBuf {
        self.folder.path().join("pkcs11.sock")
    }
}

impl Drop for RemoteToken {
    fn drop(&mut self) {
        self.kill();
    }
}
