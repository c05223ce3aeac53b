//! A place for files that tasks must reach. Guests may have no way into the agent's folder, so theirs
//! is in a folder that all users share.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use heddle_proto::{account, folder::create_private};
use rustix::fs::OFlags;
use sha2::{Digest, Sha256};

pub(crate) struct Area {
    own: PathBuf,
    for_guests: PathBuf,
    /// That folder, once it is known to be ours. Its lock keeps systemd from clearing it.
    claim: OnceLock<File>,
}

impl Area {
    /// The guests' folder has a name that begins with `shared`, and ends with a hash of the secret `key`.
    pub(crate) fn new(own: PathBuf, shared: &str, key: &str) -> io::Result<Self> {
        create_private(&own)?;
        // Nobody can guess the name, and so take it first.
        let for_guests = format!("{shared}-{}", hex::encode(&Sha256::digest(key)[..8])).into();
        let area = Self { own, for_guests, claim: OnceLock::new() };
        // It is there only if an earlier agent had guests.
        let _ = area.claim();
        Ok(area)
    }

    fn claim(&self) -> io::Result<()> {
        let flags = OFlags::NOFOLLOW | OFlags::DIRECTORY;
        let folder =
            File::options().read(true).custom_flags(flags.bits() as i32).open(&self.for_guests)?;
        if folder.metadata()?.uid() != account::own_uid() {
            return Err(io::Error::other(format!(
                "{} is another user's",
                self.for_guests.display()
            )));
        }
        folder.set_permissions(PermissionsExt::from_mode(0o711))?;
        let _ = folder.try_lock_shared();
        self.claim.get_or_init(|| folder);
        Ok(())
    }

    /// A guest can pass through its folder, but can neither list nor add to it.
    pub(crate) fn folder(&self, is_for_guest: bool) -> io::Result<&Path> {
        if !is_for_guest {
            return Ok(&self.own);
        }
        if self.claim.get().is_none()
            || !fs::symlink_metadata(&self.for_guests).is_ok_and(|about| about.uid() == 0)
        {
            create_private(&self.for_guests).and_then(|()| self.claim())?;
        }
        Ok(&self.for_guests)
    }

    /// Those that are in use.
    pub(crate) fn folders(&self) -> impl Iterator<Item = &PathBuf> {
        [&self.own].into_iter().chain(self.claim.get().map(|_| &self.for_guests))
    }
}
