//! An unfinished job and the progress of its stages.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use crate::{
    AttemptId, Condition, Ending, Instant, JobId, JobView, Millis, Outcome, Role, ShapeId,
    StageSpec, Task,
    application::Application,
    limits,
    queue::{Charge, Seat},
};

/// Why a job will not succeed.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    /// The first task that failed for good.
    Failed {
        stage: u32,
        task: u32,
        ending: Ending,
    },
    Cancelled(Cancellation),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cancellation {
    ByUser(String),
    ParentFailed(JobId),
    ParentCancelled(JobId),
    ParentSucceeded(JobId),
    /// It was interactive, and its client had gone.
    Abandoned,
}

impl Condition {
    /// What follows for a job that waited in this way, once `parent` has ended with that verdict.
    pub fn unmet_by(self, parent: JobId, verdict: Option<&Verdict>) -> Option<Cancellation> {
        match (self, verdict) {
            (Self::Success, Some(Verdict::Failed { .. })) => {
                Some(Cancellation::ParentFailed(parent))
            }
            (Self::Success, Some(Verdict::Cancelled(_))) => {
                Some(Cancellation::ParentCancelled(parent))
            }
            (Self::Failure, None) => Some(Cancellation::ParentSucceeded(parent)),
            _ => None,
        }
    }
}

/// All that is stored about a stage's tasks, however many there are.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    /// Tasks from this index on have not started.
    pub next_task: u32,
    pub running: u32,
    pub succeeded: u32,
    pub failed: u32,
    pub cancelled: u32,
    /// The total over the tasks that succeeded.
    pub run_millis: Millis,
    /// When the last thing that it waited for ended, if there was one. For a gang that is waiting
    /// out its retry delay, that is still to come.
    pub released: Option<Instant>,
    /// How often a gang has been put back, and how many of those times used up a retry.
    pub gang_reruns: u32,
    pub gang_retries_used: u32,
    /// The gang starts again once its remaining members have stopped.
    pub gang_restarting: bool,
}

impl Progress {
    pub fn ended(&self) -> u32 {
        self.succeeded + self.failed + self.cancelled
    }
}

pub(crate) struct Job {
    pub(crate) view: JobView,
    pub(crate) seat: Seat,
    /// One of its tasks has started, or has been promised room.
    pub(crate) has_begun: bool,
    pub(crate) has_started: bool,
    pub(crate) stages: Vec<Stage>,
    pub(crate) application: Option<Box<Application>>,
    pub(crate) unfinished_stages: u32,
    pub(crate) parents: BTreeMap<JobId, Condition>,
    pub(crate) is_held: bool,
    /// 0 once that time has come.
    pub(crate) not_before: Instant,
    pub(crate) children: BTreeSet<JobId>,
    pub(crate) verdict: Option<Box<Verdict>>,
    /// Policies have heard of it, so they must hear of its end.
    pub(crate) announced: bool,
}

impl Job {
    pub(crate) fn is_cancelled(&self) -> bool {
        matches!(self.verdict.as_deref(), Some(Verdict::Cancelled(_)))
    }

    /// Tasks of the stage that wait for nothing but room.
    pub(crate) fn ready(&self, stage: &Stage) -> u32 {
        let waits =
            !self.parents.is_empty() || stage.waits_for > 0 || stage.progress.gang_restarting;
        if waits || self.is_held || self.not_before > 0 || self.is_outranked(stage) {
            return 0;
        }
        let taken = stage.progress.running + stage.promised;
        let turns = stage.spec.pacing().at_once.map_or(u32::MAX, |most| most.saturating_sub(taken));
        turns.min(stage.unstarted() - stage.resting - stage.promised)
    }

    /// Whether its master wants other containers first.
    pub(crate) fn is_outranked(&self, stage: &Stage) -> bool {
        let Role::Containers { priority } = stage.spec.role else { return false };
        self.application.as_ref().and_then(|a| a.urgency).is_some_and(|first| priority > first)
    }

    /// A copy could hold up a job that has booked its every step.
    pub(crate) fn may_speculate(&self, stage: &Stage) -> bool {
        stage.spec.speculative && !self.view.hard
    }

