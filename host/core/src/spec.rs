//! What a submitter asks for, and the checks that it must pass before it changes anything.

use std::{collections::HashMap, fmt, sync::Arc};

use crate::{
    GPU_MODEL, Instant, JobId, Labels, Limit, Millis, Name, Resources, Role, WHOLE_GPU, limits,
    units,
};

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Owner {
    pub user: Name,
    pub groups: Vec<Name>,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct JobSpec {
    pub owner: Arc<Owner>,
    pub queue: Name,
    /// Higher runs first.
    pub priority: i32,
    pub deadline: Option<Instant>,
    /// The job is to run only if its deadline can be promised.
    pub hard: bool,
    pub labels: Labels,
    /// Unfinished jobs that must succeed first.
    pub after: Vec<JobId>,
    /// Those that must end in any way, and those that must end without succeeding.
    pub after_any: Vec<JobId>,
    pub after_failed: Vec<JobId>,
    pub not_before: Option<Instant>,
    pub is_held: bool,
    pub stages: Vec<StageSpec>,
}

/// Identical tasks.
#[derive(Debug, Clone, PartialEq)]
pub struct StageSpec {
    pub name: Name,
    /// Positions of the stages that must succeed first.
    pub after: Box<[u32]>,
    pub tasks: u32,
    pub each: Resources,
    /// It gets no GPU even where its queue gives some by default.
    pub without_gpus: bool,
    pub constraints: Box<[Constraint]>,
    /// Nodes that meet these are tried first, and then the others in their racks.
    pub prefer: Box<[Constraint]>,
    /// The tasks start together, and fail or run again together.
    pub gang: bool,
    /// Exactly this many on each node for a gang; at most this many otherwise.
    pub tasks_per_node: Option<u32>,
    pub time_limit: Option<Millis>,
    pub estimate: Option<Millis>,
    pub retries: u32,
    pub requeue_on: RequeueOn,
    /// A task may run twice at once.
    pub speculative: bool,
    pub role: Role,
    /// Apart, since few stages have any and a million may wait.
    pub pacing: Option<Box<Pacing>>,
}

/// How a stage's tasks are spaced out and stopped.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Pacing {
    /// The most that run at once.
    pub at_once: Option<u32>,
    /// Before an attempt that uses up a retry.
    pub retry_delay: Millis,
    /// The time between TERM and KILL, if that is not the host's usual one.
    pub grace: Option<Millis>,
    /// How long before its time limit, or a preemption, a task is warned.
    pub warning: Option<Millis>,
}

/// How a job that another waits for must end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Condition {
    Success,
    Failure,
    Any,
}

impl Default for StageSpec {
    fn default() -> Self {
        Self {
            name: Name::default(),
            after: Box::default(),
            tasks: 1,
            each: Resources::cpus(1),
            without_gpus: false,
            constraints: Box::default(),
            prefer: Box::default(),
            gang: false,
            tasks_per_node: None,
            time_limit: None,
            estimate: None,
            retries: 0,
            requeue_on: RequeueOn::default(),
            speculative: false,
            role: Role::Plain,
            pacing: None,
        }
    }
}

/// Endings after which a task runs again without using up a retry.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct RequeueOn {
    pub preempt: bool,
    pub lost: bool,
    pub timeout: bool,
}

/// One of those endings, as users write it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize, strum::EnumString)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Requeue {
    Preempt,
    Lost,
    Timeout,
}

impl FromIterator<Requeue> for RequeueOn {
    fn from_iter<I: IntoIterator<Item = Requeue>>(endings: I) -> Self {
        let endings = Vec::from_iter(endings);
        let [preempt, lost, timeout] =
            [Requeue::Preempt, Requeue::Lost, Requeue::Timeout].map(|e| endings.contains(&e));
        Self { preempt, lost, timeout }
    }
}

/// A node's label must have one of the values. The keys `node` and `rack` match those.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Constraint {
    pub key: Name,
    /// Alternatives, joined by `|`.
    pub values: Name,
}

