//! Recomputes every count and index from scratch. Tests call this after each step.

use std::collections::BTreeSet;

use super::{Cluster, queues::enter, tasks::place_in_line};
use crate::{
    AskId, NodeState, Outcome,
    job::{Job, Stage},
    pool::{PoolId, Rank},
    queue::Ledger,
};

macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+));
        }
    };
}

impl Cluster {
    /// Describes the first broken invariant. It costs as much as the whole state.
    pub fn check(&self) -> Result<(), String> {
        self.check_nodes()?;
        self.check_attempts()?;
        self.check_ledger()?;
        self.check_gauges()?;
        let (mut waiting, mut running) = (0, 0);
        let mut shapes = BTreeSet::new();
        for (&id, job) in &self.jobs {
            let open: Vec<_> = (0..).zip(&job.stages).filter(|(_, stage)| !stage.closed).collect();
            require!(!open.is_empty(), "job {id} outlived its stages");
            require!(open.len() as u32 == job.unfinished_stages, "job {id} miscounts its stages");
            let knows = |other| self.jobs.get(other).is_some_and(|p| p.children.contains(&id));
            require!(job.parents.keys().all(knows), "job {id} waits for a job that is gone");
            for (index, stage) in open {
                self.check_stage(AskId::new(id, index), job, stage)?;
                waiting += usize::from(stage.wanted > 0);
                running += stage.running.len();
                shapes.insert(stage.shape);
            }
        }
        require!(self.job_order.len() == self.jobs.len(), "the order of jobs is out of step");
        require!(running == self.attempts.len(), "an attempt belongs to no stage");
        require!(shapes.len() == self.shapes.all.len(), "a shape has leaked");
        let listed: usize = self.shapes.all.values().map(|shape| shape.waiting.len()).sum();
        require!(waiting == self.waiting_asks && waiting == listed, "waiting asks are miscounted");
        Ok(())
    }

    fn check_gauges(&self) -> Result<(), String> {
        let mut fleet = crate::FleetTotals::default();
        self.nodes().iter().for_each(|node| fleet.count(node, 1));
        require!(fleet == self.fleet.totals, "the nodes' totals are out of step");
        let stages = self.jobs.values().flat_map(|job| &job.stages);
        let waiting: u64 = stages.map(|stage| u64::from(stage.wanted)).sum();
        require!(waiting == self.waiting_tasks, "waiting tasks are miscounted");
        let held = || self.attempts().filter_map(|attempt| self.holding(attempt));
        let booked: crate::Amounts =
            std::array::from_fn(|r| held().map(|(_, each)| crate::queue::amounts(each)[r]).sum());
        require!(booked == self.booked, "what attempts hold is miscounted");
        Ok(())
    }

    fn check_ledger(&self) -> Result<(), String> {
        let mut recount = Ledger::new(self.ledger.tree.clone());
        self.jobs.values().for_each(|job| _ = enter(&mut recount, job));
        require!(recount.agrees_with(&self.ledger), "the ledger is out of step");
        let (mut marked, mut leaving) = (BTreeSet::new(), BTreeSet::new());
        for (&id, attempt) in &self.attempts {
            match (self.stage(attempt.ask), attempt.stopping) {
                (Some((job, stage)), None) if stage.spec.requeue_on.preempt => {
                    marked.insert((job.seat.queue, id));
                }
                (_, Some(Outcome::Superseded)) if self.preemptions.leaving.contains(&id) => {
                    leaving.insert(id);
                }
                (Some((_, stage)), Some(Outcome::Preempted)) => {
                    require!(stage.spec.requeue_on.preempt, "attempt {id} was preempted unasked");
                    leaving.insert(id);
                }
                _ => {}
            }
        }
        require!(marked == self.preemptions.marked, "preemptible attempts are wrongly indexed");
        require!(leaving == self.preemptions.leaving, "preempted attempts are wrongly indexed");
        let is_awaited = self.preemptions.promises.is_empty() || !leaving.is_empty();
        require!(is_awaited, "a promise has outlived its victims");
        Ok(())
    }

