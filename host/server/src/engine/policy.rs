//! The engine's side of the policy: rounds, faults, and the moment of a swap.
//! [`crate::swap`] does the slow part of a swap, on other threads.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use bytes::Bytes;
use heddle_core::{Event, Instant, JobId, Name, Refusal, Replay, Topics};
use heddle_proto::{CallTimes, HeldJob, PolicyStatus, Swap};
use heddle_sandbox::{Chain, Choice, Fault, Lineage, LoadError};
use tokio::sync::Notify;

use super::Engine;
use crate::{Error, store::SqlError};

/// Events in one step of a replay. Making them takes the engine well under a millisecond.
const CHUNK: usize = 2_048;
/// A newcomer that cannot outrun the cluster's changes takes over after this many extra steps.
const CATCH_UP_STEPS: u32 = 20;
/// The policy of last resort has nothing to fall back to, so it is restarted, ever more slowly.
const RESTART_MILLIS: (u64, u64) = (50, 30_000);
const HELD_SHOWN: usize = 10;

/// A newcomer's place in the replay, and what has changed behind that place since.
pub(crate) struct Learner {
    replay: Replay,
    backlog: Vec<Event>,
    extra_steps: u32,
}

impl Learner {
    pub(crate) fn new(topics: Topics) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            replay: Replay::new(topics),
            backlog: Vec::new(),
            extra_steps: 0,
        }))
    }
}

#[derive(Clone)]
pub(crate) enum Purpose {
    Set {
        by: Name,
        /// The files among its parts, by hash.
        components: Vec<(String, Bytes)>,
    },
    RollBack {
        by: Name,
    },
    /// Brings up the lineage's current policy after a start or a fault.
    Recover,
}

pub(crate) enum Feed {
    /// Let it catch up, and feed it again.
    More(Box<Chain>),
    /// With the chain that it replaced, which is slow to free.
    Installed(Swap, Option<Box<Chain>>),
    /// The policy that it was to recover is no longer the one needed.
    Obsolete,
}

pub(super) struct Policy {
    lineage: Lineage,
    active: Option<(Box<Chain>, Instant)>,
    learners: Vec<Weak<Mutex<Learner>>>,
    vacancy: Arc<Notify>,
    /// How long to wait before the next recovery.
    pause_millis: u64,
}

impl Policy {
    pub(super) fn new(lineage: Lineage) -> Self {
        Self {
            lineage,
            active: None,
            learners: Vec::new(),
            vacancy: Arc::default(),
            pause_millis: 0,
        }
    }

    pub(super) fn reset(&mut self, lineage: Lineage) {
        *self = Self { vacancy: self.vacancy.clone(), ..Self::new(lineage) };
        self.vacancy.notify_one();
    }
}

fn add_ons(choice: &Choice) -> Vec<String> {
    choice.with.iter().map(|add_on| add_on.name.clone()).collect()
}

impl Engine {
    /// Notified whenever no policy is running.
    pub(crate) fn vacancy(&self) -> Arc<Notify> {
        self.policy.vacancy.clone()
    }

    pub(crate) fn lineage(&self) -> &Lineage {
        &self.policy.lineage
    }

    fn has_policy(&self) -> bool {
        self.policy.active.is_some()
    }

    /// If no policy is running: which one should, and after how long.
    pub(crate) fn needed_policy(&self) -> Option<(Choice, Duration)> {
        let pause = Duration::from_millis(self.policy.pause_millis);
        (!self.has_policy()).then(|| (self.policy.lineage.current(), pause))
    }

    pub(crate) fn needs_policy(&self, choice: &Choice) -> bool {
        self.needed_policy().is_some_and(|(needed, _)| needed == *choice)
    }

    pub(crate) fn store(&mut self) -> &mut crate::store::Store {
        &mut self.store
    }

    pub(super) fn policy_timer(&self) -> Option<Instant> {
        // A read can find a fault, and the record of that still has to be committed.
        if self.store.db().is_in_transaction() || self.failure.is_some() {
            return Some(0);
        }
        let (chain, _) = self.policy.active.as_ref()?;
        if self.cluster.needs_round() {
            return Some(0);
        }
        let stall_check = self.cluster.has_waiting_work().then(|| chain.main.next_stall_check());
        chain.wake_at().into_iter().chain(stall_check).min()
    }

    fn spread_events(&mut self) {
        let events = self.cluster.take_events();
        if let Some((chain, _)) = &mut self.policy.active {
            chain.tell(&self.cluster, &events);
        }
        self.policy.learners.retain(|learner| {
            let Some(learner) = learner.upgrade() else { return false };
            let Ok(mut learner) = learner.lock() else { return false };
            let Learner { replay, backlog, .. } = &mut *learner;
            backlog.extend(events.iter().filter(|event| replay.covers(event)).cloned());
            true
        });
    }

