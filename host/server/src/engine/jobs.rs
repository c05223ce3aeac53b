//! What clients do to jobs. The core knows the live ones, and the store the rest.

use std::collections::HashMap;

use heddle_core::{
    AskId, Cancellation, JobError, JobId, Name, Outcome, PromiseState, Task, Wait, units,
};
use heddle_proto::{Explanation, JobDetail, JobState, SubmitResponse};
use heddle_sandbox::Rejection;
use jiff::Timestamp;
use tokio::sync::watch;

use super::{Engine, watchers::Waiter};
use crate::{Error, access::Person, spec::Submission, store::read};

/// How many stages `why` gives a reason for.
const REASONS: usize = 20;

fn in_stage(stage: &Name, stages: usize, reason: impl std::fmt::Display) -> String {
    if stages > 1 { format!("stage {stage}: {reason}") } else { reason.to_string() }
}

impl Engine {
    pub(crate) fn submit(&mut self, mut submission: Submission) -> Result<SubmitResponse, Error> {
        let owner = submission.spec.owner.clone();
        if let Some(key) = &submission.key
            && let Some(id) = read::job_with_key(self.store.db(), &owner.user, key)?
        {
            return Ok(SubmitResponse { id: id.0, warnings: Vec::new() });
        }
        let files = self.store.uploaded(&owner.user, submission.files())?;
        let mut spec = heddle_core::JobSpec { owner, ..Default::default() };
        std::mem::swap(&mut spec, &mut submission.spec);
        let mut doom = None;
        for parent in std::mem::take(&mut spec.after) {
            if self.cluster.has_job(parent) {
                spec.after.push(parent);
                continue;
            }
            self.save_effects()?;
            let verdict = read::verdict(self.store.db(), parent)?;
            doom = doom.or(verdict.map(|verdict| verdict.for_children(parent)));
        }
        match self.owners.get(&spec.owner.user).filter(|known| **known == spec.owner) {
            Some(known) => spec.owner = known.clone(),
            None => _ = self.owners.insert(spec.owner.user.clone(), spec.owner.clone()),
        }
        self.cluster.size_gpu_shares(&mut spec.stages);
        self.cluster.queue_tree().admit(&mut spec)?;
        submission.note_admission(&spec);
        let (stages, is_hard) = (spec.stages.len(), spec.hard);
        let id = self.cluster.submit(spec)?;
        if is_hard && doom.is_none() {
            self.seek_promise(id).inspect_err(|_| self.cluster.withdraw(id))?;
        }
        self.store.save_job(id, &submission, self.cluster.now())?;
        self.job_event(id, "job-submitted", None)?;
        self.meters.jobs_submitted.inc();
        files.into_iter().try_for_each(|file| self.store.attach_file(id, file))?;
        let warning = match doom {
            Some(cause) => {
                let _ = self.cluster.cancel(id, cause);
                Some("it was cancelled at once: a job that it waits for did not succeed".into())
            }
            None => self.cluster.misfit(id).map(|(stage, wait)| in_stage(&stage, stages, wait)),
        };
        Ok(SubmitResponse { id: id.0, warnings: warning.into_iter().collect() })
    }

    fn seek_promise(&mut self, id: JobId) -> Result<(), Error> {
        let rejection = self.with_policy(|chain, cluster| chain.main.admit(cluster, id));
        if !matches!(self.cluster.promise(id), Some(PromiseState::Broken(_))) {
            return Ok(());
        }
        let Rejection { reason, earliest_deadline } = rejection.flatten().ok_or(Error::NoPolicy)?;
        let now = self.cluster.now();
        let offer = earliest_deadline.and_then(|at| {
            let time = Timestamp::from_second(at.div_ceil(units::SECOND).try_into().ok()?).ok()?;
            let after = units::duration(at.saturating_sub(now));
            Some(format!(". The earliest deadline that would be accepted is {time}, in {after}"))
        });
        Err(Error::NoPromise(reason + &offer.unwrap_or_default()))
    }

    pub(crate) fn running_tasks(&self, job: JobId, most: usize) -> Vec<(AskId, Task)> {
        self.cluster
            .attempts_of(job)
            .take(most)
            .map(|attempt| (attempt.ask, attempt.task))
            .collect()
    }

