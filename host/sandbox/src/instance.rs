//! One running policy.

use std::{collections::BTreeMap, time::Duration};

use heddle_core::{
    AskId, Cluster, Event, Instant, JobId, PromiseState, Refusal, Replay, Resources, StallWatch,
    units,
};
use wasmtime::{Store, UpdateDeadline, WasmBacktrace};

use crate::{
    Fault, FaultKind, Limits, LoadError, Manifest, Program, Setting, Settings,
    bindings::{Policy, types},
    guest::{Guest, Overrun, Rights, clipped},
    program::causes,
};

/// Events go in by this many, which bounds what one call copies into the policy.
const EVENTS_PER_CALL: usize = 1_024;
const SETTINGS_KEPT: usize = 100;

#[derive(Debug, Clone, Copy, Default)]
pub struct CallTimes {
    pub calls: u64,
    pub total: Duration,
    pub longest: Duration,
}

#[derive(Debug, Clone, Default)]
pub struct Stats {
    /// By the name of the function, with the time that the host spent on its behalf.
    pub calls: BTreeMap<&'static str, CallTimes>,
    pub memory_bytes: u64,
    /// Refusals that are mistakes of the policy's, and those that are ordinary answers.
    pub illegal_actions: BTreeMap<Refusal, u64>,
    pub refused_actions: BTreeMap<Refusal, u64>,
    pub dropped_lines: u64,
}

/// Why a hard deadline cannot be promised.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rejection {
    pub reason: String,
    pub earliest_deadline: Option<Instant>,
}

/// After any call gives a [`Fault`], the instance must be dropped.
pub struct Instance {
    program: Program,
    store: Store<Guest>,
    exports: Policy,
    manifest: Manifest,
    settings: Settings,
    is_add_on: bool,
    /// Of its random numbers.
    pub(crate) seed: u64,
    /// Events that it has not yet observed.
    inbox: Vec<types::Event>,
    wake_at: Option<Instant>,
    stall: StallWatch,
    stats: Stats,
}

/// Python's runtime ends an exception's traceback with a panic of its own, which helps nobody.
/// This cuts that off, and gives the exception.
fn python_exception(output: &mut Vec<String>) -> Option<String> {
    let marker =
        output.iter().rposition(|line| line == "Python function threw an unexpected exception")?;
    output.truncate(marker.checked_sub(1)?);
    output.iter().rfind(|line| !line.trim().is_empty()).cloned()
}

/// Runs policy code within the limits.
fn call<T>(
    program: &Program,
    store: &mut Store<Guest>,
    (function, items): (&str, usize),
    code: impl FnOnce(&mut Store<Guest>) -> wasmtime::Result<T>,
) -> Result<T, Fault> {
    store.data_mut().begin_call(items);
    store.set_epoch_deadline(1);
    program.sandbox.ticker.during(|| code(store)).map_err(|error| {
        let (kind, cause) = match error.downcast_ref::<Overrun>() {
            Some(overrun) => (overrun.0, overrun.to_string()),
            None => (FaultKind::Trap, clipped(error.root_cause().to_string())),
        };
        let frames = error.downcast_ref::<WasmBacktrace>().map(WasmBacktrace::to_string);
        let frames = frames.iter().flat_map(|text| text.lines().skip(1));
        let mut backtrace: Vec<_> = frames.map(|frame| clipped(frame.trim().into())).collect();
        let mut output = store.data().output.last_lines();
        let exception = python_exception(&mut output).filter(|_| kind == FaultKind::Trap);
        backtrace.retain(|_| exception.is_none());
        let message = format!("in {function}: {}", exception.unwrap_or(cause));
        Fault { kind, message, backtrace, output }
    })
}

impl Instance {
    pub(crate) fn new(program: &Program) -> Result<Self, LoadError> {
        let limits = program.sandbox.limits;
        let mut store = Store::new(program.pre.engine(), Guest::new(limits, program.has_lines));
        store.limiter(|guest| guest);
        store.epoch_deadline_callback(|mut store| {
            store.data_mut().check_cpu_time()?;
            Ok(UpdateDeadline::Continue(1))
        });
        let instance = call(program, &mut store, ("start-up", 0), |s| {
            program.pre.instance_pre().instantiate(s)
        })?;
        let exports = Policy::new(&mut store, &instance);
        let exports = exports.map_err(|error| LoadError::NotPolicy(causes(&error)))?;
        let described = call(program, &mut store, ("describe", 0), |s| exports.call_describe(s))?;
        let setting = |setting: types::Setting| Setting {
            name: clipped(setting.name),
            default: clipped(setting.default),
            help: clipped(setting.help),
        };
        let manifest = Manifest {
            name: clipped(described.name),
            summary: clipped(described.summary),
            settings: described.settings.into_iter().take(SETTINGS_KEPT).map(setting).collect(),
            topics: described.topics.into(),
            can_be_add_on: described.abilities.contains(types::Abilities::ADD_ON),
            keeps_hard_deadlines: described.abilities.contains(types::Abilities::HARD_DEADLINES),
        };
        store.data_mut().output.policy.clone_from(&manifest.name);
        Ok(Self {
            program: program.clone(),
            store,
            exports,
            manifest,
            settings: Settings::new(),
            is_add_on: false,
            seed: 0,
            inbox: Vec::new(),
            // Its first round is due whether or not anything changes.
            wake_at: Some(0),
            stall: StallWatch::new(limits.stall),
            stats: Stats::default(),
        })
    }

