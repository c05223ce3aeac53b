//! Jobs, their stages and their attempts.

use heddle_core::units;
use heddle_proto::{Attempt, Job, JobState, StageStatus, TaskCounts};
use jiff::{Timestamp, tz::TimeZone};

use crate::{joined, pairs, shortened, time};

const COMMAND_CHARS: usize = 200;

pub fn tasks(counts: Option<TaskCounts>) -> String {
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

pub fn deadline(job: &Job, zone: &TimeZone) -> String {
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
    format!("{} ({}{verdict})", time(deadline, zone), if job.hard { "hard" } else { "soft" })
}

/// What each of its tasks needs.
pub fn needs(stage: &StageStatus) -> String {
    let needs = stage.resources.iter().map(|each| heddle_server::resources(each).to_string());
    let needs = needs
        .chain(Some(pairs(&stage.constraints)).filter(|text| !text.is_empty()))
        .chain(stage.time_limit_ms.map(|limit| format!("up to {}", units::duration(limit))))
        .chain((!stage.prefer.is_empty()).then(|| format!("preferring {}", pairs(&stage.prefer))))
        .chain(stage.image.iter().map(|image| format!("in {image}")))
        .chain(stage.gang.then(|| "as a gang".into()))
        .chain(stage.preemptible.then(|| "preemptible".into()))
        .chain(stage.speculative.then(|| "speculative".into()));
    joined(needs)
}

pub fn command(stage: &StageStatus) -> String {
    let quoter = shlex::Quoter::new().allow_nul(true);
    shortened(
        quoter.join(stage.command.iter().map(String::as_str)).unwrap_or_default(),
        COMMAND_CHARS,
    )
}

pub fn place(attempt: &Attempt) -> String {
    match attempt.gpus.is_empty() {
        true => attempt.node.clone(),
        false => format!("{} (GPU {})", attempt.node, joined(&attempt.gpus)),
    }
}

pub fn number(attempt: &Attempt) -> String {
    format!("{}{}", attempt.attempt, if attempt.copy { " (copy)" } else { "" })
}

/// Its progress, or why it ended.
pub fn note(attempt: &Attempt) -> String {
    let notes = [
        attempt.progress.map(|done| format!("{:.0}% done", (done * 1e3).round().div_euclid(10.0))),
        attempt.time_left_ms.map(|left| {
            format!("about {} left", units::duration(left.next_multiple_of(units::SECOND)))
        }),
        attempt.reason.clone(),
    ];
    joined(notes.into_iter().flatten())
}
