//! The waiting lines that the host keeps for a policy. They are the SDK's backlog, on this side of the boundary.

use std::collections::BTreeMap;

use heddle_share::{
    backlog::{Backlog, Room, Stop},
    lanes::{Basis, Entry, Length},
};
use rustc_hash::FxHashMap;

use crate::{
    bindings::{
        cluster::{self, Refusal, Target},
        lines,
        types::Event,
    },
    guest::Guest,
};

type Key = [i64; 2];

#[derive(Default)]
pub(crate) struct Lines {
    /// Every ask, and the line that it is in.
    asks: FxHashMap<u64, (Entry<Key>, Option<u8>)>,
    backlogs: BTreeMap<u8, Backlog<Key>>,
    /// By the last call's events, so the policy may not have come to that yet.
    just_removed: Vec<u64>,
}

/// An integer that sorts as the number does. What is not a number goes last.
fn ordered(number: f64) -> i64 {
    let bits = (number + 0.0).to_bits() as i64;
    if number.is_nan() { i64::MAX } else { bits ^ (bits >> 63 & i64::MAX) }
}

impl Lines {
    /// Call before the policy observes the events.
    pub(crate) fn follow(&mut self, events: &[Event]) {
        self.just_removed.clear();
        events.iter().for_each(|event| self.follow_one(event));
    }

    fn follow_one(&mut self, event: &Event) {
        match event {
            Event::AskChanged(ask) => {
                let (key, line) =
                    self.asks.get(&ask.id).map(|(old, line)| (old.key, *line)).unwrap_or_default();
                let (length, pending) = (Length::new(ask.time_limit, None), ask.pending);
                self.put(
                    ask.id,
                    Entry {
                        key,
                        job: ask.job,
                        shape: ask.shape,
                        account: ask.account,
                        length,
                        pending,
                    },
                    line,
                );
            }
            Event::AskRemoved(ask) => {
                self.just_removed.push(*ask);
                self.take(*ask);
            }
            Event::LimitEased(account) => {
                self.backlogs.values_mut().for_each(|line| line.ease(*account))
            }
            _ => {}
        }
    }

    fn put(&mut self, ask: u64, entry: Entry<Key>, line: Option<u8>) {
        self.asks.insert(ask, (entry, line));
        line.into_iter().for_each(|line| self.backlogs.entry(line).or_default().set(ask, entry));
    }

    fn take(&mut self, ask: u64) {
        if let Some((_, Some(line))) = self.asks.remove(&ask) {
            self.backlogs.entry(line).or_default().remove(ask);
        }
    }

    /// Counts tasks that the policy has started, since the event that says so comes a round later.
    pub(crate) fn note_starts(&mut self, ask: u64, count: u32) {
        if let Some(&(entry, line)) = self.asks.get(&ask) {
            self.put(ask, Entry { pending: entry.pending.saturating_sub(count), ..entry }, line);
        }
    }
}

impl Room for Guest {
    fn place(&mut self, ask: u64, expected: Option<u64>) -> Result<u32, Stop> {
        match cluster::Host::place(self, ask, Target::Pack, u32::MAX, expected) {
            Ok(started) => Ok(started.len() as u32),
            Err(Refusal::OverLimit) => Err(Stop::OverLimit),
            Err(Refusal::Reserved) => Err(Stop::Reserved),
            Err(_) => Err(Stop::Other),
        }
    }

    fn reserve(&mut self, ask: u64, patient: bool) {
        let _ = cluster::Host::reserve(self, ask, patient);
    }

    fn openings(&mut self) -> impl Iterator<Item = (u64, Option<u64>)> {
        self.cluster.openings().into_iter().map(|opening| (opening.shape.0, opening.within))
    }
}

impl Guest {
    fn with_line(&mut self, line: u8, serve: impl FnOnce(&mut Backlog<Key>, &mut Self)) {
        // Meanwhile an empty one stands in for it, and it counts its own starts.
        let Some(mut backlog) = self.lines.as_mut().and_then(|lines| lines.backlogs.remove(&line))
        else {
            return;
        };
        serve(&mut backlog, self);
        self.lines
            .iter_mut()
            .zip([backlog])
            .for_each(|(lines, backlog)| _ = lines.backlogs.insert(line, backlog));
    }
}

impl lines::Host for Guest {
    fn join(&mut self, ask: u64, line: u8, tier: f64, key: f64) {
        let Some(lines) = &mut self.lines else { return };
        let Some(&(entry, old)) = lines.asks.get(&ask) else {
            if !lines.just_removed.contains(&ask) {
                self.count(heddle_core::Refusal::UnknownId);
            }
            return;
        };
        if old != Some(line) {
            lines.take(ask);
        }
        lines.put(ask, Entry { key: [tier, key].map(ordered), ..entry }, Some(line));
    }

    fn serve(&mut self, line: u8) {
        self.with_line(line, |backlog, guest| {
            if let Some(first) = backlog.start_in_order(guest) {
                guest.reserve(first, true);
                backlog.fill_gaps(guest, Basis::Limits);
            }
        });
    }

    fn fill_gaps(&mut self, line: u8) {
        self.with_line(line, |backlog, guest| backlog.fill_gaps(guest, Basis::Limits));
    }
}

#[cfg(test)]
mod tests {
    use super::ordered;

    #[test]
    fn keys_sort_as_their_numbers_do() {
        let rising = [f64::NEG_INFINITY, -2.0, -0.5, 0.0, 1e-300, 3.0, f64::INFINITY, -f64::NAN];
        assert!(rising.map(ordered).is_sorted_by(|a, b| a < b));
        assert_eq!(ordered(-0.0), ordered(0.0));
    }
}
