//! The commands that describe jobs and nodes.

use anyhow::Result;
use clap::Args;
use heddle_client::patiently;
use heddle_core::units;
use heddle_proto::{
    Attempt, Job, JobDetail, JobState, ListRequest, ShowRequest, StageStatus, TaskCounts,
    WhyRequest,
};
use jiff::Timestamp;

use crate::{
    connect,
    terminal::{self, elapsed, joined, pairs, plain, print, tell, time},
};

/// How many jobs a table shows unless told otherwise.
const TABLE_ROWS: u64 = 200;
const LAST_LINES: usize = 10;
const COMMAND_CHARS: usize = 200;

fn tasks(counts: Option<TaskCounts>) -> String {
    let TaskCounts { pending, running, succeeded, failed, cancelled, .. } =
        counts.unwrap_or_default();
    let parts = [
        (succeeded, "succeeded"),
        (failed, "failed"),
        (cancelled, "cancelled"),
        (running, "running"),
        (pending, "pending"),
    ];
    joined(parts.iter().filter(|(n, _)| *n > 0).map(|(n, state)| format!("{n} {state}")))
}

#[derive(Args)]
pub(crate) struct JobsCommand {
    /// Include jobs that have ended
    #[arg(long, short)]
    all: bool,
    /// Only the newest N [default: 200 in a table, all in JSON]
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
}

impl JobsCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let limit = self.limit.or((!json).then_some(TABLE_ROWS));
        let request = ListRequest { include_ended: self.all, limit, ids: Vec::new() };
        let jobs = connect().await?.list(request).await?;
        if self.limit.is_none() && Some(jobs.len() as u64) == limit {
            tell(format_args!("showing the newest {TABLE_ROWS}; --limit shows more"));
        }
        let row = |job: &Job| {
            [
                job.id.to_string(),
                job.name.clone(),
                job.user.clone(),
                job.queue.clone(),
                job.state().name().into(),
                job.priority.to_string(),
                time(job.submitted),
                elapsed(job.started, job.ended),
                tasks(job.tasks),
            ]
        };
        let header =
            ["id", "name", "user", "queue", "state", "priority", "submitted", "time", "tasks"];
        terminal::report(json, &jobs, |jobs| terminal::headed(header, jobs.iter().map(row)))
    }
}

#[derive(Args)]
pub(crate) struct ShowCommand {
    id: u64,
    /// The most attempts to list; those that did not succeed come first [default: 20, or 1000 in JSON]
    #[arg(long, value_name = "N")]
    attempts: Option<u32>,
}

impl ShowCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let attempts = self.attempts.unwrap_or(if json { 1_000 } else { 20 });
        let (client, request) = (connect().await?, ShowRequest { id: self.id, attempts });
        terminal::report(
            json,
            &patiently(|| async { client.jobs().show(request).await }).await?,
            print_detail,
        )
    }
}

fn print_detail(detail: &JobDetail) -> Result<()> {
    let job = detail.job.clone().unwrap_or_default();
    let mut folders: Vec<_> =
        detail.stages.iter().map(|stage| &stage.cwd).filter(|cwd| !cwd.is_empty()).collect();
    folders.dedup();
    let (deadline, master) = (deadline(&job), detail.master.clone().unwrap_or_default());
    terminal::fields([
        ("job", format!("{} ({})", job.id, job.name)),
        ("state", job.state().name().into()),
        ("reason", job.reason.unwrap_or_default()),
        ("tasks", tasks(job.tasks)),
        ("user", job.user),
        ("queue", job.queue),
        ("priority", job.priority.to_string()),
        ("labels", pairs(&job.labels)),
        ("after", joined(&job.after)),
        ("folder", joined(folders.into_iter().take(5))),
        ("submitted", time(job.submitted)),
        ("started", time(job.started)),
        ("ended", time(job.ended)),
        ("deadline", deadline),
        ("master", master.address),
        ("tracking", master.tracking_url),
        ("promise", detail.promise.clone().unwrap_or_default()),
    ])?;
    print("")?;
    let header = ["stage", "after", "tasks", "each needs", "command"];
    terminal::headed(header, detail.stages.iter().map(stage_row))?;
    if !detail.attempts.is_empty() {
        print("")?;
        let header = [
            "stage",
            "task",
            "attempt",
            "node",
            "state",
            "started",
            "time",
            "cpu time",
            "peak memory",
            "note",
        ];
        terminal::headed(header, detail.attempts.iter().map(attempt_row))?;
    }
    let failed = detail.attempts.iter().filter(|a| matches!(&*a.state, "failed" | "timed-out"));
    if let Some((attempt, output)) = failed.rev().find_map(|a| Some((a, a.last_output.as_ref()?))) {
        let Attempt { stage, task, attempt, .. } = attempt;
        print(format_args!(
            "\nLast lines of attempt {attempt} at task {task} of {}:",
            plain(stage)
        ))?;
        let lines: Vec<_> = output.lines().rev().take(LAST_LINES).collect();
        lines.iter().rev().try_for_each(|line| print(format_args!("  {}", plain(line))))?;
    }
    if detail.more_attempts {
        tell("there are more attempts; --attempts shows more");
    }
    Ok(())
}

