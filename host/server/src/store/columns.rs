//! Column types, and the queries that several files share.

use heddle_core::{AskId, JobId, Outcome, Progress};
use prost::Message;
use rusqlite::{
    Connection, OptionalExtension, Params, Result, Row, ToSql,
    types::{Assign, FromSql, FromSqlError, FromSqlResult, ValueRef},
};
use serde::{Serialize, de::DeserializeOwned};

pub(super) struct Json<T>(pub(super) T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, to: Assign<'_>) -> Result<()> {
        let text = serde_json::to_string(&self.0);
        text.map_err(|error| rusqlite::Error::ToSqlConversionFailure(error.into()))?.into_sql(to)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

pub(super) struct Proto<T>(pub(super) T);

impl<T: Message + Default> FromSql for Proto<T> {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        T::decode(value.as_blob()?).map(Self).map_err(FromSqlError::other)
    }
}

struct OutcomeName(Outcome);

impl FromSql for OutcomeName {
    fn column_result(value: ValueRef<'_>) -> FromSqlResult<Self> {
        value.as_str()?.parse().map(Self).map_err(FromSqlError::other)
    }
}

pub(super) fn outcome(row: &Row<'_>, column: &str) -> Result<Option<Outcome>> {
    Ok(row.get::<_, Option<OutcomeName>>(column)?.map(|name| name.0))
}

pub(super) fn json<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> Result<T> {
    Ok(row.get::<_, Json<T>>(column)?.0)
}

pub(super) fn optional_json<T: DeserializeOwned>(row: &Row<'_>, column: &str) -> Result<Option<T>> {
    Ok(row.get::<_, Option<Json<T>>>(column)?.map(|json| json.0))
}

pub(super) fn all<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    read: impl FnMut(&Row<'_>) -> Result<T>,
) -> Result<Vec<T>> {
    db.prepare_cached(sql)?.query_map(params, read)?.collect()
}

pub(super) fn one<T>(
    db: &Connection,
    sql: &str,
    params: impl Params,
    read: impl FnOnce(&Row<'_>) -> Result<T>,
) -> Result<Option<T>> {
    db.prepare_cached(sql)?.query_row(params, read).optional()
}

/// The parameters for `ask >= ? AND ask < ?`.
pub(super) fn asks_of(job: JobId) -> [u64; 2] {
    [AskId::new(job, 0).0, AskId::new(JobId(job.0 + 1), 0).0]
}

/// A job's stages in order, each with its progress.
pub(super) fn stages(db: &Connection, job: JobId) -> Result<Vec<(heddle_proto::Stage, Progress)>> {
    let sql = "SELECT spec, next_task, running, succeeded, failed, cancelled, run_millis, released,
            gang_reruns, gang_retries_used, gang_restarting
        FROM stages LEFT JOIN progress USING (ask) WHERE ask >= ? AND ask < ? ORDER BY ask";
    all(db, sql, asks_of(job), |row| {
        let progress = match row.get(1)? {
            None => Progress::default(),
            Some(next_task) => Progress {
                next_task,
                running: row.get(2)?,
                succeeded: row.get(3)?,
                failed: row.get(4)?,
                cancelled: row.get(5)?,
                run_millis: row.get(6)?,
                released: row.get(7)?,
                gang_reruns: row.get(8)?,
                gang_retries_used: row.get(9)?,
                gang_restarting: row.get(10)?,
            },
        };
        Ok((row.get::<_, Proto<_>>(0)?.0, progress))
    })
}
