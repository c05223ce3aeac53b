//! The whole cluster at a glance, from counts that are kept up to date.

use super::Cluster;
use crate::{Amounts, Attempt, JobView, NodeState, Resources, queue::amounts};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct FleetTotals {
    /// Of the ready nodes.
    pub capacity: Amounts,
    pub ready: u32,
    pub draining: u32,
    pub unreachable: u32,
    pub lost: u32,
    pub withdrawn_gpus: u32,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Gauges {
    pub fleet: FleetTotals,
    pub used: Amounts,
    pub running_tasks: u64,
    /// Those that wait only for room.
    pub waiting_tasks: u64,
    pub running_jobs: u32,
    pub waiting_jobs: u32,
}

impl FleetTotals {
    /// Counts a node in, or with a sign of -1, out.
    pub(crate) fn count(&mut self, node: &crate::Node, sign: i32) {
        let nodes = match node.state {
            NodeState::Ready => &mut self.ready,
            NodeState::Draining => &mut self.draining,
            NodeState::Unreachable { .. } => &mut self.unreachable,
            NodeState::Lost => &mut self.lost,
        };
        *nodes = nodes.wrapping_add_signed(sign);
        if node.state.is_in_reach() {
            let withdrawn = node.spec.gpus.iter().filter(|gpu| gpu.fault.is_some()).count() as i32;
            self.withdrawn_gpus = self.withdrawn_gpus.wrapping_add_signed(sign * withdrawn);
        }
        if node.state == NodeState::Ready {
            for (total, own) in self.capacity.iter_mut().zip(amounts(&node.spec.capacity)) {
                *total = total.wrapping_add_signed(i64::from(sign) * own as i64);
            }
        }
    }
}

impl Cluster {
    pub fn gauges(&self) -> Gauges {
        let root = self.ledger.tallies[0];
        Gauges {
            fleet: self.fleet.totals,
            used: self.booked,
            running_tasks: self.attempts.len() as u64,
            waiting_tasks: self.waiting_tasks,
            running_jobs: root.running_jobs,
            waiting_jobs: root.waiting_jobs,
        }
    }

    /// Oldest first.
    pub fn attempts(&self) -> impl DoubleEndedIterator<Item = &Attempt> {
        self.attempts.values()
    }

    /// Whose the attempt is, and what it holds.
    pub fn holding(&self, attempt: &Attempt) -> Option<(&JobView, &Resources)> {
        self.stage(attempt.ask).map(|(job, stage)| (&job.view, &stage.spec.each))
    }
}
