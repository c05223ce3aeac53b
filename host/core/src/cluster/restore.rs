//! Rebuilds a cluster from what a driver stored. The disk is input too, so all of it is checked.
//!
//! Restore the queues, then the nodes, then the jobs in id order,
//! then call [`Cluster::finish_restoring`].

use std::collections::{BTreeMap, VecDeque};

use super::{Cluster, Slot};
use crate::{
    AskId, Attempt, AttemptId, Instant, JobId, JobSpec, Progress, QueueTree, Run, SpecError, Task,
    Usage, Verdict, queue::Ledger,
};

#[derive(Debug, Clone, Default)]
pub struct SavedStage {
    pub progress: Progress,
    /// Each with the time that it may start from.
    pub requeued: Vec<(Task, Instant)>,
    /// As it was last planned, with the slots that have been used since.
    pub slots: Vec<Slot>,
    pub wish: Option<crate::Wish>,
}

#[derive(Debug, Clone)]
pub struct SavedJob {
    pub id: JobId,
    /// Parents that have ended are ignored: had they ended the wrong way, this job would have ended too.
    pub spec: JobSpec,
    pub submitted: Instant,
    pub verdict: Option<Verdict>,
    pub stages: Vec<SavedStage>,
    pub running: Vec<Attempt>,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum RestoreError {
    #[error("job {0} is invalid: {1}")]
    Invalid(JobId, SpecError),
    #[error("the records of job {0} contradict each other")]
    Inconsistent(JobId),
}

impl Cluster {
    /// New jobs and attempts get ids above these.
    pub fn skip_ids(&mut self, job: JobId, attempt: AttemptId) {
        self.last_job = self.last_job.max(job);
        self.last_attempt = self.last_attempt.max(attempt);
    }

    pub fn restore_queues(&mut self, tree: QueueTree) {
        self.ledger = Ledger::new(tree);
    }

    pub fn restore_job(&mut self, saved: SavedJob) -> Result<(), RestoreError> {
        self.enter_job(saved)?;
        // No policy has been told anything yet: the first one learns it all from a replay.
        self.take_events();
        Ok(())
    }

    /// Takes back a job that had ended, at any time.
    pub fn reopen(&mut self, saved: SavedJob) -> Result<(), RestoreError> {
        let id = saved.id;
        self.drop_alarms(id);
        self.enter_job(saved).map(|()| self.begin_wait(id))
    }

    fn enter_job(&mut self, mut saved: SavedJob) -> Result<(), RestoreError> {
        let id = saved.id;
        saved.spec.check().map_err(|cause| RestoreError::Invalid(id, cause))?;
        if let Some(Verdict::Cancelled(_)) = saved.verdict {
            saved.stages.iter_mut().for_each(|stage| stage.requeued.clear());
        }
        if !self.is_consistent(&saved) {
            return Err(RestoreError::Inconsistent(id));
        }
        let plans = Vec::from_iter(saved.stages.iter_mut().map(|s| std::mem::take(&mut s.slots)));
        self.insert_job(id, saved.spec, saved.submitted, saved.stages);
        if let Some(job) = self.jobs.get_mut(&id) {
            job.verdict = saved.verdict.map(Box::new);
        }
        let mut tasks = BTreeMap::new();
        for attempt in saved.running {
            if let Some(twin) = tasks.insert((attempt.ask, attempt.task.index), attempt.id) {
                self.twins.extend([(twin, attempt.id), (attempt.id, twin)]);
            }
            self.book(attempt);
        }
        if self.plans.upsets.contains_key(&id) {
            self.restore_plan(id, plans);
        }
        Ok(())
    }

    /// A plan that does not cover every unstarted task is left for the policy to make again.
    fn restore_plan(&mut self, id: JobId, plans: Vec<Vec<Slot>>) -> Option<()> {
        let rest = |(ask, mut slots): (AskId, Vec<Slot>)| {
            let unstarted = self.stage(ask).map_or(0, |(_, stage)| stage.unstarted() as usize);
            let rest = VecDeque::from(slots.split_off(slots.len().checked_sub(unstarted)?));
            let is_sound =
                |slot: &Slot| self.node(slot.node).is_some() && slot.start < Instant::MAX / 2;
            rest.iter().all(is_sound).then_some((ask, rest))
        };
        for (ask, slots) in self.asks_of(id).zip(plans).map(rest).collect::<Option<Vec<_>>>()? {
            self.replace_slots(ask, slots);
        }
        self.plans.upsets.remove(&id);
        self.begin(id);
        Some(())
    }

    fn is_consistent(&self, saved: &SavedJob) -> bool {
        let (mut running, mut tasks) = (vec![0; saved.stages.len()], BTreeMap::new());
        for attempt in &saved.running {
            let attempts = tasks.entry((attempt.ask, attempt.task.index)).or_insert(0);
            *attempts += 1;
            let is_sound = attempt.ask.job() == saved.id
                && *attempts <= 2
                && self.node(attempt.node).is_some()
                && self.attempt(attempt.id).is_none();
            match running.get_mut(attempt.ask.stage() as usize) {
                Some(count) if is_sound => *count += u32::from(*attempts == 1),
                _ => return false,
            }
        }
        let adds_up = |((stage, spec), running): ((&SavedStage, &crate::StageSpec), u32)| {
            let p = &stage.progress;
            let parts =
                [p.running, p.succeeded, p.failed, p.cancelled, stage.requeued.len() as u32];
            p.running == running
                && p.next_task <= spec.tasks
                && parts.into_iter().map(u64::from).sum::<u64>() == u64::from(p.next_task)
        };
        !self.has_job(saved.id)
            && saved.stages.len() == saved.spec.stages.len()
            && saved.stages.iter().zip(&saved.spec.stages).zip(running).all(adds_up)
    }

    /// Call once the jobs are restored: a node may have been stored smaller than its running work.
    pub fn finish_restoring(&mut self) {
        for node in &mut self.fleet.nodes {
            node.shrunk = node.free.is_overdrawn();
        }
        self.review_queues();
    }

    pub fn restore_usage(&mut self, usage: Usage) {
        self.history.restore_usage(usage);
    }

    /// Each user's runs must come in order.
    pub fn restore_run(&mut self, run: Run) {
        self.history.add_run(run);
    }
}
