//! Unusual loads, each at two sizes, to show any cost that grows faster than its job.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use heddle_proto::{JobSpec, Resources, Stage};
use tokio::task::JoinSet;

use crate::{
    fleet::NODES,
    site::{SLOTS, Site, in_runtime},
};

const SLOW_SYNC: Duration = Duration::from_millis(5);

/// Each gives the time for a size.
type Load = fn(u32) -> Result<Duration>;

/// With the larger of its sizes.
const LOADS: &[(&str, u32, Load)] = &[
    ("stage-chain", 10_000, stage_chain),
    ("job-chain", 10_000, job_chain),
    ("shapes", 10_000, shapes),
    ("gang", NODES as u32, gang),
    ("users", 2_000, users),
    ("log-mib", 1_000, log),
    ("task-logs", 10_000, task_logs),
    ("cancel", 1_000_000, cancel),
    ("restart", 1_000_000, restart),
];

async fn timed(work: impl Future<Output = Result<()>>) -> Result<Duration> {
    let began = Instant::now();
    work.await?;
    Ok(began.elapsed())
}

impl Site {
    async fn succeed(&self, args: &[&str]) -> Result<()> {
        ensure!(self.command(args).status().await?.success(), "{args:?} failed");
        Ok(())
    }
}

fn stage_chain(stages: u32) -> Result<Duration> {
    in_runtime(async {
        let site = Site::with_stand_ins(1, "").await?;
        let job = site.job(&["true"], 1, "none");
        let stage = |number: u32| Stage {
            name: number.to_string(),
            after: Vec::from_iter(number.checked_sub(1).map(|before| before.to_string())),
            ..job.stages[0].clone()
        };
        timed(site.run(JobSpec { stages: (0..stages).map(stage).collect(), ..job })).await
    })
}

fn job_chain(jobs: u32) -> Result<Duration> {
    in_runtime(async {
        let site = Site::with_stand_ins(1, "").await?;
        let job = site.job(&["true"], 1, "none");
        let first = site.client.submit(JobSpec { held: true, ..job.clone() }).await?.id;
        timed(async {
            let mut last = first;
            for _ in 1..jobs {
                last = site.client.submit(JobSpec { after: vec![last], ..job.clone() }).await?.id;
            }
            site.succeed(&["release", &first.to_string()]).await?;
            site.wait(&[last]).await
        })
        .await
    })
}

/// Every stage asks for another amount of memory, and they queue for a few nodes.
fn shapes(shapes: u32) -> Result<Duration> {
    in_runtime(async {
        let site = Site::with_stand_ins(4, "").await?;
        let job = site.job(&["true"], 5, "none");
        let stage = |number: u32| Stage {
            name: number.to_string(),
            resources: Some(Resources {
                memory_mib: 20_000 + u64::from(number * 7_919 % shapes),
                ..Default::default()
            }),
            ..job.stages[0].clone()
        };
        timed(site.run(JobSpec { stages: (0..shapes).map(stage).collect(), ..job })).await
    })
}

fn gang(members: u32) -> Result<Duration> {
    in_runtime(async {
        let site = Site::with_stand_ins(members as usize, "").await?;
        let mut job = site.job(&["true"], members, "none");
        (job.stages[0].gang, job.stages[0].tasks_per_node) = (true, Some(1));
        timed(site.run(job)).await
    })
}

/// Each has a connection, and runs ten jobs under `fair`.
fn users(users: u32) -> Result<Duration> {
    in_runtime(async {
        let site = Site::with_stand_ins(10, "").await?;
        site.succeed(&["policy", "set", "fair"]).await?;
        let mut clients = Vec::new();
        for user in 0..users {
            let client = site.client_of(&format!("user{user}")).await?;
            // One address may have only so many connections that have yet to show a token.
            client.access().who_am_i(heddle_proto::Empty {}).await?;
            clients.push(client);
        }
        let run = |client: heddle_client::Client| {
            let job = site.job(&["true"], 1, "none");
            async move {
                for _ in 0..10 {
                    client.wait(&[client.submit(job.clone()).await?.id]).await?;
                }
                anyhow::Ok(())
            }
        };
        timed(async {
            JoinSet::from_iter(clients.into_iter().map(run)).join_all().await.into_iter().collect()
        })
        .await
    })
}

/// Written by one task, and streamed by `heddle run` as it goes.
fn log(mib: u32) -> Result<Duration> {
    in_runtime(async {
        let (site, size) = (Site::with_agent().await?, format!("{mib}M"));
        timed(site.succeed(&["run", "--", "/usr/bin/head", "-c", &size, "/dev/zero"])).await
    })
}

fn task_logs(tasks: u32) -> Result<Duration> {
    in_runtime(async {
        let site = Site::with_agent().await?;
        let id = site.client.submit(site.job(&["/bin/echo", "done"], tasks, "")).await?.id;
        site.wait(&[id]).await?;
        timed(site.succeed(&["logs", &id.to_string()])).await
    })
}

fn cancel(jobs: u32) -> Result<Duration> {
    in_runtime(async {
        let site = Site::with_agent().await?;
        site.fill_queue(jobs).await?;
        timed(site.succeed(&["cancel", "--state", "pending"])).await
    })
}

/// With that many jobs waiting.
fn restart(jobs: u32) -> Result<Duration> {
    in_runtime(async {
        let mut site = Site::with_agent().await?;
        site.fill_queue(jobs).await?;
        timed(site.restart_host()).await
    })
}

/// For each refill of a slot, on a disk whose syncs are slow enough to be all that counts.
pub(crate) fn syncs_for_refill() -> Result<f64> {
    const TASKS: u32 = 200;
    in_runtime(async {
        let site = Site::on_slow_disk(SLOW_SYNC).await?;
        let (mut job, before) = (site.job(&["/bin/true"], TASKS, "none"), site.syncs()?);
        job.stages[0].resources =
            Some(Resources { cpu_millis: u64::from(SLOTS) * 1_000, ..Default::default() });
        site.run(job).await?;
        Ok((site.syncs()? - before) as f64 / f64::from(TASKS))
    })
}

/// Of one core, by a host and an agent together.
pub(crate) fn idle_cpu() -> Result<f64> {
    const WATCHED: Duration = Duration::from_secs(8);
    in_runtime(async {
        let site = Site::with_agent().await?;
        let before = site.cpu_time()?;
        tokio::time::sleep(WATCHED).await;
        Ok(100.0 * site.cpu_time()?.saturating_sub(before).div_duration_f64(WATCHED))
    })
}

/// Runs the load of that name, or with `wide`, all. Says whether there was one.
pub(crate) fn run(wanted: &str) -> Result<bool> {
    let loads = Vec::from_iter(LOADS.iter().filter(|(name, ..)| [*name, "wide"].contains(&wanted)));
    for &(name, size, load) in &loads {
        let (small, large) = (load(size / 10)?, load(*size)?);
        let growth = large.div_duration_f64(small);
        println!(
            "{name:<20}{:>8}: {small:>9.2?} {size:>8}: {large:>9.2?} {growth:>6.1}×",
            size / 10
        );
    }
    Ok(!loads.is_empty())
}
