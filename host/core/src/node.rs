//! A machine that runs tasks.

use std::{cell::Cell, collections::BTreeMap, hash::BuildHasher, sync::Arc};

use rustc_hash::FxBuildHasher;
use smallvec::SmallVec;

use crate::{
    AskId, AttemptId, Constraint, Devices, GPU_MODEL, Gpu, Instant, Labels, Name, NodeId, Pace,
    Resources, SpecError, WHOLE_GPU,
    gpu::is_model,
    limits,
    pool::{PoolId, Rank},
    resources::Room,
    spec::{check_pairs, check_resources},
    timeline::{Calendar, Timeline},
    units,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct NodeSpec {
    pub name: Name,
    pub rack: Name,
    pub labels: Labels,
    /// Its GPUs count only if they are sound.
    pub capacity: Resources,
    /// Empty if they are all alike, sound, and known only by their number.
    pub gpus: Arc<[Gpu]>,
    pub users: Users,
}

/// Whose jobs a node runs.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Users {
    #[default]
    All,
    AllBut(Name),
    Only(Name),
}

impl Users {
    pub(crate) fn named(&self) -> Option<&Name> {
        match self {
            Self::All => None,
            Self::AllBut(user) | Self::Only(user) => Some(user),
        }
    }

    pub(crate) fn include(&self, user: &str) -> bool {
        match self {
            Self::All => true,
            Self::AllBut(other) => **other != *user,
            Self::Only(only) => **only == *user,
        }
    }
}

/// The key of the constraint that a job's user puts on its nodes. No label can have it.
pub(crate) const USER: &str = "";
/// The keys of constraints on a list of nodes and racks, in which each rack has this mark before it.
pub(crate) const ONE_OF: &str = "one of";
pub(crate) const NONE_OF: &str = "none of";
pub(crate) const RACK_MARK: char = '/';

impl NodeSpec {
    pub fn check(&self) -> Result<(), SpecError> {
        SpecError::count("length of a node's name", self.name.len(), 1, limits::TEXT)?;
        SpecError::count("length of a rack's name", self.rack.len(), 0, limits::TEXT)?;
        if let Some(user) = self.users.named() {
            SpecError::count("length of a user's name", user.len(), 1, limits::TEXT)?;
        }
        check_pairs("labels", self.labels.iter().map(|(key, value)| (&**key, &**value)))?;
        SpecError::count("GPUs described", self.gpus.len(), 0, limits::GPUS_DESCRIBED)?;
        for gpu in self.gpus.iter() {
            let texts = [&gpu.id, &gpu.model].into_iter().chain(&gpu.fault);
            let longest = texts.map(|text| text.len()).max().unwrap_or(0);
            SpecError::count("length of a GPU's id, model or fault", longest, 1, limits::TEXT)?;
            SpecError::count("links of a GPU", gpu.links.len(), 0, self.gpus.len())?;
            SpecError::range("GPU memory", gpu.memory_mib, (0, limits::MEMORY_MIB), units::size)?;
        }
        check_resources(&self.capacity)
    }

    /// A hash of all that packing judges a node with GPUs by. It is 0 for any other.
    pub(crate) fn kind(&self) -> u32 {
        let gpus = Vec::from_iter(self.gpus.iter().map(|gpu| (&gpu.model, gpu.memory_mib)));
        let hash = FxBuildHasher.hash_one((&self.capacity, &self.labels, gpus)) as u32;
        if self.capacity.gpu_millis == 0 { 0 } else { hash }
    }

    /// Its rack, as a master names it.
    pub(crate) fn rack_place(&self) -> String {
        format!("{RACK_MARK}{}", self.rack)
    }

    pub(crate) fn meets(&self, constraint: &Constraint) -> bool {
        self.meets_by(constraint, |value| constraint.values.split('|').any(|one| one == value))
    }

    /// `is_listed` says whether the constraint has that value.
    pub(crate) fn meets_by(
        &self,
        constraint: &Constraint,
        is_listed: impl Fn(&str) -> bool,
    ) -> bool {
        let is_named = || is_listed(&self.name) || is_listed(&self.rack_place());
        let value = match &*constraint.key {
            USER => return self.users.include(&constraint.values),
            ONE_OF => return is_named(),
            NONE_OF => return !is_named(),
            "node" => Some(&self.name),
            "rack" => Some(&self.rack),
            key => self.labels.iter().find(|(k, _)| **k == *key).map(|(_, value)| value),
        };
        if &*constraint.key == GPU_MODEL {
            let mut models = self.gpus.iter().map(|gpu| &gpu.model).chain(value);
            return models.any(|model| is_model(model, &constraint.values));
        }
        value.is_some_and(|value| is_listed(value))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum NodeState {
    Ready,
    /// In reach, but an operator has told it to take no new work.
    Draining,
    /// Takes no new work. Its tasks are presumed to run on.
    Unreachable {
        since: Instant,
    },
    /// Silent for so long that its tasks were given up.
    Lost,
}

impl NodeState {
    pub fn is_in_reach(self) -> bool {
        matches!(self, Self::Ready | Self::Draining)
    }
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
    /// When it is sure to be gone, or [`Instant::MAX`].
    pub(crate) frees_at: Instant,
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
    /// It is `Draining` whenever it is in reach.
    pub(crate) is_drained: bool,
    pub(crate) free: Room,
    /// Its place in its pools, while it is in any.
    pub(crate) rank: Rank,
    /// Sorted by when their time limits run out, with the unlimited ones last.
    pub(crate) attempts: BTreeMap<(Instant, AttemptId), Booking>,
    pub(crate) hold: Option<Box<Hold>>,
    /// What is free over time, while tasks with hard deadlines have slots here.
    pub(crate) calendar: Option<Box<Calendar<Room>>>,
    pub(crate) pace: Pace,
    /// What [`NodeSpec::kind`] gives.
    pub(crate) kind: u32,
    /// What packing last worked out about it, and when.
    pub(crate) welcome: Cell<(u64, u64)>,
    pub(crate) pools: SmallVec<PoolId, 4>,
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
        let count = self.spec.gpus.len().max((self.spec.capacity.gpu_millis / WHOLE_GPU) as usize);
        self.free.gpus.iter().take(count).map(|&free| free.max(0) as u32).collect()
    }

    pub fn attempts(&self) -> impl ExactSizeIterator<Item = AttemptId> {
        self.attempts.keys().map(|&(_, attempt)| attempt)
    }

    pub(crate) fn has_gpus(&self) -> bool {
        self.spec.capacity.gpu_millis > 0
    }

    pub(crate) fn is_spoken_for(&self) -> bool {
        self.hold.is_some() || self.calendar.is_some()
    }

    pub(crate) fn open_calendar(&mut self) -> &mut Calendar<Room> {
        self.calendar.get_or_insert_with(|| {
            // Soonest first, so that each change touches only the last step.
            let mut line = Timeline::new(self.free.clone());
            for booking in self.attempts.values() {
                line.change(booking.frees_at, Instant::MAX, |room| booking.give_to(room));
            }
            Box::new(Calendar { line, slots: 0 })
        })
    }

    /// Enters the booking in the calendar, if there is one, or with a sign of -1, takes it out.
    pub(crate) fn mark(&mut self, booking: &Booking, sign: i32) {
        if let Some(calendar) = &mut self.calendar {
            let Booking { each, gpus, frees_at } = booking;
            calendar.line.change(0, *frees_at, |room| room.add(-sign, each, gpus));
        }
    }
}
