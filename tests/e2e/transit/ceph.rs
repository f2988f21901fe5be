//! Ceph's gateway, on a cluster of one monitor and one disk in memory.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use kesbox_harness::{Daemon, Port, Run, eventually};

use super::site::Site;

const CLUSTER: &str = "7e57c1a5-0000-4000-8000-000000000001";
const DISK: &str = "7e57c1a5-0000-4000-8000-000000000002";

/// Where tests/install-ceph.sh has unpacked the packages.
fn unpacked(path: &str) -> PathBuf {
    std::env::home_dir().unwrap().join(".cache/kesbox/tools/ceph").join(path)
}

fn libraries() -> PathBuf {
    unpacked(&format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH))
}

fn with_ceph(site: &Site, program: &str, args: &str) -> Command {
    let basic = unpacked(&format!("lib/{}-linux-gnu", std::env::consts::ARCH));
    let search_path = std::env::join_paths([libraries(), libraries().join("ceph"), basic]);
    let mut command = site.run(program, "UNUSED", args);
    command
        .env("LD_LIBRARY_PATH", search_path.unwrap())
        .env("CEPH_CONF", site.node.path("ceph.conf"));
    command.env("PYTHONPATH", unpacked("usr/lib/python3/dist-packages"));
    command
}

fn configure(site: &Site, monitor: &Port, gateway: &Port) {
    let (folder, libraries) = (site.node.path(""), libraries());
    let (folder, libraries) = (folder.display(), libraries.display());
    let (monitor, gateway) = (monitor.address(), gateway.address());
    let from_the_manual = site.block("rgw crypt").replace("/etc/ceph/", &folder.to_string());
    let config = format!(
        "[global]
         fsid = {CLUSTER}
         mon host = v2:{monitor}
         public addr = 127.0.0.1
         cluster addr = 127.0.0.1
         ms bind msgr1 = false
         ms mon client mode = crc
         auth cluster required = none
         auth service required = none
         auth client required = none
         mon allow pool size one = true
         mon data avail crit = 0
         osd pool default size = 1
         osd pool default min size = 1
         osd pool default pg num = 1
         osd pool default pgp num = 1
         osd pool default pg autoscale mode = off
         osd crush chooseleaf type = 0
         osd objectstore = memstore
         paxos propose interval = 0.05
         plugin dir = {libraries}/ceph
         erasure code dir = {libraries}/ceph/erasure-code
         osd class dir = {libraries}/rados-classes
         run dir = {folder}
         crash dir = {folder}
         admin socket =
         log file =
         mon cluster log file = {folder}cluster.log
         keyring = {folder}keyring
         mon data = {folder}mon
         osd data = {folder}osd
         [mon.a]
         public addr = v2:{monitor}
         [client.rgw]
         rgw data = {folder}rgw
         rgw frontends = beast endpoint={gateway}
         rgw crypt require ssl = false
         {from_the_manual}"
    );
    site.write("ceph.conf", String::from_iter(config.lines().flat_map(|it| [it.trim(), "\n"])));
    for name in ["mon", "osd", "rgw"] {
        fs::create_dir(site.node.path(name)).unwrap();
    }
}

#[test]
#[ignore = "needs conda-forge"]
fn cephs_gateway_encrypts_objects() {
    let (site, monitor, gateway) = (Site::under_template("ceph"), Port::reserve(), Port::reserve());
    configure(&site, &monitor, &gateway);
    let ceph = |line: &str| {
        let (program, args) = line.split_once(' ').unwrap();
        with_ceph(&site, &format!("../ceph/usr/bin/{program}"), args)
    };
    let address = monitor.address();
    ceph(&format!("monmaptool --create --addv a [v2:{address}] --fsid {CLUSTER} map")).succeeds();
    ceph("ceph-mon --mkfs -i a --monmap map").succeeds();
    let _monitor = Daemon::start(&mut ceph("ceph-mon -d -i a"));
    // The `ceph` command would need more of Python's packages.
    let add_disk = format!(
        r#"import rados
with rados.Rados(conffile="") as cluster:
    exit(cluster.mon_command('{{"prefix": "osd new", "uuid": "{DISK}"}}', b"")[0])"#
    );
    with_ceph(&site, "/usr/bin/python3", "-B -c").arg(add_disk).succeeds();
    ceph(&format!("ceph-osd -i 0 --mkfs --osd-uuid {DISK}")).succeeds();
    let _disk = Daemon::start(&mut ceph("ceph-osd -d -i 0"));
    // Before the gateway starts, or the two would each create a zone.
    ceph("radosgw-admin user create --uid t --display-name t --access-key AKIDDUMMY --secret dummysecret")
        .succeeds();
    let _gateway = Daemon::start(&mut ceph("radosgw -d -n client.rgw"));

    let host = format!("http://AKIDDUMMY:dummysecret@{}", gateway.address());
    let mc = |args: &str| site.run("mc", "UNUSED", args).env("MC_HOST_s3", &host).run();
    eventually("the gateway serves", || mc("mb -p s3/bucket").code == Some(0));
    site.write("object", "hunter2");
    mc("cp --enc-kms s3/bucket=app-key object s3/bucket/old").success();
    site.rotate();
    mc("cp --enc-kms s3/bucket=app-key object s3/bucket/new").success();
    for name in ["old", "new"] {
        assert_eq!(mc(&format!("cat s3/bucket/{name}")).success(), "hunter2");
    }
    site.node.cli(&["key", "retire", "app-key", "1"]).succeeds();
    mc("cat s3/bucket/old").failure();
    assert_eq!(mc("cat s3/bucket/new").success(), "hunter2");
}
