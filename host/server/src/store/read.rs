//! Questions about jobs, ended or not.

use std::collections::BTreeMap;

use bytes::Bytes;
use heddle_core::{AskId, AttemptId, Ending, JobId, Outcome, Progress, Task, Verdict};
use heddle_proto::{self as proto, Indices, JobState, TaskCounts};
use prost::Message;

use super::{
    db::{Db, Result, Row, SqlError, params},
    stages::{self, asks_of},
    value::{Json, Proto},
};
use crate::Error;

const PAGE_BYTES: usize = 256 << 10;
/// Ids past this cannot be stored, so no job has one.
pub(super) const LAST_ID: u64 = (1 << 42) - 1;

/// The row of a job that a client named.
fn job_row<T>(db: &Db, id: JobId, read: impl FnMut(&Row<'_>) -> Result<T>) -> Result<T, Error> {
    db.one("SELECT * FROM jobs WHERE id = ?", params![id.0.min(LAST_ID)], read)?
        .ok_or(Error::UnknownJob(id))
}

pub(crate) fn owner(db: &Db, id: JobId) -> Result<String, Error> {
    job_row(db, id, |row| row.get("owner"))
}

pub(crate) fn reason(db: &Db, id: JobId) -> Result<Option<String>> {
    db.value("SELECT reason FROM jobs WHERE id = ?", params![id.0])
}

pub(crate) fn job_with_key(db: &Db, user: &str, key: &str) -> Result<Option<JobId>> {
    let sql = "SELECT id FROM jobs WHERE owner = ? AND key = ?";
    db.one(sql, params![user, key], |row| row.at(0).map(JobId))
}

pub(crate) fn verdict(db: &Db, id: JobId) -> Result<Option<Verdict>, Error> {
    job_row(db, id, |row| row.optional_json("verdict"))
}

pub(crate) fn waiting_since_preemption(db: &Db, id: JobId) -> Result<u64> {
    let sql = "SELECT count(*) FROM requeued JOIN attempts USING (ask, task)
        WHERE ask >= ? AND ask < ? AND attempts.number = requeued.number - 1 AND outcome = 'preempted'";
    let [first, end] = asks_of(id);
    db.value(sql, params![first, end])
}

/// The state and the status of a job that has ended.
pub(crate) fn outcome(verdict: Option<Verdict>) -> (JobState, i32) {
    match verdict {
        None => (JobState::Succeeded, 0),
        Some(Verdict::Failed { ending, .. }) => (JobState::Failed, ending.status()),
        Some(Verdict::Cancelled(_)) => (JobState::Cancelled, 130),
    }
}

/// `None` while the job has not ended.
pub(crate) fn job_end(db: &Db, id: JobId) -> Result<Option<proto::JobEnd>, Error> {
    let end = |row: &Row<'_>| {
        let (ended, verdict): (Option<u64>, Option<Json<_>>) = (row.at(0)?, row.at(1)?);
        let ((state, exit_code), reason) = (outcome(verdict.map(|json| json.0)), row.at(2)?);
        Ok(ended.map(|_| proto::JobEnd { id: id.0, state: state.into(), exit_code, reason }))
    };
    let sql = "SELECT ended, verdict, reason FROM jobs WHERE id = ?";
    db.one(sql, params![id.0.min(LAST_ID)], end)?.ok_or(Error::UnknownJob(id))
}

fn counts(total: u64, [running, succeeded, failed, cancelled]: [u64; 4]) -> TaskCounts {
    let pending = total.saturating_sub(running + succeeded + failed + cancelled);
    TaskCounts { total, pending, running, succeeded, failed, cancelled }
}

