//! Finds and deletes what is no longer to be kept. Finding scans, so it is done on a reader.

use heddle_core::{Instant, JobId};

use super::{
    Store,
    db::{Connection, Db, Result, params},
    sqlite,
    stages::asks_of,
};

const JOBS_AT_ONCE: u32 = 10_000;
/// Deleting this many rows holds the engine up for a few milliseconds.
const ROWS_AT_ONCE: usize = 2_000;
/// What a job's own rows count for, in attempts.
const ROWS_PER_JOB: usize = 20;

pub(crate) struct Unwanted {
    pub(crate) jobs: Vec<JobId>,
    /// No live job up to `newest` has these.
    pub(crate) environments: Vec<u64>,
    /// The asks of ended jobs that still have variables of their own.
    pub(crate) variables: Vec<u64>,
    pub(crate) newest: JobId,
}

/// A job that did not succeed, and ended at `retriable` or later, may yet run again.
pub(crate) fn unwanted(db: &Db, ended_before: Instant, retriable: Instant) -> Result<Unwanted> {
    let newest: u64 = db.value("SELECT coalesce(max(id), 0) FROM jobs", &[])?;
    let sql = "SELECT id FROM environments EXCEPT SELECT environment FROM jobs WHERE ended IS NULL
        EXCEPT SELECT environment FROM jobs WHERE verdict IS NOT NULL AND ended >= ?";
    let environments = db.all(sql, params![retriable], |row| row.at(0))?;
    let sql = "SELECT ask FROM variables CROSS JOIN jobs
        WHERE id = (ask >> 20) AND ended IS NOT NULL AND (verdict IS NULL OR ended < ?)";
    let variables = db.all(sql, params![retriable], |row| row.at(0))?;
    // Ids rise with time, so the search stops at the first job that is too young. The newest stays,
    // since the next id follows from it.
    let sql = "SELECT id FROM jobs WHERE ended < ?1 AND id < coalesce(
            (SELECT id FROM jobs WHERE submitted >= ?1 ORDER BY id LIMIT 1), ?2)
        ORDER BY id LIMIT ?3";
    let jobs =
        db.all(sql, params![ended_before, newest, JOBS_AT_ONCE], |row| row.at(0).map(JobId))?;
    Ok(Unwanted { jobs, environments, variables, newest: JobId(newest) })
}

impl Store {
    /// Spares one that a job after `newest` has taken up again.
    pub(crate) fn erase_environments(&mut self, ids: &[u64], newest: JobId) -> Result<()> {
        self.last_environment = None;
        let wanted: Vec<u64> = self.db.all(
            "SELECT DISTINCT environment FROM jobs WHERE id > ?",
            params![newest.0],
            |row| row.at(0),
        )?;
        let mut unwanted = ids.iter().filter(|id| !wanted.contains(id));
        unwanted
            .try_for_each(|id| self.db.write("DELETE FROM environments WHERE id = ?", params![*id]))
    }

    pub(crate) fn erase_variables(&self, asks: &[u64]) -> Result<()> {
        asks.iter()
            .try_for_each(|ask| self.db.write("DELETE FROM variables WHERE ask = ?", params![*ask]))
    }

    /// Overwrites what copies of erased rows it can. Call between batches. Returns whether it is done.
    pub(crate) fn empty_log(&self) -> Result<bool> {
        match &self.db.connection {
            Connection::Sqlite(db) => sqlite::empty_log(db),
            Connection::Postgres(_) => Ok(true),
        }
    }

    /// Deletes some of the jobs, from the end of the list, and takes those off it.
    pub(crate) fn delete_some(&self, jobs: &mut Vec<JobId>) -> Result<()> {
        let mut rows = 0;
        while let Some(&job) = jobs.last().filter(|_| rows < ROWS_AT_ONCE) {
            let [first, end] = asks_of(job);
            let sql = "DELETE FROM attempts WHERE (ask, task, number) IN
                (SELECT ask, task, number FROM attempts WHERE ask >= ? AND ask < ? LIMIT ?) RETURNING 1";
            self.db.begin_writing()?;
            let deleted = self.db.all(sql, params![first, end, ROWS_AT_ONCE], |_| Ok(()))?.len();
            rows += deleted + ROWS_PER_JOB;
            if deleted < ROWS_AT_ONCE {
                self.db
                    .write("DELETE FROM stages WHERE ask >= ? AND ask < ?", params![first, end])?;
                self.db.write(
                    "DELETE FROM progress WHERE ask >= ? AND ask < ?",
                    params![first, end],
                )?;
                self.db.write("DELETE FROM jobs WHERE id = ?", params![job.0])?;
                jobs.pop();
            }
        }
        Ok(())
    }

    /// Deletes the records of use and of administration from before then.
    pub(crate) fn delete_records(&self, before: Instant) -> Result<()> {
        self.db.write("DELETE FROM usage WHERE since < ?", params![before])?;
        self.db.write("DELETE FROM marks WHERE at < ?", params![before])?;
        self.db.write("DELETE FROM audit WHERE at < ?", params![before])
    }
}
