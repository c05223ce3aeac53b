//! Application masters: each attempt's credential and registration, its silence, and its end.
//!
//! The core holds what they have asked for. Here is what they have been told, and have started.

mod allocate;
mod asks;
mod containers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use heddle_core::{
    AskId, Attempt, AttemptId, Cluster, Effect, Instant, JobId, NodeId, NodeState, Outcome, Role,
    SpecError, limits,
};
use heddle_proto::{
    AllocateResponse, FinishRequest, MasterContact, MasterStatus, RegisterRequest, Registration,
    client_token,
    token::{Hash, Secret},
};
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;

use super::Engine;
use crate::{
    Error,
    access::{Grant, Kind, Person},
    clock,
    store::{
        self, EndNote, Store,
        applications::{ContainerRecord, MasterRecord},
        read,
    },
};

#[derive(Default)]
struct Application {
    record: MasterRecord,
    containers: BTreeMap<u64, ContainerRecord>,
    /// The containers whose grant or end is yet to be delivered.
    news: BTreeSet<u64>,
    preempted: Vec<u64>,
    changed_nodes: BTreeSet<NodeId>,
    /// Grants that have been delivered, with when, oldest first. Some may have been started since.
    delivered: VecDeque<(Instant, u64)>,
    /// Calls that wait for the next answer, and when it is due at the latest.
    callers: Vec<oneshot::Sender<AllocateResponse>>,
    answer_by: Instant,
    heard: Instant,
    /// Its entry in the timers.
    wakes_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Masters {
    applications: FxHashMap<JobId, Application>,
    by_secret: FxHashMap<Hash, JobId>,
    /// Those that may have an answer or a new timer due by the end of this batch.
    stirred: BTreeSet<JobId>,
    timers: BTreeSet<(Instant, JobId)>,
}

impl Masters {
    /// The time that the host was away counts against no master and no grant.
    pub(super) fn load(store: &Store, cluster: &mut Cluster) -> store::Result<Self> {
        let (mut masters, now) = (Self::default(), cluster.now());
        for (job, record) in store.masters()? {
            cluster.set_blacklist(job, record.blacklist.iter().map(String::as_str));
            if record.has_succeeded {
                cluster.finish_application(job, Ok(()));
            }
            masters
                .by_secret
                .extend(record.secret_sha256[..].try_into().ok().map(|h: Hash| (h, job)));
            masters
                .applications
                .insert(job, Application { record, heard: now, ..Default::default() });
            masters.stirred.insert(job);
        }
        for (job, held) in store.containers()? {
            let Some(application) = masters.applications.get_mut(&job) else { continue };
            let id = held.allocation.id;
            match cluster.attempt(AttemptId(id)).map(|attempt| attempt.stopping) {
                None => _ = application.news.insert(id),
                Some(None) if !held.is_known => _ = application.news.insert(id),
                Some(None) => application.delivered.push_back((now, id)),
                Some(Some(Outcome::Preempted)) if held.is_known => application.preempted.push(id),
                Some(Some(_)) => {}
            }
            application.containers.insert(id, held);
        }
        Ok(masters)
    }

    pub(super) fn next_timer(&self) -> Option<Instant> {
        if self.stirred.is_empty() { self.timers.first().map(|(at, _)| *at) } else { Some(0) }
    }

    fn stir(&mut self, job: JobId) -> Option<&mut Application> {
        let application = self.applications.get_mut(&job)?;
        self.stirred.insert(job);
        Some(application)
    }

    /// For a call that [`Engine::hear_master`] has let through.
    fn calling(&mut self, job: JobId) -> Result<&mut Application, Error> {
        self.stir(job).ok_or(Error::NotAMaster)
    }

    pub(super) fn status(&self, job: JobId) -> Option<MasterStatus> {
        self.applications.get(&job)?.record.status.clone()
    }
}

impl Engine {
    /// Makes the credential for a launch of a master. An earlier launch never reached its node.
    pub(super) fn admit_master(&mut self, attempt: &Attempt, user: &str) -> store::Result<Secret> {
        let (job, secret) = (attempt.ask.job(), Secret::random());
        self.void_credential(job)?;
        let (sha256, name) = (secret.sha256(), user.into());
        let grant =
            Grant { sha256, kind: Kind::Master, name, created: clock::wall(), expires: None };
        self.store.save_grant(&grant)?;
        self.keyring.add(grant);
        self.masters.by_secret.insert(sha256, job);
        self.masters.stirred.insert(job);
        let application = self.masters.applications.entry(job).or_default();
        application.heard = self.cluster.now();
        application.record = MasterRecord {
            attempt: attempt.id.0,
            secret_sha256: sha256.into(),
            client_key: Secret::random().0.into(),
            ..MasterRecord::default()
        };
        self.store.save_master(job, &application.record).map(|()| secret)
    }

    fn void_credential(&mut self, job: JobId) -> store::Result<()> {
        let Some(application) = self.masters.stir(job) else { return Ok(()) };
        application.callers.clear();
        application.record.blacklist.clear();
        application.record.status = None;
        let sha256 = std::mem::take(&mut application.record.secret_sha256);
        let Ok(sha256) = Hash::try_from(sha256) else { return Ok(()) };
        self.store.save_master(job, &application.record)?;
        self.masters.by_secret.remove(&sha256);
        self.withdraw(sha256)
    }

    /// The application whose running master has this credential.
    pub(crate) fn hear_master(&mut self, secret_sha256: &Hash) -> Result<JobId, Error> {
        self.save_effects()?;
        let job = *self.masters.by_secret.get(secret_sha256).ok_or(Error::NotAMaster)?;
        self.masters.calling(job)?.heard = self.cluster.now();
        Ok(job)
    }

