//! A container's life. To the core it is an attempt like any other, but its node hears of it only
//! once its master has given it a command.

use heddle_core::{
    Attempt, AttemptId, Ending, Exit, JobId, Outcome, Report, Role, SpecError, Wish, limits,
};
use heddle_proto::{
    self as proto, Allocation, Allocations, Cause, Completion, ContainerIds, ContainerState,
    StartRequest,
};

use crate::{
    Error,
    engine::Engine,
    spec,
    store::{self, EndNote, applications::ContainerRecord},
};

const CONTAINERS_IN_CALL: usize = 10_000;
const EXPIRED: &str = "its grant expired";

fn cause(Ending { outcome, exit }: &Ending) -> Cause {
    match outcome {
        _ if matches!(exit, Exit::NotStarted(cause) if cause == EXPIRED) => Cause::Expired,
        Outcome::Succeeded => Cause::Succeeded,
        Outcome::Failed => Cause::Failed,
        Outcome::TimedOut => Cause::TimedOut,
        Outcome::Lost => Cause::Lost,
        Outcome::Preempted | Outcome::Requeued => Cause::Preempted,
        Outcome::Superseded | Outcome::Cancelled => Cause::Released,
    }
}

impl super::Masters {
    /// Whether the container's master has given it a command.
    pub(in crate::engine) fn has_started(&self, attempt: &heddle_core::Attempt) -> bool {
        let application = self.applications.get(&attempt.ask.job());
        application
            .and_then(|own| own.containers.get(&attempt.id.0))
            .is_some_and(|held| held.is_started)
    }
}

impl Engine {
    pub(super) fn offer(&mut self, id: AttemptId, met: &Wish) -> store::Result<()> {
        let Some(attempt) = self.cluster.attempt(id) else { return Ok(()) };
        let (job, node) = (attempt.ask.job(), self.cluster.node(attempt.node).map(|n| n.spec()));
        let Some((node, stage)) = node.zip(self.cluster.stage_spec(attempt.ask)) else {
            return Ok(());
        };
        let Role::Containers { priority } = stage.role else { return Ok(()) };
        let allocation = Allocation {
            id: id.0,
            priority,
            request_id: met.request,
            node: node.name.to_string(),
            rack: node.rack.to_string(),
            node_address: self.agents.address(attempt.node).unwrap_or_default().into(),
            resources: Some(spec::resources_to_proto(&stage.each)),
            gpus: attempt.gpus.iter().map(|&gpu| gpu.into()).collect(),
            stage: stage.name.to_string(),
            task: attempt.task.index,
            ..Allocation::default()
        };
        let held =
            ContainerRecord { allocation, met: met.clone(), is_known: false, is_started: false };
        self.store.save_container(job, &held)?;
        if let Some(application) = self.masters.stir(job) {
            application.containers.insert(id.0, held);
            application.news.insert(id.0);
        }
        Ok(())
    }

    pub(super) fn note_stopping(&mut self, attempt: &Attempt) {
        let Some(application) = self.masters.stir(attempt.ask.job()) else { return };
        let Some(held) = application.containers.get(&attempt.id.0) else { return };
        if !held.is_started {
            // No node will ever report on it.
            let exit = Exit::NotStarted("it was given up first".into());
            self.cluster.attempt_ended(attempt.id, Report { stopped: true, ..Report::new(exit) });
        } else if held.is_known && attempt.stopping == Some(Outcome::Preempted) {
            application.preempted.push(attempt.id.0);
        }
    }

    pub(super) fn complete(
        &mut self,
        attempt: &Attempt,
        ending: &Ending,
        note: &mut EndNote,
    ) -> store::Result<()> {
        let (job, id) = (attempt.ask.job(), attempt.id.0);
        let Some(application) = self.masters.stir(job) else { return Ok(()) };
        let Some(held) = application.containers.get_mut(&id) else { return Ok(()) };
        note.silent |= !held.is_started;
        let last_output = note.last_output.clone().unwrap_or_default().into();
        note.last_output.take_if(|_| ending.outcome == Outcome::Succeeded);
        if !held.is_known {
            if !held.is_started && ending.outcome != Outcome::Cancelled {
                self.cluster.ask_again(attempt.ask, held.met.clone());
            }
            application.containers.remove(&id);
            application.news.remove(&id);
            return self.store.delete_container(id);
        }
        let (cause, exit_code, reason) =
            (cause(ending).into(), ending.status(), ending.to_string());
        held.allocation.completion =
            Some(Completion { container: id, cause, exit_code, reason, last_output });
        application.news.insert(id);
        self.store.save_container(job, held)
    }

