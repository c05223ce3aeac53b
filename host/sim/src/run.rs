//! The event loop. At each instant it applies every end and arrival, and then runs one round.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use heddle_core::{
    AskId, AttemptId, Cancellation, Cluster, Effect, Exit, Instant, JobId, Millis, NodeId, Outcome,
    Report, Settings, SpecError, Task, Verdict, units,
};
use heddle_sandbox::{Chain, Fault, thread_cpu_time};

use crate::{Node, Workload, timing::Timing};

/// A policy may hold work for this long with nothing running and nothing still to arrive.
const LONGEST_HOLD: Millis = 60 * units::DAY;
const PESTERED_ABOUT: usize = 5;
const MOST_IDLE_ROUNDS: u64 = 1_000_000;
/// Looking for unexplained work costs more than a round, so long runs look at a sample of pauses.
const PAUSES_ALL_CHECKED: u64 = 5_000;
const THEN_ONE_PAUSE_IN: u64 = 32;

#[derive(Debug, thiserror::Error)]
pub enum RunError {
    #[error("{0}: {1}")]
    Invalid(String, SpecError),
    #[error("it failed {} into the simulation: {fault}", units::duration(*.after))]
    Fault { after: Millis, fault: Fault },
    #[error("it took {:.1?} of CPU time to start {started} tasks", .took)]
    Slow { took: Duration, started: usize },
    #[error("--fill needs nodes that have GPUs, and jobs that ask for them")]
    NoGpus,
    #[error("it left {jobs} of the jobs waiting for good on an idle cluster: {reason}")]
    Stuck { jobs: usize, reason: String },
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct JobRecord {
    /// When it was submitted, or when the last job that it waited for ended.
    pub ready: Instant,
    pub started: Option<Instant>,
    pub ended: Instant,
    pub succeeded: bool,
    pub deadline: Option<Instant>,
    /// Its hard deadline could not be promised.
    pub refused: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct AttemptRecord {
    pub ask: AskId,
    pub task: Task,
    /// A position in the list of nodes.
    pub node: usize,
    pub started: Instant,
    pub ended: Instant,
    pub outcome: Outcome,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Outcomes {
    pub seed: u64,
    pub illegal_actions: u64,
    /// In the workload's order.
    pub jobs: Vec<JobRecord>,
    /// In the order that they started.
    pub attempts: Vec<AttemptRecord>,
}

/// Of events at one instant, ends come first, so a node's failure spares what finishes then.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    End(AttemptId),
    Progress {
        attempt: AttemptId,
        takes: Millis,
    },
    Repair(usize),
    /// A random failure has a number, from which the node's next is drawn.
    Failure {
        node: usize,
        lasts: Millis,
        number: Option<u64>,
    },
    Cancel(JobId),
    Restart,
}

/// What `policy check` puts a policy through, beyond its workload.
#[derive(Clone, Copy, Default)]
pub(crate) struct Trial {
    /// It gets events one at a time, and is asked for reasons and shares after each round.
    pub(crate) is_pestered: bool,
    /// The CPU time allowed at first, and for each task that has started.
    pub(crate) budget: Option<(Duration, Duration)>,
}

struct Simulation<'a> {
    workload: &'a Workload,
    timing: Timing<'a>,
    cluster: Box<Cluster>,
    policy: Chain,
    trial: Trial,
    agenda: BinaryHeap<Reverse<(Instant, Event)>>,
    /// For each node's id, its position in the list of nodes, and the reverse.
    positions: Vec<usize>,
    ids: Vec<NodeId>,
    /// How many outages each node is in, since they can overlap.
    outages: Vec<u32>,
    outcomes: Outcomes,
    pauses: u64,
    /// The CPUs, memory and GPUs of all nodes.
    capacity: [f64; 3],
}

/// `progress` is told now and then how many jobs have ended.
pub fn simulate(
    workload: &Workload,
    policy: Chain,
    seed: u64,
    progress: impl FnMut(usize),
) -> Result<Outcomes, RunError> {
    try_out(workload, policy, seed, Trial::default(), progress)
}

/// Gives up once it has used this much CPU time.
pub fn simulate_within(
    workload: &Workload,
    policy: Chain,
    cpu_time: Duration,
) -> Result<Outcomes, RunError> {
    let trial = Trial { budget: Some((cpu_time, Duration::ZERO)), ..Trial::default() };
    try_out(workload, policy, 0, trial, |_| {})
}

pub(crate) fn try_out(
    workload: &Workload,
    policy: Chain,
    seed: u64,
    trial: Trial,
    progress: impl FnMut(usize),
) -> Result<Outcomes, RunError> {
    let policy = policy.seeded(seed).map_err(|fault| RunError::Fault { after: 0, fault })?;
    let timing = Timing { workload, seed };
    let mut simulation = Simulation {
        workload,
        timing,
        positions: timing.node_order(),
        ids: vec![NodeId(0); workload.machines.nodes.len()],
        cluster: Cluster::new(Settings { grace: 0, ..Settings::default() }).into(),
        policy,
        trial,
        agenda: BinaryHeap::new(),
        outages: vec![0; workload.machines.nodes.len()],
        outcomes: Outcomes {
            seed,
            illegal_actions: 0,
            jobs: Vec::with_capacity(workload.jobs.len()),
            attempts: Vec::new(),
        },
        pauses: 0,
        capacity: [
            workload.capacity(|all| all.cpu_millis),
            workload.capacity(|all| all.memory_mib),
            workload.capacity(|all| all.gpu_millis),
        ],
    };
    simulation.set_up()?;
    simulation.run(progress)?;
    simulation.count_illegal_actions();
    Ok(simulation.outcomes)
}

/// In a simulation, a fault of an add-on spoils the result too.
pub(crate) fn run_all(policy: &mut Chain, cluster: &mut Box<Cluster>) -> Result<(), Fault> {
    policy.run(cluster)?;
    policy.take_faults().pop().map_or(Ok(()), |(_, fault)| Err(fault))
}

impl Node {
    pub(crate) fn join(&self, cluster: &mut Cluster) -> Result<NodeId, RunError> {
        let invalid = |cause| RunError::Invalid(format!("node {}", self.spec.name), cause);
        let id = cluster.describe_node(self.spec.clone()).map_err(invalid)?;
        cluster.node_ready(id);
        Ok(id)
    }
}

impl Simulation<'_> {
    fn set_up(&mut self) -> Result<(), RunError> {
        let (origin, machines) = (self.workload.origin, &self.workload.machines);
        self.cluster.advance(origin);
        self.cluster.restore_queues(self.workload.queues.clone());
        for position in self.positions.clone() {
            self.ids[position] = machines.nodes[position].join(&mut self.cluster)?;
            self.plan_failure(position, 0, origin);
        }
        for outage in &machines.outages {
            let failure = Event::Failure { node: outage.node, lasts: outage.lasts, number: None };
            self.agenda.push(Reverse((origin + outage.at, failure)));
        }
        self.agenda
            .extend(self.workload.restarts.iter().map(|at| Reverse((origin + at, Event::Restart))));
        Ok(())
    }

