//! A real host with its default settings, and what the benchmarks do with it.

use std::{os::unix::ffi::OsStrExt, process::Stdio, time::Instant};

use anyhow::{Context, Result, ensure};
use heddle_client::Client;
use heddle_proto::{self as proto, JobSpec, JobState, Stage};
use tokio::{
    process::{Child, Command},
    task::JoinSet,
};

pub(crate) const SLOTS: u32 = 8;
/// Positions among the daemons.
pub(crate) const HOST: usize = 0;
pub(crate) const IN_FLIGHT: u32 = 200;

pub(crate) struct Site {
    pub(crate) client: Client,
    daemons: Vec<Child>,
    pub(crate) home: tempfile::TempDir,
}

fn heddle(home: &tempfile::TempDir, args: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_heddle"));
    command.args(args).env_clear().env("HEDDLE_HOME", home.path());
    command.stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    command
}

pub(crate) fn in_runtime<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

pub(crate) async fn per_second(count: u32, work: impl Future<Output = Result<()>>) -> Result<f64> {
    let began = Instant::now();
    work.await?;
    Ok(f64::from(count) / began.elapsed().as_secs_f64())
}

impl Site {
    pub(crate) async fn host(flags: &[&str], config: &str) -> Result<Self> {
        // Not the system's temporary folder, which may be in memory, where syncing costs nothing.
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        std::fs::write(home.path().join("config.toml"), config)?;
        let daemons = vec![heddle(&home, &["host"]).args(flags).spawn()?];
        Ok(Self { client: Client::connect(home.path()).await?, daemons, home })
    }

    /// Warm-up tasks must leave marks, to show that a reported success means a real process.
    pub(crate) async fn with_agent() -> Result<Self> {
        let mut site = Self::host(&[], "").await?;
        site.daemons.push(site.command(&["agent", "--cpus", &SLOTS.to_string()]).spawn()?);
        site.run(site.job(&["/bin/sh", "-c", "printf x >> marks"], SLOTS, "none")).await?;
        ensure!(std::fs::read(site.home.path().join("marks"))?.len() == SLOTS as usize);
        Ok(site)
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        heddle(&self.home, args)
    }

    pub(crate) fn resident_bytes(&self, daemon: usize) -> Result<f64> {
        let pid = self.daemons[daemon].id().context("it has exited")?;
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        let kib = status.split("VmRSS:").nth(1).and_then(|rest| rest.split_whitespace().next());
        Ok(kib.context("no VmRSS")?.parse::<f64>()? * 1024.0)
    }

    pub(crate) fn job(&self, argv: &[&'static str], tasks: u32, output: &str) -> JobSpec {
        let command = proto::Command {
            argv: argv.iter().map(|&word| word.into()).collect(),
            cwd: self.home.path().as_os_str().as_bytes().to_vec().into(),
            output: output.into(),
            ..Default::default()
        };
        let stages = vec![Stage { command: Some(command), tasks: Some(tasks), ..Stage::default() }];
        JobSpec { stages, environment: "PATH=/usr/bin:/bin\0HOME=/\0".into(), ..JobSpec::default() }
    }

    pub(crate) async fn run(&self, job: JobSpec) -> Result<()> {
        self.wait(&[self.client.submit(job).await?.id]).await
    }

    pub(crate) async fn wait(&self, ids: &[u64]) -> Result<()> {
        let ends = self.client.wait(ids).await?;
        ensure!(ends.iter().all(|end| end.state() == JobState::Succeeded), "a job failed");
        Ok(())
    }

    pub(crate) async fn submit_many(&self, job: JobSpec, count: u32) -> Result<Vec<u64>> {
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
