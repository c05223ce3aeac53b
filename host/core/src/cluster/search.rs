//! Finds nodes with room for a shape, around reservations and slots. It changes nothing.

use std::{borrow::Cow, ops::ControlFlow};

use smallvec::SmallVec;

use super::Refusal;
use crate::{
    AskId, Instant, Node, NodeId,
    fleet::Fleet,
    pool::Order,
    resources::Room,
    shape::{Layout, Shape},
};

/// Weighing more nodes than these packs GPUs no better.
const NODES_WEIGHED: usize = 8;

/// How many tasks go on which node.
pub(super) type Allotment = SmallVec<(NodeId, u32), 2>;

/// A node for each task.
pub(super) fn each_task(allotment: Allotment) -> impl Iterator<Item = NodeId> {
    allotment.into_iter().flat_map(|(node, count)| (0..count).map(move |_| node))
}

/// Work to place, as reservations and slots see it.
#[derive(Clone, Copy)]
pub(super) struct Claim<'a> {
    pub(super) ask: Option<AskId>,
    pub(super) starts: Instant,
    /// When it is expected to end. That is good enough for a reservation.
    pub(super) ends: Option<Instant>,
    /// When it is sure to be gone, or [`Instant::MAX`].
    pub(super) due: Instant,
    /// Narrows the choice of nodes.
    pub(super) only: Option<&'a dyn Fn(&Node) -> bool>,
}

impl Claim<'_> {
    /// One that its ask's own reservation binds too.
    pub(super) fn of_nobody(self) -> Self {
        Self { ask: None, ..self }
    }

    pub(super) fn only(self, nodes: &dyn Fn(&Node) -> bool) -> Claim<'_> {
        Claim {
            only: Some(nodes),
            ask: self.ask,
            starts: self.starts,
            ends: self.ends,
            due: self.due,
        }
    }

    /// The room that it may use on the node.
    pub(super) fn room(self, node: &Node) -> Cow<'_, Room> {
        let hold = node.hold.as_deref().filter(|hold| hold.binds(self.ask, self.ends));
        let future = node.calendar.iter().flat_map(|c| c.line.during(self.starts, self.due));
        let bounds = hold.map(|hold| &hold.spare).into_iter().chain(future);
        bounds.fold(Cow::Borrowed(&node.free), |room, bound| Cow::Owned(room.overlap(bound)))
    }

    /// How many of its tasks may start on the node.
    pub(super) fn slots(self, shape: &Shape, node: &Node) -> u32 {
        match self.only {
            Some(only) if !only(node) => 0,
            _ if !node.is_spoken_for() => shape.slots(node.id, &node.free),
            _ => shape.slots(node.id, &self.room(node)),
        }
    }
}

/// Finds room for up to `wanted` tasks, and at least a whole gang.
pub(super) fn allot(
    shape: &mut Shape,
    fleet: &Fleet,
    claim: Claim<'_>,
    order: Order,
    wanted: u32,
) -> Result<Allotment, Refusal> {
    let mut allotment = Allotment::new();
    let (mut missing, mut free) = (wanted, 0_u32);
    shape.search(fleet, order, |shape, node| {
        let slots = claim.slots(shape, node);
        let is_held = node.is_spoken_for();
        free = free.saturating_add(if is_held { shape.slots(node.id, &node.free) } else { slots });
        if slots > 0 {
            allotment.push((node.id, slots.min(missing)));
            missing -= slots.min(missing);
        }
        if missing == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    match shape.need.members() {
        members if wanted - missing >= members => Ok(allotment),
        members if free >= members => Err(Refusal::Reserved),
        _ => Err(Refusal::NoRoom),
    }
}

/// The fullest nodes. On nodes with GPUs it places just one task, where that costs least, so the
/// caller must ask again for the next.
pub(super) fn pack(
    shape: &mut Shape,
    fleet: &Fleet,
    claim: Claim<'_>,
    wanted: u32,
) -> Result<Allotment, Refusal> {
    if let Layout::Gang { .. } = shape.need.layout {
        let is_plain = |node: &Node| !node.has_gpus() && claim.only.is_none_or(|only| only(node));
        let plain = (fleet.has_gpus && shape.need.each.gpu_millis == 0)
            .then(|| pack_gang(shape, fleet, claim.only(&is_plain)).ok());
        return plain.flatten().map_or_else(|| pack_gang(shape, fleet, claim), Ok);
    }
    let mut allotment =
        allot(shape, fleet, claim, Order::FullestFirst, if fleet.has_gpus { 1 } else { wanted })?;
    if fleet.has_gpus {
        let node = &fleet[allotment[0].0];
        allotment[0] = match node.has_gpus() {
            true => (cheapest(shape, fleet, claim, node), 1),
            false => (node.id, claim.slots(shape, node).min(wanted)),
        };
    }
    Ok(allotment)
}

/// Of the first few unlike nodes that have room, the one whose GPUs lose least.
fn cheapest<'f>(shape: &mut Shape, fleet: &'f Fleet, claim: Claim<'_>, first: &'f Node) -> NodeId {
    let mut found = SmallVec::<&Node, NODES_WEIGHED>::from([first]);
    shape.search(fleet, Order::FullestUnlike, |shape, node| {
        let is_new = found.iter().all(|other| !other.rank.is_level_with(node.rank));
        if is_new && claim.slots(shape, node) > 0 {
            found.push(&fleet[node.id]);
        }
        if found.len() == NODES_WEIGHED {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    });
    if let [only] = found[..] {
        return only.id;
    }
    let loss = |node: &Node| fleet.mix.loss(node, &claim.room(node), &shape.need.each).0;
    let losses = found.into_iter().map(|node| (loss(node), node.id));
    losses.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(first.id, |(_, node)| node)
}

/// The fullest node that holds it all, or else as few as possible.
fn pack_gang(shape: &mut Shape, fleet: &Fleet, claim: Claim<'_>) -> Result<Allotment, Refusal> {
    let Layout::Gang { members, per_node: None } = shape.need.layout else {
        return allot(shape, fleet, claim, Order::FullestFirst, shape.need.members());
    };
    let mut allotment = allot(shape, fleet, claim, Order::EmptiestFirst, members)?;
    if allotment.len() == 1 {
        shape.search(fleet, Order::FullestFirst, |shape, node| {
            if claim.slots(shape, node) < members {
                return ControlFlow::Continue(());
            }
            allotment[0].0 = node.id;
            ControlFlow::Break(())
        });
    }
    Ok(allotment)
}