    /// Call before the policy is dropped.
    fn count_illegal_actions(&mut self) {
        let counts =
            self.policy.all().flat_map(|policy| policy.stats().illegal_actions.into_values());
        self.outcomes.illegal_actions += counts.sum::<u64>();
    }

    fn check_budget(&self, began: Duration) -> Result<(), RunError> {
        let Some((first, each)) = self.trial.budget else { return Ok(()) };
        let (took, started) =
            (thread_cpu_time().saturating_sub(began), self.outcomes.attempts.len());
        if took > first + each * started as u32 {
            Err(RunError::Slow { took, started })
        } else {
            Ok(())
        }
    }

    fn plan_failure(&mut self, node: usize, number: u64, from: Instant) {
        if let Some((after, lasts)) = self.timing.failure(node, number) {
            self.agenda.push(Reverse((
                from + after,
                Event::Failure { node, lasts, number: Some(number) },
            )));
        }
    }

    fn next_arrival(&self) -> Option<Instant> {
        self.workload.jobs.get(self.outcomes.jobs.len()).map(|job| job.submit)
    }

    fn run(&mut self, mut progress: impl FnMut(usize)) -> Result<(), RunError> {
        let (mut rounds, mut last_busy) = (0_u64, (self.workload.origin, 0));
        let began = thread_cpu_time();
        while self.next_arrival().is_some() || self.cluster.job_count() > 0 {
            self.check_budget(began)?;
            let next_event = self.agenda.peek().map(|Reverse((at, _))| *at);
            let wake_at = self.policy.wake_at().filter(|_| self.cluster.job_count() > 0);
            let times = [self.next_arrival(), next_event, self.cluster.next_timer(), wake_at];
            let next = times.into_iter().flatten().min();
            if self.next_arrival().is_some() || self.cluster.attempt_count() > 0 {
                last_busy = (next.unwrap_or(0), rounds);
            }
            let is_hopeful = |&at: &Instant| {
                at <= last_busy.0 + LONGEST_HOLD && rounds <= last_busy.1 + MOST_IDLE_ROUNDS
            };
            let Some(next) = next.filter(is_hopeful) else { return Err(self.stuck()) };
            self.check_pause(next).map_err(|fault| self.failure(fault))?;
            self.step(next)?;
            rounds += 1;
            if rounds % 1_024 == 0 {
                progress(self.outcomes.jobs.len() - self.cluster.job_count());
            }
        }
        progress(self.outcomes.jobs.len());
        Ok(())
    }

