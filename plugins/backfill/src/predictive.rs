//! The default mode. Cheap jobs go first, and fill gaps on their predicted run times.
//! A job that has waited too long takes over the reservation, and in the end predictions stop
//! counting against it, so time limits guarantee its start.

use std::{cmp::Reverse, collections::BTreeSet};

use heddle_policy::{Ask, AskId, Backlog, Basis, Event, Instant, JobId, Millis, cluster};
use rustc_hash::FxHashMap;

use crate::history::{Runs, width};

/// Only each user's oldest few asks are predicted from history. That bounds the work after each
/// end, and keeps one quick run from sending a user's whole backlog to the front.
const PREDICTED_PER_USER: usize = 8;
/// Where jobs are short, patience is at most this many mean run times.
const PATIENCE_IN_RUNS: u64 = 24;

type Priority = Reverse<i32>;

#[derive(Default)]
struct User {
    runs: Runs,
    waiting: BTreeSet<AskId>,
    predicted: Vec<AskId>,
}

#[derive(Default)]
pub(crate) struct Predictive {
    longest_patience: Millis,
    backlog: Backlog<(Priority, i32)>,
    waiting: FxHashMap<AskId, Ask>,
    /// By when each one's patience starts to run.
    ageing: BTreeSet<(Priority, Instant, AskId)>,
    user_ids: FxHashMap<String, usize>,
    users: Vec<User>,
    owners: FxHashMap<JobId, usize>,
    /// Users whose predictions are out of date.
    stale: BTreeSet<usize>,
    /// The total time and the number of all kept runs.
    all_runs: (Millis, u64),
}

/// Files the ask by cost: roughly the machine time that it takes, over the hurt that a wait does.
fn file(backlog: &mut Backlog<(Priority, i32)>, ask: &Ask, runs: &Runs) {
    let (each, time) = (&ask.each, runs.predict(ask));
    // A GPU, or 64 GiB, is taken to be worth eight CPUs.
    let size = each.cpu_millis.max(8 * each.gpu_millis).max(each.memory_mib / 8) * width(ask);
    let cost = time.harmonic.ln()
        + 0.5 * (size as f64).ln()
        + 0.3 * time.mean.ln()
        + 0.2 * time.limit.ln();
    backlog.update_expecting(
        (Reverse(ask.priority), (cost * 100.0) as i32),
        ask,
        Some(time.mean as Millis),
    );
}

impl Predictive {
    pub(crate) fn new(longest_patience: Millis) -> Self {
        Self { longest_patience, ..Self::default() }
    }

    fn user(&mut self, name: &str) -> usize {
        self.user_ids.get(name).copied().unwrap_or_else(|| {
            self.user_ids.insert(name.into(), self.users.len());
            self.users.push(User::default());
            self.users.len() - 1
        })
    }

    /// Whoever asks for a long time can bear a longer wait.
    fn age_key(&self, ask: &Ask) -> (Priority, Instant, AskId) {
        let allowance = 2 * ask.time_limit.unwrap_or(0).min(self.longest_patience);
        (Reverse(ask.priority), ask.waiting_since + allowance, ask.id)
    }

    pub(crate) fn observe(&mut self, event: Event) {
        match event {
            Event::JobChanged(job) => {
                let user = self.user(&job.user);
                self.owners.insert(job.id, user);
            }
            Event::JobRemoved(job) => _ = self.owners.remove(&job),
            Event::AskChanged(ask) if ask.pending > 0 => self.add(ask),
            Event::AskChanged(Ask { id, .. }) | Event::AskRemoved(id) => self.remove(id),
            Event::Ran(run) => {
                let (user, took) = (self.user(&run.user), run.took);
                let displaced = self.users[user].runs.add(run);
                self.all_runs.0 =
                    self.all_runs.0 + took - displaced.as_ref().map_or(0, |run| run.took);
                self.all_runs.1 += u64::from(displaced.is_none());
                self.stale.insert(user);
            }
            _ => {}
        }
    }

    fn add(&mut self, ask: Ask) {
        self.remove(ask.id);
        let Some(&id) = self.owners.get(&ask.job) else { return };
        let user = &mut self.users[id];
        user.waiting.insert(ask.id);
        if user.waiting.iter().take(PREDICTED_PER_USER).any(|&first| first == ask.id) {
            self.stale.insert(id);
        } else {
            file(&mut self.backlog, &ask, &Runs::default());
        }
        self.ageing.insert(self.age_key(&ask));
        self.waiting.insert(ask.id, ask);
    }

    fn remove(&mut self, id: AskId) {
        let Some(ask) = self.waiting.remove(&id) else { return };
        self.backlog.remove(id);
        self.ageing.remove(&self.age_key(&ask));
        if let Some(&user) = self.owners.get(&ask.job) {
            self.users[user].waiting.remove(&id);
            if self.users[user].predicted.contains(&id) {
                self.stale.insert(user);
            }
        }
    }

    fn predict_again(&mut self) {
        while let Some(user) = self.stale.pop_first() {
            let User { runs, waiting, predicted } = &mut self.users[user];
            let first: Vec<_> = waiting.iter().copied().take(PREDICTED_PER_USER).collect();
            let displaced = predicted.iter().filter(|id| !first.contains(id));
            for ask in displaced.filter_map(|id| self.waiting.get(id)) {
                file(&mut self.backlog, ask, &Runs::default());
            }
            for ask in first.iter().filter_map(|id| self.waiting.get(id)) {
                file(&mut self.backlog, ask, runs);
            }
            *predicted = first;
        }
    }

    /// Of the asks with the highest priority, the one whose patience ran out first, and when.
    fn overdue(&self, now: Instant) -> Option<(AskId, Instant)> {
        let mean_run = self.all_runs.0.checked_div(self.all_runs.1);
        let patience =
            mean_run.map_or(Millis::MAX, |mean| mean * PATIENCE_IN_RUNS).min(self.longest_patience);
        let &(_, from, ask) = self.ageing.first()?;
        (from + patience <= now).then_some((ask, from + patience))
    }

    pub(crate) fn schedule(&mut self, now: Instant) {
        self.predict_again();
        while let Some((ask, due)) = self.overdue(now) {
            if self.backlog.start(ask, Basis::Limits).is_ok() {
                self.remove(ask);
                continue;
            }
            let _ = cluster::reserve(ask, false);
            // Jobs that outlast their predictions could put it off for ever.
            let since = self.waiting.get(&ask).map_or(due, |ask| ask.waiting_since);
            let trusts_predictions = now < due + (due - since) / 2;
            return self.backlog.fill_gaps(if trusts_predictions {
                Basis::Expectations
            } else {
                Basis::Limits
            });
        }
        self.backlog.start_all(true, Basis::Expectations);
    }
}
