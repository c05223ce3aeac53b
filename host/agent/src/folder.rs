//! The agent's folder: `agents/NAME` in Heddle's home.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use heddle_proto::folder::{create_private, lock};
use sha2::{Digest, Sha256};

use crate::{AgentError, area::Area, processes::kill_orphans, progress};

#[derive(Clone)]
pub(crate) struct Folder {
    pub(crate) root: PathBuf,
    /// Records are not synced, so they are only sure to be complete within one boot.
    /// This changes whenever they might not be.
    pub(crate) incarnation: String,
    pub(crate) progress: Arc<progress::Files>,
    _lock: Arc<File>,
}

pub(crate) fn slots_in(root: &Path) -> PathBuf {
    root.join("slots")
}

pub(crate) fn socket_name(slot: u32) -> String {
    format!("{slot}.sock")
}

pub(crate) fn record_path(root: &Path, slot: u32) -> PathBuf {
    slots_in(root).join(format!("{slot}.record"))
}

/// Spread over subfolders of 4,096 attempts, since a busy node keeps millions.
pub(crate) fn log_path(root: &Path, attempt: u64) -> PathBuf {
    logs_in(root).join(format!("{:x}/{attempt:x}", attempt >> 12))
}

pub(crate) fn logs_in(root: &Path) -> PathBuf {
    root.join("logs")
}

fn progress_in(root: &Path) -> PathBuf {
    root.join("progress")
}

impl Folder {
    pub(crate) fn open(home: &Path, name: &str) -> Result<Self, AgentError> {
        if !heddle_proto::is_plain_name(name) {
            return Err(AgentError::BadName(name.into()));
        }
        let root = home.join("agents").join(name);
        let error = |cause| AgentError::Folder { folder: root.display().to_string(), cause };
        let root = std::path::absolute(&root).map_err(error)?;
        let lock = lock(&root, "lock").map_err(error)?;
        let lock = lock.ok_or_else(|| AgentError::AlreadyRunning(name.into()))?;
        let incarnation = incarnation(&root).map_err(error)?;
        let progress = Area::new(progress_in(&root), "/tmp/heddle-progress", &incarnation);
        let progress = progress::Files(progress.map_err(error)?).into();
        Ok(Self { root, incarnation, progress, _lock: lock.into() })
    }

    /// For staged files. The guests' part is on a disk, which `/tmp` may not be.
    pub(crate) fn files_area(&self) -> io::Result<Area> {
        // It outlives a reboot, so its name cannot come from the incarnation.
        let path = self.root.join("files-key");
        if !path.exists() {
            fs::write(&path, format!("{:032x}", rand::random::<u128>()))?;
        }
        Area::new(self.root.join("files"), "/var/tmp/heddle-files", &fs::read_to_string(path)?)
    }

    pub(crate) fn error(&self, cause: io::Error) -> AgentError {
        AgentError::Folder { folder: self.root.display().to_string(), cause }
    }

    /// Marks an attempt's processes in their environment, to find them if their supervisor dies.
    pub(crate) fn tag(&self, attempt: u64) -> String {
        format!("{}#{attempt}", self.root.display())
    }

    /// Names what it makes outside this folder, apart from any other agent's on the machine.
    pub(crate) fn unique_name(&self) -> String {
        format!(
            "heddle-{}",
            hex::encode(&Sha256::digest(self.root.as_os_str().as_encoded_bytes())[..6])
        )
    }

    /// Fails if records could not be written here, or if those written so far may be gone.
    pub(crate) fn check(&self) -> io::Result<()> {
        let slots = slots_in(&self.root);
        if !fs::read_to_string(slots.join("incarnation"))
            .is_ok_and(|text| text.ends_with(&self.incarnation))
        {
            return Err(io::Error::other("it has been deleted; start the agent again"));
        }
        fs::write(slots.join("probe"), "probe")
    }

    /// The slots that have a record or a socket.
    pub(crate) fn slots(&self) -> io::Result<Vec<u32>> {
        let mut slots = Vec::new();
        for entry in fs::read_dir(slots_in(&self.root))? {
            let path = entry?.path();
            slots.extend(path.file_stem().and_then(|stem| stem.to_str()?.parse::<u32>().ok()));
        }
        slots.sort_unstable();
        slots.dedup();
        Ok(slots)
    }

    pub(crate) fn clear_slot(&self, slot: u32) {
        // Whatever is left behind is reported once more, and the host ignores it.
        let _ = fs::remove_file(record_path(&self.root, slot));
        let _ = fs::remove_file(slots_in(&self.root).join(socket_name(slot)));
    }
}

/// Kept beside the records, so that losing them loses it too.
fn incarnation(root: &Path) -> io::Result<String> {
    let slots = slots_in(root);
    create_private(&slots)?;
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let path = slots.join("incarnation");
    let stored = fs::read_to_string(&path).unwrap_or_default();
    if let Some(id) = stored.strip_prefix(&boot).filter(|id| !id.is_empty()) {
        return Ok(id.into());
    }
    // If the folder was deleted under running tasks, the host is about to give them up.
    let prefix = format!("{}#", root.display());
    kill_orphans(|tag| tag.starts_with(&prefix), None);
    let _ = fs::remove_dir_all(progress_in(root));
    let id = format!("{:032x}", rand::random::<u128>());
    fs::write(path, boot + &id)?;
    Ok(id)
}
