//! What can be said about one stage's tasks.

use std::{
    ffi::OsString,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{
    Args,
    builder::{PossibleValuesParser, TypedValueParser},
};
use heddle_core::{
    Requeue, RequeueOn,
    units::{self, field, field::Words},
};
use heddle_proto as proto;
use nix::sys::signal::Signal;
use rustix::fs::Mode;
use serde::{Deserialize, Deserializer};

use super::{array, table};
use crate::input;

#[derive(Debug, Clone, Default, Args, Deserialize)]
#[command(next_help_heading = "Tasks")]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct StageOptions {
    #[arg(skip)]
    #[serde(rename = "name")]
    pub(super) stage_name: String,
    #[arg(skip)]
    #[serde(rename = "after", deserialize_with = "one_or_many")]
    pub(super) after_stages: Vec<String>,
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
    /// Run a task for each of these indices, as in 1-100, 0-20:5 or 1,4,7-9; with %8, 8 at a time
    #[arg(long, value_name = "INDICES", conflicts_with_all = ["tasks", "gang"])]
    array: Option<String>,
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
    /// Wait this long before each retry
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    #[serde(deserialize_with = "field::duration")]
    retry_delay: Option<u64>,
    /// Warn a task's first process this long before its time limit or a preemption, as in USR1@5m
    #[arg(long, value_name = "SIGNAL@TIME")]
    signal: Option<String>,
    /// The time to exit between TERM and KILL [default: the host's]
    #[arg(long, value_name = "TIME", value_parser = units::parse_duration)]
    #[serde(deserialize_with = "field::duration")]
    grace: Option<u64>,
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
    /// With --output, another file for standard error
    #[arg(long, value_name = "PATTERN")]
    error: Option<String>,
    /// Add to those files even in a first attempt
    #[arg(long, num_args = 0, default_missing_value = "true")]
    append: Option<bool>,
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

/// As in USR1@5m.
fn warning(text: &str) -> Result<proto::Warning> {
    let (name, lead) = text.split_once('@').unwrap_or((text, "1m"));
    let name = name.trim().to_uppercase();
    let by_name = || {
        format!("SIG{}", name.trim_start_matches("SIG"))
            .parse::<Signal>()
            .ok()
            .map(|signal| signal as i32)
    };
    let signal = name
        .parse()
        .ok()
        .or_else(by_name)
        .with_context(|| format!("{name:?} is no signal, such as USR1"))?;
    Ok(proto::Warning { signal, lead_ms: units::parse_duration(lead)? })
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
    pub(super) fn running(command: Vec<OsString>) -> Self {
        Self { command, ..Self::default() }
    }

    pub(super) fn is_array(&self) -> bool {
        self.array.is_some()
    }

    pub(super) fn has_copies(&self) -> bool {
        self.tasks > Some(1) && self.gang.is_none()
    }

    pub(super) fn has_signal(&self) -> bool {
        self.signal.is_some()
    }

    pub(super) fn over(self, base: Self) -> Self {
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
            // Each says how many tasks there are, so either one replaces both.
            tasks: self
                .tasks
                .or(base.tasks.filter(|_| self.array.is_none() || base.gang.is_some())),
            array: self.array.or(base.array.filter(|_| self.tasks.is_none())),
            retry_delay: self.retry_delay.or(base.retry_delay),
            signal: self.signal.or(base.signal),
            grace: self.grace.or(base.grace),
            error: self.error.or(base.error),
            append: self.append.or(base.append),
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

    pub(super) fn into_stage(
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
        let array = self
            .array
            .as_deref()
            .map(|text| array::parse(text).with_context(|| format!("--array {text:.100}")));
        let array = array.transpose()?.unwrap_or_default();
        ensure!(
            array.indices.is_empty() || self.gang.is_none(),
            "an array's tasks cannot be a gang, or span nodes"
        );
        ensure!(array.indices.is_empty() || self.tasks.is_none(), "give either `tasks` or `array`");
        let retries = self.retries.unwrap_or(is_master.into());
        ensure!(retries > 0 || self.retry_delay.is_none(), "--retry-delay needs --retries");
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
                console: None,
                error: self.error.unwrap_or_default(),
                append: self.append.unwrap_or(false),
                is_script: false,
                container: self
                    .image
                    .filter(|image| !image.is_empty())
                    .map(|image| proto::Container { image, mounts }),
            }),
            tasks: self.tasks.or(array.count),
            indices: array.indices,
            at_once: array.at_once,
            retry_delay_ms: self.retry_delay.unwrap_or(0),
            grace_ms: self.grace,
            warning: self.signal.as_deref().map(warning).transpose().context("--signal")?,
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
            retries,
            master: is_master.then_some(proto::MasterOptions { keep_containers }),
            container_priority: None,
            requeue_on: Some(proto::RequeueOn { preempt, lost, timeout }),
        })
    }
}
