//! A running task. It is over only when every process that it started is gone.

use std::{
    io::{self, PipeReader, PipeWriter, Read},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    path::PathBuf,
    process::Stdio,
    time::{Duration, Instant},
};

use heddle_proto::{ContainerPlace, Launch, Report, Start, launch::Output, report::Exit};
use rustix::process::{Pid, Signal};

use super::spawn;
use crate::{
    cgroup::Cgroup,
    container,
    output::Writer,
    processes::{SWEEP, reap, signal_descendants},
    record,
    users::as_guest,
};

const SAMPLE_EVERY: Duration = Duration::from_secs(1);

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
    tells_output: bool,
    /// Where its container is, and its keeper's socket.
    container: Option<(ContainerPlace, UnixStream)>,
    booked_mib: u64,
    next_sample: Instant,
    cpu_time: Duration,
    peak_mib: u64,
    was_killed_for_memory: bool,
}

impl Task {
    pub(super) fn start(start: &Start, launch: &Launch, log: PathBuf) -> Result<Self, String> {
        let guest = start.guest.as_ref();
        let no_switch = |cause| format!("its node cannot act as its user: {cause}");
        let open = || {
            spawn::prepare(launch)?;
            let Some(Output::File(output)) = &launch.output else { return Ok(None) };
            spawn::open_output(output).map(Some)
        };
        let file = as_guest(guest, open).map_err(no_switch)??;
        let mut pipes = Vec::new();
        let mut stream = || -> io::Result<Stdio> {
            Ok(match (&file, &launch.output) {
                (Some(file), _) => file.try_clone()?.into(),
                (None, Some(_)) => Stdio::null(),
                (None, None) => {
                    // Only a pipe's maker may open it again, as /dev/stdout.
                    let (reader, writer) = as_guest(guest, io::pipe)??;
                    pipes.push((reader, writer.try_clone()?));
                    writer.into()
                }
            })
        };
        let streams = stream().and_then(|stdout| Ok((stdout, stream()?)));
        let (stdout, stderr) = streams.map_err(|cause| format!("cannot set up output: {cause}"))?;
        let (main, container, extra_grace) = match start.place.clone() {
            None => {
                let spawned =
                    as_guest(guest, || spawn::spawn(launch, guest.is_some(), stdout, stderr));
                (spawned.map_err(no_switch)??, None, Duration::ZERO)
            }
            Some(place) => {
                let keeper = spawn::spawn_keeper(start, launch, stdout, stderr);
                let (pid, socket) =
                    keeper.map_err(|cause| format!("cannot start its keeper: {cause}"))?;
                (pid, Some((place, socket)), container::EXTRA_GRACE)
            }
        };
        Ok(Self {
            attempt: launch.attempt,
            tells_output: launch.tells_output,
            main,
            exit: None,
            grace: Duration::from_millis(launch.grace_ms) + extra_grace,
            kill_at: None,
            stopped: false,
            pipes,
            log: Writer::new(log, start.max_log_bytes),
            has_own_file: file.is_some(),
            container,
            booked_mib: launch.resources.as_ref().map_or(0, |each| each.memory_mib),
            next_sample: Instant::now() + SAMPLE_EVERY,
            cpu_time: Duration::ZERO,
            peak_mib: 0,
            was_killed_for_memory: false,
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

    pub(super) fn time_to_wake(&self) -> Duration {
        let next = self.kill_at.map_or(self.next_sample, |at| at.min(self.next_sample));
        next.saturating_duration_since(Instant::now())
    }

    /// Does whatever is due.
    pub(super) fn wake(&mut self, cgroup: &mut Cgroup) {
        let now = Instant::now();
        if self.kill_at.is_some_and(|at| at <= now) {
            signal_descendants(&[Signal::KILL]);
            self.kill_at = Some(Instant::now() + SWEEP);
        }
        if self.next_sample <= now {
            self.next_sample = now + SAMPLE_EVERY;
            self.peak_mib = self.peak_mib.max(cgroup.resident_mib().unwrap_or(0));
            // What is left of it would hang, or give a wrong result.
            let parent =
                self.container.as_ref().and_then(|(place, _)| place.cgroup_parent.as_ref());
            if cgroup.take_kill() || parent.is_some_and(|parent| cgroup.has_container_kill(parent))
            {
                self.was_killed_for_memory = true;
                self.terminate();
            }
        }
    }

    /// Collects ended processes. Returns whether none is left.
    pub(super) fn reap(&mut self) -> bool {
        while let Ok(ended) = reap() {
            let Some(ended) = ended else {
                if self.exit.is_some() {
                    self.terminate();
                }
                return false;
            };
            self.cpu_time += ended.cpu_time;
            self.peak_mib = self.peak_mib.max(ended.peak_mib);
            if ended.pid == self.main.as_raw_pid() && self.exit.is_none() {
                self.exit =
                    ended.status.code().map(Exit::Code).or(ended.status.signal().map(Exit::Signal));
            }
        }
        true
    }

    /// How it ended, and what it used.
    fn outcome(&mut self, cgroup: &mut Cgroup) -> Report {
        let mut exit = self.exit.take();
        self.was_killed_for_memory |= cgroup.take_kill();
        let Some((place, socket)) = &mut self.container else {
            if self.was_killed_for_memory {
                exit = Some(Exit::OutOfMemory(self.booked_mib));
                self.peak_mib = self.peak_mib.max(cgroup.high_mark_mib().unwrap_or(0));
            }
            let (cpu_ms, peak_memory_mib) =
                (Some(self.cpu_time.as_millis() as u64), Some(self.peak_mib));
            return Report { exit, cpu_ms, peak_memory_mib, ..Report::default() };
        };
        if exit != Some(Exit::Code(0)) {
            container::remove_orphan(place);
        }
        let lost = |_| Report {
            exit: Some(Exit::Lost("its container's keeper died".into())),
            ..Report::default()
        };
        let mut report = record::read_frame(socket).unwrap_or_else(lost);
        let was_killed = report.exit == Some(Exit::Code(137)) && !self.stopped;
        let review = |parent: &String| cgroup.review_container(parent, self.booked_mib, was_killed);
        if place.cgroup_parent.as_ref().is_some_and(review) || self.was_killed_for_memory {
            report.exit = Some(Exit::OutOfMemory(self.booked_mib));
        }
        if report.exit == Some(Exit::OutOfMemory(self.booked_mib)) {
            // Samples can miss the last rise.
            report.peak_memory_mib = report.peak_memory_mib.max(Some(self.booked_mib));
        }
        report
    }

    pub(super) fn finish(mut self, buffer: &mut [u8], cgroup: &mut Cgroup) -> Report {
        for stream in 0..self.pipes.len() {
            // Only what is there now: a process outside the task may have been handed the pipe.
            let mut left = rustix::io::ioctl_fionread(&self.pipes[stream].0).unwrap_or(0) as usize;
            while left > 0 {
                left = left.saturating_sub(self.copy(stream, buffer).max(1));
            }
        }
        let outcome = self.outcome(cgroup);
        let is_success = outcome.exit == Some(Exit::Code(0)) && !self.stopped;
        Report {
            last_output: if is_success && !self.tells_output {
                Default::default()
            } else {
                self.log.last_bytes.clone().into()
            },
            attempt: self.attempt,
            stopped: self.stopped,
            silent: self.log.is_empty() && !self.has_own_file,
            output_error: self.log.error.map(|error| error.to_string()).or(outcome.output_error),
            ..outcome
        }
    }
}
