//! Nodes joining, falling silent and being given up.

use std::{collections::BTreeSet, sync::Arc};

use super::{Cluster, Upset};
use crate::{
    Event, Exit, Name, NodeId, NodeSpec, NodeState, Report, Resources, SpecError, StageSpec,
    WHOLE_GPU, limits, resources::Room,
};

impl Cluster {
    /// Adds the node, or updates the one of that name, which keeps its running tasks.
    /// It is unreachable until [`Self::node_ready`].
    pub fn describe_node(&mut self, spec: NodeSpec) -> Result<NodeId, SpecError> {
        spec.check()?;
        spec.users.named().into_iter().for_each(|user| self.single_out(user));
        let spec = Arc::new(spec);
        let id = self.fleet.find(&spec.name).unwrap_or_else(|| self.fleet.add(spec.clone()));
        self.set_node_state(id, NodeState::Unreachable { since: self.now });
        if self.fleet[id].spec != spec {
            self.unplan_node(id, Upset::NodeChanged);
        }
        let free = self.room_left(id, &spec);
        let node = self.fleet.node_mut(id);
        (node.kind, node.welcome) = (spec.kind(), Default::default());
        (node.shrunk, node.free, node.spec) = (free.is_overdrawn(), free, spec);
        Ok(id)
    }

    /// Gives the user's asks shapes of their own, from now on.
    fn single_out(&mut self, user: &Name) {
        if !self.fleet.named_users.insert(user.clone()) {
            return;
        }
        let jobs = self.job_order.iter().copied().filter(|&job| self.owner(job) == Some(user));
        let jobs: BTreeSet<_> = jobs.collect();
        self.break_promises(|promise| jobs.contains(&promise.ask.job()));
        for job in jobs {
            self.reshape(job);
            self.job_changed(job);
        }
    }

    /// Gives each stage that asks only for GPU memory the share that this is of the smallest GPU that
    /// has enough. Queues count shares, so the share must not depend on where the task lands.
    pub fn size_gpu_shares(&self, stages: &mut [StageSpec]) {
        for each in stages.iter_mut().filter(|s| !s.without_gpus).map(|stage| &mut stage.each) {
            if each.gpu_millis == 0 && (1..=limits::MEMORY_MIB).contains(&each.gpu_memory_mib) {
                let whole = Resources { gpu_millis: WHOLE_GPU, ..each.clone() };
                let nodes = self.nodes().iter().filter(|node| node.state != NodeState::Lost);
                let gpus = nodes.flat_map(|node| node.spec.gpus.iter());
                let smallest =
                    gpus.filter(|gpu| gpu.suits(&whole, true)).map(|gpu| gpu.memory_mib).min();
                let share = smallest.map(|size| (each.gpu_memory_mib * WHOLE_GPU).div_ceil(size));
                each.gpu_millis = share.unwrap_or(WHOLE_GPU);
            }
        }
    }

    /// What a node of this size has left, beside the tasks that run on `id`.
    pub(super) fn room_left(&self, id: NodeId, spec: &NodeSpec) -> Room {
        let mut room = Room::empty_node(spec);
        for attempt in self.fleet[id].attempts().filter_map(|attempt| self.attempt(attempt)) {
            if let Some((_, stage)) = self.stage(attempt.ask) {
                room.take(&stage.spec.each, &attempt.gpus);
            }
        }
        room
    }

    /// The node is in reach, and takes work unless it is drained.
    pub fn node_ready(&mut self, id: NodeId) {
        let Some(node) = self.node(id) else { return };
        let state = if node.is_drained { NodeState::Draining } else { NodeState::Ready };
        if node.state != state {
            self.set_node_state(id, state);
        }
    }

    /// A drained node takes no new work, and its tasks run on.
    pub fn set_drained(&mut self, id: NodeId, is_drained: bool) {
        let Some(state) = self.node(id).map(|node| node.state) else { return };
        self.fleet.node_mut(id).is_drained = is_drained;
        if is_drained {
            self.unplan_node(id, Upset::NodeDrained);
        }
        if state.is_in_reach() {
            self.node_ready(id);
        }
    }

    /// The node takes no new work, and is lost unless it is back in time.
    pub fn node_unreachable(&mut self, id: NodeId) {
        if self.node(id).is_some_and(|node| node.state.is_in_reach()) {
            self.set_node_state(id, NodeState::Unreachable { since: self.now });
            Vec::from_iter(self.fleet[id].attempts())
                .into_iter()
                .for_each(|a| self.drop_absent_loser(a));
        }
    }

    /// Gives up the node and every task on it.
    pub fn lose_node(&mut self, id: NodeId, cause: &str) {
        let Some(node) = self.node(id) else { return };
        let attempts: Vec<_> = node.attempts().collect();
        self.unplan_node(id, Upset::NodeLost);
        self.set_node_state(id, NodeState::Lost);
        for attempt in attempts {
            self.attempt_ended(attempt, Report::new(Exit::Lost(cause.into())));
        }
    }

    fn set_node_state(&mut self, id: NodeId, state: NodeState) {
        let patience = self.settings.node_lost_after;
        match self.fleet[id].state {
            NodeState::Ready => {
                self.break_promises_on(id);
                self.tell(Event::NodeRemoved(id));
            }
            NodeState::Draining => self.break_promises_on(id),
            NodeState::Unreachable { since } => _ = self.silent.remove(&(since + patience, id)),
            NodeState::Lost => {}
        }
        match state {
            NodeState::Ready => self.tell(Event::NodeChanged(id, self.fleet[id].spec.clone())),
            NodeState::Unreachable { since } => _ = self.silent.insert((since + patience, id)),
            NodeState::Draining | NodeState::Lost => {}
        }
        self.fleet.set_state(id, state);
        self.changed_nodes.insert(id);
        self.plans.next_mending = 0;
        self.fleet_changed = true;
        self.needs_round = true;
    }

    /// Works out again what depends on the ready nodes, once for a whole batch of changes.
    pub(super) fn review_shapes(&mut self) {
        if !std::mem::take(&mut self.fleet_changed) && !self.told_queues.is_empty() {
            return;
        }
        self.review_queues();
        let mut affected = Vec::new();
        for shape in self.shapes.all.values_mut() {
            let holdable = shape.could_be_held(&self.fleet);
            if std::mem::replace(&mut shape.holdable, holdable) != holdable {
                affected.extend(&shape.waiting);
            }
        }
        affected.sort_unstable();
        affected.into_iter().for_each(|ask| self.touch(ask));
        self.applications.clone().into_iter().for_each(|job| _ = self.rank_requests(job));
    }
}