impl Constraint {
    pub fn all(pairs: Labels) -> Box<[Self]> {
        pairs.into_iter().map(|(key, values)| Self { key, values }).collect()
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.key {
            crate::node::ONE_OF => {
                write!(f, "a name or rack among those asked for ({})", self.values)
            }
            crate::node::NONE_OF => {
                write!(f, "a name and rack off the blacklist ({})", self.values)
            }
            key => write!(f, "{key}={}", self.values),
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum SpecError {
    #[error("{what}: {value} is outside the allowed range, {min} to {max}")]
    OutOfRange { what: &'static str, value: String, min: String, max: String },
    #[error("{0} GPUs is neither a share of one GPU nor a whole number of them")]
    SplitGpus(String),
    #[error("a gang of {tasks} tasks cannot have exactly {per_node} on each node")]
    UnevenGang { tasks: u32, per_node: u32 },
    #[error("a gang cannot be speculative, since its tasks run only together")]
    SpeculativeGang,
    #[error("a master is one task in a job's only stage, and cannot be --hard or --speculative")]
    Master,
    #[error("--hard needs a deadline, and a time limit for every stage")]
    Unbounded,
    #[error("a job with --hard cannot {0}, since all of its tasks have booked their times")]
    Booked(&'static str),
    #[error("all of a gang runs at once, so it can have no limit on that")]
    LimitedGang,
    #[error(
        "the warning would come before the task had started; give it a shorter lead than the time limit"
    )]
    EarlyWarning,
    #[error("job {0} cannot both succeed and fail")]
    Contradiction(JobId),
    #[error("stages wait for each other in a cycle: {0}")]
    Cycle(String),
    #[error("it waits for stage number {0}, which does not exist")]
    UnknownStage(u32),
    #[error("each of several stages needs a name")]
    UnnamedStage,
    #[error("two stages are named {0:?}")]
    SameName(String),
    #[error("stage {stage:?} waits for {name:?}, which is no stage")]
    UnknownName { stage: String, name: String },
    #[error("there is no job {0} to wait for")]
    UnknownParent(JobId),
    #[error("{0}; submit it when some have started")]
    QueueFull(Box<Limit>),
    #[error("stage {stage:?}: {cause}")]
    InStage { stage: Name, cause: Box<SpecError> },
}

impl SpecError {
    /// Checks a quantity against its limits, which `show` prints.
    pub fn range(
        what: &'static str,
        value: u64,
        (min, max): (u64, u64),
        show: fn(u64) -> String,
    ) -> Result<(), Self> {
        if (min..=max).contains(&value) {
            return Ok(());
        }
        Err(Self::OutOfRange { what, value: show(value), min: show(min), max: show(max) })
    }

    pub fn count(what: &'static str, value: usize, min: usize, max: usize) -> Result<(), Self> {
        Self::range(what, value as u64, (min as u64, max as u64), |n| n.to_string())
    }
}

pub(crate) fn check_pairs<'a>(
    what: &'static str,
    mut pairs: impl ExactSizeIterator<Item = (&'a str, &'a str)>,
) -> Result<(), SpecError> {
    SpecError::count(what, pairs.len(), 0, limits::ENTRIES)?;
    pairs.try_for_each(|(key, value)| {
        SpecError::count("length of a key", key.len(), 1, limits::TEXT)?;
        SpecError::count("length of a value", value.len(), 0, limits::TEXT)
    })
}

pub(crate) fn check_resources(amounts: &Resources) -> Result<(), SpecError> {
    let cpus = (limits::MIN_CPU_MILLIS, limits::CPUS * 1_000);
    SpecError::range("CPUs", amounts.cpu_millis, cpus, units::thousandths)?;
    SpecError::range("memory", amounts.memory_mib, (0, limits::MEMORY_MIB), units::size)?;
    let gpus = amounts.gpu_millis;
    SpecError::range("GPUs", gpus, (0, limits::GPUS * WHOLE_GPU), units::thousandths)?;
    if gpus > WHOLE_GPU && !gpus.is_multiple_of(WHOLE_GPU) {
        return Err(SpecError::SplitGpus(units::thousandths(gpus)));
    }
    check_pairs("named resources", amounts.other.iter().map(|(name, _)| (&**name, "")))?;
    amounts.other.iter().try_for_each(|(_, amount)| {
        SpecError::range("a named resource", *amount, (0, limits::NAMED_AMOUNT), |n| n.to_string())
    })
}

/// From each stage's name and the names that it waits for, makes each [`StageSpec::after`].
pub fn link_stages<'a>(
    stages: impl Iterator<Item = (&'a str, &'a [String])> + Clone,
) -> Result<Vec<Box<[u32]>>, SpecError> {
    let mut positions = HashMap::new();
    for (position, (name, _)) in (0..).zip(stages.clone()) {
        if name.is_empty() {
            return Err(SpecError::UnnamedStage);
        }
        if positions.insert(name, position).is_some() {
            return Err(SpecError::SameName(name.into()));
        }
    }
    let link = |(stage, after): (&str, &[String])| {
        let unknown =
            |name: &String| SpecError::UnknownName { stage: stage.into(), name: name.clone() };
        after
            .iter()
            .map(|name| positions.get(&**name).copied().ok_or_else(|| unknown(name)))
            .collect()
    };
    stages.map(link).collect()
}

impl JobSpec {
    /// A job that is named twice comes last with the stricter condition.
    pub fn parents(&self) -> impl Iterator<Item = (JobId, Condition)> {
        let lists = [
            (&self.after_any, Condition::Any),
            (&self.after_failed, Condition::Failure),
            (&self.after, Condition::Success),
        ];
        lists.into_iter().flat_map(|(ids, condition)| ids.iter().map(move |&id| (id, condition)))
    }

