//! A checked tree, with each queue's inherited settings worked out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use rustc_hash::FxHashMap;

use super::{
    AmountText, QueueFile, QueueOrder, QueueTable,
    admit::{People, Rule},
    amount::{self, Portion, Portions, RESOURCES},
};
use crate::{
    Constraint, Labels, Millis, Name, SpecError, limits,
    spec::check_pairs,
    units::{
        self, MINUTE, UnitError,
        field::{Scalar, Words},
    },
};

pub const ROOT_QUEUE: &str = "root";
pub const DEFAULT_QUEUE: &str = "default";

const MOST_WEIGHT: f64 = 1e9;
/// Thirds are written as 33.33 or 33.34.
const PERCENT_SLACK: f64 = 0.05;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum QueueError {
    #[error("queue {0:?}: {1}")]
    Queue(String, String),
    #[error("queue {0:?}: the guarantees below it add up to {1}")]
    Overbooked(String, String),
    #[error("queue {0:?}: its guarantee of {1} is more than its maximum")]
    Crossed(String, &'static str),
    #[error("rule {0}: {1}")]
    Rule(usize, String),
    #[error(transparent)]
    Size(#[from] SpecError),
}

/// Limits on a queue with all that is below it, or on each user there.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Caps {
    pub(super) maximum: Portions,
    pub(super) running_jobs: Option<u32>,
    pub(super) waiting_jobs: Option<u32>,
}

/// What a queue passes on to those below it.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Inherited {
    pub(super) submitters: Arc<People>,
    pub(crate) closed: bool,
    pub(crate) nodes: Arc<[Constraint]>,
    pub(super) default_time_limit: Option<Millis>,
    pub(super) max_time_limit: Option<Millis>,
    pub(super) default_cpus: u64,
    pub(super) default_memory: u64,
    pub(super) default_gpus: u64,
    pub(super) default_gpu_memory: u64,
    pub(super) default_gpu_model: Option<Name>,
    pub(super) default_constraints: Arc<[Constraint]>,
    pub(super) default_cpus_per_gpu: Option<u64>,
    pub(super) default_memory_per_gpu: Option<u64>,
    pub(super) max_priority: i32,
    pub(super) hard_deadlines: Option<bool>,
    pub(super) order: Option<QueueOrder>,
    pub(super) master_percent: f64,
    pub(super) min_user_percent: f64,
    pub(super) user_weights: Arc<[(Name, f64)]>,
    pub(crate) preempt: bool,
    pub(crate) preemptible: bool,
    pub(crate) min_run_time: Millis,
    pub(crate) max_grace: Millis,
}

