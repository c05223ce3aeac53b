//! Changes to a live job: its queue, priority and time limit, holding it, and requeueing its tasks.

use super::{Cluster, JobError, tasks::place_in_line};
use crate::{
    AskId, Attempt, AttemptId, Effect, Event, JobId, JobSpec, Millis, Name, Outcome, SpecError,
    StageSpec,
    job::{Job, Stage},
    limits,
};

#[derive(Debug, Clone, Default)]
pub struct Amendment {
    pub priority: Option<i32>,
    pub queue: Option<Name>,
    pub time_limit: Option<Millis>,
    /// The one stage that the time limit is for.
    pub stage: Option<Name>,
    /// The queue's longest time limit does not bind.
    pub is_by_admin: bool,
}

impl Amendment {
    fn covers(&self, stage: &StageSpec) -> bool {
        self.stage.as_ref().map_or(!stage.role.is_containers(), |name| *name == stage.name)
    }

    fn set_limit(&self, spec: &mut JobSpec, limit: Option<Millis>) {
        let stages =
            spec.stages.iter_mut().filter(|stage| self.time_limit.is_some() && self.covers(stage));
        stages.for_each(|stage| stage.time_limit = limit);
    }
}

impl Cluster {
    fn live(&self, id: JobId) -> Result<&Job, JobError> {
        self.jobs.get(&id).map(|job| &**job).ok_or(JobError::NotLive(id))
    }

    /// What the job would be. This checks all that could go wrong.
    fn amended(&self, job: &Job, change: &Amendment) -> Result<JobSpec, JobError> {
        let view = &job.view;
        if view.hard && (change.queue.is_some() || change.time_limit.is_some()) {
            return Err(SpecError::Booked("change its queue or its time limit").into());
        }
        let mut spec = JobSpec {
            owner: view.owner.clone(),
            queue: change.queue.clone().unwrap_or(view.queue.clone()),
            priority: change.priority.unwrap_or(view.priority),
            stages: job.stages.iter().map(|stage| stage.spec.clone()).collect(),
            ..JobSpec::default()
        };
        if !spec.stages.iter().any(|stage| change.covers(stage)) {
            return Err(JobError::UnknownStage(change.stage.clone().unwrap_or_default()));
        }
        // An administrator's limit goes in after the queue has had its say.
        let bound_limit = change.time_limit.filter(|_| !change.is_by_admin);
        change.set_limit(&mut spec, bound_limit);
        if change.queue.is_some() {
            if job
                .stages
                .iter()
                .any(|stage| !stage.running.is_empty() || stage.spec.role.is_containers())
            {
                return Err(JobError::Running(view.id));
            }
            self.ledger.tree.admit(&mut spec)?;
        } else {
            let queue = self.ledger.queue(job.seat);
            change.priority.map(|priority| queue.check_priority(priority)).transpose()?;
            queue.check_time_limit(bound_limit)?;
        }
        change.set_limit(&mut spec, change.time_limit);
        spec.check()?;
        for (stage, new) in job
            .stages
            .iter()
            .zip(&spec.stages)
            .filter(|(old, new)| old.spec.time_limit != new.time_limit)
        {
            let going = stage
                .running
                .iter()
                .filter_map(|&id| self.attempt(id))
                .filter(|a| a.stopping.is_none());
            let longest = going.map(|attempt| self.now - attempt.started).max();
            if let Some((longest, _)) =
                longest.zip(new.time_limit).filter(|(longest, limit)| longest >= limit)
            {
                return Err(JobError::LimitPassed(longest));
            }
        }
        let is_longer = |(stage, new): &(&Stage, &StageSpec)| {
            stage.spec.time_limit.is_some() && new.time_limit > stage.spec.time_limit
        };
        for (stage, _) in job.stages.iter().zip(&spec.stages).filter(is_longer) {
            let mut nodes =
                stage.running.iter().filter_map(|&id| Some(&self.fleet[self.attempt(id)?.node]));
            if nodes.any(|node| node.calendar.is_some() || self.ledger.has_slots(job.charge(stage)))
            {
                return Err(JobError::Promised);
            }
        }
        Ok(spec)
    }