    fn step(&mut self, now: Instant) -> Result<(), RunError> {
        self.cluster.advance(now);
        while let Some(&Reverse((_, event))) = self.agenda.peek().filter(|next| next.0.0 <= now) {
            self.agenda.pop();
            self.happen(event).map_err(|fault| self.failure(fault))?;
        }
        self.record_effects();
        while self.next_arrival().is_some_and(|at| at <= now) {
            self.submit()?;
        }
        // Preempted tasks end at once, and that calls for another round.
        while self.policy.is_due(&self.cluster) {
            self.round().map_err(|fault| self.failure(fault))?;
            self.record_effects();
        }
        Ok(())
    }

    fn round(&mut self) -> Result<(), Fault> {
        if self.trial.is_pestered {
            for event in self.cluster.take_events() {
                self.policy.tell(&self.cluster, &[event]);
                self.policy.study()?;
            }
        }
        self.tell_policy();
        run_all(&mut self.policy, &mut self.cluster)?;
        if self.trial.is_pestered {
            let jobs = (1..=self.outcomes.jobs.len() as u64)
                .map(JobId)
                .filter(|job| self.cluster.has_job(*job));
            jobs.take(PESTERED_ABOUT)
                .try_for_each(|job| self.policy.main.explain(job).map(drop))?;
            self.policy.main.shares()?;
        }
        Ok(())
    }

    fn tell_policy(&mut self) {
        let events = self.cluster.take_events();
        self.policy.tell(&self.cluster, &events);
    }

    fn happen(&mut self, event: Event) -> Result<(), Fault> {
        match event {
            Event::Cancel(job) => {
                _ = self.cluster.cancel(job, Cancellation::ByUser("its owner".into()))
            }
            Event::Restart => {
                self.count_illegal_actions();
                self.policy = self.policy.successor(&mut self.cluster)?;
            }
            Event::End(attempt) => self.cluster.attempt_ended(attempt, Report::new(Exit::Code(0))),
            Event::Progress { attempt, takes } => self.report_progress(attempt, takes),
            Event::Repair(node) => {
                self.outages[node] -= 1;
                if self.outages[node] == 0 {
                    self.cluster.node_ready(self.ids[node]);
                }
            }
            Event::Failure { node, lasts, number } => {
                let repaired = self.cluster.now() + lasts;
                self.outages[node] += 1;
                self.cluster.lose_node(self.ids[node], "its node failed");
                self.agenda.push(Reverse((repaired, Event::Repair(node))));
                number.into_iter().for_each(|number| self.plan_failure(node, number + 1, repaired));
            }
        }
        Ok(())
    }

    /// A task reports when it starts, and then after each hundredth of its time or each second.
    fn report_progress(&mut self, id: AttemptId, takes: Millis) {
        let (now, Some(attempt)) = (self.cluster.now(), self.cluster.attempt(id)) else { return };
        let passed = (now - attempt.started) as f64 / takes as f64;
        if let Some(done) = self.timing.progress(attempt.ask, passed) {
            self.cluster.report_progress(id, done, 0);
            let next = now + units::SECOND.max(takes / 100);
            self.agenda.push(Reverse((next, Event::Progress { attempt: id, takes })));
        }
    }

    fn submit(&mut self) -> Result<(), RunError> {
        let job = &self.workload.jobs[self.outcomes.jobs.len()];
        let mut spec = job.spec.clone();
        let has_failed = |id: &&JobId| !self.cluster.has_job(**id) && !self.record(**id).succeeded;
        let failed_parent = job.spec.after.iter().find(has_failed);
        spec.after.retain(|parent| self.cluster.has_job(*parent));
        let (id, now) = (JobId(self.outcomes.jobs.len() as u64 + 1), self.cluster.now());
        spec.deadline = self.timing.deadline(id, self.capacity);
        let deadline = spec.deadline;
        let refused = match self.cluster.submit(spec) {
            Ok(_) => job.spec.hard && failed_parent.is_none() && !self.seek_promise(id)?,
            Err(SpecError::QueueFull(_)) => {
                self.cluster.skip_ids(id, AttemptId(0));
                false
            }
            Err(cause) => return Err(RunError::Invalid(format!("job {}", job.name), cause)),
        };
        let record = JobRecord { ready: now, ended: now, deadline, refused, ..Default::default() };
        self.outcomes.jobs.push(record);
        let cancellation = self.workload.cancellations.get(&job.name);
        self.agenda.extend(cancellation.map(|after| Reverse((now + after, Event::Cancel(id)))));
        if let Some(&parent) = failed_parent {
            let _ = self.cluster.cancel(id, Cancellation::ParentFailed(parent));
            self.record_effects();
        }
        Ok(())
    }