    pub fn check(&self) -> Result<(), SpecError> {
        SpecError::count("stages", self.stages.len(), 1, limits::STAGES)?;
        SpecError::count("jobs to wait for", self.parents().count(), 0, limits::DEPENDENCIES)?;
        let failing = std::collections::BTreeSet::from_iter(&self.after_failed);
        if let Some(&parent) = self.after.iter().find(|parent| failing.contains(parent)) {
            return Err(SpecError::Contradiction(parent));
        }
        check_pairs("labels", self.labels.iter().map(|(key, value)| (&**key, &**value)))?;
        for stage in &self.stages {
            stage.check(self.stages.len()).map_err(|cause| match self.stages.len() {
                1 => cause,
                _ => SpecError::InStage { stage: stage.name.clone(), cause: cause.into() },
            })?;
        }
        let is_application = self.stages[0].role.is_master();
        let is_misplaced = |(position, stage): (usize, &StageSpec)| match stage.role {
            Role::Plain => is_application,
            Role::Master { .. } => {
                position > 0 || stage.tasks > 1 || stage.speculative || self.hard
            }
            Role::Containers { .. } => !is_application,
        };
        if self.stages.iter().enumerate().any(is_misplaced) {
            return Err(SpecError::Master);
        }
        if self.hard {
            if self.deadline.is_none() || self.stages.iter().any(|s| s.time_limit.is_none()) {
                return Err(SpecError::Unbounded);
            }
            let is_paced =
                |p: Pacing| p.at_once.is_some() || p.retry_delay > 0 || p.grace.is_some();
            if self.stages.iter().map(StageSpec::pacing).any(is_paced) {
                return Err(SpecError::Booked(
                    "have a grace, a retry delay or a limit on tasks at once",
                ));
            }
            if self.is_held
                || self.not_before.is_some()
                || self.parents().count() > self.after.len()
            {
                return Err(SpecError::Booked(
                    "be held, be put off, or wait for anything but a success",
                ));
            }
            let tasks = self.stages.iter().map(|stage| stage.tasks as usize).sum();
            SpecError::count("tasks with --hard", tasks, 1, limits::TASKS_WITH_HARD_DEADLINE)?;
        }
        if self.stages.iter().all(|stage| stage.after.is_empty()) {
            Ok(())
        } else {
            self.stage_order().map(drop)
        }
    }

