//! Heddle's scheduling state machine: jobs, queues, nodes, fitting and the rules that no policy can break.
//!
//! The core has no I/O, clock or thread. A driver (the live host or the simulator) works in batches:
//!
//! 1. [`Cluster::advance`] to the current time, then apply inputs such as [`Cluster::submit`];
//! 2. if [`Cluster::needs_round`], give [`Cluster::take_events`] to the policy, call
//!    [`Cluster::begin_round`] and let the policy act through [`Cluster::place`] and its kin;
//! 3. store [`Cluster::take_effects`], and only then act on them.
//!
//! The same inputs always give the same effects.

mod application;
mod attempt;
mod cluster;
mod effect;
mod event;
mod fleet;
mod gpu;
mod history;
mod ids;
mod job;
pub mod limits;
mod node;
mod packing;
mod pool;
mod queue;
mod resources;
mod shape;
mod spec;
mod stall;
mod timeline;
pub mod units;

pub use application::{Level, RequestChange, RequestKey, Role, Wish};
pub use attempt::{Attempt, Ending, Exit, Outcome, Report, Reported, Task};
pub use cluster::{
    Amendment, Candidate, Cluster, Draft, FleetTotals, Forecast, Gauges, JobError, Opening,
    PUNCTUALITY, Pace, PlanError, PromiseState, QueueState, QueueStatus, Refusal, Replay,
    RestoreError, SavedJob, SavedStage, Settings, Slot, Started, Target, Upset, Wait, Waits,
};
pub use effect::Effect;
pub use event::{AskView, Event, JobView, Topics};
pub use gpu::{GPU_MODEL, Gpu};
pub use history::{Run, Usage};
pub use ids::{AccountId, AskId, AttemptId, JobId, NodeId, ShapeId};
pub use job::{Cancellation, Progress, Verdict};
pub use node::{Node, NodeSpec, NodeState, Users};
pub use queue::{
    AdmissionError, AmountText, Amounts, DEFAULT_QUEUE, Limit, QueueError, QueueFile, QueueOrder,
    QueueTable, QueueTree, QueueView, ROOT_QUEUE, RuleTable,
};
pub use resources::{Devices, Resources, WHOLE_GPU};
pub use spec::{
    Condition, Constraint, JobSpec, Owner, Pacing, Requeue, RequeueOn, SpecError, StageSpec,
    link_stages,
};
pub use stall::StallWatch;

/// Milliseconds since 1970 on the scheduler's clock, which never goes backwards.
pub type Instant = u64;
/// A length of time.
pub type Millis = u64;
/// A short string that many records share.
pub type Name = std::sync::Arc<str>;
/// Keys and values, each key once.
pub type Labels = Vec<(Name, Name)>;
