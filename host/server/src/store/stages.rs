//! Stages and their progress, as several files read them.

use heddle_core::{AskId, JobId, Progress};
use heddle_proto::Stage;

use super::{
    db::{Db, Result, Row, params},
    value::Proto,
};

/// The bounds for `ask >= ? AND ask < ?`.
pub(super) fn asks_of(job: JobId) -> [u64; 2] {
    [AskId::new(job, 0).0, AskId::new(JobId(job.0 + 1), 0).0]
}

/// The columns that [`stage`] reads. They may be followed by others.
macro_rules! stage_columns {
    () => {
        "spec, next_task, running, succeeded, failed, cancelled, run_millis, released, gang_reruns,
            gang_retries_used, gang_restarting"
    };
}
pub(super) use stage_columns;

pub(super) fn stage(row: &Row<'_>) -> Result<(Stage, Progress)> {
    let progress = match row.at(1)? {
        None => Progress::default(),
        Some(next_task) => Progress {
            next_task,
            running: row.at(2)?,
            succeeded: row.at(3)?,
            failed: row.at(4)?,
            cancelled: row.at(5)?,
            run_millis: row.at(6)?,
            released: row.at(7)?,
            gang_reruns: row.at(8)?,
            gang_retries_used: row.at(9)?,
            gang_restarting: row.at(10)?,
        },
    };
    Ok((row.at::<Proto<_>>(0)?.0, progress))
}

/// In order.
pub(super) fn of_job(db: &Db, job: JobId) -> Result<Vec<(Stage, Progress)>> {
    let [first, end] = asks_of(job);
    let sql = concat!(
        "SELECT ",
        stage_columns!(),
        " FROM stages LEFT JOIN progress USING (ask) WHERE ask >= ? AND ask < ? ORDER BY ask"
    );
    db.all(sql, params![first, end], stage)
}
