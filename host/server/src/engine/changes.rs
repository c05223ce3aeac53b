//! What owners and administrators do to jobs after submitting them.

use heddle_core::{Amendment, AttemptId, Cancellation, JobId, JobSpec, Name, limits, units};
use heddle_proto::{RetryRequest, UpdateRequest};

use super::Engine;
use crate::{
    Error,
    access::Person,
    spec,
    store::{SqlError, read},
};

impl Engine {
    /// The live ones with their owners, if the person may `act` on all of those.
    fn own_jobs(
        &self,
        jobs: &[JobId],
        by: &Person,
        act: &str,
    ) -> Result<Vec<(JobId, Name)>, Error> {
        let live = jobs.iter().filter_map(|&job| Some((job, self.cluster.owner(job)?.clone())));
        live.map(|(job, owner)| by.check_owns(&owner, act, job).map(|()| (job, owner))).collect()
    }

    /// Only what is done to somebody else's job is audited.
    fn record_for(&self, by: &Person, verb: &str, job: JobId, owner: &str) -> Result<(), Error> {
        if owner != by.name() {
            self.record(by.name(), &format!("{verb} job {job} of {owner}"))?;
        }
        Ok(())
    }

    /// Returns those of the jobs that had ended already.
    pub(crate) fn cancel(&mut self, jobs: &[JobId], by: &Person) -> Result<Vec<JobId>, Error> {
        let ended = self.not_live(jobs);
        for (job, owner) in self.own_jobs(jobs, by, "cancel")? {
            // An earlier job in the list may have taken this one down with it.
            let _ = self.cluster.cancel(job, Cancellation::ByUser(by.name().into()));
            self.record_for(by, "cancelled", job, &owner)?;
        }
        Ok(ended)
    }

    pub(crate) fn update(&mut self, request: UpdateRequest, by: &Person) -> Result<(), Error> {
        let UpdateRequest { id, priority, queue, time_limit_ms: time_limit, stage } = request;
        let changes = [
            priority.map(|priority| format!("the priority to {priority}")),
            queue.as_ref().map(|queue| format!("the queue to {queue}")),
            time_limit.map(|limit| format!("the time limit to {}", units::duration(limit))),
        ];
        let changes = Vec::from_iter(changes.into_iter().flatten());
        if changes.is_empty() || queue.as_deref() == Some("") {
            return Err(Error::Invalid("there is nothing to change".into()));
        }
        let (job, queue, stage) = (JobId(id), queue.map(Name::from), stage.map(Name::from));
        let owner = read::owner(self.store.db(), job)?;
        by.check_owns(&owner, "change", job)?;
        self.save_effects()?;
        let spec = self.cluster.amend(
            job,
            &Amendment { priority, queue, time_limit, stage, is_by_admin: by.is_admin },
        )?;
        self.store.save_amended(job, &spec)?;
        self.launcher.forget(job);
        if owner != by.name() || (by.is_admin && time_limit.is_some()) {
            self.record(
                by.name(),
                &format!("set {} for job {job} of {owner}", changes.join(" and ")),
            )?;
        }
        Ok(())
    }

    /// Returns those of the jobs that had ended already.
    pub(crate) fn hold(
        &mut self,
        jobs: &[JobId],
        is_held: bool,
        by: &Person,
    ) -> Result<Vec<JobId>, Error> {
        let live = self.own_jobs(jobs, by, if is_held { "hold" } else { "release" })?;
        for (job, owner) in &live {
            if let Some(holder) =
                self.store.held_by(*job)?.filter(|holder| *holder != **owner && !by.is_admin)
            {
                return Err(Error::Denied(format!(
                    "{holder} has held job {job}, so only an administrator may change that"
                )));
            }
            if is_held {
                self.cluster.check_hold(*job)?;
            }
        }
        for (job, owner) in live {
            self.cluster.hold(job, is_held)?;
            self.store.set_held_by(job, is_held.then_some(by.name()))?;
            self.record_for(by, if is_held { "held" } else { "released" }, job, &owner)?;
        }
        Ok(self.not_live(jobs))
    }

