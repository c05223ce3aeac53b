//! A task's standard input, or its terminal. It outlasts the connections that feed it.
//!
//! Threads do the copying, so a task that doesn't read and a client that doesn't both hold up only each other.

use std::{
    fs::File,
    io::{self, Read, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc},
    thread,
    time::Duration,
};

use bytes::Bytes;
use heddle_proto::{Empty, FRAME_DATA_BYTES, Frame, WindowSize, frame::Content};
use rustix::{
    pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt},
    termios::{Winsize, tcsetwinsize},
};

use crate::record;

/// For a client to take a terminal's last output. What it doesn't goes to the task's log.
const LAST_PATIENCE: Duration = Duration::from_secs(5);
const END_OF_FILE_KEY: u8 = 4;

pub(super) fn lock<T>(shared: &Mutex<T>) -> MutexGuard<'_, T> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn in_background(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(work).map(drop)
}

pub(super) fn send(mut to: &UnixStream, content: Content) -> io::Result<()> {
    to.write_all(&record::frame(&Frame::from(content)))
}

/// Until it ends. A terminal does that with an error.
pub(super) fn chunks(mut from: File) -> impl Iterator<Item = Bytes> {
    let mut buffer = vec![0; FRAME_DATA_BYTES];
    std::iter::from_fn(move || {
        loop {
            match from.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                read => {
                    return read
                        .ok()
                        .filter(|&n| n > 0)
                        .map(|n| Bytes::copy_from_slice(&buffer[..n]));
                }
            }
        }
    })
}

fn resize(terminal: &File, WindowSize { rows, columns }: WindowSize) -> io::Result<()> {
    let [ws_row, ws_col] = [rows, columns].map(|count| count.try_into().unwrap_or(u16::MAX));
    Ok(tcsetwinsize(terminal, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 })?)
}

/// Our end of a process's standard input.
pub(super) struct Input {
    file: Option<File>,
    is_terminal: bool,
    taken: u64,
}

impl Input {
    /// Gives the process's end too. Call it as the user, who may then open that again by name.
    pub(super) fn open(terminal: Option<WindowSize>) -> io::Result<(Self, OwnedFd)> {
        let (ours, theirs) = match terminal {
            None => io::pipe()
                .map(|(reader, writer)| (File::from(OwnedFd::from(writer)), reader.into()))?,
            Some(size) => {
                let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
                let ours = File::from(openpt(flags)?);
                unlockpt(&ours)?;
                resize(&ours, size)?;
                let theirs = ioctl_tiocgptpeer(&ours, flags)?;
                (ours, theirs)
            }
        };
        Ok((Self { file: Some(ours), is_terminal: terminal.is_some(), taken: 0 }, theirs))
    }

    /// What a terminal's output is read from.
    pub(super) fn screen(&self) -> io::Result<Option<File>> {
        self.file.as_ref().filter(|_| self.is_terminal).map(File::try_clone).transpose()
    }

    /// Returns false once the link has ended.
    pub(super) fn take_frame(&mut self, mut link: &UnixStream) -> bool {
        let Ok(Frame { content }) = record::read_frame(&mut link) else { return false };
        let Some(file) = &mut self.file else { return true };
        let is_open = match content {
            Some(Content::Data(data)) => {
                self.taken += data.len() as u64;
                file.write_all(&data).is_ok()
            }
            Some(Content::Size(size)) => resize(file, size).is_ok() || !self.is_terminal,
            Some(Content::End(_)) => self.is_terminal && file.write_all(&[END_OF_FILE_KEY]).is_ok(),
            _ => true,
        };
        self.file.take_if(|_| !is_open);
        true
    }

    /// For a pipe: says at each step how far it has got, so that the client can go on after a break.
    fn serve_pipe(&mut self, link: &UnixStream) -> io::Result<()> {
        loop {
            send(link, Content::Taken(self.taken))?;
            if self.file.is_none() {
                return send(link, Content::End(Empty {}));
            }
            if !self.take_frame(link) {
                return Ok(());
            }
        }
    }
}

#[derive(Default)]
struct Line {
    link: Option<Arc<UnixStream>>,
    is_over: bool,
}

#[derive(Default)]
struct Shared {
    line: Mutex<Line>,
    changed: Condvar,
}

impl Shared {
    fn change(&self, change: impl FnOnce(&mut Line)) {
        change(&mut lock(&self.line));
        self.changed.notify_all();
    }

    fn set_link(&self, link: Option<Arc<UnixStream>>) {
        self.change(|line| {
            _ = std::mem::replace(&mut line.link, link).map(|old| old.shutdown(Shutdown::Both))
        });
    }

    /// Waits for a client. Returns false if the task has ended with none.
    fn deliver(&self, content: &Content) -> bool {
        loop {
            let line = self
                .changed
                .wait_while(lock(&self.line), |line| line.link.is_none() && !line.is_over);
            let Some(link) = line.ok().and_then(|line| line.link.clone()) else { return false };
            if send(&link, content.clone()).is_ok() {
                return true;
            }
            lock(&self.line).link.take_if(|current| Arc::ptr_eq(current, &link));
        }
    }
}

pub(super) struct Console {
    input: Arc<Mutex<Input>>,
    shared: Arc<Shared>,
    /// For a terminal: at its end, the output that no client took.
    rest: Option<mpsc::Receiver<Vec<Bytes>>>,
}

impl Console {
    pub(super) fn new(input: Input) -> io::Result<Self> {
        let (shared, mut rest) = (Arc::<Shared>::default(), None);
        if let Some(screen) = input.screen()? {
            let ((done, receiver), shared) = (mpsc::channel(), shared.clone());
            rest = Some(receiver);
            in_background(move || {
                let undelivered = chunks(screen)
                    .filter(|data| !shared.deliver(&Content::Data(data.clone())))
                    .collect();
                let _ = done.send(undelivered);
            })?;
        }
        Ok(Self { input: Mutex::new(input).into(), shared, rest })
    }

    pub(super) fn is_terminal(&self) -> bool {
        self.rest.is_some()
    }

    /// It takes the place of any earlier link.
    pub(super) fn attach(&self, link: UnixStream) -> io::Result<()> {
        let (link, input, is_terminal) = (Arc::new(link), self.input.clone(), self.is_terminal());
        if is_terminal {
            send(&link, Content::Taken(0))?;
        }
        self.shared.set_link(Some(link.clone()));
        in_background(move || {
            let mut input = lock(&input);
            while is_terminal && input.take_frame(&link) {}
            let _ = (!is_terminal).then(|| input.serve_pipe(&link));
        })
    }

    /// Call once the task has ended. Gives the output that no client took.
    pub(super) fn close(self) -> Vec<Bytes> {
        self.shared.change(|line| line.is_over = true);
        let wait = || {
            self.rest
                .as_ref()
                .map_or(Some(Vec::new()), |rest| rest.recv_timeout(LAST_PATIENCE).ok())
        };
        let rest = wait();
        self.shared.set_link(None);
        rest.or_else(wait).unwrap_or_default()
    }
}