/// By position, since listings read many.
fn summary(row: &Row<'_>) -> Result<proto::Job> {
    let tasks = counts(row.at(14)?, [row.at(15)?, row.at(16)?, row.at(17)?, row.at(18)?]);
    let (ended, verdict): (Option<_>, Option<Json<_>>) = (row.at(7)?, row.at(13)?);
    let end = ended.map(|_| outcome(verdict.map(|Json(verdict)| verdict)));
    let Json([after, after_any, after_failed]) = row.at(11)?;
    let live = if tasks.running > 0 { JobState::Running } else { JobState::Pending };
    Ok(proto::Job {
        id: row.at(0)?,
        name: row.at(1)?,
        user: row.at(2)?,
        queue: row.at(3)?,
        state: end.map_or(live, |(state, _)| state).into(),
        priority: row.at(4)?,
        tasks: Some(tasks),
        submitted: row.at(5)?,
        started: row.at(6)?,
        ended,
        deadline: row.at(8)?,
        hard: row.at(9)?,
        labels: row.at::<Json<_>>(10)?.0,
        after,
        after_any,
        after_failed,
        not_before: row.at(19)?,
        held_by: row.at::<Option<_>>(20)?.filter(|_| ended.is_none()),
        reason: row.at(12)?,
        exit_code: end.map(|(_, exit_code)| exit_code),
    })
}

pub(crate) fn job(db: &Db, id: JobId) -> Result<proto::Job, Error> {
    let sql = "SELECT id, name, owner, queue, priority, submitted, started, ended, deadline, hard, labels,
            parents, reason, verdict, tasks, sums.*, not_before, held_by FROM jobs, (SELECT
            CAST(coalesce(sum(running), 0) AS BIGINT), CAST(coalesce(sum(succeeded), 0) AS BIGINT),
            CAST(coalesce(sum(failed), 0) AS BIGINT), CAST(coalesce(sum(cancelled), 0) AS BIGINT)
            FROM progress WHERE ask >= ?2 AND ask < ?3) AS sums
        WHERE id = ?1";
    let known = JobId(id.0.min(LAST_ID));
    let [first, end] = asks_of(known);
    db.one(sql, params![known.0, first, end], summary)?.ok_or(Error::UnknownJob(id))
}

/// Takes items until they fill a page, however few that is.
pub(crate) fn fill_page<T: Message, E>(
    items: impl Iterator<Item = Result<T, E>>,
) -> Result<Vec<T>, E> {
    let (mut page, mut bytes) = (Vec::new(), 0);
    for item in items {
        let item = item?;
        bytes += item.encoded_len();
        page.push(item);
        if bytes > PAGE_BYTES {
            break;
        }
    }
    Ok(page)
}

/// Newest first, and none that was submitted before `since`.
pub(crate) fn past_jobs(
    db: &Db,
    since: u64,
    before: u64,
    limit: u64,
) -> Result<Vec<proto::PastJob>, Error> {
    let past_stage = |ask: AskId, stage: proto::Stage| {
        let sql = "SELECT task, ended - started FROM attempts WHERE ask = ? AND ended IS NOT NULL
            ORDER BY task, outcome != 'succeeded', number DESC";
        let mut runs: Vec<(u32, u64)> =
            db.all(sql, params![ask.0], |row| Ok((row.at(0)?, row.at(1)?)))?;
        runs.dedup_by_key(|(task, _)| *task);
        let task_ms = runs.into_iter().map(|(_, took)| took).collect();
        Ok(proto::PastStage {
            stage: Some(proto::Stage {
                command: None,
                master: None,
                container_priority: None,
                ..stage
            }),
            task_ms,
        })
    };
    let past_job = |job: proto::Job| -> Result<_> {
        let (id, sql) = (JobId(job.id), "SELECT groups FROM jobs WHERE id = ?");
        let groups = db.one(sql, params![id.0], |row| row.json("groups"))?.unwrap_or_default();
        let stages =
            (0..).zip(stages::of_job(db, id)?).filter(|(_, (stage, _))| stage.tasks != Some(0));
        let stages =
            stages.map(|(position, (stage, _))| past_stage(AskId::new(id, position), stage));
        Ok(proto::PastJob { job: Some(job), groups, stages: stages.collect::<Result<_>>()? })
    };
    let sql = "SELECT id, submitted FROM jobs WHERE id < ? ORDER BY id DESC LIMIT ?";
    let newest: Vec<(u64, u64)> =
        db.all(sql, params![before.min(LAST_ID), limit], |row| Ok((row.at(0)?, row.at(1)?)))?;
    let recent = newest.into_iter().take_while(|(_, submitted)| *submitted >= since);
    fill_page(recent.map(|(id, _)| Ok(past_job(job(db, JobId(id))?)?)))
}

