//! A real host and agent with their default settings, and eight slots.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use heddle_client::master::MasterLink;
use heddle_proto::{self as proto, JobState, ListRequest};

use crate::site::{AGENT, HOST, JOBS_IN_CALL, SLOTS, Site, in_runtime, per_second};

const TASKS: u32 = 10_000;
const WAITING: u32 = 100_000;
const MILLION: u32 = 1_000_000;
const MIB: f64 = 1_048_576.0;
const SAMPLES: u32 = 20;
/// Long enough for the machine to go idle, as the peers' benchmark lets it.
const IDLE_GAP: Duration = Duration::from_millis(300);

impl Site {
    /// Takes every slot, until its folder is deleted. Gives its id.
    async fn block(&self) -> Result<u64> {
        let blocker = ["/bin/sh", "-c", "while [ -e marks ]; do sleep 1; done"];
        Ok(self.client.submit(self.job(&blocker, SLOTS, "none")).await?.id)
    }

    /// Submits jobs that cannot start.
    pub(crate) async fn fill_queue(&self, count: u32) -> Result<()> {
        self.rate_of_filling(count, JOBS_IN_CALL).await.map(drop)
    }

    async fn rate_of_filling(&self, count: u32, in_call: u32) -> Result<f64> {
        let blocker = self.block().await?;
        let job = self.job(&["/bin/true"], 1, "none");
        let rate =
            per_second(count, async { self.submit_in_calls(job, count, in_call).await.map(drop) })
                .await?;
        let newest = self.client.list(ListRequest { limit: Some(1), ..Default::default() }).await?;
        ensure!(
            newest
                .iter()
                .any(|job| job.id == blocker + u64::from(count) && job.state() == JobState::Pending)
        );
        Ok(rate)
    }
}

fn on_site(measure: impl AsyncFnOnce(&Site) -> Result<f64>) -> Result<f64> {
    in_runtime(async { measure(&Site::with_agent().await?).await })
}

async fn median_millis(action: impl AsyncFn() -> Result<()>) -> Result<f64> {
    let mut samples = Vec::new();
    for _ in 0..SAMPLES {
        tokio::time::sleep(IDLE_GAP).await;
        samples.push(1e3 / per_second(1, action()).await?);
    }
    crate::median(samples).context("no samples")
}

pub(crate) fn array(output: &str) -> Result<f64> {
    on_site(async |site| per_second(TASKS, site.run(site.job(&["/bin/true"], TASKS, output))).await)
}

pub(crate) fn jobs() -> Result<f64> {
    on_site(async |site| {
        let job = site.job(&["/bin/true"], 1, "none");
        per_second(TASKS, async { site.wait(&site.submit_many(job, TASKS).await?).await }).await
    })
}

pub(crate) fn submissions(in_call: u32) -> Result<f64> {
    on_site(async |site| site.rate_of_filling(WAITING, in_call).await)
}

/// What the host's resident memory grows by, the policy's included.
pub(crate) fn bytes_per_job() -> Result<f64> {
    on_site(async |site| {
        let before = site.resident_bytes(HOST)?;
        site.fill_queue(MILLION).await?;
        Ok((site.resident_bytes(HOST)? - before) / f64::from(MILLION))
    })
}

/// All of the host, with a million tasks of one job waiting.
pub(crate) fn array_memory() -> Result<f64> {
    on_site(async |site| {
        site.block().await?;
        site.client.submit(site.job(&["/bin/true"], MILLION, "none")).await?;
        tokio::time::sleep(IDLE_GAP).await;
        Ok(site.resident_bytes(HOST)? / MIB)
    })
}

pub(crate) fn agent_memory() -> Result<f64> {
    on_site(async |site| Ok(site.resident_bytes(AGENT)? / MIB))
}

/// The longest that the scheduling thread takes to answer, while a swap is under way.
pub(crate) fn swap_gap() -> Result<f64> {
    on_site(async |site| {
        site.fill_queue(WAITING).await?;
        let (mut policies, mut longest) = (site.client.policies(), 0.0_f64);
        let policy = proto::policy_source::Policy::BuiltIn("backfill".into());
        let swap =
            tokio::spawn(async move { policies.set(proto::SetPolicyRequest::from(policy)).await });
        // It goes on past the swap, to include the newcomer's first round.
        let mut probes_after = 10;
        while probes_after > 0 {
            let began = Instant::now();
            site.client.jobs().list_nodes(proto::NodeFilter::default()).await?;
            longest = longest.max(began.elapsed().as_secs_f64() * 1e3);
            probes_after -= u32::from(swap.is_finished());
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        swap.await??;
        Ok(longest)
    })
}

pub(crate) fn latency() -> Result<f64> {
    on_site(async |site| {
        median_millis(async || site.run(site.job(&["/bin/true"], 1, "none")).await).await
    })
}

pub(crate) fn run_command() -> Result<f64> {
    on_site(async |site| {
        let run = async || {
            ensure!(site.command(&["run", "--", "true"]).status().await?.success());
            Ok(())
        };
        median_millis(run).await
    })
}

/// From a master's call to its answer with the grant. The master is a shell that lends its credential.
pub(crate) fn grant() -> Result<f64> {
    on_site(async |site| {
        let script = "echo $HEDDLE_MASTER > draft; mv draft credential; while [ -e marks ]; do sleep 1; done";
        let mut job = site.job(&["/bin/sh", "-c", script], 1, "none");
        job.stages[0].master = Some(Default::default());
        site.client.submit(job).await?;
        let path = site.home.path().join("credential");
        while !path.exists() {
            tokio::time::sleep(IDLE_GAP).await;
        }
        let link = MasterLink::new(site.home.path().into(), std::fs::read_to_string(path)?.trim());
        let link = link.context("no credential")?;
        link.call(&Default::default(), async |host, hello| host.register(hello).await).await?;
        let next = std::cell::RefCell::new(proto::AllocateRequest::default());
        median_millis(async || {
            let asks = vec![proto::Ask { count: 1, ..Default::default() }];
            let request = proto::AllocateRequest { asks, wait_ms: 10_000, ..next.take() };
            let answer = link.call(&request, async |host, all| host.allocate(all).await).await?;
            ensure!(answer.granted.len() == 1, "there was no grant");
            let (response_id, release) = (answer.response_id, vec![answer.granted[0].id]);
            next.replace(proto::AllocateRequest { response_id, release, ..Default::default() });
            Ok(())
        })
        .await
    })
}
