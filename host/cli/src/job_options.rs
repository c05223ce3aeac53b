//! What can be said about a job. Flags and job files fill the same two structures.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use heddle_core::{
    Requeue, RequeueOn,
    units::{
        self, field,
        field::{Scalar, Words},
    },
};
use heddle_proto::{self as proto, push_variable};
use rustix::fs::Mode;
use serde::{Deserialize, Deserializer};

use crate::input;

/// A task must not inherit the submitter's credentials, or a view of some other machine's GPUs.
const WITHHELD: [&str; 11] = [
    proto::MASTER_VARIABLE,
    "HEDDLE_FILES",
    "HEDDLE_TOKEN",
    "HEDDLE_HOST",
    "HEDDLE_JOIN",
    "HEDDLE_STORE",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "GPU_DEVICE_ORDINAL",
];

#[derive(Debug, Default, Args, Deserialize)]
#[command(next_help_heading = "Job")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct JobOptions {
    /// A name to list it by [default: the program's]
    #[arg(long)]
    name: Option<String>,
    /// For people and policies to read
    #[arg(long = "label", value_name = "K=V", value_parser = input::pair)]
    #[serde(deserialize_with = "table")]
    labels: Vec<(String, String)>,
    /// The queue to join [default: the one that the site's rules give]
    #[arg(long)]
    queue: Option<String>,
    /// Higher runs first [default: 0]
    #[arg(long, allow_negative_numbers = true)]
    priority: Option<i32>,
    /// When it should be done, for policies that care: 2h from now, or 2030-01-31T18:00
    #[arg(long, value_name = "WHEN", value_parser = parse_deadline)]
    #[serde(deserialize_with = "deadline")]
    deadline: Option<u64>,
    /// Have the deadline promised, or the job refused; needs a time limit
    #[arg(long)]
    hard: bool,
    /// Start only after these jobs have succeeded
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after: Vec<u64>,
    /// Pass on none of this shell's variables
    #[arg(long)]
    clean_env: bool,
    /// Submit even if the program is not on this machine
    #[arg(long)]
    unchecked: bool,
    #[command(flatten)]
    defaults: StageOptions,
    #[arg(skip)]
    #[serde(alias = "stages")]
    stage: Vec<StageOptions>,
}