fn indices(stage: &proto::Stage) -> Indices {
    // They were checked at submission.
    Indices::new(&stage.indices).unwrap_or_default()
}

fn stage_status(stage: proto::Stage, p: Progress) -> proto::StageStatus {
    let total = stage.tasks.unwrap_or(1);
    let state = match p {
        _ if p.running > 0 => JobState::Running,
        _ if p.ended() < total => JobState::Pending,
        _ if p.failed > 0 => JobState::Failed,
        _ if p.cancelled > 0 => JobState::Cancelled,
        _ => JobState::Succeeded,
    };
    let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).into_owned();
    let command = stage.command.unwrap_or_default();
    proto::StageStatus {
        name: stage.name,
        state: state.into(),
        tasks: Some(counts(
            total.into(),
            [p.running, p.succeeded, p.failed, p.cancelled].map(u64::from),
        )),
        after: stage.after,
        command: command.argv.iter().map(text).collect(),
        cwd: text(&command.cwd),
        image: command.container.map(|container| container.image),
        resources: stage.resources,
        prefer: stage.prefer,
        preemptible: stage.requeue_on.is_some_and(|on| on.preempt),
        constraints: stage.constraints,
        gang: stage.gang,
        speculative: stage.speculative,
        time_limit_ms: stage.time_limit_ms,
        retries: stage.retries,
        first_index: stage.indices.first().map_or(0, |range| range.first),
    }
}

fn attempt(row: &Row<'_>, stages: &[(proto::StageStatus, Indices)]) -> Result<proto::Attempt> {
    let stage = stages.get(AskId(row.get("ask")?).stage() as usize);
    let ending = row.get::<Option<Outcome>>("outcome")?.zip(row.optional_json("exit")?);
    let ending = ending.map(|(outcome, exit)| Ending { outcome, exit });
    let live =
        if row.get::<Option<Outcome>>("stopping")?.is_some() { "stopping" } else { "running" };
    Ok(proto::Attempt {
        stage: stage.map(|(stage, _)| stage.name.clone()).unwrap_or_default(),
        task: row.get("task").map(|task| stage.map_or(task, |(_, indices)| indices.at(task)))?,
        attempt: row.get("number")?,
        node: row.get("node")?,
        gpus: row.json("gpus")?,
        state: ending.as_ref().map_or(live, |ending| ending.outcome.into()).into(),
        started: row.get("started")?,
        ended: row.get("ended")?,
        exit_code: ending.as_ref().map(Ending::status),
        reason: ending.filter(|ending| ending.status() != 0).map(|ending| ending.to_string()),
        copy: row.get("is_copy")?,
        last_output: (row.get::<Option<Vec<u8>>>("last_output")?)
            .map(|bytes| String::from_utf8_lossy(&bytes).into()),
        cpu_ms: row.get("cpu_ms")?,
        peak_memory_mib: row.get("peak_memory_mib")?,
        progress: None,
        time_left_ms: None,
    })
}

/// What only the engine knows of an attempt.
pub(crate) struct Running {
    pub(crate) ask: AskId,
    pub(crate) task: Task,
    pub(crate) progress: Option<f32>,
    pub(crate) time_left_ms: Option<u64>,
    pub(crate) complaint: Option<String>,
}

