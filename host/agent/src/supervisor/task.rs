//! A running task. It is over only when every process that it started is gone.

use std::{
    io::{self, PipeReader, PipeWriter, Read},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    path::PathBuf,
    time::{Duration, Instant},
};

use heddle_proto::{
    ContainerPlace, Launch, Report, Start, launch::Output, notice, opening::Purpose,
    program::shell_status, report::Exit,
};
use rustix::process::{Pid, Signal, kill_process};

use super::{
    console::{Console, Input},
    exec::Streams,
    spawn,
    visitor::Visitor,
};
use crate::{
    cgroup::Cgroup,
    container,
    output::Writer,
    processes::{SWEEP, reap, signal_descendants},
    record,
    users::as_guest,
};

const SAMPLE_EVERY: Duration = Duration::from_secs(1);
const MOST_VISITORS: usize = 32;

fn after(millis: u64) -> Instant {
    Instant::now() + Duration::from_millis(millis)
}

pub(super) struct Task {
    attempt: u64,
    main: Pid,
    console: Option<Console>,
    visitors: Vec<Visitor>,
    warning: Option<Signal>,
    warn_at: Option<Instant>,
    warned: bool,
    /// How it ends if it has no handler for the warning. To run it again would be no use.
    deaths_by_warning: Vec<Exit>,
    /// When its notice runs out.
    stop_at: Option<Instant>,
    exit: Option<Exit>,
    grace: Duration,
    kill_at: Option<Instant>,
    stopped: bool,
    /// Standard output, then standard error. Holding the write ends saves a wake-up at each exit.
    pipes: Pipes,
    log: Writer,
    has_own_file: bool,
    tells_output: bool,
    /// Where its container is, and its keeper's socket.
    container: Option<(ContainerPlace, UnixStream)>,
    booked_mib: u64,
    next_sample: Instant,
    cpu_time: Duration,
    peak_mib: Option<u64>,
    was_killed_for_memory: bool,
}

type Pipes = Vec<(PipeReader, PipeWriter)>;

/// Call it as the task's user: only a pipe's maker may open it again, as /dev/stdout.
fn open_streams(launch: &Launch, pipes: &mut Pipes) -> Result<(Streams, Option<Input>), String> {
    spawn::prepare(launch)?;
    let cannot = |cause: io::Error| format!("cannot set up its streams: {cause}");
    let console = launch.console.map(|console| Input::open(console.terminal));
    let (input, stdin) = console.transpose().map_err(cannot)?.unzip();
    let stdin = match stdin {
        Some(terminal) if launch.console.is_some_and(|console| console.terminal.is_some()) => {
            return Ok((Streams::of_terminal(terminal).map_err(cannot)?, input));
        }
        other => other,
    };
    let mut pipe = || -> io::Result<Option<OwnedFd>> {
        let (reader, writer) = io::pipe()?;
        pipes.push((reader, writer.try_clone()?));
        Ok(Some(writer.into()))
    };
    let (stdout, stderr) = match &launch.output {
        None => (pipe().map_err(cannot)?, pipe().map_err(cannot)?),
        Some(Output::Discard(_)) => (None, None),
        Some(Output::File(output)) => {
            let file = spawn::open_output(output)?;
            let errors = output
                .error
                .as_deref()
                .map_or_else(|| file.try_clone().map_err(cannot), spawn::open_output)?;
            (Some(file.into()), Some(errors.into()))
        }
    };
    Ok((Streams { stdin, stdout, stderr, is_terminal: false }, input))
}

