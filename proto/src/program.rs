//! How a task's program is found. Clients check with the same rule that agents launch by.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use rustix::fs::{Access, AtFlags, CWD, accessat};

use crate::variables;

/// For a task whose environment has no `PATH`.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";

/// A name with a slash is taken from `cwd`, whether or not the file is there.
pub fn find(name: &Path, cwd: &Path, environment: &[u8]) -> Option<PathBuf> {
    if name.as_os_str().as_bytes().contains(&b'/') {
        return Some(cwd.join(name));
    }
    let search = variables(environment).filter(|(key, _)| *key == b"PATH").last();
    let search = OsStr::from_bytes(search.map_or(DEFAULT_PATH, |(_, value)| value));
    std::env::split_paths(search).map(|folder| cwd.join(folder).join(name)).find(|path| {
        path.is_file() && accessat(CWD, path, Access::EXEC_OK, AtFlags::EACCESS).is_ok()
    })
}

/// What a shell would give as `$?`.
pub fn shell_status(status: std::process::ExitStatus) -> i32 {
    use std::os::unix::process::ExitStatusExt;
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1)
}
