//! A job's way in and out: submission, cancellation, and what each end sets off.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cluster, SavedStage, Upset, alarms::Alarm, journal::Note};
use crate::{
    AdmissionError, AskId, Cancellation, Effect, Event, Instant, JobId, JobSpec, JobView, Name,
    Outcome, SpecError, Verdict,
    application::Application,
    job::{Job, Stage},
    queue::Seat,
};

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum JobError {
    /// The core forgets a job when it ends, so only the store can tell which of the two it is.
    #[error("job {0} has ended, or never existed")]
    NotLive(JobId),
    #[error(transparent)]
    Queue(#[from] AdmissionError),
    #[error(transparent)]
    Spec(#[from] SpecError),
    #[error("the job has no stage {0:?}")]
    UnknownStage(Name),
    #[error(
        "job {0} can change its queue only while nothing of it runs; hold it and requeue it first"
    )]
    Running(JobId),
    #[error("its tasks cannot run for longer, since their room is promised to a hard deadline")]
    Promised,
    #[error("a task has run for {} already, so that limit would end it; give a longer one, or cancel the job", crate::units::duration(*.0))]
    LimitPassed(crate::Millis),
}

impl Cluster {
    /// Call [`QueueTree::admit`](crate::QueueTree::admit) first.
    pub fn submit(&mut self, spec: JobSpec) -> Result<JobId, SpecError> {
        spec.check()?;
        if let Some((parent, _)) = spec.parents().find(|(parent, _)| !self.has_job(*parent)) {
            return Err(SpecError::UnknownParent(parent));
        }
        self.check_room_to_wait(&spec)?;
        let id = JobId(self.last_job.0 + 1);
        self.insert_job(id, spec, self.now, Vec::new());
        Ok(id)
    }

    pub fn check_room_to_wait(&mut self, spec: &JobSpec) -> Result<(), SpecError> {
        let seat = self.ledger.seat(&spec.queue, &spec.owner.user);
        self.ledger.check_waiting(seat).map_err(|limit| SpecError::QueueFull(limit.into()))
    }

