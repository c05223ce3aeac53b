//! What each queue and user holds.

use std::{collections::BTreeSet, ops::Range};

use rustc_hash::FxHashMap;

use super::{
    Amounts, DEFAULT_QUEUE, QueueTree, QueueView, amounts,
    limit::Waiter,
    tree::{Caps, Queue},
};
use crate::{AccountId, Instant, Name, StageSpec, timeline::Calendar};

/// Whose a job is: a position in the tree, and a number that stands for the user.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Seat {
    pub(crate) queue: u32,
    pub(super) user: u32,
}

/// One task, as limits see it.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Charge {
    pub(crate) seat: Seat,
    pub(crate) each: Amounts,
    /// How many must start together.
    pub(crate) members: u32,
    pub(crate) preemptible: bool,
    pub(crate) priority: i32,
    /// No task of its job has started yet.
    pub(crate) is_first: bool,
    /// When it would run, as far as slots are concerned. Unless it has a slot itself, that is for
    /// ever, so that one refusal holds for its whole lane.
    pub(crate) during: (Instant, Instant),
    pub(crate) is_booked: bool,
    pub(crate) is_master: bool,
}

impl Charge {
    pub(crate) fn new(seat: Seat, stage: &StageSpec) -> Self {
        let (each, members) = (amounts(&stage.each), stage.members());
        let preemptible = stage.requeue_on.preempt;
        Self {
            seat,
            each,
            members,
            preemptible,
            priority: 0,
            is_first: true,
            during: (0, Instant::MAX),
            is_booked: false,
            is_master: stage.role.is_master(),
        }
    }

    /// A promise outranks waiters, and its job has a place among the running ones already.
    pub(crate) fn booked(self, time: Range<Instant>) -> Self {
        Self { during: (time.start, time.end), is_booked: true, is_first: false, ..self }
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Tally {
    pub(crate) used: Amounts,
    /// For tasks that wait only for room.
    pub(crate) wanted: [i128; 3],
    /// A job counts as running from its first start to its end.
    pub(crate) running_jobs: u32,
    pub(crate) waiting_jobs: u32,
}

/// Which of a queue's work a limit is on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Whose {
    All,
    User(u32),
    /// That which cannot be preempted, and so may not borrow.
    Firm,
    /// Application masters: all, and one user's.
    Masters,
    MastersOf(u32),
}

/// With the queue's position.
pub(super) type Scope = (usize, Whose);

pub(crate) struct Ledger {
    pub(crate) tree: QueueTree,
    /// These two are by position in the tree.
    pub(crate) views: Vec<QueueView>,
    pub(crate) tallies: Vec<Tally>,
    /// For the narrower scopes, where they have limits.
    parts: FxHashMap<Scope, Tally>,
    users: Vec<Name>,
    user_numbers: FxHashMap<Name, u32>,
    /// The accounts that each limit has refused since it last had more to give.
    pub(super) refused: FxHashMap<Scope, BTreeSet<AccountId>>,
    pub(super) waiters: FxHashMap<Scope, Waiter>,
    /// Use over time, for the limits that have slots booked under them.
    pub(super) calendars: FxHashMap<Scope, Calendar<[i64; 3]>>,
}

impl Default for Ledger {
    fn default() -> Self {
        Self::new(QueueTree::default())
    }
}

impl Caps {
    const NONE: Self = Self { maximum: [None; 3], running_jobs: None, waiting_jobs: None };

    pub(super) fn limit_starts(&self) -> bool {
        self.running_jobs.is_some() || self.maximum.iter().any(Option::is_some)
    }
}

/// Narrowest first.
fn scopes(tree: &QueueTree, seat: Seat) -> impl Iterator<Item = Scope> {
    let (own, queue) = (seat.queue as usize, &tree.queues[seat.queue as usize]);
    let is_capped = queue.settings.preempt && queue.settings.preemptible && !queue.removed;
    let above = tree.path(own).flat_map(move |position| {
        let caps = &tree.queues[position].user_caps;
        let counts_users = caps.limit_starts() || caps.waiting_jobs.is_some();
        let user = counts_users.then_some((position, Whose::User(seat.user)));
        user.into_iter().chain([(position, Whose::All)])
    });
    is_capped.then_some((own, Whose::Firm)).into_iter().chain(above)
}

impl Ledger {
    pub(crate) fn new(tree: QueueTree) -> Self {
        let (parts, users, user_numbers, refused, waiters, calendars) = Default::default();
        let views = tree.views(Amounts::default(), |_| false);
        let tallies = vec![Tally::default(); tree.queues.len()];
        Self { tree, views, tallies, parts, users, user_numbers, refused, waiters, calendars }
    }

