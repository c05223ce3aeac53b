//! Waiting asks in an order of the policy's choosing, with the two ways of serving them.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, binary_heap::PeekMut},
};

use crate::{
    AccountId, AskId, JobId, Millis, ShapeId,
    lanes::{Basis, Entry, Lanes, Lengths, Place, UNLIMITED},
};

/// Among many shapes, asks are simply tried in order, until one for this many has been refused in a row.
const SHAPES_PER_TRY: usize = 32;
/// With fewer shapes than make this many tries, listing them is cheap.
const FEWEST_TRIES: usize = 8;

/// Why tasks did not start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    OverLimit,
    Reserved,
    Other,
}

/// The calls of `cluster` in `policy.wit` that a backlog is served through.
pub trait Room {
    /// Packs as many as it can, and says how many that was.
    fn place(&mut self, ask: AskId, expected: Option<Millis>) -> Result<u32, Stop>;
    fn reserve(&mut self, ask: AskId, patient: bool);
    fn openings(&mut self) -> impl Iterator<Item = (ShapeId, Option<Millis>)>;
}

/// Lower keys go first, and equal keys in order of arrival. Asks that are over a limit of their
/// queue step aside until [`Self::ease`]. A round costs what it starts, and not what waits.
pub struct Backlog<K> {
    lanes: Lanes<K>,
    lengths: Lengths,
}

/// An ask that is next of its shape. The earliest is the greatest, to be on top of a heap.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head<K> {
    place: Reverse<Place<K>>,
    length: Millis,
    shape: ShapeId,
    /// The time that the shape's room is free for.
    within: Millis,
}

impl<K> Default for Backlog<K> {
    fn default() -> Self {
        Self { lanes: Lanes::default(), lengths: Lengths::default() }
    }
}

impl<K: Ord + Copy> Backlog<K> {
    /// Adds or moves the ask, or drops it if none of its tasks is pending.
    pub fn set(&mut self, ask: AskId, entry: Entry<K>) {
        if entry.pending > 0 {
            self.lengths.count(&entry, 1);
        }
        self.lanes.set(ask, entry).inspect(|old| self.lengths.count(old, -1));
    }

    pub fn remove(&mut self, ask: AskId) {
        self.lanes.remove(ask).inspect(|old| self.lengths.count(old, -1));
    }

    pub fn ease(&mut self, account: AccountId) {
        self.lanes.ease(account);
    }

    /// The job at the head of the line.
    pub fn first_job(&self) -> Option<JobId> {
        let ((_, ask), _) = self.lanes.firsts().next()?;
        self.lanes.get(ask).map(|entry| entry.job)
    }

    /// Starts as many of the ask's tasks as it can. Succeeds if that was all of them.
    pub fn start(&mut self, room: &mut impl Room, ask: AskId, basis: Basis) -> Result<(), Stop> {
        while let Some(&entry) = self.lanes.get(ask) {
            if self.lanes.is_parked(&entry) {
                return Err(Stop::OverLimit);
            }
            let expected = Some(entry.length.on(basis)).filter(|&length| length != UNLIMITED);
            match room.place(ask, expected) {
                Ok(started) => {
                    let pending = entry.pending.saturating_sub(started);
                    self.set(ask, Entry { pending, ..entry });
                }
                Err(Stop::OverLimit) => self.lanes.park(entry.shape, entry.account),
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(())
    }

    /// Starts asks from the head of the line until one does not fit, and returns that one.
    pub fn start_in_order(&mut self, room: &mut impl Room) -> Option<AskId> {
        loop {
            let ((_, ask), _) = self.lanes.firsts().next()?;
            if self.start(room, ask, Basis::Limits).is_err_and(|why| why != Stop::OverLimit) {
                return Some(ask);
            }
        }
    }

    /// Starts asks in order, reserves room for the first that does not fit, and fills the gaps.
    pub fn start_all(&mut self, room: &mut impl Room, patient: bool, basis: Basis) {
        // With one shape, nothing can fit where the head does not.
        if let Some(head) = self.start_in_order(room).filter(|_| self.lengths.has_several_shapes())
        {
            room.reserve(head, patient);
            self.fill_gaps(room, basis);
        }
    }

    fn next(
        &self,
        shape: ShapeId,
        after: Option<Place<K>>,
        within: Millis,
        basis: Basis,
    ) -> Option<Head<K>> {
        self.lengths.any_within(shape, within).then_some(())?;
        let (place, length) = self.lanes.next(shape, after, within, basis)?;
        Some(Head { place: Reverse(place), length, shape, within })
    }

    /// The first ask that may start in each shape that has room.
    fn heads(&self, room: &mut impl Room, basis: Basis) -> BinaryHeap<Head<K>> {
        room.openings()
            .filter_map(|(shape, within)| {
                self.next(shape, None, within.unwrap_or(UNLIMITED), basis)
            })
            .collect()
    }

    /// Tries the ask. Gives the result, and the next of its shape that is worth trying.
    fn try_head(
        &mut self,
        room: &mut impl Room,
        Head { place: Reverse(place), length, shape, within }: Head<K>,
        basis: Basis,
    ) -> (Result<(), Stop>, Option<Head<K>>) {
        let result = self.start(room, place.1, basis);
        let within = match result {
            Ok(()) | Err(Stop::OverLimit) => Some(within),
            // Only shorter work of this shape can still get past the reservation.
            Err(Stop::Reserved) => Some(length.saturating_sub(1)),
            Err(Stop::Other) => None,
        };
        (result, within.and_then(|within| self.next(shape, Some(place), within, basis)))
    }

    /// While a good part of the shapes fit, finding one by trial is far cheaper than listing them.
    fn fill_by_trial(&mut self, room: &mut impl Room, basis: Basis) {
        // A reservation has refused the first asks of these ones' shapes.
        let mut shorter = BinaryHeap::<Head<K>>::new();
        let (patience, mut refusals, mut last) =
            (self.lanes.shape_count() / SHAPES_PER_TRY, 0, None);
        while refusals < patience
            && patience >= FEWEST_TRIES
            && let Some((place, shape)) = self.lanes.first_after(last)
        {
            let earlier = shorter.peek_mut().filter(|head| head.place.0 < place).map(PeekMut::pop);
            let Some(head) = earlier.or_else(|| self.next(shape, None, UNLIMITED, basis)) else {
                return;
            };
            last = last.max(Some(head.place.0));
            let (result, next) = self.try_head(room, head, basis);
            shorter.extend(next.filter(|_| earlier.is_some() || result == Err(Stop::Reserved)));
            refusals = if result.is_ok() { 0 } else { refusals + 1 };
        }
    }

    /// Starts, in order, everything that fits and that this round's reservations allow.
    pub fn fill_gaps(&mut self, room: &mut impl Room, basis: Basis) {
        self.fill_by_trial(room, basis);
        let mut heads = self.heads(room, basis);
        // Counts refusals since the last start, if there was one since the host was asked.
        let mut refusals = None;
        while let Some(head) = heads.pop() {
            let (result, next) = self.try_head(room, head, basis);
            heads.extend(next);
            refusals = if result.is_ok() { Some(0) } else { refusals.map(|count| count + 1) };
            // The room has probably run out, and asking again is cheaper than trying every shape.
            if refusals > Some(4 + heads.len() / 16) {
                (heads, refusals) = (self.heads(room, basis), None);
            }
        }
    }
}
