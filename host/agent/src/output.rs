//! A task's kept output: one file, made at its first byte, of chunks in the order that they came.
//!
//! A chunk is its stream (1 or 2), its length as four little-endian bytes, and its data.

use std::{
    fs::{File, OpenOptions},
    io::{self, Write},
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use heddle_proto::{
    OutputPart,
    folder::{create_private, private_file},
};
use tokio::sync::{mpsc, watch};

const HEADER: usize = 5;
pub(crate) const CHUNK: usize = 64 << 10;
const READ_SIZE: usize = 4 * (HEADER + CHUNK);

/// How soon a follower looks again. A file on a network disk gives no notice of new data.
const LOOK_AGAIN: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));

pub(crate) struct Writer {
    path: PathBuf,
    file: Option<File>,
    /// After a failure the rest is dropped, so that a full disk doesn't stop the task.
    pub(crate) error: Option<io::Error>,
}

impl Writer {
    pub(crate) fn new(path: PathBuf) -> Self {
        Self { path, file: None, error: None }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.file.is_none()
    }

    pub(crate) fn append(&mut self, is_stderr: bool, data: &[u8]) {
        if self.error.is_none() {
            self.error = self.try_append(is_stderr, data).err();
        }
    }

    fn try_append(&mut self, is_stderr: bool, data: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                self.path.parent().map_or(Ok(()), create_private)?;
                none.insert(private_file().truncate(true).open(&self.path)?)
            }
        };
        let length = (data.len() as u32).to_le_bytes();
        file.write_all(&[&[1 + u8::from(is_stderr)], &length[..], data].concat())
    }
}

#[derive(Clone)]
pub(crate) enum Source {
    Kept(PathBuf),
    /// A file that the task wrote to directly.
    Plain(PathBuf),
}

fn read_at(path: &Path, offset: u64) -> io::Result<Vec<u8>> {
    // Without this flag, opening a named pipe would wait for a writer.
    let flags = rustix::fs::OFlags::NONBLOCK.bits() as i32;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    // Devices and pipes have a length of 0, so they read as empty.
    let length = file.metadata()?.len().saturating_sub(offset).min(READ_SIZE as u64);
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

impl Source {
    /// The next parts from `offset`. A chunk that is still being written is left for later.
    fn read(&self, offset: u64) -> io::Result<Vec<OutputPart>> {
        let part = |data: Vec<u8>, is_stderr, end: usize| OutputPart {
            data: data.into(),
            is_stderr,
            next_offset: offset + end as u64,
            ..OutputPart::default()
        };
        let bytes = match self {
            // The file is made at the task's first byte.
            Self::Kept(path) if offset == 0 && !path.exists() => Vec::new(),
            Self::Kept(path) => read_at(path, offset)?,
            Self::Plain(path) => {
                let bytes = read_at(path, offset)?;
                let end = bytes.len();
                return Ok(Vec::from_iter((end > 0).then(|| part(bytes, false, end))));
            }
        };
        let mut runs: Vec<(Vec<u8>, bool, usize)> = Vec::new();
        let mut rest = &bytes[..];
        while let Some((&[stream, a, b, c, d], after)) = rest.split_first_chunk::<HEADER>() {
            let length = u32::from_le_bytes([a, b, c, d]) as usize;
            if length > CHUNK || !(1..=2).contains(&stream) {
                return Err(io::Error::other("the log file is damaged"));
            }
            let Some((data, after)) = after.split_at_checked(length) else { break };
            rest = after;
            let end = bytes.len() - rest.len();
            match runs.last_mut().filter(|run| run.1 == (stream == 2)) {
                Some(run) => {
                    run.0.extend_from_slice(data);
                    run.2 = end;
                }
                None => runs.push((data.to_vec(), stream == 2, end)),
            }
        }
        Ok(runs.into_iter().map(|(data, is_stderr, end)| part(data, is_stderr, end)).collect())
    }

    /// Sends everything from `offset`. With `follow`, goes on for as long as it is `running`.
    pub(crate) async fn send(
        self,
        mut offset: u64,
        mut running: Option<watch::Receiver<bool>>,
        follow: bool,
        to: &mpsc::Sender<OutputPart>,
    ) -> io::Result<()> {
        if let Some(task) = &mut running
            && task.wait_for(|is_readable| *is_readable).await.is_err()
        {
            return Ok(());
        }
        running = running.filter(|_| follow);
        let mut pause = LOOK_AGAIN.0;
        loop {
            let source = self.clone();
            let parts = tokio::task::spawn_blocking(move || source.read(offset)).await??;
            if parts.is_empty() {
                let Some(task) = &mut running else { return Ok(()) };
                // After the end, one more pass gets what was written last.
                if tokio::time::timeout(pause, task.changed()).await.is_ok() {
                    running = None;
                }
                pause = (pause * 2).min(LOOK_AGAIN.1);
            }
            for part in parts {
                (offset, pause) = (part.next_offset, LOOK_AGAIN.0);
                to.send(part).await.map_err(|_| io::ErrorKind::BrokenPipe)?;
            }
        }
    }
}