#[derive(Debug, Clone, Default, Args, Deserialize)]
#[command(next_help_heading = "Tasks")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct StageOptions {
    #[arg(skip)]
    #[serde(rename = "name")]
    stage_name: String,
    #[arg(skip)]
    #[serde(rename = "after", deserialize_with = "one_or_many")]
    after_stages: Vec<String>,
    #[arg(skip)]
    #[serde(deserialize_with = "command")]
    command: Vec<OsString>,
    /// For each task; may be a fraction [default: the queue's, or 1]
    #[arg(long, value_parser = units::parse_cpus, allow_hyphen_values = true)]
    #[serde(deserialize_with = "field::cpus")]
    cpus: Option<u64>,
    /// For each task, such as 512M or 4G [default: the queue's, or none booked]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib, allow_hyphen_values = true)]
    #[serde(deserialize_with = "field::mib")]
    memory: Option<u64>,
    /// For each task: whole GPUs, or a fraction of one
    #[arg(long, value_parser = units::parse_gpus, allow_hyphen_values = true)]
    #[serde(deserialize_with = "field::gpus")]
    gpus: Option<u64>,
    /// Only GPUs with these words in their model's name, such as A100; join alternatives with |
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// The least memory on each GPU; without --gpus, just that share of one
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib, allow_hyphen_values = true)]
    #[serde(deserialize_with = "field::mib")]
    gpu_memory: Option<u64>,
    /// A countable resource that nodes declare
    #[arg(long = "resource", value_name = "K=N", value_parser = input::pair)]
    #[serde(deserialize_with = "table")]
    resources: Vec<(String, String)>,
    /// Only nodes with this label, `rack` or `node` name; join alternatives with |
    #[arg(long = "constraint", value_name = "K=V", value_parser = input::pair)]
    #[serde(deserialize_with = "table")]
    constraints: Vec<(String, String)>,
    /// Like --constraint, but other nodes will do, the nearest first
    #[arg(long, value_name = "K=V", value_parser = input::pair)]
    #[serde(deserialize_with = "table")]
    prefer: Vec<(String, String)>,
    /// How many tasks to run; each gets HEDDLE_TASK_INDEX [default: 1]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    tasks: Option<u32>,
    /// Start all tasks together, or none
    #[arg(long, num_args = 0, default_missing_value = "true")]
    gang: Option<bool>,
    /// Exactly this many on each node for a gang; at most this many otherwise
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    tasks_per_node: Option<u32>,
    /// Stop a task after this long, such as 90s, 1h30m or 01:30:00
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, allow_hyphen_values = true)]
    #[serde(deserialize_with = "field::duration")]
    time_limit: Option<u64>,
    /// How long a task should take, for policies that care
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration, allow_hyphen_values = true)]
    #[serde(deserialize_with = "field::duration")]
    estimate: Option<u64>,
    /// Run a task again after a failure, up to this many times [default: 0]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    retries: Option<u32>,
    /// Run a task again after these, without using up a retry
    #[arg(long, value_name = "ENDING", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(["preempt", "lost", "timeout"]).try_map(|e| e.parse::<Requeue>()))]
    requeue_on: Option<Vec<Requeue>>,
    /// Let a slow task be copied to another node; both may run at once, and the first success counts
    #[arg(long, num_args = 0, default_missing_value = "true")]
    speculative: Option<bool>,
    /// The folder to run in [default: this one]
    #[arg(long, value_name = "DIR")]
    cwd: Option<PathBuf>,
    /// Run in a container of this image, with the working folder mounted and only --env's variables
    #[arg(long)]
    image: Option<String>,
    /// Another folder or file for the container to see
    #[arg(long = "mount", value_name = "PATH[:INSIDE][:ro]")]
    #[serde(alias = "mount", deserialize_with = "one_or_many")]
    mounts: Vec<String>,
    /// Send a file to the nodes; unless --cwd is given, tasks run in a folder of those files
    #[arg(long = "file", value_name = "PATH[=NAME]")]
    #[serde(alias = "file", deserialize_with = "one_or_many")]
    files: Vec<String>,
    /// The command is an application master, which asks for containers as it goes [default retries: 1]
    #[arg(long, num_args = 0, default_missing_value = "true")]
    master: Option<bool>,
    /// A master's containers run on when it fails, for its next attempt to take over
    #[arg(long, num_args = 0, default_missing_value = "true")]
    keep_containers: Option<bool>,
    /// Set a variable
    #[arg(long, value_name = "K=V", value_parser = input::pair)]
    #[serde(deserialize_with = "table")]
    env: Vec<(String, String)>,
    /// A file for the output (%j job, %a task, %s stage, %x name, %u user, %N node), or `none`
    #[arg(long, value_name = "PATTERN")]
    output: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("there is no program {0}; if only the nodes have it, add --unchecked")]
pub(crate) struct MissingProgram(String);

/// A job whose staged files have only their names yet.
pub(crate) struct Draft {
    pub(crate) job: proto::JobSpec,
    /// Where each of those is, in the order of the stages and their files.
    pub(crate) sources: Vec<PathBuf>,
}

fn one_or_many<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    Ok(Words::deserialize(from)?.into_list())
}

/// A list is run as it stands, and a string by the shell.
fn command<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<OsString>, D::Error> {
    let words = match Words::deserialize(from)? {
        Words::One(script) => vec!["/bin/sh".into(), "-c".into(), script.into()],
        list => list.into_list(),
    };
    Ok(words.into_iter().map(Into::into).collect())
}

fn table<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(String, String)>, D::Error> {
    Ok(BTreeMap::<String, Scalar>::deserialize(from)?
        .into_iter()
        .map(|(k, v)| (k, v.into()))
        .collect())
}

fn deadline<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    parse_deadline(&text).map(Some).map_err(serde::de::Error::custom)
}

fn parse_deadline(text: &str) -> Result<u64> {
    if !input::is_date(text) {
        return Ok(input::now() + units::parse_duration(text)?);
    }
    ensure!(
        text.contains(':'),
        "{text:?} could mean {text}T00:00 or {text}T23:59; write one of those"
    );
    let time = input::date(text)?;
    ensure!(time > input::now(), "{text} is in the past");
    Ok(time)
}

impl JobOptions {
    pub(crate) fn for_command(mut self, command: Vec<OsString>) -> Result<Draft> {
        self.stage.push(StageOptions { command, ..StageOptions::default() });
        Self::default().over(self)
    }