    /// A name that the tree lacks, as in a replayed log, leads to the default queue.
    pub(crate) fn seat(&mut self, queue: &str, user: &Name) -> Seat {
        let queue = self.tree.position(queue).or_else(|| self.tree.position(DEFAULT_QUEUE));
        let user = self.user_numbers.get(user).copied().unwrap_or_else(|| {
            self.users.push(user.clone());
            *self.user_numbers.entry(user.clone()).or_insert(self.users.len() as u32 - 1)
        });
        Seat { queue: queue.unwrap_or(0) as u32, user }
    }

    pub(crate) fn queue(&self, seat: Seat) -> &Queue {
        &self.tree.queues[seat.queue as usize]
    }

    pub(super) fn user(&self, whose: Whose) -> Option<Name> {
        let (Whose::User(number) | Whose::MastersOf(number)) = whose else { return None };
        Some(self.users[number as usize].clone())
    }

    pub(crate) fn has_jobs(&self, queue: usize) -> bool {
        self.tallies[queue].running_jobs + self.tallies[queue].waiting_jobs > 0
    }

    /// A removed queue whose last job has ended.
    pub(crate) fn is_gone(&self, queue: usize) -> bool {
        self.tree.queues[queue].removed && !self.has_jobs(queue)
    }

    pub(super) fn scopes(&self, seat: Seat) -> impl Iterator<Item = Scope> {
        scopes(&self.tree, seat)
    }

    pub(super) fn caps(&self, (queue, whose): Scope) -> &Caps {
        match whose {
            Whose::All => &self.tree.queues[queue].caps,
            Whose::User(_) => &self.tree.queues[queue].user_caps,
            Whose::Firm | Whose::Masters | Whose::MastersOf(_) => &Caps::NONE,
        }
    }

    pub(super) fn tally(&self, scope: Scope) -> Tally {
        match scope {
            (queue, Whose::All) => self.tallies[queue],
            _ => self.parts.get(&scope).copied().unwrap_or_default(),
        }
    }

    fn change(&mut self, seat: Seat, is_firm: bool, change: impl Fn(&mut Tally)) {
        for scope in scopes(&self.tree, seat) {
            match scope {
                (queue, Whose::All) => change(&mut self.tallies[queue]),
                (_, Whose::Firm) if !is_firm => {}
                _ => change(self.parts.entry(scope).or_default()),
            }
        }
    }

    pub(crate) fn count_job(&mut self, seat: Seat, has_begun: bool, change: i32) {
        self.change(seat, false, |tally| {
            let jobs = if has_begun { &mut tally.running_jobs } else { &mut tally.waiting_jobs };
            *jobs = jobs.saturating_add_signed(change);
        });
    }

    pub(crate) fn hold(&mut self, charge: Charge, tasks: i64) {
        let hold = |tally: &mut Tally| {
            for (used, each) in tally.used.iter_mut().zip(charge.each) {
                *used = used.saturating_add_signed(each as i64 * tasks);
            }
        };
        self.change(charge.seat, !charge.preemptible, hold);
        if charge.is_master {
            for scope in charge.seat.master_scopes() {
                hold(self.parts.entry(scope).or_default());
            }
        }
    }

    pub(crate) fn want(&mut self, Charge { seat, each, .. }: Charge, tasks: i64) {
        self.change(seat, false, |tally| {
            for (wanted, each) in tally.wanted.iter_mut().zip(each) {
                *wanted += i128::from(each) * i128::from(tasks);
            }
        });
    }

    /// Whether the two have counted the same, for invariant checks.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        let by_name = |ledger: &Self| -> FxHashMap<_, _> {
            let parts = ledger.parts.iter().filter(|(_, tally)| **tally != Tally::default());
            parts
                .map(|(&(queue, whose), &tally)| {
                    ((queue, std::mem::discriminant(&whose), ledger.user(whose)), tally)
                })
                .collect()
        };
        self.tallies == other.tallies && by_name(self) == by_name(other)
    }
}
