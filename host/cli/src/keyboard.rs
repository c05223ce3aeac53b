//! This process's standard input and terminal, for passing on to a task.

use std::{
    collections::VecDeque,
    io::{self, IsTerminal, Read},
    time::Duration,
};

use bytes::{Buf, Bytes};
use heddle_proto::{FRAME_DATA_BYTES, WindowSize};
use nix::sys::signal::{SigSet, Signal};
use rustix::{
    stdio::{stdin, stdout},
    termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr},
};
use tokio::sync::mpsc;

const BACKGROUND_PAUSE: Duration = Duration::from_millis(200);

/// Whether there could be anything to read.
pub(crate) fn has_input() -> bool {
    let null = rustix::fs::stat("/dev/null").map(|null| null.st_rdev);
    rustix::fs::fstat(stdin()).is_ok_and(|own| Ok(own.st_rdev) != null)
}

/// Whether a pipe or a file has bytes that nobody has read.
pub(crate) fn has_unread_input() -> bool {
    !io::stdin().is_terminal() && rustix::io::ioctl_fionread(stdin()).is_ok_and(|bytes| bytes > 0)
}

pub(crate) fn window_size() -> WindowSize {
    let size = [stdin(), stdout()].into_iter().flat_map(tcgetwinsize).find(|size| size.ws_col > 0);
    size.map_or(WindowSize { rows: 24, columns: 80 }, |size| WindowSize {
        rows: size.ws_row.into(),
        columns: size.ws_col.into(),
    })
}

/// While this lasts, every key goes to the task, Ctrl-C included.
pub(crate) struct RawMode(Termios);

impl RawMode {
    pub(crate) fn enter() -> Option<Self> {
        let usual = tcgetattr(stdin()).ok()?;
        let mut raw = usual.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw).ok().map(|()| Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}

/// Its last chunk is empty.
pub(crate) fn read_input() -> mpsc::Receiver<io::Result<Bytes>> {
    let (sender, chunks) = mpsc::channel(1);
    std::thread::spawn(move || {
        // In the shell's background, reading then fails instead of stopping the process.
        let _ = SigSet::from(Signal::SIGTTIN).thread_block();
        let mut buffer = vec![0; FRAME_DATA_BYTES];
        loop {
            let chunk = match io::stdin().read(&mut buffer) {
                Err(error)
                    if error.kind() == io::ErrorKind::Interrupted || io::stdin().is_terminal() =>
                {
                    std::thread::sleep(BACKGROUND_PAUSE);
                    continue;
                }
                read => read.map(|count| Bytes::copy_from_slice(&buffer[..count])),
            };
            let is_last = chunk.as_ref().map_or(true, Bytes::is_empty);
            if sender.blocking_send(chunk).is_err() || is_last {
                return;
            }
        }
    });
    chunks
}

/// Input that has been sent, and may have to be sent again.
#[derive(Default)]
pub(crate) struct Unconfirmed {
    pub(crate) chunks: VecDeque<Bytes>,
    confirmed: u64,
}

impl Unconfirmed {
    /// The empty chunk that marks the end stays.
    pub(crate) fn confirm(&mut self, taken: u64) {
        while let Some(first) =
            self.chunks.front_mut().filter(|first| self.confirmed < taken && !first.is_empty())
        {
            let count = (first.len() as u64).min(taken - self.confirmed);
            first.advance(count as usize);
            self.confirmed += count;
            self.chunks.pop_front_if(|first| first.is_empty());
        }
    }
}
