//! Turns the protocol's descriptions into the core's, and checks what only the host cares about.

use std::{
    collections::BTreeMap,
    sync::{Arc, LazyLock},
};

use heddle_core::{
    Constraint, Gpu, JobId, JobSpec, Labels, Name, NodeSpec, Owner, Pacing, RequeueOn, Resources,
    Role, SpecError, StageSpec, Users, WHOLE_GPU, limits, link_stages,
};
use heddle_proto::{self as proto, node_spec};
use prost::Message;
use sha2::{Digest, Sha256};

use crate::{Error, output_path};

/// For a command and for an environment, each. Linux allows about 2 MiB for the two together.
const COMMAND_BYTES: usize = 1 << 20;
const INDEX_RANGES: usize = 100_000;
/// The end of the year 9000.
const LATEST_TIME: u64 = 221_876_928_000_000;

/// Most stages have this name, so they share one copy.
static ONLY_STAGE: LazyLock<Name> = LazyLock::new(|| "main".into());

/// A job that has passed the checks which need no knowledge of the cluster.
pub(crate) struct Submission {
    pub(crate) spec: JobSpec,
    pub(crate) job: proto::JobSpec,
    /// Each stage's own, packed. They are taken out of `job`, to be erased before it.
    pub(crate) variables: Vec<Vec<u8>>,
    pub(crate) environment_sha256: [u8; 32],
    pub(crate) key: Option<String>,
}

impl Submission {
    pub(crate) fn new(request: proto::SubmitRequest, owner: Arc<Owner>) -> Result<Self, Error> {
        let mut job = request.job.unwrap_or_default();
        if let [only] = &mut job.stages[..]
            && only.name.is_empty()
        {
            only.name = if only.master.is_some() { "master" } else { &ONLY_STAGE }.into();
        }
        for master in job.stages.iter_mut().filter(|stage| stage.master.is_some()) {
            master.requeue_on.get_or_insert_default().lost = true;
        }
        job.stages
            .iter_mut()
            .filter(|stage| !stage.indices.is_empty())
            .try_for_each(count_indices)?;
        if job.stages.iter().any(|stage| stage.container_priority.is_some()) {
            return Err(Error::Invalid("only the host may set container_priority".into()));
        }
        if job.name.is_empty() {
            job.name = default_name(&job);
        }
        SpecError::count("length of the job's name", job.name.len(), 0, limits::TEXT)?;
        SpecError::count("length of the queue's name", job.queue.len(), 0, limits::TEXT)?;
        SpecError::count("length of the key", request.key.len(), 0, limits::TEXT)?;
        SpecError::count("bytes of environment", job.environment.len(), 0, COMMAND_BYTES)?;
        if job.environment.last().is_some_and(|last| *last != 0) {
            return Err(Error::Invalid("the environment's last entry has no zero byte".into()));
        }
        if has_console(&job.stages) && !job.runs_once() {
            let cause = "only a job of one task, which is never run again, can have a terminal or standard input";
            return Err(Error::Invalid(cause.into()));
        }
        if job.deadline.max(job.not_before) > Some(LATEST_TIME) {
            return Err(Error::Invalid("the start or the deadline is after the year 9000".into()));
        }
        for stage in &job.stages {
            check_command(stage).map_err(|cause| match job.stages.len() {
                1 => cause,
                _ => Error::Invalid(format!("stage {:?}: {cause}", stage.name)),
            })?;
        }
        let ids = |ids: &[u64]| ids.iter().copied().map(JobId).collect();
        let spec = JobSpec {
            owner,
            queue: job.queue.as_str().into(),
            priority: job.priority,
            deadline: job.deadline,
            hard: job.hard,
            labels: labels(&job.labels),
            after: ids(&job.after),
            after_any: ids(&job.after_any),
            after_failed: ids(&job.after_failed),
            not_before: job.not_before,
            is_held: job.held,
            stages: stages(&job.stages)?,
        };
        let environment_sha256 = Sha256::digest(&job.environment).into();
        let key = Some(request.key).filter(|key| !key.is_empty());
        let pack = |stage: &mut proto::Stage| {
            let entries =
                stage.command.iter_mut().flat_map(|command| std::mem::take(&mut command.env));
            entries.flat_map(|entry| entry.into_iter().chain([0])).collect()
        };
        let variables = job.stages.iter_mut().map(pack).collect();
        Ok(Self { spec, job, variables, environment_sha256, key })
    }

