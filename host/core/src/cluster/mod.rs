//! The state machine. Each submodule holds one group of its operations.

mod alarms;
mod amend;
mod applications;
mod calendar;
mod copies;
mod gauges;
mod invariants;
mod jobs;
mod journal;
mod locality;
mod nodes;
mod place;
mod planner;
mod preempt;
mod queues;
mod replay;
mod reserve;
mod restore;
mod search;
mod tasks;
mod upsets;
mod why;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
    sync::Arc,
};

pub use amend::Amendment;
pub use calendar::{PUNCTUALITY, Slot};
pub use copies::Pace;
pub use gauges::{FleetTotals, Gauges};
pub use jobs::JobError;
pub use locality::Waits;
pub use place::{Candidate, Opening, Refusal, Started, Target};
pub use planner::{Draft, Forecast, PlanError};
pub use queues::{QueueState, QueueStatus};
pub use replay::Replay;
pub use restore::{RestoreError, SavedJob, SavedStage};
use rustc_hash::FxHashMap;
pub use upsets::{PromiseState, Upset};
pub use why::Wait;

use crate::{
    AskId, Attempt, AttemptId, Effect, Instant, JobId, Millis, Name, Node, NodeId, Outcome,
    QueueView, Reported, Topics,
    fleet::Fleet,
    history::History,
    job::{Job, Stage},
    queue::Ledger,
    shape::Shapes,
    units::{MINUTE, SECOND},
};

#[derive(Debug, Clone, Copy)]
pub struct Settings {
    /// How long a node may be unreachable before its tasks are given up.
    pub node_lost_after: Millis,
    /// How long a task may take to stop.
    pub grace: Millis,
}

impl Default for Settings {
    fn default() -> Self {
        Self { node_lost_after: 10 * MINUTE, grace: 10 * SECOND }
    }
}

/// All unfinished work and all nodes.
#[derive(Default)]
pub struct Cluster {
    settings: Settings,
    now: Instant,
    jobs: FxHashMap<JobId, Box<Job>>,
    /// For a replay, which needs a place to resume from.
    job_order: BTreeSet<JobId>,
    applications: BTreeSet<JobId>,
    attempts: BTreeMap<AttemptId, Attempt>,
    /// Each of two attempts at one task leads to the other.
    twins: FxHashMap<AttemptId, AttemptId>,
    reports: FxHashMap<AttemptId, Reported>,
    fleet: Fleet,
    shapes: Shapes,
    ledger: Ledger,
    /// The queues as policies last heard of them.
    told_queues: BTreeMap<Name, Arc<QueueView>>,
    history: History,
    plans: calendar::Plans,
    preemptions: preempt::Preemptions,
    reservations: reserve::Reservations,
    last_job: JobId,
    last_attempt: AttemptId,
    /// Attempts with a time limit, by when it runs out.
    due: BTreeMap<(Instant, AttemptId), NodeId>,
    /// Every limit up to this one has been enforced.
    enforced: (Instant, AttemptId),
    /// Unreachable nodes, by when they count as lost.
    silent: BTreeSet<(Instant, NodeId)>,
    alarms: BTreeSet<(Instant, alarms::Alarm)>,
    stage_count: usize,
    /// How many asks have tasks that wait only for room.
    waiting_asks: usize,
    waiting_tasks: u64,
    /// What all attempts hold. The ledger counts promised room too.
    booked: crate::Amounts,
    /// Nodes came or went, so queues' amounts and which shapes can be held are out of date.
    fleet_changed: bool,
    needs_round: bool,
    /// When something that was refused may be allowed, with nothing else having changed.
    reminder: Option<Instant>,
    /// Stages of containers whose shapes no longer say where the next should go.
    relocated: Vec<AskId>,
    changed_nodes: BTreeSet<NodeId>,
    notes: Vec<journal::Note>,
    unsaved: Vec<AskId>,
    effects: Vec<Effect>,
}