    /// Calls the running policy, if there is one, with all that it should know by now.
    pub(super) fn with_policy<T>(
        &mut self,
        call: impl FnOnce(&mut Chain, &mut Box<heddle_core::Cluster>) -> Result<T, Fault>,
    ) -> Option<T> {
        self.spread_events();
        let (chain, _) = self.policy.active.as_mut()?;
        let result = call(chain, &mut self.cluster);
        for (name, fault) in chain.take_faults() {
            self.policy.lineage.drop_add_on(&name);
            self.record_fault(&name, &fault);
        }
        result.map_err(|fault| self.fall_back(&fault)).ok()
    }

    pub(super) fn run_policy(&mut self) {
        let began = self.cluster.needs_round().then(std::time::Instant::now);
        self.with_policy(Chain::run);
        began.inspect(|began| self.meters.rounds.observe(began.elapsed().as_secs_f64()));
        let now = self.cluster.now();
        if self
            .policy
            .active
            .as_ref()
            .is_some_and(|(policy, _)| policy.main.next_stall_check() <= now)
        {
            self.with_policy(|chain, cluster| chain.main.check_for_stall(cluster));
        }
    }

    pub(super) fn explain(&mut self, job: JobId) -> Option<String> {
        let name = self.policy.lineage.current().name;
        if !self.has_policy() {
            return Some(format!("the policy, {name}, is starting"));
        }
        let reason = self.with_policy(|chain, _| chain.main.explain(job))??;
        Some(format!("{name}: {reason}"))
    }

    /// Records a fault of the lineage's current policy, and gives that policy up.
    pub(crate) fn fall_back(&mut self, fault: &Fault) {
        let ran_for = self.policy.active.take().map_or(0, |(_, since)| self.cluster.now() - since);
        let faulty = self.policy.lineage.current();
        let (shortest, longest) = RESTART_MILLIS;
        self.policy.pause_millis = match faulty == Choice::last_resort() && ran_for < longest {
            true => (self.policy.pause_millis * 2).clamp(shortest, longest),
            false => 0,
        };
        self.policy.lineage.drop_faulty();
        self.record_fault(&faulty.name, fault);
        self.policy.vacancy.notify_one();
    }

    /// Gives up the part of the lineage's current policy that could not be brought back.
    pub(crate) fn give_up(&mut self, error: LoadError) {
        let LoadError::AddOn(name, cause) = error else { return self.fall_back(&error.into()) };
        self.policy.lineage.drop_add_on(&name);
        self.record_fault(&name, &(*cause).into());
        self.policy.vacancy.notify_one();
    }

    /// Call once the lineage has moved on.
    fn record_fault(&mut self, faulty: &str, fault: &Fault) {
        let next = self.policy.lineage.current().title();
        let kind = <&str>::from(fault.kind);
        self.meters.faults.count(kind);
        tracing::error!(
            policy = faulty,
            kind,
            "policy {} failed, so {} takes over: {}{}",
            faulty.escape_debug(),
            next.escape_debug(),
            fault.message.escape_debug(),
            fault
                .backtrace
                .iter()
                .map(|f| format!("\n    {}", f.escape_debug()))
                .collect::<String>(),
        );
        let saved = self.store.save_fault(self.cluster.now(), faulty, fault, &next);
        let detail = format!("{next} took over ({kind})");
        let saved = saved.and_then(|()| self.mark("policy-failed", Some(faulty), None, &detail));
        self.written(saved.and_then(|()| self.store.save_lineage(&self.policy.lineage)));
    }

    /// Gives a newcomer the next part of the state or, once it has nearly all, the cluster.
    pub(crate) fn feed(
        &mut self,
        mut chain: Box<Chain>,
        shared: &Arc<Mutex<Learner>>,
        choice: Choice,
        purpose: Purpose,
    ) -> Result<Feed, Error> {
        if matches!(purpose, Purpose::Recover) && !self.needs_policy(&choice) {
            return Ok(Feed::Obsolete);
        }
        self.spread_events();
        let mut learner = shared.lock().map_err(|_| Error::Stopped)?;
        let weak = Arc::downgrade(shared);
        if !self.policy.learners.iter().any(|known| known.ptr_eq(&weak)) {
            if learner.replay.has_begun() {
                return Err(SqlError::content("it was reloaded during the swap").into());
            }
            self.policy.learners.push(weak);
        }
        let backlog = std::mem::take(&mut learner.backlog);
        chain.tell(&self.cluster, &backlog);
        if !learner.replay.is_done() {
            chain.tell(&self.cluster, &learner.replay.next_chunk(&self.cluster, CHUNK));
            return Ok(Feed::More(chain));
        }
        if backlog.len() > CHUNK && learner.extra_steps < CATCH_UP_STEPS {
            learner.extra_steps += 1;
            return Ok(Feed::More(chain));
        }
        self.install(chain, choice, purpose)
    }