fn deadline(job: &Job) -> String {
    let Some(deadline) = job.deadline else { return String::new() };
    let end = job.ended.unwrap_or_else(|| Timestamp::now().as_millisecond() as u64);
    let gap = units::duration(end.abs_diff(deadline));
    let verdict = match job.state() {
        JobState::Pending | JobState::Running if end <= deadline => format!(", in {gap}"),
        JobState::Pending | JobState::Running => format!(", missed {gap} ago"),
        JobState::Succeeded if end <= deadline => format!(", met with {gap} to spare"),
        JobState::Succeeded => format!(", missed by {gap}"),
        JobState::Failed | JobState::Cancelled => String::new(),
    };
    format!("{} ({}{verdict})", time(deadline), if job.hard { "hard" } else { "soft" })
}

fn stage_row(stage: &StageStatus) -> [String; 5] {
    let needs = stage.resources.iter().map(|each| heddle_server::resources(each).to_string());
    let needs = needs
        .chain(Some(pairs(&stage.constraints)).filter(|text| !text.is_empty()))
        .chain(stage.time_limit_ms.map(|limit| format!("up to {}", units::duration(limit))))
        .chain((!stage.prefer.is_empty()).then(|| format!("preferring {}", pairs(&stage.prefer))))
        .chain(stage.image.iter().map(|image| format!("in {image}")))
        .chain(stage.gang.then(|| "as a gang".into()))
        .chain(stage.preemptible.then(|| "preemptible".into()))
        .chain(stage.speculative.then(|| "speculative".into()));
    let quoter = shlex::Quoter::new().allow_nul(true);
    let mut command = quoter.join(stage.command.iter().map(String::as_str)).unwrap_or_default();
    if let Some((end, _)) = command.char_indices().nth(COMMAND_CHARS) {
        command.replace_range(end.., "…");
    }
    [
        stage.name.clone(),
        joined(stage.after.iter().take(10)),
        tasks(stage.tasks),
        joined(needs),
        command,
    ]
}

fn attempt_row(attempt: &Attempt) -> [String; 10] {
    let gpus = if attempt.gpus.is_empty() {
        String::new()
    } else {
        format!(" (GPU {})", joined(&attempt.gpus))
    };
    let notes = [
        attempt.progress.map(|done| format!("{:.0}% done", (done * 1e3).round().div_euclid(10.0))),
        attempt.time_left_ms.map(|left| {
            format!("about {} left", units::duration(left.next_multiple_of(units::SECOND)))
        }),
        attempt.reason.clone(),
    ];
    [
        attempt.stage.clone(),
        attempt.task.to_string(),
        format!("{}{}", attempt.attempt, if attempt.copy { " (copy)" } else { "" }),
        attempt.node.clone() + &gpus,
        attempt.state.clone(),
        time(attempt.started),
        elapsed(attempt.started, attempt.ended),
        attempt.cpu_ms.map(units::duration).unwrap_or_default(),
        attempt.peak_memory_mib.map(units::size).unwrap_or_default(),
        joined(notes.into_iter().flatten()),
    ]
}

pub(crate) async fn why(id: u64, json: bool) -> Result<()> {
    let client = connect().await?;
    let answer = patiently(|| async { client.jobs().why(WhyRequest { id }).await }).await?;
    terminal::report(json, &answer, |why| {
        let verb = if why.state().has_ended() { "" } else { "is " };
        print(format_args!("job {id} {verb}{}", why.state().name()))?;
        why.reasons.iter().try_for_each(|reason| print(format_args!("  {}", plain(reason))))
    })
}
