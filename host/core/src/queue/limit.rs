//! Whether a queue or a user may hold more.
//!
//! Small tasks could keep a large one under a limit for ever. So the first ask that a limit refuses
//! becomes its **waiter**. Once smaller tasks have passed it with as much as the whole limit, the
//! waiter's need is held back from all but more urgent work.

use std::{collections::BTreeSet, fmt};

use super::{
    Amounts, Charge, Ledger, Seat,
    amount::show,
    ledger::{Scope, Tally, Whose},
};
use crate::{AccountId, AskId, JobId, Name};

/// The limit that stands in some work's way.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Limit {
    queue: Name,
    user: Option<Name>,
    scope: Scope,
    kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Amount { resource: usize, used: u64, needed: u64, allowed: u64, held_for: Option<JobId> },
    RunningJobs(u32),
    WaitingJobs(u32),
}

impl Limit {
    fn is_on_masters(&self) -> bool {
        matches!(self.scope.1, Whose::Masters | Whose::MastersOf(_))
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (who, key) = match &self.user {
            Some(user) => (format!("user {user} in queue {}", self.queue), "user-"),
            None => (format!("queue {}", self.queue), ""),
        };
        match self.kind {
            Kind::Amount { resource, used, needed, allowed, held_for } => {
                let [used, needed, allowed] = [used, needed, allowed].map(|n| show(resource, n));
                write!(f, "it needs {needed}; ")?;
                if self.scope.1 == Whose::Firm {
                    write!(f, "jobs without `--requeue-on preempt` must stay within ")?;
                    write!(f, "the guarantee of {who}, {allowed}, and they use {used}")?;
                } else if self.is_on_masters() {
                    write!(
                        f,
                        "the masters of {who} may have {allowed} (master-percent), and use {used}"
                    )?;
                } else {
                    write!(f, "{who} has a {key}maximum of {allowed}, and uses {used}")?;
                }
                held_for.map_or(Ok(()), |job| write!(f, "; the rest is held for job {job}"))
            }
            Kind::RunningJobs(most) => write!(f, "{who} is at its {key}max-running-jobs, {most}"),
            Kind::WaitingJobs(most) => write!(f, "{who} is at its {key}max-waiting-jobs, {most}"),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Waiter {
    ask: AskId,
    priority: i32,
    need: Amounts,
    /// Its seat, if its job had not begun when it was refused.
    yet_to_begin: Option<Seat>,
    passed: Amounts,
    is_holding: bool,
}

impl Charge {
    fn need(self) -> Amounts {
        self.each.map(|each| each * u64::from(self.members))
    }
}

impl Ledger {
    /// The scopes that can refuse the charge, narrowest first.
    pub(super) fn limits(&self, charge: Charge) -> impl Iterator<Item = Scope> {
        self.scopes(charge.seat).filter(move |&scope| match scope.1 {
            Whose::Firm => !charge.preemptible,
            _ => self.caps(scope).limit_starts(),
        })
    }

    /// What the scope may hold of each resource that it limits.
    fn allowed(&self, scope: Scope) -> [Option<u64>; 3] {
        let (view, stated) = (&self.views[scope.0], self.caps(scope).maximum);
        std::array::from_fn(|r| match scope.1 {
            Whose::Firm => Some(view.guarantee[r]),
            Whose::All => stated[r].map(|_| view.maximum[r]),
            Whose::User(_) => stated[r].map(|_| view.user_maximum[r]),
            Whose::Masters | Whose::MastersOf(_) => None,
        })
    }

    pub(super) fn limit(&self, scope: Scope, kind: Kind) -> Limit {
        let queue = self.tree.queues[scope.0].name.clone();
        Limit { queue, user: self.user(scope.1), scope, kind }
    }

    pub(crate) fn limits_running_jobs(&self, seat: Seat) -> bool {
        self.scopes(seat).any(|scope| self.caps(scope).running_jobs.is_some())
    }

    pub(crate) fn check_waiting(&self, seat: Seat) -> Result<(), Limit> {
        self.scopes(seat).try_for_each(|scope| match self.caps(scope).waiting_jobs {
            Some(most) if self.tally(scope).waiting_jobs >= most => {
                Err(self.limit(scope, Kind::WaitingJobs(most)))
            }
            _ => Ok(()),
        })
    }

    /// How many such tasks may start now, which is at least a whole gang.
    pub(crate) fn allowance(&self, charge: Charge) -> Result<u32, Limit> {
        self.check_master(charge)?;
        // One that waits for running jobs to end must not hold those up.
        let is_full = |scope| {
            self.caps(scope).running_jobs.is_some_and(|most| self.tally(scope).running_jobs >= most)
        };
        let may_begin = |waiter: &Waiter| {
            waiter.yet_to_begin.is_none_or(|seat| !self.scopes(seat).any(is_full))
        };
        let holder = |scope| {
            self.waiters.get(&scope).filter(|waiter| waiter.is_holding && may_begin(waiter))
        };
        // Two waiters must not hold each other up.
        let is_holder = |scope| holder(scope).is_some_and(|waiter| waiter.need == charge.need());
        let is_free =
            self.waiters.is_empty() || charge.is_booked || self.limits(charge).any(is_holder);
        self.limits(charge).try_fold(u32::MAX, |count, scope| {
            let held = holder(scope).filter(|w| !is_free && w.priority >= charge.priority);
            Ok(count.min(self.headroom(scope, self.peak(scope, charge), charge, held)?))
        })
    }

    /// What is left for the seat under every maximum and of the cluster: now, or if nothing ran.
    pub(crate) fn spare(&self, seat: Seat, is_now: bool) -> Amounts {
        let limits = self.scopes(seat).filter(|scope| scope.1 != Whose::Firm);
        let whole = ((0, Whose::All), self.views[0].maximum.map(Some));
        limits.map(|scope| (scope, self.allowed(scope))).chain([whole]).fold(
            [u64::MAX; 3],
            |least, (scope, allowed)| {
                let used = if is_now { self.tally(scope).used } else { [0; 3] };
                std::array::from_fn(|r| {
                    allowed[r].map_or(least[r], |most| least[r].min(most.saturating_sub(used[r])))
                })
            },
        )
    }

    /// Whether what is entered already passes one of the charge's limits while it would run.
    pub(crate) fn is_overbooked(&self, charge: Charge) -> bool {
        self.limits(charge).any(|scope| {
            let used = self.peak(scope, charge).used;
            (0..3).any(|r| {
                charge.each[r] > 0 && self.allowed(scope)[r].is_some_and(|most| used[r] > most)
            })
        })
    }

    pub(crate) fn check_running_jobs(&self, charge: Charge) -> Result<(), Limit> {
        let weightless = Charge { each: [0; 3], ..charge };
        self.allowance(weightless).map(drop)
    }

    /// The limit that would refuse the tasks even if nothing else ran.
    pub(crate) fn never_allows(&self, charge: Charge) -> Option<Limit> {
        self.limits(charge).find_map(|s| self.headroom(s, Tally::default(), charge, None).err())
    }

    fn headroom(
        &self,
        scope: Scope,
        tally: Tally,
        charge: Charge,
        held: Option<&Waiter>,
    ) -> Result<u32, Limit> {
        let most = self.caps(scope).running_jobs;
        if let Some(most) = most.filter(|&most| charge.is_first && tally.running_jobs >= most) {
            return Err(self.limit(scope, Kind::RunningJobs(most)));
        }
        let mut count = u64::from(u32::MAX);
        for (resource, allowed) in self.allowed(scope).into_iter().enumerate() {
            let (used, needed) = (tally.used[resource], charge.need()[resource]);
            let Some(allowed) = allowed.filter(|_| needed > 0) else { continue };
            let left = allowed.saturating_sub(used);
            let spare = left.saturating_sub(held.map_or(0, |waiter| waiter.need[resource]));
            if spare < needed {
                let held_for = held.filter(|_| left >= needed).map(|waiter| waiter.ask.job());
                let kind = Kind::Amount { resource, used, needed, allowed, held_for };
                return Err(self.limit(scope, kind));
            }
            count = count.min(spare / charge.each[resource]);
        }
        Ok(count as u32)
    }

    /// Packs all that tells the charge's limits from another's. It is 0 where there are none.
    pub(crate) fn account(&self, charge: Charge) -> AccountId {
        let (mut queue, mut user, mut is_firm, mut is_first) = (0, 0, false, false);
        for scope in self.limits(charge) {
            queue = queue.max(scope.0 as u64 + 1);
            is_firm |= scope.1 == Whose::Firm;
            is_first |= charge.is_first && self.caps(scope).running_jobs.is_some();
            if let Whose::User(number) = scope.1 {
                user = u64::from(number) + 1;
            }
        }
        if charge.is_master {
            (queue, user) = (u64::from(charge.seat.queue) + 1, u64::from(charge.seat.user) + 1);
        }
        AccountId(
            u64::from(charge.is_master) << 62
                | queue << 35
                | user << 2
                | u64::from(is_firm) << 1
                | u64::from(is_first),
        )
    }

    pub(crate) fn note_refusal(&mut self, ask: AskId, charge: Charge, limit: &Limit) {
        // The job may have begun in this very round, and the policy then knows only its old account.
        let accounts = [charge, Charge { is_first: true, ..charge }].map(|c| self.account(c));
        if limit.is_on_masters() {
            // The cap grows with what is free, so any end in the cluster may ease it.
            return self.refused.entry((0, Whose::All)).or_default().extend(accounts);
        }
        self.refused.entry(limit.scope).or_default().extend(accounts);
        if matches!(limit.kind, Kind::Amount { .. }) && self.never_allows(charge).is_none() {
            let (priority, need) = (charge.priority, charge.need());
            let yet_to_begin = charge.is_first.then_some(charge.seat);
            let waiter =
                Waiter { ask, priority, need, yet_to_begin, passed: [0; 3], is_holding: false };
            // One that nothing has passed is only in line, and gives way to a larger one.
            let first = self.waiters.entry(limit.scope).or_insert(waiter);
            if first.passed == [0; 3] && (priority, need) > (first.priority, first.need) {
                *first = waiter;
            }
        }
    }

    /// Call before the task is entered. Returns whether a waiter has had what it waited for.
    pub(crate) fn note_start(&mut self, charge: Charge) -> bool {
        if self.waiters.is_empty() {
            return false;
        }
        let (total, in_use) = (self.views[0].maximum, self.tally((0, Whose::All)).used);
        let mut is_met = false;
        for scope in self.limits(charge).collect::<Vec<_>>() {
            let (used, allowed) = (self.tally(scope).used, self.allowed(scope));
            let Some(waiter) = self.waiters.get_mut(&scope) else { continue };
            if waiter.need == charge.need() {
                is_met |= self.waiters.remove(&scope).is_some();
                continue;
            }
            // Holding back would be in vain while others have the room that it needs.
            if (0..3).any(|r| waiter.need[r] > used[r] + total[r].saturating_sub(in_use[r])) {
                continue;
            }
            for (r, allowed) in allowed.into_iter().enumerate().filter_map(|(r, a)| Some((r, a?))) {
                if waiter.need[r] > allowed.saturating_sub(used[r]) {
                    waiter.passed[r] += charge.each[r];
                    waiter.is_holding |= waiter.passed[r] >= allowed;
                }
            }
        }
        is_met
    }

    pub(crate) fn is_holding_back(&self) -> bool {
        self.waiters.values().any(|waiter| waiter.is_holding)
    }

    /// The ask no longer waits. Returns whether it was a waiter.
    pub(crate) fn forget(&mut self, ask: AskId, seat: Seat) -> bool {
        let is_its = |scope: &Scope| self.waiters.get(scope).is_some_and(|w| w.ask == ask);
        let scopes = (!self.waiters.is_empty()).then(|| self.scopes(seat).filter(is_its));
        let scopes: Vec<_> = scopes.into_iter().flatten().collect();
        scopes.iter().filter_map(|scope| self.waiters.remove(scope)).count() > 0
    }

    /// Call when amounts have changed. Nothing is held for a need that can no longer be met.
    pub(crate) fn review_waiters(&mut self, charge_of: impl Fn(AskId) -> Option<Charge>) {
        let mut waiters = std::mem::take(&mut self.waiters);
        waiters.retain(|_, w| charge_of(w.ask).is_some_and(|c| self.never_allows(c).is_none()));
        self.waiters = waiters;
    }

    /// The refused accounts that may pass now that the seat holds less, or with no seat, all.
    pub(crate) fn take_eased(&mut self, seat: Option<Seat>) -> BTreeSet<AccountId> {
        let scopes: Vec<_> = match seat {
            _ if self.refused.is_empty() => return BTreeSet::new(),
            Some(seat) => self.scopes(seat).collect(),
            None => self.refused.keys().copied().collect(),
        };
        scopes.iter().filter_map(|scope| self.refused.remove(scope)).flatten().collect()
    }
}
