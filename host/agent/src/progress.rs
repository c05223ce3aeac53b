//! What tasks say of their progress. Each may write a fraction to a file of its own, and the last
//! line counts. The agent polls, so a task that writes without pause costs no more than any other.

use std::{
    collections::HashMap,
    fs::{self, OpenOptions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use heddle_proto::{Guest, Progress, folder::private_file, progress::Said};
use rustix::fs::OFlags;

use crate::area::Area;

pub(crate) const VARIABLE: &str = "HEDDLE_PROGRESS";
pub(crate) const POLL_EVERY: Duration = Duration::from_secs(1);
const TAIL_BYTES: u64 = 256;

pub(crate) struct Files(pub(crate) Area);

fn file_in(folder: &Path, attempt: u64) -> PathBuf {
    folder.join(format!("{attempt:x}"))
}

impl Files {
    /// A guest's file is made for it, since it may make none there itself.
    pub(crate) fn provide(&self, attempt: u64, guest: Option<&Guest>) -> io::Result<PathBuf> {
        let path = file_in(self.0.folder(guest.is_some())?, attempt);
        let Some(guest) = guest else { return Ok(path) };
        fchown(private_file().open(&path)?, Some(guest.uid), Some(guest.gid)).map(|()| path)
    }

    fn places(&self, attempt: u64) -> impl Iterator<Item = PathBuf> {
        self.0.folders().map(move |folder| file_in(folder, attempt))
    }

    pub(crate) fn remove(&self, attempt: u64) {
        self.places(attempt).for_each(|path| _ = fs::remove_file(path));
    }
}

pub(crate) struct Poller {
    files: Arc<Files>,
    sent: HashMap<u64, Said>,
}

impl Poller {
    pub(crate) fn new(files: Arc<Files>) -> Self {
        Self { files, sent: HashMap::new() }
    }

    /// What these attempts have said since the last call.
    pub(crate) fn news(&mut self, running: impl Iterator<Item = u64>) -> Vec<Progress> {
        let (mut before, mut news) = (std::mem::take(&mut self.sent), Vec::new());
        for attempt in running {
            let mut last = before.remove(&attempt);
            // The file is empty for a moment each time that `>` replaces its text.
            if let Some((Some(said), written)) =
                self.files.places(attempt).find_map(|path| read(&path).ok())
                && last.as_ref() != Some(&said)
            {
                let age_ms = written.elapsed().unwrap_or_default().as_millis() as u64;
                news.push(Progress { attempt, said: Some(said.clone()), age_ms });
                last = Some(said);
            }
            self.sent.extend(last.map(|said| (attempt, said)));
        }
        news
    }
}

fn read(path: &Path) -> io::Result<(Option<Said>, SystemTime)> {
    // The task decides what is there: a pipe must not hang the agent, or a link lead it elsewhere.
    let flags = OFlags::NONBLOCK | OFlags::NOFOLLOW;
    let file = OpenOptions::new().read(true).custom_flags(flags.bits() as i32).open(path)?;
    let (about, mut tail) = (file.metadata()?, [0; TAIL_BYTES as usize]);
    let length = file.read_at(&mut tail, about.len().saturating_sub(TAIL_BYTES))?;
    Ok((said(&String::from_utf8_lossy(&tail[..length])), about.modified()?))
}

fn said(text: &str) -> Option<Said> {
    let mut lines = text.trim_start_matches('\u{feff}').rsplit(['\n', '\r']).map(str::trim);
    let line = lines.find(|line| !line.is_empty())?;
    if line == "requeue" {
        return Some(Said::Requeue(heddle_proto::Empty {}));
    }
    Some(fraction(line).map_or_else(|| Said::Unreadable(line.into()), Said::Done))
}

fn fraction(line: &str) -> Option<f32> {
    let (part, whole) = match line.strip_suffix('%') {
        Some(percent) => (percent, "100"),
        None => line.split_once('/').unwrap_or((line, "1")),
    };
    let done = (part.trim().parse::<f64>().ok()? / whole.trim().parse::<f64>().ok()?) as f32;
    (0.0..=1.0).contains(&done).then_some(done)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_line_is_read_in_any_of_three_forms() {
        let quarters = [
            "0.25",
            ".25\n",
            "25%\r\n",
            "25 %",
            "0.1\n1/4\n\n",
            "5%\r25%",
            "\u{feff}2.5e-1",
            " 2 / 8 ",
        ];
        for text in quarters {
            assert_eq!(said(text), Some(Said::Done(0.25)), "{text:?}");
        }
        assert_eq!(said("1.0000000000000002"), Some(Said::Done(1.0)));
        assert_eq!(said(" \n"), None);
    }

    #[test]
    fn anything_else_is_passed_on_for_its_owner_to_see() {
        for text in ["42", "-0.1", "0/0", "1/0", "nan", "101%", "0,25", "half"] {
            assert_eq!(said(text), Some(Said::Unreadable(text.into())));
        }
    }
}
