//! The generated side of `wit/policy.wit`, and conversions from the core's types.

use heddle_core as core;

wasmtime::component::bindgen!({ path: "wit", world: "policy" });

pub(crate) use heddle::scheduler::{cluster, lines, log, types, units};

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

impl From<types::Resources> for core::Resources {
    fn from(amounts: types::Resources) -> Self {
        let types::Resources { cpu_millis, memory_mib, gpu_millis, other } = amounts;
        let other = other.into_iter().take(core::limits::ENTRIES);
        let other = other.map(|(name, n)| (crate::guest::clipped(name).into(), n)).collect();
        Self { cpu_millis, memory_mib, gpu_millis, other, ..Self::default() }
    }
}

impl From<&core::QueueView> for types::Queue {
    fn from(queue: &core::QueueView) -> Self {
        let resources = |amounts| (&core::Resources::from(amounts)).into();
        Self {
            name: queue.name.to_string(),
            parent: queue.parent.as_deref().map(Into::into),
            guarantee: resources(queue.guarantee),
            minimum: resources(queue.minimum),
            maximum: resources(queue.maximum),
            user_maximum: resources(queue.user_maximum),
            weight: queue.weight,
            order: queue.order.map(|order| match order {
                core::QueueOrder::Fifo => types::Order::Fifo,
                core::QueueOrder::Fair => types::Order::Fair,
                core::QueueOrder::Deadline => types::Order::Deadline,
                core::QueueOrder::Drf => types::Order::Drf,
            }),
            min_user_percent: queue.min_user_percent,
            user_weights: queue.user_weights.iter().map(|(u, w)| (u.to_string(), *w)).collect(),
            preempt: queue.preempt,
            labels: labels(&queue.labels),
        }
    }
}

impl From<&core::Attempt> for types::Attempt {
    fn from(attempt: &core::Attempt) -> Self {
        let core::Attempt { id, ask, task, node, started, is_copy, .. } = *attempt;
        Self { id: id.0, ask: ask.0, task: task.index, node: node.0, started, copy: is_copy }
    }
}

impl From<&core::AskView> for types::Ask {
    fn from(ask: &core::AskView) -> Self {
        Self {
            id: ask.id.0,
            job: ask.id.job().0,
            shape: ask.shape.0,
            account: ask.account.0,
            account_once_begun: ask.account_once_begun.0,
            each: (&ask.each).into(),
            priority: ask.priority,
            after: ask.after.iter().map(|ask| ask.0).collect(),
            waiting_since: ask.waiting_since,
            pending: ask.pending,
            blocked: ask.blocked,
            promised: ask.promised,
            running: ask.running,
            copies: ask.copies,
            stopping: ask.stopping,
            finished: ask.finished,
            gang: ask.gang,
            preemptible: ask.preemptible,
            speculative: ask.speculative,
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
            core::Outcome::Preempted | core::Outcome::Requeued => Self::Preempted,
            core::Outcome::Superseded => Self::Superseded,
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
            core::Event::QueueChanged(queue) => Self::QueueChanged((&**queue).into()),
            core::Event::QueueRemoved(name) => Self::QueueRemoved(name.to_string()),
            core::Event::LimitEased(account) => Self::LimitEased(account.0),
            core::Event::JobChanged(job) => Self::JobChanged(types::Job {
                id: job.id.0,
                user: job.owner.user.to_string(),
                groups: job.owner.groups.iter().map(|group| group.to_string()).collect(),
                queue: job.queue.to_string(),
                priority: job.priority,
                submitted: job.submitted,
                deadline: job.deadline,
                hard: job.hard,
                labels: labels(&job.labels),
            }),
            core::Event::JobRemoved(id) => Self::JobRemoved(id.0),
            core::Event::AskChanged(ask) => Self::AskChanged(ask.into()),
            core::Event::AskRemoved(id) => Self::AskRemoved(id.0),
            core::Event::AttemptRunning(attempt) => Self::AttemptRunning(attempt.into()),
            core::Event::AttemptEnded { attempt, ask, outcome } => {
                let outcome = (*outcome).into();
                Self::AttemptEnded(types::Ending { attempt: attempt.0, ask: ask.0, outcome })
            }
            core::Event::Progressed { attempt, report, .. } => Self::Progressed(types::Progress {
                attempt: attempt.0,
                done: report.done,
                at: report.at,
            }),
            core::Event::NodePaced(node, core::Pace { log_speed, samples }) => {
                Self::NodePaced(types::Pace {
                    node: node.0,
                    log_speed: *log_speed,
                    samples: *samples,
                })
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
            queues: topics.contains(types::Topics::QUEUES),
            jobs: topics.contains(types::Topics::JOBS),
            attempts: topics.contains(types::Topics::ATTEMPTS),
            progress: topics.contains(types::Topics::PROGRESS),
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
            core::Refusal::OverLimit => Self::OverLimit,
            core::Refusal::NotNear => Self::NotNear,
            core::Refusal::NothingPending => Self::NothingPending,
            core::Refusal::UnknownId => Self::UnknownId,
            core::Refusal::NotAllowed => Self::NotAllowed,
        }
    }
}

impl From<cluster::Draft> for core::Draft {
    fn from(cluster::Draft { jobs, victims, not_before, commit }: cluster::Draft) -> Self {
        let jobs = jobs.into_iter().map(core::JobId).collect();
        let victims = victims.into_iter().map(core::AttemptId).collect();
        Self { jobs, victims, not_before: not_before.min(u64::MAX / 4), commit }
    }
}

impl From<cluster::Target> for core::Target {
    fn from(target: cluster::Target) -> Self {
        match target {
            cluster::Target::Pack => Self::Pack,
            cluster::Target::Near(cluster::Waits { node, rack }) => {
                Self::Near(core::Waits { node, rack })
            }
            cluster::Target::Spread => Self::Spread,
            cluster::Target::On(pin) => Self::On { node: core::NodeId(pin.node), gpus: pin.gpus },
        }
    }
}
