//! What is under test, built by the same scripts as a release.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use kesbox_harness::{Run, repository};

use super::run_slowly;

pub static TOOLS: LazyLock<PathBuf> = LazyLock::new(|| printed_path(&mut script("image/tools.sh")));

/// Emptied once a run, so that nothing stale is tested.
static OUTPUT: LazyLock<PathBuf> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("system");
    if folder.exists() {
        fs::remove_dir_all(&folder).unwrap();
    }
    fs::create_dir_all(&folder).unwrap();
    folder
});

/// Version 1, with a vendor's library. It holds the last release if `KESBOX_PREVIOUS_BINARY` names
/// it, which then has to take over from the current binary's trial.
///
/// While working on the Rust code, save the build by copying one out of `target/tmp/system` and
/// naming it in `KESBOX_TEST_IMAGE`: containers take the current binary in any case.
pub static IMAGE: LazyLock<PathBuf> = LazyLock::new(|| {
    let build = || image_of(&named("KESBOX_PREVIOUS_BINARY").unwrap_or_else(binary), 1, &[]);
    named("KESBOX_TEST_IMAGE").unwrap_or_else(build)
});

/// The files of [`IMAGE`]'s root partition.
pub static IMAGE_ROOT: LazyLock<PathBuf> = LazyLock::new(|| {
    let unpack = "test -d root || { zcat update/*.root.*.gz >root.erofs && fsck.erofs --extract=root root.erofs; }";
    in_tools(&IMAGE, &["sh", "-c", unpack]).succeeds();
    IMAGE.join("root")
});

pub fn binary() -> PathBuf {
    named("KESBOX_BINARY").unwrap_or_else(|| env!("CARGO_BIN_EXE_kesbox").into())
}

pub fn deb(revision: &str) -> PathBuf {
    let output = tempfile::tempdir_in(&*OUTPUT).unwrap().keep();
    printed_path(script("packaging/build-deb.sh").arg(binary()).arg(output).arg(revision))
}

/// A Debian root with what the package depends on, and the tests' own tools.
pub fn debian_root() -> PathBuf {
    let release = fs::read_to_string("/etc/os-release").unwrap();
    let suite = release.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME=")).unwrap();
    let packages = "dbus man-db openssl p11-kit procps socat softhsm2 systemd systemd-sysv";
    printed_path(script("image/bootstrap.sh").arg(suite).args(packages.split(' ')))
}

/// Builds an image with more files in it, and returns its folder.
pub fn image(version: u64, extra: &[(&str, &str)]) -> PathBuf {
    image_of(&binary(), version, extra)
}

pub fn image_key() -> PathBuf {
    OUTPUT.join("keys/image.key")
}

pub fn image_of(binary: &Path, version: u64, extra: &[(&str, &str)]) -> PathBuf {
    let output = tempfile::tempdir_in(&*OUTPUT).unwrap().keep();
    let vendor = output.join("vendor");
    write_vendor_tree(&vendor);
    extra.iter().for_each(|(path, text)| write(&vendor.join(path), text));
    let mut build = script("image/build.sh");
    build
        .arg(binary)
        .arg(&output)
        .env("KESBOX_VENDOR", vendor)
        .env("SOURCE_DATE_EPOCH", "1700000000");
    build
        .env("KESBOX_IMAGE_VERSION", version.to_string())
        .env("KESBOX_IMAGE_KEYS", OUTPUT.join("keys"));
    run_slowly(&mut build).success();
    output.join(format!("kesbox_{version}"))
}

/// A program of the tools tree, which sees `folder` and starts in it.
pub fn in_tools(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = script("tests/system/in-tools.sh");
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin").arg(&*TOOLS).arg(folder).args(arguments);
    command
}

pub fn write(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

/// Stands for a network HSM's client: p11-kit, speaking its protocol over TCP through socat.
fn write_vendor_tree(tree: &Path) {
    let libraries = ["libp11-kit.so.0", "libffi.so.8", "libwrap.so.0"];
    let sources = libraries.map(|name| TOOLS.join("usr/lib/x86_64-linux-gnu").join(name));
    fs::create_dir_all(tree.join("opt/vendor")).unwrap();
    for source in sources.into_iter().chain([TOOLS.join("usr/bin/socat1")]) {
        fs::copy(&source, tree.join("opt/vendor").join(source.file_name().unwrap())).unwrap();
    }
    let (host, port) = super::Vm::HSM;
    let module = format!("remote: |/opt/vendor/socat1 STDIO TCP4:{host}:{port},nodelay\n");
    write(&tree.join("etc/pkcs11/modules/vendor.module"), module);
    write(&tree.join("usr/share/p11-kit/modules/softhsm2.module"), "");
}

fn named(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(|path| repository().join(path))
}

fn script(path: &str) -> Command {
    Command::new(repository().join(path))
}

fn printed_path(command: &mut Command) -> PathBuf {
    run_slowly(command).success().trim().into()
}
