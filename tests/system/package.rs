//! The Debian package and its units, under the systemd of the release that built it.

use std::fs;
use std::path::Path;

use kesbox_harness::{Daemon, Run, eventually, manual_block, repository};
use serde_json::Value;

use crate::rig::build::{deb, in_tools, write};
use crate::rig::{Container, assert_contains};

const AS_ADMIN: &str = "export MINIO_KES_CERT_FILE=admin.crt MINIO_KES_KEY_FILE=admin.key KESBOX_CA=/etc/kesbox/server.crt";

/// The manual's own commands, step by step.
fn first_start() -> Vec<String> {
    let page = fs::read_to_string(repository().join("docs/install.md")).unwrap();
    let steps =
        page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned());
    steps.collect()
}

fn install(system: &Container, package: &Path) {
    fs::copy(package, system.path("root/root/kesbox.deb")).unwrap();
    system.shell("apt-get install -y ./kesbox.deb").succeeds();
}

/// Returns a system that serves, and the data key that it served.
fn installed() -> (Container, Value) {
    let system = Container::debian();
    install(&system, &deb("1"));
    let printed = system.shell(&first_start().concat()).succeeds();
    let data_key = serde_json::from_str(printed.lines().last().unwrap()).unwrap();
    (system, data_key)
}

fn property(system: &Container, name: &str) -> String {
    system.command(&["systemctl", "show", "kesbox", "--value", "-p", name]).succeeds().trim().into()
}

fn wait_until_ready(system: &Container) {
    eventually("the server is ready", || property(system, "StatusText") == "ready");
}

#[track_caller]
fn assert_opens(system: &Container, data_key: &Value) {
    wait_until_ready(system);
    let decrypt = format!("{AS_ADMIN}\nkesbox key decrypt my-key {}", data_key["ciphertext"]);
    assert_contains(&system.shell(&decrypt).succeeds(), data_key["plaintext"].as_str().unwrap());
}

#[test]
fn the_manual_leads_to_a_data_key_that_outlives_the_package() {
    let (mut system, data_key) = installed();
    assert_contains(&system.shell("man kesbox-key-create").succeeds(), "Create");
    let completion = "source /usr/share/bash-completion/completions/kesbox; complete -p kesbox";
    assert_contains(&system.shell(completion).succeeds(), "_kesbox");

    system.power_cycle();
    assert_opens(&system, &data_key);

    let (before, newer) = (property(&system, "MainPID"), deb("2"));
    install(&system, &newer);
    assert_ne!(property(&system, "MainPID"), before);
    assert_opens(&system, &data_key);

    system.shell("cp /etc/kesbox/config.yaml . && apt-get purge -y kesbox").succeeds();
    system.shell("pgrep -u kesbox,kesbox-hsm").fails();
    install(&system, &newer);
    system.shell("cp config.yaml /etc/kesbox/ && systemctl start kesbox").succeeds();
    assert_opens(&system, &data_key);
}

#[test]
fn the_kms_plugins_unit_serves_its_owner_and_nobody_else() {
    const SOCKET: &str = "/var/lib/kesbox-kms/kms.sock";
    let (system, _) = installed();
    let settings = manual_block("kubernetes.md", "KESBOX_KEY=")
        .replace("kesbox-1.example:7373,kesbox-2.example", "127.0.0.1")
        .replace("=kubernetes", "=my-key");
    write(&system.path("root/etc/kesbox-kms/environment"), settings);
    let set_up = "cp admin.crt /etc/kesbox-kms/client.crt; cp admin.key /etc/kesbox-kms/client.key
                  cp /etc/kesbox/server.crt /etc/kesbox-kms/ca.crt";
    system.shell(set_up).succeeds();
    system.shell(&manual_block("kubernetes.md", "systemctl enable")).succeeds();

    let client = reqwest::blocking::Client::builder().http2_prior_knowledge().no_proxy();
    let client = client.unix_socket(system.path(&format!("root{SOCKET}"))).build().unwrap();
    let status = client.post("http://localhost/v2.KeyManagementService/Status").body(vec![0; 5]);
    assert_contains(&status.send().unwrap().text().unwrap(), "kesbox1:my-key:1:");

    let connect = format!(
        "runuser -u kesbox -- perl -MIO::Socket::UNIX -e \
         'my $socket = IO::Socket::UNIX->new(\"{SOCKET}\") or die $!; print length <$socket>'"
    );
    assert_contains(&system.shell(&connect).run().stderr, "Permission denied");
    system.shell(&format!("chmod 755 /var/lib/kesbox-kms; chmod 666 {SOCKET}")).succeeds();
    assert_eq!(system.shell(&connect).succeeds(), "");
}

