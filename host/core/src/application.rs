//! What an application's master has asked for.
//!
//! An application is a job whose first stage is its master. Each further stage holds containers of
//! one size and priority, and grows and shrinks with the request that it serves. Policies see these
//! as they see any other ask.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    Constraint, Name, NodeSpec, StageSpec,
    node::{NONE_OF, ONE_OF, RACK_MARK},
};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Plain,
    Master {
        /// They outlive one attempt of the master, for the next to take over.
        keeps_containers: bool,
    },
    /// Lower is more urgent.
    Containers { priority: i32 },
}

impl Role {
    pub fn is_master(self) -> bool {
        matches!(self, Self::Master { .. })
    }

    pub fn is_containers(self) -> bool {
        matches!(self, Self::Containers { .. })
    }
}

/// How many containers are wanted on one node, in one rack, or anywhere.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Level {
    pub count: u32,
    /// Containers that were wanted somewhere narrower may fall back to this level.
    pub relax: bool,
}

/// Where a request's containers are wanted. How many in all is its stage's count of unstarted tasks.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Wish {
    pub request: u64,
    /// They may go anywhere.
    pub relax: bool,
    /// By a node's name, or by a slash and a rack's.
    pub places: BTreeMap<Name, Level>,
}

/// New counts for one request. Those that it leaves out stand.
#[derive(Debug, Clone, Default)]
pub struct RequestChange {
    /// The count for anywhere, and what each container needs.
    pub total: Option<(Level, StageSpec)>,
    pub places: BTreeMap<Name, Level>,
}

/// A request's priority and id.
pub type RequestKey = (i32, u64);

fn listing<'a>(key: &str, names: impl Iterator<Item = &'a str>) -> Constraint {
    Constraint { key: key.into(), values: Vec::from_iter(names).join("|").into() }
}

impl Wish {
    fn wanted(&self) -> impl Iterator<Item = (&str, &Level)> {
        let wanted = self.places.iter().filter(|(_, level)| level.count > 0);
        wanted.map(|(place, level)| (&**place, level))
    }

    fn confinement(&self) -> Option<Constraint> {
        let open = self.wanted().filter(|(place, l)| l.relax || !place.starts_with(RACK_MARK));
        (!self.relax).then(|| listing(ONE_OF, open.map(|(place, _)| place)))
    }

    fn preference(&self) -> Option<Constraint> {
        let places = || self.wanted().map(|(place, _)| place);
        let nodes = listing("node", places().filter(|place| !place.starts_with(RACK_MARK)));
        let racks = listing("rack", places().filter_map(|place| place.strip_prefix(RACK_MARK)));
        [nodes, racks].into_iter().find(|list| !list.values.is_empty())
    }

    /// Counts a grant on the node, and gives just the part of the wish that it met.
    pub(crate) fn meet(&mut self, node: &NodeSpec) -> Self {
        let mut met = Self { places: BTreeMap::new(), ..*self };
        for place in [node.name.clone(), node.rack_place().into()] {
            if let Some(level) = self.places.get_mut(&place).filter(|level| level.count > 0) {
                level.count -= 1;
                met.places.insert(place, Level { count: 1, ..*level });
            }
        }
        met
    }
}

#[derive(Default)]
pub(crate) struct Application {
    /// The requests that want containers, most urgent first, each with its stage's position.
    pub(crate) requests: BTreeMap<RequestKey, u32>,
    /// By position.
    pub(crate) wishes: BTreeMap<u32, Wish>,
    /// The stages that serve no request now, and can serve another.
    pub(crate) idle: BTreeSet<u32>,
    pub(crate) blacklist: Option<Constraint>,
    /// Requests that are less urgent than this priority wait.
    pub(crate) urgency: Option<i32>,
    /// Its master has said so, and how that exits no longer matters.
    pub(crate) has_succeeded: bool,
    /// Over all of its stages.
    pub(crate) tasks: u64,
}

impl Application {
    pub(crate) fn set_blacklist<'a>(&mut self, places: impl Iterator<Item = &'a str>) {
        self.blacklist = Some(listing(NONE_OF, places)).filter(|list| !list.values.is_empty());
    }

    /// The stage's own spec, with where its containers may and should go now.
    pub(crate) fn locate(&self, position: u32, spec: &StageSpec) -> Option<StageSpec> {
        let wish = self.wishes.get(&position)?;
        let own = spec.constraints.iter().cloned();
        Some(StageSpec {
            constraints: own.chain(wish.confinement()).chain(self.blacklist.clone()).collect(),
            prefer: wish.preference().into_iter().collect(),
            ..spec.clone()
        })
    }
}