    /// `saved` is empty for a new job, and otherwise has an entry for each stage.
    pub(super) fn insert_job(
        &mut self,
        id: JobId,
        spec: JobSpec,
        submitted: Instant,
        saved: Vec<SavedStage>,
    ) {
        let mut parents = BTreeMap::new();
        parents.extend(spec.parents().filter(|(parent, _)| self.has_job(*parent)));
        let JobSpec {
            owner,
            queue,
            priority,
            deadline,
            hard,
            labels,
            stages,
            not_before,
            is_held,
            ..
        } = spec;
        let not_before = not_before.filter(|&at| at > self.now);
        self.alarms.extend(not_before.map(|at| (at, Alarm::Job(id))));
        stages.iter().for_each(|stage| self.fleet.mix.learn(stage));
        let seat = self.ledger.seat(&queue, &owner.user);
        let has_begun = saved.iter().any(|s| s.progress.next_task + s.progress.gang_reruns > 0);
        self.ledger.count_job(seat, has_begun, 1);
        let (queue, mut saved) = (self.ledger.queue(seat), saved.into_iter());
        let (mut wishes, mut requeued) = (Vec::new(), Vec::new());
        let stages = (0..).zip(stages).map(|(index, spec)| {
            let (ask, mut saved) = (AskId::new(id, index), saved.next().unwrap_or_default());
            wishes.extend(spec.role.is_containers().then(|| (ask, saved.wish.take())));
            let nodes = &queue.settings.nodes;
            let shape = self.shapes.acquire(ask, &spec, nodes, &owner.user, &mut self.fleet);
            requeued.extend(saved.requeued.into_iter().map(|task| (ask, task)));
            Stage::new(spec, shape, saved.progress)
        });
        let mut stages: Vec<Stage> = stages.collect();
        stages.shrink_to_fit();
        let application = stages[0].spec.role.is_master().then(|| {
            let is_growing = !stages[0].is_over();
            stages[1..].iter_mut().for_each(|stage| stage.is_growing = is_growing);
            let tasks = stages.iter().map(|stage| u64::from(stage.spec.tasks)).sum();
            Box::new(Application { tasks, ..Application::default() })
        });
        for index in 0..stages.len() {
            for earlier in stages[index].spec.after.clone() {
                stages[earlier as usize].dependents.push(index as u32);
                stages[index].waits_for += u32::from(!stages[earlier as usize].has_succeeded());
            }
        }
        for stage in stages.iter_mut().filter(|stage| stage.is_over()) {
            stage.closed = true;
            self.shapes.release(stage.shape, &mut self.fleet);
        }
        for parent in parents.keys() {
            self.jobs.entry(*parent).and_modify(|parent| _ = parent.children.insert(id));
        }
        let job = Job {
            view: JobView {
                id,
                owner,
                queue: queue.name.clone(),
                priority,
                submitted,
                deadline,
                hard,
                labels,
            },
            seat,
            has_begun,
            has_started: has_begun,
            unfinished_stages: stages.iter().filter(|stage| !stage.closed).count() as u32,
            stages,
            application,
            parents,
            is_held,
            not_before: not_before.unwrap_or(0),
            children: BTreeSet::new(),
            verdict: None,
            announced: false,
        };
        self.stage_count += job.stages.len();
        self.job_order.insert(id);
        self.applications.extend(job.application.is_some().then_some(id));
        self.jobs.insert(id, Box::new(job));
        self.plans.upsets.extend(hard.then_some((id, Upset::Unplanned)));
        self.last_job = self.last_job.max(id);
        requeued.into_iter().for_each(|(ask, (task, at))| self.put_back(ask, task, at));
        self.asks_of(id).for_each(|ask| self.rest_gang(ask));
        for (ask, wish) in wishes {
            self.index_wish(ask, wish);
            self.reshape_stage(ask);
        }
        self.job_changed(id);
    }

    pub(super) fn job_changed(&mut self, id: JobId) {
        self.needs_round = true;
        self.notes.push(Note::Job(id));
        self.asks_of(id).for_each(|ask| self.touch(ask));
        self.rank_requests(id);
    }

    pub fn owner(&self, job: JobId) -> Option<&Name> {
        self.jobs.get(&job).map(|job| &job.view.owner.user)
    }

    pub fn stage_count(&self, job: JobId) -> usize {
        self.jobs.get(&job).map_or(0, |job| job.stages.len())
    }

    pub(super) fn asks_of(&self, job: JobId) -> impl Iterator<Item = AskId> + use<> {
        (0..self.stage_count(job) as u32).map(move |stage| AskId::new(job, stage))
    }

    /// Takes back a job that has only just been submitted, and leaves no effect of it.
    pub fn withdraw(&mut self, id: JobId) {
        let _ = self.cancel(id, Cancellation::ByUser(String::new()));
        self.effects.retain(|effect| match effect {
            Effect::Progressed { ask, .. } | Effect::Planned { ask, .. } => ask.job() != id,
            Effect::Judged { job, .. } | Effect::JobEnded { job, .. } => *job != id,
            _ => true,
        });
    }

    /// Drops the job's waiting tasks and stops its running ones. It ends when they have.
    pub fn cancel(&mut self, id: JobId, cause: Cancellation) -> Result<(), JobError> {
        if !self.has_job(id) {
            return Err(JobError::NotLive(id));
        }
        let mut changed = Vec::new();
        self.call_off(id, cause, &mut changed);
        self.settle(changed);
        Ok(())
    }

