//! Which queue a job joins, whether it may, and what that queue fills in for it.

use rustc_hash::FxHashSet;

use super::{DEFAULT_QUEUE, QueueTree, RuleTable, tree::Queue};
use crate::{
    JobSpec, Millis, Name, Owner, StageSpec, WHOLE_GPU, limits,
    units::{self, field::Words},
};

/// How many queues a message offers instead.
const LISTED: usize = 10;

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum AdmissionError {
    #[error("there is no queue {0:?}; {1}")]
    Unknown(Name, String),
    #[error("queue {0} takes no jobs of its own; {1}")]
    NotLeaf(Name, String),
    #[error("{0:?} could mean queue {1} or queue {2}; write one of those")]
    Ambiguous(Name, Name, Name),
    #[error("the job needs --queue; {0}")]
    Unnamed(String),
    #[error("rule {0} of the queue tree refuses this job from user {1}")]
    Refused(usize, Name),
    #[error("user {0} may not submit to queue {1}; {2}")]
    Denied(Name, Name, String),
    #[error("queue {0} is closed to new jobs; {1}")]
    Closed(Name, String),
    #[error("the highest priority in queue {0} is {1}")]
    Priority(Name, i32),
    #[error(
        "queue {0} takes no hard deadlines; `hard-deadlines = true` in the queue tree allows them"
    )]
    NoPromises(Name),
    #[error("the longest time limit in queue {} is {}", .0, units::duration(*.1))]
    TimeLimit(Name, Millis),
    #[error("the longest grace in queue {} is {}", .0, units::duration(*.1))]
    Grace(Name, Millis),
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct People {
    users: FxHashSet<String>,
    groups: FxHashSet<String>,
}

impl People {
    pub(super) fn everyone() -> Self {
        Self { users: ["*".into()].into_iter().collect(), groups: FxHashSet::default() }
    }

    /// `None` if neither is stated.
    pub(super) fn new(
        users: &Option<Words>,
        groups: &Option<Words>,
    ) -> Result<Option<Self>, String> {
        let set = |words: &Option<Words>| {
            let names = words.clone().unwrap_or_default().into_list();
            match names.iter().find(|name| name.contains(',') || name.trim() != *name) {
                Some(name) => Err(format!("{name:?} is not one name; write [\"ada\", \"bob\"]")),
                None => Ok(names.into_iter().collect()),
            }
        };
        let people = Self { users: set(users)?, groups: set(groups)? };
        Ok((users.is_some() || groups.is_some()).then_some(people))
    }

