//! Work that waits for the engine. Each user has a lane, and each lane gets a slice of every batch,
//! so a flood from one user puts off another's request by no more than a slice.

use std::{
    collections::{BTreeMap, VecDeque},
    time::{Duration, Instant},
};

const SLICE: Duration = Duration::from_millis(10);
/// Bounds how long one lane can put off a round.
const BATCH: usize = 1_024;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Lane(usize);

impl Lane {
    /// For agents and the host's own work. It goes first, and has no slice.
    pub(super) const CLUSTER: Self = Self(0);

    pub(crate) fn of_user(number: usize) -> Self {
        Self(number + 1)
    }
}

pub(super) struct Turns<T>(BTreeMap<Lane, VecDeque<T>>);

impl<T> Turns<T> {
    pub(super) fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn push(&mut self, lane: Lane, work: T) {
        self.0.entry(lane).or_default().push_back(work);
    }

    /// Gives each lane one turn.
    pub(super) fn go_round(&mut self, mut run: impl FnMut(T)) {
        self.0.retain(|&lane, waiting| {
            let began = Instant::now();
            let has_time = || lane == Lane::CLUSTER || began.elapsed() < SLICE;
            for work in std::iter::from_fn(|| waiting.pop_front()).take(BATCH) {
                run(work);
                if !has_time() {
                    break;
                }
            }
            !waiting.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lane_with_slow_work_gets_one_slice_before_the_next_has_its_turn() {
        let (mut turns, mut done) = (Turns::new(), Vec::new());
        (0..100).for_each(|_| turns.push(Lane::of_user(0), "flood"));
        turns.push(Lane::of_user(1), "other");
        turns.go_round(|work| {
            std::thread::sleep(SLICE);
            done.push(work);
        });
        assert_eq!((done, turns.is_empty()), (vec!["flood", "other"], false));
    }
}