    /// The input that an interactive task has had cannot be given to another.
    fn may_run_again(&self, attempt: AttemptId) -> bool {
        let stage =
            self.cluster.attempt(attempt).and_then(|a| read::stage(self.store.db(), a.ask).ok());
        stage.is_some_and(|found| !spec::has_console(&[found.stage]))
    }

    /// Those that have not been told to stop.
    fn going(&self, job: JobId) -> Vec<AttemptId> {
        self.cluster.attempts_of(job).filter(|a| a.stopping.is_none()).map(|a| a.id).collect()
    }

    /// For a task that has asked for it, and so needs no notice.
    pub(super) fn requeue_at_once(&mut self, attempt: AttemptId) {
        if self.may_run_again(attempt) {
            for id in self.cluster.requeue(attempt) {
                self.cluster.attempt(id).inspect(|stopped| self.agents.stop(stopped.node, id));
            }
        }
    }

    /// Gives how many tasks it stops.
    pub(crate) fn requeue(&mut self, jobs: &[JobId], by: &Person) -> Result<u64, Error> {
        let live = self.own_jobs(jobs, by, "requeue")?;
        if let Some((job, _)) = live
            .iter()
            .find(|(job, _)| self.going(*job).first().is_some_and(|&a| !self.may_run_again(a)))
        {
            return Err(Error::Conflict(format!(
                "job {job} reads the input of its `heddle run`, so it cannot run again"
            )));
        }
        let mut stopped = 0;
        for (job, owner) in live {
            stopped +=
                self.going(job).into_iter().map(|id| self.cluster.requeue(id).len()).sum::<usize>();
            self.record_for(by, "requeued", job, &owner)?;
        }
        Ok(stopped as u64)
    }

    /// Gives how many tasks are to run.
    pub(crate) fn retry(&mut self, request: RetryRequest, by: &Person) -> Result<u64, Error> {
        let id = JobId(request.id);
        self.save_effects()?;
        let job = read::job(self.store.db(), id)?;
        by.check_owns(&job.user, "retry", id)?;
        let refuse =
            |cause: &str| Err(Error::Conflict(format!("job {id} cannot be retried: {cause}")));
        let (stages, window) = (read::specs(self.store.db(), id)?, self.config.retry_window());
        let Some(ended) = job.ended else { return refuse("it has not ended") };
        if job.hard
            || spec::has_console(&stages)
            || stages.iter().any(|stage| stage.master.is_some())
        {
            return refuse("it is interactive, an application or --hard; submit it again");
        } else if job.tasks.is_some_and(|tasks| tasks.succeeded == tasks.total) {
            return refuse("nothing of it failed");
        } else if ended + window <= self.now() {
            return refuse(&format!(
                "it ended over {} ago, so its environment is gone",
                units::duration(window)
            ));
        } else if self.store.most_attempts(id)? >= limits::ATTEMPTS {
            return refuse("a task has had all the attempts that any may");
        }
        let mut spec =
            JobSpec { stages: spec::stages(&stages)?, ..self.store.outline_of(id)?.spec };
        if let Some(
            Cancellation::ParentFailed(parent)
            | Cancellation::ParentCancelled(parent)
            | Cancellation::ParentSucceeded(parent),
        ) = self.drop_ended_parents(&mut spec)?
        {
            return refuse(&format!("job {parent}, which it waits for, has ended the wrong way"));
        }
        for (stage, _) in
            spec.stages.iter_mut().zip(self.store.have_failed(id)?).filter(|(_, has)| *has)
        {
            stage.time_limit = request.time_limit_ms.or(stage.time_limit);
            stage.each.memory_mib = request.memory_mib.unwrap_or(stage.each.memory_mib);
        }
        self.cluster.queue_tree().admit(&mut spec)?;
        spec.check()?;
        self.cluster.check_room_to_wait(&spec)?;
        self.store.save_amended(id, &spec)?;
        let tasks = self.store.reopen(id)?;
        let saved = self.store.live_job(id, &self.cluster)?;
        self.cluster.reopen(saved).map_err(SqlError::content)?;
        self.launcher.forget(id);
        self.job_event(id, "job-retried", None)?;
        self.record_for(by, "retried", id, &job.user).map(|()| tasks)
    }
}
