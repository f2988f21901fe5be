//! How fast keys are created, beside another kesbox and Vault on its Raft storage.

use std::any::Any;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use kesbox_harness::{Etcd, Vault};

use super::Bench;
use crate::calls::Api;
use crate::load::Endpoint;
use crate::markdown::{Table, figure, micros_each};
use crate::site::{KEY, govern};
use crate::system::cpu_time;

const WRITERS: [usize; 3] = [1, 16, 64];
const TABLE: Table<4> = Table {
    text_columns: 1,
    columns: [("Server", 17), ("Writers", 0), ("A second", 0), ("CPU µs", 0)],
};

/// A name, and the processes and files that go when it does.
type Server = (String, Endpoint, Box<dyn Any>);

pub(super) fn run(bench: &Bench) -> Result<()> {
    let other = bench.other.map(Path::canonicalize).transpose()?;
    let programs =
        [("kesbox", None)].into_iter().chain(other.as_deref().map(|it| ("other", Some(it))));
    let mut servers = Vec::new();
    for (name, program) in programs {
        let stores = [
            ("SQLite", None),
            ("etcd of 1", Some(Etcd::cluster(1))),
            ("etcd of 3", Some(Etcd::cluster(3))),
        ];
        for (store, etcd) in stores {
            let name = format!("{name}, {store}");
            servers.push(bench.cores.start_apart(|| Ok(kesbox(bench, name, program, etcd)))?);
        }
        bench.cores.use_all()?;
    }
    servers.push(bench.cores.start_apart(|| Ok(vault(bench)))?);

    bench.page.heading(&TABLE);
    for writers in WRITERS {
        let count = (bench.crowd as usize * (writers + 6) / 350).max(writers);
        let mut times = vec![Vec::new(); servers.len()];
        for round in 0..bench.rounds {
            let keys =
                Vec::from_iter((0..count).map(|key| format!("{KEY}-{writers}-{round}-{key}")));
            for ((_, endpoint, _), times) in servers.iter().zip(&mut times) {
                let (cpu_before, started) = (cpu_time(&endpoint.pids)?, Instant::now());
                endpoint.create_at_once(writers, &keys)?;
                times.push((started.elapsed(), cpu_time(&endpoint.pids)? - cpu_before));
            }
        }
        for ((name, ..), mut times) in servers.iter().zip(times) {
            times.sort();
            let (wall, cpu) = times[times.len() / 2];
            let (rate, cpu) =
                (figure(count as f64 / wall.as_secs_f64()), micros_each(cpu, count as u64));
            bench.page.row(&TABLE, &[name.clone(), writers.to_string(), rate, cpu]);
        }
    }
    bench.page.paragraph(
        "Each server has one core, which its HSM worker shares, and the servers take turns. etcd's \
         members run on any core, and their CPU time is not counted. Vault has no audit device.",
    );
    Ok(())
}

fn kesbox(bench: &Bench, name: String, program: Option<&Path>, etcd: Option<Etcd>) -> Server {
    let (mut node, fleet) = (bench.site.node_of(program), bench.site.fleet(1));
    if let Some(etcd) = &etcd {
        etcd.attach(&mut node);
    }
    govern(&mut node, &fleet).init().start();
    (name, bench.site.endpoint(&node), Box::new((node, fleet, etcd)))
}

fn vault(bench: &Bench) -> Server {
    let vault = Vault::on_raft(bench.site.pki.clone());
    vault.mount("transit", "transit");
    let api = Api::Transit { token: vault.root_token.clone() };
    (
        "vault, Raft".into(),
        bench.site.endpoint_at(vault.url(), api, vec![vault.pid()]),
        Box::new(vault),
    )
}
