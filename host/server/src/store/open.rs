//! Opens a store of either kind, and brings its format up to date.

use std::{path::PathBuf, time::Duration};

use rusqlite::ErrorCode;

use super::{
    Store,
    db::{Connection, Db, Result, SqlError, params},
    lease::Holder,
    postgres, sqlite,
    url::Url,
};

/// Append only: a released migration never changes.
const MIGRATIONS: &[&str] = &[include_str!("migrations/1.sql")];
/// A host that is cut off learns of it sooner than this, from its lease.
const PATIENCE: Duration = Duration::from_secs(60);
const DATABASE: &str = "in PostgreSQL";

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "the store {place} is damaged ({cause}), and has been left as it is. Restore it from a \
         backup{}",
        if place == DATABASE { "" } else {
            ", or salvage it with `sqlite3 FILE .recover`, or move it and its -wal file away to start with an empty one"
        }
    )]
    Damaged { place: String, cause: String },
    #[error("the store {place} has format {found}, from a newer Heddle; this one reads up to {known}", known = MIGRATIONS.len())]
    Newer { place: String, found: u32 },
    #[error("cannot open the store {place}: {cause}")]
    Unusable { place: String, cause: String },
}

impl OpenError {
    pub(super) fn of(place: String, error: SqlError) -> Self {
        let is_damage = match &error {
            SqlError::Content(_) => true,
            SqlError::Postgres(_) | SqlError::Refused(_) => false,
            SqlError::Sqlite(error) => matches!(
                error.sqlite_error_code(),
                None | Some(
                    ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown
                )
            ),
        };
        let cause = error.to_string();
        if is_damage { Self::Damaged { place, cause } } else { Self::Unusable { place, cause } }
    }
}

pub(super) fn check_format(place: String, found: u32) -> Result<u32, OpenError> {
    if found as usize > MIGRATIONS.len() {
        Err(OpenError::Newer { place, found })
    } else {
        Ok(found)
    }
}

/// Leaves the transaction open.
pub(super) fn migrate(db: &Db, from: u32) -> Result<()> {
    for (format, &migration) in (1..).zip(MIGRATIONS).skip(from as usize) {
        db.begin_writing()?;
        db.script(&match db.connection {
            Connection::Sqlite(_) => format!("{migration}; PRAGMA user_version = {format}"),
            Connection::Postgres(_) => {
                format!("{}; UPDATE format SET number = {format}", postgres::translate(migration))
            }
        })?;
    }
    Ok(())
}

#[derive(Clone)]
pub(crate) enum Location {
    File(PathBuf),
    /// Shared with other hosts. Only the holder of its lease may write to it.
    Database(Box<Url>, Holder),
}

impl Location {
    pub(crate) fn error(&self, error: SqlError) -> OpenError {
        OpenError::of(self.place(), error)
    }

    fn place(&self) -> String {
        match self {
            Self::File(path) => path.display().to_string(),
            Self::Database(..) => DATABASE.into(),
        }
    }

    pub(super) fn reader(&self) -> Result<Db> {
        match self {
            Self::File(path) => sqlite::open_reader(path),
            Self::Database(url, _) => postgres::connect(url, "heddle reader", PATIENCE),
        }
    }

    /// Makes the store if there is none, and checks it. It disturbs no other host.
    pub(crate) fn prepare(&self) -> Result<Db, OpenError> {
        let url = match self {
            Self::File(path) => return sqlite::open_writer(path),
            Self::Database(url, _) => url,
        };
        let unreachable = |cause| OpenError::Unusable {
            place: self.place(),
            cause: format!("{cause}{}", url.advice()),
        };
        let db = postgres::connect(url, "heddle setup", PATIENCE).map_err(unreachable)?;
        let encoding: String = db
            .value("SELECT current_setting('server_encoding')", &[])
            .map_err(|error| self.error(error))?;
        if !matches!(&*encoding, "UTF8" | "SQL_ASCII") {
            let cause = format!(
                "its encoding is {encoding}, which cannot hold every name; make one with `createdb -E UTF8 -T template0`"
            );
            return Err(OpenError::Unusable { place: self.place(), cause });
        }
        let create = || {
            // Hosts that start together take turns. The number is arbitrary.
            db.write("SELECT pg_advisory_xact_lock(1214604396)", &[])?;
            if db.value("SELECT count(*) = 0 FROM pg_namespace WHERE nspname = 'heddle'", &[])? {
                db.script("CREATE SCHEMA heddle")?;
            }
            if db.value("SELECT count(*) = 0 FROM pg_tables WHERE (schemaname, tablename) = ('heddle', 'format')", &[])? {
                db.script(include_str!("migrations/postgres.sql"))?;
                migrate(&db, 0)?;
            }
            db.commit()?;
            db.value("SELECT number FROM format", &[])
        };
        check_format(self.place(), create().map_err(|error| self.error(error))?)?;
        Ok(db)
    }

    /// Opens it as its only writer, in a transaction that keeps any earlier leader from committing.
    pub(crate) fn take_over(&self) -> Result<Store, OpenError> {
        let Self::Database(url, holder) = self else { return self.prepare().map(Store::new) };
        let seize = || {
            let db = postgres::connect(url, "heddle writer", PATIENCE)?;
            // A leader that was paused in the middle of a transaction still has its locks.
            let sql = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity, lease
                WHERE application_name = 'heddle writer' AND datname = current_database()
                    AND pid != pg_backend_pid() AND holder = ?";
            db.write(sql, params![holder.id])?;
            db.write("LOCK host IN EXCLUSIVE MODE", &[])?;
            let format = db.one(
                "SELECT number FROM format, lease WHERE holder = ?",
                params![holder.id],
                |row| row.at(0),
            )?;
            Ok((format.ok_or_else(|| SqlError::Postgres("another host has the lease".into()))?, db))
        };
        let (format, db) = seize().map_err(|error| self.error(error))?;
        migrate(&db, check_format(self.place(), format)?).map_err(|error| self.error(error))?;
        Ok(Store::new(db))
    }
}
