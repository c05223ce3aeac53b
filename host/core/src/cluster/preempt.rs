//! Taking room back. The policy names victims, and the core ends no more of them than it must.
//!
//! The room is **promised**: it is booked on the node and in the ledger at once, and the core starts
//! the task itself when the victims are gone, whichever policy runs by then. Promises are not
//! stored. After a restart, the victims are still leaving, and are counted on again.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow,
};

use super::{Cluster, Refusal};
use crate::{
    AskId, Attempt, AttemptId, Devices, Instant, NodeId, Outcome, ShapeId, limits, pool::Order,
    queue::Charge, resources::Room,
};

/// Room for one task, or for one gang.
pub(super) struct Promise {
    pub(super) ask: AskId,
    pub(super) places: Vec<(NodeId, Devices)>,
    waits_for: Vec<AttemptId>,
}

#[derive(Default)]
pub(super) struct Preemptions {
    pub(super) promises: Vec<Promise>,
    /// Attempts whose owners allow preemption, and that have not been told to stop, by queue.
    pub(super) marked: BTreeSet<(u32, AttemptId)>,
    /// Victims that have not ended yet.
    pub(super) leaving: BTreeSet<AttemptId>,
}

/// The cluster as it would be without some attempts.
struct Forecast {
    shape: ShapeId,
    charge: Charge,
    rooms: BTreeMap<NodeId, Room>,
    slots: u64,
    gone: BTreeSet<AttemptId>,
}

impl Cluster {
    /// Up to `limit` attempts in the queue itself that may be preempted now: newest first, and masters last.
    /// If some are too young, there is a round when the first of those is old enough.
    pub fn preemptible(&mut self, queue: &str, limit: u32) -> Vec<Attempt> {
        let Some(queue) = self.ledger.tree.position(queue) else { return Vec::new() };
        let all = (queue as u32, AttemptId(0))..=(queue as u32, AttemptId(u64::MAX));
        let attempts = self.preemptions.marked.range(all).rev();
        let (mut found, mut masters, mut next) = (Vec::new(), Vec::new(), None);
        for attempt in attempts.filter_map(|(_, id)| self.attempt(*id)) {
            match self.preemptible_from(attempt) {
                _ if found.len() >= limit as usize => break,
                None => {}
                Some(from) if from > self.now => next = Some(from),
                Some(_) if self.role(attempt.ask).is_master() => masters.push(attempt.clone()),
                Some(_) => found.push(attempt.clone()),
            }
        }
        next.into_iter().for_each(|at| self.remind(at));
        found.into_iter().chain(masters).take(limit as usize).collect()
    }

    fn preemptible_from(&self, attempt: &Attempt) -> Option<Instant> {
        let (job, stage) = self.stage(attempt.ask)?;
        let queue = &self.ledger.queue(job.seat).settings;
        let may_run_again = stage.spec.requeue_on.preempt && attempt.last_number < limits::ATTEMPTS;
        (queue.preemptible && !job.view.hard && may_run_again && attempt.stopping.is_none())
            .then_some(attempt.started + queue.min_run_time)
    }

    pub(super) fn is_ripe(&self, victim: &Attempt) -> bool {
        self.preemptible_from(victim).is_some_and(|from| from <= self.now)
    }

    /// The attempt, with any that must go when it does.
    pub(super) fn gang_of(&self, id: AttemptId) -> Vec<AttemptId> {
        let gang = self.attempt(id).and_then(|a| self.stage(a.ask)).filter(|(_, s)| s.spec.gang);
        gang.map_or(vec![id], |(_, stage)| stage.running.iter().copied().collect())
    }

