//! The private folders that a host and its agents keep their state in.

use std::{
    fs::{DirBuilder, File, OpenOptions, TryLockError},
    io,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::Path,
    time::{Duration, Instant},
};

/// A predecessor that was just killed may take a moment to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);

pub fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Options for a file that only this user can read, made if it is missing.
pub fn private_file() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).truncate(false).mode(0o600);
    options
}

/// Holds `name` in `folder` for as long as the result is open. `None` if another process has it.
pub fn lock(folder: &Path, name: &str) -> io::Result<Option<File>> {
    create_private(folder)?;
    let file = private_file().open(folder.join(name))?;
    let began = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(TryLockError::WouldBlock) if began.elapsed() > LOCK_PATIENCE => return Ok(None),
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
        }
    }
}
