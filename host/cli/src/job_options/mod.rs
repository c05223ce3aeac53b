//! What can be said about a job. Flags and job files fill the same two structures.

mod array;
mod script;
mod stage;

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use heddle_core::units::field::Scalar;
use heddle_proto::{self as proto, push_variable};
use rustix::fs::Mode;
use serde::{Deserialize, Deserializer};

use self::stage::StageOptions;
use crate::input;

/// A task must not inherit the submitter's credentials, or a view of some other machine's GPUs.
const WITHHELD: [&str; 12] = [
    heddle_slurm::VARIABLE,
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
    /// Start only after these jobs have ended, in any way
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after_any: Vec<u64>,
    /// Start only if these jobs fail or are cancelled
    #[arg(long, value_name = "ID", value_delimiter = ',')]
    after_failed: Vec<u64>,
    /// Start no sooner than this: 2h from now, or 2030-01-31T18:00
    #[arg(long, value_name = "WHEN", value_parser = input::future_time)]
    #[serde(deserialize_with = "start")]
    not_before: Option<u64>,
    /// Start nothing until `heddle release`
    #[arg(long)]
    hold: bool,
    /// If you have used this key before, make no job, and give the one from then
    #[arg(long, value_name = "KEY", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    idempotency_key: Option<String>,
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

#[derive(Debug, thiserror::Error)]
#[error("there is no program {0}; if only the nodes have it, add --unchecked")]
pub(crate) struct MissingProgram(String);

/// A job whose staged files have only their names yet.
pub(crate) struct Draft {
    pub(crate) job: proto::JobSpec,
    /// Where each of those is, in the order of the stages and their files.
    pub(crate) sources: Vec<PathBuf>,
    /// One of them that lasts only as long as this.
    copy: Option<tempfile::NamedTempFile>,
    pub(crate) key: Option<String>,
}

fn table<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<(String, String)>, D::Error> {
    Ok(BTreeMap::<String, Scalar>::deserialize(from)?
        .into_iter()
        .map(|(k, v)| (k, v.into()))
        .collect())
}

fn moment<'de, D: Deserializer<'de>>(
    from: D,
    parse: fn(&str) -> Result<u64>,
) -> Result<Option<u64>, D::Error> {
    let text = match toml::Value::deserialize(from)? {
        toml::Value::String(text) => text,
        other => other.to_string(),
    };
    parse(&text).map(Some).map_err(serde::de::Error::custom)
}

fn deadline<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    moment(from, parse_deadline)
}

fn start<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    moment(from, input::future_time)
}

fn parse_deadline(text: &str) -> Result<u64> {
    let is_date = input::is_date(text);
    ensure!(
        !is_date || text.contains(':'),
        "{text:?} could mean {text}T00:00 or {text}T23:59; write one of those"
    );
    let time = input::future_time(text)?;
    ensure!(!is_date || time > input::now(), "{text} is in the past");
    Ok(time)
}

impl JobOptions {
    pub(crate) fn for_command(mut self, command: Vec<OsString>) -> Result<Draft> {
        self.stage.push(StageOptions::running(command));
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
            after_any: [file.after_any, self.after_any].concat(),
            after_failed: [file.after_failed, self.after_failed].concat(),
            not_before: self.not_before.or(file.not_before),
            held: self.hold || file.hold,
            environment: environment.into(),
        };
        if job.stages.iter().flat_map(|stage| &stage.command).all(|c| c.container.is_some()) {
            job.environment.clear();
        }
        // Earlier work may be what builds the program.
        if !(self.unchecked || file.unchecked)
            && [&job.after, &job.after_any].iter().all(|ids| ids.is_empty())
        {
            let first = job.stages.iter().filter(|stage| stage.after.is_empty());
            first
                .flat_map(|stage| &stage.command)
                .filter(|command| command.container.is_none())
                .try_for_each(|c| check_program(c, &job.environment))?;
        }
        Ok(Draft { job, sources, copy: None, key: self.idempotency_key.or(file.idempotency_key) })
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