    /// Ends enough of `victims`, earliest listed first, for the ask's next task or its gang to
    /// start, or else none. A gang's members go together. Gives the attempts that it ends.
    pub fn make_room(
        &mut self,
        ask: AskId,
        victims: &[AttemptId],
    ) -> Result<Vec<Attempt>, Refusal> {
        let (shape, ..) = self.request(ask, None)?;
        let (job, stage) = self.stage(ask).ok_or(Refusal::UnknownId)?;
        if !self.ledger.queue(job.seat).settings.preempt {
            return Err(Refusal::NotAllowed);
        }
        let charge = job.charge(stage);
        let groups = self.victim_groups(ask, victims)?;
        let (rooms, gone) = Default::default();
        let mut forecast = Forecast { shape, charge, rooms, slots: 0, gone };
        let taken = self.choose_victims(&mut forecast, groups);
        let is_allowed = self.ledger.allowance(charge).is_ok();
        let places = self.places(&forecast);
        let mut waits_for = Vec::from_iter(forecast.gone.iter().copied());
        self.imagine(&mut forecast, &waits_for, false);
        let taken = taken.ok_or(if is_allowed { Refusal::NoRoom } else { Refusal::OverLimit });
        if taken == Err(Refusal::OverLimit) {
            self.allowance(ask)?;
        }
        let taken = taken?;
        if self.ledger.allowance(charge).is_ok() {
            let nodes: BTreeSet<_> = places.iter().map(|(node, _)| *node).collect();
            waits_for.retain(|&id| self.attempt(id).is_some_and(|a| nodes.contains(&a.node)));
        }
        taken.iter().for_each(|&id| self.stop(id, Outcome::Preempted));
        let promise = Promise { ask, places, waits_for };
        self.begin(ask.job());
        self.reservations.fulfil(ask);
        self.book_promise(&promise, 1);
        self.preemptions.promises.push(promise);
        self.keep_promises();
        Ok(taken.into_iter().filter_map(|id| self.attempt(id).cloned()).collect())
    }

    /// Checks the victims, and adds the rest of their gangs.
    fn victim_groups(
        &self,
        ask: AskId,
        victims: &[AttemptId],
    ) -> Result<Vec<Vec<AttemptId>>, Refusal> {
        let (mut groups, mut seen) = (Vec::new(), BTreeSet::new());
        for &id in victims {
            let victim = self.attempt(id).ok_or(Refusal::UnknownId)?;
            if !self.is_ripe(victim) || victim.ask.job() == ask.job() {
                return Err(Refusal::NotAllowed);
            }
            if !seen.contains(&id) {
                let group = self.gang_of(id);
                seen.extend(group.iter().copied());
                groups.push(group);
            }
        }
        // A master is worth all of its containers, whatever the policy's order.
        let is_master = |id| self.attempt(id).is_some_and(|a| self.role(a.ask).is_master());
        groups.sort_by_key(|group: &Vec<_>| group.iter().copied().any(is_master));
        Ok(groups)
    }

