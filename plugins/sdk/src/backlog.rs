//! Waiting asks in an order of the policy's choosing, with the two ways of serving them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    ops::Bound,
};

use rustc_hash::FxHashMap;

use crate::{
    Ask, AskId, JobId, Millis, ShapeId,
    cluster::{self, Refusal, Target},
};

const UNLIMITED: Millis = Millis::MAX;

/// Lower keys go first, and equal keys in order of arrival.
///
/// Asks are also grouped by shape, so a round costs what it starts and not what waits.
pub struct Backlog<K> {
    asks: FxHashMap<AskId, Entry<K>>,
    order: BTreeSet<(K, AskId)>,
    lanes: FxHashMap<ShapeId, Lane<K>>,
}

struct Entry<K> {
    key: K,
    job: JobId,
    shape: ShapeId,
    pending: u32,
}

/// The asks of one shape.
struct Lane<K> {
    /// With each one's time limit.
    order: BTreeMap<(K, AskId), Millis>,
    /// How many asks have each time limit, to tell at once whether any fits a gap.
    limits: BTreeMap<Millis, u32>,
}

impl<K: Ord + Copy> Lane<K> {
    /// The first ask after `from` that ends `within` the time.
    fn next(&self, from: Bound<(K, AskId)>, within: Millis) -> Option<(K, AskId)> {
        self.limits.first_key_value().filter(|(shortest, _)| **shortest <= within)?;
        let mut later = self.order.range((from, Bound::Unbounded));
        later.find(|(_, limit)| **limit <= within).map(|(place, _)| *place)
    }
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self { asks: FxHashMap::default(), order: BTreeSet::new(), lanes: FxHashMap::default() }
    }
}

impl<K: Ord + Copy> Backlog<K> {
    /// Adds or moves the ask, or drops it if none of its tasks is pending.
    pub fn update(&mut self, key: K, ask: &Ask) {
        if let Some(entry) = self.asks.get_mut(&ask.id).filter(|entry| entry.key == key)
            && ask.pending > 0
        {
            entry.pending = ask.pending;
            return;
        }
        self.remove(ask.id);
        if ask.pending == 0 {
            return;
        }
        let limit = ask.time_limit.unwrap_or(UNLIMITED);
        let empty = || Lane { order: BTreeMap::new(), limits: BTreeMap::new() };
        let lane = self.lanes.entry(ask.shape).or_insert_with(empty);
        lane.order.insert((key, ask.id), limit);
        *lane.limits.entry(limit).or_default() += 1;
        self.order.insert((key, ask.id));
        self.asks
            .insert(ask.id, Entry { key, job: ask.job, shape: ask.shape, pending: ask.pending });
    }

    pub fn remove(&mut self, ask: AskId) -> Option<()> {
        let entry = self.asks.remove(&ask)?;
        self.order.remove(&(entry.key, ask));
        let lane = self.lanes.get_mut(&entry.shape)?;
        let limit = lane.order.remove(&(entry.key, ask))?;
        let count = lane.limits.get_mut(&limit)?;
        *count -= 1;
        if *count == 0 {
            lane.limits.remove(&limit);
        }
        if lane.order.is_empty() {
            self.lanes.remove(&entry.shape);
        }
        Some(())
    }

    /// The job at the head of the line.
    pub fn first_job(&self) -> Option<JobId> {
        self.asks.get(&self.order.first()?.1).map(|entry| entry.job)
    }

    /// Starts as many of the ask's tasks as fit. Succeeds if that was all of them.
    fn start(&mut self, ask: AskId) -> Result<(), Refusal> {
        let started = cluster::place(ask, &Target::Pack, u32::MAX, None)?.len() as u32;
        match self.asks.get_mut(&ask) {
            Some(entry) if started < entry.pending => {
                entry.pending -= started;
                // The rest found no room or only reserved room. Assume the more hopeful.
                Err(Refusal::Reserved)
            }
            _ => {
                self.remove(ask);
                Ok(())
            }
        }
    }

    /// Starts asks from the head of the line until one does not fit, and returns that one.
    pub fn start_in_order(&mut self) -> Option<AskId> {
        loop {
            let &(_, ask) = self.order.first()?;
            if self.start(ask).is_err() {
                return Some(ask);
            }
        }
    }

    /// Whether any ask could fit where the head of the line does not.
    pub fn has_several_shapes(&self) -> bool {
        self.lanes.len() > 1
    }

    /// Starts, in order, everything that fits and that this round's reservations allow.
    pub fn fill_gaps(&mut self) {
        let heads = cluster::openings().into_iter().filter_map(|opening| {
            let within = opening.within.unwrap_or(UNLIMITED);
            let head = self.lanes.get(&opening.shape)?.next(Bound::Unbounded, within)?;
            Some(Reverse((head, opening.shape, within)))
        });
        let mut heads: BinaryHeap<_> = heads.collect();
        while let Some(Reverse((place, shape, mut within))) = heads.pop() {
            let limit = self.lanes.get(&shape).and_then(|lane| lane.order.get(&place).copied());
            match self.start(place.1) {
                Ok(()) => {}
                // Only shorter work of this shape can still get past the reservation.
                Err(Refusal::Reserved) => within = limit.unwrap_or(0).saturating_sub(1),
                Err(_) => continue,
            }
            let next = self.lanes.get(&shape).and_then(|l| l.next(Bound::Excluded(place), within));
            heads.extend(next.map(|next| Reverse((next, shape, within))));
        }
    }
}
