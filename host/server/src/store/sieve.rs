//! Lets a search pass over most of the history. Each block of consecutive jobs has Bloom filters of
//! its users, queues and states, and of the pieces of its names.
//!
//! Indexes would cost every submission, and could not find a part of a name. This is only a cache, in
//! memory, filled in the background: a block without filters is read.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, Hash},
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use fixedbitset::FixedBitSet;
use heddle_proto::{JobFilter, JobState};
use rustc_hash::{FxBuildHasher, FxHashSet};
use tokio::sync::Notify;

use super::{
    db::{Db, Result, params},
    listing::{self, Entry, Scope, folded},
};

pub(super) const BLOCK: u64 = 128;
/// The longest piece of text that is recorded, in bytes.
const PIECE: usize = 4;
const BLOCKS_AT_ONCE: u64 = 64;

fn hash(item: impl Hash) -> u64 {
    let hash = FxBuildHasher.hash_one(item);
    (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

/// It sets that many bits for each item, and is as large as its items need.
struct Bloom<const BITS: u64>(FixedBitSet);

impl<const BITS: u64> Bloom<BITS> {
    fn places(hash: u64, size: usize) -> impl Iterator<Item = usize> {
        let step = hash.rotate_left(32) | 1;
        (0..BITS).map(move |n| {
            (((hash.wrapping_add(step.wrapping_mul(n)) >> 32) * size as u64) >> 32) as usize
        })
    }

    fn of(hashes: FxHashSet<u64>) -> Self {
        let size = (hashes.len() * BITS as usize * 4).max(512);
        let mut bits = FixedBitSet::with_capacity(size);
        bits.extend(hashes.into_iter().flat_map(|hash| Self::places(hash, size)));
        Self(bits)
    }

    fn has_all(&self, hashes: &[u64]) -> bool {
        hashes.iter().all(|&hash| Self::places(hash, self.0.len()).all(|bit| self.0.contains(bit)))
    }
}

/// Longest first, as those rule out the most.
fn pieces(text: &str) -> impl Iterator<Item = u64> {
    (1..=PIECE).rev().flat_map(|length| text.as_bytes().windows(length)).map(hash)
}

/// With a state, it holds only of a job that ended so.
#[derive(Hash)]
enum Fact<'a> {
    User(&'a str, Option<JobState>),
    Queue(&'a str, Option<JobState>),
    Any(Option<JobState>),
}

/// What a block must have to hold a match.
pub(super) struct Needs {
    pieces: Vec<u64>,
    user: Vec<u64>,
    /// For a block whose jobs have all ended, one of these too. Until then, queues and states change.
    settled: Vec<Vec<u64>>,
}

impl Needs {
    pub(super) fn of(JobFilter { user, queue, name, states, search }: &JobFilter) -> Self {
        let name = folded(name.as_deref().unwrap_or_default());
        let given = |state| {
            let own = [
                user.as_ref().map(|user| Fact::User(user, state)),
                queue.as_ref().map(|queue| Fact::Queue(queue, state)),
            ];
            own.into_iter().flatten().chain([Fact::Any(state)]).map(hash).collect()
        };
        let named = states.iter().map(|&state| JobState::try_from(state).ok());
        Self {
            pieces: search.split_whitespace().chain([&*name]).flat_map(pieces).collect(),
            user: user.iter().map(|user| hash(Fact::User(user, None))).collect(),
            settled: named.chain(states.is_empty().then_some(None)).map(given).collect(),
        }
    }
}

struct Block {
    /// A word has many pieces, so one bit for each is enough.
    pieces: Bloom<1>,
    facts: Bloom<6>,
    is_settled: bool,
}

impl Block {
    fn of(entries: &[Entry]) -> Self {
        let texts = FxHashSet::from_iter(entries.iter().map(Entry::text));
        let facts = entries.iter().flat_map(|entry| {
            [None, entry.outcome].into_iter().flat_map(|state| {
                let queues = entry.queues().map(move |queue| Fact::Queue(queue, state));
                queues.chain([Fact::User(&entry.user, state), Fact::Any(state)])
            })
        });
        Self {
            pieces: Bloom::of(texts.iter().flat_map(|text| pieces(text)).collect()),
            facts: Bloom::of(facts.map(hash).collect()),
            is_settled: entries.iter().all(|entry| entry.outcome.is_some()),
        }
    }
}

/// By the ids' quotient.
#[derive(Default)]
struct Blocks {
    known: BTreeMap<u64, Block>,
    /// Those with a job that was retried, whose states are never trusted again.
    reopened: BTreeSet<u64>,
}

#[derive(Clone, Default)]
pub(crate) struct Sieve {
    blocks: Arc<RwLock<Blocks>>,
    /// A search has had to read far, so it would pay to learn before the usual time.
    pub(crate) is_missed: Arc<Notify>,
}

impl Sieve {
    fn read(&self) -> RwLockReadGuard<'_, Blocks> {
        self.blocks.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Blocks> {
        self.blocks.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn unsettle(&self, job: u64) {
        self.write().reopened.insert(job / BLOCK);
    }

    /// An id no higher than `before`, with no match between the two.
    pub(super) fn skip(&self, mut before: u64, needs: &Needs) -> u64 {
        let blocks = self.read();
        for (number, block) in blocks.known.range(..before.div_ceil(BLOCK)).rev() {
            let may_change = || !block.is_settled || blocks.reopened.contains(number);
            let may_hold = block.pieces.has_all(&needs.pieces)
                && block.facts.has_all(&needs.user)
                && (needs.settled.iter().any(|facts| block.facts.has_all(facts)) || may_change());
            if may_hold || number + 1 != before.div_ceil(BLOCK) {
                break;
            }
            before = number * BLOCK;
        }
        before
    }

    /// Brings some blocks below `before` up to date. Gives where to go on from, if anywhere.
    pub(crate) fn learn(&self, db: &Db, before: u64) -> Result<Option<u64>> {
        let oldest = db.value::<u64>("SELECT coalesce(min(id), 0) FROM jobs", &[])? / BLOCK;
        // The newest block is still filling.
        let newest = db.value::<u64>("SELECT coalesce(max(id), 0) FROM jobs", &[])? / BLOCK;
        let mut budget = BLOCKS_AT_ONCE;
        for number in (oldest..newest.min(before)).rev() {
            let (first, end) = (number * BLOCK, (number + 1) * BLOCK);
            let live = "SELECT 1 FROM jobs WHERE ended IS NULL AND id >= ? AND id < ? LIMIT 1";
            let known = self.read().known.get(&number).map(|block| block.is_settled);
            match known {
                Some(true) => continue,
                Some(false) if db.one(live, params![first, end], |_| Ok(()))?.is_some() => continue,
                _ => {}
            }
            let (_, mut entries) = listing::entries(db, Scope::All, end, &Default::default())?;
            entries.retain(|entry| entry.id >= first);
            let block = Block::of(&entries);
            self.write().known.insert(number, block);
            budget -= 1;
            if budget == 0 {
                return Ok(Some(number));
            }
        }
        self.write().known.retain(|&number, _| number >= oldest);
        Ok(None)
    }
}
