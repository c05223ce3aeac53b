//! Staged files. They are in the store, in parts, so that whichever host leads has them.
//!
//! Each belongs to one user, so knowing a file's hash gives nobody else its contents.

use heddle_core::{Instant, JobId, Millis, units::MINUTE};
use heddle_proto::{FILE_PART_BYTES, FilePart, StagedFile};

use super::{
    Store,
    db::{Db, Result, params},
};
use crate::Error;

const BYTES_PER_USER: u64 = 4 << 30;
/// How long a file that no live job has is kept, for its submission or a repeat of that.
const UNUSED_KEPT: Millis = 10 * MINUTE;

#[derive(Clone, Copy)]
pub(crate) struct Upload {
    pub(crate) id: u64,
    pub(crate) size: u64,
    pub(crate) stored: u64,
    /// Its hash has been checked.
    pub(crate) is_whole: bool,
}

pub(crate) fn find(db: &Db, user: &str, sha256: &[u8]) -> Result<Option<Upload>> {
    let sql = "SELECT id, size, stored, is_whole FROM files WHERE owner = ? AND sha256 = ?";
    db.one(sql, params![user, sha256], |row| {
        Ok(Upload { id: row.at(0)?, size: row.at(1)?, stored: row.at(2)?, is_whole: row.at(3)? })
    })
}

/// The part that begins at `offset`.
pub(crate) fn part(db: &Db, file: u64, offset: u64) -> Result<Option<Vec<u8>>> {
    let sql = "SELECT data FROM file_parts WHERE file = ? AND position = ?";
    db.one(sql, params![file, offset / FILE_PART_BYTES], |row| row.at(0))
}

/// The file with this hash, if it is one of the job's.
pub(crate) fn of_job(db: &Db, job: JobId, sha256: &[u8]) -> Result<Option<u64>> {
    let sql = "SELECT id FROM job_files JOIN files ON id = file WHERE job = ? AND sha256 = ?";
    db.one(sql, params![job.0, sha256], |row| row.at(0))
}

impl Store {
    /// Stores the part if it is the next that the file lacks.
    pub(crate) fn put_part(
        &self,
        user: &str,
        part: &FilePart,
        now: Instant,
    ) -> Result<Upload, Error> {
        let mut upload = match find(&self.db, user, &part.sha256)? {
            Some(upload) if upload.size == part.size => upload,
            Some(_) => return Err(Error::Invalid("a file of another size has that hash".into())),
            None => self.begin_upload(user, part, now)?,
        };
        let due = FILE_PART_BYTES.min(upload.size - upload.stored);
        if !part.data.is_empty() && part.offset == upload.stored {
            if part.data.len() as u64 != due {
                return Err(Error::Invalid(format!("that part of the file must have {due} bytes")));
            }
            let row = params![upload.id, part.offset / FILE_PART_BYTES, &part.data[..]];
            self.db.write("INSERT INTO file_parts VALUES (?, ?, ?)", row)?;
            upload.stored += due;
        }
        let row = params![upload.stored, now, upload.id];
        self.db.write("UPDATE files SET stored = ?, touched = ? WHERE id = ?", row)?;
        Ok(upload)
    }

    fn begin_upload(&self, user: &str, part: &FilePart, now: Instant) -> Result<Upload, Error> {
        // A small file costs its rows too.
        let sql =
            "SELECT CAST(coalesce(sum(size + 65536), 0) AS BIGINT) FROM files WHERE owner = ?";
        if self.db.value::<u64>(sql, params![user])? + part.size > BYTES_PER_USER {
            return Err(Error::OverLimit(format!("{user} has 4 GiB of files staged")));
        }
        let id = rand::random::<u64>() >> 2;
        let row = params![id, user, &part.sha256[..], part.size, now];
        self.db.write("INSERT INTO files VALUES (?, ?, ?, ?, 0, 0, ?)", row)?;
        Ok(Upload { id, size: part.size, stored: 0, is_whole: false })
    }

    pub(crate) fn mark_whole(&self, file: u64) -> Result<()> {
        self.db.write("UPDATE files SET is_whole = 1 WHERE id = ?", params![file])
    }

    pub(crate) fn delete_file(&self, file: u64) -> Result<()> {
        self.db.write("DELETE FROM file_parts WHERE file = ?", params![file])?;
        self.db.write("DELETE FROM files WHERE id = ?", params![file])
    }

    /// The ids of files that the user must have uploaded.
    pub(crate) fn uploaded<'f>(
        &self,
        user: &str,
        files: impl Iterator<Item = &'f StagedFile>,
    ) -> Result<std::collections::BTreeSet<u64>, Error> {
        let id = |file: &StagedFile| match find(&self.db, user, &file.sha256)? {
            Some(Upload { id, size, is_whole: true, .. }) if size == file.size => Ok(id),
            _ => Err(Error::Invalid(format!("the file {:?} has not been uploaded", file.name))),
        };
        files.map(id).collect()
    }

    pub(crate) fn attach_file(&self, job: JobId, file: u64) -> Result<()> {
        self.db.write("INSERT INTO job_files VALUES (?, ?)", params![job.0, file])
    }

    /// Deletes one file that is no longer needed. Returns whether there was one.
    pub(crate) fn delete_an_unused_file(&self, now: Instant, retriable: Instant) -> Result<bool> {
        let sql = "SELECT id FROM files WHERE touched < ? AND NOT EXISTS
            (SELECT 1 FROM job_files JOIN jobs ON jobs.id = job WHERE file = files.id
                AND (ended IS NULL OR (verdict IS NOT NULL AND ended >= ?))) LIMIT 1";
        let found =
            self.db
                .one(sql, params![now.saturating_sub(UNUSED_KEPT), retriable], |row| row.at(0))?;
        let Some(file) = found else { return Ok(false) };
        self.db.write("DELETE FROM job_files WHERE file = ?", params![file])?;
        self.delete_file(file).map(|()| true)
    }
}
