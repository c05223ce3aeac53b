//! A policy's questions about room, and its orders to start tasks. Every order is checked here.

use std::ops::ControlFlow;

use super::{
    Cluster, Waits,
    search::{Claim, allot, each_task},
};
use crate::{
    AskId, AttemptId, Devices, Instant, Millis, NodeId, Resources, ShapeId, WHOLE_GPU,
    fleet::Fleet,
    job::{Job, Stage},
    pool::Order,
    shape::{Layout, Shape},
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Target {
    /// The fullest nodes that have room, which keeps large gaps for large tasks. Nodes with GPUs
    /// come last, and of those, the one where the GPUs that are left stay most usable.
    /// Those that the ask prefers come first.
    Pack,
    /// Like [`Self::Pack`], but it holds out for the nodes that the ask prefers.
    Near(Waits),
    /// The emptiest nodes.
    Spread,
    /// With no devices listed, the core picks them.
    On { node: NodeId, gpus: Vec<u32> },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum Refusal {
    NoRoom,
    /// There is room, but it is held for another ask.
    Reserved,
    /// A limit of the queue tree is in the way.
    OverLimit,
    /// There is room, but the ask is holding out for a node that it prefers.
    NotNear,
    NothingPending,
    UnknownId,
    NotAllowed,
}

impl Refusal {
    /// Whether the policy should have known better. It cannot know where there is room.
    pub fn is_mistake(self) -> bool {
        !matches!(self, Self::NoRoom | Self::Reserved | Self::OverLimit | Self::NotNear)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Started {
    pub attempt: AttemptId,
    pub node: NodeId,
}

/// A waiting shape that can start now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Opening {
    pub shape: ShapeId,
    /// Only for work that ends within this time, because the room is reserved from then on.
    pub within: Option<Millis>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Candidate {
    pub node: NodeId,
    pub free: Resources,
    pub free_millis_by_gpu: Vec<u32>,
}

/// The last time from `first` to `last` that passes, where no time passes after one that fails.
fn latest(
    first: Instant,
    last: Instant,
    mut passes: impl FnMut(Instant) -> bool,
) -> Option<Instant> {
    let (mut good, mut bad) = (passes(first).then_some(first)?, last.max(first) + 1);
    while bad - good > 1 {
        let middle = good + (bad - good) / 2;
        *(if passes(middle) { &mut good } else { &mut bad }) = middle;
    }
    Some(good)
}

impl Cluster {
    /// The waiting shapes that can start now, given this round's reservations so far.
    pub fn openings(&mut self) -> Vec<Opening> {
        let mut openings = Vec::new();
        let deadlines = self.reservations.start_times();
        let last_slot = self.plans.slots.values().filter_map(|all| Some(all.back()?.start)).max();
        for (&id, shape) in &mut self.shapes.all {
            if shape.waiting.is_empty() || !shape.holdable {
                continue;
            }
            let mut fits_until = |ends: Option<Instant>| {
                let due = ends.map_or(Instant::MAX, |ends| ends + self.settings.grace);
                let claim = Claim { ask: None, starts: self.now, ends, due, only: None };
                allot(shape, &self.fleet, claim, Order::Any, shape.need.members()).map(|_| ends)
            };
            let ends = match (fits_until(None), last_slot) {
                (Err(Refusal::Reserved), None) => {
                    deadlines.iter().find_map(|&t| fits_until(Some(t)).ok())
                }
                (Err(Refusal::Reserved), Some(last)) => {
                    let last = deadlines.iter().copied().fold(last, Instant::max);
                    latest(self.now + 1, last, |time| fits_until(Some(time)).is_ok()).map(Some)
                }
                (answer, _) => answer.ok(),
            };
            let within = ends.map(|ends| ends.map(|ends| ends.saturating_sub(self.now)));
            openings.extend(within.map(|within| Opening { shape: id, within }));
        }
        // A hash table's order depends on its past, which a restart forgets.
        openings.sort_unstable_by_key(|opening| opening.shape);
        openings
    }

    /// The ask's shape, how many of its tasks wait, and its claim.
    pub(super) fn request(
        &self,
        ask: AskId,
        expected: Option<Millis>,
    ) -> Result<(ShapeId, u32, Claim<'static>), Refusal> {
        let (job, stage) = self.stage(ask).ok_or(Refusal::UnknownId)?;
        match job.ready(stage) {
            pending if pending == 0 || self.plans.slots.contains_key(&ask) => {
                Err(Refusal::NothingPending)
            }
            pending => Ok((stage.shape, pending, self.claim(ask, (job, stage), expected))),
        }
    }

    pub(super) fn claim(
        &self,
        ask: AskId,
        (job, stage): (&Job, &Stage),
        expected: Option<Millis>,
    ) -> Claim<'static> {
        let longest = stage.spec.time_limit.map(|limit| limit + self.overrun(job, stage));
        let [ends, due] = [expected.or(stage.spec.time_limit), longest]
            .map(|time| time.map(|time| self.now.saturating_add(time)));
        Claim {
            ask: Some(ask),
            starts: self.now,
            ends,
            due: due.unwrap_or(Instant::MAX),
            only: None,
        }
    }

    /// Starts up to `at_most` tasks. A gang starts whole or not at all.
    /// `expected` stands in for the time limit when this round's reservations are checked.
    pub fn place(
        &mut self,
        ask: AskId,
        target: &Target,
        at_most: u32,
        expected: Option<Millis>,
    ) -> Result<Vec<Started>, Refusal> {
        self.relocate();
        let step = if self.is_located(ask) { at_most.min(1) } else { at_most };
        let mut started = self.place_alike(ask, target, step, expected)?;
        self.relocate();
        // A pin may name devices, or a node that the request no longer allows.
        while step < at_most
            && (started.len() as u32) < at_most
            && !matches!(target, Target::On { .. })
        {
            let Ok(next) = self.place_alike(ask, target, 1, expected) else { break };
            started.extend(next);
            self.relocate();
        }
        Ok(started)
    }

    /// For tasks that all have the shape that the ask has now.
    fn place_alike(
        &mut self,
        ask: AskId,
        target: &Target,
        at_most: u32,
        expected: Option<Millis>,
    ) -> Result<Vec<Started>, Refusal> {
        let (id, pending, claim) = self.request(ask, expected)?;
        let wanted = at_most.min(pending).min(self.allowance(ask)?);
        let (shape, fleet) = (&mut self.shapes[id], &self.fleet);
        if wanted < shape.need.members() {
            return Err(Refusal::NotAllowed);
        }
        let mut pinned = None;
        let allotment = match (target, &shape.need.layout) {
            (Target::On { node, gpus }, _) => {
                let (count, devices) = pin(shape, fleet, claim, *node, gpus)?;
                pinned = devices;
                [(*node, count.min(wanted))].into()
            }
            (Target::Pack, _) => return self.pack_all(ask, id, claim, wanted, Waits::default()),
            (Target::Near(waits), _) => return self.pack_all(ask, id, claim, wanted, *waits),
            (Target::Spread, Layout::Gang { per_node: Some(_), .. }) => {
                allot(shape, fleet, claim, Order::EmptiestFirst, wanted)?
            }
            (Target::Spread, _) => return self.spread(ask, id, claim, wanted),
        };
        Ok(each_task(allotment)
            .filter_map(|node| self.start_on(ask, id, claim, node, pinned.take()))
            .collect())
    }

    fn pack_all(
        &mut self,
        ask: AskId,
        id: ShapeId,
        claim: Claim<'_>,
        wanted: u32,
        waits: Waits,
    ) -> Result<Vec<Started>, Refusal> {
        let mut started = Vec::new();
        let mut next = Some(self.pack_near(id, claim, wanted, waits)?);
        while let Some(allotment) = next {
            let before = started.len();
            for (node, count) in allotment {
                let mut gpus = self.gpus_for_members(id, claim, node, count).into_iter();
                let mut next_gpu = || gpus.next().map(|gpu| Devices::from([gpu]));
                started.extend(
                    (0..count).filter_map(|_| self.start_on(ask, id, claim, node, next_gpu())),
                );
            }
            let missing = wanted - started.len() as u32;
            let may_go_on = self.fleet.has_gpus && missing > 0 && started.len() > before;
            next = may_go_on.then(|| self.pack_near(id, claim, missing, waits).ok()).flatten();
        }
        Ok(started)
    }

    /// Members of a gang that have one GPU each work together, so theirs are picked as a set.
    fn gpus_for_members(&self, id: ShapeId, claim: Claim<'_>, node: NodeId, count: u32) -> Devices {
        let need = &self.shapes[id].need;
        if need.each.gpu_millis != WHOLE_GPU || count < 2 {
            return Devices::new();
        }
        let all = Resources { gpu_millis: WHOLE_GPU * u64::from(count), ..need.each.clone() };
        let room = claim.room(&self.fleet[node]);
        Some(room.pick_gpus(&all)).filter(|gpus| room.offers_gpus(&all, gpus)).unwrap_or_default()
    }

    fn spread(
        &mut self,
        ask: AskId,
        id: ShapeId,
        claim: Claim<'_>,
        wanted: u32,
    ) -> Result<Vec<Started>, Refusal> {
        let all = allot(&mut self.shapes[id], &self.fleet, claim, Order::EmptiestFirst, wanted)?;
        let mut started = Vec::new();
        for _ in 0..all.iter().map(|(_, count)| count).sum() {
            let mut emptiest = None;
            self.shapes[id].search(&self.fleet, Order::EmptiestFirst, |shape, node| {
                if claim.slots(shape, node) == 0 {
                    return ControlFlow::Continue(());
                }
                emptiest = Some(node.id);
                ControlFlow::Break(())
            });
            started.extend(emptiest.and_then(|node| self.start_on(ask, id, claim, node, None)));
        }
        Ok(started)
    }

    pub(super) fn start_on(
        &mut self,
        ask: AskId,
        shape: ShapeId,
        claim: Claim<'_>,
        node: NodeId,
        pinned: Option<Devices>,
    ) -> Option<Started> {
        let gpus = self.take_room(shape, claim, node, pinned);
        self.reservations.fulfil(ask);
        Some(Started { attempt: self.start(ask, node, gpus)?, node })
    }

    /// Picks a task's devices, and takes its room out of what a reservation has to spare.
    pub(super) fn take_room(
        &mut self,
        shape: ShapeId,
        claim: Claim<'_>,
        node: NodeId,
        pinned: Option<Devices>,
    ) -> Devices {
        let each = &self.shapes[shape].need.each;
        let gpus = pinned.unwrap_or_else(|| {
            let (place, room) = (&self.fleet[node], claim.room(&self.fleet[node]));
            let cheapest = each.is_gpu_share().then(|| self.fleet.mix.loss(place, &room, each).1);
            cheapest.flatten().unwrap_or_else(|| room.pick_gpus(each))
        });
        let place = self.fleet.node_mut(node);
        if let Some(hold) = place.hold.as_mut().filter(|hold| hold.binds(claim.ask, claim.ends)) {
            hold.spare.take(each, &gpus);
        }
        gpus
    }

    /// Up to `limit` nodes where a task of the ask can start now, fullest first.
    /// Of nodes that differ only in name, it gives one.
    pub fn candidates(&mut self, ask: AskId, limit: u32) -> Vec<Candidate> {
        let mut found: Vec<Candidate> = Vec::new();
        let request = self.allowance(ask).and(self.request(ask, None));
        let Ok((shape, _, claim)) = request else { return found };
        let fleet = &self.fleet;
        self.shapes[shape].search(fleet, Order::FullestFirst, |shape, node| {
            if found.len() >= limit as usize {
                return ControlFlow::Break(());
            }
            let is_twin = found.last().map(|last| &fleet[last.node]).is_some_and(|last| {
                let (a, b) = (&last.spec, &node.spec);
                (last.kind, &last.free.gpus, last.free())
                    == (node.kind, &node.free.gpus, node.free())
                    && (&a.capacity, &a.rack, &a.labels) == (&b.capacity, &b.rack, &b.labels)
            });
            if !is_twin && claim.slots(shape, node) > 0 {
                let (free, free_millis_by_gpu) = (node.free(), node.free_millis_by_gpu());
                found.push(Candidate { node: node.id, free, free_millis_by_gpu });
            }
            ControlFlow::Continue(())
        });
        found
    }
}

/// Checks a node, and perhaps devices, that the policy chose. Gives how many tasks may go there.
fn pin(
    shape: &Shape,
    fleet: &Fleet,
    claim: Claim<'_>,
    node: NodeId,
    gpus: &[u32],
) -> Result<(u32, Option<Devices>), Refusal> {
    let node = fleet.get(node).ok_or(Refusal::UnknownId)?;
    let members = shape.need.members();
    if !node.pools.contains(&shape.pool) || (members > 1 && !gpus.is_empty()) {
        return Err(Refusal::NotAllowed);
    }
    let usable = claim.room(node);
    let slots = shape.slots(node.id, &usable);
    if slots < members {
        let is_held = shape.slots(node.id, &node.free) >= members;
        return Err(if is_held { Refusal::Reserved } else { Refusal::NoRoom });
    }
    if gpus.is_empty() {
        return Ok((slots, None));
    }
    let devices: Result<Devices, _> = gpus.iter().map(|&gpu| u16::try_from(gpu)).collect();
    let mut devices = devices.map_err(|_| Refusal::NotAllowed)?;
    devices.sort_unstable();
    let is_valid = usable.offers_gpus(&shape.need.each, &devices);
    is_valid.then_some((1, Some(devices))).ok_or(Refusal::NotAllowed)
}
