//! Asks grouped by what they need, so that "does it fit?" is asked once for all of them.

use std::{
    collections::BTreeSet,
    ops::{ControlFlow, Index, IndexMut},
};

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{
    AskId, Constraint, Instant, Name, Node, NodeId, Resources, ShapeId, StageSpec,
    fleet::Fleet,
    node::USER,
    pool::{Order, PoolId},
    resources::Room,
};

/// How many fitting nodes a shape remembers. With more, a search of its pool ends quickly.
const FEW: usize = 8;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) enum Layout {
    Free,
    /// The cap counts one ask's own tasks, so such an ask has a shape to itself.
    Capped {
        ask: AskId,
        per_node: u32,
    },
    Gang {
        members: u32,
        per_node: Option<u32>,
    },
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Need {
    pub(crate) each: Resources,
    pub(crate) constraints: Box<[Constraint]>,
    pub(crate) prefer: Box<[Constraint]>,
    pub(crate) layout: Layout,
    /// Empty unless some node singles the user out.
    pub(crate) user: Name,
}

impl Need {
    fn of(ask: AskId, spec: &StageSpec, queue_nodes: &[Constraint], user: Name) -> Self {
        let layout = match (spec.gang && spec.tasks > 1, spec.tasks_per_node) {
            (true, per_node) => Layout::Gang { members: spec.tasks, per_node },
            (false, Some(per_node)) => Layout::Capped { ask, per_node },
            (false, None) => Layout::Free,
        };
        let constraints = spec.node_constraints().chain(queue_nodes.iter().cloned()).collect();
        Self { each: spec.each.clone(), constraints, prefer: spec.prefer.clone(), layout, user }
    }

    /// How many tasks must start together.
    pub(crate) fn members(&self) -> u32 {
        match self.layout {
            Layout::Gang { members, .. } => members,
            _ => 1,
        }
    }

    /// How many more tasks may go in `room`, on a node where the ask has `present` already.
    #[inline]
    pub(crate) fn slots(&self, room: &Room, present: u32) -> u32 {
        let fit = room.count(&self.each).min(u64::from(u32::MAX)) as u32;
        match self.layout {
            Layout::Free | Layout::Gang { per_node: None, .. } => fit,
            Layout::Capped { per_node, .. } => fit.min(per_node.saturating_sub(present)),
            Layout::Gang { per_node: Some(per_node), .. } if fit >= per_node => per_node,
            Layout::Gang { .. } => 0,
        }
    }
}

/// Every node with room for the shape is among `nodes`, or has gained room since `growth`.
/// On a full cluster this makes a search cost what changed.
struct Shortlist {
    nodes: SmallVec<NodeId, FEW>,
    growth: u64,
}

/// A stretch of time in which a shape lets room go by, in the hope of a preferred node.
#[derive(Clone, Copy)]
pub(crate) struct Skipping {
    pub(crate) since: Instant,
    pub(crate) until: Instant,
}

pub(crate) struct Shape {
    pub(crate) need: Need,
    pub(crate) pool: PoolId,
    pub(crate) preferred: Option<PoolId>,
    pub(crate) skipping: Option<Skipping>,
    /// Asks with tasks that wait only for room, oldest job first.
    pub(crate) waiting: BTreeSet<AskId>,
    /// The ready nodes could hold it if they were empty. Otherwise policies see it as blocked.
    pub(crate) holdable: bool,
    /// Running tasks by node; only a capped layout counts them.
    present: FxHashMap<NodeId, u32>,
    shortlist: Option<Shortlist>,
    users: u32,
}

impl Shape {
    #[inline]
    pub(crate) fn slots(&self, node: NodeId, room: &Room) -> u32 {
        self.need.slots(room, self.present.get(&node).copied().unwrap_or(0))
    }

    pub(crate) fn count_presence(&mut self, node: NodeId, change: i32) {
        if let Layout::Capped { .. } = self.need.layout {
            let present = self.present.entry(node).or_default();
            *present = present.saturating_add_signed(change);
        }
    }

    pub(crate) fn could_be_held(&self, fleet: &Fleet) -> bool {
        let mut missing = self.need.members();
        fleet.pools[self.pool.0].nodes().any(|node| {
            let empty = Room::empty_node(&fleet[node].spec);
            missing = missing.saturating_sub(self.need.slots(&empty, 0));
            missing == 0
        })
    }

    pub(crate) fn has_room(&mut self, fleet: &Fleet) -> bool {
        let mut has_room = false;
        self.search(fleet, Order::Any, |_, _| {
            has_room = true;
            ControlFlow::Break(())
        });
        has_room
    }

    /// Visits the nodes that have room for a task now, reservations aside, until told to stop.
    pub(crate) fn search(
        &mut self,
        fleet: &Fleet,
        order: Order,
        mut visit: impl FnMut(&Self, &Node) -> ControlFlow<()>,
    ) {
        self.update_shortlist(fleet);
        if let Some(list) = &mut self.shortlist {
            if list.nodes.is_empty() {
                return;
            }
            if order != Order::Any {
                list.nodes.sort_unstable_by_key(|&node| fleet[node].rank);
            }
            let mut nodes = list.nodes.clone();
            if order == Order::EmptiestFirst {
                nodes.reverse();
            }
            let _ = nodes.into_iter().try_for_each(|node| visit(self, &fleet[node]));
            return;
        }
        let mut nodes = SmallVec::new();
        let mut found = 0;
        let mut covering = fleet.pools[self.pool.0].covering(&self.need.each, order);
        while let Some(node) = covering.next() {
            if self.slots(node, &fleet[node].free) == 0 {
                continue;
            }
            if visit(self, &fleet[node]).is_break() {
                return;
            }
            found += 1;
            if found <= FEW {
                nodes.push(node);
            } else if order == Order::FullestUnlike {
                covering.pass_all_like(fleet[node].rank);
            }
        }
        self.shortlist = (found <= FEW).then_some(Shortlist { nodes, growth: fleet.growth });
    }

    fn update_shortlist(&mut self, fleet: &Fleet) {
        let Some(mut list) = self.shortlist.take() else { return };
        let Some(grown) = fleet.grown_since(list.growth) else { return };
        let fits = |id: NodeId| {
            fleet[id].rank.covers(&self.need.each)
                && self.slots(id, &fleet[id].free) > 0
                && fleet[id].pools.contains(&self.pool)
        };
        list.nodes.retain(|node| fits(*node));
        for node in grown {
            if fits(node) && !list.nodes.contains(&node) {
                list.nodes.push(node);
            }
        }
        list.growth = fleet.growth;
        self.shortlist = (list.nodes.len() <= 4 * FEW).then_some(list);
    }
}

#[derive(Default)]
pub(crate) struct Shapes {
    pub(crate) all: FxHashMap<ShapeId, Shape>,
    ids: FxHashMap<Need, ShapeId>,
    last_id: u64,
}

impl Shapes {
    pub(crate) fn acquire(
        &mut self,
        ask: AskId,
        spec: &StageSpec,
        queue_nodes: &[Constraint],
        user: &str,
        fleet: &mut Fleet,
    ) -> ShapeId {
        let user = fleet.named_users.get(user).cloned().unwrap_or_default();
        let id =
            *self.ids.entry(Need::of(ask, spec, queue_nodes, user)).or_insert_with_key(|need| {
                let user = Constraint { key: USER.into(), values: need.user.clone() };
                let mut shape = Shape {
                    need: need.clone(),
                    pool: fleet.acquire_pool(&[&need.constraints[..], &[user]].concat()),
                    preferred: (!need.prefer.is_empty()).then(|| fleet.acquire_pool(&need.prefer)),
                    skipping: None,
                    waiting: BTreeSet::new(),
                    holdable: false,
                    present: FxHashMap::default(),
                    shortlist: None,
                    users: 0,
                };
                shape.holdable = shape.could_be_held(fleet);
                self.last_id += 1;
                self.all.insert(ShapeId(self.last_id), shape);
                ShapeId(self.last_id)
            });
        self[id].users += 1;
        id
    }

    pub(crate) fn release(&mut self, id: ShapeId, fleet: &mut Fleet) {
        self[id].users -= 1;
        if self[id].users == 0
            && let Some(shape) = self.all.remove(&id)
        {
            self.ids.remove(&shape.need);
            [shape.pool].into_iter().chain(shape.preferred).for_each(|p| fleet.release_pool(p));
        }
    }
}

/// A stage that is not closed keeps its shape alive. Ids from outside never index this table.
impl Index<ShapeId> for Shapes {
    type Output = Shape;

    fn index(&self, id: ShapeId) -> &Shape {
        &self.all[&id]
    }
}

impl IndexMut<ShapeId> for Shapes {
    fn index_mut(&mut self, id: ShapeId) -> &mut Shape {
        self.all.get_mut(&id).unwrap_or_else(|| unreachable!("shape {id} was released"))
    }
}