    pub(crate) fn configure(&mut self, given: &Settings, is_add_on: bool) -> Result<(), LoadError> {
        if is_add_on && !self.manifest.can_be_add_on {
            return Err(LoadError::NotAddOn);
        }
        self.is_add_on = is_add_on;
        let described = self.manifest.settings.iter();
        let mut settings: Settings =
            described.map(|s| (s.name.clone(), s.default.clone())).collect();
        if let Some(name) = given.keys().find(|name| !settings.contains_key(*name)) {
            let known = match Vec::from_iter(settings.into_keys()) {
                names if names.is_empty() => "it takes none".into(),
                names => format!("it takes {}", names.join(", ")),
            };
            return Err(LoadError::UnknownSetting { name: name.clone(), known });
        }
        settings.extend(given.clone());
        let pairs = Vec::from_iter(settings.clone());
        self.settings = settings;
        let answer =
            self.call(("configure", 0), |policy, s| policy.call_configure(s, &pairs, is_add_on))?;
        answer.map_err(|cause| LoadError::Settings(clipped(cause)))
    }

    fn call<T>(
        &mut self,
        what: (&'static str, usize),
        code: impl FnOnce(&Policy, &mut Store<Guest>) -> wasmtime::Result<T>,
    ) -> Result<T, Fault> {
        let began = std::time::Instant::now();
        let answer = call(&self.program, &mut self.store, what, |store| code(&self.exports, store));
        let (took, times) = (began.elapsed(), self.stats.calls.entry(what.0).or_default());
        *times = CallTimes {
            calls: times.calls + 1,
            total: times.total + took,
            longest: times.longest.max(took),
        };
        answer
    }

    pub fn program(&self) -> &Program {
        &self.program
    }

    pub fn limits(&self) -> Limits {
        self.program.sandbox.limits
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }

    /// Every setting, defaults included.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    pub fn stats(&self) -> Stats {
        let guest = self.store.data();
        let (illegal_actions, refused_actions) =
            guest.refusals.iter().partition(|(refusal, _)| refusal.is_mistake());
        Stats {
            memory_bytes: guest.memory_bytes,
            illegal_actions,
            refused_actions,
            dropped_lines: guest.output.dropped_lines,
            ..self.stats.clone()
        }
    }

    /// A new one of the same policy, with the same settings, that knows nothing yet.
    pub(crate) fn successor(&self, seed: u64) -> Result<Self, LoadError> {
        let mut new = Self { seed, ..Self::new(&self.program)? };
        new.store.data_mut().random = rand::SeedableRng::seed_from_u64(seed);
        new.configure(&self.settings, self.is_add_on).map(|()| new)
    }

    /// Queues those of the events that the policy wants. It runs no policy code.
    pub fn tell(&mut self, cluster: &Cluster, events: &[Event]) {
        let topics = self.manifest.topics;
        self.inbox.extend(events.iter().filter(|event| topics.include(event)).map(Into::into));
        let guest = self.store.data_mut();
        guest.now = cluster.now();
        // Memory never shrinks, so the allowance follows the most that it has had to keep.
        guest.state_items = guest.state_items.max(cluster.size(topics) as u64);
    }

    /// Lets the policy observe what is queued. Any thread may do this.
    pub fn catch_up(&mut self) -> Result<(), Fault> {
        let (mut inbox, now) = (std::mem::take(&mut self.inbox), self.store.data().now);
        for events in inbox.chunks(EVENTS_PER_CALL) {
            if let Some(lines) = &mut self.store.data_mut().lines {
                lines.follow(events);
            }
            self.call(("observe", events.len()), |policy, s| policy.call_observe(s, now, events))?;
        }
        inbox.clear();
        inbox.shrink_to(EVENTS_PER_CALL);
        self.inbox = inbox;
        Ok(())
    }