    /// Changes all that is asked, or nothing. Gives the job's queue, priority and stages as they now are.
    pub fn amend(&mut self, id: JobId, change: &Amendment) -> Result<JobSpec, JobError> {
        let spec = self.amended(self.live(id)?, change)?;
        if spec.queue != self.live(id)?.view.queue {
            self.check_room_to_wait(&spec)?;
            self.change_queue(id, &spec);
        }
        for (ask, stage) in self.asks_of(id).zip(&spec.stages) {
            self.change_time_limit(ask, stage.time_limit);
        }
        self.jobs.entry(id).and_modify(|job| job.view.priority = spec.priority);
        self.job_changed(id);
        Ok(spec)
    }

    /// To policies, the job leaves and comes again.
    fn change_queue(&mut self, id: JobId, spec: &JobSpec) {
        let was_held = self.set_held(id, true);
        let seat = self.ledger.seat(&spec.queue, &spec.owner.user);
        let open = Vec::from_iter(self.asks_of(id).filter(|&ask| self.stage(ask).is_some()));
        let Some(job) = self.jobs.get_mut(&id) else { return };
        let old = std::mem::replace(&mut job.seat, seat);
        self.ledger.count_job(old, job.has_begun, -1);
        self.ledger.count_job(seat, job.has_begun, 1);
        (job.view.queue, job.is_held) = (spec.queue.clone(), was_held);
        for (stage, admitted) in job.stages.iter_mut().zip(&spec.stages) {
            (stage.spec, stage.untold) = (admitted.clone(), false);
        }
        if std::mem::take(&mut job.announced) {
            open.into_iter().for_each(|ask| self.tell(Event::AskRemoved(ask)));
            self.tell(Event::JobRemoved(id));
        }
        self.reshape(id);
        self.job_changed(id);
        self.vacate(old);
    }

    fn change_time_limit(&mut self, ask: AskId, limit: Option<Millis>) {
        let Some((job, stage)) =
            self.stage(ask).filter(|(_, stage)| stage.spec.time_limit != limit)
        else {
            return;
        };
        let (charge, running) = (job.charge(stage), Vec::from_iter(stage.running.iter().copied()));
        self.stage_mut(ask).into_iter().for_each(|stage| stage.spec.time_limit = limit);
        self.reservations.fulfil(ask);
        for id in running {
            let Some(old) = self.attempt(id).filter(|a| a.stopping.is_none()).cloned() else {
                continue;
            };
            let new = Attempt { due: limit.map(|limit| old.started + limit), ..old.clone() };
            self.mark_running(charge, &old, -1);
            self.mark_running(charge, &new, 1);
            old.due.map(|due| self.due.remove(&(due, id)));
            self.due.extend(new.due.map(|due| ((due, id), new.node)));
            let bookings = &mut self.fleet.node_mut(new.node).attempts;
            let booking = bookings.remove(&place_in_line(&old));
            bookings.extend(booking.map(|booking| (place_in_line(&new), booking)));
            let gone_by = self.gone_by(&new);
            self.effects.push(Effect::Retimed(new.clone()));
            self.attempts.insert(id, new);
            self.set_frees_at(id, |_| gone_by);
        }
    }

    /// Gives what it was.
    fn set_held(&mut self, id: JobId, is_held: bool) -> bool {
        let was_held =
            self.jobs.get_mut(&id).is_some_and(|job| std::mem::replace(&mut job.is_held, is_held));
        if is_held {
            self.break_promises(|promise| promise.ask.job() == id);
        }
        self.job_changed(id);
        was_held
    }

    pub fn check_hold(&self, id: JobId) -> Result<(), JobError> {
        if self.live(id)?.view.hard { Err(SpecError::Booked("be held").into()) } else { Ok(()) }
    }

    /// A job that is held starts no task. Those that it has go on.
    pub fn hold(&mut self, id: JobId, is_held: bool) -> Result<(), JobError> {
        if is_held { self.check_hold(id) } else { self.live(id).map(drop) }?;
        if self.set_held(id, is_held) && !is_held {
            self.begin_wait(id);
        }
        Ok(())
    }

    /// Stops the attempt, with its gang or its twin, so that its task runs again at no cost of a retry.
    /// Gives those that it stops.
    pub fn requeue(&mut self, id: AttemptId) -> Vec<AttemptId> {
        let may = |a: &Attempt| {
            a.stopping.is_none()
                && a.last_number < limits::ATTEMPTS
                && !self.role(a.ask).is_containers()
        };
        if !self.attempt(id).is_some_and(may) {
            return Vec::new();
        }
        let all = Vec::from_iter(self.gang_of(id).into_iter().chain(self.twins.get(&id).copied()));
        all.iter().for_each(|&id| self.stop(id, Outcome::Requeued));
        all
    }
}
