//! Finds slots for jobs with hard deadlines. The policy chooses the order of the jobs, and each task
//! then gets the earliest slot that is free for its whole time limit.
//!
//! It works on the real calendars, and undoes its work unless the plan is to stand.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use super::{Cluster, PUNCTUALITY, Slot};
use crate::{
    AskId, AttemptId, Instant, JobId, Limit, Name, NodeId, Outcome, queue::Charge, resources::Room,
    spec::order_of,
};

/// What to plan.
#[derive(Debug, Clone, Default)]
pub struct Draft {
    /// Their slots are chosen afresh, in this order, around those of all other jobs.
    pub jobs: Vec<JobId>,
    /// Attempts that may be preempted for it, earliest listed first.
    pub victims: Vec<AttemptId>,
    /// If it is ahead, slots before it stay as they are, and no new one is sooner.
    pub not_before: Instant,
    /// Whether the plan is to stand, if it meets every deadline.
    pub commit: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Forecast {
    /// The earliest deadline that each job would meet.
    pub ends: Vec<Instant>,
    pub is_promised: bool,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum PlanError {
    #[error("job {0} has no hard deadline, or is listed twice")]
    NotHard(JobId),
    #[error("attempt {0} may not be preempted for these jobs")]
    Victim(AttemptId),
    #[error("it waits for job {0}, which has no promise of its own")]
    Parent(JobId),
    #[error("{0}")]
    Never(String),
    #[error("work with no time limit holds the room that stage {0} needs")]
    Held(Name),
    #[error("{0}")]
    Limit(Box<Limit>),
    #[error("there is too much booked work to search through")]
    TooLarge,
}

/// The search for one ask's slots.
struct Sweep {
    ask: AskId,
    charge: Charge,
    /// When a node's room next changes. With no node, it is a limit's turn.
    changes: BTreeSet<(Instant, Option<NodeId>)>,
    /// Nodes that had room when they were last looked at, and for how many tasks.
    open: BTreeMap<NodeId, u32>,
    open_total: u64,
    /// When the ask's own tasks end on each node.
    own: BTreeMap<NodeId, Vec<Instant>>,
}

impl Cluster {
    /// `effort` is how many steps it may take, and is reduced by those that it takes.
    pub fn plan(&mut self, draft: &Draft, effort: &mut u64) -> Result<Forecast, PlanError> {
        self.check_draft(draft, effort)?;
        self.review_shapes();
        // Calendars know nothing of room that preemption has promised.
        self.break_promises(|_| true);
        let asks: Vec<_> = draft.jobs.iter().flat_map(|&job| self.asks_of(job)).collect();
        let frozen_until = if draft.not_before > self.now { draft.not_before } else { 0 };
        let mut reopen = |ask: &AskId| {
            let slots = self.plans.slots.get(ask).into_iter().flatten();
            let frozen = slots.take_while(|slot| slot.start < frozen_until).cloned().collect();
            self.replace_slots(*ask, frozen)
        };
        let old: Vec<_> = asks.iter().map(&mut reopen).collect();
        let victims = self.lawful_victims(draft).into_iter();
        let victims = victims.map(|id| {
            let ask = self.attempt(id).map(|victim| victim.ask).unwrap_or_default();
            let gone_by = self.now + self.time_to_stop(ask, crate::Outcome::Preempted);
            (id, self.set_frees_at(id, |at| at.min(gone_by)))
        });
        let victims: Vec<_> = victims.collect();
        let ends = draft.jobs.iter().map(|&job| self.plan_job(job, draft.not_before, effort));
        let ends: Result<Vec<_>, _> = ends.collect();
        let is_met = |(job, end): (&JobId, &Instant)| self.jobs[job].view.deadline >= Some(*end);
        let is_promised =
            draft.commit && ends.iter().any(|ends| draft.jobs.iter().zip(ends).all(is_met));
        if !is_promised {
            asks.into_iter().zip(old).for_each(|(ask, slots)| _ = self.replace_slots(ask, slots));
        }
        for (id, before) in victims.into_iter().rev() {
            self.set_frees_at(id, |_| before);
            if is_promised && self.is_in_the_way(id) {
                self.preempt_with_gang(id);
            }
        }
        for &job in draft.jobs.iter().filter(|_| is_promised) {
            self.plans.upsets.remove(&job);
            self.begin(job);
            self.publish_plan(job);
        }
        self.tidy_calendars();
        Ok(Forecast { ends: ends?, is_promised })
    }

    fn check_draft(&self, draft: &Draft, effort: &mut u64) -> Result<(), PlanError> {
        let (mut seen, mut may_preempt) = (BTreeSet::new(), false);
        spend(effort, self.fleet.nodes.len() + draft.jobs.len() + draft.victims.len())?;
        for &id in &draft.jobs {
            let job = self.jobs.get(&id).filter(|job| job.view.hard && seen.insert(id));
            let job = job.ok_or(PlanError::NotHard(id))?;
            may_preempt |= self.ledger.queue(job.seat).settings.preempt;
            spend(effort, job.stages.iter().map(|stage| 1 + 4 * stage.unstarted() as usize).sum())?;
        }
        let is_ripe = |&id: &AttemptId| self.attempt(id).is_some_and(|victim| self.is_ripe(victim));
        let stray = draft.victims.iter().find(|id| !may_preempt || !is_ripe(id));
        stray.map_or(Ok(()), |&id| Err(PlanError::Victim(id)))
    }

    /// Those in the jobs' own queues that are no more urgent, and those that other queues have
    /// borrowed room for.
    fn lawful_victims(&self, draft: &Draft) -> Vec<AttemptId> {
        let askers = Vec::from_iter(draft.jobs.iter().map(|id| &self.jobs[id]));
        let mut held = BTreeMap::new();
        let is_lawful = |id: &AttemptId| {
            let Some((job, stage)) = self.attempt(*id).and_then(|a| self.stage(a.ask)) else {
                return false;
            };
            let queue = job.seat.queue as usize;
            if askers
                .iter()
                .any(|a| a.seat.queue == job.seat.queue && a.view.priority >= job.view.priority)
            {
                return true;
            }
            let used = held.entry(queue).or_insert(self.ledger.tallies[queue].used);
            let (each, due) = (job.charge(stage).each, self.ledger.views[queue].guarantee);
            let is_borrowed = (0..3).any(|r| each[r] > 0 && used[r] > due[r]);
            *used = std::array::from_fn(|r| used[r].saturating_sub(each[r]));
            is_borrowed
        };
        draft.victims.iter().copied().filter(is_lawful).collect()
    }

    fn is_in_the_way(&self, id: AttemptId) -> bool {
        let calendar =
            self.attempt(id).and_then(|attempt| self.fleet[attempt.node].calendar.as_ref());
        calendar.is_some_and(|c| c.line.during(self.now, Instant::MAX).any(Room::is_overdrawn))
    }

    fn preempt_with_gang(&mut self, id: AttemptId) {
        self.gang_of(id).into_iter().for_each(|member| self.stop(member, Outcome::Preempted));
    }

    /// Stages with the longest chain of work from them on go first.
    fn plan_job(
        &mut self,
        id: JobId,
        not_before: Instant,
        effort: &mut u64,
    ) -> Result<Instant, PlanError> {
        let job = &self.jobs[&id];
        let mut release = self.now.max(not_before);
        for parent in job.parents.keys().filter_map(|parent| self.jobs.get(parent)) {
            let is_promised = parent.view.hard && !self.plans.upsets.contains_key(&parent.view.id);
            let deadline = parent.view.deadline.filter(|_| is_promised);
            release = release.max(deadline.ok_or(PlanError::Parent(parent.view.id))?);
        }
        let specs: Vec<_> = job.stages.iter().map(|stage| &stage.spec).collect();
        let (mut order, mut chains) = (order_of(&specs).unwrap_or_default(), vec![0; specs.len()]);
        for &stage in order.iter().rev() {
            chains[stage] += specs[stage].time_limit.unwrap_or(0);
            specs[stage]
                .after
                .iter()
                .for_each(|&e| chains[e as usize] = chains[e as usize].max(chains[stage]));
        }
        order.sort_by_key(|&stage| Reverse(chains[stage]));
        let mut ends = vec![self.now; specs.len()];
        for index in order {
            let ask = AskId::new(id, index as u32);
            let Some((_, stage)) = self.stage(ask) else { continue };
            let from =
                stage.spec.after.iter().map(|&e| ends[e as usize]).fold(release, Instant::max);
            let running = stage.running.iter().filter_map(|&id| self.attempt(id)?.due).max();
            ends[index] = self.plan_ask(ask, from, effort)?.max(running).unwrap_or(self.now);
        }
        Ok(ends.into_iter().fold(self.now, Instant::max) + PUNCTUALITY)
    }

    /// Gives when its last slot ends, if it needs any.
    fn plan_ask(
        &mut self,
        ask: AskId,
        from: Instant,
        effort: &mut u64,
    ) -> Result<Option<Instant>, PlanError> {
        let Some((job, stage)) = self.stage(ask).filter(|(_, stage)| stage.unstarted() > 0) else {
            return Ok(None);
        };
        let shape = &self.shapes[stage.shape];
        if let Some(wait) = self.why_never(job.seat, &stage.spec, shape) {
            return Err(PlanError::Never(wait.to_string()));
        }
        let (name, length) = (stage.spec.name.clone(), stage.spec.time_limit.unwrap_or(0));
        let nodes = self.fleet.pools[shape.pool.0].nodes().map(Some);
        let mut sweep = Sweep {
            ask,
            charge: job.charge(stage),
            changes: nodes.chain([None]).map(|node| (from, node)).collect(),
            open: BTreeMap::new(),
            open_total: 0,
            own: BTreeMap::new(),
        };
        for attempt in stage.running.iter().filter_map(|&id| self.attempt(id)) {
            sweep.own.entry(attempt.node).or_default().extend(attempt.due);
        }
        let frozen = self.plans.slots.get(&ask).into_iter().flatten();
        frozen.clone().for_each(|s| sweep.own.entry(s.node).or_default().push(s.start + length));
        let mut missing = stage.unstarted() - frozen.clone().count() as u32;
        if missing == 0 {
            return Ok(frozen.last().map(|slot| slot.start + length));
        }
        self.ledger.check_running_jobs(sweep.charge).map_err(|l| PlanError::Limit(l.into()))?;
        self.open_limit_calendars(sweep.charge);
        while let Some(&(time, _)) = sweep.changes.first() {
            while let Some(&(_, node)) = sweep.changes.first().filter(|(at, _)| *at == time) {
                sweep.changes.pop_first();
                node.map_or(Ok(()), |node| {
                    self.look(&mut sweep, node, time..time + length, effort)
                })?;
            }
            missing -= self.book_slots(&mut sweep, time..time + length, missing, effort)?;
            if missing == 0 {
                return Ok(Some(time + length));
            }
            sweep.changes.extend(self.ledger.next_change(sweep.charge, time).map(|at| (at, None)));
        }
        Err(PlanError::Held(name))
    }

    fn room_during(
        &mut self,
        node: NodeId,
        time: &Span,
        effort: &mut u64,
    ) -> Result<Room, PlanError> {
        let node = self.fleet.node_mut(node);
        let mut steps = if node.calendar.is_some() { 1 } else { 1 + node.attempts.len() };
        let rooms = node.open_calendar().line.during(time.start, time.end).inspect(|_| steps += 1);
        let room = rooms.cloned().reduce(|least, room| least.overlap(&room)).unwrap_or_default();
        spend(effort, steps).map(|()| room)
    }

    /// Notes how many tasks could start on the node then, and when that could next grow.
    fn look(
        &mut self,
        sweep: &mut Sweep,
        node: NodeId,
        time: Span,
        effort: &mut u64,
    ) -> Result<(), PlanError> {
        let room = self.room_during(node, &time, effort)?;
        let own = sweep.own.entry(node).or_default();
        own.retain(|&end| end > time.start);
        let stage = self.stage(sweep.ask).map(|(_, stage)| &self.shapes[stage.shape]);
        let slots = stage.map_or(0, |shape| shape.need.slots(&room, own.len() as u32));
        let before =
            if slots > 0 { sweep.open.insert(node, slots) } else { sweep.open.remove(&node) };
        sweep.open_total = sweep.open_total + u64::from(slots) - u64::from(before.unwrap_or(0));
        let change =
            self.fleet[node].calendar.as_ref().and_then(|c| c.line.next_change(time.start));
        sweep.changes.extend(own.iter().copied().chain(change).min().map(|at| (at, Some(node))));
        Ok(())
    }

    /// Books as many of the `missing` tasks as can start then, and says how many.
    fn book_slots(
        &mut self,
        sweep: &mut Sweep,
        time: Span,
        missing: u32,
        effort: &mut u64,
    ) -> Result<u32, PlanError> {
        let (ask, members) = (sweep.ask, sweep.charge.members);
        let allowed = self.ledger.allowance(sweep.charge.booked(time.clone())).unwrap_or(0);
        spend(effort, 1)?;
        if allowed == 0 || sweep.open_total < members.into() {
            return Ok(0);
        }
        // A node's room may have shrunk since it was looked at, as later slots came into view.
        for node in Vec::from_iter(sweep.open.keys().copied()) {
            self.look(sweep, node, time.clone(), effort)?;
        }
        let Some((_, stage)) = self.stage(ask).filter(|_| sweep.open_total >= members.into())
        else {
            return Ok(0);
        };
        let (each, wanted) = (stage.spec.each.clone(), missing.min(allowed));
        // Single tasks fill the tightest nodes first, and a gang spans as few as it can.
        let mut nodes = Vec::from_iter(sweep.open.clone());
        nodes.sort_by_key(
            |&(_, slots)| if members > 1 { u32::MAX - slots.min(members) } else { slots },
        );
        let mut booked = 0;
        for (node, slots) in nodes {
            let count = slots.min(wanted - booked);
            if count == 0 {
                break;
            }
            let mut room = self.room_during(node, &time, effort)?;
            for _ in 0..count {
                let slot = Slot { node, start: time.start, gpus: room.pick_gpus(&each) };
                room.take(&each, &slot.gpus);
                self.mark(ask, &slot, 1);
                self.plans.slots.entry(ask).or_default().push_back(slot);
                sweep.own.entry(node).or_default().push(time.end);
            }
            booked += count;
            self.look(sweep, node, time.clone(), effort)?;
        }
        Ok(booked)
    }
}

type Span = std::ops::Range<Instant>;

fn spend(effort: &mut u64, steps: usize) -> Result<(), PlanError> {
    let left = effort.checked_sub(steps as u64);
    *effort = left.unwrap_or(0);
    left.map(drop).ok_or(PlanError::TooLarge)
}