    /// Teaches a new instance the whole state at once, for drivers that can afford to wait.
    /// Events that the cluster still holds are dropped, since the replay includes their result.
    pub fn learn(&mut self, cluster: &mut Cluster) -> Result<(), Fault> {
        cluster.take_events();
        let mut replay = Replay::new(self.manifest.topics);
        while !replay.is_done() {
            self.tell(cluster, &replay.next_chunk(cluster, EVENTS_PER_CALL));
            self.catch_up()?;
        }
        Ok(())
    }

    /// When it asked to be called again.
    pub fn wake_at(&self) -> Option<Instant> {
        self.wake_at
    }

    /// Whether something changed since the last round, or the time that it asked for has come.
    pub fn is_due(&self, cluster: &Cluster) -> bool {
        cluster.needs_round() || self.wake_at.is_some_and(|at| at <= cluster.now())
    }

    /// When [`Self::check_for_stall`] next has something to do.
    pub fn next_stall_check(&self) -> Instant {
        self.stall.next_look()
    }

    /// Runs a round. What the policy placed before any fault was checked, and stands.
    pub fn schedule(&mut self, cluster: &mut Box<Cluster>) -> Result<(), Fault> {
        let now = cluster.now();
        self.catch_up()?;
        if !self.is_add_on {
            cluster.begin_round();
        }
        self.lend(cluster, if self.is_add_on { Rights::Copies } else { Rights::All });
        let answer = self.call(("schedule", 0), |policy, store| policy.call_schedule(store, now));
        self.lend(cluster, Rights::None);
        self.wake_at = answer?.map(|at| at.max(now + Self::SHORTEST_SLEEP));
        Ok(())
    }

    /// Keeps a policy that always asks for another round from taking a whole core.
    const SHORTEST_SLEEP: u64 = 10;

    /// A store must own what its host calls use, so the cluster moves in for the round and out.
    fn lend(&mut self, cluster: &mut Box<Cluster>, rights: Rights) {
        let guest = self.store.data_mut();
        std::mem::swap(&mut guest.cluster, cluster);
        guest.rights = rights;
    }

    /// Decides on a job with a hard deadline, which it must have been told of.
    pub fn admit(
        &mut self,
        cluster: &mut Box<Cluster>,
        job: JobId,
    ) -> Result<Option<Rejection>, Fault> {
        let refusal = |cause: &str| Rejection {
            reason: format!("the policy, {}, {cause}", self.manifest.name),
            earliest_deadline: None,
        };
        if !self.manifest.keeps_hard_deadlines {
            return Ok(Some(refusal("makes no promises; `heddle policy set deadline` does")));
        }
        let (now, empty) = (cluster.now(), refusal("booked no room for it"));
        self.catch_up()?;
        self.lend(cluster, Rights::Plans);
        let answer = self.call(("admit", 0), |policy, store| policy.call_admit(store, now, job.0));
        self.lend(cluster, Rights::None);
        // A job whose plan stands is in, whatever the policy says, and one with none is not.
        let rejection = answer?.map_or_else(
            |no| Rejection { reason: clipped(no.reason), earliest_deadline: no.earliest_deadline },
            |()| empty,
        );
        Ok(matches!(cluster.promise(job), Some(PromiseState::Broken(_))).then_some(rejection))
    }

    pub fn explain(&mut self, job: JobId) -> Result<Option<String>, Fault> {
        self.catch_up()?;
        let reason =
            self.call(("explain", 0), |policy, store| policy.call_explain(store, job.0))?;
        Ok(reason.filter(|reason| !reason.trim().is_empty()).map(clipped))
    }

    /// What the policy holds each queue to be due.
    pub fn shares(&mut self) -> Result<BTreeMap<String, Resources>, Fault> {
        self.catch_up()?;
        let shares = self.call(("shares", 0), |policy, store| policy.call_shares(store))?;
        Ok(shares.into_iter().map(|(queue, share)| (queue, share.into())).collect())
    }

    /// Faults the policy if work has fitted for too long, and it cannot say why that is right.
    pub fn check_for_stall(&mut self, cluster: &mut Cluster) -> Result<(), Fault> {
        let stalled = self.stall.look(cluster);
        self.require_reasons(&stalled)
    }

    /// Faults the policy unless it can explain each of these asks, which have fitted for too long.
    pub fn require_reasons(&mut self, stalled: &[AskId]) -> Result<(), Fault> {
        for job in stalled.iter().map(|ask| ask.job()) {
            if self.explain(job)?.is_none() {
                let time = units::duration(self.program.sandbox.limits.stall);
                return Err(Fault {
                    kind: FaultKind::Stall,
                    message: format!(
                        "job {job} fitted for {time}, and was neither placed nor explained"
                    ),
                    backtrace: Vec::new(),
                    output: self.store.data().output.last_lines(),
                });
            }
        }
        Ok(())
    }
}
