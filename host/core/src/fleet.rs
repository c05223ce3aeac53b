//! All nodes, with the indexes that must follow every change to one.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Index,
    sync::Arc,
};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    Constraint, FleetTotals, Name, Node, NodeId, NodeSpec, NodeState,
    node::USER,
    packing::Mix,
    pool::{Pool, PoolId, Rank},
    resources::Room,
};

/// Past this many nodes, searching a pool is cheaper than trying each node that gained room.
const GROWTH_KEPT: usize = 256;
/// Each costs a little at every start and end.
const PLAIN_POOLS_KEPT: u32 = 4;

#[derive(Default)]
pub(crate) struct Fleet {
    pub(crate) nodes: Vec<Node>,
    pub(crate) names: BTreeMap<Name, NodeId>,
    pub(crate) totals: FleetTotals,
    pub(crate) pools: Vec<Pool>,
    pool_ids: FxHashMap<Box<[Constraint]>, PoolId>,
    plain_pools: u32,
    /// The nodes that gained room most recently, and how often any ever has.
    grown: VecDeque<NodeId>,
    pub(crate) growth: u64,
    pub(crate) mix: Mix,
    /// Some node has had GPUs.
    pub(crate) has_gpus: bool,
    /// Those whom some node has singled out. All others' asks share their shapes.
    pub(crate) named_users: FxHashSet<Name>,
}

impl Index<NodeId> for Fleet {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0 as usize]
    }
}

impl Fleet {
    pub(crate) fn get(&self, id: NodeId) -> Option<&Node> {
        self.nodes.get(id.0 as usize)
    }

    /// For changes that no index depends on.
    pub(crate) fn node_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id.0 as usize]
    }

    pub(crate) fn find(&self, name: &str) -> Option<NodeId> {
        self.names.get(name).copied()
    }

    /// Adds a node that takes no work yet.
    pub(crate) fn add(&mut self, spec: Arc<NodeSpec>) -> NodeId {
        let id = NodeId(self.nodes.len() as u32);
        self.names.insert(spec.name.clone(), id);
        self.nodes.push(Node {
            id,
            state: NodeState::Lost,
            is_drained: false,
            free: Room::empty_node(&spec),
            rank: Rank::default(),
            kind: spec.kind(),
            spec,
            attempts: Default::default(),
            hold: None,
            calendar: None,
            pace: Default::default(),
            welcome: Default::default(),
            pools: Default::default(),
            shrunk: false,
        });
        self.totals.lost += 1;
        id
    }

    pub(crate) fn set_state(&mut self, id: NodeId, state: NodeState) {
        let node = &mut self.nodes[id.0 as usize];
        for pool in std::mem::take(&mut node.pools) {
            self.pools[pool.0].ranks.remove(&node.rank);
        }
        self.totals.count(node, -1);
        (node.state, node.rank) = (state, Rank::of(node));
        self.totals.count(node, 1);
        self.has_gpus |= node.has_gpus();
        if state == NodeState::Ready {
            for (index, pool) in self.pools.iter_mut().enumerate().filter(|(_, p)| p.users > 0) {
                if pool.admits(node) {
                    enrol(node, PoolId(index), pool);
                }
            }
            self.note_growth(id);
        }
    }

    pub(crate) fn change_room(&mut self, id: NodeId, change: impl FnOnce(&mut Room)) {
        let node = &mut self.nodes[id.0 as usize];
        change(&mut node.free);
        let (before, after) = (node.rank, Rank::of(node));
        node.rank = after;
        for pool in &node.pools {
            let ranks = &mut self.pools[pool.0].ranks;
            ranks.remove(&before);
            ranks.insert(after);
        }
        // Every task takes some CPU, so the rank moves whenever the room does.
        if after > before {
            self.note_growth(id);
        }
    }

    fn note_growth(&mut self, id: NodeId) {
        if self.grown.len() == GROWTH_KEPT {
            self.grown.pop_front();
        }
        self.grown.push_back(id);
        self.growth += 1;
    }

    /// The nodes that gained room since `self.growth` had this value, unless they are too many.
    pub(crate) fn grown_since(&self, growth: u64) -> Option<impl Iterator<Item = NodeId>> {
        let first = self.grown.len().checked_sub((self.growth - growth) as usize)?;
        Some(self.grown.range(first..).copied())
    }

    pub(crate) fn acquire_pool(&mut self, constraints: &[Constraint]) -> PoolId {
        let id = self.pool_ids.get(constraints).copied().unwrap_or_else(|| {
            let mut pool = Pool { constraints: constraints.into(), ..Pool::default() };
            let id = PoolId(self.pools.iter().position(|p| p.users == 0).unwrap_or_else(|| {
                self.pools.push(Pool::default());
                self.pools.len() - 1
            }));
            // A master can list thousands of nodes.
            let lists =
                constraints.iter().map(|c| rustc_hash::FxHashSet::from_iter(c.values.split('|')));
            let lists = Vec::from_iter(constraints.iter().zip(lists));
            for node in self.nodes.iter_mut().filter(|node| node.state == NodeState::Ready) {
                if lists.iter().all(|(c, list)| node.spec.meets_by(c, |value| list.contains(value)))
                {
                    enrol(node, id, &mut pool);
                }
            }
            // Nearly every job may use all the nodes that its user may, so such pools are kept.
            let is_plain = matches!(constraints, [only] if *only.key == *USER);
            pool.users = u32::from(is_plain && self.plain_pools < PLAIN_POOLS_KEPT);
            self.plain_pools += pool.users;
            self.pools[id.0] = pool;
            self.pool_ids.insert(constraints.into(), id);
            id
        });
        self.pools[id.0].users += 1;
        id
    }

    pub(crate) fn release_pool(&mut self, id: PoolId) {
        self.pools[id.0].users -= 1;
        if self.pools[id.0].users == 0 {
            let pool = std::mem::take(&mut self.pools[id.0]);
            self.pool_ids.remove(&pool.constraints);
            for node in pool.nodes() {
                self.node_mut(node).pools.retain(|member_of| *member_of != id);
            }
        }
    }
}

fn enrol(node: &mut Node, id: PoolId, pool: &mut Pool) {
    pool.ranks.insert(node.rank);
    node.pools.push(id);
}
