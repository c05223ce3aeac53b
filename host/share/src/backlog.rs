//! Waiting asks in an order of the policy's choosing, with the two ways of serving them.

use std::{cmp::Reverse, collections::BinaryHeap};

use crate::{
    AccountId, AskId, JobId, Millis, ShapeId,
    lanes::{Basis, Entry, Lanes, Lengths, Place, UNLIMITED},
};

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

/// An ask's place and length, with its shape and the time that the shape's room is free for.
type Head<K> = Reverse<((Place<K>, Millis), ShapeId, Millis)>;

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
        Some(Reverse((self.lanes.next(shape, after, within, basis)?, shape, within)))
    }

    /// The first ask that may start in each shape that has room.
    fn heads(&self, room: &mut impl Room, basis: Basis) -> BinaryHeap<Head<K>> {
        room.openings()
            .filter_map(|(shape, within)| {
                self.next(shape, None, within.unwrap_or(UNLIMITED), basis)
            })
            .collect()
    }

    /// Starts, in order, everything that fits and that this round's reservations allow.
    pub fn fill_gaps(&mut self, room: &mut impl Room, basis: Basis) {
        let mut heads = self.heads(room, basis);
        // Counts refusals since the last start, if there was one since the host was asked.
        let mut refusals = None;
        while let Some(Reverse(((place, length), shape, mut within))) = heads.pop() {
            let result = self.start(room, place.1, basis);
            refusals = if result.is_ok() { Some(0) } else { refusals.map(|count| count + 1) };
            // The room has probably run out, and asking again is cheaper than trying every shape.
            if refusals > Some(4 + heads.len() / 16) {
                (heads, refusals) = (self.heads(room, basis), None);
                continue;
            }
            match result {
                Ok(()) | Err(Stop::OverLimit) => {}
                // Only shorter work of this shape can still get past the reservation.
                Err(Stop::Reserved) => within = length.saturating_sub(1),
                Err(_) => continue,
            }
            heads.extend(self.next(shape, Some(place), within, basis));
        }
    }
}