    pub(crate) fn register(
        &mut self,
        job: JobId,
        request: RegisterRequest,
    ) -> Result<Registration, Error> {
        let RegisterRequest { mut address, tracking_url } = request;
        for text in [&address, &tracking_url] {
            SpecError::count("length of an address", text.len(), 0, limits::TEXT)?;
        }
        let record = &self.masters.calling(job)?.record;
        let master = self.cluster.attempt(AttemptId(record.attempt)).ok_or(Error::NotAMaster)?;
        let (attempt, role) = (master.task.attempt, self.cluster.role(master.ask));
        let keeps = record.status.is_some() || role == Role::Master { keeps_containers: true };
        if address.starts_with(':') {
            let own = self.agents.address(master.node).unwrap_or_default();
            address = if own.contains(':') {
                format!("[{own}]{address}")
            } else {
                format!("{own}{address}")
            };
        }
        self.cluster.clear_requests(job);
        let kept = self.hand_over(job, keeps)?;
        let Application { record, callers, changed_nodes, .. } = self.masters.calling(job)?;
        callers.clear();
        changed_nodes.clear();
        let status =
            MasterStatus { address: address.clone(), tracking_url, attempt, progress: None };
        (record.status, record.answer, record.is_applied) = (Some(status), None, false);
        record.blacklist.clear();
        self.store.save_master(job, record)?;
        let (client_key, about) =
            (record.client_key.clone().into(), read::job(self.store.db(), job)?);
        let ready = self.cluster.nodes().iter().filter(|node| node.state() == NodeState::Ready);
        Ok(Registration {
            job: job.0,
            attempt,
            user: about.user,
            queue: about.queue,
            address,
            largest: Some(allocate::resources(self.cluster.largest_container(job))),
            admins: self.config.admins.clone(),
            admin_groups: self.config.admin_groups.clone(),
            client_key,
            kept,
            nodes: ready.map(allocate::node_report).collect(),
        })
    }

    pub(crate) fn finish(&mut self, job: JobId, request: FinishRequest) -> Result<(), Error> {
        if self.cluster.takes_requests(job) {
            let record = &mut self.masters.calling(job)?.record;
            record.has_succeeded = request.failure.is_none();
            self.store.save_master(job, record)?;
            let result = request.failure.map_or(Ok(()), |cause| Err(super::agents::clip(cause)));
            self.cluster.finish_application(job, result);
        }
        Ok(())
    }

    pub(crate) fn contact(&self, job: JobId, by: &Person) -> Result<MasterContact, Error> {
        by.check_owns(&read::owner(self.store.db(), job)?, "reach the master of", job)?;
        if !self.cluster.has_job(job) {
            return Err(Error::Ended(job));
        }
        if !self.cluster.role(AskId::new(job, 0)).is_master() {
            return Err(Error::Invalid(format!("job {job} has no master")));
        }
        let record = self.masters.applications.get(&job).map(|application| &application.record);
        let record =
            record.filter(|record| record.status.is_some()).ok_or(Error::Unregistered(job))?;
        let token = client_token::make(&record.client_key, by.name()).unwrap_or_default();
        Ok(MasterContact { master: record.status.clone(), token })
    }

    /// Follows an effect, before it is stored.
    pub(super) fn tell_master(&mut self, effect: &Effect, note: &mut EndNote) -> store::Result<()> {
        if self.masters.applications.is_empty() {
            return Ok(());
        }
        match effect {
            Effect::Granted { attempt, met, .. } => self.offer(*attempt, met)?,
            Effect::Stopping(attempt) => self.note_stopping(attempt),
            Effect::Ended { attempt, ending, .. } if attempt.ask.stage() > 0 => {
                self.complete(attempt, ending, note)?
            }
            Effect::Ended { attempt, .. } => {
                self.void_credential(attempt.ask.job())?;
                self.release_unstarted(attempt.ask.job());
            }
            Effect::Judged { job, .. } => _ = self.masters.stir(*job),
            Effect::JobEnded { job, .. } => {
                let Some(application) = self.masters.applications.remove(job) else {
                    return Ok(());
                };
                application.wakes_at.map(|at| self.masters.timers.remove(&(at, *job)));
                self.store.delete_application(*job)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Takes back grants that were not used in time, and stops masters that are silent.
    pub(super) fn enforce_master_timers(&mut self) {
        let now = self.cluster.now();
        while let Some(&(at, job)) = self.masters.timers.first().filter(|(at, _)| *at <= now) {
            self.masters.timers.remove(&(at, job));
            let Some(application) = self.masters.stir(job) else { continue };
            if application.heard + self.config.master_silent_after <= now {
                self.cluster.dismiss(AttemptId(application.record.attempt));
                application.heard = now;
            }
            self.expire_grants(job);
        }
    }

    fn set_master_timer(&mut self, job: JobId) {
        let Masters { applications, timers, .. } = &mut self.masters;
        let Some(application) = applications.get_mut(&job) else { return };
        let Application { callers, answer_by, delivered, heard, .. } = application;
        let answer = (!callers.is_empty()).then_some(*answer_by);
        let expiry = delivered.front().map(|(at, _)| at + self.config.grant_expires_after);
        let at = answer
            .into_iter()
            .chain(expiry)
            .fold(*heard + self.config.master_silent_after, Instant::min);
        application.wakes_at.replace(at).map(|before| timers.remove(&(before, job)));
        timers.insert((at, job));
    }
}
