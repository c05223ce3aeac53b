//! Lets a search pass over most of the history. Each block of consecutive jobs has a Bloom filter of
//! its users, queues, states and the pieces of its names.
//!
//! Indexes would cost every submission, and could not find a part of a name. This is only a cache, in
//! memory, filled in the background: a block without a filter is read.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash},
    sync::{Arc, PoisonError, RwLock},
};

use fixedbitset::FixedBitSet;
use heddle_proto::{JobFilter, JobState};
use rustc_hash::FxBuildHasher;

use super::{
    db::{Db, Result, params},
    listing::{self, Entry, Scope},
};

pub(super) const BLOCK: u64 = 128;
const BITS: usize = 4_096;
/// The longest piece of text that is recorded, in bytes.
const PIECE: usize = 4;
const BLOCKS_AT_ONCE: u64 = 64;

#[derive(Hash)]
enum Fact<'a> {
    Piece(&'a [u8]),
    User(&'a str),
    Queue(&'a str),
    Name(&'a str),
}

/// A state that is given must be that of the same job.
fn bits(fact: Option<Fact<'_>>, state: Option<JobState>) -> impl Iterator<Item = usize> + use<> {
    // A word has several pieces, so each needs fewer bits.
    let count = if matches!(fact, Some(Fact::Piece(_))) { 2 } else { 5 };
    let hash = FxBuildHasher.hash_one((fact, state));
    let hash = (hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (1..=count).map(move |n| (hash >> (64 - 12 * n)) as usize % BITS)
}

/// The bits that a block must have to hold a match.
pub(super) struct Needs {
    lasting: Vec<usize>,
    /// For a block whose jobs have all ended, one of these too. Until then, queues and states change.
    settled: Vec<Vec<usize>>,
}

impl Needs {
    pub(super) fn of(filter: &JobFilter) -> Self {
        let words = filter.search.split_whitespace();
        let pieces = words.flat_map(|word| word.as_bytes().windows(word.len().min(PIECE)));
        let user = || filter.user.as_deref().map(Fact::User);
        let facts =
            pieces.map(Fact::Piece).chain(user()).chain(filter.name.as_deref().map(Fact::Name));
        let given = |state| {
            let queue = filter.queue.as_deref().map(Fact::Queue);
            let facts = user().into_iter().chain(queue).map(Some).chain([None]);
            facts.flat_map(|fact| bits(fact, state)).collect()
        };
        let states = filter.states().map(Some).chain(filter.states.is_empty().then_some(None));
        Self {
            lasting: facts.flat_map(|fact| bits(Some(fact), None)).collect(),
            settled: states.map(given).collect(),
        }
    }
}

struct Block {
    bits: FixedBitSet,
    is_settled: bool,
}

impl Block {
    fn of(entries: &[Entry]) -> Self {
        let (mut all, mut last_text) = (FixedBitSet::with_capacity(BITS), String::new());
        for entry in entries {
            for state in [None, entry.outcome] {
                let facts = entry.queues().map(Fact::Queue).chain([Fact::User(&entry.user)]);
                all.extend(facts.map(Some).chain([None]).flat_map(|fact| bits(fact, state)));
            }
            all.extend(bits(Some(Fact::Name(&entry.name)), None));
            let text = entry.text();
            if text != last_text {
                let pieces = (1..=PIECE).flat_map(|length| text.as_bytes().windows(length));
                all.extend(pieces.flat_map(|piece| bits(Some(Fact::Piece(piece)), None)));
                last_text = text;
            }
        }
        Self { bits: all, is_settled: entries.iter().all(|entry| entry.outcome.is_some()) }
    }

    fn may_hold(&self, needs: &Needs) -> bool {
        let has = |bits: &Vec<usize>| bits.iter().all(|&bit| self.bits.contains(bit));
        has(&needs.lasting) && (!self.is_settled || needs.settled.iter().any(has))
    }
}

/// By the ids' quotient.
#[derive(Clone, Default)]
pub(crate) struct Sieve(Arc<RwLock<BTreeMap<u64, Block>>>);

impl Sieve {
    /// An id no higher than `before`, with no match between the two.
    pub(super) fn skip(&self, mut before: u64, needs: &Needs) -> u64 {
        let blocks = self.0.read().unwrap_or_else(PoisonError::into_inner);
        for (number, block) in blocks.range(..before.div_ceil(BLOCK)).rev() {
            if number + 1 != before.div_ceil(BLOCK) || block.may_hold(needs) {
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
        let blocks = || self.0.write().unwrap_or_else(PoisonError::into_inner);
        let mut budget = BLOCKS_AT_ONCE;
        for number in (oldest..newest.min(before)).rev() {
            let (first, end) = (number * BLOCK, (number + 1) * BLOCK);
            let live = "SELECT 1 FROM jobs WHERE ended IS NULL AND id >= ? AND id < ? LIMIT 1";
            let known = blocks().get(&number).map(|block| block.is_settled);
            match known {
                Some(true) => continue,
                Some(false) if db.one(live, params![first, end], |_| Ok(()))?.is_some() => continue,
                _ => {}
            }
            let mut entries = listing::entries(db, Scope::All, end, BLOCK)?;
            entries.retain(|entry| entry.id >= first);
            let block = Block::of(&entries);
            blocks().insert(number, block);
            budget -= 1;
            if budget == 0 {
                return Ok(Some(number));
            }
        }
        blocks().retain(|&number, _| number >= oldest);
        Ok(None)
    }
}
