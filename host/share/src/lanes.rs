//! Waiting asks in order, grouped so that one refusal stands for many.
//!
//! A lane holds the asks of one shape and one account. It is **parked** from a refusal as
//! `over-limit` until that limit eases, and no search sees it in between.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use rustc_hash::FxHashMap;

use crate::{AccountId, AskId, JobId, Millis, ShapeId};

pub const UNLIMITED: Millis = Millis::MAX;

/// What a task's length is taken to be, when it would pass a reservation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Basis {
    /// Its time limit, so the reserved start is certain.
    Limits,
    /// What the policy expects, where it has said.
    Expectations,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Length {
    limit: Millis,
    /// Never more than the limit.
    expected: Millis,
}

impl Length {
    pub fn new(time_limit: Option<Millis>, expected: Option<Millis>) -> Self {
        let limit = time_limit.unwrap_or(UNLIMITED);
        Self { limit, expected: expected.unwrap_or(limit).min(limit) }
    }

    pub fn on(self, basis: Basis) -> Millis {
        if basis == Basis::Limits { self.limit } else { self.expected }
    }
}

/// Lower keys go first, and equal keys in order of arrival.
pub type Place<K> = (K, AskId);

#[derive(Clone, Copy, PartialEq)]
pub struct Entry<K> {
    pub key: K,
    pub job: JobId,
    pub shape: ShapeId,
    pub account: AccountId,
    pub length: Length,
    pub pending: u32,
}

/// How many asks of each shape have each length, to tell at once if none can fit a gap.
#[derive(Default)]
pub struct Lengths(BTreeMap<(ShapeId, Millis), u32>);

impl Lengths {
    pub fn count<K>(&mut self, entry: &Entry<K>, change: i32) {
        let key = (entry.shape, entry.length.expected);
        let count = self.0.entry(key).or_default();
        *count = count.saturating_add_signed(change);
        if *count == 0 {
            self.0.remove(&key);
        }
    }

    pub fn has_several_shapes(&self) -> bool {
        self.0.keys().next().map(|key| key.0) != self.0.keys().next_back().map(|key| key.0)
    }

    pub fn any_within(&self, shape: ShapeId, within: Millis) -> bool {
        self.0.range((shape, 0)..=(shape, within)).next().is_some()
    }
}

/// The maps are flat, so that a policy can afford one of these for each user of each queue.
/// A place of `None` is only ever the start of a range.
pub struct Lanes<K> {
    entries: FxHashMap<AskId, Entry<K>>,
    asks: BTreeMap<(ShapeId, AccountId, Option<Place<K>>), Length>,
    /// The first ask of each lane that is not parked.
    heads: BTreeSet<(ShapeId, Option<Place<K>>, AccountId)>,
    /// The first of those for each shape.
    firsts: BTreeSet<(Place<K>, ShapeId)>,
    parked: BTreeSet<(AccountId, ShapeId)>,
}

impl<K> Default for Lanes<K> {
    fn default() -> Self {
        let (entries, asks, heads, firsts, parked) = Default::default();
        Self { entries, asks, heads, firsts, parked }
    }
}

impl<K: Ord + Copy> Lanes<K> {
    pub fn get(&self, ask: AskId) -> Option<&Entry<K>> {
        self.entries.get(&ask)
    }

    /// Adds or moves the ask, or drops it if none of its tasks is pending. Gives its old entry.
    pub fn set(&mut self, ask: AskId, entry: Entry<K>) -> Option<Entry<K>> {
        if let Some(old) = self.entries.get_mut(&ask).filter(|_| entry.pending > 0)
            && *old == (Entry { pending: old.pending, ..entry })
        {
            return Some(std::mem::replace(old, entry));
        }
        let old = self.remove(ask);
        if entry.pending > 0 {
            let Entry { key, shape, account, length, .. } = entry;
            let head = self.head(shape, account);
            self.asks.insert((shape, account, Some((key, ask))), length);
            self.entries.insert(ask, entry);
            if head.is_none_or(|head| (key, ask) < head) && !self.is_parked(&entry) {
                self.move_head(shape, account, head, Some((key, ask)));
            }
        }
        old
    }

