//! Changing the queue tree under live jobs, and keeping its amounts in step with the nodes.

use std::sync::Arc;

use rustc_hash::FxHashSet;

use super::{Cluster, Refusal};
use crate::{
    Amounts, AskId, Event, JobId, QueueError, QueueTree, QueueView,
    job::Job,
    queue::{Ledger, Seat, amounts},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "kebab-case")]
pub enum QueueState {
    Open,
    Closed,
    /// It has been removed, and goes when its last job ends.
    Draining,
}

/// A queue, with all that is below it.
#[derive(Debug, Clone, PartialEq)]
pub struct QueueStatus {
    pub view: QueueView,
    pub state: QueueState,
    pub used: Amounts,
    /// What it would use if every task that waits only for room were running.
    pub demand: Amounts,
    pub running_jobs: u32,
    pub waiting_jobs: u32,
}

/// Enters all that the job counts for, and gives its seat.
pub(super) fn enter(ledger: &mut Ledger, job: &Job) -> Seat {
    let seat = ledger.seat(&job.view.queue, &job.view.owner.user);
    ledger.count_job(seat, job.has_begun, 1);
    for stage in job.stages.iter().filter(|stage| !stage.closed) {
        let charge = crate::queue::Charge { seat, ..job.charge(stage) };
        ledger.hold(charge, stage.running.len() as i64 + i64::from(stage.promised));
        ledger.want(charge, stage.wanted.into());
    }
    seat
}

impl Cluster {
    pub fn queue_tree(&self) -> &QueueTree {
        &self.ledger.tree
    }

    /// Running tasks go on, whatever the new limits. A queue that `tree` lacks stays, closed, for
    /// as long as it has jobs. It costs as much as there are jobs.
    pub fn set_queues(&mut self, tree: QueueTree) -> Result<(), QueueError> {
        let tree = tree.keeping(&self.ledger.tree, |queue| self.ledger.has_jobs(queue))?;
        if tree == self.ledger.tree {
            return Ok(());
        }
        let has_moved = |job: &&Job| {
            let nodes = tree.position(&job.view.queue).map(|at| &tree.queues[at].settings.nodes);
            nodes != Some(&self.ledger.queue(job.seat).settings.nodes)
        };
        let moved = self.jobs.values().map(|job| &**job).filter(has_moved);
        let moved: FxHashSet<_> = moved.map(|job| job.view.id).collect();
        self.break_promises(|promise| moved.contains(&promise.ask.job()));
        self.ease(None);
        let asks = Vec::from_iter(self.plans.slots.keys().copied());
        let plans: Vec<_> =
            asks.into_iter().map(|a| (a, self.replace_slots(a, [].into()))).collect();
        let old = std::mem::replace(&mut self.ledger, Ledger::new(tree));
        let jobs: Vec<_> = self.job_order.iter().copied().collect();
        for &id in &jobs {
            self.reseat(id, &old);
        }
        plans.into_iter().for_each(|(ask, slots)| _ = self.replace_slots(ask, slots));
        self.index_preemptible();
        self.review_queues();
        self.unplan_forbidden();
        jobs.into_iter().for_each(|id| self.job_changed(id));
        Ok(())
    }

