//! Heddle's own workload format, in TOML. `docs/simulation.md` describes it.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use heddle_core::{
    Constraint, JobId, JobSpec, Labels, Millis, Name, NodeSpec, Owner, QueueFile, QueueTable,
    QueueTree, Requeue, RequeueOn, Resources, RuleTable, SpecError, StageSpec, WHOLE_GPU,
    link_stages,
    units::{
        self, field,
        field::{Scalar, Words},
    },
};
use serde::{Deserialize, Deserializer, de::Error};
use toml::Spanned;

use super::{Options, ReadError, at_line};
use crate::{Job, Machines, Model, Node, Outage, Work, Workload};

const MOST_NODES: usize = 1_000_000;
const MOST_STAGES: usize = 10_000_000;
const MOST_TASKS: u64 = 100_000_000;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct File {
    #[serde(deserialize_with = "field::duration")]
    restart_cost: Millis,
    shuffle_nodes: bool,
    restart_policy: Vec<Restart>,
    stragglers: Option<Spanned<Stragglers>>,
    failures: Option<Spanned<Failures>>,
    node: Vec<Spanned<NodeTable>>,
    outage: Vec<Spanned<OutageTable>>,
    queue: Vec<QueueTable>,
    rule: Vec<RuleTable>,
    job: Vec<Spanned<JobTable>>,
}