/// `running` says which attempts to look at first, so that no search for those is needed.
pub(crate) fn detail(
    db: &Db,
    id: JobId,
    running: &[Running],
    limit: u32,
) -> Result<proto::JobDetail, Error> {
    let job = job(db, id)?;
    let stages = stages::of_job(db, id)?.into_iter();
    let stages = Vec::from_iter(stages.map(|(stage, progress)| {
        let indices = indices(&stage);
        (stage_status(stage, progress), indices)
    }));
    let [first, end] = asks_of(id);
    let (mut found, wanted) = (BTreeMap::new(), limit as usize + 1);
    let mut add = |row: &Row<'_>| {
        let attempt = attempt(row, &stages)?;
        let (ask, task): (u64, u32) = (row.get("ask")?, row.get("task")?);
        found.insert((attempt.state == "succeeded", ask, task, attempt.attempt), attempt);
        Ok(())
    };
    for Running { ask, task, .. } in running {
        let sql = "SELECT * FROM attempts WHERE ask = ? AND task = ? AND number = ?";
        db.all(sql, params![ask.0, task.index, task.attempt], &mut add)?;
    }
    let sql = "SELECT * FROM attempts WHERE ask >= ? AND ask < ? AND outcome != 'succeeded'
        ORDER BY ask, task, number LIMIT ?";
    db.all(sql, params![first, end, wanted], &mut add)?;
    let sql =
        "SELECT * FROM attempts WHERE ask >= ? AND ask < ? ORDER BY ask, task, number LIMIT ?";
    db.all(sql, params![first, end, wanted], &mut add)?;
    for Running { ask, task, progress, time_left_ms, complaint } in running {
        let shown = found.get_mut(&(false, ask.0, task.index, task.attempt));
        if let Some(shown) = shown.filter(|shown| shown.ended.is_none()) {
            (shown.progress, shown.time_left_ms) = (*progress, *time_left_ms);
            shown.reason.clone_from(complaint);
        }
    }
    let stages = stages.into_iter().map(|(stage, _)| stage).collect();
    let mut attempts = Vec::from_iter(found.into_values());
    let more_attempts = attempts.len() > limit as usize;
    attempts.truncate(limit as usize);
    Ok(proto::JobDetail {
        job: Some(job),
        stages,
        attempts,
        more_attempts,
        promise: None,
        master: None,
    })
}

/// A stage, with what launching its tasks and finding their output need from its job.
pub(crate) struct StageInJob {
    pub(crate) ask: AskId,
    pub(crate) stage: proto::Stage,
    pub(crate) job_name: String,
    pub(crate) user: String,
    pub(crate) stages: u32,
    pub(crate) indices: Indices,
}

impl StageInJob {
    /// "the task", "task 3", "stage train" or "task 3 of stage train".
    pub(crate) fn name_of_task(&self, position: u32) -> String {
        let task = self.indices.at(position);
        match (self.stages > 1, self.stage.tasks > Some(1) || task > 0) {
            _ if self.stage.master.is_some() => "the master".into(),
            _ if self.stage.container_priority.is_some() => {
                format!("task {task} of {}", self.stage.name)
            }
            (false, false) => "the task".into(),
            (false, true) => format!("task {task}"),
            (true, false) => format!("stage {}", self.stage.name),
            (true, true) => format!("task {task} of stage {}", self.stage.name),
        }
    }
}

pub(crate) fn stage(db: &Db, ask: AskId) -> Result<StageInJob> {
    let sql = "SELECT spec, name, owner, jobs.stages FROM stages, jobs WHERE ask = ? AND id = ?";
    let found = db.one(sql, params![ask.0, ask.job().0], |row| {
        let Proto(stage) = row.at(0)?;
        Ok(StageInJob {
            ask,
            indices: indices(&stage),
            stage,
            job_name: row.at(1)?,
            user: row.at(2)?,
            stages: row.at(3)?,
        })
    })?;
    found.ok_or_else(|| SqlError::content(format!("job {} lacks a stage", ask.job())))
}

pub(crate) struct StageOutline {
    pub(crate) name: String,
    pub(crate) tasks: u32,
    pub(crate) was_skipped: bool,
    pub(crate) indices: Indices,
}

