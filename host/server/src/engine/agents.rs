//! Connected agents: squaring their inventory with the core's, and the orders waiting for them.

use std::collections::{HashMap, HashSet};

use heddle_core::{Attempt, AttemptId, Exit, NodeId, Report, SpecError, limits};
use heddle_proto::{self as proto, HostMessage, Launch, notice, progress::Said, report};
use rustc_hash::FxHashMap;
use tokio::sync::mpsc;
use tonic::Status;

use super::Engine;
use crate::{
    Error,
    store::{EndNote, NodeRecord},
};

/// Keeps a message well under the size limit, whatever the environments.
const LAUNCHES_PER_MESSAGE: usize = 32;
const CAUSE_CHARS: usize = 1_000;

type Sender = mpsc::UnboundedSender<Result<HostMessage, Status>>;

/// One connection of one agent. Messages from a connection that was replaced are ignored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Session {
    node: NodeId,
    number: u64,
}

struct Link {
    session: Session,
    sender: Sender,
    /// Attempts that it runs though the host gave them up. It gets no work until they are gone.
    stale: HashSet<u64>,
}

pub(super) struct Agents {
    epoch: u64,
    sessions: u64,
    pub(super) records: HashMap<NodeId, NodeRecord>,
    links: FxHashMap<NodeId, Link>,
    outbox: FxHashMap<NodeId, HostMessage>,
    end_notes: FxHashMap<AttemptId, EndNote>,
    /// What running attempts last wrote as their progress, where that was no fraction.
    garbled: FxHashMap<AttemptId, String>,
}

impl Agents {
    pub(super) fn new(epoch: u64, records: HashMap<NodeId, NodeRecord>) -> Self {
        let (links, outbox, end_notes, garbled) = Default::default();
        Self { epoch, sessions: 0, records, links, outbox, end_notes, garbled }
    }

    pub(super) fn reset(&mut self, records: HashMap<NodeId, NodeRecord>) {
        *self = Self { sessions: self.sessions, ..Self::new(self.epoch, records) };
    }

    pub(super) fn launch(&mut self, node: NodeId, launch: Launch) {
        self.outbox.entry(node).or_default().launch.push(launch);
    }

    pub(super) fn stop(&mut self, node: NodeId, attempt: AttemptId) {
        self.outbox.entry(node).or_default().stop.push(attempt.0);
    }

    fn give_notice(&mut self, attempt: &Attempt, order: notice::Order) {
        let notice = proto::Notice { attempt: attempt.id.0, order: Some(order) };
        self.outbox.entry(attempt.node).or_default().notice.push(notice);
    }

    pub(super) fn address(&self, node: NodeId) -> Option<&str> {
        self.records.get(&node).map(|record| &*record.spec.address)
    }

    pub(super) fn garbled(&self, attempt: AttemptId) -> Option<&String> {
        self.garbled.get(&attempt)
    }

    /// Drops what is known of an attempt that has ended, and gives the part that is stored.
    pub(super) fn forget(&mut self, attempt: AttemptId) -> EndNote {
        self.garbled.remove(&attempt);
        self.end_notes.remove(&attempt).unwrap_or_default()
    }

    /// Call after the commit. Orders for an absent agent are worked out afresh when it is back.
    pub(super) fn flush(&mut self) {
        for (node, mut last) in self.outbox.drain() {
            let Some(link) = self.links.get(&node) else { continue };
            let send =
                |message| _ = link.sender.send(Ok(HostMessage { epoch: self.epoch, ..message }));
            while last.launch.len() > LAUNCHES_PER_MESSAGE {
                let launch = last.launch.drain(..LAUNCHES_PER_MESSAGE).collect();
                let forget = std::mem::take(&mut last.forget);
                send(HostMessage { forget, launch, ..HostMessage::default() });
            }
            send(last);
        }
    }
}

pub(super) fn clip(text: String) -> String {
    text.chars().take(CAUSE_CHARS).collect()
}

