//! Times every page and listing on a small cluster and on a large one with a long history.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use heddle_proto::{JobSpec, Resources};
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
};

use crate::{
    fleet::NODES,
    site::{IN_FLIGHT, Site, in_runtime},
};

const SMALL: (usize, u32) = (40, 1_000);
const LARGE: (usize, u32) = (NODES, 1_000_000);
const USERS: u32 = 50;
const SAMPLES: usize = 41;
const DASHBOARDS: usize = 20;
/// As the dashboard's script does.
const REFRESH: Duration = Duration::from_secs(2);
/// For the host to bring its aids to searching up to date, which a first search has it do.
const SETTLING: Duration = Duration::from_secs(10);
const QUEUES: &str = "queue = [{ name = 'q0' }, { name = 'q1' }, { name = 'q2' }, { name = 'idle' }, { name = 'default' }]";

/// Those that begin with a slash are pages.
const REQUESTS: &[&str] = &[
    "/view/overview",
    "/view/jobs",
    "/view/jobs?before=500",
    "/view/jobs?state=failed",
    "/view/jobs?state=cancelled",
    "/view/jobs?state=running",
    "/view/jobs?user=user7",
    "/view/jobs?user=nobody",
    "/view/jobs?queue=idle",
    "/view/jobs?q=train",
    "/view/jobs?q=needle",
    "/view/jobs/500",
    "/view/queues",
    "/view/nodes",
    "/view/nodes?state=troubled",
    "/view/nodes?q=node0033",
    "/view/nodes/node0000",
    "/view/policy",
    "/view/usage",
    "/metrics",
    "jobs",
    "jobs --all",
    "jobs --all --user user7 --limit 20",
    "jobs --all --search needle",
    "show 500",
    "why 500",
    "nodes",
    "nodes --gpus",
    "queues",
    "policy show",
    "events",
    "usage",
    "audit",
];

struct Cluster {
    site: Site,
    address: String,
    token: String,
}

async fn get(address: &str, token: &str, path: &str) -> Result<()> {
    let (mut stream, mut answer) = (TcpStream::connect(address).await?, Vec::new());
    let request = format!(
        "GET {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\nConnection: close\r\n\r\n"
    );
    stream.write_all(request.as_bytes()).await?;
    stream.read_to_end(&mut answer).await?;
    ensure!(answer.starts_with(b"HTTP/1.1 200"), "{path}: {}", String::from_utf8_lossy(&answer));
    Ok(())
}

impl Cluster {
    async fn new((nodes, jobs): (usize, u32)) -> Result<Self> {
        let site = Site::with_stand_ins(nodes, QUEUES).await?;
        site.run(JobSpec { name: "needle".into(), ..site.job(&["true"], 1, "none") }).await?;
        let mut submitters = JoinSet::new();
        for submitter in 0..IN_FLIGHT {
            let client = site.client_of(&format!("user{}", submitter % USERS)).await?;
            let (good, bad) = (site.job(&["true"], 1, "none"), site.job(&["false"], 1, "none"));
            submitters.spawn(async move {
                let (mut random, mut last) = (StdRng::seed_from_u64(submitter.into()), 0);
                for _ in 0..jobs / IN_FLIGHT {
                    let kind =
                        ["train", "eval", "etl", "sweep"].choose(&mut random).context("none")?;
                    let name = format!("{kind}-{:08x}", random.random::<u32>());
                    let job = if random.random_ratio(1, 20) { &bad } else { &good };
                    let queue = format!("q{}", submitter % 3);
                    last = client.submit(JobSpec { name, queue, ..job.clone() }).await?.id;
                }
                anyhow::Ok(client.wait(&[last]).await.map(drop)?)
            });
        }
        submitters.join_all().await.into_iter().collect::<Result<()>>()?;
        // Half of the GPUs are held, by a job for every two nodes.
        let mut held = site.job(&["hold"], 2, "none");
        held.stages[0].resources = Some(Resources { gpu_millis: 1_000, ..Default::default() });
        for _ in 0..nodes / 2 {
            site.client.submit(held.clone()).await?;
        }
        let link = site.client.access().create_link(heddle_proto::Empty {}).await?.into_inner();
        let address = link.url.split('/').nth(2).context("no address")?.into();
        Ok(Self { token: site.token("admin", "root").await?.secret.to_string(), site, address })
    }

    async fn millis(&self, request: &str) -> Result<f64> {
        let began = Instant::now();
        if request.starts_with('/') {
            get(&self.address, &self.token, request).await?;
        } else {
            let status = self.site.command(&Vec::from_iter(request.split(' '))).status().await?;
            ensure!(status.success(), "{request} failed");
        }
        Ok(began.elapsed().as_secs_f64() * 1e3)
    }

    /// They stay open until the set is dropped.
    fn open_dashboards(&self) -> JoinSet<Result<()>> {
        let pages = REQUESTS.iter().filter(|request| request.starts_with('/')).cycle();
        let open = |(number, path): (usize, &'static &str)| {
            let (address, token) = (self.address.clone(), self.token.clone());
            async move {
                tokio::time::sleep(REFRESH * number as u32 / DASHBOARDS as u32).await;
                loop {
                    get(&address, &token, path).await?;
                    tokio::time::sleep(REFRESH).await;
                }
            }
        };
        pages.take(DASHBOARDS).enumerate().map(open).collect()
    }
}

pub(crate) fn run() -> Result<()> {
    in_runtime(async {
        let clusters = [Cluster::new(SMALL).await?, Cluster::new(LARGE).await?];
        clusters[1].millis("jobs --all --search needle").await?;
        tokio::time::sleep(SETTLING).await;
        for request in REQUESTS {
            let mut samples = [Vec::new(), Vec::new()];
            for turn in 0..2 * SAMPLES {
                samples[turn % 2].push(clusters[turn % 2].millis(request).await?);
            }
            let [small, large] = samples.map(|samples| crate::median(samples).unwrap_or(f64::NAN));
            println!("{request:<38}{small:>7.2} ms {large:>7.2} ms {:>6.1}×", large / small);
        }
        let (large, mut rates) = (&clusters[1], [Vec::new(), Vec::new()]);
        for turn in 0..10 {
            let mut open = (turn % 2 == 1).then(|| large.open_dashboards());
            rates[turn % 2].push(large.site.churn().await?);
            open.as_mut().and_then(JoinSet::try_join_next).transpose()?.transpose()?;
        }
        let [closed, open] = rates.map(|rates| crate::median(rates).unwrap_or(f64::NAN));
        println!("jobs a second: {closed:.0}, and {open:.0} with {DASHBOARDS} dashboards open");
        Ok(())
    })
}
