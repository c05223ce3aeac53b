//! What a container sees of its node's files. The engine may be root, so it is given nothing that the
//! task's user could not open.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::{Path, PathBuf},
};

use bollard::models::{Mount, MountType};
use heddle_proto::{
    self as proto, Guest, Launch,
    folder::{create_private, private_file},
};
use rustix::{
    fs::{Access, AtFlags, CWD, OFlags, accessat},
    mount::{
        MountPropagationFlags, UnmountFlags, mount_bind, mount_bind_recursive, mount_change,
        unmount,
    },
};

use crate::users::as_guest;

/// Only root can change what is here.
fn stage(container: &str) -> PathBuf {
    Path::new("/run/heddle-mounts").join(container)
}

fn open(path: &Path) -> io::Result<File> {
    File::options()
        .read(true)
        .custom_flags((OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32)
        .open(path)
}

/// Otherwise undoing it would also undo the mounts that it was copied from.
fn make_private(place: &Path) -> io::Result<()> {
    Ok(mount_change(place, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?)
}

/// Mounts the very file that the guest opened at `place`, since a path could be made to lead elsewhere
/// before the engine follows it. Returns whether the guest may write to it.
fn pin(source: &Path, guest: &Guest, place: &Path) -> io::Result<bool> {
    let file = as_guest(Some(guest), || open(source))??;
    let opened = format!("/proc/self/fd/{}", file.as_raw_fd());
    let is_writable = as_guest(Some(guest), || {
        accessat(CWD, &opened, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
    })?;
    place.parent().map_or(Ok(()), create_private)?;
    if file.metadata()?.is_dir() {
        fs::create_dir(place)
    } else {
        private_file().open(place).map(drop)
    }?;
    // The engine makes missing mount points as root. It must not get to do that where the guest cannot
    // write, and what is mounted below a read-only folder would stay writable.
    if is_writable { mount_bind_recursive(&opened, place) } else { mount_bind(&opened, place) }?;
    make_private(place).map(|()| is_writable)
}

/// Clears away what [`all`] pinned. It deletes nothing that is still mounted.
pub(super) fn unpin(container: &str) {
    for place in
        fs::read_dir(stage(container)).into_iter().flatten().flatten().map(|entry| entry.path())
    {
        let _ = make_private(&place).map(|()| unmount(&place, UnmountFlags::DETACH));
        let _ = fs::remove_dir(&place).or_else(|_| fs::remove_file(&place));
    }
    let _ = fs::remove_dir(stage(container));
}

pub(super) fn all(
    launch: &Launch,
    progress: Option<&String>,
    guest: Option<&Guest>,
    container: &str,
) -> Result<Vec<Mount>, String> {
    progress
        .iter()
        .try_for_each(|path| private_file().open(path).map(drop))
        .map_err(|e| e.to_string())?;
    let same = |path: String| proto::Mount { source: path.clone(), target: path, read_only: false };
    let asked = launch.container.iter().flat_map(|container| container.mounts.clone());
    let all = [String::from_utf8_lossy(&launch.cwd).into()]
        .into_iter()
        .chain(progress.cloned())
        .map(same)
        .chain(asked);
    // The last for a place wins, so the working folder can be made read-only.
    let by_target: BTreeMap<_, _> = all.map(|mount| (mount.target.clone(), mount)).collect();
    let bind = |(number, proto::Mount { source, target, read_only }): (usize, _)| {
        let place = stage(container).join(number.to_string());
        let found = match guest {
            Some(guest) => {
                pin(Path::new(&source), guest, &place).map(|is_writable| (place, is_writable))
            }
            None => fs::canonicalize(&source).and_then(|real| open(&real).map(|_| (real, true))),
        };
        let (real, is_writable) =
            found.map_err(|cause| format!("cannot mount {source}: {cause}"))?;
        let source = real.to_str().filter(|real| !real.contains([',', ':'])).map(String::from);
        Ok(Mount {
            typ: Some(MountType::BIND),
            source: Some(
                source
                    .ok_or_else(|| format!("an engine cannot take the path {}", real.display()))?,
            ),
            target: Some(target),
            read_only: Some(read_only || !is_writable),
            ..Mount::default()
        })
    };
    by_target.into_values().enumerate().map(bind).collect()
}
