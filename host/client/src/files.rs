//! Files to stage with a job.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::{FileExt, MetadataExt},
    path::Path,
};

use heddle_proto::{FILE_PART_BYTES, FilePart, MAX_STAGED_BYTES, StagedFile};
use sha2::{Digest, Sha256};

use crate::{Client, Error, patiently};

fn describe(path: &Path, name: &str) -> io::Result<(File, StagedFile)> {
    let about = fs::metadata(path)?;
    if !about.is_file() {
        return Err(io::Error::other("it is not a plain file; pack a folder with tar first"));
    }
    if about.len() > MAX_STAGED_BYTES {
        return Err(io::Error::other(format!(
            "it is over the limit of {} MiB",
            MAX_STAGED_BYTES >> 20
        )));
    }
    let (mut file, mut hash, mut size) = (File::open(path)?, Sha256::new(), 0);
    let mut buffer = vec![0; 1 << 16];
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
        size += count as u64;
    }
    let (sha256, executable) = (hash.finalize().to_vec().into(), about.mode() & 0o100 != 0);
    Ok((file, StagedFile { name: name.into(), sha256, size, executable }))
}

impl Client {
    /// Sends what the host lacks of the file. Put the result in a command's `files` within ten minutes.
    pub async fn upload(&self, path: &Path, name: &str) -> Result<StagedFile, Error> {
        let unreadable = |cause| Error::File(path.into(), cause);
        let (file, staged) = describe(path, name).map_err(unreadable)?;
        let mut part =
            FilePart { sha256: staged.sha256.clone(), size: staged.size, ..FilePart::default() };
        loop {
            part.offset =
                patiently(|| async { self.jobs().put_file(part.clone()).await }).await?.stored;
            if part.offset >= part.size {
                return Ok(staged);
            }
            let mut data = vec![0; FILE_PART_BYTES.min(part.size - part.offset) as usize];
            file.read_exact_at(&mut data, part.offset).map_err(unreadable)?;
            part.data = data.into();
        }
    }
}