    /// Flags win over what the file says.
    pub(crate) fn for_file(self, path: &Path) -> Result<Draft> {
        let file: Self = input::read_toml(path)?;
        ensure!(!file.stage.is_empty(), "{} has no [[stage]]", path.display());
        let StageOptions { stage_name, after_stages, .. } = &file.defaults;
        ensure!(
            stage_name.is_empty() && after_stages.is_empty(),
            "[defaults] cannot have `name` or `after`"
        );
        self.over(file)
    }

    fn over(self, file: Self) -> Result<Draft> {
        let mut environment = Vec::new();
        if !(self.clean_env || file.clean_env) {
            let passed = std::env::vars_os().filter(|(key, _)| !WITHHELD.iter().any(|k| key == k));
            passed.for_each(|(key, value)| {
                push_variable(&mut environment, key.as_bytes(), value.as_bytes())
            });
        }
        // The only way to read the mask is to set it.
        let umask = rustix::process::umask(Mode::RWXG | Mode::RWXO);
        rustix::process::umask(umask);
        let here = std::env::current_dir().context("cannot tell which folder this is")?;
        let mut sources = Vec::new();
        let stages = file.stage.into_iter().map(|stage| {
            let stage = self.defaults.clone().over(stage.over(file.defaults.clone()));
            stage.into_stage(&here, umask, &mut sources)
        });
        let mut job = proto::JobSpec {
            stages: stages.collect::<Result<_>>()?,
            name: self.name.or(file.name).unwrap_or_default(),
            queue: self.queue.or(file.queue).unwrap_or_default(),
            priority: self.priority.or(file.priority).unwrap_or_default(),
            deadline: self.deadline.or(file.deadline),
            hard: self.hard || file.hard,
            labels: file.labels.into_iter().chain(self.labels).collect(),
            after: [file.after, self.after].concat(),
            environment: environment.into(),
        };
        if job.stages.iter().flat_map(|stage| &stage.command).all(|c| c.container.is_some()) {
            job.environment.clear();
        }
        // Earlier work may be what builds the program.
        if !(self.unchecked || file.unchecked) && job.after.is_empty() {
            let first = job.stages.iter().filter(|stage| stage.after.is_empty());
            first
                .flat_map(|stage| &stage.command)
                .filter(|command| command.container.is_none())
                .try_for_each(|c| check_program(c, &job.environment))?;
        }
        Ok(Draft { job, sources })
    }
}

fn check_program(command: &proto::Command, environment: &[u8]) -> Result<()> {
    let cwd = Path::new(OsStr::from_bytes(&command.cwd));
    // A folder that is missing here may be on the nodes, with the program in it.
    let Some(name) = command.argv.first().filter(|name| !name.is_empty() && cwd.is_dir()) else {
        return Ok(());
    };
    let name = Path::new(OsStr::from_bytes(name));
    if command.among_files && name.is_relative() && name.components().count() > 1 {
        let is_staged = command.files.iter().any(|file| Path::new(".").join(&file.name) == name);
        let advice = "a task with --file runs in a folder of its staged files; stage the program and call it ./NAME, or give --cwd";
        ensure!(is_staged, "{} will not be there: {advice}", name.display());
        return Ok(());
    }
    let environment = [environment, &command.env.join(&0)].concat();
    match proto::program::find(name, cwd, &environment) {
        Some(path) if path.exists() => Ok(()),
        _ => bail!(MissingProgram(name.display().to_string())),
    }
}

fn mount(text: &str, here: &Path) -> Result<proto::Mount> {
    let mut parts: Vec<_> = text.split(':').collect();
    let has_source = parts.len() > 1;
    let read_only = parts.pop_if(|last| has_source && matches!(*last, "ro" | "rw")) == Some("ro");
    let absolute =
        |path: &str| here.join(path).components().collect::<PathBuf>().display().to_string();
    match parts[..] {
        [source] if !source.is_empty() => {
            Ok(proto::Mount { source: absolute(source), target: absolute(source), read_only })
        }
        [source, target] if !source.is_empty() && target.starts_with('/') => {
            Ok(proto::Mount { source: absolute(source), target: absolute(target), read_only })
        }
        _ => bail!("write the mount {text:?} as PATH, PATH:/inside, or either with :ro at the end"),
    }
}

/// The path and the name. A file whose own name has `=` in it is taken whole.
fn staged(text: &str) -> Result<(PathBuf, String)> {
    if let Some((path, name)) = text.rsplit_once('=').filter(|_| !Path::new(text).exists()) {
        return Ok((path.into(), name.into()));
    }
    let name =
        Path::new(text).file_name().with_context(|| format!("--file {text:?} names no file"))?;
    Ok((text.into(), name.to_string_lossy().into()))
}

