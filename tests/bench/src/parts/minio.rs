//! What kesbox adds to real MinIO's encrypted objects, beside the static key that MinIO has built in.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kesbox_harness::{Minio, Run};
use reqwest::blocking::{Client, RequestBuilder};

use super::Bench;
use crate::markdown::{Table, figure, micros_each};
use crate::site::{KEY, processes};
use crate::system::cpu_time;

const CLIENTS: [usize; 2] = [1, 8];
const OBJECT: [u8; 4096] = [7; 4096];
const TABLE: Table<6> = Table {
    text_columns: 2,
    columns: [
        ("Work", 7),
        ("MinIO's key", 0),
        ("Clients", 0),
        ("Objects a second", 0),
        ("MinIO CPU µs", 0),
        ("kesbox CPU µs", 0),
    ],
};

#[derive(Clone, Copy, Debug)]
enum Work {
    Put,
    Get,
    List,
}

pub(super) fn run(bench: &Bench) -> Result<()> {
    bench.cores.use_all()?;
    let (key, fleet) = (format!("{KEY}-minio"), bench.site.fleet(1));
    let node = bench.site.serving(&fleet, std::slice::from_ref(&key))?;
    let (mut alone, mut served) = (Minio::configured(), Minio::configured());
    alone.env("MINIO_KMS_SECRET_KEY", format!("{key}:{}=", "A".repeat(43)));
    served.use_kms(&[&node], &bench.site.root, &key);
    for minio in [&mut alone, &mut served] {
        minio.start().make_bucket("data");
        minio.mc(&["encrypt", "set", "sse-s3", "local/data"]).succeeds();
        minio.mc(&["anonymous", "set", "public", "local/data"]).succeeds();
    }
    let sides = [("built in", &alone, Vec::new()), ("in kesbox", &served, processes(&node))];
    let (http, count) = (Client::builder().no_proxy().build()?, bench.crowd.clamp(80, 10_000) / 10);

    bench.page.heading(&TABLE);
    for clients in CLIENTS {
        for work in [Work::Put, Work::Get, Work::List] {
            let mut rounds = [Vec::new(), Vec::new()];
            for round in 0..bench.rounds {
                for ((_, minio, kesbox), rounds) in sides.iter().zip(&mut rounds) {
                    let cpu = || anyhow::Ok([cpu_time(&[minio.pid()])?, cpu_time(kesbox)?]);
                    let (bucket, before) = (minio.url() + "/data", cpu()?);
                    let each = count as usize / clients;
                    let wall = at_once(clients, |client| {
                        work.perform(&http, &bucket, &format!("{clients}-{round}-{client}/"), each)
                    })?;
                    let after = cpu()?;
                    rounds.push((wall, [0, 1].map(|side| after[side] - before[side])));
                }
            }
            for ((name, ..), mut rounds) in sides.iter().zip(rounds) {
                rounds.sort();
                let (wall, cpu) = rounds[rounds.len() / 2];
                let [minio, kesbox] = cpu.map(|cpu| micros_each(cpu, count.into()));
                let (work, rate) =
                    (format!("{work:?}"), figure(f64::from(count) / wall.as_secs_f64()));
                bench.page.row(
                    &TABLE,
                    &[work, name.to_string(), clients.to_string(), rate, minio, kesbox],
                );
            }
        }
    }
    bench.page.paragraph(
        "Objects of 4 KiB under SSE-S3, over plain HTTP with no signatures. The two MinIOs take \
         turns, and share the cores with kesbox and the load. CPU time is for each object.",
    );
    Ok(())
}

impl Work {
    fn perform(self, http: &Client, bucket: &str, folder: &str, count: usize) -> Result<()> {
        let mut objects = (0..count).map(|object| format!("{bucket}/{folder}{object}"));
        let encrypted = |request: RequestBuilder| {
            let reply = request.send()?.error_for_status()?;
            ensure!(reply.headers().contains_key("x-amz-server-side-encryption"), "not encrypted");
            Ok(reply.bytes()?)
        };
        match self {
            Self::Put => {
                objects.try_for_each(|url| encrypted(http.put(url).body(&OBJECT[..])).map(drop))
            }
            Self::Get => objects.try_for_each(|url| {
                ensure!(encrypted(http.get(url))? == OBJECT[..], "another object came back");
                Ok(())
            }),
            Self::List => {
                let request = http.get(bucket).query(&[("list-type", "2"), ("prefix", folder)]);
                let listed = request.send()?.error_for_status()?.text()?.matches("<Key>").count();
                ensure!(listed == count, "{listed} of {count} objects are listed");
                Ok(())
            }
        }
    }
}

fn at_once(clients: usize, work: impl Fn(usize) -> Result<()> + Sync) -> Result<Duration> {
    let (started, work) = (Instant::now(), &work);
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..clients).map(|client| scope.spawn(move || work(client))));
        threads.into_iter().try_for_each(|thread| thread.join().expect("the load does not panic"))
    })?;
    Ok(started.elapsed())
}