impl Cluster {
    pub fn new(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    pub fn now(&self) -> Instant {
        self.now
    }

    /// Moves the clock forward, and acts on time limits and silent nodes.
    pub fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.needs_round |= self.reminder.take_if(|at| *at <= self.now).is_some();
        while let Some(next) = self.next_limit().filter(|(due, _)| *due <= self.now) {
            self.enforced = next;
            self.stop(next.1, Outcome::TimedOut);
        }
        self.ring_alarms();
        while let Some(&(_, node)) = self.silent.first().filter(|(lost, _)| *lost <= self.now) {
            self.lose_node(node, "its node stayed unreachable");
        }
    }

    fn next_limit(&self) -> Option<(Instant, AttemptId)> {
        let (due, attempt) = self.enforced;
        self.due.range((due, AttemptId(attempt.0 + 1))..).next().map(|(next, _)| *next)
    }

    /// When [`Self::advance`] next has something to do.
    pub fn next_timer(&self) -> Option<Instant> {
        let limit = self.next_limit().map(|(due, _)| due);
        let loss = self.silent.first().map(|(lost, _)| *lost);
        [limit, loss, self.alarms.first().map(|(at, _)| *at), self.reminder]
            .into_iter()
            .flatten()
            .min()
    }

    fn remind(&mut self, at: Instant) {
        self.reminder = Some(self.reminder.map_or(at, |earlier| earlier.min(at)));
    }

    /// Whether anything changed since the last round began, other than by the policy's own acts.
    pub fn needs_round(&self) -> bool {
        self.needs_round
    }

    pub fn has_waiting_work(&self) -> bool {
        self.waiting_asks > 0
    }

    pub fn has_job(&self, job: JobId) -> bool {
        self.jobs.contains_key(&job)
    }

    pub fn job_count(&self) -> usize {
        self.jobs.len()
    }

    /// How many things a policy with these topics has to keep track of.
    pub fn size(&self, topics: Topics) -> usize {
        let if_wanted = |wanted: bool, count: usize| if wanted { count } else { 0 };
        self.stage_count
            + self.attempts.len()
            + self.fleet.nodes.len()
            + if_wanted(topics.queues, self.ledger.views.len())
            + if_wanted(topics.usage, self.history.usage_count)
            + if_wanted(topics.runs, self.history.user_count())
    }

    pub fn attempt(&self, id: AttemptId) -> Option<&Attempt> {
        self.attempts.get(&id)
    }

    pub fn attempts_of(&self, job: JobId) -> impl Iterator<Item = &Attempt> {
        let stages = self.jobs.get(&job).into_iter().flat_map(|job| &job.stages);
        stages.flat_map(|stage| &stage.running).filter_map(|&id| self.attempt(id))
    }

    pub fn attempt_count(&self) -> usize {
        self.attempts.len()
    }

    pub fn last_attempt(&self) -> AttemptId {
        self.last_attempt
    }

    pub fn nodes(&self) -> &[Node] {
        &self.fleet.nodes
    }

    /// In order of name, from the first after that one.
    pub fn nodes_after(&self, name: &str) -> impl Iterator<Item = &Node> {
        let later = self.fleet.names.range::<str, _>((Bound::Excluded(name), Bound::Unbounded));
        later.map(|(_, &id)| &self.fleet[id])
    }

    pub fn node(&self, id: NodeId) -> Option<&Node> {
        self.fleet.get(id)
    }

    pub fn node_named(&self, name: &str) -> Option<&Node> {
        self.fleet.get(self.fleet.find(name)?)
    }

    /// Tasks of the ask that wait only for a policy to find them room.
    pub fn pending(&self, ask: AskId) -> u32 {
        let stage = self.stage(ask).filter(|_| !self.plans.slots.contains_key(&ask));
        stage.map_or(0, |(job, stage)| job.ready(stage))
    }

    /// A stage that has not ended.
    fn stage(&self, ask: AskId) -> Option<(&Job, &Stage)> {
        let job = self.jobs.get(&ask.job())?;
        job.stages.get(ask.stage() as usize).filter(|stage| !stage.closed).map(|s| (&**job, s))
    }

    fn stage_mut(&mut self, ask: AskId) -> Option<&mut Stage> {
        let job = self.jobs.get_mut(&ask.job())?;
        job.stages.get_mut(ask.stage() as usize).filter(|stage| !stage.closed)
    }
}
