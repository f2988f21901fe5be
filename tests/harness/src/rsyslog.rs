//! Debian's rsyslog, receiving over TLS on a loopback port from clients with a certificate.

use std::fs;
use std::net::TcpStream;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Daemon, Pki, Port, Signal, tool};

pub struct Rsyslog {
    daemon: Option<Daemon>,
    folder: TempDir,
    port: Port,
}

impl Rsyslog {
    /// Not yet started. Its limits are rsyslog's defaults.
    pub fn configured(pki: &Pki) -> Self {
        let (folder, port, own) = (TempDir::new().unwrap(), Port::reserve(), pki.server());
        let [ca, cert, key, received] =
            [pki.ca_file(), own.cert_file, own.key_file, folder.path().join("received")];
        let number = port.address().port();
        let config = format!(
            r#"global(DefaultNetstreamDriverCAFile={ca:?} DefaultNetstreamDriverCertFile={cert:?}
                   DefaultNetstreamDriverKeyFile={key:?})
            module(load="imtcp" StreamDriver.Name="ossl" StreamDriver.Mode="1"
                   StreamDriver.AuthMode="x509/certvalid")
            input(type="imtcp" address="127.0.0.1" port="{number}")
            template(name="record" type="string" string="%hostname% %msg%\n")
            if $app-name == "kesbox" then action(type="omfile" file={received:?} template="record")
            else action(type="omfile" file="/dev/stderr")
            "#
        );
        fs::write(folder.path().join("rsyslog.conf"), config).unwrap();
        Self { daemon: None, folder, port }
    }

    /// The value of `audit.syslog` for a node that trusts `pki` and has a certificate from it.
    pub fn settings(&self, pki: &Pki) -> Value {
        let own = pki.server();
        json!({"address": self.port.address(), "ca": pki.ca_file(), "cert": own.cert_file, "key": own.key_file})
    }

    pub fn start(&mut self) -> &mut Self {
        let mut command = tool("rsyslogd");
        let modules = Path::new(command.get_program()).with_file_name("../rsyslog-modules");
        command.args(["-n", "-iNONE", "-M"]).arg(modules);
        let daemon = self
            .daemon
            .insert(Daemon::start(command.arg("-f").arg(self.folder.path().join("rsyslog.conf"))));
        daemon.wait_for("it listens", |_| TcpStream::connect(self.port.address()).ok());
        self
    }

    pub fn signal(&self, signal: Signal) {
        self.daemon.as_ref().unwrap().signal(signal);
    }

    pub fn kill(&mut self) -> &mut Self {
        self.daemon.take().unwrap().end(Signal::SIGKILL);
        self
    }

    /// The sender's name and the text of each whole message so far.
    pub fn received(&self) -> Vec<(String, String)> {
        let text = fs::read_to_string(self.folder.path().join("received")).unwrap_or_default();
        let lines =
            text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')?.split_once(' '));
        lines.map(|(host, message)| (host.to_owned(), message.to_owned())).collect()
    }
}
