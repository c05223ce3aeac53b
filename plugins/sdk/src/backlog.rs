//! Waiting asks in an order of the policy's choosing, with the two ways of serving them.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
    ops::Bound,
};

use rustc_hash::FxHashMap;

use crate::{
    Ask, AskId, Event, JobId, Millis, ShapeId,
    cluster::{self, Refusal, Target},
};

const UNLIMITED: Millis = Millis::MAX;

/// What a task's length is taken to be, when it would pass a reservation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    /// Its time limit, so the reserved start is certain.
    Limits,
    /// What the policy expects, where it has said.
    Expectations,
}

#[derive(Clone, Copy, PartialEq)]
struct Length {
    limit: Millis,
    /// Never more than the limit.
    expected: Millis,
}

impl Length {
    fn on(self, basis: Basis) -> Millis {
        if basis == Basis::Limits { self.limit } else { self.expected }
    }
}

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
    length: Length,
}

/// An ask's place in the order, and its length.
type Placed<K> = ((K, AskId), Millis);

/// The asks of one shape.
struct Lane<K> {
    order: BTreeMap<(K, AskId), Length>,
    /// How many asks have each expected length, to tell at once if none can fit a gap.
    lengths: BTreeMap<Millis, u32>,
}

impl<K: Ord + Copy> Lane<K> {
    /// The first ask after `from` that ends `within` the time, with its length.
    fn next(&self, from: Bound<(K, AskId)>, within: Millis, basis: Basis) -> Option<Placed<K>> {
        self.lengths.first_key_value().filter(|(shortest, _)| **shortest <= within)?;
        let later = self.order.range((from, Bound::Unbounded));
        later
            .map(|(place, length)| (*place, length.on(basis)))
            .find(|(_, length)| *length <= within)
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
        self.update_expecting(key, ask, None);
    }

    /// Like [`Self::update`], with how long the policy expects each task to take.
    pub fn update_expecting(&mut self, key: K, ask: &Ask, expected: Option<Millis>) {
        let limit = ask.time_limit.unwrap_or(UNLIMITED);
        let length = Length { limit, expected: expected.unwrap_or(limit).min(limit) };
        if let Some(entry) = self.asks.get_mut(&ask.id)
            && (entry.key, entry.length) == (key, length)
            && ask.pending > 0
        {
            entry.pending = ask.pending;
            return;
        }
        self.remove(ask.id);
        if ask.pending == 0 {
            return;
        }
        let empty = || Lane { order: BTreeMap::new(), lengths: BTreeMap::new() };
        let lane = self.lanes.entry(ask.shape).or_insert_with(empty);
        lane.order.insert((key, ask.id), length);
        *lane.lengths.entry(length.expected).or_default() += 1;
        self.order.insert((key, ask.id));
        let Ask { job, shape, pending, .. } = *ask;
        self.asks.insert(ask.id, Entry { key, job, shape, pending, length });
    }

    pub fn remove(&mut self, ask: AskId) -> Option<()> {
        let entry = self.asks.remove(&ask)?;
        self.order.remove(&(entry.key, ask));
        let lane = self.lanes.get_mut(&entry.shape)?;
        lane.order.remove(&(entry.key, ask));
        let count = lane.lengths.get_mut(&entry.length.expected)?;
        *count -= 1;
        if *count == 0 {
            lane.lengths.remove(&entry.length.expected);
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
    pub fn start(&mut self, ask: AskId, basis: Basis) -> Result<(), Refusal> {
        let entry = self.asks.get_mut(&ask).ok_or(Refusal::NothingPending)?;
        let expected = Some(entry.length.on(basis)).filter(|&length| length != UNLIMITED);
        let started = cluster::place(ask, &Target::Pack, u32::MAX, expected)?.len() as u32;
        if started < entry.pending {
            entry.pending -= started;
            // The rest found no room or only reserved room. Assume the more hopeful.
            return Err(Refusal::Reserved);
        }
        self.remove(ask);
        Ok(())
    }

    /// Starts asks from the head of the line until one does not fit, and returns that one.
    pub fn start_in_order(&mut self) -> Option<AskId> {
        loop {
            let &(_, ask) = self.order.first()?;
            if self.start(ask, Basis::Limits).is_err() {
                return Some(ask);
            }
        }
    }

    /// Starts asks in order, reserves room for the first that does not fit, and fills the gaps.
    pub fn start_all(&mut self, patient: bool, basis: Basis) {
        // With one shape, nothing can fit where the head does not.
        if let Some(head) = self.start_in_order().filter(|_| self.lanes.len() > 1) {
            // A refusal means that there is nothing to hold, so there is nothing to protect.
            let _ = cluster::reserve(head, patient);
            self.fill_gaps(basis);
        }
    }

    /// The first ask that may start in each shape that has room, with the shape and its time window.
    fn heads(&self, basis: Basis) -> BinaryHeap<Reverse<(Placed<K>, ShapeId, Millis)>> {
        let heads = cluster::openings().into_iter().filter_map(|opening| {
            let within = opening.within.unwrap_or(UNLIMITED);
            let head = self.lanes.get(&opening.shape)?.next(Bound::Unbounded, within, basis)?;
            Some(Reverse((head, opening.shape, within)))
        });
        heads.collect()
    }

    /// Starts, in order, everything that fits and that this round's reservations allow.
    pub fn fill_gaps(&mut self, basis: Basis) {
        let mut heads = self.heads(basis);
        // Counts refusals since the last start, if there was one since the host was asked.
        let mut refusals = None;
        while let Some(Reverse(((place, length), shape, mut within))) = heads.pop() {
            let result = self.start(place.1, basis);
            refusals = if result.is_ok() { Some(0) } else { refusals.map(|count| count + 1) };
            // The room has probably run out, and asking again is cheaper than trying every shape.
            if refusals > Some(4 + heads.len() / 16) {
                (heads, refusals) = (self.heads(basis), None);
                continue;
            }
            match result {
                Ok(()) => {}
                // Only shorter work of this shape can still get past the reservation.
                Err(Refusal::Reserved) => within = length.saturating_sub(1),
                Err(_) => continue,
            }
            let lane = self.lanes.get(&shape);
            let next = lane.and_then(|lane| lane.next(Bound::Excluded(place), within, basis));
            heads.extend(next.map(|next| Reverse((next, shape, within))));
        }
    }
}

/// A backlog in order of priority, then arrival.
pub type ByArrival = Backlog<Reverse<i32>>;

impl ByArrival {
    pub fn observe(&mut self, event: Event) {
        match event {
            Event::AskChanged(ask) => self.update(Reverse(ask.priority), &ask),
            Event::AskRemoved(ask) => _ = self.remove(ask),
            _ => {}
        }
    }
}
