//! Slurm batch scripts. At submission, a script's directives become Heddle's flags. On its nodes, a
//! **member** process runs it with Slurm's variables, and starts the tasks that its `srun` asks for.
//!
//! Members talk to each other directly, so a script of several nodes outlives the host as any task does.

mod directives;
mod member;
mod sbatch;
mod scontrol;
mod srun;
mod steps;
mod values;
mod variables;
mod wire;

use std::{ffi::OsString, io, path::Path, process::ExitCode};

pub use directives::{Batch, MAX_SCRIPT_BYTES, ScriptError, as_flags, first_line, read};

/// It holds the [`Layout`].
pub const VARIABLE: &str = "HEDDLE_SLURM";
/// Each task of an array needs a `SLURM_JOB_ID` of its own, which is the job's id times this, plus its index.
pub const INDEX_LIMIT: u64 = 10_000_000;

/// What a script asked for, as far as its members need to know.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
pub struct Layout {
    pub nodes: u32,
    /// Its first index, its last, and its step.
    pub array: Option<[u32; 3]>,
    pub signal: Option<i32>,
    /// The warning goes to the tasks of `srun`, and not to the script.
    pub warns_steps: bool,
    tasks: Option<u32>,
    tasks_per_node: Option<u32>,
    gpus_per_task: Option<u32>,
    /// Slurm sets some variables only if their options were given.
    has_cpus_per_task: bool,
    given: Vec<(String, String)>,
    /// Whoever has it may start a task on the job's nodes.
    identity: wire::Identity,
}

impl Layout {
    /// `KEY=VALUE`, with a new identity.
    pub fn variable(&self) -> io::Result<String> {
        let own = Self { identity: wire::Identity::new()?, ..self.clone() };
        Ok(format!("{VARIABLE}={}", serde_json::to_string(&own)?))
    }

    fn of_this_job() -> io::Result<Self> {
        let text = std::env::var(VARIABLE).map_err(|_| {
            io::Error::other(format!("this works only in a batch script, with its {VARIABLE}"))
        })?;
        Ok(serde_json::from_str(&text)?)
    }

    fn task_count(&self) -> u32 {
        self.tasks.unwrap_or(self.nodes * self.tasks_per_node.unwrap_or(1))
    }
}

/// How many of the tasks each node gets.
fn spread(tasks: u32, nodes: u32) -> impl Iterator<Item = u32> + Clone {
    (0..nodes).map(move |node| tasks / nodes + u32::from(node < tasks % nodes))
}

/// What this process is to be, with its arguments.
pub enum Part {
    Member(Vec<OsString>),
    Srun(Vec<OsString>),
    Scontrol(Vec<OsString>),
}

impl Part {
    /// `command` is the first argument that a member is started with.
    pub fn called(mut arguments: impl Iterator<Item = OsString>, command: &str) -> Option<Self> {
        match Path::new(&arguments.next()?).file_name()?.to_str()? {
            "srun" => Some(Self::Srun(arguments.collect())),
            "scontrol" => Some(Self::Scontrol(arguments.collect())),
            _ => (arguments.next()? == command).then(|| Self::Member(arguments.collect())),
        }
    }

    pub async fn run(self) -> io::Result<ExitCode> {
        let status = match self {
            Self::Member(command) => member::run(Layout::of_this_job()?, command).await?,
            Self::Srun(arguments) => srun::run(Layout::of_this_job()?, arguments).await?,
            Self::Scontrol(arguments) => scontrol::run(arguments).await?,
        };
        Ok(u8::try_from(status).unwrap_or(1).into())
    }
}
