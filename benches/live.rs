//! A real host and agent with their default settings, and eight slots.

use std::{
    os::unix::ffi::OsStrExt,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use heddle_client::Client;
use heddle_proto::{self as proto, JobSpec, JobState, ListRequest, Stage};
use tokio::{
    process::{Child, Command},
    task::JoinSet,
};

const SLOTS: u32 = 8;
const TASKS: u32 = 10_000;
const IN_FLIGHT: u32 = 200;
const SAMPLES: u32 = 20;
/// Long enough for the machine to go idle, as the peers' benchmark lets it.
const IDLE_GAP: Duration = Duration::from_millis(300);

struct Site {
    client: Client,
    _daemons: [Child; 2],
    home: tempfile::TempDir,
}

fn heddle(home: &tempfile::TempDir, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heddle"));
    command.args(args).env_clear().env("HEDDLE_HOME", home.path());
    command.stderr(Stdio::null()).kill_on_drop(true);
    command
}

impl Site {
    /// Warm-up tasks must leave marks, to show that a reported success means a real process.
    async fn start() -> Result<Self> {
        // Not the system's temporary folder, which may be in memory, where syncing costs nothing.
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        let agent = ["agent", "--cpus", &SLOTS.to_string()];
        let daemons = [heddle(&home, &["host"]).spawn()?, heddle(&home, &agent).spawn()?];
        let site = Self { client: Client::connect(home.path()).await?, _daemons: daemons, home };
        site.run(site.job(&["/bin/sh", "-c", "printf x >> marks"], SLOTS, "none")).await?;
        ensure!(std::fs::read(site.home.path().join("marks"))?.len() == SLOTS as usize);
        Ok(site)
    }

    fn job(&self, argv: &[&'static str], tasks: u32, output: &str) -> JobSpec {
        let command = proto::Command {
            argv: argv.iter().map(|&word| word.into()).collect(),
            cwd: self.home.path().as_os_str().as_bytes().to_vec().into(),
            output: output.into(),
            ..Default::default()
        };
        let stages = vec![Stage { command: Some(command), tasks: Some(tasks), ..Stage::default() }];
        JobSpec { stages, environment: "PATH=/usr/bin:/bin\0HOME=/\0".into(), ..JobSpec::default() }
    }

    async fn run(&self, job: JobSpec) -> Result<()> {
        self.wait(&[self.client.submit(job).await?.id]).await
    }

    async fn wait(&self, ids: &[u64]) -> Result<()> {
        let ends = self.client.wait(ids).await?;
        ensure!(ends.iter().all(|end| end.state() == JobState::Succeeded), "a job failed");
        Ok(())
    }

    async fn submit_many(&self, job: JobSpec, count: u32) -> Result<Vec<u64>> {
        let mut submitters = JoinSet::new();
        for _ in 0..IN_FLIGHT {
            let (client, job) = (self.client.clone(), job.clone());
            submitters.spawn(async move {
                let mut ids = Vec::new();
                for _ in 0..count / IN_FLIGHT {
                    ids.push(client.submit(job.clone()).await?.id);
                }
                anyhow::Ok(ids)
            });
        }
        Ok(submitters.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }
}

fn on_site(measure: impl AsyncFnOnce(&Site) -> Result<f64>) -> Result<f64> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async { measure(&Site::start().await?).await })
}

async fn per_second(count: u32, work: impl Future<Output = Result<()>>) -> Result<f64> {
    let began = Instant::now();
    work.await?;
    Ok(f64::from(count) / began.elapsed().as_secs_f64())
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

/// The jobs wait for one that no node can hold, so that none starts.
pub(crate) fn submissions() -> Result<f64> {
    on_site(async |site| {
        let mut gate = site.job(&["/bin/true"], SLOTS + 1, "none");
        gate.stages[0].gang = true;
        let job = JobSpec {
            after: vec![site.client.submit(gate).await?.id],
            ..site.job(&["/bin/true"], 1, "none")
        };
        let count = 5 * TASKS;
        let rate =
            per_second(count, async { site.submit_many(job, count).await.map(drop) }).await?;
        ensure!(site.client.list(ListRequest::default()).await?.len() == count as usize + 1);
        Ok(rate)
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
            ensure!(heddle(&site.home, &["run", "--", "true"]).status().await?.success());
            Ok(())
        };
        median_millis(run).await
    })
}