    fn check_stage(&self, ask: AskId, job: &Job, stage: &Stage) -> Result<(), String> {
        let (progress, shape) = (&stage.progress, &self.shapes[stage.shape]);
        let total = stage.unstarted() + progress.running + progress.ended();
        require!(total == stage.spec.tasks, "ask {ask} accounts for {total} tasks");
        require!(!stage.is_over(), "ask {ask} is over but open");
        let twins = stage.running.iter().filter(|id| self.twins.contains_key(id)).count();
        let tasks = stage.running.len() - twins / 2;
        require!(progress.running as usize == tasks, "ask {ask} miscounts attempts");
        require!(twins == 0 || stage.spec.speculative, "ask {ask} was copied unasked");
        let slots = self.plans.slots.get(&ask).map_or(0, |slots| slots.len() as u32);
        let is_planned = job.view.hard && !self.plans.upsets.contains_key(&ask.job());
        require!(
            slots == if is_planned { stage.unstarted() } else { 0 },
            "ask {ask} has {slots} slots"
        );
        let waits = job.ready(stage) > 0;
        require!(stage.wanted == job.ready(stage), "ask {ask} has the wrong listing");
        require!(shape.waiting.contains(&ask) == waits, "ask {ask} is wrongly indexed");
        let is_current = self.fleet_changed || shape.holdable == shape.could_be_held(&self.fleet);
        require!(is_current, "ask {ask} is wrong about whether a node can hold it");
        let earlier = stage.spec.after.iter().map(|&index| &job.stages[index as usize]);
        let unmet = earlier.filter(|stage| !stage.has_succeeded()).count() as u32;
        require!(unmet == stage.waits_for, "ask {ask} miscounts what it waits for");
        let is_early = progress.running > 0 && (unmet > 0 || !job.parents.is_empty());
        require!(!is_early, "ask {ask} started before its dependencies ended");
        let is_split = stage.spec.gang && !stage.unstarted().is_multiple_of(stage.spec.tasks);
        require!(!is_split, "part of gang {ask} started");

        let attempts: Vec<_> = stage.running.iter().filter_map(|&id| self.attempt(id)).collect();
        let tasks = attempts.iter().map(|attempt| &attempt.task).chain(&stage.requeued);
        let distinct: BTreeSet<_> = tasks.map(|task| task.index).collect();
        let expected = progress.running as usize + stage.requeued.len();
        require!(distinct.len() == expected, "a task of ask {ask} runs twice");
        let stopping = attempts.iter().filter(|attempt| attempt.stopping.is_some()).count();
        require!(stopping == stage.stopping as usize, "ask {ask} miscounts what is stopping");
        let promises = self.preemptions.promises.iter().filter(|promise| promise.ask == ask);
        let promised: usize = promises.map(|promise| promise.places.len()).sum();
        require!(promised == stage.promised as usize, "ask {ask} miscounts its promises");
        for attempt in &attempts {
            let beside = attempts.iter().filter(|other| other.node == attempt.node).count() as u32;
            let most = stage.spec.tasks_per_node.unwrap_or(u32::MAX);
            require!(beside <= most, "ask {ask} has {beside} tasks on one node");
            let should_stop = job.is_cancelled() || progress.gang_restarting;
            require!(attempt.stopping.is_some() || !should_stop, "ask {ask} was not stopped");
        }
        Ok(())
    }

    fn check_attempts(&self) -> Result<(), String> {
        for (id, attempt) in &self.attempts {
            let node = &self.fleet[attempt.node];
            require!(
                node.attempts.contains_key(&place_in_line(attempt)),
                "attempt {id} is off its node"
            );
            require!(node.state != NodeState::Lost, "attempt {id} outlived its node");
            let has_timer = attempt.due.is_none_or(|due| self.due.contains_key(&(due, *id)));
            require!(has_timer, "attempt {id} has no timer");
        }
        let limited = self.attempts.values().filter(|attempt| attempt.due.is_some()).count();
        require!(limited == self.due.len(), "a timer has leaked");
        let booked: usize = self.nodes().iter().map(|node| node.attempts.len()).sum();
        require!(booked == self.attempts.len(), "a node holds an attempt that has ended");
        Ok(())
    }

    fn check_nodes(&self) -> Result<(), String> {
        for node in self.nodes() {
            let name = &node.spec.name;
            let (mut left, free) = (self.room_left(node.id, &node.spec), &node.free);
            require!(node.shrunk || !left.is_overdrawn(), "{name} is overbooked");
            for promise in &self.preemptions.promises {
                let stage = self.stage(promise.ask).ok_or("a promise has outlived its ask")?.1;
                let here = promise.places.iter().filter(|(place, _)| *place == node.id);
                here.for_each(|(_, gpus)| left.take(&stage.spec.each, gpus));
            }
            let same = |a: &crate::Resources, b: &crate::Resources| {
                (a.cpu_millis, a.memory_mib, a.gpu_millis)
                    == (b.cpu_millis, b.memory_mib, b.gpu_millis)
                    && a.other.iter().all(|(name, amount)| b.named(name) == *amount)
            };
            let by_device = left.gpus.iter().zip(&free.gpus).all(|(a, b)| a == b);
            require!(same(&free.total(), &left.total()) && by_device, "{name} miscounts its room");
            if let Some(calendar) = &node.calendar {
                let slots = self.plans.slots.values().flatten().filter(|s| s.node == node.id);
                require!(slots.count() as u32 == calendar.slots, "{name} miscounts its slots");
                let mut end = free.clone();
                let leaving = node.attempts.values().filter(|held| held.frees_at < u64::MAX);
                leaving.for_each(|held| held.give_to(&mut end));
                let last = calendar.line.during(u64::MAX, u64::MAX).next().map(|room| room.total());
                require!(
                    last.is_some_and(|last| same(&last, &end.total())),
                    "{name} has a stale calendar"
                );
            }
            for (index, pool) in self.fleet.pools.iter().enumerate() {
                let belongs = pool.users > 0 && node.state == NodeState::Ready && pool.admits(node);
                require!(node.pools.contains(&PoolId(index)) == belongs, "{name} has wrong pools");
                require!(pool.ranks.contains(&Rank::of(node)) == belongs, "{name} is misranked");
            }
        }
        let members: usize = self.nodes().iter().map(|node| node.pools.len()).sum();
        let ranks: usize = self.fleet.pools.iter().map(|pool| pool.ranks.len()).sum();
        require!(members == ranks, "a pool holds a stale rank");
        Ok(())
    }
}