#[test]
fn only_the_worker_has_the_pin_and_the_library() {
    let (system, _) = installed();
    let [agent, worker] = ["kesbox", "kesbox-hsm"].map(|user| {
        let pid = system.command(&["pgrep", "-u", user]).succeeds().trim().to_owned();
        let status = system.shell(&format!("cat /proc/{pid}/status")).succeeds();
        for line in ["CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"] {
            assert_contains(&status, line);
        }
        pid
    });
    let has_library =
        |pid| system.shell(&format!("grep -q softhsm /proc/{pid}/maps")).run().code == Some(0);
    assert_eq!([has_library(&agent), has_library(&worker)], [false, true]);

    let reads = |pid, user, files| {
        let cat = format!(
            "nsenter -t {pid} -m setpriv --reuid={user} --regid={user} --clear-groups sh -c 'cat {files}'"
        );
        system.shell(&cat).run().code == Some(0)
    };
    let credential =
        system.shell(&format!("tr '\\0' '\\n' </proc/{worker}/cmdline | grep /pin")).succeeds();
    assert!(reads(&worker, "kesbox-hsm", credential.trim()));
    assert!(reads(&agent, "kesbox", "/etc/kesbox/secrets/server.key"));
    for secret in
        [credential.trim(), "/etc/kesbox-hsm/secrets/pin", "/var/lib/kesbox/hsm/*/token.object"]
    {
        assert!(!reads(&agent, "kesbox", secret), "{secret}");
    }
    for secret in ["/etc/kesbox/secrets/server.key", "/var/lib/kesbox/agent/keys.db"] {
        assert!(!reads(&worker, "kesbox-hsm", secret), "{secret}");
    }
}

#[test]
fn systemd_reloads_watches_and_reports_on_the_server() {
    let (system, data_key) = installed();
    let pid = property(&system, "MainPID");
    system.shell("systemctl reload kesbox").succeeds();
    eventually("it reloads", || {
        system.shell("journalctl -u kesbox").succeeds().contains("reloaded")
    });
    assert_eq!(property(&system, "MainPID"), pid);

    system
        .shell("systemctl stop kesbox; mv /var/lib/kesbox/hsm/* token; systemctl start kesbox")
        .succeeds();
    eventually("it says why", || property(&system, "StatusText").starts_with("not ready: "));
    system.shell("mv token /var/lib/kesbox/hsm/").succeeds();
    assert_opens(&system, &data_key);

    let watchdog = "[Service]\nWatchdogSec=10\nWatchdogSignal=SIGKILL\n";
    write(&system.path("root/etc/systemd/system/kesbox.service.d/test.conf"), watchdog);
    system.shell("systemctl daemon-reload; systemctl restart kesbox").succeeds();
    let first_report = property(&system, "WatchdogTimestampMonotonic");
    eventually("it reports again", || {
        property(&system, "WatchdogTimestampMonotonic") != first_report
    });
    system.shell("systemctl kill --signal=STOP kesbox").succeeds();
    eventually("the watchdog restarts it", || property(&system, "NRestarts") != "0");
    assert_opens(&system, &data_key);
}

