//! Notices work that fits but stays unplaced.

use rustc_hash::FxHashMap;

use crate::{AskId, Cluster, Instant, Millis};

/// Looks a few times in each period of patience, so that rounds pay next to nothing for it.
const LOOKS: u64 = 4;

pub struct StallWatch {
    patience: Millis,
    next_look: Instant,
    /// For each ask that fitted at the last look: since when, and how many tasks it had left.
    suspects: FxHashMap<AskId, (Instant, u32)>,
}

impl StallWatch {
    pub fn new(patience: Millis) -> Self {
        Self { patience, next_look: 0, suspects: FxHashMap::default() }
    }

    pub fn next_look(&self) -> Instant {
        self.next_look
    }

    /// Call after a round. Gives the asks that have fitted, without a start, for the whole period.
    /// Each then gets a new period.
    pub fn look(&mut self, cluster: &mut Cluster) -> Vec<AskId> {
        let now = cluster.now();
        let mut stalled = Vec::new();
        if now < self.next_look {
            return stalled;
        }
        self.next_look = now + self.patience.div_ceil(LOOKS);
        let before = std::mem::take(&mut self.suspects);
        for ask in cluster.startable_asks() {
            let left = cluster.pending(ask);
            let mut since = before.get(&ask).filter(|old| old.1 == left).map_or(now, |old| old.0);
            if now - since >= self.patience {
                stalled.push(ask);
                since = now;
            }
            self.suspects.insert(ask, (since, left));
        }
        stalled
    }
}
