//! One connection to either database. All SQL above this is written once, in the part of the language
//! that SQLite and PostgreSQL share, with `?` or `?1` for parameters and 0 and 1 for truth.

use std::{cell::Cell, sync::Arc};

use serde::de::DeserializeOwned;

use super::{
    postgres, sqlite,
    value::{FromValue, Json, ToValue, Value},
};

pub(crate) type Result<T, E = SqlError> = std::result::Result<T, E>;
pub(super) type Params<'a> = &'a [&'a dyn ToValue];

macro_rules! params {
    ($($value:expr),* $(,)?) => { &[$(&$value as &dyn $crate::store::value::ToValue),*] };
}
pub(super) use params;

#[derive(Debug, Clone, thiserror::Error)]
pub enum SqlError {
    #[error("{0}")]
    Sqlite(Arc<rusqlite::Error>),
    /// PostgreSQL has stored nothing, and is unlikely to if asked again at once: its disk is full, say.
    #[error("{0}")]
    Refused(String),
    /// The connection or the lead is lost. Whether a commit took effect is unknown.
    #[error("{0}")]
    Postgres(String),
    /// What is stored makes no sense.
    #[error("{0}")]
    Content(String),
}

impl SqlError {
    pub(crate) fn content(cause: impl ToString) -> Self {
        Self::Content(cause.to_string())
    }
}

impl From<rusqlite::Error> for SqlError {
    fn from(error: rusqlite::Error) -> Self {
        Self::Sqlite(error.into())
    }
}

pub(super) enum Row<'a> {
    Sqlite(&'a rusqlite::Row<'a>),
    Postgres(&'a tokio_postgres::Row),
}

impl Row<'_> {
    pub(super) fn at<T: FromValue>(&self, position: usize) -> Result<T> {
        T::from_value(match self {
            Self::Sqlite(row) => sqlite::value(row.get_ref(position)?)?,
            Self::Postgres(row) => row.try_get::<_, Value<'_>>(position)?,
        })
    }

    pub(super) fn get<T: FromValue>(&self, name: &str) -> Result<T> {
        let position = match self {
            Self::Sqlite(row) => row.as_ref().column_index(name).ok(),
            Self::Postgres(row) => row.columns().iter().position(|column| column.name() == name),
        };
        self.at(position.ok_or_else(|| SqlError::content(format!("there is no column {name}")))?)
    }

    pub(super) fn json<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        Ok(self.get::<Json<T>>(name)?.0)
    }

    pub(super) fn optional_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        Ok(self.get::<Option<Json<T>>>(name)?.map(|json| json.0))
    }
}

pub(super) enum Connection {
    Sqlite(rusqlite::Connection),
    Postgres(Box<postgres::Connection>),
}

/// Writes join one transaction, which lasts until [`Db::commit`] or [`Db::roll_back`]. Every call blocks.
pub(crate) struct Db {
    pub(super) connection: Connection,
    is_open: Cell<bool>,
}

impl Db {
    pub(super) fn new(connection: Connection) -> Self {
        Self { connection, is_open: Cell::new(false) }
    }

    pub(crate) fn is_in_transaction(&self) -> bool {
        self.is_open.get()
    }

    pub(super) fn all<T>(
        &self,
        sql: &'static str,
        params: Params<'_>,
        mut read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Vec<T>> {
        let mut found = Vec::new();
        let mut visit = |row: &Row<'_>| read(row).map(|item| found.push(item));
        match &self.connection {
            Connection::Sqlite(db) => sqlite::query(db, sql, params, &mut visit)?,
            Connection::Postgres(db) => {
                db.query(sql, params)?.iter().try_for_each(|row| visit(&Row::Postgres(row)))?
            }
        }
        Ok(found)
    }

    /// For a query that gives no more than one row.
    pub(super) fn one<T>(
        &self,
        sql: &'static str,
        params: Params<'_>,
        read: impl FnMut(&Row<'_>) -> Result<T>,
    ) -> Result<Option<T>> {
        Ok(self.all(sql, params, read)?.pop())
    }

    /// The first column of the row that must be there.
    pub(super) fn value<T: FromValue>(&self, sql: &'static str, params: Params<'_>) -> Result<T> {
        self.one(sql, params, |row| row.at(0))?.ok_or_else(|| SqlError::content("a row is missing"))
    }

    /// PostgreSQL gets it along with the next query or commit, which is then the one to fail.
    fn send(&self, sql: &'static str, params: Params<'_>) -> Result<()> {
        match &self.connection {
            Connection::Sqlite(db) => sqlite::query(db, sql, params, &mut |_| Ok(())),
            Connection::Postgres(db) => db.send(sql, params),
        }
    }

    fn begin(&self, sqlite: &'static str, postgres: &'static str) -> Result<()> {
        if !self.is_open.get() {
            self.send(
                if matches!(self.connection, Connection::Sqlite(_)) { sqlite } else { postgres },
                &[],
            )?;
            self.is_open.set(true);
        }
        Ok(())
    }

    pub(super) fn begin_writing(&self) -> Result<()> {
        self.begin("BEGIN IMMEDIATE", "BEGIN ISOLATION LEVEL READ COMMITTED")
    }

    pub(super) fn begin_snapshot(&self) -> Result<()> {
        self.begin("BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    }

    pub(super) fn write(&self, sql: &'static str, params: Params<'_>) -> Result<()> {
        self.begin_writing()?;
        self.send(sql, params)
    }

    /// Several statements, with no parameters.
    pub(super) fn script(&self, sql: &str) -> Result<()> {
        match &self.connection {
            Connection::Sqlite(db) => Ok(db.execute_batch(sql)?),
            Connection::Postgres(db) => db.script(sql),
        }
    }

    pub(super) fn commit(&self) -> Result<()> {
        if self.is_open.replace(false) {
            self.all("COMMIT", &[], |_| Ok(()))?;
        }
        Ok(())
    }

    pub(super) fn roll_back(&self) {
        self.is_open.set(false);
        // It fails if SQLite has rolled back by itself, as it does on some errors.
        let _ = self.script("ROLLBACK");
    }
}
