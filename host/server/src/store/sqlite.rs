//! Creates, checks and migrates the database. A file that fails a check is never written to.

use std::{fs, io, path::Path};

use heddle_proto::folder::private_file;
use rusqlite::{Connection, ErrorCode, OpenFlags, config::DbConfig};

use super::Store;

/// Append only: a released migration never changes.
const MIGRATIONS: &[&str] = &[include_str!("migrations/1.sql")];
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Hedl");

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error(
        "the store {path} is damaged ({cause}), and has been left as it is. Restore it from a \
         backup, or salvage it with `sqlite3 FILE .recover`, or move it and its -wal file away to \
         start with an empty one"
    )]
    Damaged { path: String, cause: String },
    #[error("the store {path} has format {found}, from a newer Heddle; this one reads up to {known}", known = MIGRATIONS.len())]
    Newer { path: String, found: u32 },
    #[error("cannot open the store {path}: {cause}")]
    Unusable { path: String, cause: String },
}

impl OpenError {
    pub(super) fn damaged(path: &Path, cause: impl ToString) -> Self {
        Self::Damaged { path: path.display().to_string(), cause: cause.to_string() }
    }

    fn unusable(path: &Path, cause: impl ToString) -> Self {
        Self::Unusable { path: path.display().to_string(), cause: cause.to_string() }
    }

    pub(super) fn of(path: &Path, error: rusqlite::Error) -> Self {
        match error.sqlite_error_code() {
            None
            | Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown) => {
                Self::damaged(path, error)
            }
            Some(_) => Self::unusable(path, error),
        }
    }
}

impl Store {
    pub(crate) fn open(path: &Path) -> Result<Self, OpenError> {
        match fs::metadata(path) {
            Ok(file) if file.len() == 0 => return Err(OpenError::damaged(path, "it is empty")),
            Ok(_) => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                create(path).map_err(|cause| OpenError::unusable(path, cause))?;
            }
            Err(error) => return Err(OpenError::unusable(path, error)),
        }
        let sql_error = |error| OpenError::of(path, error);
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let mut db = Connection::open_with_flags(path, flags).map_err(sql_error)?;
        db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true).map_err(sql_error)?;
        let sql = "SELECT * FROM pragma_application_id, pragma_user_version, pragma_quick_check(1)";
        let (application, version, health): (i32, u32, String) =
            db.query_row(sql, [], |row| row.try_into()).map_err(sql_error)?;
        if health != "ok" {
            return Err(OpenError::damaged(path, health.replace('\n', " ")));
        }
        if application != APPLICATION_ID {
            return Err(OpenError::damaged(path, "it is some other program's database"));
        }
        if version as usize > MIGRATIONS.len() {
            return Err(OpenError::Newer { path: path.display().to_string(), found: version });
        }
        keep_statements(&db).map_err(sql_error)?;
        db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
             PRAGMA journal_size_limit = 67108864; PRAGMA secure_delete = ON;",
        )
        .and_then(|()| migrate(&mut db, version))
        .map_err(sql_error)?;
        Ok(Self { db, last_environment: None })
    }
}

/// Otherwise SQLite plans a query with a range afresh for each set of parameters.
pub(super) fn keep_statements(db: &Connection) -> rusqlite::Result<()> {
    db.set_prepared_statement_cache_capacity(64);
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true).map(drop)
}

/// Builds it under another name, so that a crash cannot leave a file that looks damaged.
fn create(path: &Path) -> Result<(), Box<dyn std::error::Error>> {
    if path.with_extension("db-wal").exists() {
        return Err("it is missing but its -wal file is there; put it back, or move both".into());
    }
    let draft = path.with_extension("new");
    // SQLite gives its other files the mode of this one. They hold users' environments.
    let file = private_file().truncate(true).open(&draft)?;
    Connection::open(&draft)?.pragma_update(None, "application_id", APPLICATION_ID)?;
    file.sync_all()?;
    fs::rename(draft, path)?;
    Ok(fs::File::open(path.parent().unwrap_or(path))?.sync_all()?)
}

fn migrate(db: &mut Connection, from: u32) -> rusqlite::Result<()> {
    for (version, migration) in (1..).zip(MIGRATIONS).skip(from as usize) {
        let transaction = db.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", version)?;
        transaction.commit()?;
    }
    Ok(())
}
