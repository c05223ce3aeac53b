//! The thread that owns the core. It takes work in batches, runs a round if anything changed,
//! commits, and only then answers clients and instructs agents.
//!
//! The commit happens on this thread. Work that arrives meanwhile makes the next batch larger, so
//! a slow disk costs latency but little throughput, and the core is never ahead of the store by
//! more than one batch.

mod access;
mod agents;
mod changes;
mod chronicle;
mod clients;
mod gang;
mod handle;
mod jobs;
mod launch;
mod masters;
mod nodes;
mod policy;
mod queues;
mod sampler;
mod suspects;
mod turns;
mod watchers;

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, RecvTimeoutError},
    },
    time::Duration,
};

pub(crate) use handle::Handle;
use heddle_core::{AttemptId, Cluster, Effect, JobId, Name, Outcome, Owner, Verdict};
pub(crate) use policy::{Feed, Learner, Purpose};
use rustc_hash::FxHashMap;
pub(crate) use sampler::width_for;
use tokio::sync::oneshot;
pub(crate) use turns::Lane;

use self::{
    agents::Agents, chronicle::Chronicle, handle::Input, launch::Launcher, masters::Masters,
    policy::Policy, turns::Turns, watchers::Watchers,
};
use crate::{
    Config, Error,
    access::Keyring,
    clock::Clock,
    meters::Meters,
    store::{self, SqlError, Store},
};

const RELOAD_PAUSE: Duration = Duration::from_millis(100);
/// An attempt's id is its host's epoch followed by a count, so no counter has to be stored.
const EPOCH_SHIFT: u32 = 30;

/// Runs after the commit, with the cause if that failed.
type Reply = Box<dyn FnOnce(Option<&SqlError>) + Send>;

pub(crate) struct Engine {
    config: Config,
    clock: Clock,
    cluster: Box<Cluster>,
    store: Store,
    policy: Policy,
    agents: Agents,
    launcher: Launcher,
    masters: Masters,
    watchers: Watchers,
    clients: clients::Clients,
    suspects: suspects::Suspects,
    chronicle: Chronicle,
    meters: Meters,
    replies: Vec<Reply>,
    /// Each user as they last submitted, for their jobs to share.
    owners: FxHashMap<Name, Arc<Owner>>,
    keyring: Keyring,
    is_deposed: bool,
    /// A write in this batch failed, so the core no longer matches the store.
    failure: Option<SqlError>,
}

fn empty_cluster(config: &Config, clock: &Clock) -> Box<Cluster> {
    let Config { node_lost_after, grace, .. } = *config;
    let mut cluster = Cluster::new(heddle_core::Settings { node_lost_after, grace });
    cluster.advance(clock.now());
    cluster.into()
}

impl Engine {
    pub(crate) fn load(
        mut store: Store,
        config: Config,
        keyring: Keyring,
        meters: Meters,
    ) -> store::Result<Self> {
        let (clock, lineage) =
            (Clock::after(store.clock()?), store::policies::lineage(store.db())?);
        let mut cluster = empty_cluster(&config, &clock);
        let records = store.load(&mut cluster)?;
        let masters = Masters::load(&store, &mut cluster)?;
        keyring.reset(store.grants()?);
        // Following the clock keeps ids unique even after the store is replaced by an older one.
        let epoch = store.begin_epoch(clock.now() / 1_000)?;
        store.commit(clock.now())?;
        cluster.skip_ids(JobId(0), AttemptId(epoch << EPOCH_SHIFT));
        Ok(Self {
            clients: clients::Clients::new(store.attended_jobs()?, clock.now()),
            suspects: Default::default(),
            chronicle: Chronicle::new(&cluster),
            meters,
            config,
            clock,
            cluster,
            store,
            policy: Policy::new(lineage),
            agents: Agents::new(epoch, records),
            launcher: Launcher::default(),
            masters,
            watchers: Watchers::default(),
            replies: Vec::new(),
            owners: FxHashMap::default(),
            keyring,
            is_deposed: false,
            failure: None,
        })
    }

    /// The receiver gets the cause when the thread ends.
    pub(crate) fn spawn(self) -> std::io::Result<(Handle, oneshot::Receiver<Error>)> {
        let (inputs, received) = mpsc::channel();
        let (end, ended) = oneshot::channel();
        std::thread::Builder::new()
            .name("engine".into())
            .spawn(move || end.send(self.run(&received)))?;
        Ok((Handle { inputs, lane: Lane::CLUSTER }, ended))
    }

    pub(crate) fn depose(&mut self) {
        self.is_deposed = true;
    }

