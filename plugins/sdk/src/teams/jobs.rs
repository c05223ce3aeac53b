//! Keeps each job in its line, and each group's use in step with the asks.

use std::{cmp::Reverse, collections::BTreeSet};

use super::{
    Amounts, Sharing, Standing, Teams, amounts,
    due::{self, Due},
    group::{GroupId, ROOT},
    standing::{minus, plus, times},
};
use crate::{Ask, AskId, JobId, Order, backlog, lanes::Entry};

/// Only a job's first few waiting stages are ordered by its use, and the rest go last. That bounds
/// the work after each start in a job of very many stages.
const STAGES_ORDERED: usize = 16;

pub(super) struct Job {
    pub(super) queue: GroupId,
    pub(super) line: GroupId,
    pub(super) used: Amounts,
    wanted: [i128; 3],
    pub(super) waiting: BTreeSet<AskId>,
    pub(super) due: Option<Box<Due>>,
}

/// Tasks that are stopping no longer count, and those with a promise of room already do.
pub(super) fn used_by(ask: &Ask) -> Amounts {
    times(amounts(&ask.each), ask.running + ask.copies + ask.promised - ask.stopping)
}

fn wanted_by(ask: &Ask) -> [i128; 3] {
    amounts(&ask.each).map(|each| i128::from(each) * i128::from(ask.pending))
}

impl<S: Sharing> Teams<S> {
    pub(super) fn set_job(&mut self, job: &crate::Job) {
        let queue = if S::FOLLOWS_TREE { self.groups.named(&job.queue) } else { ROOT };
        let is_shared = matches!(self.groups.order(queue), Order::Fifo | Order::Deadline);
        let is_shared = is_shared && self.groups.user_floor(queue).is_none();
        let line = self.groups.line(queue, if is_shared { "" } else { &job.user });
        let (id, (used, wanted, waiting)) = (job.id, Default::default());
        let due = job.deadline.map(|deadline| Due::new(job.submitted, deadline).into());
        let job = self.jobs.entry(id).or_insert(Job { queue, line, used, wanted, waiting, due });
        let (before, waiting) = (std::mem::replace(&mut job.line, line), job.waiting.clone());
        // The job comes again when its queue's order may have changed.
        if before != line {
            for ask in waiting.iter().filter_map(|ask| self.asks.get(ask)) {
                let entry = Entry { pending: 0, ..backlog::entry(Default::default(), ask, None) };
                self.groups.file(before, ask.id, entry);
            }
            for (line, sign) in [(before, -1), (line, 1)] {
                let group = &mut self.groups[line];
                group.used = if sign > 0 { plus } else { minus }(group.used, job.used);
                group.wanted = std::array::from_fn(|r| group.wanted[r] + sign * job.wanted[r]);
            }
        }
        self.update_outlook(id);
        for (number, &ask) in waiting.iter().enumerate() {
            self.file(id, ask, number < STAGES_ORDERED);
        }
        if before != line {
            [before, line].into_iter().for_each(|line| self.groups.rank_path(line));
        }
    }

    pub(super) fn remove_ask(&mut self, id: AskId) {
        self.change_ask(id, |ask| {
            (ask.pending, ask.promised, ask.running, ask.stopping) = (0, 0, 0, 0);
        });
        let Some(Ask { job, .. }) = self.asks.remove(&id) else { return };
        if self
            .jobs
            .get_mut(&job)
            .and_then(|job| job.due.as_mut())
            .is_some_and(|due| due.asks.remove(&id))
        {
            self.reorder(job);
        }
    }

    /// Applies what the policy's own act did, which the host confirms later.
    pub(super) fn change_ask(&mut self, id: AskId, change: impl FnOnce(&mut Ask)) {
        if let Some(mut ask) = self.asks.get(&id).cloned() {
            change(&mut ask);
            self.set_ask(ask);
        }
    }

    pub(super) fn set_ask(&mut self, ask: Ask) {
        let (id, job_id) = (ask.id, ask.job);
        let Some(job) = self.jobs.get_mut(&job_id) else { return };
        let (used, mut wanted, waits) = (used_by(&ask), wanted_by(&ask), ask.pending > 0);
        let old = self.asks.insert(id, ask);
        let (used_before, waited) = old.as_ref().map_or(([0; 3], false), |old| {
            let before = wanted_by(old);
            wanted = std::array::from_fn(|r| wanted[r] - before[r]);
            (used_by(old), old.pending > 0)
        });
        let is_changed = used != used_before || wanted != [0; 3];
        job.due.iter_mut().for_each(|due| _ = due.asks.insert(id));
        if !is_changed && !waits && job.due.is_none() {
            return;
        }
        let update = |total_used: &mut Amounts, total_wanted: &mut [i128; 3]| {
            *total_used = minus(plus(*total_used, used), used_before);
            *total_wanted = std::array::from_fn(|r| total_wanted[r] + wanted[r]);
        };
        update(&mut job.used, &mut job.wanted);
        let line = job.line;
        self.groups.change(line, |group| update(&mut group.used, &mut group.wanted));
        let _ = if waits { job.waiting.insert(id) } else { job.waiting.remove(&id) };
        let is_ordered = job.waiting.iter().take(STAGES_ORDERED).any(|&first| first == id);
        if (waits || waited) && !is_ordered {
            self.file(job_id, id, false);
        }
        self.reorder(job_id);
        self.groups.rank_path(line);
    }

    fn file(&mut self, job: JobId, ask: AskId, is_ordered: bool) {
        let (Some(job), Some(ask)) = (self.jobs.get(&job), self.asks.get(&ask)) else { return };
        let key = match self.groups.order(job.queue) {
            Order::Fifo => 0,
            _ if !is_ordered => u64::MAX,
            Order::Deadline => due::key(job.due.as_deref()),
            order => {
                let standing =
                    Standing { used: job.used, past: [0.0; 3], total: self.groups.total, order };
                standing.part().0.to_bits()
            }
        };
        let entry = backlog::entry((Reverse(ask.priority), key), ask, None);
        self.groups.file(job.line, ask.id, entry);
    }

    /// Also files the stage that a newcomer may have pushed out of the first few.
    pub(super) fn reorder(&mut self, job: JobId) {
        self.update_outlook(job);
        let mut after = None;
        for number in 0..=STAGES_ORDERED {
            let rest = |job: &Job| job.waiting.range(after.map_or(0, |a| a + 1)..).next().copied();
            let Some(ask) = self.jobs.get(&job).and_then(rest) else { return };
            self.file(job, ask, number < STAGES_ORDERED);
            after = Some(ask);
        }
    }

    /// Call when the cluster's size has changed.
    pub(super) fn reorder_jobs(&mut self) {
        let jobs = self.jobs.iter().filter(|(_, job)| {
            (job.used != [0; 3] || job.due.is_some()) && !job.waiting.is_empty()
        });
        jobs.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|job| self.reorder(job));
    }
}