    pub(crate) fn charge(&self, stage: &Stage) -> Charge {
        let (priority, is_first) = (self.view.priority, !self.has_begun);
        Charge { priority, is_first, ..Charge::new(self.seat, &stage.spec) }
    }
}

pub(crate) struct Stage {
    pub(crate) spec: StageSpec,
    pub(crate) shape: ShapeId,
    pub(crate) progress: Progress,
    /// Tasks to run again. They go first, so there are never more than once ran together.
    pub(crate) requeued: VecDeque<Task>,
    /// Unstarted tasks that are waiting out the retry delay. Unless they are a gang, their alarms hold them.
    pub(crate) resting: u32,
    pub(crate) running: BTreeSet<AttemptId>,
    /// How many of those have been told to stop.
    pub(crate) stopping: u32,
    /// Unstarted tasks that room is being made for.
    pub(crate) promised: u32,
    /// Tasks that the ledger counts as waiting for room. With any, it is in its shape's list.
    pub(crate) wanted: u32,
    pub(crate) dependents: Vec<u32>,
    /// How many stages in `spec.after` have not succeeded.
    pub(crate) waits_for: u32,
    /// The last attempt that started before its next task was first reserved for.
    pub(crate) senior: Option<AttemptId>,
    /// Its master may yet add tasks to it.
    pub(crate) is_growing: bool,
    /// Its end has been dealt with.
    pub(crate) closed: bool,
    /// It is queued to be told to policies, and to be stored.
    pub(crate) untold: bool,
    pub(crate) unsaved: bool,
}

impl Stage {
    pub(crate) fn new(spec: StageSpec, shape: ShapeId, progress: Progress) -> Self {
        Self {
            spec,
            shape,
            progress,
            requeued: VecDeque::new(),
            resting: 0,
            running: BTreeSet::new(),
            stopping: 0,
            promised: 0,
            wanted: 0,
            dependents: Vec::new(),
            waits_for: 0,
            senior: None,
            is_growing: false,
            closed: false,
            untold: false,
            unsaved: false,
        }
    }

    pub(crate) fn unstarted(&self) -> u32 {
        let resting = if self.spec.gang { 0 } else { self.resting };
        self.spec.tasks - self.progress.next_task + self.requeued.len() as u32 + resting
    }

    pub(crate) fn is_over(&self) -> bool {
        self.progress.ended() == self.spec.tasks
            && !self.progress.gang_restarting
            && !self.is_growing
    }

    pub(crate) fn has_succeeded(&self) -> bool {
        self.progress.succeeded == self.spec.tasks
    }

    pub(crate) fn mean_run_time(&self) -> Option<Millis> {
        self.progress.run_millis.checked_div(u64::from(self.progress.succeeded))
    }

    pub(crate) fn take_task(&mut self) -> Task {
        self.requeued.pop_front().unwrap_or_else(|| {
            self.progress.next_task += 1;
            Task {
                index: self.progress.next_task - 1,
                attempt: self.progress.gang_reruns + 1,
                retries_used: self.progress.gang_retries_used,
            }
        })
    }

    /// Gives up on the tasks that have not started.
    pub(crate) fn abandon(&mut self) {
        self.progress.cancelled += self.unstarted();
        self.progress.next_task = self.spec.tasks;
        self.progress.gang_restarting = false;
        self.requeued.clear();
        self.resting = 0;
    }

    /// The task's next attempt, if its owner allowed one after this outcome.
    pub(crate) fn rerun(&self, task: Task, outcome: Outcome) -> Option<Task> {
        let is_free = match outcome {
            _ if self.spec.role.is_containers() => return None,
            Outcome::Succeeded | Outcome::Superseded | Outcome::Cancelled => return None,
            Outcome::Failed => false,
            Outcome::Requeued => true,
            Outcome::TimedOut => self.spec.requeue_on.timeout,
            Outcome::Preempted => self.spec.requeue_on.preempt,
            Outcome::Lost => self.spec.requeue_on.lost,
        };
        let retries_used = task.retries_used + u32::from(!is_free);
        (retries_used <= self.spec.retries && task.attempt < limits::ATTEMPTS).then_some(Task {
            attempt: task.attempt + 1,
            retries_used,
            ..task
        })
    }
}
