//! The people of docs/setup.md, each with a machine of their own, and the page's commands.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kesbox_harness::{
    Daemon, Outcome, Port, Run, Token, build_folder, eventually, kesbox, repository, tool,
};
use tempfile::TempDir;

/// Who runs a command, and its text.
pub type Step = (String, String);

pub struct Site {
    root: TempDir,
    tokens: BTreeMap<&'static str, Token>,
    port: Port,
}

/// The commands that set a node up, and those that add an application.
pub fn page() -> [Vec<Step>; 2] {
    let page = fs::read_to_string(repository().join("docs/setup.md")).unwrap().replace("\\\n", "");
    let steps = |text: &str| {
        let blocks = text.split("```").skip(1).step_by(2);
        let lines = blocks.flat_map(|block| block.lines().skip(1));
        let step = |line: &str| line.split_once("$ ").map(|(who, it)| (who.into(), it.into()));
        lines.map(|line| step(line).unwrap()).collect()
    };
    <[&str; 2]>::from(page.split_once("## Add an application").unwrap()).map(steps)
}

impl Site {
    pub fn new() -> Self {
        let tokens =
            BTreeMap::from(["operator", "primary", "secondary"].map(|who| (who, Token::create())));
        let root = tempfile::Builder::new().prefix("a site's #").tempdir().unwrap();
        let site = Self { root, tokens, port: Port::reserve() };
        for who in
            ["operator", "primary", "secondary", "custodian1", "custodian2", "custodian3", "safe"]
        {
            fs::create_dir(site.home(who)).unwrap();
        }
        for who in ["custodian1", "custodian2"] {
            let ssh = site.home(who).join(".ssh");
            fs::create_dir(&ssh).unwrap();
            let mut keygen = tool("ssh-keygen");
            keygen.args(["-t", "ed25519", "-N", "", "-f"]).arg(ssh.join("id_ed25519")).succeeds();
            fs::copy(ssh.join("id_ed25519.pub"), site.file(&format!("{who}.pub"))).unwrap();
        }
        site
    }

    /// A site whose people have sent the operator their public keys.
    pub fn with_keys() -> Self {
        let site = Self::new();
        page()[0][..3].iter().for_each(|step| drop(site.follow(step)));
        site
    }

    pub fn home(&self, who: &str) -> PathBuf {
        self.root.path().join(who)
    }

    /// A file in the node's folder.
    pub fn file(&self, name: &str) -> PathBuf {
        self.home("operator").join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.file(name)).unwrap()
    }

    /// The page's command with this site's devices, and with a file for each PIN.
    pub fn localised(&self, command: &str) -> String {
        let command = (command.replace("/opt/vendor/libpkcs11.so", Token::MODULE))
            .replace("libtoken.so", Token::MODULE)
            .replace("token=signer", "token=kesbox")
            .replace("/mnt/safe", "../safe")
            .replace(" :7373", &format!(" {}", self.port.address()));
        let has_pin = command.contains("--signer") || command.contains("signer init");
        if has_pin { command + " --pin-file \"$PIN\"" } else { command }
    }

    /// Runs a command of the page, and carries the public files there and back.
    #[track_caller]
    pub fn follow(&self, (who, command): &Step) -> String {
        let is_signing = command.contains("bundle sign");
        let is_risky = !self.file("artifacts/fleets").exists() || self.file("ca.crt").exists();
        if is_signing {
            let files = "../operator/{bundle.tar.gz,trust.json,cases.yaml,artifacts}";
            self.run(who, &format!("cp -r {files} ."), "").success();
        } else if command.contains("recover release") {
            self.run(who, "cp ../operator/shares/* ../operator/once.pub .", "").success();
        }
        let answer = if is_risky { "accept\n" } else { "y\n" };
        let printed = self.run(who, &self.localised(command), answer).success();
        let own = ["json", "pub", "age"].map(|ending| format!("{who}.{ending}"));
        for name in own.iter().map(String::as_str).chain(is_signing.then_some("bundle.tar.gz")) {
            if self.home(who).join(name).exists() {
                fs::copy(self.home(who).join(name), self.file(name)).unwrap();
            }
        }
        printed
    }

    pub fn run(&self, who: &str, script: &str, input: &str) -> Outcome {
        let mut shell = Command::new("bash");
        shell.args(["-ec", script]).current_dir(self.home(who)).env_clear();
        shell.env("PATH", format!("{}:/usr/bin:/bin", build_folder().display()));
        shell.env("HOME", self.home(who)).env("KESBOX_DIR", self.home(who));
        if let Some(token) = self.tokens.get(who) {
            shell.env("SOFTHSM2_CONF", token.conf()).env("PIN", token.pin_file());
        }
        shell.run_with_input(input.as_bytes())
    }

    pub fn op(&self, script: &str) -> Outcome {
        self.run("operator", script, "")
    }

    /// What the package's unit would run.
    pub fn start(&self) -> Daemon {
        assert!(self.read("config.yaml").contains(&self.port.address().to_string()));
        let mut server = kesbox();
        server.args(["server", "--config"]).arg(self.file("config.yaml"));
        let server = Daemon::start(server.env("SOFTHSM2_CONF", self.tokens["operator"].conf()));
        self.until_served("admin", "key ls");
        server
    }

    /// Runs a client's command with the key that setup made for `name`.
    pub fn as_client(&self, name: &str, arguments: &str) -> Outcome {
        let mut client = kesbox();
        client.args(arguments.split(' ')).current_dir(self.home("operator"));
        client.env("MINIO_KES_SERVER", self.port.address().to_string());
        client.env("MINIO_KES_CERT_FILE", format!("handover/{name}.crt"));
        client.env("MINIO_KES_KEY_FILE", format!("handover/{name}.key"));
        client.env("KESBOX_CA", "server.crt").run()
    }

    #[track_caller]
    pub fn until_served(&self, name: &str, arguments: &str) {
        let what = format!("{name} is served {arguments}");
        eventually(&what, || self.as_client(name, arguments).code == Some(0));
    }

    /// Every file of the node's folder, apart from its store, with its hash.
    pub fn snapshot(&self) -> String {
        self.op("find . -path ./state -prune -o -type f -exec sha256sum {} + | sort").success()
    }
}
