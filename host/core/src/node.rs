//! A machine that runs tasks.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc};

use smallvec::SmallVec;

use crate::{
    AskId, AttemptId, Constraint, Devices, Instant, Labels, Name, NodeId, Resources, SpecError,
    WHOLE_GPU, limits,
    pool::{PoolId, Rank},
    resources::Room,
    spec::{check_pairs, check_resources},
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeSpec {
    pub name: Name,
    pub rack: Name,
    pub labels: Labels,
    pub capacity: Resources,
}

impl NodeSpec {
    pub fn check(&self) -> Result<(), SpecError> {
        SpecError::count("length of a node's name", self.name.len(), 1, limits::TEXT)?;
        SpecError::count("length of a rack's name", self.rack.len(), 0, limits::TEXT)?;
        check_pairs("labels", self.labels.iter().map(|(key, value)| (&**key, &**value)))?;
        check_resources(&self.capacity)
    }

    pub(crate) fn meets(&self, constraint: &Constraint) -> bool {
        let value = match &*constraint.key {
            "node" => Some(&self.name),
            "rack" => Some(&self.rack),
            key => self.labels.iter().find(|(k, _)| **k == *key).map(|(_, value)| value),
        };
        value.is_some_and(|value| constraint.values.split('|').any(|wanted| *wanted == **value))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum NodeState {
    Ready,
    /// Takes no new work. Its tasks are presumed to run on.
    Unreachable {
        since: Instant,
    },
    /// Silent for so long that its tasks were given up.
    Lost,
}

/// A reservation's claim on one node, for one round.
pub(crate) struct Hold {
    pub(crate) ask: AskId,
    /// Work that ends by then is no obstacle.
    pub(crate) until: Option<Instant>,
    /// What is left over for other work.
    pub(crate) spare: Room,
}

impl Hold {
    pub(crate) fn binds(&self, ask: Option<AskId>, ends: Option<Instant>) -> bool {
        let in_time = ends.zip(self.until).is_some_and(|(ends, until)| ends <= until);
        ask != Some(self.ask) && !in_time
    }
}

/// What an attempt holds. It is kept with the node, so that planning needs no look-ups.
pub(crate) struct Booking {
    pub(crate) each: Resources,
    pub(crate) gpus: Devices,
}

impl Booking {
    pub(crate) fn give_to(&self, room: &mut Room) {
        room.give(&self.each, &self.gpus);
    }
}

pub struct Node {
    pub(crate) id: NodeId,
    pub(crate) spec: Arc<NodeSpec>,
    pub(crate) state: NodeState,
    pub(crate) free: Room,
    /// Its place in its pools, while it is in any.
    pub(crate) rank: Rank,
    /// Sorted by when their time limits run out, with the unlimited ones last.
    pub(crate) attempts: BTreeMap<(Instant, AttemptId), Booking>,
    pub(crate) hold: Option<Box<Hold>>,
    pub(crate) pools: SmallVec<[PoolId; 4]>,
    /// It came back too small for its running tasks, the one lawful way to be overdrawn.
    pub(crate) shrunk: bool,
}

impl Node {
    pub fn id(&self) -> NodeId {
        self.id
    }

    pub fn spec(&self) -> &NodeSpec {
        &self.spec
    }

    pub fn state(&self) -> NodeState {
        self.state
    }

    pub fn free(&self) -> Resources {
        self.free.total()
    }

    pub fn free_millis_by_gpu(&self) -> Vec<u32> {
        let count = (self.spec.capacity.gpu_millis / WHOLE_GPU) as usize;
        self.free.gpus.iter().take(count).map(|&free| free.max(0) as u32).collect()
    }

    pub fn attempts(&self) -> impl ExactSizeIterator<Item = AttemptId> {
        self.attempts.keys().map(|&(_, attempt)| attempt)
    }

    /// The room that `ask` may use for work that `ends` then, given any reservation here.
    pub(crate) fn usable(&self, ask: Option<AskId>, ends: Option<Instant>) -> Cow<'_, Room> {
        match self.hold.as_deref().filter(|hold| hold.binds(ask, ends)) {
            Some(hold) => Cow::Owned(self.free.overlap(&hold.spare)),
            None => Cow::Borrowed(&self.free),
        }
    }
}