#[derive(Deserialize)]
struct Restart(#[serde(deserialize_with = "field::duration")] Millis);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Stragglers {
    chance: f64,
    slowdown: f64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Failures {
    #[serde(deserialize_with = "field::duration")]
    every: Millis,
    #[serde(deserialize_with = "field::duration")]
    lasts: Millis,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct NodeTable {
    name: Option<String>,
    count: Option<usize>,
    #[serde(deserialize_with = "field::cpus")]
    cpus: u64,
    #[serde(deserialize_with = "field::mib")]
    memory: u64,
    gpus: u16,
    resources: BTreeMap<Name, u64>,
    rack: Name,
    labels: BTreeMap<Name, Scalar>,
    speed: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct OutageTable {
    node: Name,
    #[serde(deserialize_with = "field::duration")]
    at: Millis,
    #[serde(deserialize_with = "field::duration")]
    lasts: Millis,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct JobTable {
    name: Option<String>,
    user: Option<Name>,
    groups: Vec<Name>,
    queue: Option<Name>,
    priority: i32,
    labels: BTreeMap<Name, Scalar>,
    #[serde(deserialize_with = "field::duration")]
    submit: Millis,
    #[serde(deserialize_with = "field::duration")]
    deadline: Option<Millis>,
    hard: bool,
    #[serde(rename = "cancel-after", deserialize_with = "field::duration")]
    cancel_after: Option<Millis>,
    after: Words,
    count: Option<usize>,
    #[serde(deserialize_with = "field::duration")]
    every: Millis,
    stage: Vec<StageTable>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
struct StageTable {
    name: Option<String>,
    after: Words,
    #[serde(deserialize_with = "work")]
    duration: Option<Work>,
    tasks: Option<u32>,
    #[serde(deserialize_with = "field::cpus")]
    cpus: u64,
    #[serde(deserialize_with = "field::mib")]
    memory: u64,
    #[serde(deserialize_with = "field::gpus")]
    gpus: Option<u64>,
    gpu_model: Option<Name>,
    resources: BTreeMap<Name, u64>,
    constraints: BTreeMap<Name, Scalar>,
    prefer: BTreeMap<Name, Scalar>,
    gang: bool,
    tasks_per_node: Option<u32>,
    #[serde(deserialize_with = "field::duration")]
    time_limit: Option<Millis>,
    #[serde(deserialize_with = "field::duration")]
    estimate: Option<Millis>,
    retries: u32,
    requeue_on: Vec<Requeue>,
    speculative: bool,
    phases: Option<Vec<f64>>,
}

/// `"5m"`, `"4m..6m"`, or a list with a time for each task.
fn work<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Work>, D::Error> {
    let time = |text: &str| units::parse_duration(text).map_err(D::Error::custom);
    let work = match Words::deserialize(from)? {
        Words::One(text) => {
            match String::from(text).split("..").map(time).collect::<Result<Vec<_>, _>>()?[..] {
                [only] => Work::Fixed(only),
                [low, high] if low <= high => Work::Between(low, high),
                _ => return Err(D::Error::custom("write a range from low to high, as in 4m..6m")),
            }
        }
        list => {
            Work::Each(list.into_list().iter().map(|text| time(text)).collect::<Result<_, _>>()?)
        }
    };
    Ok(Some(work))
}

fn labels(table: BTreeMap<Name, Scalar>) -> Labels {
    table.into_iter().map(|(key, value)| (key, String::from(value).into())).collect()
}

/// With a `count`, each copy's name ends in its number.
fn copy_names(name: &str, count: Option<usize>) -> impl Iterator<Item = Name> {
    (1..=count.unwrap_or(1))
        .map(move |n| count.map_or_else(|| name.into(), |_| format!("{name}-{n}").into()))
}

/// Finds the lines of positions in the text.
struct Lines(Vec<usize>);

impl Lines {
    fn new(text: &str) -> Self {
        Self(text.match_indices('\n').map(|(at, _)| at).collect())
    }

    /// Reads a table, and gives any error the table's line.
    fn read<T, U>(
        &self,
        table: Spanned<T>,
        read: impl FnOnce(T, usize) -> Result<U, String>,
    ) -> Result<U, ReadError> {
        let line = 1 + self.0.partition_point(|&end| end < table.span().start);
        read(table.into_inner(), line).map_err(at_line(line))
    }
}

fn machines(file: &mut File, lines: &Lines) -> Result<Machines, ReadError> {
    let (mut machines, mut positions) = (Machines::default(), HashMap::new());
    for (number, table) in (1..).zip(std::mem::take(&mut file.node)) {
        lines.read(table, |table, _| {
            let speed = table.speed.unwrap_or(1.0);
            if !(0.001..=1_000.0).contains(&speed) {
                return Err("a node's speed must be from 0.001 to 1000".into());
            }
            let total = machines.nodes.len().saturating_add(table.count.unwrap_or(1));
            SpecError::count("nodes", total, 0, MOST_NODES).map_err(|cause| cause.to_string())?;
            let capacity = Resources {
                cpu_millis: table.cpus,
                memory_mib: table.memory,
                gpu_millis: u64::from(table.gpus) * WHOLE_GPU,
                other: table.resources.into_iter().collect(),
                ..Resources::default()
            };
            let spec = NodeSpec {
                rack: table.rack,
                labels: labels(table.labels),
                capacity,
                ..NodeSpec::default()
            };
            for name in copy_names(&table.name.unwrap_or(format!("node{number}")), table.count) {
                if positions.insert(name.clone(), machines.nodes.len()).is_some() {
                    return Err(format!("two nodes are named {name:?}"));
                }
                let spec = NodeSpec { name, ..spec.clone() };
                spec.check().map_err(|cause| cause.to_string())?;
                machines.nodes.push(Node { spec, speed });
            }
            Ok(())
        })?;
    }
    if machines.nodes.is_empty() {
        return Err(ReadError::Content("it has no [[node]]".into()));
    }
    for table in std::mem::take(&mut file.outage) {
        machines.outages.push(lines.read(table, |OutageTable { node, at, lasts }, _| {
            let node = *positions.get(&node).ok_or_else(|| format!("there is no node {node:?}"))?;
            Ok(Outage { node, at, lasts: lasts.max(1) })
        })?);
    }
    Ok(machines)
}

fn phases(table: &StageTable) -> Result<Vec<f64>, String> {
    let phases = table.phases.clone().unwrap_or(vec![1.0; table.speculative.into()]);
    match phases.len() <= 100 && phases.iter().all(|part| (1e-6..=1e9).contains(part)) {
        true => Ok(phases),
        false => Err("`phases` takes up to 100 numbers above 0, as in [8, 1, 1]".into()),
    }
}

fn stages(tables: Vec<StageTable>) -> Result<(Vec<StageSpec>, Vec<Work>), String> {
    let only = (tables.len() == 1).then(|| "main".to_owned());
    let names = tables.iter().map(|t| {
        (t.name.clone().or(only.clone()).unwrap_or_default(), t.after.clone().into_list())
    });
    let names: Vec<_> = names.collect();
    let links = link_stages(names.iter().map(|(name, after)| (&**name, &**after)))
        .map_err(|e| e.to_string())?;
    let convert = |((table, (name, _)), after): ((StageTable, (String, _)), _)| {
        let work = table.duration.ok_or_else(|| format!("stage {name:?} has no duration"))?;
        let listed = if let Work::Each(times) = &work { Some(times.len() as u32) } else { None };
        let tasks = table.tasks.or(listed).unwrap_or(1);
        if listed.is_some_and(|listed| listed != tasks) {
            return Err(format!(
                "stage {name:?} must list a duration for each of its {tasks} tasks"
            ));
        }
        let other = table.resources.into_iter().filter(|(_, amount)| *amount > 0).collect();
        let spec = StageSpec {
            role: heddle_core::Role::Plain,
            pacing: None,
            name: name.into(),
            after,
            tasks,
            each: Resources {
                cpu_millis: table.cpus,
                memory_mib: table.memory,
                gpu_millis: table.gpus.unwrap_or(0),
                gpu_memory_mib: 0,
                gpu_model: table.gpu_model,
                other,
            },
            without_gpus: table.gpus == Some(0),
            constraints: Constraint::all(labels(table.constraints)),
            prefer: Constraint::all(labels(table.prefer)),
            gang: table.gang,
            speculative: table.speculative,
            tasks_per_node: table.tasks_per_node,
            time_limit: table.time_limit,
            estimate: table.estimate,
            retries: table.retries,
            requeue_on: RequeueOn::from_iter(table.requeue_on),
        };
        Ok((spec, work))
    };
    tables.into_iter().zip(names).zip(links).map(convert).collect()
}

#[derive(Default)]
struct Jobs {
    list: Vec<Job>,
    ids: HashMap<Name, JobId>,
    cancellations: BTreeMap<Name, Millis>,
    stages: usize,
    tasks: u64,
}

impl Jobs {
    fn add(&mut self, table: JobTable, queues: &QueueTree, line: usize) -> Result<(), String> {
        let phases: Vec<_> = table.stage.iter().map(phases).collect::<Result<_, _>>()?;
        let (stages, work) = stages(table.stage)?;
        let parent = |name: String| match self.ids.get(&*name) {
            Some(&id) if self.list[id.0 as usize - 1].submit <= table.submit => Ok(id),
            _ => Err(format!(
                "it waits for {name:?}, and no job above it with that name is submitted by then; copies are named as in \"{name}-1\""
            )),
        };
        let mut spec = JobSpec {
            owner: Arc::new(Owner {
                user: table.user.unwrap_or("user".into()),
                groups: table.groups,
            }),
            queue: table.queue.unwrap_or_default(),
            priority: table.priority,
            deadline: table.deadline,
            hard: table.hard,
            labels: labels(table.labels),
            after: table.after.into_list().into_iter().map(parent).collect::<Result<_, _>>()?,
            stages,
            ..Default::default()
        };
        queues.admit(&mut spec).map_err(|cause| cause.to_string())?;
        let copies = table.count.unwrap_or(1);
        self.stages = self.stages.saturating_add(copies.saturating_mul(spec.stages.len()));
        let tasks: u64 = spec.stages.iter().map(|stage| u64::from(stage.tasks)).sum();
        self.tasks = self.tasks.saturating_add(tasks.saturating_mul(copies as u64));
        spec.check()
            .and(SpecError::count("stages in the workload", self.stages, 0, MOST_STAGES))
            .and(SpecError::range("tasks in the workload", self.tasks, (0, MOST_TASKS), |n| {
                n.to_string()
            }))
            .map_err(|cause| cause.to_string())?;
        let name = table.name.unwrap_or_else(|| format!("line{line}"));
        for (copy, name) in (0..).zip(copy_names(&name, table.count)) {
            if self.ids.insert(name.clone(), JobId(self.list.len() as u64 + 1)).is_some() {
                return Err(format!("two jobs are named {name:?}"));
            }
            self.cancellations.extend(table.cancel_after.map(|time| (name.clone(), time)));
            let submit = table.submit + copy * table.every;
            let spec =
                JobSpec { deadline: table.deadline.map(|time| submit + time), ..spec.clone() };
            self.list.push(Job {
                name,
                line,
                submit,
                spec,
                work: work.clone(),
                phases: phases.clone(),
            });
        }
        Ok(())
    }
}

fn model(file: &mut File, lines: &Lines) -> Result<Model, ReadError> {
    let stragglers = |Stragglers { chance, slowdown }, _| match (0.0..=1.0).contains(&chance)
        && (1.0..=1e3).contains(&slowdown)
    {
        true => Ok((chance, slowdown)),
        false => Err("the chance must be from 0 to 1, and the slowdown from 1 to 1000".into()),
    };
    let failures = |Failures { every, lasts }, _| match every.min(lasts) >= units::SECOND {
        true => Ok((every, lasts)),
        false => Err("`every` and `lasts` must each be at least 1s".into()),
    };
    Ok(Model {
        restart_cost: file.restart_cost,
        stragglers: file
            .stragglers
            .take()
            .map(|table| lines.read(table, stragglers))
            .transpose()?,
        failures: file.failures.take().map(|table| lines.read(table, failures)).transpose()?,
        deadlines: None,
        shuffle_nodes: file.shuffle_nodes,
    })
}

pub(super) fn read(text: &str, options: Options) -> Result<Workload, ReadError> {
    let given = options.machines;
    let (mut file, lines) = (toml::from_str::<File>(text)?, Lines::new(text));
    let drops_outages = given.is_some() && !file.outage.is_empty();
    let notes =
        drops_outages.then(|| "its outages belong to its own nodes, so they are left out".into());
    let machines = given.map_or_else(|| machines(&mut file, &lines), Ok)?;
    let (model, mut jobs) = (model(&mut file, &lines)?, Jobs::default());
    let own_queues = || QueueTree::new(QueueFile { queue: file.queue, rule: file.rule });
    let queues = options.queues.map_or_else(own_queues, Ok)?;
    for table in file.job {
        lines.read(table, |table, line| jobs.add(table, &queues, line))?;
    }
    Ok(Workload {
        machines,
        queues,
        model,
        jobs: jobs.list,
        cancellations: jobs.cancellations,
        restarts: file.restart_policy.iter().map(|restart| restart.0).collect(),
        notes: notes.into_iter().collect(),
        ..Workload::default()
    })
}

pub(super) fn read_machines(text: &str) -> Result<Machines, ReadError> {
    machines(&mut toml::from_str(text)?, &Lines::new(text))
}