    /// Copies what its queue filled in to the form that is stored.
    pub(crate) fn note_admission(&mut self, admitted: &JobSpec) {
        (self.job.queue, self.job.priority) = (admitted.queue.to_string(), admitted.priority);
        for (stage, admitted) in self.job.stages.iter_mut().zip(&admitted.stages) {
            copy_admitted(admitted, stage);
        }
    }

    pub(crate) fn is_attended(&self) -> bool {
        has_console(&self.job.stages)
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &proto::StagedFile> {
        self.job.stages.iter().flat_map(|stage| &stage.command).flat_map(|command| &command.files)
    }
}

fn count_indices(stage: &mut proto::Stage) -> Result<(), Error> {
    SpecError::count("ranges of indices", stage.indices.len(), 0, INDEX_RANGES)?;
    let count = proto::Indices::new(&stage.indices).map(|indices| indices.count());
    let count = count
        .ok_or_else(|| Error::Invalid("the ranges of indices must rise, and not overlap".into()))?;
    if stage.gang || stage.master.is_some() || *stage.tasks.get_or_insert(count) != count {
        return Err(Error::Invalid(
            "an array cannot be a gang or a master, or have another count of tasks".into(),
        ));
    }
    Ok(())
}

pub(crate) fn has_console(stages: &[proto::Stage]) -> bool {
    stages.iter().flat_map(|stage| &stage.command).any(|command| command.console.is_some())
}

/// Copies the parts that a queue can fill in.
pub(crate) fn copy_admitted(admitted: &StageSpec, stage: &mut proto::Stage) {
    stage.resources = Some(resources_to_proto(&admitted.each));
    stage.time_limit_ms = admitted.time_limit;
    let constraints = admitted.constraints.iter();
    stage.constraints = constraints.map(|c| (c.key.to_string(), c.values.to_string())).collect();
}

fn default_name(job: &proto::JobSpec) -> String {
    let program = job.stages.first().and_then(|stage| stage.command.as_ref()?.argv.first());
    let file = program.and_then(|path| path.rsplit(|byte| *byte == b'/').next());
    String::from_utf8_lossy(file.unwrap_or_default()).chars().take(100).collect()
}

/// Checks the program, its arguments and its variables.
pub(crate) fn check_words(command: &proto::Command) -> Result<(), Error> {
    let invalid = |cause: &str| Err(Error::Invalid(cause.into()));
    if command.argv.first().is_none_or(|program| program.is_empty()) {
        return invalid("there is no program to run");
    }
    SpecError::count("bytes of command", command.encoded_len(), 0, COMMAND_BYTES)?;
    let mut texts = command.argv.iter().chain(&command.env).chain([&command.cwd]);
    if texts.any(|text| text.contains(&0))
        || [&command.output, &command.error].iter().any(|path| path.contains('\0'))
    {
        return invalid("a command, variable or path contains a zero byte");
    }
    if command.env.iter().any(|entry| entry.starts_with(b"=") || !entry.contains(&b'=')) {
        return invalid("a variable must be written KEY=VALUE");
    }
    Ok(())
}

fn check_command(stage: &proto::Stage) -> Result<(), Error> {
    let none = proto::Command::default();
    let command = stage.command.as_ref().unwrap_or(&none);
    check_words(command)?;
    if !command.cwd.starts_with(b"/") {
        return Err(Error::Invalid("the working folder must be an absolute path".into()));
    }
    check_files(&command.files)?;
    command.container.iter().try_for_each(|container| check_container(container, command))?;
    let is_staged = command.files.iter().any(|file| file.name.as_bytes() == command.argv[0]);
    if command.is_script && (!is_staged || command.container.is_some() || stage.master.is_some()) {
        return Err(Error::Invalid(
            "a batch script must be staged, and can have neither an image nor --master".into(),
        ));
    }
    if stage.warning.is_some_and(|warning| {
        !(1..=31).contains(&warning.signal) || [9, 19].contains(&warning.signal)
    }) {
        return Err(Error::Invalid(
            "a warning must be a signal from 1 to 31 that can be caught".into(),
        ));
    }
    output_path::check(command, stage.speculative)
}

fn check_files(files: &[proto::StagedFile]) -> Result<(), Error> {
    SpecError::count("staged files", files.len(), 0, limits::ENTRIES)?;
    let bytes = files.iter().fold(0, |sum: u64, file| sum.saturating_add(file.size));
    SpecError::range("bytes of staged files", bytes, (0, proto::MAX_STAGED_BYTES), |n| {
        n.to_string()
    })?;
    for (position, proto::StagedFile { name, .. }) in files.iter().enumerate() {
        if !proto::is_file_name(name) {
            return Err(Error::Invalid(format!("{name:?} cannot name a staged file")));
        }
        if files[..position].iter().any(|earlier| earlier.name == *name) {
            return Err(Error::Invalid(format!("two staged files are named {name:?}")));
        }
    }
    Ok(())
}

fn check_container(container: &proto::Container, command: &proto::Command) -> Result<(), Error> {
    let proto::Container { image, mounts } = container;
    SpecError::count("length of the image's name", image.len(), 1, limits::TEXT)?;
    SpecError::count("mounts", mounts.len(), 0, limits::ENTRIES)?;
    let is_plain = image.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@".contains(c));
    let mut texts = command.argv.iter().chain(&command.env).chain([&command.cwd]);
    let is_path = |path: &String| path.starts_with('/') && !path.contains(['\0', ',', ':']);
    let cwd = String::from_utf8_lossy(&command.cwd).into_owned();
    let cause = match () {
        () if !is_plain || image.contains("..") || !image.starts_with(char::is_alphanumeric) => {
            format!("{image:?} is not an image's name, such as docker.io/library/python:3")
        }
        () if texts.any(|text| str::from_utf8(text).is_err()) => {
            "with an image, the command, variables and folder must be UTF-8".into()
        }
        () if cwd == "/" || mounts.iter().any(|mount| mount.target == "/") => {
            "a container cannot have a folder mounted at /; run it from another, or give --cwd"
                .into()
        }
        () if !(is_path(&cwd)
            && mounts.iter().all(|m| is_path(&m.source) && is_path(&m.target))) =>
        {
            "with an image, the folder and each mount must be absolute paths with no comma or colon"
                .into()
        }
        () => return Ok(()),
    };
    Err(Error::Invalid(cause))
}

/// With the one that an image implies.
fn constraints(stage: &proto::Stage) -> Box<[Constraint]> {
    let mut all = stage.constraints.clone();
    if stage.command.as_ref().is_some_and(|command| command.container.is_some()) {
        all.entry(proto::ENGINE_LABEL.into()).or_insert_with(|| proto::ENGINES.join("|"));
    }
    Constraint::all(labels(&all))
}

pub(crate) fn stages(stages: &[proto::Stage]) -> Result<Vec<StageSpec>, Error> {
    let links = link_stages(stages.iter().map(|stage| (&*stage.name, &*stage.after)))?;
    Ok(stages.iter().zip(links).map(|(own, after)| StageSpec { after, ..stage(own) }).collect())
}

/// It waits for no other.
pub(crate) fn stage(stage: &proto::Stage) -> StageSpec {
    let proto::RequeueOn { preempt, lost, timeout } = stage.requeue_on.unwrap_or_default();
    let pacing = Pacing {
        at_once: stage.at_once,
        retry_delay: stage.retry_delay_ms,
        grace: stage.grace_ms,
        warning: stage.warning.map(|warning| warning.lead_ms),
    };
    StageSpec {
        pacing: (pacing != Pacing::default()).then(|| pacing.into()),
        name: if stage.name == **ONLY_STAGE {
            ONLY_STAGE.clone()
        } else {
            stage.name.as_str().into()
        },
        after: Box::default(),
        tasks: stage.tasks.unwrap_or(1),
        each: stage.resources.as_ref().map(resources).unwrap_or_default(),
        without_gpus: stage.without_gpus,
        constraints: constraints(stage),
        prefer: Constraint::all(labels(&stage.prefer)),
        gang: stage.gang,
        speculative: stage.speculative,
        tasks_per_node: stage.tasks_per_node,
        time_limit: stage.time_limit_ms,
        estimate: stage.estimate_ms,
        retries: stage.retries,
        requeue_on: RequeueOn { preempt, lost, timeout },
        role: match (stage.master, stage.container_priority) {
            (Some(master), _) => Role::Master { keeps_containers: master.keep_containers },
            (None, Some(priority)) => Role::Containers { priority },
            (None, None) => Role::Plain,
        },
    }
}

pub(crate) fn labels(labels: &BTreeMap<String, String>) -> Labels {
    labels.iter().map(|(key, value)| (key.as_str().into(), value.as_str().into())).collect()
}

pub fn resources(amounts: &proto::Resources) -> Resources {
    let other = amounts.other.iter().filter(|(_, amount)| **amount > 0);
    Resources {
        cpu_millis: amounts.cpu_millis,
        memory_mib: amounts.memory_mib,
        gpu_millis: amounts.gpu_millis,
        gpu_memory_mib: amounts.gpu_memory_mib,
        gpu_model: amounts.gpu_model.as_deref().map(Into::into),
        other: other.map(|(name, amount)| (name.as_str().into(), *amount)).collect(),
    }
}

pub(crate) fn resources_to_proto(amounts: &Resources) -> proto::Resources {
    proto::Resources {
        cpu_millis: amounts.cpu_millis,
        memory_mib: amounts.memory_mib,
        gpu_millis: amounts.gpu_millis,
        gpu_memory_mib: amounts.gpu_memory_mib,
        gpu_model: amounts.gpu_model.as_deref().map(Into::into),
        other: amounts.other.iter().map(|(name, amount)| (name.to_string(), *amount)).collect(),
    }
}

pub fn node(node: &proto::NodeSpec) -> NodeSpec {
    let gpu = |gpu: &proto::Gpu| Gpu {
        id: gpu.id.as_str().into(),
        model: gpu.model.as_str().into(),
        memory_mib: gpu.memory_mib,
        is_slice: gpu.is_slice,
        fault: gpu.fault.as_deref().map(Into::into),
        links: gpu.links.as_slice().into(),
    };
    let sound = node.gpus.iter().filter(|gpu| gpu.fault.is_none()).count() as u64;
    let capacity = node.capacity.as_ref().map(resources).unwrap_or_default();
    NodeSpec {
        name: node.name.as_str().into(),
        rack: node.rack.as_str().into(),
        labels: labels(&node.labels),
        capacity: Resources { gpu_millis: sound * WHOLE_GPU, ..capacity },
        gpus: node.gpus.iter().map(gpu).collect(),
        users: match &node.users {
            None => Users::All,
            Some(node_spec::Users::AllButUser(user)) => Users::AllBut(user.as_str().into()),
            Some(node_spec::Users::OnlyUser(user)) => Users::Only(user.as_str().into()),
        },
    }
}