impl Engine {
    /// Tells its node when it is to be warned or stopped, as that now stands.
    pub(super) fn remind_node(&mut self, attempt: &Attempt) {
        match attempt.stopping.map(|cause| self.cluster.notice(attempt.ask, cause)) {
            Some(Some(time)) => self.agents.give_notice(attempt, notice::Order::StopInMs(time)),
            Some(None) => self.agents.stop(attempt.node, attempt.id),
            None => {
                let warning = self.cluster.time_to_warning(attempt).map(notice::Order::WarnInMs);
                warning.into_iter().for_each(|order| self.agents.give_notice(attempt, order));
            }
        }
    }

    pub(crate) fn attach(
        &mut self,
        hello: proto::Hello,
        ended: Vec<proto::Report>,
        sender: Sender,
    ) -> Result<Session, Error> {
        let described = hello.node.unwrap_or_default();
        if hello.protocol != proto::PROTOCOL {
            return Err(Error::Protocol(hello.protocol, described.version));
        }
        SpecError::count("length of an incarnation", hello.incarnation.len(), 0, limits::TEXT)?;
        let known = self.cluster.node_named(&described.name).map(|node| node.id());
        let record = known.and_then(|node| self.agents.records.get(&node));
        let is_same = record.is_some_and(|record| record.incarnation == hello.incarnation);
        let link = known.and_then(|node| self.agents.links.get(&node));
        if !is_same && link.is_some_and(|link| !link.sender.is_closed()) {
            return Err(Error::NameTaken(described.name));
        }
        let name = described.name.clone();
        let node = self.describe_node(described, hello.incarnation)?;
        // Orders from this batch were meant for the old connection.
        self.save_effects()?;
        self.agents.outbox.remove(&node);

        let mut stale: HashSet<_> = hello.running.into_iter().collect();
        ended.into_iter().for_each(|report| self.end_attempt(node, report));
        self.save_effects()?;
        let booked: Vec<_> =
            self.cluster.node(node).into_iter().flat_map(|n| n.attempts()).collect();
        for id in booked {
            let Some(attempt) = self.cluster.attempt(id).cloned() else { continue };
            match (stale.remove(&id.0), attempt.stopping.is_some()) {
                (true, _) => self.remind_node(&attempt),
                (false, _) if !is_same => {
                    let exit = Exit::Lost("its node restarted, or lost its records".into());
                    self.cluster.attempt_ended(id, Report::new(exit));
                }
                // The agent's records are complete, so the launch never reached it.
                (false, false) => self.launch(&attempt)?,
                (false, true) => {
                    let exit = Exit::NotStarted("it was stopped first".into());
                    self.agents
                        .end_notes
                        .insert(id, EndNote { silent: true, ..EndNote::default() });
                    self.cluster.attempt_ended(id, Report { stopped: true, ..Report::new(exit) });
                }
            }
        }
        stale.iter().for_each(|&attempt| self.agents.stop(node, AttemptId(attempt)));
        if stale.is_empty() {
            self.cluster.node_ready(node);
        }
        self.agents.sessions += 1;
        let session = Session { node, number: self.agents.sessions };
        self.agents.links.insert(node, Link { session, sender, stale });
        tracing::debug!(node = name, "the node has joined");
        Ok(session)
    }

    pub(crate) fn reports(&mut self, session: Session, message: proto::AgentMessage) {
        let (node, proto::AgentMessage { ended, progress, node: spec, .. }) =
            (session.node, message);
        let Some(link) = self.agents.links.get_mut(&node).filter(|l| l.session == session) else {
            return;
        };
        if !link.stale.is_empty() {
            ended.iter().for_each(|report| _ = link.stale.remove(&report.attempt));
            if link.stale.is_empty() {
                self.cluster.node_ready(node);
            }
        }
        if spec.is_some_and(|spec| !self.redescribe_node(node, spec)) {
            // Its agent then connects again, and is told the cause.
            return self.detach(session);
        }
        progress.into_iter().for_each(|progress| self.note_progress(node, progress));
        ended.into_iter().for_each(|report| self.end_attempt(node, report));
    }