#[test]
fn the_worker_reaches_a_network_hsm_only_through_the_drop_in() {
    let system = Container::debian();
    install(&system, &deb("1"));
    let steps = first_start();
    system.shell(&steps[..3].concat()).succeeds();

    // The token moves behind a TCP port, and p11-kit stands for the vendor's client.
    let root = system.path("root");
    write(
        &root.join("etc/pkcs11/modules/softhsm2.module"),
        "remote: |/usr/bin/socat STDIO TCP4:127.0.0.1:1792,nodelay\n",
    );
    fs::remove_file(root.join("usr/share/p11-kit/modules/softhsm2.module")).unwrap();
    write(
        &root.join("etc/kesbox-hsm/worker.env"),
        "KESBOX_HSM_MODULE=/usr/lib/x86_64-linux-gnu/p11-kit-proxy.so\n",
    );
    // Debian 12's p11-kit does not carry AES-GCM.
    system
        .shell(r"sed -i 's/^hsm:/&\n  mechanism: rsa-oaep-sha1/' /etc/kesbox/config.yaml")
        .succeeds();
    let mut hsm = Daemon::start(&mut system.shell(
        "SOFTHSM2_CONF=/usr/share/kesbox/softhsm2.conf exec socat -dd \
         TCP4-LISTEN:1792,bind=127.0.0.1,fork,nodelay 'EXEC:p11-kit remote /usr/lib/softhsm/libsofthsm2.so'",
    ));
    hsm.wait_for_line("listening");

    let drop_in = fs::read_to_string(root.join("usr/share/kesbox/network-hsm.conf")).unwrap();
    let allow = |text: &str| {
        write(&root.join("etc/systemd/system/kesbox-hsm@.service.d/network-hsm.conf"), text);
        system.shell("systemctl daemon-reload").succeeds();
    };
    system.shell(&steps[3]).fails();
    assert!(!hsm.log().contains("accepting connection"));
    allow(&drop_in.replace("192.0.2.10", "127.0.0.1"));
    assert_contains(&system.shell(&steps[3..].concat()).succeeds(), "ciphertext");
}

#[test]
fn a_folder_with_a_pin_makes_a_worker_for_a_standby() {
    let (mut system, data_key) = installed();
    let as_root = system.shell("kesbox hsm add --config /etc/kesbox/config.yaml").fails();
    assert_contains(&as_root, "runuser -u kesbox");
    let add = r#"
        install -d -m 750 -g kesbox-hsm /etc/kesbox-hsm/spare /etc/kesbox-hsm/spare/secrets
        echo another-pin >/etc/kesbox-hsm/spare/secrets/pin
        runuser -u kesbox-hsm -- env SOFTHSM2_CONF=/usr/share/kesbox/softhsm2.conf \
            softhsm2-util --init-token --free --label spare --pin another-pin --so-pin officer-pin
        systemctl daemon-reload
        systemctl start kesbox-hsm-spare.socket
        standby='[{socket: /run/kesbox-hsm-spare.sock, key: "pkcs11:token=spare;object=wrap-1"}]'
        sed -i "s|^hsm:|&\n  standby: $standby|" /etc/kesbox/config.yaml
        runuser -u kesbox -- kesbox hsm add --config /etc/kesbox/config.yaml
        systemctl mask kesbox-hsm.socket"#;
    assert_contains(&system.shell(add).succeeds(), "Added hsm.standby[0]");
    system.power_cycle();
    assert_opens(&system, &data_key);
    system.shell("test ! -e /run/kesbox-hsm.sock; apt-get remove -y kesbox").succeeds();
    system.shell("test ! -e /run/kesbox-hsm-spare.sock").succeeds();
}

#[test]
fn systemd_rates_each_unit_at_most_one_and_a_half() {
    let folder = tempfile::tempdir().unwrap();
    let copy =
        |from, to| write(&folder.path().join(to), fs::read(repository().join(from)).unwrap());
    let rate = |unit| {
        let rate = ["systemd-analyze", "security", "--offline=true", "--threshold=15", unit];
        let report = in_tools(folder.path(), &rate).succeeds();
        eprintln!("{}", report.lines().last().unwrap());
    };
    copy("systemd/kesbox.service", "kesbox.service");
    copy("systemd/kesbox-hsm@.service", "kesbox-hsm@.service");
    rate("./kesbox.service");
    rate("./kesbox-hsm@.service");
    copy("systemd/network-hsm.conf", "kesbox-hsm@.service.d/network-hsm.conf");
    rate("./kesbox-hsm@.service");
}
