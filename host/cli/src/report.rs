//! The commands that describe jobs.

use anyhow::Result;
use clap::{Args, builder::PossibleValuesParser};
use heddle_client::patiently;
use heddle_core::units;
use heddle_describe::job::{self, tasks};
use heddle_proto::{
    Attempt, Job, JobDetail, JobFilter, JobState, ListRequest, ShowRequest, StageStatus, WhyRequest,
};
use jiff::tz::TimeZone;

use crate::{
    connect,
    terminal::{self, elapsed, joined, pairs, plain, print, tell, time},
};

/// How many jobs or nodes a table shows unless told otherwise.
pub(crate) const TABLE_ROWS: u32 = 100;
const NAME_CHARS: usize = 48;
const LAST_LINES: usize = 10;

#[derive(Args)]
#[command(next_help_heading = "Selection")]
pub(crate) struct Selection {
    /// Only this user's
    #[arg(long, short, value_name = "NAME")]
    user: Option<String>,
    /// Only in this queue, or below it
    #[arg(long, short, value_name = "NAME")]
    queue: Option<String>,
    /// Only with just this name
    #[arg(long, short)]
    name: Option<String>,
    /// Only in these states
    #[arg(long, short, value_name = "LIST", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(JobState::ALL.map(JobState::name)))]
    state: Vec<String>,
    /// Only with these words somewhere in the name, the user or a KEY=VALUE label
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
}

impl Selection {
    /// `None` if nothing was given.
    pub(crate) fn filter(self) -> Option<JobFilter> {
        let Self { user, queue, name, state, search } = self;
        let states = state
            .iter()
            .filter_map(|name| JobState::named(&name.to_lowercase()))
            .map(i32::from)
            .collect();
        Some(JobFilter { user, queue, name, states, search: search.unwrap_or_default() })
            .filter(|filter| *filter != JobFilter::default())
    }
}

#[derive(Args)]
pub(crate) struct JobsCommand {
    /// Include jobs that have ended
    #[arg(long, short)]
    all: bool,
    /// Only the newest N [default: 100 in a table, all in JSON]
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    #[command(flatten)]
    selection: Selection,
}

impl JobsCommand {
    pub(crate) async fn run(self, json: bool) -> Result<()> {
        let limit = self.limit.or((!json).then_some(TABLE_ROWS.into()));
        let request = ListRequest {
            include_ended: self.all,
            limit,
            filter: self.selection.filter(),
            ..Default::default()
        };
        let jobs = connect().await?.list(request).await?;
        if self.limit.is_none() && Some(jobs.len() as u64) == limit {
            tell(format_args!("showing the newest {TABLE_ROWS}; --limit shows more"));
        }
        let row = |job: &Job| {
            [
                job.id.to_string(),
                heddle_describe::shortened(job.name.clone(), NAME_CHARS),
                job.user.clone(),
                job.queue.clone(),
                job.state().name().to_owned() + if job.held_by.is_some() { " (held)" } else { "" },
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
    let (deadline, master) =
        (job::deadline(&job, &TimeZone::system()), detail.master.clone().unwrap_or_default());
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
        ("after any end of", joined(&job.after_any)),
        ("after the failure of", joined(&job.after_failed)),
        ("not before", time(job.not_before)),
        ("held by", job.held_by.unwrap_or_default()),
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

fn stage_row(stage: &StageStatus) -> [String; 5] {
    [
        stage.name.clone(),
        joined(stage.after.iter().take(10)),
        tasks(stage.tasks),
        job::needs(stage),
        job::command(stage),
    ]
}

fn attempt_row(attempt: &Attempt) -> [String; 10] {
    [
        attempt.stage.clone(),
        attempt.task.to_string(),
        job::number(attempt),
        job::place(attempt),
        attempt.state.clone(),
        time(attempt.started),
        elapsed(attempt.started, attempt.ended),
        attempt.cpu_ms.map(units::duration).unwrap_or_default(),
        attempt.peak_memory_mib.map(units::size).unwrap_or_default(),
        job::note(attempt),
    ]
}

pub(crate) async fn why(id: u64, json: bool) -> Result<()> {
    let client = connect().await?;
    let answer = patiently(|| async { client.jobs().why(WhyRequest { id }).await }).await?;
    terminal::report(json, &answer, |why| {
        let verb = if why.state().has_ended() { "" } else { "is " };
        print(format_args!("job {id} {verb}{}", why.state().name()))?;
        why.reasons.iter().try_for_each(|reason| print(format_args!("  {}", plain(reason))))?;
        why.expected_start
            .iter()
            .try_for_each(|&at| print(format_args!("  expected start: {}", time(at))))
    })
}
