//! What breaks the plan behind a hard deadline, and the core's own try at mending it.
//!
//! That try comes before the policy's round, so that no other work takes the room first.

use std::{
    collections::{BTreeSet, VecDeque},
    fmt,
};

use super::{Cluster, Draft, PUNCTUALITY};
use crate::{AskId, JobId, Name, NodeId, NodeState, limits};

/// Why a job has no plan.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Upset {
    Unplanned,
    NodeLost(Name),
    NodeChanged(Name),
    NodeDrained(Name),
    QueueChanged,
    Rerun,
    Late,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum PromiseState {
    Kept,
    /// It counts on this node, which is unreachable.
    AtRisk(Name),
    /// It waits for this job, whose promise is broken.
    Endangered(JobId),
    Broken(Upset),
}

impl fmt::Display for PromiseState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kept => f.write_str("kept"),
            Self::AtRisk(node) => write!(f, "at risk: node {node} is unreachable"),
            Self::Endangered(job) => write!(f, "at risk: the promise to job {job} is broken"),
            Self::Broken(Upset::Unplanned) => f.write_str("broken: no room is booked for it"),
            Self::Broken(Upset::NodeLost(node)) => write!(f, "broken: node {node} was lost"),
            Self::Broken(Upset::NodeChanged(node)) => write!(f, "broken: node {node} has changed"),
            Self::Broken(Upset::NodeDrained(node)) => write!(f, "broken: node {node} was drained"),
            Self::Broken(Upset::QueueChanged) => f.write_str("broken: its queue has changed"),
            Self::Broken(Upset::Rerun) => f.write_str("broken: a task has to run again"),
            Self::Broken(Upset::Late) => f.write_str("broken: a task could not start on time"),
        }
    }
}

impl Cluster {
    /// The jobs with hard deadlines that have no plan, or have lost theirs.
    pub fn unplanned(&self) -> Vec<JobId> {
        self.plans.upsets.keys().copied().collect()
    }

    /// `None` unless the job is live and has a hard deadline.
    pub fn promise(&self, id: JobId) -> Option<PromiseState> {
        let job = self.jobs.get(&id).filter(|job| job.view.hard && job.verdict.is_none())?;
        if let Some(upset) = self.plans.upsets.get(&id) {
            return Some(PromiseState::Broken(upset.clone()));
        }
        let booked = self.asks_of(id).filter_map(|ask| self.plans.slots.get(&ask)).flatten();
        let running = self.attempts_of(id).map(|attempt| attempt.node);
        let mut nodes = booked.map(|slot| slot.node).chain(running).map(|node| &self.fleet[node]);
        let away = nodes.find(|node| !node.state.is_in_reach());
        let parent = job.parents.keys().copied().find(|id| self.plans.upsets.contains_key(id));
        let risk = away.map(|node| PromiseState::AtRisk(node.spec.name.clone()));
        Some(risk.or(parent.map(PromiseState::Endangered)).unwrap_or(PromiseState::Kept))
    }

    fn unplan(&mut self, job: JobId, upset: Upset) {
        self.asks_of(job).for_each(|ask| _ = self.replace_slots(ask, VecDeque::new()));
        self.tidy_calendars();
        self.plans.upsets.entry(job).or_insert(upset);
        self.plans.fresh.insert(job);
        self.publish_plan(job);
    }

    /// Gives up the plans that count on the node.
    pub(super) fn unplan_node(&mut self, id: NodeId, upset: fn(Name) -> Upset) {
        let booked = self.plans.slots.iter().filter(|(_, all)| all.iter().any(|s| s.node == id));
        let running = self.fleet[id].attempts().filter_map(|id| Some(self.attempt(id)?.ask));
        let jobs = booked.map(|(ask, _)| *ask).chain(running).map(AskId::job);
        let is_hard = |job: &JobId| self.jobs.get(job).is_some_and(|job| job.view.hard);
        for job in jobs.filter(is_hard).collect::<BTreeSet<_>>() {
            self.unplan(job, upset(self.fleet[id].spec.name.clone()));
        }
    }

    /// Gives up the plans that the queue tree no longer allows, the newest first.
    pub(super) fn unplan_forbidden(&mut self) {
        if self.plans.slots.is_empty() {
            return;
        }
        // While a node is away, limits in per cent are lower than they will be.
        let is_judged =
            self.nodes().iter().all(|n| !matches!(n.state, NodeState::Unreachable { .. }));
        for ask in Vec::from_iter(self.plans.slots.keys().rev().copied()) {
            let (Some((job, stage)), Some(slots)) = (self.stage(ask), self.plans.slots.get(&ask))
            else {
                continue;
            };
            let pool = &self.fleet.pools[self.shapes[stage.shape].pool.0];
            let (charge, length) = (job.charge(stage), stage.spec.time_limit.unwrap_or(0));
            let is_over = |start| {
                is_judged && self.ledger.is_overbooked(charge.booked(start..start + length))
            };
            if slots.iter().any(|slot| !pool.admits(&self.fleet[slot.node]) || is_over(slot.start))
            {
                self.unplan(ask.job(), Upset::QueueChanged);
            }
        }
    }

    /// Call when the number of the ask's unstarted tasks may have changed, other than by a start.
    pub(super) fn review_plan(&mut self, ask: AskId) {
        let Some((_, stage)) = self.stage(ask).filter(|(job, _)| job.view.hard) else { return };
        let (unstarted, booked) =
            (stage.unstarted(), self.plans.slots.get(&ask).map_or(0, VecDeque::len));
        if unstarted == 0 && booked > 0 {
            self.replace_slots(ask, VecDeque::new());
            self.tidy_calendars();
            self.ease(None);
        } else if unstarted as usize > booked && !self.plans.upsets.contains_key(&ask.job()) {
            self.unplan(ask.job(), Upset::Rerun);
        }
    }

    /// Plans again the jobs that have just lost their plans, and those that are late for a slot.
    pub(super) fn mend_plans(&mut self) {
        let is_late = |start| start + PUNCTUALITY < self.now && self.plans.next_mending <= self.now;
        let late = self
            .plans
            .slots
            .iter()
            .filter(|(_, all)| all.front().is_some_and(|s| is_late(s.start)));
        let mut jobs = BTreeSet::from_iter(late.map(|(ask, _)| ask.job()));
        jobs.append(&mut self.plans.fresh);
        let jobs = jobs.into_iter().filter_map(|id| Some((self.jobs.get(&id)?.view.deadline?, id)));
        let jobs = BTreeSet::from_iter(jobs);
        if jobs.is_empty() {
            return;
        }
        self.plans.next_mending = self.now + PUNCTUALITY;
        let mut effort = limits::PLAN_EFFORT;
        let mut succeeds = |cluster: &mut Self, jobs| {
            let draft = Draft { jobs, commit: true, ..Draft::default() };
            cluster.plan(&draft, &mut effort).is_ok_and(|forecast| forecast.is_promised)
        };
        if jobs.len() > 1 && succeeds(self, jobs.iter().map(|(_, job)| *job).collect()) {
            return;
        }
        for (deadline, job) in jobs {
            // A node that is away may be back in time, as after a restart of the host.
            let may_wait =
                deadline > self.now && matches!(self.promise(job), Some(PromiseState::AtRisk(_)));
            if !succeeds(self, vec![job]) && !may_wait {
                self.unplan(job, Upset::Late);
            }
        }
        self.plans.fresh.clear();
    }
}
