//! Submitting jobs, and asking about them. The core knows the live ones, and the store the rest.

use heddle_core::{Cancellation, JobId, JobSpec, Name, Outcome, PromiseState, Wait, units};
use heddle_proto::{Explanation, JobDetail, JobState, SubmitResponse};
use heddle_sandbox::Rejection;
use jiff::Timestamp;
use tokio::sync::watch;

use super::{Engine, watchers::Waiter};
use crate::{
    Error,
    spec::Submission,
    store::read::{self, Running},
};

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
            return Ok(SubmitResponse { id: id.0, warnings: Vec::new(), existed: true });
        }
        let files = self.store.uploaded(&owner.user, submission.files())?;
        let mut spec = JobSpec { owner, ..Default::default() };
        std::mem::swap(&mut spec, &mut submission.spec);
        let doom = self.drop_ended_parents(&mut spec)?;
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
        if submission.is_attended() {
            self.clients.expect(id, self.now());
        }
        files.into_iter().try_for_each(|file| self.store.attach_file(id, file))?;
        let warning = match doom {
            Some(cause) => {
                let how = if matches!(cause, Cancellation::ParentSucceeded(_)) {
                    "succeeded"
                } else {
                    "did not succeed"
                };
                let _ = self.cluster.cancel(id, cause);
                Some(format!("it was cancelled at once: a job that it waits for {how}"))
            }
            None => self.cluster.misfit(id).map(|(stage, wait)| in_stage(&stage, stages, wait)),
        };
        Ok(SubmitResponse { id: id.0, warnings: warning.into_iter().collect(), existed: false })
    }

    /// Gives the cause, if one of them has ended the wrong way.
    pub(super) fn drop_ended_parents(
        &mut self,
        spec: &mut JobSpec,
    ) -> Result<Option<Cancellation>, Error> {
        let (ended, mut doom) =
            (Vec::from_iter(spec.parents().filter(|(id, _)| !self.cluster.has_job(*id))), None);
        for (parent, condition) in ended {
            self.save_effects()?;
            doom = doom
                .or(condition.unmet_by(parent, read::verdict(self.store.db(), parent)?.as_ref()));
        }
        for parents in [&mut spec.after, &mut spec.after_any, &mut spec.after_failed] {
            parents.retain(|&parent| self.cluster.has_job(parent));
        }
        Ok(doom)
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

    /// What is not stored: up to `most` attempts, its promise and its master. Call between batches.
    pub(crate) fn live_state(&self, id: JobId, most: usize) -> (Vec<Running>, JobDetail) {
        let running = self.cluster.attempts_of(id).take(most).map(|attempt| {
            let report = self.cluster.progress(attempt.id);
            Running {
                ask: attempt.ask,
                task: attempt.task,
                progress: report.map(|report| report.done),
                time_left_ms: report
                    .and_then(|report| report.time_left(attempt.started, self.now())),
                complaint: (self.agents.garbled(attempt.id))
                    .map(|text| format!("its progress, {text:?}, is not like 0.42, 42% or 3/7")),
            }
        });
        let promise = self.cluster.promise(id).map(|promise| promise.to_string());
        (
            running.collect(),
            JobDetail { promise, master: self.masters.status(id), ..JobDetail::default() },
        )
    }

    /// Those of the jobs that are not live, so that only the store knows of them.
    pub(crate) fn not_live(&self, jobs: &[JobId]) -> Vec<JobId> {
        jobs.iter().copied().filter(|job| !self.cluster.has_job(*job)).collect()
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
        let expected_start = waits
            .iter()
            .filter_map(|(_, wait)| wait.expected())
            .min()
            .map(|wait| self.now() + wait);
        let stages = self.cluster.stage_count(id);
        let waits = waits.iter().filter(|(_, wait)| *wait != Wait::Policy || from_policy.is_none());
        reasons.extend(waits.map(|(stage, wait)| in_stage(stage, stages, wait)));
        reasons.extend(from_policy);
        Ok(Explanation { id: id.0, state: state.into(), reasons, expected_start })
    }
}
