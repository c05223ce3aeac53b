//! A real host with its default settings, and what the benchmarks do with it.

use std::{
    os::unix::ffi::OsStrExt,
    path::Path,
    process::Stdio,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use heddle_client::Client;
use heddle_proto::{self as proto, JobSpec, JobState, Stage};
use procfs::process::Process;
use tokio::{
    process::{Child, Command},
    task::JoinSet,
};

pub(crate) const SLOTS: u32 = 8;
/// Positions among the daemons.
pub(crate) const HOST: usize = 0;
pub(crate) const AGENT: usize = 1;
pub(crate) const IN_FLIGHT: u32 = 200;
pub(crate) const JOBS_IN_CALL: u32 = 50;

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
    async fn start(config: &str, adjust: impl FnOnce(&mut Command, &Path)) -> Result<Self> {
        // Not the system's temporary folder, which may be in memory, where syncing costs nothing.
        let home = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
        std::fs::write(home.path().join("config.toml"), config)?;
        let mut host = heddle(&home, &["host"]);
        adjust(&mut host, home.path());
        let daemons = vec![host.spawn()?];
        Ok(Self { client: Client::connect(home.path()).await?, daemons, home })
    }

    pub(crate) async fn host(flags: &[&str], config: &str) -> Result<Self> {
        Self::start(config, |host, _| _ = host.args(flags)).await
    }

    /// Warm-up tasks must leave marks, to show that a reported success means a real process.
    pub(crate) async fn add_agent(mut self) -> Result<Self> {
        self.daemons.push(self.command(&["agent", "--cpus", &SLOTS.to_string()]).spawn()?);
        self.run(self.job(&["/bin/sh", "-c", "printf x >> marks"], SLOTS, "none")).await?;
        ensure!(std::fs::read(self.home.path().join("marks"))?.len() == SLOTS as usize);
        Ok(self)
    }

    /// With `HEDDLE_BENCH_STORE`, the host keeps its state in that PostgreSQL database.
    pub(crate) async fn with_agent() -> Result<Self> {
        let store = std::env::var_os("HEDDLE_BENCH_STORE").map(|url| ("HEDDLE_STORE", url));
        Self::start("", |host, _| _ = host.envs(store)).await?.add_agent().await
    }

    /// Each of the host's syncs takes this much longer, and is counted.
    pub(crate) async fn on_slow_disk(delay: Duration) -> Result<Self> {
        let library = concat!(env!("CARGO_TARGET_TMPDIR"), "/slow_sync.so");
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../benches/slow_sync.c");
        ensure!(
            Command::new("cc")
                .args(["-shared", "-fPIC", "-o", library, source])
                .status()
                .await?
                .success()
        );
        let slow_down = |host: &mut Command, home: &Path| {
            host.env("LD_PRELOAD", library).env("SYNC_MARKS", home.join("syncs"));
            host.env("SYNC_MICROS", delay.as_micros().to_string());
        };
        Self::start("", slow_down).await?.add_agent().await
    }

    pub(crate) fn syncs(&self) -> Result<u64> {
        Ok(self.home.path().join("syncs").metadata()?.len())
    }

    /// As after a crash. It returns once the new host's policy is running.
    pub(crate) async fn restart_host(&mut self) -> Result<()> {
        self.daemons[HOST].kill().await?;
        self.daemons[HOST] = self.command(&["host"]).spawn()?;
        let is_running =
            |status: tonic::Response<proto::PolicyStatus>| status.get_ref().state == "running";
        while !self.client.policies().show(proto::Empty {}).await.is_ok_and(is_running) {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }

    pub(crate) fn command(&self, args: &[&str]) -> Command {
        heddle(&self.home, args)
    }

    pub(crate) fn process(&self, daemon: usize) -> Result<Process> {
        Ok(Process::new(self.daemons[daemon].id().context("it has exited")? as i32)?)
    }

    pub(crate) fn resident_bytes(&self, daemon: usize) -> Result<f64> {
        Ok(self.process(daemon)?.status()?.vmrss.context("no VmRSS")? as f64 * 1024.0)
    }

    /// Of the host and the agent together.
    pub(crate) fn cpu_time(&self) -> Result<Duration> {
        let mut nanos = 0;
        for daemon in 0..self.daemons.len() {
            for thread in self.process(daemon)?.tasks()? {
                nanos += thread?.schedstat()?.sum_exec_runtime;
            }
        }
        Ok(Duration::from_nanos(nanos))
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
        self.submit_in_calls(job, count, JOBS_IN_CALL).await
    }

    /// However many are in a call, [`IN_FLIGHT`] jobs are on their way at once.
    pub(crate) async fn submit_in_calls(
        &self,
        job: JobSpec,
        count: u32,
        each: u32,
    ) -> Result<Vec<u64>> {
        let mut submitters = JoinSet::new();
        for _ in 0..IN_FLIGHT / each {
            let (client, job) = (self.client.clone(), job.clone());
            submitters.spawn(async move {
                let mut ids = Vec::new();
                for _ in 0..count / IN_FLIGHT {
                    let answers = match each {
                        1 => vec![client.submit(job.clone()).await],
                        _ => client.submit_all(vec![job.clone(); each as usize]).await?,
                    };
                    answers
                        .into_iter()
                        .try_for_each(|answer| answer.map(|job| ids.push(job.id)))?;
                }
                anyhow::Ok(ids)
            });
        }
        Ok(submitters.join_all().await.into_iter().collect::<Result<Vec<_>>>()?.concat())
    }
}
