//! What a driver must store, and then do.

use crate::{
    AskId, Attempt, AttemptId, Ending, Instant, JobId, Progress, Run, Slot, StageSpec, Task, Usage,
    Verdict, Wish,
};

/// Stored in order and all together, these are enough to restore the cluster.
#[derive(Debug, Clone, PartialEq)]
pub enum Effect {
    /// Resources were granted: launch it, unless it is a container, which waits for its master.
    Started(Attempt),
    /// It comes before the first start of any of the job's tasks.
    JobStarted {
        job: JobId,
        submitted: Instant,
    },
    /// Tell its node to stop it.
    Stopping(Attempt),
    Ended {
        attempt: Attempt,
        ending: Ending,
        at: Instant,
    },
    /// The task waits to run again, until that attempt starts or its job is cancelled.
    Requeued {
        ask: AskId,
        task: Task,
        not_before: Instant,
    },
    /// Its time limit has changed.
    Retimed(Attempt),
    Progressed {
        ask: AskId,
        progress: Progress,
    },
    /// The job will not succeed, though some of its tasks may still run.
    Judged {
        job: JobId,
        verdict: Verdict,
    },
    /// The job has left the core. With no verdict, it succeeded.
    JobEnded {
        job: JobId,
        verdict: Option<Verdict>,
        /// Its plans can go.
        was_hard: bool,
    },
    /// It replaces the ask's earlier plan.
    Planned {
        ask: AskId,
        slots: Vec<Slot>,
    },
    /// A stage of containers is new, or wants another count or other places.
    Requested {
        ask: AskId,
        spec: Box<StageSpec>,
        /// How many tasks its job now has.
        job_tasks: u64,
        wish: Option<Wish>,
    },
    /// It follows a container's start, with the part of the wish that this met.
    Granted {
        attempt: AttemptId,
        met: Wish,
    },
    /// To be added to what is stored for that period.
    Used(Usage),
    Ran(Run),
}