    /// Adds what is not stored. Call between batches.
    pub(crate) fn add_live_state(&self, id: JobId, detail: &mut JobDetail) {
        detail.promise = self.cluster.promise(id).map(|promise| promise.to_string());
        detail.master = self.masters.status(id);
        let listed = detail.attempts.iter_mut().filter(|attempt| attempt.ended.is_none());
        let mut listed: HashMap<_, _> =
            listed.map(|a| ((a.stage.clone(), a.task, a.attempt), a)).collect();
        for attempt in self.cluster.attempts_of(id) {
            let (report, garbled) =
                (self.cluster.progress(attempt.id), self.agents.garbled(attempt.id));
            let stage = detail.stages.get(attempt.ask.stage() as usize);
            let stage = stage.filter(|_| report.is_some() || garbled.is_some());
            let key = stage.map(|s| (s.name.clone(), attempt.task.index, attempt.task.attempt));
            let Some(shown) = key.and_then(|key| listed.remove(&key)) else { continue };
            shown.progress = report.map(|report| report.done);
            shown.time_left_ms = report.and_then(|r| r.time_left(attempt.started, self.now()));
            shown.reason =
                garbled.map(|text| format!("its progress, {text:?}, is not like 0.42, 42% or 3/7"));
        }
    }

    /// Those of the jobs that are not live, so that only the store knows of them.
    pub(crate) fn not_live(&self, jobs: &[JobId]) -> Vec<JobId> {
        jobs.iter().copied().filter(|job| !self.cluster.has_job(*job)).collect()
    }

    /// Returns those of the jobs that had ended already.
    pub(crate) fn cancel(&mut self, jobs: &[JobId], by: &Person) -> Result<Vec<JobId>, Error> {
        let ended = self.not_live(jobs);
        let owners = Vec::from_iter(
            jobs.iter().filter_map(|&job| Some((job, self.cluster.owner(job)?.clone()))),
        );
        owners.iter().try_for_each(|(job, owner)| by.check_owns(owner, "cancel", *job))?;
        for (job, owner) in owners {
            // An earlier job in the list may have taken this one down with it.
            let _ = self.cluster.cancel(job, Cancellation::ByUser(by.name().into()));
            if *owner != *by.name() {
                self.record(by.name(), &format!("cancelled job {job} of {owner}"))?;
            }
        }
        Ok(ended)
    }

    pub(crate) fn set_priority(
        &mut self,
        job: JobId,
        priority: i32,
        by: &Person,
    ) -> Result<(), Error> {
        let owner = read::owner(self.store.db(), job)?;
        by.check_owns(&owner, "change", job)?;
        match self.cluster.set_priority(job, priority) {
            Ok(()) => self.store.set_priority(job, priority)?,
            Err(JobError::Queue(cause)) => return Err(cause.into()),
            Err(JobError::NotLive(_)) => return Err(Error::Ended(job)),
        }
        if owner != by.name() {
            self.record(
                by.name(),
                &format!("set the priority of job {job} of {owner} to {priority}"),
            )?;
        }
        Ok(())
    }

    /// Call between batches. Returns those of the jobs that are not live, which it will not report.
    pub(crate) fn wait(&mut self, jobs: &[JobId], waiter: &Waiter) -> Vec<JobId> {
        let live = jobs.iter().filter(|job| self.cluster.has_job(**job));
        live.for_each(|&job| self.watchers.wait(job, waiter.clone()));
        self.not_live(jobs)
    }

    /// Call between batches. `None` if the job is not live.
    pub(crate) fn follow(&mut self, job: JobId) -> Option<watch::Receiver<()>> {
        self.cluster.has_job(job).then(|| self.watchers.follow(job))
    }

    /// Call between batches.
    pub(crate) fn why(&mut self, id: JobId) -> Result<Explanation, Error> {
        let job = read::job(self.store.db(), id)?;
        let (state, tasks) = (job.state(), job.tasks.unwrap_or_default());
        let mut reasons = Vec::from_iter(job.reason);
        if state == JobState::Succeeded {
            let is_clean = tasks.succeeded == tasks.total;
            reasons.push(
                if is_clean { "every task succeeded" } else { "its master succeeded" }.into(),
            );
        }
        if tasks.running > 0 {
            reasons.push(format!("{} of its {} tasks are running", tasks.running, tasks.total));
        }
        let leaving =
            self.cluster.attempts_of(id).filter(|a| a.stopping == Some(Outcome::Preempted));
        let preempted =
            leaving.count() as u64 + read::waiting_since_preemption(self.store.db(), id)?;
        if preempted > 0 {
            reasons.push(format!("{preempted} of its tasks were preempted, and will run again"));
        }
        let waits = self.cluster.why(id, REASONS);
        let policy_decides =
            |wait: &Wait| matches!(wait, Wait::Policy | Wait::NoRoom { .. } | Wait::HeldFor(_));
        let from_policy =
            waits.iter().any(|(_, w)| policy_decides(w)).then(|| self.explain(id)).flatten();
        let stages = self.cluster.stage_count(id);
        let waits = waits.iter().filter(|(_, wait)| *wait != Wait::Policy || from_policy.is_none());
        reasons.extend(waits.map(|(stage, wait)| in_stage(stage, stages, wait)));
        reasons.extend(from_policy);
        Ok(Explanation { id: id.0, state: state.into(), reasons })
    }
}