    fn reseat(&mut self, id: JobId, old: &Ledger) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let old_nodes = &old.queue(job.seat).settings.nodes;
        job.seat = enter(&mut self.ledger, job);
        if self.ledger.queue(job.seat).settings.nodes != *old_nodes {
            self.reshape(id);
        }
    }

    /// Call when the nodes that the job's queue or user may use have changed.
    pub(super) fn reshape(&mut self, id: JobId) {
        self.asks_of(id).for_each(|ask| self.reshape_stage(ask));
    }

    pub(super) fn reshape_stage(&mut self, ask: AskId) {
        let Some(job) = self.jobs.get_mut(&ask.job()) else { return };
        let (nodes, user) = (&self.ledger.queue(job.seat).settings.nodes, &job.view.owner.user);
        let stage = &mut job.stages[ask.stage() as usize];
        if stage.closed {
            return;
        }
        let located = job.application.as_ref().and_then(|a| a.locate(ask.stage(), &stage.spec));
        let spec = located.as_ref().unwrap_or(&stage.spec);
        let shape = self.shapes.acquire(ask, spec, nodes, user, &mut self.fleet);
        let old = std::mem::replace(&mut stage.shape, shape);
        if shape != old {
            // Only a limit on each node makes presence count.
            let present = stage.running.iter().take_while(|_| stage.spec.tasks_per_node.is_some());
            for attempt in present.filter_map(|id| self.attempts.get(id)) {
                self.shapes[old].count_presence(attempt.node, -1);
                self.shapes[shape].count_presence(attempt.node, 1);
            }
            if stage.wanted > 0 {
                self.shapes[old].waiting.remove(&ask);
                self.shapes[shape].waiting.insert(ask);
            }
            self.reservations.fulfil(ask);
        }
        self.shapes.release(old, &mut self.fleet);
    }

    /// Works out each queue's amounts for the ready nodes, and tells policies what changed.
    pub(super) fn review_queues(&mut self) {
        let (total, ledger) = (self.fleet.totals.capacity, &mut self.ledger);
        ledger.views = ledger.tree.views(total, |queue| ledger.is_gone(queue));
        ledger.review_waiters(|ask| {
            let job = self.jobs.get(&ask.job())?;
            Some(job.charge(job.stages.get(ask.stage() as usize)?))
        });
        let mut before = std::mem::take(&mut self.told_queues);
        for position in 0..self.ledger.views.len() {
            let view = &self.ledger.views[position];
            if self.ledger.is_gone(position) {
                continue;
            }
            let told = before.remove(&view.name).filter(|told| **told == *view);
            let (is_news, view) = (told.is_none(), told.unwrap_or_else(|| Arc::new(view.clone())));
            self.told_queues.insert(view.name.clone(), view.clone());
            if is_news {
                self.tell(Event::QueueChanged(view));
            }
        }
        before.into_keys().rev().for_each(|name| self.tell(Event::QueueRemoved(name)));
        self.ease(None);
        self.needs_round = true;
    }

    /// Each parent comes before its children.
    pub(super) fn queue_views(&self) -> impl Iterator<Item = &Arc<QueueView>> {
        self.ledger.views.iter().filter_map(|view| self.told_queues.get(&view.name))
    }

    /// Each queue is followed by all that is below it.
    pub fn queues(&mut self) -> Vec<QueueStatus> {
        self.review_shapes();
        let ledger = &self.ledger;
        // Promised room is still in the use of the tasks that are leaving it.
        let mut promised = vec![[0; 3]; ledger.views.len()];
        for promise in &self.preemptions.promises {
            let Some((job, stage)) = self.stage(promise.ask) else { continue };
            let (each, tasks) = (amounts(&stage.spec.each), promise.places.len() as u64);
            for queue in ledger.tree.path(job.seat.queue as usize) {
                promised[queue] = std::array::from_fn(|r| promised[queue][r] + each[r] * tasks);
            }
        }
        let status = |position: usize| {
            let (queue, tally) = (&ledger.tree.queues[position], ledger.tallies[position]);
            let demand = |r: usize| i128::from(tally.used[r]) + tally.wanted[r];
            QueueStatus {
                view: ledger.views[position].clone(),
                state: match (queue.removed, queue.settings.closed) {
                    (true, _) => QueueState::Draining,
                    (_, true) => QueueState::Closed,
                    _ => QueueState::Open,
                },
                used: std::array::from_fn(|r| tally.used[r] - promised[position][r]),
                demand: std::array::from_fn(|r| demand(r).try_into().unwrap_or(u64::MAX)),
                running_jobs: tally.running_jobs,
                waiting_jobs: tally.waiting_jobs,
            }
        };
        (0..ledger.views.len()).filter(|&queue| !ledger.is_gone(queue)).map(status).collect()
    }

    /// How many of the ask's tasks its limits allow now. After a refusal, policies are told when
    /// it is worth asking again.
    pub fn allowance(&mut self, ask: AskId) -> Result<u32, Refusal> {
        let (job, stage) = self.stage(ask).ok_or(Refusal::UnknownId)?;
        let charge = job.charge(stage);
        self.ledger.allowance(charge).map_err(|limit| {
            self.ledger.note_refusal(ask, charge, &limit);
            Refusal::OverLimit
        })
    }

    pub(super) fn ease(&mut self, seat: Option<Seat>) {
        for account in self.ledger.take_eased(seat) {
            self.tell(Event::LimitEased(account));
        }
    }

    /// Counts the job as running, if it was not.
    pub(super) fn begin(&mut self, id: JobId) {
        let Some(job) = self.jobs.get_mut(&id).filter(|job| !job.has_begun) else { return };
        job.has_begun = true;
        self.ledger.count_job(job.seat, false, -1);
        self.ledger.count_job(job.seat, true, 1);
        // Its stages have moved to an account that limits on running jobs do not hold up.
        if self.ledger.limits_running_jobs(job.seat) {
            self.needs_round = true;
            self.asks_of(id).for_each(|ask| self.touch(ask));
            // It may have taken the place of a waiter, for which nothing is held meanwhile.
            if self.ledger.is_holding_back() {
                self.ease(None);
            }
        }
    }
}
