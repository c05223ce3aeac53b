//! The generated side of `wit/policy.wit`, and conversions from the core's types.

use heddle_core as core;

wasmtime::component::bindgen!({ path: "wit", world: "policy" });

pub(crate) use heddle::scheduler::{cluster, log, types};

pub(crate) const PACKAGE: &str = "heddle:scheduler/";
pub(crate) const VERSION: &str = "0.1.0";

fn labels(labels: &core::Labels) -> Vec<(String, String)> {
    labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

impl From<&core::Resources> for types::Resources {
    fn from(amounts: &core::Resources) -> Self {
        Self {
            cpu_millis: amounts.cpu_millis,
            memory_mib: amounts.memory_mib,
            gpu_millis: amounts.gpu_millis,
            other: amounts.other.iter().map(|(name, n)| (name.to_string(), *n)).collect(),
        }
    }
}

impl From<&core::AskView> for types::Ask {
    fn from(ask: &core::AskView) -> Self {
        Self {
            id: ask.id.0,
            job: ask.id.job().0,
            shape: ask.shape.0,
            each: (&ask.each).into(),
            priority: ask.priority,
            after: ask.after.iter().map(|ask| ask.0).collect(),
            waiting_since: ask.waiting_since,
            pending: ask.pending,
            blocked: ask.blocked,
            running: ask.running,
            finished: ask.finished,
            gang: ask.gang,
            time_limit: ask.time_limit,
            expected_duration: ask.expected_duration,
        }
    }
}

impl From<core::Outcome> for types::Outcome {
    fn from(outcome: core::Outcome) -> Self {
        match outcome {
            core::Outcome::Succeeded => Self::Succeeded,
            core::Outcome::Failed => Self::Failed,
            core::Outcome::TimedOut => Self::TimedOut,
            core::Outcome::Lost => Self::Lost,
            core::Outcome::Cancelled => Self::Cancelled,
        }
    }
}

impl From<&core::Event> for types::Event {
    fn from(event: &core::Event) -> Self {
        match event {
            core::Event::NodeChanged(id, spec) => Self::NodeChanged(types::Node {
                id: id.0,
                name: spec.name.to_string(),
                rack: spec.rack.to_string(),
                labels: labels(&spec.labels),
                capacity: (&spec.capacity).into(),
            }),
            core::Event::NodeRemoved(id) => Self::NodeRemoved(id.0),
            core::Event::JobChanged(job) => Self::JobChanged(types::Job {
                id: job.id.0,
                user: job.owner.user.to_string(),
                groups: job.owner.groups.iter().map(|group| group.to_string()).collect(),
                queue: job.queue.to_string(),
                priority: job.priority,
                submitted: job.submitted,
                deadline: job.deadline,
                labels: labels(&job.labels),
            }),
            core::Event::JobRemoved(id) => Self::JobRemoved(id.0),
            core::Event::AskChanged(ask) => Self::AskChanged(ask.into()),
            core::Event::AskRemoved(id) => Self::AskRemoved(id.0),
            core::Event::AttemptRunning(attempt) => Self::AttemptRunning(types::Attempt {
                id: attempt.id.0,
                ask: attempt.ask.0,
                node: attempt.node.0,
                started: attempt.started,
            }),
            core::Event::AttemptEnded { attempt, ask, outcome } => {
                let outcome = (*outcome).into();
                Self::AttemptEnded(types::Ending { attempt: attempt.0, ask: ask.0, outcome })
            }
            core::Event::Used(usage) => Self::Used(types::Usage {
                user: usage.user.to_string(),
                queue: usage.queue.to_string(),
                since: usage.since,
                until: usage.since + core::Usage::PERIOD,
                cpu_seconds: usage.cpu_seconds,
                memory_mib_seconds: usage.memory_mib_seconds,
                gpu_seconds: usage.gpu_seconds,
            }),
            core::Event::Ran(run) => Self::Ran(types::Run {
                user: run.user.to_string(),
                tasks: run.tasks,
                cpu_millis: run.cpu_millis,
                gpu_millis: run.gpu_millis,
                time_limit: run.time_limit,
                took: run.took,
                ended: run.ended,
            }),
        }
    }
}

impl From<types::Topics> for core::Topics {
    fn from(topics: types::Topics) -> Self {
        Self {
            nodes: topics.contains(types::Topics::NODES),
            jobs: topics.contains(types::Topics::JOBS),
            attempts: topics.contains(types::Topics::ATTEMPTS),
            usage: topics.contains(types::Topics::USAGE),
            runs: topics.contains(types::Topics::RUNS),
        }
    }
}

impl From<core::Refusal> for cluster::Refusal {
    fn from(refusal: core::Refusal) -> Self {
        match refusal {
            core::Refusal::NoRoom => Self::NoRoom,
            core::Refusal::Reserved => Self::Reserved,
            core::Refusal::NothingPending => Self::NothingPending,
            core::Refusal::UnknownId => Self::UnknownId,
            core::Refusal::NotAllowed => Self::NotAllowed,
        }
    }
}

impl From<cluster::Target> for core::Target {
    fn from(target: cluster::Target) -> Self {
        match target {
            cluster::Target::Pack => Self::Pack,
            cluster::Target::Spread => Self::Spread,
            cluster::Target::On(pin) => Self::On { node: core::NodeId(pin.node), gpus: pin.gpus },
        }
    }
}