    fn call_off(&mut self, id: JobId, cause: Cancellation, changed: &mut Vec<AskId>) {
        self.needs_round = true;
        if self.jobs.get(&id).is_none_or(|job| job.is_cancelled()) {
            return;
        }
        self.judge(id, Verdict::Cancelled(cause));
        self.break_promises(|promise| promise.ask.job() == id);
        self.clear_requests(id);
        for ask in self.asks_of(id) {
            if let Some(stage) = self.stage_mut(ask) {
                stage.abandon();
                self.stop_stage(ask, Outcome::Cancelled);
                changed.push(ask);
            }
        }
    }

    pub(super) fn judge(&mut self, id: JobId, verdict: Verdict) {
        if let Some(job) = self.jobs.get_mut(&id) {
            job.verdict = Some(Box::new(verdict.clone()));
            self.effects.push(Effect::Judged { job: id, verdict });
        }
    }

    /// Follows changes to these stages through to every stage and job that they end or release.
    /// It uses a work list, since a chain of dependencies can be deeper than any stack.
    pub(super) fn settle(&mut self, mut changed: Vec<AskId>) {
        while let Some(ask) = changed.pop() {
            self.review_plan(ask);
            self.progressed(ask);
            if self.stage(ask).is_some_and(|(_, stage)| stage.is_over()) {
                self.close_stage(ask, &mut changed);
            }
        }
    }

    fn close_stage(&mut self, ask: AskId, changed: &mut Vec<AskId>) {
        let Some(job) = self.jobs.get_mut(&ask.job()) else { return };
        let stage = &mut job.stages[ask.stage() as usize];
        stage.closed = true;
        self.effects.push(Effect::Progressed { ask, progress: stage.progress });
        self.shapes.release(stage.shape, &mut self.fleet);
        let succeeded = stage.has_succeeded();
        for index in std::mem::take(&mut stage.dependents) {
            let dependent = &mut job.stages[index as usize];
            if succeeded {
                dependent.waits_for -= 1;
                if dependent.waits_for > 0 {
                    continue;
                }
                dependent.progress.released = Some(self.now);
            } else {
                dependent.abandon();
            }
            changed.push(AskId::new(ask.job(), index));
        }
        job.unfinished_stages -= 1;
        let is_last = job.unfinished_stages == 0;
        let was_master = job.application.is_some() && ask.stage() == 0;
        if job.announced {
            self.tell(Event::AskRemoved(ask));
        }
        if was_master {
            self.wind_up(ask.job(), changed);
        }
        if is_last {
            self.close_job(ask.job(), changed);
        }
    }

    /// Call when a job has left the seat.
    pub(super) fn vacate(&mut self, seat: Seat) {
        self.ease(Some(seat));
        if self.ledger.is_gone(seat.queue as usize) {
            self.review_queues();
        }
    }

    fn close_job(&mut self, id: JobId, changed: &mut Vec<AskId>) {
        let Some(job) = self.jobs.remove(&id) else { return };
        self.job_order.remove(&id);
        self.applications.remove(&id);
        self.plans.upsets.remove(&id);
        self.stage_count -= job.stages.len();
        let verdict = job.verdict.map(|verdict| *verdict);
        let was_hard = job.view.hard;
        self.effects.push(Effect::JobEnded { job: id, verdict: verdict.clone(), was_hard });
        if job.announced {
            self.tell(Event::JobRemoved(id));
        }
        self.ledger.count_job(job.seat, job.has_begun, -1);
        self.vacate(job.seat);
        for parent in job.parents.keys() {
            if let Some(parent) = self.jobs.get_mut(parent) {
                parent.children.remove(&id);
            }
        }
        for child_id in job.children {
            let Some(child) = self.jobs.get_mut(&child_id) else { continue };
            let condition = child.parents.remove(&id);
            if let Some(cause) = condition.and_then(|c| c.unmet_by(id, verdict.as_ref())) {
                self.call_off(child_id, cause, changed);
            } else if child.parents.is_empty() {
                for (index, stage) in (0..).zip(&mut child.stages).filter(|s| s.1.waits_for == 0) {
                    stage.progress.released = Some(self.now);
                    changed.push(AskId::new(child_id, index));
                }
            }
        }
    }
}
