//! A running task. It is over only when every process that it started is gone.

use std::{
    io::{self, PipeReader, PipeWriter, Read},
    os::fd::{AsFd, BorrowedFd},
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use heddle_proto::{Launch, Report, launch::Output, report::Exit};
use rustix::process::{Pid, Signal, WaitOptions, wait};

use super::spawn;
use crate::{
    output::Writer,
    processes::{SWEEP, signal_descendants},
};

pub(super) struct Task {
    attempt: u64,
    main: Pid,
    exit: Option<Exit>,
    grace: Duration,
    kill_at: Option<Instant>,
    stopped: bool,
    /// Standard output, then standard error. Holding the write ends saves a wake-up at each exit.
    pipes: Vec<(PipeReader, PipeWriter)>,
    log: Writer,
    has_own_file: bool,
}

impl Task {
    pub(super) fn start(launch: &Launch, log: PathBuf) -> Result<Self, String> {
        spawn::prepare(launch)?;
        let file = match &launch.output {
            Some(Output::File(output)) => Some(spawn::open_output(output)?),
            _ => None,
        };
        let mut pipes = Vec::new();
        let mut stream = || -> io::Result<Stdio> {
            Ok(match (&file, &launch.output) {
                (Some(file), _) => file.try_clone()?.into(),
                (None, Some(_)) => Stdio::null(),
                (None, None) => {
                    let (reader, writer) = io::pipe()?;
                    pipes.push((reader, writer.try_clone()?));
                    writer.into()
                }
            })
        };
        let streams = stream().and_then(|stdout| Ok((stdout, stream()?)));
        let (stdout, stderr) = streams.map_err(|cause| format!("cannot set up output: {cause}"))?;
        Ok(Self {
            attempt: launch.attempt,
            main: spawn::spawn(launch, stdout, stderr)?,
            exit: None,
            grace: Duration::from_millis(launch.grace_ms),
            kill_at: None,
            stopped: false,
            pipes,
            log: Writer::new(log),
            has_own_file: file.is_some(),
        })
    }

    pub(super) fn pipes(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.pipes.iter().map(|(reader, _)| reader.as_fd())
    }

    /// Copies one chunk from each pipe that is `ready`.
    pub(super) fn copy_output(&mut self, ready: &[bool], buffer: &mut [u8]) {
        for stream in (0..ready.len()).filter(|&stream| ready[stream]) {
            self.copy(stream, buffer);
        }
    }

    fn copy(&mut self, stream: usize, buffer: &mut [u8]) -> usize {
        let length = self.pipes[stream].0.read(buffer).unwrap_or(0);
        if length > 0 {
            self.log.append(stream == 1, &buffer[..length]);
        }
        length
    }

    pub(super) fn stop(&mut self) {
        // If it has just ended by itself, its own status must count.
        self.reap();
        self.stopped |= self.exit.is_none();
        self.terminate();
    }

    fn terminate(&mut self) {
        if self.kill_at.is_none() {
            self.kill_at = Some(Instant::now() + self.grace);
            // A stopped process cannot act on TERM until it runs again.
            signal_descendants(&[Signal::TERM, Signal::CONT]);
        }
    }

    pub(super) fn time_to_kill(&self) -> Option<Duration> {
        self.kill_at.map(|at| at.saturating_duration_since(Instant::now()))
    }

    pub(super) fn kill_if_due(&mut self) {
        if self.time_to_kill() == Some(Duration::ZERO) {
            signal_descendants(&[Signal::KILL]);
            self.kill_at = Some(Instant::now() + SWEEP);
        }
    }

    /// Collects ended processes. Returns whether none is left.
    pub(super) fn reap(&mut self) -> bool {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid == self.main && self.exit.is_none() => {
                    let signal = status.terminating_signal().map(Exit::Signal);
                    self.exit = status.exit_status().map(Exit::Code).or(signal);
                }
                Ok(Some(_)) | Err(rustix::io::Errno::INTR) => {}
                Ok(None) => {
                    if self.exit.is_some() {
                        self.terminate();
                    }
                    return false;
                }
                Err(_) => return true,
            }
        }
    }

    pub(super) fn finish(mut self, buffer: &mut [u8]) -> Report {
        for stream in 0..self.pipes.len() {
            // Only what is there now: a process outside the task may have been handed the pipe.
            let mut left = rustix::io::ioctl_fionread(&self.pipes[stream].0).unwrap_or(0) as usize;
            while left > 0 {
                left = left.saturating_sub(self.copy(stream, buffer).max(1));
            }
        }
        Report {
            attempt: self.attempt,
            exit: self.exit,
            stopped: self.stopped,
            age_ms: 0,
            silent: self.log.is_empty() && !self.has_own_file,
            output_error: self.log.error.map(|error| error.to_string()),
        }
    }
}
