//! Reservations, which keep a stream of small tasks from starving a large one.
//!
//! A reservation binds for one round. An ask that is reserved again in the next round keeps its
//! nodes, so that they drain and so that a round pays only for those nodes.

use std::{collections::BTreeMap, ops::ControlFlow};

use rustc_hash::FxHashMap;

use super::{Cluster, Refusal, search::Allotment, tasks::place_in_line};
use crate::{
    AskId, AttemptId, Instant, Millis, NodeId, NodeState, ShapeId,
    node::{Booking, Hold},
    pool::Order,
    resources::Room,
    units::MINUTE,
};

/// With no time limits to go by, the chosen nodes may be running something endless. They are
/// chosen afresh after this long, and then at doubling intervals, so a slow drain still ends.
const FIRST_REVIEW: Millis = MINUTE;
/// A search that found nothing is repeated once there has been a start for this many of its steps.
const STEPS_PER_START: u64 = 8;

struct Plan {
    /// How long a task may hold its room, or [`Millis::MAX`].
    length: Millis,
    /// Empty while a patient reservation holds nothing.
    nodes: Allotment,
    /// When time limits guarantee the start.
    until: Option<Instant>,
    made: Instant,
    review_at: Instant,
    search_again_at: AttemptId,
}

impl Plan {
    fn new(length: Millis, made: Instant) -> Self {
        Self {
            length,
            nodes: Allotment::new(),
            until: None,
            made,
            review_at: 0,
            search_again_at: AttemptId(0),
        }
    }
}

#[derive(Default)]
pub(super) struct Reservations {
    current: BTreeMap<AskId, Plan>,
    previous: BTreeMap<AskId, Plan>,
    held: Vec<NodeId>,
}

impl Reservations {
    /// When this round's reservations start, latest first.
    pub(super) fn start_times(&self) -> Vec<Instant> {
        let mut times: Vec<_> = self.current.values().filter_map(|plan| plan.until).collect();
        times.sort_unstable_by(|a, b| b.cmp(a));
        times.dedup();
        times
    }

    /// The ask started a task, so its next one gets a plan of its own.
    pub(super) fn fulfil(&mut self, ask: AskId) {
        self.previous.remove(&ask);
        self.current.remove(&ask);
    }

    /// Whether the ask is reserved, and if so when it can start.
    pub(super) fn start_of(&self, ask: AskId) -> Option<Option<Instant>> {
        self.current.get(&ask).map(|plan| plan.until)
    }

    pub(super) fn held(&self) -> &[NodeId] {
        &self.held
    }
}

impl Cluster {
    /// Lifts the last round's reservations, and starts what hard deadlines have booked.
    pub fn begin_round(&mut self) {
        self.review_shapes();
        self.needs_round = false;
        for node in self.reservations.held.drain(..) {
            self.fleet.node_mut(node).hold = None;
        }
        // A policy has no need to reserve in a round where nothing could pass. Its plans stand.
        if !self.reservations.current.is_empty() {
            self.reservations.previous = std::mem::take(&mut self.reservations.current);
        }
        if !self.plans.slots.is_empty() || !self.plans.fresh.is_empty() {
            self.mend_plans();
            self.start_booked();
        }
    }

    /// The asks that were reserved for when any last was, and that still wait.
    pub fn last_reserved(&self) -> Vec<AskId> {
        self.reservations.previous.keys().copied().filter(|&ask| self.pending(ask) > 0).collect()
    }

    /// For the rest of the round, refuses placements that would delay the ask's next task, or its
    /// gang. Says when it can start, if time limits tell.
    ///
    /// If they don't, a `patient` reservation holds nothing for as long as tasks older than itself
    /// are in the way regardless. The ask then waits for one more generation of tasks at most.
    pub fn reserve(&mut self, ask: AskId, patient: bool) -> Result<Option<Instant>, Refusal> {
        let (shape, ..) = self.request(ask, None)?;
        if let Some(until) = self.reservations.start_of(ask) {
            return Ok(until);
        }
        if !self.shapes[shape].holdable {
            return Err(Refusal::NoRoom);
        }
        self.allowance(ask)?;
        let limit = self
            .stage(ask)
            .and_then(|(job, stage)| Some(stage.spec.time_limit? + self.overrun(job, stage)));
        let fresh = || Plan::new(limit.unwrap_or(Millis::MAX), self.now);
        let mut plan = self.reservations.previous.remove(&ask).unwrap_or_else(fresh);
        if !self.renew(shape, &mut plan, patient) {
            let last = self.last_attempt;
            let senior =
                self.stage_mut(ask).map_or(last, |stage| *stage.senior.get_or_insert(last));
            let is_open = patient && plan.nodes.is_empty();
            self.choose_nodes(shape, &mut plan, AttemptId(if is_open { senior.0 + 1 } else { 0 }));
        }
        if plan.nodes.is_empty() && !patient {
            let is_held = !self.reservations.held.is_empty();
            return Err(if is_held { Refusal::Reserved } else { Refusal::NoRoom });
        }
        for &(node, members) in &plan.nodes {
            self.hold_node(ask, shape, node, members, plan.until);
        }
        let until = plan.until;
        self.reservations.current.insert(ask, plan);
        Ok(until)
    }