    fn include(&self, owner: &Owner) -> bool {
        self.users.contains("*")
            || self.groups.contains("*")
            || self.users.contains(&*owner.user)
            || owner.groups.iter().any(|group| self.groups.contains(&**group))
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(super) struct Rule {
    people: People,
    /// With none, it refuses.
    queue: Option<String>,
    force: bool,
}

impl RuleTable {
    /// The queue that its pattern leads below, whoever submits.
    pub fn fixed_parent(&self) -> Option<&str> {
        let (fixed, _) = self.queue.as_ref()?.split_once('%')?;
        Some(fixed.rsplit_once('.')?.0)
    }
}

impl Rule {
    pub(super) fn new(table: &RuleTable, tree: &QueueTree) -> Result<Self, String> {
        if table.queue.is_some() == (table.refuse == Some(true)) {
            return Err("it needs either `queue` or `refuse = true`".into());
        }
        match &table.queue {
            Some(queue) if fill_in(queue, "", "", "").contains('%') => {
                return Err("the placeholders are %user, %group and %other-group".into());
            }
            Some(queue) if !queue.contains('%') => {
                let found = tree.leaf(&queue.as_str().into(), String::new);
                found.map_err(|cause| cause.to_string().trim_end_matches("; ").to_owned())?;
            }
            _ => {}
        }
        if let Some(parent) = table.fixed_parent().filter(|name| tree.position(name).is_none()) {
            return Err(format!("there is no queue {parent:?}"));
        }
        Ok(Self {
            people: People::new(&table.users, &table.groups)?.unwrap_or_else(People::everyone),
            queue: table.queue.clone(),
            force: table.force == Some(true),
        })
    }
}

fn fill_in(pattern: &str, user: &str, group: &str, other_group: &str) -> String {
    // A dot would make a person's name reach into another branch.
    let plain = |name: &str| name.replace('.', "_dot_").replace('%', "_");
    let filled = pattern.replace("%user", &plain(user)).replace("%group", &plain(group));
    filled.replace("%other-group", &plain(other_group))
}

impl QueueTree {
    /// Gives the job its queue's full name and its queue's defaults, or refuses it.
    /// An empty queue name, no CPUs and no memory each mean that the submitter left it open.
    pub fn admit(&self, job: &mut JobSpec) -> Result<(), AdmissionError> {
        let queue = &self.queues[self.route(job)?];
        let (name, user) = (queue.name.clone(), &job.owner.user);
        if !queue.settings.submitters.include(&job.owner) {
            return Err(AdmissionError::Denied(user.clone(), name, self.offer(&job.owner)));
        }
        if queue.settings.closed {
            return Err(AdmissionError::Closed(name, self.offer(&job.owner)));
        }
        // Nobody should have to ask for a low priority in order to get in.
        if job.priority == 0 {
            job.priority = queue.settings.max_priority.min(0);
        }
        queue.check_priority(job.priority)?;
        // A promise outranks every priority, so it must be no way around a limit on those.
        let is_unlimited = queue.settings.max_priority == i32::MAX;
        if job.hard && !queue.settings.hard_deadlines.unwrap_or(is_unlimited) {
            return Err(AdmissionError::NoPromises(name));
        }
        job.stages.iter_mut().try_for_each(|stage| queue.complete(stage))?;
        job.queue = name;
        Ok(())
    }

    /// Whether a job may give this as its queue's name.
    pub fn has_leaf(&self, name: &Name) -> bool {
        self.leaf(name, String::new).is_ok()
    }

    fn route(&self, job: &JobSpec) -> Result<usize, AdmissionError> {
        let owner = &*job.owner;
        let applies =
            |rule: &Rule| (rule.force || job.queue.is_empty()) && rule.people.include(owner);
        for (number, rule) in (1..).zip(&self.rules).filter(|(_, rule)| applies(rule)) {
            let Some(pattern) = &rule.queue else {
                return Err(AdmissionError::Refused(number, owner.user.clone()));
            };
            let first = owner.groups.first().map_or("", |group| group);
            let groups = [""].into_iter().chain(owner.groups.iter().skip(1).map(|g| &**g));
            let mut names = groups.map(|group| fill_in(pattern, &owner.user, first, group));
            if let Some(queue) = names.find_map(|name| self.leaf(&name.into(), String::new).ok()) {
                return Ok(queue);
            }
        }
        if !job.queue.is_empty() {
            return self.leaf(&job.queue, || self.offer(owner));
        }
        let default = self.position(DEFAULT_QUEUE).filter(|&queue| self.is_leaf(queue));
        default.ok_or_else(|| AdmissionError::Unnamed(self.offer(owner)))
    }

    /// By its full name, or by its last part if no other has that.
    fn leaf(&self, name: &Name, offer: impl Fn() -> String) -> Result<usize, AdmissionError> {
        match self.position(name) {
            Some(queue) if self.is_leaf(queue) => return Ok(queue),
            Some(queue) if !self.queues[queue].removed => {
                return Err(AdmissionError::NotLeaf(name.clone(), offer()));
            }
            _ => {}
        }
        match self.leaves_by_last_part.get(name).map(Vec::as_slice) {
            Some(&[only]) => Ok(only),
            Some(&[first, second, ..]) => {
                let [first, second] = [first, second].map(|queue| self.queues[queue].name.clone());
                Err(AdmissionError::Ambiguous(name.clone(), first, second))
            }
            _ => Err(AdmissionError::Unknown(name.clone(), offer())),
        }
    }

    fn offer(&self, owner: &Owner) -> String {
        let leaves = (0..self.queues.len()).filter(|&queue| self.is_leaf(queue));
        let open = leaves
            .map(|queue| &self.queues[queue])
            .filter(|queue| !queue.settings.closed && queue.settings.submitters.include(owner));
        match open.map(|queue| &*queue.name).take(LISTED + 1).collect::<Vec<_>>() {
            names if names.is_empty() => "no queue is open to you".into(),
            names if names.len() > LISTED => {
                format!("you may use {} and more", names[..LISTED].join(", "))
            }
            names => format!("you may use {}", names.join(", ")),
        }
    }
}

impl Queue {
    pub(crate) fn check_priority(&self, priority: i32) -> Result<(), AdmissionError> {
        match self.settings.max_priority {
            most if priority > most => Err(AdmissionError::Priority(self.name.clone(), most)),
            _ => Ok(()),
        }
    }

    pub(crate) fn complete(&self, stage: &mut StageSpec) -> Result<(), AdmissionError> {
        let (settings, each) = (&self.settings, &mut stage.each);
        if stage.without_gpus {
            (each.gpu_millis, each.gpu_memory_mib, each.gpu_model) = (0, 0, None);
        } else if each.gpu_millis == 0 {
            let is_implied = each.gpu_model.is_some() || each.gpu_memory_mib > 0;
            each.gpu_millis = if is_implied && settings.default_gpus == 0 {
                WHOLE_GPU
            } else {
                settings.default_gpus
            };
        }
        let gpus = each.gpu_millis;
        if gpus > 0 && each.gpu_model.is_none() {
            each.gpu_model.clone_from(&settings.default_gpu_model);
        }
        if gpus > 0 && each.gpu_memory_mib == 0 {
            each.gpu_memory_mib =
                settings.default_gpu_memory.saturating_mul(gpus.min(WHOLE_GPU)) / WHOLE_GPU;
        }
        for default in settings.default_constraints.iter() {
            if stage.constraints.iter().all(|own| own.key != default.key) {
                stage.constraints =
                    [&stage.constraints, std::slice::from_ref(default)].concat().into();
            }
        }
        let for_gpus = |per_gpu: Option<u64>| {
            per_gpu.filter(|_| gpus > 0).map(|n| n.saturating_mul(gpus).div_ceil(WHOLE_GPU))
        };
        if each.cpu_millis == 0 {
            let cpus = for_gpus(settings.default_cpus_per_gpu).unwrap_or(settings.default_cpus);
            each.cpu_millis = cpus.max(limits::MIN_CPU_MILLIS);
        }
        if each.memory_mib == 0 {
            each.memory_mib =
                for_gpus(settings.default_memory_per_gpu).unwrap_or(settings.default_memory);
        }
        let usual = settings.default_time_limit.into_iter().chain(settings.max_time_limit).min();
        stage.time_limit = stage.time_limit.or(usual);
        if stage.pacing().grace > Some(settings.max_grace) {
            return Err(AdmissionError::Grace(self.name.clone(), settings.max_grace));
        }
        self.check_time_limit(stage.time_limit)
    }

    pub(crate) fn check_time_limit(&self, limit: Option<Millis>) -> Result<(), AdmissionError> {
        match self.settings.max_time_limit {
            Some(most) if limit > Some(most) => {
                Err(AdmissionError::TimeLimit(self.name.clone(), most))
            }
            _ => Ok(()),
        }
    }
}