impl Default for Inherited {
    fn default() -> Self {
        Self {
            submitters: People::everyone().into(),
            closed: false,
            nodes: Arc::default(),
            default_time_limit: None,
            max_time_limit: None,
            default_cpus: 1_000,
            default_memory: 0,
            default_gpus: 0,
            default_gpu_memory: 0,
            default_gpu_model: None,
            default_constraints: Arc::default(),
            default_cpus_per_gpu: None,
            default_memory_per_gpu: None,
            max_priority: i32::MAX,
            hard_deadlines: None,
            order: None,
            master_percent: 10.0,
            min_user_percent: 100.0,
            user_weights: Arc::default(),
            preempt: false,
            preemptible: true,
            min_run_time: MINUTE,
            max_grace: 5 * MINUTE,
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct Queue {
    pub(crate) name: Name,
    pub(crate) parent: Option<usize>,
    pub(crate) children: Vec<usize>,
    /// It has left the file, and stays for as long as it has jobs.
    pub(crate) removed: bool,
    pub(crate) settings: Inherited,
    pub(super) guarantee: Portions,
    pub(super) weight: f64,
    pub(super) caps: Caps,
    pub(super) user_caps: Caps,
    pub(super) labels: Labels,
}

#[derive(Debug, Clone, PartialEq)]
pub struct QueueTree {
    file: QueueFile,
    removed: Vec<QueueTable>,
    /// The root is first, and each queue is followed by all that is below it.
    pub(crate) queues: Vec<Queue>,
    positions: FxHashMap<Name, usize>,
    pub(super) leaves_by_last_part: FxHashMap<Name, Vec<usize>>,
    pub(super) rules: Vec<Rule>,
}

impl Default for QueueTree {
    fn default() -> Self {
        Self::new(QueueFile::default()).unwrap_or_else(|_| unreachable!("an empty file is valid"))
    }
}

fn without_root(name: &str) -> &str {
    name.strip_prefix("root.").unwrap_or(name)
}

impl QueueTree {
    pub fn new(file: QueueFile) -> Result<Self, QueueError> {
        Self::with_removed(file, Vec::new())
    }

    /// Takes back what [`Self::file`] and [`Self::removed`] gave.
    pub fn with_removed(file: QueueFile, removed: Vec<QueueTable>) -> Result<Self, QueueError> {
        SpecError::count("queues", file.queue.len(), 0, limits::QUEUES)?;
        SpecError::count("rules", file.rule.len(), 0, limits::QUEUES)?;
        let mut tree = Self {
            file: QueueFile::default(),
            removed: Vec::new(),
            queues: Vec::new(),
            positions: FxHashMap::default(),
            leaves_by_last_part: FxHashMap::default(),
            rules: Vec::new(),
        };
        let mut tables = complete(&file);
        let stated = tables.len();
        tables.extend(removed.iter().cloned());
        let mut tables: Vec<_> = tables.iter().enumerate().collect();
        tables.sort_by_cached_key(|(_, table)| match without_root(&table.name) {
            ROOT_QUEUE => Vec::new(),
            name => name.split('.').collect(),
        });
        for (number, table) in tables {
            let added = tree.add(table, number >= stated);
            added.map_err(|cause| QueueError::Queue(table.name.clone(), cause))?;
        }
        for (position, queue) in tree.queues.iter().enumerate() {
            tree.check_guarantees(queue)?;
            if let Some((_, last)) = queue.name.rsplit_once('.').filter(|_| tree.is_leaf(position))
            {
                tree.leaves_by_last_part.entry(last.into()).or_default().push(position);
            }
        }
        for (number, table) in (1..).zip(&file.rule) {
            let rule = Rule::new(table, &tree).map_err(|cause| QueueError::Rule(number, cause))?;
            tree.rules.push(rule);
        }
        Ok(Self { file, removed, ..tree })
    }

    pub fn file(&self) -> &QueueFile {
        &self.file
    }

    /// The queues that stay only for their jobs.
    pub fn removed(&self) -> &[QueueTable] {
        &self.removed
    }

    /// This tree, plus those queues of `old` that it lacks and that are `in_use`.
    pub(crate) fn keeping(
        self,
        old: &Self,
        in_use: impl Fn(usize) -> bool,
    ) -> Result<Self, QueueError> {
        let is_kept = |table: &QueueTable| {
            self.position(&table.name).is_none() && old.position(&table.name).is_some_and(&in_use)
        };
        let tables = complete(&old.file).into_iter().chain(old.removed.iter().cloned());
        // The new file may have given its guarantee to others, and lowered the limit on its default.
        let bare = |table| QueueTable { guarantee: None, default_time_limit: None, ..table };
        let kept = tables.filter(is_kept).map(bare);
        match kept.collect::<Vec<_>>() {
            kept if kept.is_empty() => Ok(self),
            kept => Self::with_removed(self.file, kept),
        }
    }

    pub(crate) fn position(&self, name: &str) -> Option<usize> {
        self.positions.get(without_root(name)).copied()
    }

    /// The queue, then its ancestors.
    pub(crate) fn path(&self, queue: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(queue), |&queue| self.queues[queue].parent)
    }

    /// Only such a queue takes new jobs.
    pub(super) fn is_leaf(&self, queue: usize) -> bool {
        let queue = &self.queues[queue];
        !queue.removed && queue.children.iter().all(|&child| self.queues[child].removed)
    }

    fn add(&mut self, table: &QueueTable, removed: bool) -> Result<(), String> {
        let name = without_root(&table.name);
        check_name(name)?;
        if self.position(name).is_some() {
            return Err("it is there twice".into());
        }
        let above = name.rsplit_once('.').map_or(ROOT_QUEUE, |(above, _)| above);
        let parent = self.position(above);
        let inherited = match parent {
            Some(parent) => self.queues[parent].settings.clone(),
            None if name != ROOT_QUEUE => return Err(format!("there is no queue {above:?}")),
            None if table.guarantee.is_some() || table.weight.is_some() => {
                return Err("the root is the whole cluster, and has no guarantee or weight".into());
            }
            None => Inherited::default(),
        };
        let portions = |key: &str, text: &Option<AmountText>| {
            let portions = text.as_ref().map(amount::portions).transpose();
            let portions = portions.map_err(|cause| format!("{key}: {cause}"))?.unwrap_or_default();
            // A multiple of the guarantee that it has lost would strand its jobs.
            let stands = |portion: &Portion| !(removed && matches!(portion, Portion::Times(_)));
            Ok::<_, String>(portions.map(|portion| portion.filter(stands)))
        };
        let labels = table.labels.iter().flatten();
        let labels: Labels =
            labels.map(|(k, v)| (k.as_str().into(), String::from(v.clone()).into())).collect();
        check_pairs("labels", labels.iter().map(|(k, v)| (&**k, &**v)))
            .map_err(|e| e.to_string())?;
        let queue = Queue {
            name: name.into(),
            parent,
            children: Vec::new(),
            removed,
            settings: inherited.under(table)?,
            guarantee: portions("guarantee", &table.guarantee)?,
            weight: within("weight", table.weight.unwrap_or(1.0), 0.0, MOST_WEIGHT)?,
            caps: Caps {
                maximum: portions("maximum", &table.maximum)?,
                running_jobs: table.max_running_jobs,
                waiting_jobs: table.max_waiting_jobs,
            },
            user_caps: Caps {
                maximum: portions("user-maximum", &table.user_maximum)?,
                running_jobs: table.user_max_running_jobs,
                waiting_jobs: table.user_max_waiting_jobs,
            },
            labels,
        };
        let position = self.queues.len();
        parent.into_iter().for_each(|parent| self.queues[parent].children.push(position));
        self.positions.insert(queue.name.clone(), position);
        self.queues.push(queue);
        Ok(())
    }

    /// Finds what is wrong on a cluster of any size.
    fn check_guarantees(&self, queue: &Queue) -> Result<(), QueueError> {
        let own_name = || queue.name.to_string();
        for (resource, name) in RESOURCES.iter().enumerate() {
            let (mut percent, mut absolute) = (0.0, 0);
            for &child in &queue.children {
                match self.queues[child].guarantee[resource] {
                    Some(Portion::Percent(part)) => percent += part,
                    Some(Portion::Absolute(part)) => absolute += part,
                    _ => {}
                }
            }
            if percent > 100.0 + PERCENT_SLACK {
                return Err(QueueError::Overbooked(
                    own_name(),
                    format!("{percent:.2}% of its {name}"),
                ));
            }
            let (own, most) = (queue.guarantee[resource], queue.caps.maximum[resource]);
            if let Some(Portion::Absolute(whole)) = own.or(most).filter(|_| !queue.removed)
                && absolute > whole
            {
                let [parts, whole] = [absolute, whole].map(|n| amount::show(resource, n));
                return Err(QueueError::Overbooked(
                    own_name(),
                    format!("{parts}, and it has {whole}"),
                ));
            }
            let is_top = queue.parent.is_some_and(|parent| self.queues[parent].parent.is_none());
            let is_crossed = match (own, most) {
                (Some(Portion::Times(_)), _) => {
                    return Err(QueueError::Queue(own_name(), "a guarantee is no multiple".into()));
                }
                (Some(Portion::Absolute(own)), Some(Portion::Absolute(most))) => own > most,
                // Further down, the two are shares of different wholes.
                (Some(Portion::Percent(own)), Some(Portion::Percent(most))) => is_top && own > most,
                (_, Some(Portion::Times(factor))) => factor < 1.0,
                _ => false,
            };
            if is_crossed {
                return Err(QueueError::Crossed(own_name(), name));
            }
        }
        Ok(())
    }
}

/// The file's queues, with the root, and with `default` if there is no other.
fn complete(file: &QueueFile) -> Vec<QueueTable> {
    let mut tables = file.queue.clone();
    let named = |name: &str| QueueTable { name: name.into(), ..QueueTable::default() };
    if tables.iter().all(|table| table.name == ROOT_QUEUE) {
        tables.push(named(DEFAULT_QUEUE));
    }
    if tables.iter().all(|table| table.name != ROOT_QUEUE) {
        tables.push(named(ROOT_QUEUE));
    }
    tables
}

fn check_name(name: &str) -> Result<(), String> {
    let is_plain = |part: &str| {
        !part.is_empty() && part.chars().all(|c| c.is_alphanumeric() || matches!(c, '-' | '_'))
    };
    if !name.split('.').all(is_plain) {
        return Err("a name is letters, digits, - and _, after its parent's name and a dot".into());
    }
    if name.starts_with("root.") {
        return Err("only the top of the tree may be called root".into());
    }
    SpecError::count("length of the name", name.len(), 1, limits::TEXT)
        .and(SpecError::count("depth", name.split('.').count(), 1, limits::QUEUE_DEPTH))
        .map_err(|cause| cause.to_string())
}

fn within(key: &str, value: f64, least: f64, most: f64) -> Result<f64, String> {
    let is_within = (least..=most).contains(&value);
    is_within.then_some(value).ok_or_else(|| format!("{key} must be from {least} to {most}"))
}

/// Reads the key, if it is there.
fn read(
    key: &str,
    value: &Option<Scalar>,
    parse: fn(&str) -> Result<u64, UnitError>,
    least: u64,
) -> Result<Option<u64>, String> {
    match value.clone().map(|value| parse(&String::from(value))).transpose() {
        Err(cause) => Err(format!("{key}: {cause}")),
        Ok(Some(value)) if value < least => Err(format!("{key} is too small for any task")),
        Ok(value) => Ok(value),
    }
}

fn alternatives(words: &Words) -> Name {
    words.clone().into_list().join("|").into()
}

fn constraints(table: &BTreeMap<String, Words>) -> impl Iterator<Item = Constraint> {
    table
        .iter()
        .map(|(key, values)| Constraint { key: key.as_str().into(), values: alternatives(values) })
}

impl Inherited {
    /// A restriction can only tighten on the way down, except for who may submit.
    fn under(self, table: &QueueTable) -> Result<Self, String> {
        let time = |key, value| read(key, value, units::parse_duration, 1);
        let cpus = |key, value| read(key, value, units::parse_cpus, limits::MIN_CPU_MILLIS);
        let memory = |key, value| read(key, value, units::parse_mib, 0);
        let most = time("max-time-limit", &table.max_time_limit)?;
        let max_time_limit = most.into_iter().chain(self.max_time_limit).min();
        let usual = time("default-time-limit", &table.default_time_limit)?;
        if usual.zip(max_time_limit).is_some_and(|(usual, most)| usual > most) {
            return Err("default-time-limit is more than max-time-limit".into());
        }
        let own_nodes = table.nodes.iter().flat_map(constraints);
        let nodes: BTreeSet<_> = own_nodes.chain(self.nodes.iter().cloned()).collect();
        let weights = table.user_weights.as_ref().map(|weights| {
            let weight = |(user, &weight): (&String, _)| {
                Ok((user.as_str().into(), within("a user's weight", weight, 1e-3, MOST_WEIGHT)?))
            };
            weights.iter().map(weight).collect::<Result<_, String>>()
        });
        let masters = table.master_percent.unwrap_or(self.master_percent);
        let percent = table.min_user_percent.unwrap_or(self.min_user_percent);
        Ok(Self {
            submitters: People::new(&table.users, &table.groups)?.map_or(self.submitters, Arc::new),
            closed: self.closed || table.closed == Some(true),
            nodes: nodes.into_iter().collect(),
            default_time_limit: usual.or(self.default_time_limit),
            max_time_limit,
            default_cpus: cpus("default-cpus", &table.default_cpus)?.unwrap_or(self.default_cpus),
            default_memory: memory("default-memory", &table.default_memory)?
                .unwrap_or(self.default_memory),
            default_gpus: read("default-gpus", &table.default_gpus, units::parse_gpus, 0)?
                .unwrap_or(self.default_gpus),
            default_gpu_memory: memory("default-gpu-memory", &table.default_gpu_memory)?
                .unwrap_or(self.default_gpu_memory),
            default_gpu_model: table
                .default_gpu_model
                .as_ref()
                .map(alternatives)
                .or(self.default_gpu_model),
            default_constraints: (table.default_constraints.as_ref())
                .map_or(self.default_constraints, |own| constraints(own).collect()),
            default_cpus_per_gpu: cpus("default-cpus-per-gpu", &table.default_cpus_per_gpu)?
                .or(self.default_cpus_per_gpu),
            default_memory_per_gpu: memory(
                "default-memory-per-gpu",
                &table.default_memory_per_gpu,
            )?
            .or(self.default_memory_per_gpu),
            max_priority: self.max_priority.min(table.max_priority.unwrap_or(i32::MAX)),
            hard_deadlines: table.hard_deadlines.or(self.hard_deadlines),
            order: table.order.or(self.order),
            master_percent: within("master-percent", masters, 0.0, 100.0)?,
            min_user_percent: within("min-user-percent", percent, 0.0, 100.0)?,
            user_weights: weights.transpose()?.unwrap_or(self.user_weights),
            preempt: table.preempt.unwrap_or(self.preempt),
            preemptible: table.preemptible.unwrap_or(self.preemptible),
            max_grace: read("max-grace", &table.max_grace, units::parse_duration, 0)?
                .unwrap_or(self.max_grace),
            min_run_time: read("min-run-time", &table.min_run_time, units::parse_duration, 0)?
                .unwrap_or(self.min_run_time),
        })
    }
}
