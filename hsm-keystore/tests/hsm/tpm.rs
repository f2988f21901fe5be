//! A second, independent implementation: tpm2-pkcs11 on a software TPM. It has no AES-GCM, and
//! locks after three wrong PINs without warning.

use std::fs;

use kesbox_harness::{Daemon, Run, Token, tool};
use kesbox_keystore::hsm::{HsmError, Worker};
use tempfile::TempDir;

use crate::rig::{Rig, SECRET, check_until};

const MODULE: &str = "libtpm2_pkcs11.so";

/// A TPM holds three keys at a time, so it needs a resource manager, which needs a bus.
struct Tpm {
    _daemons: [Daemon; 3],
    _folder: TempDir,
}

impl Tpm {
    fn attach(rig: &mut Rig) -> Self {
        let folder = TempDir::new().unwrap();
        let path = folder.path().display().to_string();
        let variables = [
            ("DBUS_SESSION_BUS_ADDRESS", format!("unix:path={path}/bus")),
            ("TPM2_PKCS11_TCTI", "tabrmd:bus_type=session".into()),
            ("TPM2_PKCS11_STORE", path.clone()),
        ];
        let command = |program: &str, arguments: &str| {
            let mut command = tool(program);
            command.envs(variables.clone()).args(arguments.replace("DIR", &path).split(' '));
            command
        };
        let start = |program, arguments, is_ready: &dyn Fn() -> bool| {
            let mut daemon = Daemon::start(&mut command(program, arguments));
            daemon.wait_for("it is ready", |_| is_ready().then_some(()));
            daemon
        };
        let exists = |name| folder.path().join(name).exists();
        let module = format!("/usr/lib/{}-linux-gnu/pkcs11/{MODULE}", std::env::consts::ARCH);
        let pkcs11_tool = |rest: &str| command("pkcs11-tool", &format!("--module {module} {rest}"));
        let daemons = [
            start(
                "swtpm",
                "socket --tpm2 --tpmstate dir=DIR --flags not-need-init,startup-clear --server \
                 type=unixio,path=DIR/tpm --ctrl type=unixio,path=DIR/tpm.ctrl",
                &|| exists("tpm") && exists("tpm.ctrl"),
            ),
            start("dbus-daemon", "--session --address=unix:path=DIR/bus", &|| exists("bus")),
            start("tpm2-abrmd", "--session --allow-root --tcti=swtpm:path=DIR/tpm", &|| {
                pkcs11_tool("--list-slots").run().code == Some(0)
            }),
        ];
        let (label, pin, so_pin) = (Token::LABEL, Token::PIN, Token::SO_PIN);
        pkcs11_tool(&format!("--init-token --label {label} --so-pin {so_pin}")).succeeds();
        pkcs11_tool(&format!("--login --login-type so --so-pin {so_pin} --init-pin --pin {pin}"))
            .succeeds();
        rig.settings.worker = Worker::Child {
            module: MODULE.into(),
            pin_file: rig.token.pin_file(),
            env: variables.map(|(name, value)| (name.into(), value)).into(),
        };
        Self { _daemons: daemons, _folder: folder }
    }
}

#[tokio::test]
async fn a_tpm_serves_with_the_mechanism_that_the_trial_finds_and_is_never_locked() {
    let mut rig = Rig::new();
    let _tpm = Tpm::attach(&mut rig);
    let capabilities = rig.start().capabilities().await.unwrap();
    assert_eq!(capabilities.best_mechanism(), "rsa-oaep-sha256".parse().ok(), "{capabilities:#?}");
    assert!(capabilities.p256.is_ok() && capabilities.ed25519.is_err(), "{capabilities:#?}");
    assert!(capabilities.leftovers.is_empty(), "{capabilities:#?}");

    let rig = rig.with_mechanism("rsa-oaep-sha256");
    let hsm = rig.initialised().await;
    let wraps = (0..20).map(|_| hsm.wrap(SECRET, b"name"));
    let record = futures_util::future::try_join_all(wraps).await.unwrap().remove(0);
    hsm.sign_checkpoint([1; 32]).await.unwrap();
    drop(hsm);

    fs::write(rig.token.pin_file(), "wrong").unwrap();
    for _ in 0..6 {
        assert!(matches!(rig.start().check().await, Err(HsmError::PinRejected(_))));
    }
    fs::write(rig.token.pin_file(), Token::PIN).unwrap();
    let hsm = rig.start();
    check_until(&hsm, Result::is_ok).await;
    assert_eq!(*hsm.unwrap(&record, b"name").await.unwrap(), SECRET);
    assert_eq!(hsm.unwrap(&record, b"other").await, Err(HsmError::RecordRefused));
}