impl Task {
    pub(super) fn start(start: &Start, launch: &Launch, log: PathBuf) -> Result<Self, String> {
        let mut pipes = Vec::new();
        let opened = as_guest(start.guest.as_ref(), || open_streams(launch, &mut pipes));
        let (streams, input) = opened.map_err(spawn::no_switch)??;
        let console = input
            .map(Console::new)
            .transpose()
            .map_err(|cause| format!("cannot start a thread: {cause}"))?;
        let (main, keeper) = match spawn::start(start, streams) {
            Ok(started) => started,
            Err(cause) => {
                console.map(Console::close);
                return Err(cause);
            }
        };
        let container = start.place.clone().zip(keeper);
        let extra_grace = if container.is_some() { container::EXTRA_GRACE } else { Duration::ZERO };
        // These two pass the real one on.
        let is_wrapped = container.is_some() || launch.is_script;
        let warning = Signal::from_named_raw(launch.warning_signal);
        Ok(Self {
            attempt: launch.attempt,
            tells_output: launch.tells_output,
            main,
            console,
            visitors: Vec::new(),
            warning: warning.map(|signal| if is_wrapped { Signal::USR1 } else { signal }),
            warn_at: launch.warn_in_ms.map(after),
            warned: false,
            // A handler for one of these two may well end with the signal's own status.
            deaths_by_warning: match warning {
                None | Some(Signal::TERM | Signal::INT) => Vec::new(),
                Some(own) => vec![Exit::Signal(own.as_raw()), Exit::Code(128 + own.as_raw())],
            },
            stop_at: None,
            exit: None,
            grace: Duration::from_millis(launch.grace_ms) + extra_grace,
            kill_at: None,
            stopped: false,
            pipes,
            log: Writer::new(log, start.max_log_bytes),
            has_own_file: matches!(launch.output, Some(Output::File(_))),
            container,
            booked_mib: launch.resources.as_ref().map_or(0, |each| each.memory_mib),
            next_sample: Instant::now() + SAMPLE_EVERY,
            cpu_time: Duration::ZERO,
            peak_mib: None,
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

    /// `start` is the task's own.
    pub(super) fn receive(
        &mut self,
        start: &Start,
        purpose: Option<Purpose>,
        link: &UnixStream,
    ) -> Result<(), String> {
        match (purpose, &self.console) {
            (Some(Purpose::Console(_)), Some(console)) => link
                .try_clone()
                .and_then(|link| console.attach(link))
                .map_err(|cause| cause.to_string()),
            _ if self.kill_at.is_some() => Err("the task is ending".into()),
            _ if self.visitors.len() >= MOST_VISITORS => {
                Err(format!("{MOST_VISITORS} programs have entered the task already"))
            }
            (Some(Purpose::Exec(exec)), _) => {
                Visitor::admit(start, exec, link).map(|new| self.visitors.push(new))
            }
            _ => Err("the task has no console".into()),
        }
    }

    fn note_stop(&mut self) {
        // If it has just ended by itself, its own status must count.
        self.reap();
        self.stopped |= self.exit.is_none();
    }

    pub(super) fn stop(&mut self) {
        self.note_stop();
        self.terminate();
    }

    /// The host repeats these when it comes back.
    pub(super) fn take_notice(&mut self, order: notice::Order) {
        match order {
            _ if self.stopped => {}
            notice::Order::WarnInMs(millis) => {
                self.warned &= millis == 0;
                self.warn_at = Some(after(millis));
            }
            notice::Order::StopInMs(millis) => {
                self.note_stop();
                (self.warn_at, self.stop_at) = (Some(after(0)), Some(after(millis)));
            }
        }
    }

    fn warn(&mut self) {
        self.reap();
        if let Some(signal) =
            self.warning.filter(|_| !self.warned && self.exit.is_none() && self.kill_at.is_none())
        {
            self.warned = kill_process(self.main, signal).is_ok();
        }
    }

    fn terminate(&mut self) {
        if self.kill_at.is_none() {
            self.kill_at = Some(Instant::now() + self.grace);
            // A stopped process cannot act on TERM until it runs again.
            signal_descendants(&[Signal::TERM, Signal::CONT]);
            // A shell on a terminal ignores TERM. A keeper must outlive its container.
            let has_terminal = self.console.as_ref().is_some_and(Console::is_terminal);
            let own = (has_terminal && self.container.is_none() && self.exit.is_none())
                .then_some(self.main);
            let shells = self.visitors.iter().map(|visitor| visitor.pid).chain(own);
            shells.for_each(|pid| _ = kill_process(pid, Signal::HUP));
        }
    }

    pub(super) fn time_to_wake(&self) -> Duration {
        let next = [self.kill_at, self.warn_at, self.stop_at]
            .into_iter()
            .flatten()
            .fold(self.next_sample, Instant::min);
        next.saturating_duration_since(Instant::now())
    }

    /// Does whatever is due.
    pub(super) fn wake(&mut self, cgroup: &mut Cgroup) {
        let now = Instant::now();
        if self.warn_at.take_if(|at| *at <= now).is_some() {
            self.warn();
        }
        if self.stop_at.take_if(|at| *at <= now).is_some() {
            self.terminate();
        }
        if self.kill_at.is_some_and(|at| at <= now) {
            signal_descendants(&[Signal::KILL]);
            self.kill_at = Some(Instant::now() + SWEEP);
        }
        if self.next_sample <= now {
            self.next_sample = now + SAMPLE_EVERY;
            self.peak_mib = self.peak_mib.max(cgroup.resident_mib());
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
            for visitor in
                self.visitors.extract_if(.., |visitor| visitor.pid.as_raw_pid() == ended.pid)
            {
                let _ = visitor.status.set(shell_status(ended.status));
            }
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
                // A process's own figure counts shared libraries, which its limit does not.
                let limit = if self.booked_mib > 0 { self.booked_mib } else { u64::MAX };
                self.peak_mib = self.peak_mib.max(cgroup.high_mark_mib()).min(Some(limit));
            }
            let (cpu_ms, peak_memory_mib) = (Some(self.cpu_time.as_millis() as u64), self.peak_mib);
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
        let unseen = self.console.take().map(Console::close).unwrap_or_default();
        unseen.iter().for_each(|data| self.log.append(false, data));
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
            warned: self.warned
                && outcome.exit.as_ref().is_none_or(|exit| !self.deaths_by_warning.contains(exit)),
            silent: self.log.is_empty() && !self.has_own_file,
            output_error: self.log.error.map(|error| error.to_string()).or(outcome.output_error),
            ..outcome
        }
    }
}