    fn seek_promise(&mut self, id: JobId) -> Result<bool, RunError> {
        self.tell_policy();
        let rejection = self.policy.main.admit(&mut self.cluster, id);
        let is_promised = rejection.map_err(|fault| self.failure(fault))?.is_none();
        if !is_promised {
            self.cluster.withdraw(id);
        }
        Ok(is_promised)
    }

    fn record(&self, job: JobId) -> &JobRecord {
        &self.outcomes.jobs[job.0 as usize - 1]
    }

    /// Plays the agents' part. A task that is told to stop does so at once, which has more effects.
    fn record_effects(&mut self) {
        let mut effects = self.cluster.take_effects();
        while !effects.is_empty() {
            effects.into_iter().for_each(|effect| self.record_effect(effect));
            effects = self.cluster.take_effects();
        }
    }

    fn record_effect(&mut self, effect: Effect) {
        let now = self.cluster.now();
        match effect {
            Effect::Started(attempt) => {
                let heddle_core::Attempt { id, ask, task, node, .. } = attempt;
                let node = self.positions[node.0 as usize];
                let takes = self.timing.attempt(&attempt, node);
                self.agenda.push(Reverse((now + takes, Event::End(id))));
                if self.policy.topics().progress {
                    self.report_progress(id, takes);
                }
                self.outcomes.jobs[ask.job().0 as usize - 1].started.get_or_insert(now);
                let record = AttemptRecord {
                    ask,
                    task,
                    node,
                    started: now,
                    ended: now,
                    outcome: Outcome::Lost,
                };
                self.outcomes.attempts.push(record);
            }
            Effect::Stopping(attempt) => {
                let report = Report { stopped: true, ..Report::new(Exit::Signal(15)) };
                self.cluster.attempt_ended(attempt.id, report);
            }
            Effect::Ended { attempt, ending, at } => {
                // Attempt ids count starts from 1.
                let record = &mut self.outcomes.attempts[attempt.id.0 as usize - 1];
                (record.ended, record.outcome) = (at, ending.outcome);
            }
            Effect::JobEnded { job: id, verdict, .. } => self.job_ended(id, verdict.as_ref()),
            _ => {}
        }
    }

    fn job_ended(&mut self, id: JobId, verdict: Option<&Verdict>) {
        let job = self.workload.job(id);
        let parents = job.spec.after.iter().map(|parent| self.record(*parent).ended);
        let ready = parents.fold(job.submit, Instant::max);
        let record = &mut self.outcomes.jobs[id.0 as usize - 1];
        *record =
            JobRecord { ready, ended: self.cluster.now(), succeeded: verdict.is_none(), ..*record };
    }

    /// Nothing changes until `next`. If that is long, the live host would want reasons by then.
    fn check_pause(&mut self, next: Instant) -> Result<(), Fault> {
        let is_long = next.saturating_sub(self.cluster.now()) >= self.policy.main.limits().stall;
        if !is_long || !self.cluster.has_waiting_work() {
            return Ok(());
        }
        self.pauses += 1;
        if self.pauses > PAUSES_ALL_CHECKED && !self.pauses.is_multiple_of(THEN_ONE_PAUSE_IN) {
            return Ok(());
        }
        self.tell_policy();
        self.policy.main.require_reasons(&self.cluster.startable_asks())
    }

    fn failure(&self, fault: Fault) -> RunError {
        RunError::Fault { after: self.cluster.now() - self.workload.origin, fault }
    }

    fn stuck(&mut self) -> RunError {
        self.tell_policy();
        let asks = self.cluster.startable_asks();
        let reason = self.policy.main.require_reasons(&asks).and_then(|()| match asks.first() {
            Some(ask) => self.policy.main.explain(ask.job()),
            None => Ok(None),
        });
        let nodes_down = || "the host lets none of them start".into();
        match reason {
            Ok(reason) => RunError::Stuck {
                jobs: self.cluster.job_count(),
                reason: reason.unwrap_or_else(nodes_down),
            },
            Err(fault) => self.failure(fault),
        }
    }
}
