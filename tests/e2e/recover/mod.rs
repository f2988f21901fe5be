//! `kesbox recover`, with real tokens that really get destroyed.

mod continuous;
mod custodians;
mod export;
mod large;
mod purposes;
mod rebuild;
mod refusals;
mod resumes;
mod seals;
mod standbys;
mod store_key;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use kesbox_harness::{Node, Run, Token, kesbox, tool};
use tempfile::TempDir;

/// Three people, any two of whom can recover. The first has an SSH key, the others age keys.
pub struct Custodians(TempDir);

impl Custodians {
    fn create() -> Self {
        let people = Self(TempDir::new().unwrap());
        tool("ssh-keygen").args(["-t", "ed25519", "-N", "", "-f"]).arg(people.key(1)).succeeds();
        for number in [2, 3] {
            let public = kesbox().args(["recover", "new-key"]).arg(people.key(number)).succeeds();
            fs::write(people.key(number).with_extension("pub"), public).unwrap();
        }
        people
    }

    /// Initialises the node with new custodians.
    pub fn of(node: &Node) -> Self {
        let people = Self::create();
        people.appoint(&mut node.local(&["init"])).succeeds();
        people
    }

    fn appoint<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let keys = [1, 2, 3].map(|number| self.key(number).with_extension("pub"));
        command
            .arg("--custodian")
            .args(keys)
            .args(["--threshold", "2", "--shares"])
            .arg(self.0.path())
    }

    /// Adds the shares of these people, and their private keys.
    fn present<'a>(&self, command: &'a mut Command, numbers: &[usize]) -> &'a mut Command {
        for &number in numbers {
            command.arg("--share").arg(self.share(number)).arg("--identity").arg(self.key(number));
        }
        command
    }

    fn key(&self, number: usize) -> PathBuf {
        self.0.path().join(format!("key-{number}"))
    }

    fn share(&self, number: usize) -> PathBuf {
        let mut files = fs::read_dir(&self.0).unwrap().map(|entry| entry.unwrap().path());
        files.find(|path| path.to_str().unwrap().ends_with(&format!("-{number}.age"))).unwrap()
    }

    fn rehearse(&self, backup: &Path, numbers: &[usize]) -> Command {
        let mut command = kesbox();
        self.present(command.args(["recover", "rehearse", "--backup"]).arg(backup), numbers);
        command
    }

    /// Shares 1 and 3 rebuild the backup on the node.
    pub fn recover(&self, backup: &Path, node: &Node) -> Command {
        let mut command = node.local(&["recover"]);
        self.present(command.arg("--backup").arg(backup), &[1, 3]);
        command
    }
}

pub fn back_up(node: &Node, name: &str) -> PathBuf {
    node.local(&["backup", name]).succeeds();
    node.path(name)
}

/// Stops the node and destroys its token. Returns an uninitialised node with a blank one.
pub fn lose_the_token(node: &mut Node) -> Node {
    node.stop();
    destroy_the_token(node)
}

fn destroy_the_token(node: &Node) -> Node {
    fs::remove_dir_all(node.token.objects()).unwrap();
    Node::with(node.pki.clone(), Token::create().into(), node.root.clone())
}

/// The node's SQLite store, as someone with write access sees it.
fn database(node: &Node) -> rusqlite::Connection {
    rusqlite::Connection::open(node.path("keys.db")).unwrap()
}
