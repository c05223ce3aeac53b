//! Keeps the promises behind hard deadlines.
//!
//! Each unstarted task of such a job has a **slot**: a node, devices and a start time. Nodes and
//! limits with slots keep a calendar, and no other work starts unless its time limit fits around
//! them. The core starts the tasks itself, in their slots or sooner, whichever policy runs.
//!
//! A start always uses up the ask's earliest slot. What is left of a stored plan therefore follows
//! from the number of unstarted tasks, and a plan is written only when it is made.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{
    Cluster, Upset,
    search::{each_task, pack},
};
use crate::{
    AskId, Attempt, Devices, Effect, Instant, JobId, Millis, Node, NodeId, Outcome,
    job::{Job, Stage},
    queue::Charge,
    resources::Room,
    shape::Layout,
    units::SECOND,
};

/// How late a task may start before its job is planned again. Each plan has this much to spare.
pub const PUNCTUALITY: Millis = SECOND;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Slot {
    pub node: NodeId,
    pub start: Instant,
    pub gpus: Devices,
}

#[derive(Default)]
pub(super) struct Plans {
    /// Earliest first, and one for each unstarted task.
    pub(super) slots: BTreeMap<AskId, VecDeque<Slot>>,
    /// Jobs with hard deadlines and no plan.
    pub(super) upsets: BTreeMap<JobId, Upset>,
    /// Those of them that the core has yet to try to plan again.
    pub(super) fresh: BTreeSet<JobId>,
    /// When jobs that are late for their slots are next looked at, if no node comes or goes.
    pub(super) next_mending: Instant,
}

impl Cluster {
    /// The time between TERM and KILL. Slots follow each other closely, so their tasks get little.
    pub fn grace(&self, ask: AskId) -> Millis {
        let Some((job, stage)) = self.stage(ask) else { return self.settings.grace };
        let grace = stage.spec.pacing().grace.unwrap_or(self.settings.grace);
        grace.min(if job.view.hard { PUNCTUALITY / 2 } else { Millis::MAX })
    }

    /// The time between the warning and TERM, for a task that is to run again and asked for one.
    pub fn notice(&self, ask: AskId, cause: Outcome) -> Option<Millis> {
        let (job, stage) =
            self.stage(ask).filter(|(job, _)| !job.view.hard && !job.is_cancelled())?;
        let lead = stage
            .spec
            .pacing()
            .warning
            .filter(|_| matches!(cause, Outcome::Preempted | Outcome::Requeued))?;
        Some(lead.min(self.ledger.queue(job.seat).settings.max_grace))
    }

    /// For the warning of its time limit, if it asked for one.
    pub fn time_to_warning(&self, attempt: &Attempt) -> Option<Millis> {
        let due = attempt.due?;
        Some(due.saturating_sub(self.now + self.stage(attempt.ask)?.1.spec.pacing().warning?))
    }

    pub(super) fn time_to_stop(&self, ask: AskId, cause: Outcome) -> Millis {
        self.notice(ask, cause).unwrap_or(0) + self.grace(ask)
    }

    /// How long past its time limit calendars take a task of the stage to stay.
    pub(super) fn overrun(&self, job: &Job, stage: &Stage) -> Millis {
        if job.view.hard { 0 } else { stage.spec.pacing().grace.unwrap_or(self.settings.grace) }
    }

    /// When its time limit makes sure that it is gone, or [`Instant::MAX`].
    pub(super) fn gone_by(&self, attempt: &Attempt) -> Instant {
        let overrun = || self.stage(attempt.ask).map_or(0, |(job, stage)| self.overrun(job, stage));
        attempt.due.map_or(Instant::MAX, |due| due + overrun())
    }

    /// Books the slot, or with a sign of -1, frees it.
    pub(super) fn mark(&mut self, ask: AskId, slot: &Slot, sign: i32) {
        let Some(job) = self.jobs.get(&ask.job()) else { return };
        let stage = &job.stages[ask.stage() as usize];
        let (charge, each) = (job.charge(stage), stage.spec.each.clone());
        let until = slot.start + stage.spec.time_limit.unwrap_or(0);
        self.open_limit_calendars(charge);
        self.ledger.mark(charge, (slot.start, until), sign, true);
        let calendar = self.fleet.node_mut(slot.node).open_calendar();
        calendar.line.change(slot.start, until, |room| room.add(-sign, &each, &slot.gpus));
        calendar.slots = calendar.slots.saturating_add_signed(sign);
    }

    pub(super) fn open_limit_calendars(&mut self, charge: Charge) {
        if self.ledger.has_calendars(charge) {
            return;
        }
        let running = self.attempts.values().filter_map(|attempt| {
            let job = self.jobs.get(&attempt.ask.job())?;
            Some((job.charge(&job.stages[attempt.ask.stage() as usize]), self.gone_by(attempt)))
        });
        self.ledger.open_calendars(charge, &Vec::from_iter(running));
    }

    /// Drops the calendars that have no slots, and the past from the rest.
    pub(super) fn tidy_calendars(&mut self) {
        for node in &mut self.fleet.nodes {
            node.calendar.take_if(|calendar| calendar.slots == 0);
            node.calendar.iter_mut().for_each(|calendar| calendar.line.forget_before(self.now));
        }
        self.ledger.tidy_calendars(self.now);
    }

