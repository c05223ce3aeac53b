//! One run of one task, and the ways in which it can end.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{AskId, AttemptId, Devices, Instant, Millis, NodeId, units};

/// A task, with its record so far.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Task {
    /// From 0.
    pub index: u32,
    /// From 1.
    pub attempt: u32,
    pub retries_used: u32,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Attempt {
    pub id: AttemptId,
    pub ask: AskId,
    pub task: Task,
    pub node: NodeId,
    pub gpus: Devices,
    pub started: Instant,
    /// When its time limit runs out.
    pub due: Option<Instant>,
    /// Why it was told to stop. It keeps its resources until its node reports the end.
    pub stopping: Option<Outcome>,
    /// It was started beside another attempt at the task.
    pub is_copy: bool,
    /// For a copy, how that other attempt ended, if it has.
    pub original_outcome: Option<Outcome>,
    /// The highest number of any attempt at the task so far, copies included.
    pub last_number: u32,
}

/// What a task last said of its progress.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reported {
    /// From 0 to 1.
    pub done: f32,
    pub at: Instant,
    /// When policies last heard of its progress.
    pub(crate) told: Instant,
}

impl Reported {
    /// How long the whole task takes at that rate.
    pub fn whole_time(self, started: Instant) -> Option<Millis> {
        (self.done > 0.0).then(|| ((self.at - started) as f64 / f64::from(self.done)) as Millis)
    }

    /// Once the report's own rate would have had it finished, the silence since then counts too.
    pub fn time_left(self, started: Instant, now: Instant) -> Option<Millis> {
        let left =
            |at| Some(Self { at, ..self }.whole_time(started)?.saturating_sub(now - started));
        left(self.at).filter(|&left| left > 0).or_else(|| left(now))
    }
}

#[derive(
    Debug,
    Clone,
    Copy,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    strum::IntoStaticStr,
    strum::EnumString,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Outcome {
    Succeeded,
    Failed,
    TimedOut,
    Lost,
    Preempted,
    /// Another attempt at the task succeeded first.
    Superseded,
    Cancelled,
    /// Its owner had it stopped, to run again.
    Requeued,
}

/// What became of the task's process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Exit {
    Code(i32),
    Signal(i32),
    NotStarted(String),
    /// The kernel killed it, or a part of it, for want of memory. A limit of 0 means none booked.
    OutOfMemory {
        peak_mib: u64,
        limit_mib: u64,
    },
    /// Nobody knows how far it got.
    Lost(String),
    /// A master said that its application has failed, or was stopped for its silence.
    GaveUp(String),
}

/// A node's word that an attempt, and everything that it started, is gone.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Report {
    pub exit: Exit,
    /// The order to stop reached it in time. If not, the exit is the task's own doing.
    pub stopped: bool,
    /// It had been warned of its time limit.
    pub warned: bool,
    /// How long ago it ended, which matters after the host was down.
    pub age: Millis,
}

impl Report {
    pub fn new(exit: Exit) -> Self {
        Self { exit, stopped: false, warned: false, age: 0 }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub outcome: Outcome,
    pub exit: Exit,
}

impl Ending {
    /// A task that `carries_on` after a time-out may exit with 0 once it has saved its state, and
    /// to call that a success would leave its work half done.
    pub(crate) fn new(report: Report, stopping: Option<Outcome>, carries_on: bool) -> Self {
        let outcome = match (stopping, &report.exit) {
            (Some(Outcome::Superseded), _) => Outcome::Superseded,
            (Some(cause), Exit::Lost(_)) => cause,
            (Some(cause), _) if report.stopped => cause,
            (_, Exit::Code(0)) if !(report.warned && carries_on) => Outcome::Succeeded,
            (_, Exit::Code(_) | Exit::Signal(_)) if report.warned => Outcome::TimedOut,
            (_, Exit::Lost(_)) => Outcome::Lost,
            _ => Outcome::Failed,
        };
        let exit = match (stopping, outcome) {
            (Some(Outcome::Failed), Outcome::Failed) => Exit::GaveUp("it fell silent".into()),
            _ => report.exit,
        };
        Self { outcome, exit }
    }

    /// The status that a shell would give. It is 0 only for a success.
    pub fn status(&self) -> i32 {
        match self.exit {
            Exit::Code(0) => i32::from(self.outcome != Outcome::Succeeded),
            Exit::Code(code) => code,
            Exit::Signal(signal) => signal.saturating_add(128),
            Exit::NotStarted(_) => 127,
            Exit::OutOfMemory { .. } => 137,
            Exit::Lost(_) | Exit::GaveUp(_) => 1,
        }
    }
}

/// Completes the sentence "the task …".
impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.outcome, &self.exit) {
            (Outcome::TimedOut, _) => f.write_str("ran past its time limit"),
            (Outcome::Preempted, _) => f.write_str("was preempted"),
            (Outcome::Superseded, _) => f.write_str("was overtaken by another attempt"),
            (Outcome::Cancelled, _) => f.write_str("was cancelled"),
            (Outcome::Requeued, _) => f.write_str("was requeued on request"),
            (_, Exit::Code(code)) => write!(f, "exited with status {code}"),
            (_, Exit::Signal(signal)) => write!(f, "was killed by signal {signal}"),
            (_, Exit::NotStarted(cause)) => write!(f, "could not start: {cause}"),
            (_, &Exit::OutOfMemory { peak_mib, limit_mib }) => {
                write!(f, "was killed for memory at a peak of {}; ", units::size(peak_mib))?;
                match limit_mib {
                    0 => f.write_str("it booked none, and its node ran short; give --memory"),
                    _ if peak_mib < limit_mib / 10 * 9 => {
                        write!(
                            f,
                            "its node ran short, though its limit was {}",
                            units::size(limit_mib)
                        )
                    }
                    _ => write!(f, "its limit was {}", units::size(limit_mib)),
                }
            }
            (_, Exit::Lost(cause)) => write!(f, "was lost: {cause}"),
            (_, Exit::GaveUp(cause)) => write!(f, "failed: {cause}"),
        }
    }
}