impl StageOptions {
    fn over(self, base: Self) -> Self {
        let merged = |top: Vec<_>, base| [base, top].concat();
        Self {
            stage_name: if self.stage_name.is_empty() { base.stage_name } else { self.stage_name },
            after_stages: [base.after_stages, self.after_stages].concat(),
            command: if self.command.is_empty() { base.command } else { self.command },
            cpus: self.cpus.or(base.cpus),
            memory: self.memory.or(base.memory),
            gpus: self.gpus.or(base.gpus),
            gpu_model: self.gpu_model.or(base.gpu_model),
            gpu_memory: self.gpu_memory.or(base.gpu_memory),
            image: self.image.or(base.image),
            files: [base.files, self.files].concat(),
            master: self.master.or(base.master),
            keep_containers: self.keep_containers.or(base.keep_containers),
            mounts: [base.mounts, self.mounts].concat(),
            resources: merged(self.resources, base.resources),
            constraints: merged(self.constraints, base.constraints),
            prefer: merged(self.prefer, base.prefer),
            tasks: self.tasks.or(base.tasks),
            gang: self.gang.or(base.gang),
            tasks_per_node: self.tasks_per_node.or(base.tasks_per_node),
            time_limit: self.time_limit.or(base.time_limit),
            estimate: self.estimate.or(base.estimate),
            retries: self.retries.or(base.retries),
            requeue_on: self.requeue_on.or(base.requeue_on),
            speculative: self.speculative.or(base.speculative),
            cwd: self.cwd.or(base.cwd),
            env: merged(self.env, base.env),
            output: self.output.or(base.output),
        }
    }

    fn into_stage(
        self,
        here: &Path,
        umask: Mode,
        sources: &mut Vec<PathBuf>,
    ) -> Result<proto::Stage> {
        let (is_master, keep_containers) =
            (self.master == Some(true), self.keep_containers == Some(true));
        ensure!(is_master || !keep_containers, "--keep-containers needs --master");
        let mut files = Vec::new();
        for text in &self.files {
            let (path, name) = staged(text)?;
            sources.push(path);
            files.push(proto::StagedFile { name, ..Default::default() });
        }
        let among_files = !files.is_empty() && self.cwd.is_none();
        ensure!(self.cpus != Some(0), "CPUs: a task needs at least 0.01");
        let RequeueOn { preempt, lost, timeout } = self.requeue_on.into_iter().flatten().collect();
        ensure!(self.image.is_some() || self.mounts.is_empty(), "--mount needs --image");
        let mounts = self.mounts.iter().map(|text| mount(text, here)).collect::<Result<_>>()?;
        let cwd: PathBuf = here.join(self.cwd.unwrap_or_default()).components().collect();
        Ok(proto::Stage {
            name: self.stage_name,
            after: self.after_stages,
            command: Some(proto::Command {
                argv: self.command.into_iter().map(|word| word.into_vec().into()).collect(),
                cwd: cwd.into_os_string().into_vec().into(),
                env: self.env.iter().map(|(key, value)| format!("{key}={value}").into()).collect(),
                output: self.output.unwrap_or_default(),
                umask: Some(umask.bits()),
                files,
                among_files,
                container: self
                    .image
                    .filter(|image| !image.is_empty())
                    .map(|image| proto::Container { image, mounts }),
            }),
            tasks: self.tasks,
            resources: Some(proto::Resources {
                cpu_millis: self.cpus.unwrap_or(0),
                memory_mib: self.memory.unwrap_or(0),
                gpu_millis: self.gpus.unwrap_or(0),
                gpu_memory_mib: self.gpu_memory.unwrap_or(0),
                gpu_model: self.gpu_model,
                other: input::counts(&self.resources)?,
            }),
            without_gpus: self.gpus == Some(0),
            constraints: self.constraints.into_iter().collect(),
            prefer: self.prefer.into_iter().collect(),
            gang: self.gang.unwrap_or(false),
            speculative: self.speculative.unwrap_or(false),
            tasks_per_node: self.tasks_per_node,
            time_limit_ms: self.time_limit,
            estimate_ms: self.estimate,
            retries: self.retries.unwrap_or(is_master.into()),
            master: is_master.then_some(proto::MasterOptions { keep_containers }),
            container_priority: None,
            requeue_on: Some(proto::RequeueOn { preempt, lost, timeout }),
        })
    }
}