    pub fn remove(&mut self, ask: AskId) -> Option<Entry<K>> {
        let entry @ Entry { key, shape, account, .. } = self.entries.remove(&ask)?;
        let place = Some((key, ask));
        self.asks.remove(&(shape, account, place));
        if self.heads.contains(&(shape, place, account)) {
            self.move_head(shape, account, place, self.head(shape, account));
        }
        Some(entry)
    }

    pub fn is_parked(&self, entry: &Entry<K>) -> bool {
        self.parked.contains(&(entry.account, entry.shape))
    }

    pub fn park(&mut self, shape: ShapeId, account: AccountId) {
        self.parked.insert((account, shape));
        self.move_head(shape, account, self.head(shape, account), None);
    }

    /// Gives the shapes of the account's lanes that were parked.
    pub fn ease(&mut self, account: AccountId) -> Vec<ShapeId> {
        let lanes = self.parked.extract_if((account, 0)..=(account, ShapeId::MAX), |_| true);
        let shapes: Vec<_> = lanes.map(|(_, shape)| shape).collect();
        for &shape in &shapes {
            self.move_head(shape, account, None, self.head(shape, account));
        }
        shapes
    }

    fn lane(
        &self,
        shape: ShapeId,
        account: AccountId,
        after: Option<Place<K>>,
    ) -> impl Iterator<Item = (Place<K>, Length)> {
        let rest = self.asks.range((Bound::Excluded((shape, account, after)), Bound::Unbounded));
        rest.map_while(move |(&(s, a, place), &length)| {
            place.filter(|_| (s, a) == (shape, account)).zip(Some(length))
        })
    }

    fn head(&self, shape: ShapeId, account: AccountId) -> Option<Place<K>> {
        self.lane(shape, account, None).next().map(|(place, _)| place)
    }

    fn heads_of(&self, shape: ShapeId) -> impl Iterator<Item = (Place<K>, AccountId)> {
        let rest = self.heads.range((shape, None, 0)..);
        rest.map_while(move |&(s, place, account)| place.filter(|_| s == shape).zip(Some(account)))
    }

    /// The shape's first ask that is not parked.
    pub fn first_of(&self, shape: ShapeId) -> Option<Place<K>> {
        self.heads_of(shape).next().map(|(place, _)| place)
    }

    fn move_head(
        &mut self,
        shape: ShapeId,
        account: AccountId,
        from: Option<Place<K>>,
        to: Option<Place<K>>,
    ) {
        let before = self.first_of(shape);
        self.heads.remove(&(shape, from, account));
        self.heads.extend(to.map(|_| (shape, to, account)));
        let after = self.first_of(shape);
        if before != after {
            before.inspect(|&place| _ = self.firsts.remove(&(place, shape)));
            self.firsts.extend(after.map(|place| (place, shape)));
        }
    }

    /// The first ask of each shape, in order.
    pub fn firsts(&self) -> impl Iterator<Item = (Place<K>, ShapeId)> {
        self.firsts.iter().copied()
    }

    /// The one of those that comes next.
    pub fn first_after(&self, last: Option<Place<K>>) -> Option<(Place<K>, ShapeId)> {
        let from = last.map_or(Bound::Unbounded, |last| Bound::Excluded((last, ShapeId::MAX)));
        self.firsts.range((from, Bound::Unbounded)).next().copied()
    }

    /// Not counting those whose lanes are all parked.
    pub fn shape_count(&self) -> usize {
        self.firsts.len()
    }

    /// The first ask of each lane, parked or not.
    pub fn all_heads(&self) -> impl Iterator<Item = Place<K>> {
        let parked = self.parked.iter().filter_map(|&(account, shape)| self.head(shape, account));
        self.heads.iter().filter_map(|(_, place, _)| *place).chain(parked)
    }

    /// The shape's first ask after `after` that ends `within` the time, with its length.
    pub fn next(
        &self,
        shape: ShapeId,
        after: Option<Place<K>>,
        within: Millis,
        basis: Basis,
    ) -> Option<(Place<K>, Millis)> {
        let mut best: Option<(Place<K>, Millis)> = None;
        for (head, account) in self.heads_of(shape) {
            let beats_best = |place| best.is_none_or(|(best, _)| place < best);
            if !beats_best(head) {
                break;
            }
            let lane = self.lane(shape, account, after).take_while(|(place, _)| beats_best(*place));
            let mut lane = lane.map(|(place, length)| (place, length.on(basis)));
            best = lane.find(|(_, length)| *length <= within).or(best);
        }
        best
    }
}