    /// When time limits would let the shape start, if nothing else started first. It holds nothing.
    pub(super) fn foresee(&mut self, shape: ShapeId) -> Option<Instant> {
        let mut plan = Plan::new(Millis::MAX, self.now);
        self.choose_nodes(shape, &mut plan, AttemptId(u64::MAX));
        plan.until
    }

    /// Brings last round's plan up to date, if it still serves.
    fn renew(&self, shape: ShapeId, plan: &mut Plan, patient: bool) -> bool {
        if plan.nodes.is_empty() {
            return patient && self.last_attempt < plan.search_again_at;
        }
        if !plan.nodes.iter().all(|&(node, _)| self.can_hold(shape, node)) {
            return false;
        }
        plan.until = self.start_time(shape, plan);
        plan.until.is_some() || self.now < plan.review_at
    }

    fn can_hold(&self, shape: ShapeId, node: NodeId) -> bool {
        let node = &self.fleet[node];
        node.state == NodeState::Ready
            && node.hold.is_none()
            && node.pools.contains(&self.shapes[shape].pool)
    }

    /// Where time limits don't tell, it counts on no attempt before `oldest` ending.
    fn choose_nodes(&mut self, shape: ShapeId, plan: &mut Plan, oldest: AttemptId) {
        let mut free_now = BTreeMap::new();
        let mut missing = self.shapes[shape].need.members();
        self.shapes[shape].search(&self.fleet, Order::EmptiestFirst, |shape, node| {
            if node.hold.is_none() {
                let slots = shape.slots(node.id, &node.free).min(missing);
                free_now.insert(node.id, slots);
                missing -= slots;
            }
            if missing == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let mut steps = 0;
        let soonest_first = self.due.iter().map(|(place, node)| (*node, *place));
        // A task that has run for a short time is likelier to end soon than an old one.
        let youngest_first =
            self.attempts.range(oldest..).rev().map(|(_, a)| (a.node, place_in_line(a)));
        plan.nodes = self
            .drain(shape, free_now.clone(), soonest_first.inspect(|_| steps += 1))
            .or_else(|| self.drain(shape, free_now, youngest_first.inspect(|_| steps += 1)))
            .unwrap_or_default();
        plan.until = self.start_time(shape, plan);
        plan.review_at = self.now + (self.now - plan.made).max(FIRST_REVIEW);
        plan.search_again_at = AttemptId(self.last_attempt.0 + steps / STEPS_PER_START);
    }

    /// Imagines `attempts` ending one by one, until the shape fits. Gives the nodes where it does.
    fn drain(
        &self,
        id: ShapeId,
        mut chosen: BTreeMap<NodeId, u32>,
        mut attempts: impl Iterator<Item = (NodeId, (Instant, AttemptId))>,
    ) -> Option<Allotment> {
        let shape = &self.shapes[id];
        let mut missing = shape.need.members() - chosen.values().sum::<u32>();
        let mut rooms: FxHashMap<NodeId, Room> = FxHashMap::default();
        while missing > 0 {
            let (node, place) = attempts.next()?;
            if !self.can_hold(id, node) {
                continue;
            }
            let room = rooms.entry(node).or_insert_with(|| self.fleet[node].free.clone());
            self.fleet[node].attempts.get(&place)?.give_to(room);
            let had = chosen.get(&node).copied().unwrap_or(0);
            let gained = shape.slots(node, room).saturating_sub(had).min(missing);
            if gained > 0 {
                chosen.insert(node, had + gained);
                missing -= gained;
            }
        }
        Some(chosen.into_iter().collect())
    }

    /// What the node's attempts with a time limit hold, and when each ends at the latest.
    fn limited(&self, node: NodeId) -> impl Iterator<Item = (Instant, &Booking)> {
        let limited =
            self.fleet[node].attempts.iter().take_while(|((due, _), _)| *due < Instant::MAX);
        limited.map(|((due, _), booking)| (self.now.max(*due), booking))
    }

    /// When time limits guarantee room on all of the plan's nodes, clear of hard deadlines' slots.
    fn start_time(&self, shape: ShapeId, Plan { nodes, length, .. }: &Plan) -> Option<Instant> {
        let mut start = (!nodes.is_empty()).then_some(self.now)?;
        for &(node, members) in nodes {
            let mut room = self.fleet[node].free.clone();
            let mut limited = self.limited(node);
            while self.shapes[shape].slots(node, &room) < members {
                let (due, booking) = limited.next()?;
                booking.give_to(&mut room);
                start = start.max(due);
            }
            if let Some(calendar) = &self.fleet[node].calendar {
                let fits = |room: &Room| self.shapes[shape].slots(node, room) >= members;
                start = calendar.line.first_stretch(start, *length, fits)?;
            }
        }
        Some(start)
    }

    fn hold_node(
        &mut self,
        ask: AskId,
        shape: ShapeId,
        node: NodeId,
        n: u32,
        until: Option<Instant>,
    ) {
        let mut spare = self.fleet[node].free.clone();
        for (_, booking) in self.limited(node).take_while(|(due, _)| Some(*due) <= until) {
            booking.give_to(&mut spare);
        }
        let each = &self.shapes[shape].need.each;
        for _ in 0..n {
            spare.take(each, &spare.pick_gpus(each));
        }
        self.fleet.node_mut(node).hold = Some(Box::new(Hold { ask, until, spare }));
        self.reservations.held.push(node);
    }
}