    fn choose_victims(
        &mut self,
        forecast: &mut Forecast,
        groups: Vec<Vec<AttemptId>>,
    ) -> Option<Vec<AttemptId>> {
        let mut free = Vec::new();
        self.shapes[forecast.shape].search(&self.fleet, Order::EmptiestFirst, |_, node| {
            free.push(node.id);
            let is_enough = free.len() > forecast.charge.members as usize;
            if is_enough { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        free.into_iter().for_each(|node| self.change_forecast(forecast, node, |_| {}));
        let leaving = Vec::from_iter(self.preemptions.leaving.iter().copied());
        self.imagine(forecast, &leaving, true);
        let (mut groups, mut taken) = (groups.into_iter(), Vec::new());
        while !self.is_enough(forecast) {
            let mut group = groups.next()?;
            group.retain(|id| !forecast.gone.contains(id));
            self.imagine(forecast, &group, true);
            taken.push(group);
        }
        let mut needed = Vec::new();
        for group in taken.into_iter().rev() {
            self.imagine(forecast, &group, false);
            if !self.is_enough(forecast) {
                self.imagine(forecast, &group, true);
                needed.extend(group);
            }
        }
        Some(needed)
    }

    fn is_enough(&self, forecast: &Forecast) -> bool {
        forecast.slots >= forecast.charge.members.into()
            && self.ledger.allowance(forecast.charge).is_ok()
    }

    /// Takes the attempts out of the forecast and of the real ledger, or puts them back.
    fn imagine(&mut self, forecast: &mut Forecast, attempts: &[AttemptId], is_gone: bool) {
        for &id in attempts {
            let Some(attempt) = self.attempt(id) else { continue };
            let Some((job, stage)) = self.stage(attempt.ask) else { continue };
            let (change, sign): (fn(&mut Room, &_, &_), _) =
                if is_gone { (Room::give, -1) } else { (Room::take, 1) };
            let (each, gpus) = (&stage.spec.each, &attempt.gpus);
            self.change_forecast(forecast, attempt.node, |room| change(room, each, gpus));
            self.ledger.hold(job.charge(stage), sign);
            let _ = if is_gone { forecast.gone.insert(id) } else { forecast.gone.remove(&id) };
        }
    }

    fn change_forecast(&self, forecast: &mut Forecast, id: NodeId, change: impl Fn(&mut Room)) {
        let (node, shape) = (&self.fleet[id], &self.shapes[forecast.shape]);
        // A claim on the guarantee outranks other queues' reservations, but not the queue's own.
        let holder = node.hold.as_ref().and_then(|hold| self.stage(hold.ask));
        let is_taken = holder.is_some_and(|(job, stage)| {
            job.seat.queue == forecast.charge.seat.queue && stage.shape != forecast.shape
        });
        if is_taken || node.calendar.is_some() || !node.pools.contains(&shape.pool) {
            return;
        }
        let room = forecast.rooms.entry(id).or_insert_with(|| {
            forecast.slots += u64::from(shape.slots(id, &node.free));
            node.free.clone()
        });
        forecast.slots -= u64::from(shape.slots(id, room));
        change(room);
        forecast.slots += u64::from(shape.slots(id, room));
    }

    fn places(&self, forecast: &Forecast) -> Vec<(NodeId, Devices)> {
        let shape = &self.shapes[forecast.shape];
        let places = forecast.rooms.iter().flat_map(|(&node, room)| {
            let (slots, mut room) = (shape.slots(node, room), room.clone());
            (0..slots).map(move |_| {
                let gpus = room.pick_gpus(&shape.need.each);
                room.take(&shape.need.each, &gpus);
                (node, gpus)
            })
        });
        places.take(forecast.charge.members as usize).collect()
    }

    /// With a sign of -1, undoes that.
    fn book_promise(&mut self, promise: &Promise, sign: i32) {
        let Some(job) = self.jobs.get_mut(&promise.ask.job()) else { return };
        let (index, tasks) = (promise.ask.stage() as usize, sign * promise.places.len() as i32);
        self.ledger.hold(job.charge(&job.stages[index]), tasks.into());
        let stage = &mut job.stages[index];
        stage.promised = stage.promised.saturating_add_signed(tasks);
        for (node, gpus) in &promise.places {
            self.shapes[stage.shape].count_presence(*node, sign);
            self.fleet.change_room(*node, |room| room.add(-sign, &stage.spec.each, gpus));
        }
        self.touch(promise.ask);
    }

    /// Starts the tasks whose victims have all ended.
    pub(super) fn keep_promises(&mut self) {
        let leaving = &self.preemptions.leaving;
        let is_due = |promise: &mut Promise| {
            while promise.waits_for.pop_if(|id| !leaving.contains(id)).is_some() {}
            promise.waits_for.is_empty()
        };
        for mut promise in self.preemptions.promises.extract_if(.., is_due).collect::<Vec<_>>() {
            self.book_promise(&promise, -1);
            // Its limits may have shrunk meanwhile.
            let charge = self.stage(promise.ask).map(|(job, stage)| job.charge(stage));
            if charge.is_some_and(|c| self.ledger.allowance(c.booked(self.now..self.now)).is_ok()) {
                for (node, gpus) in promise.places {
                    self.start(promise.ask, node, gpus);
                }
                self.relocate();
            } else if let Some(&next) = self.preemptions.leaving.first() {
                promise.waits_for.push(next);
                self.book_promise(&promise, 1);
                self.preemptions.promises.push(promise);
            } else {
                self.ease(None);
            }
        }
    }

    /// Drops the promises that count on the node's room, or on its word that a victim has ended.
    pub(super) fn break_promises_on(&mut self, node: NodeId) {
        let there: BTreeSet<_> = self.fleet[node].attempts().collect();
        self.break_promises(|promise| {
            promise.places.iter().any(|(place, _)| *place == node)
                || promise.waits_for.iter().any(|victim| there.contains(victim))
        });
    }

    pub(super) fn break_promises(&mut self, which: impl Fn(&Promise) -> bool) {
        let broken: Vec<_> = self.preemptions.promises.extract_if(.., |p| which(p)).collect();
        for promise in broken {
            self.book_promise(&promise, -1);
            self.ease(None);
        }
    }

    /// Call when queues have changed position.
    pub(super) fn index_preemptible(&mut self) {
        let marked = self.preemptions.marked.iter().filter_map(|&(_, id)| {
            Some((self.jobs.get(&self.attempt(id)?.ask.job())?.seat.queue, id))
        });
        self.preemptions.marked = marked.collect();
    }
}