    /// The stages' positions, each after those that it waits for.
    pub fn stage_order(&self) -> Result<Vec<usize>, SpecError> {
        order_of(&Vec::from_iter(&self.stages))
    }
}

/// The search keeps a stack of its own, because chains can be very deep.
pub(crate) fn order_of(stages: &[&StageSpec]) -> Result<Vec<usize>, SpecError> {
    let (mut order, mut is_listed) = (Vec::new(), vec![false; stages.len()]);
    let mut on_path = vec![false; stages.len()];
    let mut unvisited: Vec<_> = stages.iter().map(|stage| stage.after.iter()).collect();
    for root in 0..stages.len() {
        let mut path = vec![root];
        while let Some(&stage) = path.last() {
            on_path[stage] = true;
            match unvisited[stage].next().map(|&next| next as usize) {
                Some(next) if on_path[next] => {
                    let cycle = path.iter().skip_while(|&&s| s != next).chain([&next]);
                    let names: Vec<_> = cycle.map(|&s| &*stages[s].name).take(20).collect();
                    return Err(SpecError::Cycle(names.join(" after ")));
                }
                Some(next) => path.push(next),
                None => {
                    on_path[stage] = false;
                    path.pop();
                    if !std::mem::replace(&mut is_listed[stage], true) {
                        order.push(stage);
                    }
                }
            }
        }
    }
    Ok(order)
}

impl StageSpec {
    pub fn pacing(&self) -> Pacing {
        self.pacing.as_deref().copied().unwrap_or_default()
    }

    fn check_pacing(&self) -> Result<(), SpecError> {
        let Pacing { at_once, retry_delay, grace, warning } = self.pacing();
        SpecError::count(
            "tasks at once",
            at_once.unwrap_or(1) as usize,
            1,
            limits::TASKS_IN_STAGE as usize,
        )?;
        for (what, time) in
            [("retry delay", Some(retry_delay)), ("grace", grace), ("warning", warning)]
        {
            SpecError::range(what, time.unwrap_or(0), (0, limits::DURATION), units::duration)?;
        }
        match () {
            () if self.gang && at_once.is_some() => Err(SpecError::LimitedGang),
            () if warning.zip(self.time_limit).is_some_and(|(lead, limit)| lead >= limit) => {
                Err(SpecError::EarlyWarning)
            }
            () => Ok(()),
        }
    }

    /// How many tasks must start together.
    pub fn members(&self) -> u32 {
        if self.gang { self.tasks } else { 1 }
    }

    /// Its constraints, with the one that its model of GPU implies.
    pub(crate) fn node_constraints(&self) -> impl Iterator<Item = Constraint> {
        let model =
            self.each.gpu_model.clone().map(|values| Constraint { key: GPU_MODEL.into(), values });
        self.constraints.iter().cloned().chain(model)
    }

    pub(crate) fn check(&self, stages: usize) -> Result<(), SpecError> {
        SpecError::count("length of a stage's name", self.name.len(), 0, limits::TEXT)?;
        let most = if self.gang { limits::TASKS_IN_GANG } else { limits::TASKS_IN_STAGE } as usize;
        SpecError::count(
            "tasks",
            self.tasks as usize,
            usize::from(!self.role.is_containers()),
            most,
        )?;
        SpecError::count("retries", self.retries as usize, 0, limits::ATTEMPTS as usize - 1)?;
        SpecError::count("stages to wait for", self.after.len(), 0, limits::DEPENDENCIES)?;
        check_resources(&self.each)?;
        let Resources { gpu_memory_mib, gpu_model, .. } = &self.each;
        SpecError::range("GPU memory", *gpu_memory_mib, (0, limits::MEMORY_MIB), units::size)?;
        let length = gpu_model.as_ref().map_or(1, |model| model.len());
        SpecError::count("length of the GPU model", length, 1, limits::TEXT)?;
        for (what, list) in [("constraints", &self.constraints), ("preferences", &self.prefer)] {
            check_pairs(what, list.iter().map(|c| (&*c.key, &*c.values)))?;
        }
        for (what, time) in [("time limit", self.time_limit), ("estimate", self.estimate)] {
            SpecError::range(what, time.unwrap_or(1), (1, limits::DURATION), units::duration)?;
        }
        self.check_pacing()?;
        if self.gang && self.speculative {
            return Err(SpecError::SpeculativeGang);
        }
        if let Some(per_node) = self.tasks_per_node {
            SpecError::count("tasks per node", per_node as usize, 1, most)?;
            if self.gang && !self.tasks.is_multiple_of(per_node) {
                return Err(SpecError::UnevenGang { tasks: self.tasks, per_node });
            }
        }
        match self.after.iter().find(|&&stage| stage as usize >= stages) {
            Some(&stage) => Err(SpecError::UnknownStage(stage)),
            None => Ok(()),
        }
    }
}