    fn install(
        &mut self,
        chain: Box<Chain>,
        choice: Choice,
        purpose: Purpose,
    ) -> Result<Feed, Error> {
        let lineage = &mut self.policy.lineage;
        let swap = Swap {
            name: choice.name.clone(),
            sha256: chain.main.program().sha256().into(),
            settings: chain.settings(),
            replaced: lineage.current().title(),
            replaced_sha256: lineage.current().component_sha256(),
            replaced_settings: self
                .policy
                .active
                .as_ref()
                .map(|(old, _)| old.settings())
                .unwrap_or_default(),
            with: add_ons(&choice),
        };
        match &purpose {
            Purpose::Recover => {}
            // A fault in the meantime may have gone back to it already.
            Purpose::RollBack { .. } if lineage.current() == choice => {}
            Purpose::RollBack { .. } if lineage.previous() == Some(choice.clone()) => {
                lineage.roll_back()
            }
            Purpose::RollBack { .. } => return Err(Error::NoEarlierPolicy),
            Purpose::Set { components, .. } => {
                for (sha256, component) in components {
                    self.store.save_component(sha256, component)?;
                }
                lineage.choose(choice);
            }
        }
        let title = lineage.current().title();
        if let Purpose::Set { by, .. } | Purpose::RollBack { by } = &purpose {
            self.store.save_lineage(lineage)?;
            let (verb, kind) = match purpose {
                Purpose::Set { .. } => ("set the policy", "policy-set"),
                _ => ("rolled the policy back", "policy-rolled-back"),
            };
            let Swap { sha256, replaced, .. } = &swap;
            let given = lineage.current().settings;
            self.record(by, &format!("{verb} to {title} ({sha256:.12}), in place of {replaced}"))?;
            let given =
                String::from_iter(given.iter().map(|(key, value)| format!(", {key}={value}")));
            self.mark(kind, Some(&title), Some(by), &format!("in place of {replaced}{given}"))?;
            self.meters.swaps.inc();
        }
        tracing::info!(policy = title, "the policy is running");
        let replaced = self.policy.active.replace((chain, self.cluster.now()));
        Ok(Feed::Installed(swap, replaced.map(|(chain, _)| chain)))
    }

    /// All but what is stored. Call between batches.
    pub(crate) fn policy_status(&mut self) -> PolicyStatus {
        let is_idle = self.cluster.attempt_count() == 0 && self.has_policy();
        let mut held: Vec<_> = if is_idle { self.cluster.startable_asks() } else { Vec::new() };
        held.dedup_by_key(|ask| ask.job());
        let held = held.into_iter().take(HELD_SHOWN).map(|ask| {
            let reason = self.with_policy(|chain, _| chain.main.explain(ask.job())).flatten();
            HeldJob { id: ask.job().0, reason }
        });
        let held_on_idle_cluster = held.collect();
        let choice = self.policy.lineage.current();
        let starting = PolicyStatus {
            state: "starting".into(),
            previous: self.policy.lineage.previous().map(|choice| choice.title()),
            with: add_ons(&choice),
            held_on_idle_cluster,
            ..PolicyStatus::default()
        };
        let Some((chain, since)) = &self.policy.active else {
            let sha256 = choice.component_sha256();
            return PolicyStatus {
                name: choice.name,
                sha256,
                settings: choice.settings,
                ..starting
            };
        };
        let stats = chain.main.stats();
        let by_name = |counts: BTreeMap<Refusal, u64>| {
            counts.into_iter().map(|(kind, n)| (<&str>::from(kind).into(), n)).collect()
        };
        let times = |(name, times): (&str, heddle_sandbox::CallTimes)| {
            let mean_us = times.total.as_secs_f64() * 1e6 / times.calls.max(1) as f64;
            (
                name.into(),
                CallTimes {
                    calls: times.calls,
                    mean_us,
                    longest_us: times.longest.as_micros() as u64,
                },
            )
        };
        PolicyStatus {
            name: choice.name,
            sha256: chain.main.program().sha256().into(),
            state: "running".into(),
            settings: chain.settings(),
            since: Some(*since),
            illegal_actions: by_name(stats.illegal_actions),
            refused_actions: by_name(stats.refused_actions),
            calls: stats.calls.into_iter().map(times).collect(),
            help: chain.help(),
            memory_bytes: stats.memory_bytes,
            dropped_lines: stats.dropped_lines,
            ..starting
        }
    }
}
