//! The commands that change jobs: `cancel`, `hold`, `release`, `requeue`, `retry` and `update`.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use clap::{ArgGroup, Args};
use heddle_client::{Client, Error, patiently};
use heddle_core::units;
use heddle_proto::{Empty, HoldRequest, JobIds, ListRequest, RetryRequest, UpdateRequest};

use crate::{
    connect,
    report::Selection,
    terminal::{self, print, tell},
};

/// Most tasks stop at once, and then `cancel` can say that they have.
const CANCEL_PATIENCE: Duration = Duration::from_secs(1);
/// A call holds up scheduling for as long as it takes.
const IDS_IN_CALL: usize = 10_000;

fn counted(count: impl TryInto<u64>, noun: &str) -> String {
    units::counted(count.try_into().unwrap_or(0) * 1_000, noun)
}

fn whole_limit(text: &str) -> Result<u64> {
    ensure!(!text.trim().starts_with('+'), "give the whole limit, and not what to add to it");
    Ok(units::parse_duration(text)?)
}

async fn report_jobs(client: &Client, ids: &[u64], json: bool) -> Result<()> {
    let mut jobs = Vec::new();
    for ids in ids.chunks(IDS_IN_CALL).filter(|_| json) {
        jobs.extend(client.list(ListRequest { ids: ids.into(), ..Default::default() }).await?);
    }
    terminal::report(json, &jobs, |_| Ok(()))
}

#[derive(Args)]
pub(crate) struct Jobs {
    /// The jobs, unless flags select them
    #[arg(value_name = "ID", conflicts_with_all = ["Selection", "all_users"])]
    ids: Vec<u64>,
    /// Select among everybody's jobs [default: your own, unless --user is given]
    #[arg(long, conflicts_with = "user")]
    all_users: bool,
    #[command(flatten)]
    selection: Selection,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Act {
    Cancel,
    Hold,
    Release,
    Requeue,
}

impl Jobs {
    /// A selection finds only jobs that have not ended.
    async fn find(self, client: &Client) -> Result<Vec<u64>> {
        let Some(filter) = self.selection.filter() else {
            if self.ids.is_empty() {
                bail!("name some jobs, by id or with --user, --queue, --name, --state or --search");
            }
            return Ok(self.ids);
        };
        let is_everybodys = self.all_users || filter.user.is_some();
        let me = patiently(|| async { client.access().who_am_i(Empty {}).await }).await?.user;
        let mut jobs =
            client.list(ListRequest { filter: Some(filter), ..Default::default() }).await?;
        jobs.retain(|job| job.ended.is_none());
        let spared = jobs.extract_if(.., |job| !is_everybodys && job.user != me).count();
        let note = if spared > 0 {
            format!(", and leaving out {spared} of other users; --all-users takes those too")
        } else {
            String::new()
        };
        match jobs.len() {
            0 if spared == 0 => {
                tell("no unfinished job matches; --name takes a whole name, and --search a part")
            }
            count => tell(format_args!("selecting {}{note}", counted(count, "job"))),
        }
        // Newest first, so that a job goes before those that it waits for, and no end lets it start.
        Ok(jobs.iter().rev().map(|job| job.id).collect())
    }

    pub(crate) async fn run(self, act: Act, json: bool) -> Result<()> {
        let client = connect().await?;
        let (all, mut requeued) = (self.find(&client).await?, 0);
        for ids in all.chunks(IDS_IN_CALL) {
            let ended = match act {
                Act::Cancel => client.cancel(ids).await?,
                Act::Hold | Act::Release => {
                    let request = HoldRequest { ids: ids.into(), release: act == Act::Release };
                    patiently(|| async { client.jobs().hold(request.clone()).await })
                        .await?
                        .already_ended
                }
                Act::Requeue => {
                    // A repeat could stop the next attempt too.
                    let answer = client.jobs().requeue(JobIds { ids: ids.into() }).await;
                    requeued += answer.map_err(Error::from)?.get_ref().tasks;
                    Vec::new()
                }
            };
            ended.iter().for_each(|id| tell(format_args!("job {id} had already ended")));
        }
        let stopped = async {
            for ids in all.chunks(IDS_IN_CALL) {
                let _ = client.wait(ids).await;
            }
        };
        match act {
            Act::Cancel if tokio::time::timeout(CANCEL_PATIENCE, stopped).await.is_err() => {
                tell(
                    "cancelled, but some tasks are still stopping; `heddle wait` returns when they have",
                );
            }
            Act::Requeue if requeued == 0 => {
                bail!("no task was running; `heddle retry ID --failed` is for a job that has ended")
            }
            Act::Requeue => {
                tell(format_args!("stopping {}, to run again", counted(requeued, "task")))
            }
            _ => {}
        }
        report_jobs(&client, &all, json).await
    }
}

#[derive(Args)]
pub(crate) struct RetryCommand {
    id: u64,
    /// Run only the tasks that did not succeed, and then the stages that waited for them [default]
    #[arg(long, default_value_t = true)]
    failed: bool,
    /// A new limit for the stages that failed
    #[arg(long, value_name = "TIME", value_parser = whole_limit)]
    time_limit: Option<u64>,
    /// A new size for the tasks of those stages
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    memory: Option<u64>,
}

impl RetryCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let request =
            RetryRequest { id: self.id, time_limit_ms: self.time_limit, memory_mib: self.memory };
        let answer = connect().await?.jobs().retry(request).await;
        let tasks = answer.map_err(Error::from)?.get_ref().tasks;
        tell(format_args!("job {} has {} to run", self.id, counted(tasks, "task")));
        terminal::report(json, &serde_json::json!({ "id": self.id, "tasks": tasks }), |_| {
            print(self.id)
        })
    }
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub(crate) struct UpdateCommand {
    id: u64,
    /// Higher runs first
    #[arg(long, allow_negative_numbers = true, group = "change")]
    priority: Option<i32>,
    /// Move it, while nothing of it runs
    #[arg(long, group = "change")]
    queue: Option<String>,
    /// For each attempt, from its start; only an administrator may pass the queue's
    #[arg(long, value_name = "TIME", value_parser = whole_limit, group = "change")]
    time_limit: Option<u64>,
    /// Change the time limit of only this stage
    #[arg(long, requires = "time_limit")]
    stage: Option<String>,
}

impl UpdateCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let Self { id, priority, queue, time_limit: time_limit_ms, stage } = self;
        let (client, request) =
            (connect().await?, UpdateRequest { id, priority, queue, time_limit_ms, stage });
        patiently(|| async { client.jobs().update(request.clone()).await }).await?;
        report_jobs(&client, &[id], json).await
    }
}
