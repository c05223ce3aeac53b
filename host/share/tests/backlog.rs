//! Filling gaps starts what a plain pass over every ask would, however many shapes wait.

use heddle_share::{
    backlog::{Backlog, Room, Stop},
    lanes::{Basis, Entry, Length},
};
use rand::{RngExt, SeedableRng, rngs::StdRng};

const RESERVED_FROM: u64 = 10;
const ACCOUNT_OVER_LIMIT: u64 = 1;

/// Two nodes, of which the second is reserved. A shape's id is its size.
#[derive(Clone)]
struct Nodes {
    asks: Vec<Entry<u8>>,
    free: [u64; 2],
    started: Vec<u64>,
    listings: u32,
}

impl Room for Nodes {
    fn place(&mut self, ask: u64, expected: Option<u64>) -> Result<u32, Stop> {
        let Entry { shape: size, account, .. } = self.asks[ask as usize];
        if account == ACCOUNT_OVER_LIMIT {
            return Err(Stop::OverLimit);
        }
        let node = self.free.iter().position(|&free| free >= size).ok_or(Stop::Other)?;
        if node == 1 && expected.is_none_or(|time| time > RESERVED_FROM) {
            return Err(Stop::Reserved);
        }
        self.free[node] -= size;
        self.started.push(ask);
        Ok(1)
    }

    fn reserve(&mut self, _: u64, _: bool) {}

    fn openings(&mut self) -> impl Iterator<Item = (u64, Option<u64>)> {
        self.listings += 1;
        let [open, held] = self.free;
        (1..=open.max(held)).map(move |size| (size, (size > open).then_some(RESERVED_FROM)))
    }
}

fn fill(seed: u64, shapes: u64, free: [u64; 2]) -> Nodes {
    let mut random = StdRng::seed_from_u64(seed);
    let entry = |job| Entry {
        key: random.random_range(0..2),
        job,
        shape: random.random_range(1..=shapes),
        account: random.random_range(0..4),
        length: Length::new(Some(random.random_range(1..200)), None),
        pending: 1,
    };
    let asks = (0..4 * shapes).map(entry).collect();
    let mut nodes = Nodes { asks, free, started: Vec::new(), listings: 0 };
    let (mut plain, mut in_order) = (nodes.clone(), nodes.asks.clone());
    in_order.sort_by_key(|ask| ask.key);
    for ask in in_order {
        let _ = plain.place(ask.job, Some(ask.length.on(Basis::Limits)));
    }
    let mut backlog = Backlog::default();
    nodes.asks.iter().for_each(|&ask| backlog.set(ask.job, ask));
    backlog.fill_gaps(&mut nodes, Basis::Limits);
    assert_eq!(nodes.started, plain.started, "seed {seed}");
    nodes
}

#[test]
fn gaps_are_filled_in_order() {
    for seed in 0..120 {
        let shapes = [5, 100, 600][seed as usize % 3];
        fill(seed, shapes, [seed % 7 * shapes, seed % 5 * 20 * shapes]);
    }
}

#[test]
fn while_many_shapes_fit_they_are_not_listed() {
    let nodes = fill(0, 5_000, [50_000, 50_000]);
    assert!(nodes.started.len() > 20 && nodes.listings <= 3, "{} listings", nodes.listings);
}
