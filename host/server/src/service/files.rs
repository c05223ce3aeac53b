//! Takes staged files from users, and gives them to the nodes that run their tasks.

use heddle_core::{AttemptId, SpecError};
use heddle_proto::{FILE_PART_BYTES, FetchRequest, FilePart, FileState, MAX_STAGED_BYTES};
use sha2::{Digest, Sha256};

use super::{Call, Services};
use crate::{Error, store::files};

impl Call {
    pub(super) async fn put_file(self, part: FilePart) -> Result<FileState, Error> {
        SpecError::count("bytes of a hash", part.sha256.len(), 32, 32)?;
        SpecError::range("bytes of a file", part.size, (0, MAX_STAGED_BYTES), |n| n.to_string())?;
        let (sha256, Self { by, engine, readers }) = (part.sha256.clone(), self);
        let put = move |engine: &mut crate::engine::Engine| {
            let now = engine.now();
            engine.store().put_part(by.name(), &part, now)
        };
        let files::Upload { id, size, stored, is_whole } = engine.call(put).await?;
        if stored == size && !is_whole {
            let hash = readers.read(move |db| {
                let mut hash = Sha256::new();
                for offset in (0..size).step_by(FILE_PART_BYTES as usize) {
                    hash.update(files::part(db, id, offset)?.unwrap_or_default());
                }
                Ok(hash.finalize())
            });
            if hash.await?[..] != sha256[..] {
                engine.call(move |engine| Ok(engine.store().delete_file(id)?)).await?;
                let cause =
                    "the file does not match its hash; it may have changed while it was read";
                return Err(Error::Invalid(cause.into()));
            }
            engine.call(move |engine| Ok(engine.store().mark_whole(id)?)).await?;
        }
        Ok(FileState { stored })
    }
}

impl Services {
    /// `node` is `None` for an agent of the host's own operator, who may speak for any node.
    pub(super) async fn fetch_part(
        &self,
        node: Option<String>,
        FetchRequest { attempt, sha256, offset }: FetchRequest,
    ) -> Result<FilePart, Error> {
        let job =
            self.engine.read(move |engine| Ok(engine.job_on(AttemptId(attempt), node.as_deref())));
        let denied = || Error::Denied("no task on that node has that file".into());
        let job = job.await?.ok_or_else(denied)?;
        let read = self.readers.read(move |db| {
            let file = files::of_job(db, job, &sha256)?.ok_or_else(denied)?;
            Ok(files::part(db, file, offset)?.unwrap_or_default())
        });
        Ok(FilePart { offset, data: read.await?.into(), ..FilePart::default() })
    }
}