    fn run(mut self, inputs: &Receiver<Input>) -> Error {
        let (mut changes, mut queries) = (Turns::new(), Turns::new());
        while !self.is_deposed {
            let backlog = (!changes.is_empty() || !queries.is_empty()).then_some(0);
            let timer = [
                backlog,
                self.cluster.next_timer(),
                self.masters.next_timer(),
                self.policy_timer(),
                self.client_timer(),
                self.suspects.next_timer(),
                self.chronicle.sampler.next_timer(),
            ]
            .into_iter()
            .flatten()
            .min();
            let first =
                match inputs.recv_timeout(timer.map_or(Duration::MAX, |t| self.clock.until(t))) {
                    Ok(input) => Some(input),
                    Err(RecvTimeoutError::Timeout) => None,
                    Err(RecvTimeoutError::Disconnected) => break,
                };
            for input in first.into_iter().chain(inputs.try_iter()) {
                match input {
                    Input::Change(lane, work) => changes.push(lane, work),
                    Input::Query(lane, work) => queries.push(lane, work),
                }
            }
            self.cluster.advance(self.clock.now());
            changes.go_round(|work| work(&mut self));
            self.enforce_master_timers();
            self.cancel_abandoned();
            self.resume_suspects();
            self.run_policy();
            if let Err(cause) = self.finish_batch() {
                if self.store.is_shared() {
                    return cause.into();
                }
                self.recover(&cause);
            }
            queries.go_round(|work| work(&mut self));
        }
        Error::Stopped
    }

    pub(crate) fn now(&self) -> heddle_core::Instant {
        self.cluster.now()
    }

    /// Notes the result of a write that no caller is waiting for.
    fn written(&mut self, result: store::Result<()>) {
        if let Err(error) = result {
            self.failure.get_or_insert(error);
        }
    }

    /// Brings the open transaction up to date with the core.
    fn save_effects(&mut self) -> store::Result<()> {
        // Following one effect can end a container, which has effects of its own.
        loop {
            match self.cluster.take_effects() {
                effects if effects.is_empty() => return Ok(()),
                effects => self.follow_effects(effects)?,
            }
        }
    }

    fn follow_effects(&mut self, effects: Vec<Effect>) -> store::Result<()> {
        for effect in &effects {
            let mut note = Default::default();
            match effect {
                Effect::Stopping(attempt) | Effect::Retimed(attempt) => self.remind_node(attempt),
                // Those that were given notice need not wait it out.
                Effect::Judged { job, verdict: Verdict::Cancelled(_) } => {
                    let leaving = self
                        .cluster
                        .attempts_of(*job)
                        .filter(|a| a.stopping != Some(Outcome::Cancelled));
                    leaving.for_each(|attempt| self.agents.stop(attempt.node, attempt.id));
                }
                Effect::JobEnded { job, .. } => _ = self.clients.forget(*job),
                Effect::Ended { attempt, .. } => note = self.agents.forget(attempt.id),
                _ => {}
            }
            self.tell_master(effect, &mut note)?;
            self.store.save(effect, &self.cluster, note)?;
            self.chronicle_effect(effect)?;
            self.watchers.note(effect);
        }
        // Last, because a gang's launches need all of its members to be in the store.
        effects.iter().try_for_each(|effect| match effect {
            Effect::Started(attempt) => self.launch(attempt),
            _ => Ok(()),
        })
    }

    fn commit(&mut self) -> store::Result<()> {
        self.save_effects()?;
        let changed_nodes = self.cluster.take_changed_nodes();
        self.answer_masters(&changed_nodes)?;
        self.chronicle_batch(&changed_nodes)?;
        let began = self.store.db().is_in_transaction().then(std::time::Instant::now);
        self.store.commit(self.cluster.now())?;
        began.inspect(|began| self.meters.commits.observe(began.elapsed().as_secs_f64()));
        Ok(())
    }

    fn finish_batch(&mut self) -> store::Result<()> {
        if self.failure.is_none() {
            let committed = self.commit();
            self.written(committed);
        }
        let failure = self.failure.take();
        if failure.is_none() {
            self.agents.flush();
            self.watchers.flush(self.store.db());
            self.chronicle.announce(self.store.last_event());
        } else {
            self.meters.failed_commits.inc();
        }
        self.replies.drain(..).for_each(|reply| reply(failure.as_ref()));
        failure.map_or(Ok(()), Err)
    }

    fn recover(&mut self, cause: &SqlError) {
        tracing::error!("a commit failed, so the host is reloading what is stored: {cause}");
        while let Err(error) = self.reload() {
            tracing::error!("cannot reload the store: {error}");
            std::thread::sleep(RELOAD_PAUSE);
        }
        // Whatever failed is likely to be tried again at once.
        std::thread::sleep(RELOAD_PAUSE);
    }

    /// Forgets all that is not stored. Agents and waiting clients reconnect, and repeat themselves.
    fn reload(&mut self) -> store::Result<()> {
        self.store.roll_back();
        let mut cluster = empty_cluster(&self.config, &self.clock);
        let records = self.store.load(&mut cluster)?;
        self.masters = Masters::load(&self.store, &mut cluster)?;
        cluster.skip_ids(JobId(0), self.cluster.last_attempt());
        self.keyring.reset(self.store.grants()?);
        self.policy.reset(store::policies::lineage(self.store.db())?);
        self.clients = clients::Clients::new(self.store.attended_jobs()?, cluster.now());
        self.suspects = Default::default();
        self.chronicle = Chronicle::new(&cluster);
        self.cluster = cluster;
        self.agents.reset(records);
        self.launcher = Launcher::default();
        self.watchers = Watchers::default();
        Ok(())
    }
}
