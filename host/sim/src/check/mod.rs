//! `heddle policy check`: the rules that any policy should keep, each tried on seeded scenarios.

mod scenarios;

use std::time::Duration;

use heddle_core::units;
use heddle_sandbox::{Chain, Fault, LoadError};

use self::scenarios::{Scenario, VICTIM};
use crate::{
    AttemptRecord, Outcomes, RunError, Workload,
    read::{self, ReadError},
    run::{Trial, try_out},
};

/// For taking in a large cluster, and then for each task. The second is about what kube-scheduler takes.
const BUDGET: (Duration, Duration) = (Duration::from_secs(5), Duration::from_millis(2));
/// How much CPU time may go into making a failing scenario smaller.
const SHRINKING: Duration = Duration::from_secs(10);

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, strum::EnumString, strum::IntoStaticStr, strum::VariantArray,
)]
#[strum(serialize_all = "kebab-case")]
pub enum Rule {
    PlacesWork,
    NoStarvation,
    LostNodes,
    Cancellations,
    Deterministic,
    TakeOver,
    Scale,
}

impl Rule {
    pub fn meaning(self) -> &'static str {
        match self {
            Self::PlacesWork => {
                "it starts work that fits, or explains why not, and finishes it all"
            }
            Self::NoStarvation => {
                "a wide job, a gang, a long job and another user's each get past an endless stream"
            }
            Self::LostNodes => "it carries on when nodes fail and come back",
            Self::Cancellations => "it carries on when waiting and running jobs are cancelled",
            Self::Deterministic => {
                "its starts depend neither on how events are batched nor on who asks it for reasons"
            }
            Self::TakeOver => "a new instance finishes the work, from a replay alone",
            Self::Scale => {
                "with 5,000 nodes and 20,000 jobs it keeps within its limits, and 2 ms a task"
            }
        }
    }
}

#[derive(Debug)]
pub struct Failure {
    pub cause: String,
    pub fault: Option<Fault>,
    /// A workload that shows it.
    pub scenario: String,
}

#[derive(Debug, Default)]
pub struct Verdict {
    pub failure: Option<Failure>,
    /// They break no rule, but are worth a look.
    pub illegal_actions: u64,
}

#[derive(Debug, thiserror::Error)]
pub enum CheckError {
    #[error(transparent)]
    Policy(#[from] LoadError),
    #[error("the scenario is wrong: {0}")]
    Scenario(#[from] ReadError),
}

pub struct Checker<F> {
    /// Gives a new instance of the policy each time.
    pub start: F,
    pub seed: u64,
}

fn starvation(workload: &Workload, outcomes: &Outcomes) -> Option<String> {
    let last = workload.jobs.last()?.submit;
    let (job, record) =
        workload.jobs.iter().zip(&outcomes.jobs).find(|(job, _)| *job.name == *VICTIM)?;
    let waited = units::duration(last - job.submit);
    record.started.is_none_or(|at| at > last).then(|| {
        format!("the job named {VICTIM} waited for all of the {waited} in which later jobs of its priority kept coming")
    })
}

fn difference(workload: &Workload, plain: &Outcomes, pestered: &Outcomes) -> Option<String> {
    let describe = |start: &AttemptRecord| {
        let (job, node) =
            (&workload.job(start.ask.job()).name, &workload.machines.nodes[start.node].spec.name);
        format!(
            "task {} of {job} on {node} at {}",
            start.task.index,
            units::duration(start.started - workload.origin)
        )
    };
    let [plain, pestered] = [plain, pestered].map(|run| run.attempts.iter().map(describe));
    let (one, other) = plain.zip(pestered).find(|(one, other)| one != other)?;
    Some(format!(
        "it started {one}; but given the same events one at a time, with calls of explain and shares between rounds, {other}"
    ))
}

impl<F: Fn() -> Result<Chain, LoadError>> Checker<F> {
    /// Gives the first failure, with as little of its scenario as shows it.
    pub fn check(&self, rule: Rule) -> Result<Verdict, CheckError> {
        let mut illegal_actions = 0;
        for scenario in scenarios::for_rule(rule, self.seed) {
            match self.replay(rule, &scenario.text())? {
                Verdict { failure: Some(failure), .. } => {
                    return Ok(Verdict {
                        failure: Some(self.shrink(rule, scenario, failure)?),
                        illegal_actions,
                    });
                }
                passed => illegal_actions += passed.illegal_actions,
            }
        }
        Ok(Verdict { failure: None, illegal_actions })
    }

    /// Judges one scenario by the rule.
    pub fn replay(&self, rule: Rule, scenario: &str) -> Result<Verdict, CheckError> {
        let workload = read::workload(scenario.as_bytes(), read::Options::default())?;
        let run = |is_pestered| {
            let trial = Trial { is_pestered, budget: Some(BUDGET) };
            (self.start)().map(|policy| try_out(&workload, policy, self.seed, trial, drop))
        };
        let mut illegal_actions = 0;
        let judged = match run(false)? {
            Ok(outcomes) => {
                illegal_actions = outcomes.illegal_actions;
                match rule {
                    Rule::NoStarvation => Ok(starvation(&workload, &outcomes)),
                    Rule::Deterministic => {
                        run(true)?.map(|pestered| difference(&workload, &outcomes, &pestered))
                    }
                    _ => Ok(None),
                }
            }
            Err(error) => Err(error),
        };
        let (cause, fault) = match judged {
            Ok(cause) => (cause, None),
            Err(error) => (
                Some(error.to_string()),
                if let RunError::Fault { fault, .. } = error { Some(fault) } else { None },
            ),
        };
        Ok(Verdict {
            failure: cause.map(|cause| Failure { cause, fault, scenario: scenario.into() }),
            illegal_actions,
        })
    }

    /// Leaves out ever smaller runs of tables, for as long as it still fails.
    fn shrink(
        &self,
        rule: Rule,
        mut scenario: Scenario,
        mut failure: Failure,
    ) -> Result<Failure, CheckError> {
        let deadline = heddle_sandbox::thread_cpu_time() + SHRINKING;
        let mut length = scenario.parts.len().div_ceil(2);
        while length > 0 {
            let (mut at, before) = (0, scenario.parts.len());
            while at < scenario.parts.len() && heddle_sandbox::thread_cpu_time() < deadline {
                let mut smaller = scenario.clone();
                smaller.parts.drain(at..scenario.parts.len().min(at + length));
                match self.replay(rule, &smaller.text())?.failure {
                    Some(found) => (scenario, failure) = (smaller, found),
                    None => at += length,
                }
            }
            if length > 1 || scenario.parts.len() == before {
                length /= 2;
            }
        }
        Ok(failure)
    }
}
