//! Stores changes to jobs after their submission.

use heddle_core::{AskId, JobId, JobSpec};
use prost::Message;

use super::{
    Store,
    db::{Result, params},
    stages::{self, asks_of},
};
use crate::spec::copy_admitted;

impl Store {
    /// Its queue, its priority, and what a queue can change in its stages.
    pub(crate) fn save_amended(&self, job: JobId, spec: &JobSpec) -> Result<()> {
        let sql = "UPDATE jobs SET queue = ?, priority = ? WHERE id = ?";
        self.db.write(sql, params![spec.queue, spec.priority, job.0])?;
        for ((position, (old, _)), admitted) in
            (0..).zip(stages::of_job(&self.db, job)?).zip(&spec.stages)
        {
            let mut new = old.clone();
            copy_admitted(admitted, &mut new);
            if new != old {
                let row = params![new.encode_to_vec(), AskId::new(job, position).0];
                self.db.write("UPDATE stages SET spec = ? WHERE ask = ?", row)?;
            }
        }
        Ok(())
    }

    pub(crate) fn held_by(&self, job: JobId) -> Result<Option<String>> {
        self.db.value("SELECT held_by FROM jobs WHERE id = ?", params![job.0])
    }

    pub(crate) fn set_held_by(&self, job: JobId, user: Option<&str>) -> Result<()> {
        self.db.write("UPDATE jobs SET held_by = ? WHERE id = ?", params![user, job.0])
    }

    pub(crate) fn attended_jobs(&self) -> Result<Vec<JobId>> {
        let sql = "SELECT id FROM jobs WHERE ended IS NULL AND is_attended = 1";
        self.db.all(sql, &[], |row| row.at(0).map(JobId))
    }

    pub(crate) fn set_unattended(&self, job: JobId) -> Result<()> {
        self.db.write("UPDATE jobs SET is_attended = 0 WHERE id = ?", params![job.0])
    }

    /// For each of its stages, whether a task of that has.
    pub(crate) fn have_failed(&self, job: JobId) -> Result<Vec<bool>> {
        Ok(stages::of_job(&self.db, job)?.iter().map(|(_, progress)| progress.failed > 0).collect())
    }

    /// The highest number of any of its attempts that did not succeed.
    pub(crate) fn most_attempts(&self, job: JobId) -> Result<u32> {
        let [first, end] = asks_of(job);
        let sql = "SELECT coalesce(max(number), 0) FROM attempts WHERE ask >= ? AND ask < ? AND outcome != 'succeeded'";
        self.db.value(sql, params![first, end])
    }

    /// Makes an ended job live, with all that has not succeeded waiting to run. Gives how many tasks that is.
    pub(crate) fn reopen(&self, job: JobId) -> Result<u64> {
        let sql = "UPDATE jobs SET ended = NULL, verdict = NULL, reason = NULL, held_by = NULL WHERE id = ?";
        self.db.write(sql, params![job.0])?;
        let mut waiting = 0;
        for (position, (stage, progress)) in (0..).zip(stages::of_job(&self.db, job)?) {
            let (ask, tasks) = (AskId::new(job, position).0, stage.tasks.unwrap_or(1));
            if progress.succeeded == tasks {
                continue;
            }
            waiting += u64::from(if stage.gang { tasks } else { tasks - progress.succeeded });
            if stage.gang {
                let sql = "UPDATE progress SET next_task = 0, succeeded = 0, failed = 0, cancelled = 0, run_millis = 0,
                    released = NULL, gang_retries_used = 0,
                    gang_reruns = (SELECT coalesce(max(number), 0) FROM attempts WHERE ask = ?1) WHERE ask = ?1";
                self.db.write(sql, params![ask])?;
                continue;
            }
            let sql = "INSERT INTO requeued SELECT ask, task, max(number) + 1, 0, 0 FROM attempts AS own
                WHERE ask = ?1 AND outcome != 'succeeded' AND NOT EXISTS
                    (SELECT 1 FROM attempts WHERE ask = ?1 AND task = own.task AND outcome = 'succeeded')
                GROUP BY ask, task";
            self.db.write(sql, params![ask])?;
            // Tasks start in order, so all after the last that has an attempt have yet to.
            let sql = "UPDATE progress SET failed = 0, cancelled = 0,
                next_task = (SELECT coalesce(max(task) + 1, 0) FROM attempts WHERE ask = ?1) WHERE ask = ?1";
            self.db.write(sql, params![ask])?;
        }
        Ok(waiting)
    }
}