impl StageOutline {
    pub(crate) fn position_of(&self, index: u32) -> Option<u32> {
        self.indices.position_of(index).filter(|position| *position < self.tasks)
    }
}

pub(crate) fn specs(db: &Db, id: JobId) -> Result<Vec<proto::Stage>> {
    Ok(stages::of_job(db, id)?.into_iter().map(|(stage, _)| stage).collect())
}

pub(crate) fn outline(db: &Db, id: JobId) -> Result<Vec<StageOutline>, Error> {
    job_row(db, id, |_| Ok(()))?;
    let outline = |(position, (stage, progress)): (u32, (proto::Stage, Progress))| {
        let (tasks, sql) =
            (stage.tasks.unwrap_or(1), "SELECT 1 FROM attempts WHERE ask = ? LIMIT 1");
        let was_skipped = progress.cancelled == tasks
            && db.one(sql, params![AskId::new(id, position).0], |_| Ok(()))?.is_none();
        Ok(StageOutline { indices: indices(&stage), name: stage.name, tasks, was_skipped })
    };
    (0..).zip(stages::of_job(db, id)?).map(outline).collect()
}

pub(crate) fn environment(db: &Db, job: JobId) -> Result<Vec<u8>> {
    let sql = "SELECT data FROM jobs JOIN environments ON environments.id = environment WHERE jobs.id = ?";
    db.value(sql, params![job.0])
}

pub(crate) fn variables(db: &Db, ask: AskId) -> Result<Vec<u8>> {
    Ok(db
        .one("SELECT data FROM variables WHERE ask = ?", params![ask.0], |row| row.at(0))?
        .unwrap_or_default())
}

pub(crate) struct LoggedAttempt {
    pub(crate) id: AttemptId,
    pub(crate) number: u32,
    pub(crate) node: String,
    pub(crate) is_copy: bool,
    pub(crate) has_ended: bool,
    pub(crate) has_succeeded: bool,
    pub(crate) was_lost: bool,
    pub(crate) silent: bool,
    pub(crate) output_error: Option<String>,
    pub(crate) last_output: Option<Vec<u8>>,
}

/// A task's attempts in order, and whether there may yet be another.
pub(crate) fn task_log(
    db: &Db,
    stage: &StageInJob,
    task: u32,
) -> Result<(Vec<LoggedAttempt>, bool)> {
    let key = params![stage.ask.0, task];
    let sql = "SELECT *, (exit LIKE '{\"lost\"%') IS TRUE AS was_lost
        FROM attempts WHERE ask = ? AND task = ? ORDER BY number";
    let attempts = db.all(sql, key, |row| {
        let outcome = row.get::<Option<Outcome>>("outcome")?;
        Ok(LoggedAttempt {
            id: AttemptId(row.get("id")?),
            number: row.get("number")?,
            node: row.get("node")?,
            is_copy: row.get("is_copy")?,
            has_ended: outcome.is_some(),
            has_succeeded: outcome == Some(Outcome::Succeeded),
            was_lost: row.get("was_lost")?,
            silent: row.get("silent")?,
            output_error: row.get("output_error")?,
            last_output: row.get("last_output")?,
        })
    })?;
    let sql = "SELECT succeeded + failed + cancelled,
            EXISTS (SELECT 1 FROM requeued WHERE ask = ?1 AND task = ?2)
        FROM progress WHERE ask = ?1";
    let (ended, is_requeued): (u32, bool) =
        db.one(sql, key, |row| Ok((row.at(0)?, row.at(1)?)))?.unwrap_or_default();
    let is_over = attempts.iter().any(|attempt| attempt.has_succeeded)
        || (!is_requeued && !attempts.is_empty() && attempts.iter().all(|a| a.has_ended));
    let is_settled = !stage.stage.gang && is_over;
    Ok((attempts, ended < stage.stage.tasks.unwrap_or(1) && !is_settled))
}
