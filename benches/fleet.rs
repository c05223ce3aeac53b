//! A real host with thousands of stand-in agents, each with its own identity and TLS connection.
//! They run nothing: a task ends at once, unless its program is `hold`.

use std::{
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use heddle_client::Client;
use heddle_proto::{
    self as proto, AgentMessage, CreateTokenRequest, Gpu, Hello, NodeSpec, Report, Resources,
    agents_client::AgentsClient, member::Member, report::Exit, route::Route, token::Ticket,
};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::site::{Site, in_runtime, per_second};

pub(crate) const NODES: usize = 5_000;
const JOINING_AT_ONCE: usize = 50;
const JOBS: u32 = 100_000;

/// By all stand-ins of this process.
static LAUNCHES: AtomicU64 = AtomicU64::new(0);

fn node(number: usize) -> NodeSpec {
    let gpu = |n| Gpu { id: format!("GPU-{number}-{n}"), model: "H100".into(), ..Gpu::default() };
    NodeSpec {
        name: format!("node{number:04}"),
        rack: format!("rack{}", number / 40),
        capacity: Some(Resources {
            cpu_millis: 32_000,
            memory_mib: 256 << 10,
            ..Default::default()
        }),
        gpus: (0..if number.is_multiple_of(4) { 8 } else { 0 }).map(gpu).collect(),
        version: proto::VERSION.into(),
        ..NodeSpec::default()
    }
}

/// Returns once it has joined.
async fn stand_in(number: usize, folder: &Path, invitation: Ticket) -> Result<()> {
    let (node, folder) = (node(number), folder.join(number.to_string()));
    std::fs::create_dir(&folder)?;
    let member = Member::open(&folder, &node.name, false, Some(invitation))?;
    let (link, hosts) = member.context("no identity")?.connect().await?;
    let (to_host, messages) = mpsc::unbounded_channel();
    let hello = Hello { protocol: proto::PROTOCOL, node: Some(node), ..Hello::default() };
    to_host.send(AgentMessage { hello: Some(hello), ..Default::default() })?;
    let orders = AgentsClient::new(link).attach(UnboundedReceiverStream::new(messages)).await?;
    tokio::spawn(async move {
        let (mut orders, _hosts) = (orders.into_inner(), hosts);
        while let Ok(Some(order)) = orders.message().await {
            LAUNCHES.fetch_add(order.launch.len() as u64, Relaxed);
            let brief = order.launch.iter().filter(|launch| launch.argv[0] != "hold");
            let report = |attempt, code| Report {
                attempt,
                exit: Some(Exit::Code(code)),
                silent: true,
                ..Report::default()
            };
            let ended =
                brief.map(|launch| report(launch.attempt, (launch.argv[0] == "false").into()));
            let ended = Vec::from_iter(ended.chain(order.stop.iter().map(|&id| report(id, 0))));
            if !ended.is_empty() {
                let _ = to_host.send(AgentMessage { ended, ..Default::default() });
            }
        }
    });
    Ok(())
}

impl Site {
    pub(crate) async fn token(&self, kind: &str, name: &str) -> Result<Ticket> {
        let request =
            CreateTokenRequest { kind: kind.into(), name: name.into(), lifetime_ms: 86_400_000 };
        Ok(self.client.access().create_token(request).await?.into_inner().token.parse()?)
    }

    pub(crate) async fn client_of(&self, user: &str) -> Result<Client> {
        Ok(Client::connect(Route::Remote(self.token("user", user).await?)).await?)
    }

    pub(crate) async fn with_stand_ins(nodes: usize, config: &str) -> Result<Self> {
        let mut files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        files.current = files.maximum;
        rustix::process::setrlimit(rustix::process::Resource::Nofile, files)?;
        let site = Self::host(&["--listen", "127.0.0.1:0"], config).await?;
        let (invitation, folder) = (site.token("join", "").await?, tempfile::tempdir()?);
        let mut joining = JoinSet::new();
        for first in 0..JOINING_AT_ONCE {
            let (invitation, folder) = (invitation.clone(), folder.path().to_owned());
            joining.spawn(async move {
                for number in (first..nodes).step_by(JOINING_AT_ONCE) {
                    stand_in(number, &folder, invitation.clone()).await?;
                }
                anyhow::Ok(())
            });
        }
        joining.join_all().await.into_iter().collect::<Result<()>>()?;
        ensure!(
            site.client.nodes().await?.iter().filter(|node| node.state == "ready").count() == nodes
        );
        Ok(site)
    }

    async fn set_drained(&self, is_drained: bool) -> Result<()> {
        let names = self.client.nodes().await?.into_iter().map(|node| node.name).collect();
        let request = proto::DrainRequest { names, resume: !is_drained, ..Default::default() };
        Ok(self.client.jobs().drain_nodes(request).await.map(drop)?)
    }

    /// Separate jobs, from their submission to their end.
    pub(crate) async fn churn(&self) -> Result<f64> {
        let job = self.job(&["true"], 1, "none");
        per_second(JOBS, async { self.wait(&self.submit_many(job, JOBS).await?).await }).await
    }
}

/// Separate jobs that wait already, from when the nodes open until the agents have every launch.
pub(crate) fn backlog() -> Result<f64> {
    in_runtime(async {
        let site = Site::with_stand_ins(NODES, "").await?;
        site.set_drained(true).await?;
        site.submit_many(site.job(&["hold"], 1, "none"), JOBS).await?;
        let goal = LAUNCHES.load(Relaxed) + u64::from(JOBS);
        let launch_all = async {
            site.set_drained(false).await?;
            while LAUNCHES.load(Relaxed) < goal {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            Ok(())
        };
        per_second(JOBS, launch_all).await
    })
}

pub(crate) fn churn() -> Result<f64> {
    in_runtime(async { Site::with_stand_ins(NODES, "").await?.churn().await })
}