    fn note_progress(&mut self, node: NodeId, progress: proto::Progress) {
        let id = AttemptId(progress.attempt);
        let is_own = self.cluster.attempt(id).is_some_and(|attempt| attempt.node == node);
        match progress.said.filter(|_| is_own) {
            Some(Said::Done(done)) => {
                self.agents.garbled.remove(&id);
                self.cluster.report_progress(id, done, progress.age_ms);
            }
            Some(Said::Requeue(_)) => self.requeue_at_once(id),
            Some(Said::Unreadable(text)) => _ = self.agents.garbled.insert(id, clip(text)),
            None => {}
        }
    }

    fn end_attempt(&mut self, node: NodeId, report: proto::Report) {
        let id = AttemptId(report.attempt);
        self.agents.outbox.entry(node).or_default().forget.push(id.0);
        let Some(ask) = self.cluster.attempt(id).filter(|a| a.node == node).map(|a| a.ask) else {
            return;
        };
        // SQLite's integers are signed.
        let [cpu_ms, peak_memory_mib] =
            [report.cpu_ms, report.peak_memory_mib].map(|n| n.filter(|n| *n < 1 << 60));
        let exit = match report.exit {
            Some(report::Exit::OutOfMemory(limit_mib)) => {
                Exit::OutOfMemory { peak_mib: peak_memory_mib.unwrap_or(0), limit_mib }
            }
            Some(report::Exit::Code(code)) => Exit::Code(code),
            Some(report::Exit::Signal(signal)) => Exit::Signal(signal),
            Some(report::Exit::NotStarted(cause)) => Exit::NotStarted(clip(cause)),
            Some(report::Exit::Lost(cause)) => Exit::Lost(clip(cause)),
            None => Exit::Lost("its agent gave no exit status".into()),
        };
        if !report.stopped {
            let judged = self.judge_launch(node, ask, &exit);
            self.written(judged);
        }
        let (silent, output_error) = (report.silent, report.output_error.map(clip));
        let last_output =
            report.last_output.rchunks(proto::LAST_OUTPUT_BYTES).next().map(Vec::from);
        let note = EndNote { silent, output_error, last_output, cpu_ms, peak_memory_mib };
        self.agents.end_notes.insert(id, note);
        self.cluster.attempt_ended(
            id,
            Report { exit, stopped: report.stopped, warned: report.warned, age: report.age_ms },
        );
    }

    /// The job of a live attempt, if that is on the node, or on any.
    pub(crate) fn job_on(
        &self,
        attempt: AttemptId,
        node: Option<&str>,
    ) -> Option<heddle_core::JobId> {
        let attempt = self.cluster.attempt(attempt)?;
        let own = &self.cluster.node(attempt.node)?.spec().name;
        node.is_none_or(|node| node == &**own).then(|| attempt.ask.job())
    }

    pub(crate) fn has_agents(&self) -> bool {
        !self.agents.links.is_empty()
    }

    pub(crate) fn detach(&mut self, session: Session) {
        if self.agents.links.get(&session.node).is_some_and(|link| link.session == session) {
            self.agents.links.remove(&session.node);
            self.cluster.node_unreachable(session.node);
            let name = self.cluster.node(session.node).map_or("", |node| &node.spec().name);
            tracing::warn!(node = name, "the node is unreachable");
        }
    }

    /// Adds to the node's next message. Returns whether it is there to ask.
    pub(crate) fn ask_node(&mut self, node: &str, add: impl FnOnce(&mut HostMessage)) -> bool {
        let node = self.cluster.node_named(node).map(|node| node.id());
        let node = node.filter(|node| self.agents.links.contains_key(node));
        node.map(|node| add(self.agents.outbox.entry(node).or_default())).is_some()
    }
}
