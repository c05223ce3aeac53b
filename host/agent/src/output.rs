//! A task's kept output: one file, made at its first byte, of chunks in the order that they came.
//!
//! A chunk is its stream (1 or 2), its length as four little-endian bytes, and its data.
//!
//! Past its cap, a hole is punched in the middle of the file, so no offset changes and a follower that
//! keeps up misses nothing. The file begins with the hole's first and last offsets and that of a recent
//! chunk, as little-endian numbers of eight bytes. Offsets count from after those.

use std::{
    collections::VecDeque,
    fs::{self, File, OpenOptions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use heddle_proto::{
    Guest, LAST_OUTPUT_BYTES, OutputPart, ReadOutput,
    folder::{create_private, private_file},
};
use rustix::fs::{FallocateFlags, OFlags};
use tokio::sync::{mpsc, watch};

use crate::users::as_guest;

const PREFACE: u64 = 24;
const RECENT_AT: u64 = 16;
/// The least that a reader of recent output gets.
const RECENT: u64 = 128 << 10;
const CUTS: u64 = 16;
const HEADER: usize = 5;
pub(crate) const CHUNK: usize = 64 << 10;
const READ_SIZE: u64 = 4 * (HEADER + CHUNK) as u64;

/// How soon a follower looks again. A file on a network disk gives no notice of new data.
const LOOK_AGAIN: (Duration, Duration) = (Duration::from_millis(5), Duration::from_millis(200));

pub(crate) struct Writer {
    path: PathBuf,
    file: Option<File>,
    cap: u64,
    length: u64,
    /// Where chunks begin, from the end of the head on, a part of the cap apart.
    cuts: VecDeque<u64>,
    hole_start: Option<u64>,
    /// It becomes the recent chunk once enough has been written after it.
    next_recent: u64,
    pub(crate) last_bytes: Vec<u8>,
    /// After a failure the rest is dropped, so that a full disk doesn't stop the task.
    pub(crate) error: Option<io::Error>,
}

impl Writer {
    pub(crate) fn new(path: PathBuf, cap: u64) -> Self {
        let (file, length, cuts, hole_start, next_recent, last_bytes, error) = Default::default();
        Self { path, file, cap, length, cuts, hole_start, next_recent, last_bytes, error }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.file.is_none()
    }

    pub(crate) fn append(&mut self, is_stderr: bool, data: &[u8]) {
        self.last_bytes.extend_from_slice(&data[data.len().saturating_sub(LAST_OUTPUT_BYTES)..]);
        self.last_bytes.drain(..self.last_bytes.len().saturating_sub(LAST_OUTPUT_BYTES));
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
        let chunk = [&[1 + u8::from(is_stderr)], &length[..], data].concat();
        file.write_all_at(&chunk, PREFACE + self.length)?;
        self.length += chunk.len() as u64;
        if self.length - self.next_recent >= RECENT {
            let recent = std::mem::replace(&mut self.next_recent, self.length);
            file.write_all_at(&recent.to_le_bytes(), RECENT_AT)?;
        }
        if self.length >= self.cuts.back().map_or(self.cap / 2, |last| last + self.cap / CUTS) {
            self.cuts.push_back(self.length);
        }
        while let Some(&first) =
            self.cuts.front().filter(|&&first| self.length - first > self.cap / 2)
        {
            self.cuts.pop_front();
            let (start, end) = (
                *self.hole_start.get_or_insert(first),
                self.cuts.front().copied().unwrap_or(self.length),
            );
            // Readers must be able to tell before any of it is gone.
            file.write_all_at(&[start, end].map(u64::to_le_bytes).concat(), 0)?;
            let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            rustix::fs::fallocate(&*file, flags, PREFACE + start, end - start)?;
        }
        Ok(())
    }
}

#[derive(Clone)]
pub(crate) enum Source {
    Kept(PathBuf),
    /// A file that the task wrote to directly. Its owner decides what is there, so it is read as them.
    Plain(PathBuf, Option<Guest>),
}

fn read_at(path: &Path, offset: u64, most: u64) -> io::Result<Vec<u8>> {
    // Without this flag, opening a named pipe would wait for a writer.
    let flags = (OFlags::NONBLOCK | OFlags::NOCTTY).bits() as i32;
    let file = OpenOptions::new().read(true).custom_flags(flags).open(path)?;
    // Devices and pipes have a length of 0, so they read as empty.
    let length = file.metadata()?.len().saturating_sub(offset).min(most);
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

impl Source {
    /// Where its recent part begins. Whatever is wrong with it shows when it is read.
    fn recent(&self) -> Option<u64> {
        match self {
            Self::Kept(path) => {
                read_at(path, RECENT_AT, 8).ok()?.try_into().map(u64::from_le_bytes).ok()
            }
            Self::Plain(path, guest) => as_guest(guest.as_ref(), || fs::metadata(path))
                .ok()?
                .ok()?
                .len()
                .checked_sub(RECENT),
        }
    }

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
            Self::Kept(path) => {
                let mut bytes = read_at(path, offset.saturating_add(PREFACE), READ_SIZE)?;
                // Read second, so that it covers any hole that was made meanwhile.
                let preface = read_at(path, 0, PREFACE)?;
                let &[start, end, _] = preface.as_chunks().0 else { return Ok(Vec::new()) };
                let (start, end) = (u64::from_le_bytes(start), u64::from_le_bytes(end));
                if (start..end).contains(&offset) {
                    return Ok(vec![OutputPart {
                        omitted: end - offset,
                        next_offset: end,
                        ..OutputPart::default()
                    }]);
                }
                bytes.truncate(if offset < start { (start - offset) as usize } else { usize::MAX });
                bytes
            }
            Self::Plain(path, guest) => {
                let bytes = as_guest(guest.as_ref(), || read_at(path, offset, READ_SIZE))??;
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

    /// Sends what `read` asks for. To follow is to go on for as long as it is `running`.
    pub(crate) async fn send(
        self,
        &ReadOutput { mut offset, follow, recent, .. }: &ReadOutput,
        mut running: Option<watch::Receiver<bool>>,
        to: &mpsc::Sender<OutputPart>,
    ) -> io::Result<()> {
        if let Some(task) = &mut running
            && task.wait_for(|is_readable| *is_readable).await.is_err()
        {
            return Ok(());
        }
        running = running.filter(|_| follow);
        let source = self.clone();
        if recent
            && let Some(start) = tokio::task::spawn_blocking(move || source.recent()).await?
            && start > offset
        {
            let skipped = start - std::mem::replace(&mut offset, start);
            let _ = to.send(OutputPart { skipped, next_offset: start, ..Default::default() }).await;
        }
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

/// Deletes the logs that were last written longer ago than `keep`, but for those in `running`.
pub(crate) fn delete_old(logs: &Path, keep: Duration, running: &[PathBuf]) {
    let is_old = |entry: &fs::DirEntry| {
        entry
            .metadata()
            .and_then(|about| about.modified())
            .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > keep))
    };
    for folder in fs::read_dir(logs).into_iter().flatten().flatten() {
        // One that has just been made may be about to get its first file.
        let may_go = is_old(&folder);
        let old = fs::read_dir(folder.path()).into_iter().flatten().flatten().filter(is_old);
        old.map(|file| file.path())
            .filter(|path| !running.contains(path))
            .for_each(|path| _ = fs::remove_file(path));
        if may_go {
            let _ = fs::remove_dir(folder.path());
        }
    }
}
