//! Stores submissions, nodes and the core's effects.

use heddle_core::{
    AskId, Attempt, Cancellation, Cluster, Effect, Instant, JobId, Run, Slot, Verdict,
};
use prost::Message;

use super::{
    NodeRecord, Store,
    db::{Result, params},
    read,
    stages::asks_of,
    value::Json,
};
use crate::spec::Submission;

/// What an agent said about an attempt that the core has no use for.
#[derive(Default)]
pub(crate) struct EndNote {
    pub(crate) silent: bool,
    pub(crate) output_error: Option<String>,
    pub(crate) last_output: Option<Vec<u8>>,
    pub(crate) cpu_ms: Option<u64>,
    pub(crate) peak_memory_mib: Option<u64>,
}

impl Store {
    pub(crate) fn save_node(
        &self,
        NodeRecord { spec, incarnation, drain_note, .. }: &NodeRecord,
    ) -> Result<()> {
        let sql = "INSERT INTO nodes VALUES (?1, ?2, ?3, ?4)
            ON CONFLICT (name) DO UPDATE SET spec = ?2, incarnation = ?3, drain_note = ?4";
        self.db.write(sql, params![spec.name, spec.encode_to_vec(), *incarnation, *drain_note])
    }

    pub(crate) fn save_job(
        &mut self,
        id: JobId,
        submission: &Submission,
        now: Instant,
    ) -> Result<()> {
        let environment = self.environment_id(id, submission)?;
        let (job, owner) = (&submission.job, &submission.spec.owner);
        let tasks: u64 = job.stages.iter().map(|stage| u64::from(stage.tasks.unwrap_or(1))).sum();
        self.db.write(
            "INSERT INTO jobs (id, name, owner, groups, queue, priority, deadline, hard, labels,
                parents, not_before, held_by, is_attended, environment, stages, tasks, key, submitted)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                id.0,
                job.name,
                owner.user,
                Json(&owner.groups),
                job.queue,
                job.priority,
                job.deadline,
                job.hard,
                Json(&job.labels),
                Json([&job.after, &job.after_any, &job.after_failed]),
                job.not_before,
                job.held.then_some(&*owner.user),
                submission.is_attended(),
                environment,
                job.stages.len(),
                tasks,
                submission.key,
                now,
            ],
        )?;
        (0..).zip(&job.stages).zip(&submission.variables).try_for_each(
            |((position, stage), variables)| {
                let ask = AskId::new(id, position).0;
                if !variables.is_empty() {
                    self.db
                        .write("INSERT INTO variables VALUES (?, ?)", params![ask, *variables])?;
                }
                self.db
                    .write("INSERT INTO stages VALUES (?, ?)", params![ask, stage.encode_to_vec()])
            },
        )
    }

    fn environment_id(&mut self, job: JobId, submission: &Submission) -> Result<u64> {
        let hash = submission.environment_sha256;
        if let Some((_, id)) = self.last_environment.filter(|(last, _)| *last == hash) {
            return Ok(id);
        }
        let sql = "SELECT id FROM environments WHERE sha256 = ?";
        let id = match self.db.one(sql, params![&hash[..]], |row| row.at(0))? {
            Some(id) => id,
            None => {
                let row = params![job.0, &hash[..], &submission.job.environment[..]];
                self.db.write("INSERT INTO environments VALUES (?, ?, ?)", row)?;
                job.0
            }
        };
        self.last_environment = Some((hash, id));
        Ok(id)
    }

    pub(crate) fn save(&self, effect: &Effect, cluster: &Cluster, note: EndNote) -> Result<()> {
        match effect {
            Effect::Started(attempt) => self.save_start(attempt, cluster),
            Effect::JobStarted { job, .. } => {
                self.db.write("UPDATE jobs SET started = ? WHERE id = ?", params![cluster.now(), job.0])
            }
            Effect::Stopping(Attempt { ask, task, stopping, .. }) => self.db.write(
                "UPDATE attempts SET stopping = ? WHERE ask = ? AND task = ? AND number = ?",
                params![stopping.map(<&str>::from), ask.0, task.index, task.attempt],
            ),
            Effect::Ended { attempt: Attempt { ask, task, .. }, ending, at } => self.db.write(
                "UPDATE attempts SET ended = ?, outcome = ?, exit = ?, silent = ?, output_error = ?,
                    last_output = ?, cpu_ms = ?, peak_memory_mib = ?
                 WHERE ask = ? AND task = ? AND number = ?",
                params![
                    *at,
                    <&str>::from(ending.outcome),
                    Json(&ending.exit),
                    note.silent,
                    note.output_error,
                    note.last_output,
                    note.cpu_ms,
                    note.peak_memory_mib,
                    ask.0,
                    task.index,
                    task.attempt,
                ],
            ),
            Effect::Requeued { ask, task, not_before } => self.db.write(
                "INSERT INTO requeued VALUES (?, ?, ?, ?, ?)",
                params![ask.0, task.index, task.attempt, task.retries_used, *not_before],
            ),
            Effect::Retimed(Attempt { ask, task, due, .. }) => self.db.write(
                "UPDATE attempts SET due = ? WHERE ask = ? AND task = ? AND number = ?",
                params![*due, ask.0, task.index, task.attempt],
            ),
            Effect::Progressed { ask, progress: p } => self.db.write(
                "INSERT INTO progress VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)
                 ON CONFLICT (ask) DO UPDATE SET (next_task, running, succeeded, failed, cancelled,
                    run_millis, released, gang_reruns, gang_retries_used, gang_restarting)
                    = (?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)",
                params![
                    ask.0,
                    p.next_task,
                    p.running,
                    p.succeeded,
                    p.failed,
                    p.cancelled,
                    p.run_millis,
                    p.released,
                    p.gang_reruns,
                    p.gang_retries_used,
                    p.gang_restarting,
                ],
            ),
            Effect::Judged { job, verdict } => self.save_verdict(*job, verdict),
            Effect::Planned { ask, slots } => {
                let name = |slot: &Slot| cluster.node(slot.node).map(|node| &node.spec().name);
                let slots = Vec::from_iter(slots.iter().map(|s| (name(s), s.start, &s.gpus)));
                self.db.write("INSERT INTO plans VALUES (?1, ?2) ON CONFLICT (ask) DO UPDATE SET slots = ?2", params![ask.0, Json(slots)])
            }
            Effect::JobEnded { job, was_hard, .. } => {
                if *was_hard {
                    let [first, end] = asks_of(*job);
                    self.db.write("DELETE FROM plans WHERE ask >= ? AND ask < ?", params![first, end])?;
                }
                self.db.write("UPDATE jobs SET ended = ? WHERE id = ?", params![cluster.now(), job.0])
            }
            Effect::Requested { ask, spec, job_tasks, wish } => {
                self.save_request(*ask, spec, *job_tasks, wish.as_ref())
            }
            Effect::Granted { .. } => Ok(()),
            Effect::Used(usage) => self.add_usage(usage),
            Effect::Ran(run) => self.db.write(
                "INSERT INTO runs VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9)
                 ON CONFLICT (owner, slot) DO UPDATE
                 SET (number, tasks, cpu_millis, gpu_millis, time_limit, took, ended)
                    = (?3, ?4, ?5, ?6, ?7, ?8, ?9)",
                params![
                    run.user,
                    run.number % Run::KEPT_PER_USER,
                    run.number,
                    run.tasks,
                    run.cpu_millis,
                    run.gpu_millis,
                    run.time_limit,
                    run.took,
                    run.ended,
                ],
            ),
        }
    }

    fn save_start(&self, attempt: &Attempt, cluster: &Cluster) -> Result<()> {
        let Attempt { id, ask, task, gpus, started, due, is_copy, .. } = attempt;
        let node = cluster.node(attempt.node).map(|node| &*node.spec().name);
        self.db.write(
            "INSERT INTO attempts
                (ask, task, number, id, retries_used, node, gpus, started, due, is_copy)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            params![
                ask.0,
                task.index,
                task.attempt,
                id.0,
                task.retries_used,
                node,
                Json(gpus),
                *started,
                *due,
                *is_copy
            ],
        )?;
        match task.attempt {
            1 => Ok(()),
            _ => self.db.write(
                "DELETE FROM requeued WHERE ask = ? AND task = ?",
                params![ask.0, task.index],
            ),
        }
    }

    fn save_verdict(&self, job: JobId, verdict: &Verdict) -> Result<()> {
        let reason = match verdict {
            Verdict::Failed { stage, task, ending } => {
                format!(
                    "{} {ending}",
                    read::stage(&self.db, AskId::new(job, *stage))?.name_of_task(*task)
                )
            }
            Verdict::Cancelled(cause) => {
                let [first, end] = asks_of(job);
                self.db.write(
                    "DELETE FROM requeued WHERE ask >= ? AND ask < ?",
                    params![first, end],
                )?;
                match cause {
                    Cancellation::ByUser(user) => format!("cancelled by {user}"),
                    Cancellation::Abandoned => "cancelled, since its client had gone".into(),
                    Cancellation::ParentSucceeded(id) => {
                        format!("job {id}, whose failure it waited for, succeeded")
                    }
                    Cancellation::ParentFailed(id) => {
                        format!("job {id}, which it waited for, failed")
                    }
                    Cancellation::ParentCancelled(id) => {
                        format!("job {id}, which it waited for, was cancelled")
                    }
                }
            }
        };
        let sql = "UPDATE jobs SET verdict = ?, reason = ? WHERE id = ?";
        self.db.write(sql, params![Json(verdict), reason, job.0])
    }
}
