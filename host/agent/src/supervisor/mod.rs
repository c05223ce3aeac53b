//! A small process that runs one task at a time, and outlives its agent while it has one.
//!
//! It serves one connection to its end before it accepts the next. A new agent therefore hears of
//! every launch that the old one got through, which is what makes repeating the others safe.

mod console;
mod exec;
mod spawn;
mod task;
mod visitor;

use std::{
    fs::File,
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{
            fs::FileExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
};

use heddle_proto::{
    SlotRecord, Start, SupervisorOrder, Visit, folder::private_file, frame::Content,
    launch::Output, supervisor_order::Order,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};

use self::{spawn::KillRank, task::Task};
use crate::{
    cgroup::{Cgroup, Limits},
    folder,
    processes::memory_kill_rank,
    record,
};

struct Supervisor<'a> {
    root: &'a Path,
    listener: UnixListener,
    agent: Option<UnixStream>,
    signals: UnixStream,
    file: File,
    record: SlotRecord,
    task: Option<Task>,
    /// What that task was started with.
    start: Start,
    cgroup: Cgroup,
    kill_rank: KillRank,
    buffer: Vec<u8>,
}

/// Runs the supervisor of one slot. Standard input must be its listening socket.
pub fn supervise(root: &Path, slot: u32) -> io::Result<()> {
    exec::prepare()?;
    // A session of its own keeps a terminal's Ctrl-C for the agent away from the tasks.
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    rustix::thread::set_name(c"heddle-slot")?;
    let (signals, wake) = UnixStream::pair()?;
    signals.set_nonblocking(true)?;
    // All but the first are caught only to do nothing. Unlike ignoring, that is not inherited.
    for signal in [SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ] {
        signal_hook::low_level::pipe::register(signal, wake.try_clone()?)?;
    }
    let mut supervisor = Supervisor {
        root,
        listener: io::stdin().as_fd().try_clone_to_owned()?.into(),
        agent: None,
        signals,
        file: private_file().open(folder::record_path(root, slot))?,
        record: SlotRecord::default(),
        task: None,
        start: Start::default(),
        cgroup: Cgroup::new(slot),
        kill_rank: KillRank::open(),
        buffer: vec![0; crate::output::CHUNK],
    };
    supervisor.accept();
    while supervisor.agent.is_some() || supervisor.task.is_some() {
        supervisor.step()?;
    }
    Ok(())
}

/// `None` for a container's keeper, which must not be killed in its place.
fn kill_rank(start: &Start) -> Option<i16> {
    let each = start.launch.as_ref()?.resources.as_ref().filter(|_| start.place.is_none())?;
    Some(memory_kill_rank(each.memory_mib))
}

impl Supervisor<'_> {
    fn step(&mut self) -> io::Result<()> {
        let control = self.agent.as_ref().map_or(self.listener.as_fd(), AsFd::as_fd);
        let pipes = self.task.iter().flat_map(Task::pipes);
        let fds = [control, self.signals.as_fd()].into_iter().chain(pipes);
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = self.task.as_ref().map(Task::time_to_wake);
        let timeout = timeout.and_then(|time| Timespec::try_from(time).ok());
        let was_interrupted = match poll(&mut fds, timeout.as_ref()) {
            Ok(_) => false,
            Err(rustix::io::Errno::INTR) => true,
            Err(error) => return Err(error.into()),
        };
        let mut ready: Vec<_> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
        ready[1] |= was_interrupted;
        if ready[1] {
            let _ = self.signals.read(&mut self.buffer);
        }
        if let Some(task) = &mut self.task {
            task.copy_output(&ready[2..], &mut self.buffer);
            task.wake(&mut self.cgroup);
            if ready[1] && task.reap() {
                let report =
                    self.task.take().map(|task| task.finish(&mut self.buffer, &mut self.cgroup));
                report.into_iter().for_each(|report| self.conclude(record::ended(report)));
            }
        }
        if ready[0] {
            match self.agent.as_mut().map(record::read_frame::<SupervisorOrder>) {
                None => self.accept(),
                Some(Ok(SupervisorOrder { order })) => self.obey(order)?,
                Some(Err(_)) => self.agent = None,
            }
        }
        Ok(())
    }

    fn accept(&mut self) {
        self.agent = self.listener.accept().ok().map(|(agent, _)| agent);
        self.tell_agent();
    }

    fn tell_agent(&mut self) {
        if let Some(agent) = &mut self.agent {
            // If the agent has gone, the next read says so.
            let _ = agent.write_all(&record::frame(&self.record));
        }
    }

    fn obey(&mut self, order: Option<Order>) -> io::Result<()> {
        match (order, &mut self.task) {
            (Some(Order::Start(start)), None) => self.launch(start)?,
            (Some(Order::Stop(_)), Some(task)) => task.stop(),
            (Some(Order::Notice(notice)), Some(task)) if notice.attempt == self.record.attempt => {
                notice.order.into_iter().for_each(|order| task.take_notice(order));
            }
            (Some(Order::Visit(visit)), _) => _ = self.receive(visit),
            _ => {}
        }
        Ok(())
    }

    fn receive(&mut self, Visit { socket, opening }: Visit) -> io::Result<()> {
        let link = heddle_proto::socket::connect_blocking(&folder::slots_in(self.root), &socket)?;
        let purpose = opening.and_then(|opening| opening.purpose);
        let enter =
            || self.task.as_mut().ok_or("the task has ended")?.receive(&self.start, purpose, &link);
        let entered = self.kill_rank.passing_on(kill_rank(&self.start), enter);
        entered.or_else(|cause| console::send(&link, Content::Failure(cause)))
    }

    /// Nothing starts without its limits and its record. If either fails the supervisor exits, which
    /// tells the agent.
    fn launch(&mut self, mut start: Start) -> io::Result<()> {
        let (Some(launch), Some(tree)) = (&start.launch, &start.cgroups) else {
            return Err(io::ErrorKind::InvalidData.into());
        };
        // A container has limits of its own.
        let each = launch.resources.as_ref().filter(|_| start.place.is_none());
        let limits = Limits {
            cpu_millis: each.map_or(1_000, |each| each.cpu_millis),
            memory_mib: each.map_or(0, |each| each.memory_mib),
            processes: start.max_processes,
            denied_gpus: start.denied_gpus.clone(),
        };
        self.cgroup.prepare(tree, launch.attempt, limits)?;
        let (attempt, addresses) = (launch.attempt, start.addresses.clone());
        if let Some(place) = &mut start.place {
            place.cgroup_parent = self.cgroup.parent_for_container(attempt);
        }
        self.record = SlotRecord {
            attempt,
            addresses,
            place: start.place.clone(),
            kills: self.cgroup.kill_count(),
            ..SlotRecord::default()
        };
        self.save()?;
        let run = || Task::start(&start, launch, folder::log_path(self.root, attempt));
        match self.kill_rank.passing_on(kill_rank(&start), run) {
            Ok(task) => self.task = Some(task),
            Err(cause) => self.conclude(record::not_started(launch.attempt, cause)),
        }
        if self.task.is_some() && matches!(launch.output, Some(Output::File(_))) {
            self.tell_agent();
        }
        self.start = start;
        Ok(())
    }

    fn conclude(&mut self, record: SlotRecord) {
        (self.record, self.start) = (record, Start::default());
        // The agent still hears of it. Only if that is lost too is the task taken for lost.
        let _ = self.save();
        self.tell_agent();
    }

    fn save(&self) -> io::Result<()> {
        self.file.write_all_at(&record::frame(&self.record), 0)
    }
}
