//! A connection to SQLite. A file that fails a check is never written to.

use std::{fs, io, path::Path, time::Duration};

use heddle_proto::folder::private_file;
use procfs::process::MountInfo;
use rusqlite::{Connection, OpenFlags, config::DbConfig, types::ValueRef};

use super::{
    OpenError,
    db::{self, Db, Params, Result, Row, SqlError},
    open::{check_format, migrate},
    value::Value,
};

const NETWORKED: &str = "nfs nfs4 cifs smb3 smbfs lustre gpfs beegfs ceph ceph-fuse glusterfs afs 9p panfs pvfs2 \
    wekafs gfs2 ocfs2 sshfs s3fs gcsfuse rclone juicefs mfs daos quobyte";
const APPLICATION_ID: i32 = i32::from_be_bytes(*b"Hedl");

pub(super) fn value(value: ValueRef<'_>) -> Result<Value<'_>> {
    Ok(match value {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => Value::Integer(number),
        ValueRef::Real(number) => Value::Real(number),
        ValueRef::Text(text) => {
            Value::Text(str::from_utf8(text).map_err(SqlError::content)?.into())
        }
        ValueRef::Blob(bytes) => Value::Blob(bytes.into()),
    })
}

pub(super) fn query(
    db: &Connection,
    sql: &str,
    params: Params<'_>,
    visit: &mut dyn FnMut(&Row<'_>) -> Result<()>,
) -> Result<()> {
    let mut statement = db.prepare_cached(sql)?;
    for (position, param) in (1usize..).zip(params) {
        let value = param.to_value()?;
        let bound = match &value {
            Value::Null => ValueRef::Null,
            Value::Integer(number) => ValueRef::Integer(*number),
            Value::Real(number) => ValueRef::Real(*number),
            Value::Text(text) => ValueRef::Text(text.as_bytes()),
            Value::Blob(bytes) => ValueRef::Blob(bytes),
        };
        statement.raw_bind_parameter(position, bound)?;
    }
    let mut rows = statement.raw_query();
    while let Some(row) = rows.next()? {
        visit(&Row::Sqlite(row))?;
    }
    Ok(())
}

fn connect(path: &Path, flags: OpenFlags) -> Result<Connection> {
    let db = Connection::open_with_flags(path, flags | OpenFlags::SQLITE_OPEN_NO_MUTEX)?;
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    db.set_prepared_statement_cache_capacity(96);
    // Otherwise SQLite plans a query with a range afresh for each set of parameters.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    Ok(db)
}

pub(super) fn open_reader(path: &Path) -> Result<Db> {
    Ok(Db::new(db::Connection::Sqlite(connect(path, OpenFlags::SQLITE_OPEN_READ_ONLY)?)))
}

/// The type of the file system that it is on, or would be, if that is one of [`NETWORKED`].
fn network_file_system(path: &Path) -> Option<String> {
    let real = path.canonicalize().ok().or_else(|| path.parent()?.canonicalize().ok())?;
    let mounts = procfs::process::Process::myself().ok()?.mountinfo().ok()?;
    // A space is written \040 there. Of two mounts on one point, the later hides the earlier.
    let holds = |mount: &MountInfo| {
        real.starts_with(mount.mount_point.to_string_lossy().replace("\\040", " "))
    };
    let kind = mounts
        .into_iter()
        .filter(holds)
        .max_by_key(|mount| mount.mount_point.as_os_str().len())?
        .fs_type;
    NETWORKED
        .split_whitespace()
        .any(|name| name == kind.trim_start_matches("fuse."))
        .then_some(kind)
}

pub(super) fn open_writer(path: &Path) -> Result<Db, OpenError> {
    let place = || path.display().to_string();
    let unusable =
        |cause: &dyn ToString| OpenError::Unusable { place: place(), cause: cause.to_string() };
    let damaged =
        |cause: &str| OpenError::Damaged { place: place(), cause: cause.replace('\n', " ") };
    if let Some(kind) = network_file_system(path) {
        return Err(unusable(&format!(
            "it is on {kind}, a network file system, where SQLite's locks fail and its files get damaged; \
             set HEDDLE_HOME to a local disk, or give --store a PostgreSQL URL"
        )));
    }
    // SQLite would not say why it cannot open it.
    match fs::File::options().read(true).write(true).open(path).and_then(|file| file.metadata()) {
        Ok(file) if file.len() == 0 => return Err(damaged("it is empty")),
        Ok(_) => {}
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            create(path).map_err(|cause| unusable(&cause))?
        }
        Err(error) => return Err(unusable(&error)),
    }
    let sql_error = |error| OpenError::of(place(), error);
    let db = Db::new(db::Connection::Sqlite(
        connect(path, OpenFlags::SQLITE_OPEN_READ_WRITE).map_err(sql_error)?,
    ));
    let health: String = db.value("PRAGMA quick_check(1)", &[]).map_err(sql_error)?;
    if health != "ok" {
        return Err(damaged(&health));
    }
    if db.value::<i32>("PRAGMA application_id", &[]).map_err(sql_error)? != APPLICATION_ID {
        return Err(damaged("it is some other program's database"));
    }
    let format = check_format(place(), db.value("PRAGMA user_version", &[]).map_err(sql_error)?)?;
    let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
        PRAGMA journal_size_limit = 67108864; PRAGMA secure_delete = ON;";
    db.script(settings)
        .and_then(|()| migrate(&db, format))
        .and_then(|()| db.commit())
        .map_err(sql_error)?;
    Ok(db)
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

/// Drops the copies of erased rows in the write-ahead log. It waits for no reader, and returns whether
/// it was done.
pub(super) fn empty_log(db: &Connection) -> Result<bool> {
    let patience: u32 = db.pragma_query_value(None, "busy_timeout", |row| row.get(0))?;
    db.busy_timeout(Duration::ZERO)?;
    let is_busy = db.query_row("PRAGMA wal_checkpoint(TRUNCATE)", [], |row| row.get::<_, bool>(0));
    db.busy_timeout(Duration::from_millis(patience.into()))?;
    Ok(!is_busy?)
}