    pub(super) fn expire_grants(&mut self, job: JobId) {
        let Some(application) = self.masters.stir(job) else { return };
        let is_due =
            |(at, _): &mut (u64, u64)| *at + self.config.grant_expires_after <= self.cluster.now();
        let due = Vec::from_iter(std::iter::from_fn(|| application.delivered.pop_front_if(is_due)));
        for (_, id) in due {
            if application.containers.get(&id).is_some_and(|held| !held.is_started) {
                self.cluster
                    .attempt_ended(AttemptId(id), Report::new(Exit::NotStarted(EXPIRED.into())));
            }
        }
    }

    pub(super) fn release_unstarted(&mut self, job: JobId) {
        let held = self.masters.applications.get(&job).into_iter().flat_map(|a| &a.containers);
        held.filter(|(_, held)| !held.is_started)
            .for_each(|(id, _)| self.cluster.release(AttemptId(*id)));
    }

    /// Gives the started containers to a master that registers, if it `keeps` them. It will hear of no others.
    pub(super) fn hand_over(&mut self, job: JobId, keeps: bool) -> Result<Vec<Allocation>, Error> {
        let application = self.masters.calling(job)?;
        let (mut kept, mut gone) = (Vec::new(), Vec::new());
        for (&id, held) in &mut application.containers {
            if keeps && held.is_known && held.is_started {
                kept.push(id);
                continue;
            }
            application.news.remove(&id);
            held.is_known = false;
            self.store.save_container(job, held)?;
            self.cluster.release(AttemptId(id));
            gone.extend(held.allocation.completion.is_some().then_some(id));
        }
        for id in gone {
            application.containers.remove(&id);
            self.store.delete_container(id)?;
        }
        application.preempted.retain(|id| kept.binary_search(id).is_ok());
        Ok(self.describe_containers(job, &kept))
    }

    fn known(&self, job: JobId, id: u64) -> Option<&ContainerRecord> {
        self.masters.applications.get(&job)?.containers.get(&id).filter(|held| held.is_known)
    }

    fn describe_containers(&self, job: JobId, ids: &[u64]) -> Vec<Allocation> {
        let describe = |&id: &u64| {
            let held = self.known(job, id)?;
            let state = match self.cluster.attempt(AttemptId(id)) {
                None => ContainerState::Ended,
                Some(attempt) if attempt.stopping.is_some() => ContainerState::Stopping,
                Some(_) if held.is_started => ContainerState::Running,
                Some(_) => ContainerState::Granted,
            };
            Some(Allocation { state: state.into(), ..held.allocation.clone() })
        };
        ids.iter().filter_map(describe).collect()
    }

    pub(crate) fn containers(&mut self, job: JobId, ids: &[u64]) -> Result<Allocations, Error> {
        SpecError::count("containers in one call", ids.len(), 0, CONTAINERS_IN_CALL)?;
        self.save_effects()?;
        Ok(Allocations { containers: self.describe_containers(job, ids) })
    }

    pub(super) fn release_own(&mut self, job: JobId, ids: &[u64]) -> Result<(), Error> {
        for &id in ids {
            if self.known(job, id).is_some() {
                self.cluster.release(AttemptId(id));
            }
        }
        Ok(self.save_effects()?)
    }

    pub(crate) fn stop_containers(
        &mut self,
        job: JobId,
        ContainerIds { ids }: ContainerIds,
    ) -> Result<Allocations, Error> {
        SpecError::count("containers in one call", ids.len(), 0, CONTAINERS_IN_CALL)?;
        self.release_own(job, &ids)?;
        self.containers(job, &ids)
    }

    pub(crate) fn start_containers(
        &mut self,
        job: JobId,
        StartRequest { commands }: StartRequest,
    ) -> Result<Allocations, Error> {
        SpecError::count("containers in one call", commands.len(), 0, CONTAINERS_IN_CALL)?;
        for command in &commands {
            SpecError::count("length of a label", command.label.len(), 0, limits::TEXT)?;
            let (argv, env) = (command.argv.clone(), command.env.clone());
            spec::check_words(&proto::Command { argv, env, ..Default::default() })?;
        }
        for command in &commands {
            let held = self.masters.calling(job)?.containers.get_mut(&command.container);
            let held = held.filter(|held| held.is_known && !held.is_started);
            let attempt = self.cluster.attempt(AttemptId(command.container)).cloned();
            let Some((held, attempt)) = held.zip(attempt) else { continue };
            (held.is_started, held.allocation.label) = (true, command.label.clone());
            self.store.save_container(job, held)?;
            self.store.save_command(command)?;
            self.launch(&attempt)?;
        }
        self.containers(job, &Vec::from_iter(commands.iter().map(|command| command.container)))
    }
}
