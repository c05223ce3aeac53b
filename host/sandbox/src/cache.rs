//! Compiled policies on disk. Loading one runs it as native code, so only this user's own compiler
//! may have written it: nothing that a client sends is ever looked at here, but for its hash.

use std::{
    fs::{self, DirBuilder, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use sha2::{Digest, Sha256};
use wasmtime::{Engine, component::Component};

/// Beyond this, those that were used longest ago are deleted.
const MOST_BYTES: u64 = 1 << 30;

/// Where one component's code is kept, for one engine on one kind of processor.
pub(crate) struct Slot(PathBuf);

fn is_private(about: &fs::Metadata) -> bool {
    about.uid() == rustix::process::geteuid().as_raw() && about.mode() & 0o077 == 0
}

impl Slot {
    pub(crate) fn new(folder: &Path, engine: &Engine, sha256: &str) -> Self {
        let mut compiler = DefaultHasher::new();
        engine.precompile_compatibility_hash().hash(&mut compiler);
        Self(folder.join(format!("{sha256}-{:016x}", compiler.finish())))
    }

    /// It covers the name too, so that one policy's code cannot pass for another's.
    fn checksum(&self, code: &[u8]) -> [u8; 32] {
        Sha256::new_with_prefix(self.0.file_name().unwrap_or_default().as_encoded_bytes())
            .chain_update(code)
            .finalize()
            .into()
    }

    #[expect(unsafe_code, reason = "compiled code cannot be checked, only trusted")]
    pub(crate) fn load(&self, engine: &Engine) -> Option<Component> {
        let (mut file, mut bytes) = (File::open(&self.0).ok()?, Vec::new());
        file.metadata().ok().filter(is_private)?;
        io::Read::read_to_end(&mut file, &mut bytes).ok()?;
        let (code, _) =
            bytes.split_last_chunk().filter(|(code, sum)| self.checksum(code) == **sum)?;
        let _ = file.set_modified(SystemTime::now());
        // SAFETY: Only this user can have written the file, and its checksum shows that it is whole.
        unsafe { Component::deserialize(engine, code) }.ok()
    }

    pub(crate) fn save(&self, component: &Component) -> io::Result<()> {
        let (code, folder) =
            (component.serialize().map_err(io::Error::other)?, self.0.with_file_name(""));
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        if !is_private(&fs::metadata(&folder)?) {
            return Err(io::Error::other("its folder is not private to this user"));
        }
        let mut draft = tempfile::NamedTempFile::new_in(&folder)?;
        draft.write_all(&code)?;
        draft.write_all(&self.checksum(&code))?;
        draft.persist(&self.0)?;
        let mut files = Vec::from_iter(
            fs::read_dir(folder)?
                .flatten()
                .filter_map(|file| Some((file.metadata().ok()?, file.path()))),
        );
        files.sort_by_key(|(about, _)| std::cmp::Reverse(about.modified().ok()));
        let mut total = 0;
        for (about, path) in files {
            total += about.len();
            if total > MOST_BYTES {
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}