    /// Enters a running attempt in the calendars of its limits, or with a sign of -1, takes it out.
    pub(super) fn mark_running(&mut self, charge: Charge, attempt: &Attempt, sign: i32) {
        self.ledger.mark(charge, (0, self.gone_by(attempt)), sign, false);
    }

    /// Gives the slots that it had.
    pub(super) fn replace_slots(&mut self, ask: AskId, slots: VecDeque<Slot>) -> VecDeque<Slot> {
        let old = self.plans.slots.remove(&ask).unwrap_or_default();
        old.iter().for_each(|slot| self.mark(ask, slot, -1));
        slots.iter().for_each(|slot| self.mark(ask, slot, 1));
        self.plans.slots.extend((!slots.is_empty()).then_some((ask, slots)));
        old
    }

    /// Stores the job's slots as they now are, and tells policies.
    pub(super) fn publish_plan(&mut self, job: JobId) {
        for ask in self.asks_of(job) {
            let slots = self.plans.slots.get(&ask).into_iter().flatten().cloned().collect();
            self.effects.push(Effect::Planned { ask, slots });
            self.touch(ask);
        }
        self.ease(None);
        self.needs_round = true;
    }

    /// Starts the booked tasks that are due, and then those that can start early.
    pub(super) fn start_booked(&mut self) {
        let firsts =
            self.plans.slots.iter().filter_map(|(ask, all)| Some((all.front()?.start, *ask)));
        let mut firsts: Vec<_> = firsts.collect();
        firsts.sort_unstable();
        let before = self.last_attempt;
        for is_early in [false, true] {
            firsts.iter().for_each(|&(_, ask)| while self.start_next(ask, is_early).is_some() {});
        }
        if self.last_attempt != before {
            self.tidy_calendars();
            self.ease(None);
            // Policies have not heard of these starts, or of the limits that have eased.
            self.needs_round = true;
        }
        let starts = self.plans.slots.values().filter_map(|slots| Some(slots.front()?.start));
        let late_at = |at: Instant| (at + PUNCTUALITY + 1).max(self.plans.next_mending);
        let next = starts.map(|at| if at > self.now { at } else { late_at(at) }).min();
        next.into_iter().for_each(|at| self.remind(at));
    }

    /// Starts the ask's next task or its gang: in its own slot, or else wherever it harms no other.
    fn start_next(&mut self, ask: AskId, is_early: bool) -> Option<()> {
        let (job, stage) = self.stage(ask).filter(|(job, stage)| job.ready(stage) > 0)?;
        let (shape, charge) = (stage.shape, job.charge(stage));
        let claim = self.claim(ask, (job, stage), None);
        let slots = self.plans.slots.get(&ask)?.iter().take(charge.members as usize);
        let slots: Vec<_> = slots.cloned().collect();
        let own = slots.first().filter(|slot| is_early || slot.start <= self.now)?.node;
        if !is_early {
            self.ledger.allowance(charge.booked(self.now..self.now)).ok()?;
            self.are_free(ask, &slots).then_some(())?;
        }
        if is_early && !self.shapes[shape].has_room(&self.fleet) {
            return None;
        }
        slots.iter().for_each(|slot| self.mark(ask, slot, -1));
        let mut places =
            Vec::from_iter(slots.iter().map(|slot| (slot.node, Some(slot.gpus.clone()))));
        if is_early {
            // Elsewhere it could use up the cap that one of its later slots needs.
            let is_capped = matches!(self.shapes[shape].need.layout, Layout::Capped { .. });
            let only = |node: &Node| !is_capped || node.id == own;
            let times = [self.now..self.now, self.now..claim.due];
            let is_allowed =
                times.into_iter().all(|t| self.ledger.allowance(charge.booked(t)).is_ok());
            let anywhere = claim.only(&only);
            let found = pack(&mut self.shapes[shape], &self.fleet, anywhere, charge.members);
            let Some(allotment) = found.ok().filter(|_| is_allowed) else {
                slots.iter().for_each(|slot| self.mark(ask, slot, 1));
                return None;
            };
            places = each_task(allotment).map(|node| (node, None)).collect();
        }
        let left = self.plans.slots.get_mut(&ask)?;
        left.drain(..slots.len());
        if left.is_empty() {
            self.plans.slots.remove(&ask);
        }
        places
            .into_iter()
            .for_each(|(node, gpus)| _ = self.start_on(ask, shape, claim, node, gpus));
        Some(())
    }

    /// Whether the slots' nodes really have the room, as they may not if a task has overrun.
    fn are_free(&self, ask: AskId, slots: &[Slot]) -> bool {
        let Some((_, stage)) = self.stage(ask) else { return false };
        let (shape, mut rooms) = (&self.shapes[stage.shape], BTreeMap::<NodeId, Room>::new());
        slots.iter().all(|slot| {
            let (node, each) = (&self.fleet[slot.node], &stage.spec.each);
            let room = rooms.entry(slot.node).or_insert_with(|| node.free.clone());
            let fits = room.count(each) > 0 && room.offers_gpus(each, &slot.gpus);
            room.take(each, &slot.gpus);
            fits && node.pools.contains(&shape.pool) && shape.slots(node.id, &node.free) > 0
        })
    }
}
