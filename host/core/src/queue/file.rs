//! The tree as operators write it. `docs/queues.md` describes each key.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::units::field::{Scalar, Words};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct QueueFile {
    pub queue: Vec<QueueTable>,
    pub rule: Vec<RuleTable>,
}

impl QueueFile {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.rule.is_empty()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct QueueTable {
    pub name: String,
    pub guarantee: Option<AmountText>,
    pub maximum: Option<AmountText>,
    pub weight: Option<f64>,
    pub max_running_jobs: Option<u32>,
    pub max_waiting_jobs: Option<u32>,
    pub user_maximum: Option<AmountText>,
    pub user_max_running_jobs: Option<u32>,
    pub user_max_waiting_jobs: Option<u32>,
    pub default_time_limit: Option<Scalar>,
    pub max_time_limit: Option<Scalar>,
    pub max_grace: Option<Scalar>,
    pub default_cpus: Option<Scalar>,
    pub default_memory: Option<Scalar>,
    pub default_gpus: Option<Scalar>,
    pub default_gpu_memory: Option<Scalar>,
    pub default_gpu_model: Option<Words>,
    pub default_constraints: Option<BTreeMap<String, Words>>,
    pub default_cpus_per_gpu: Option<Scalar>,
    pub default_memory_per_gpu: Option<Scalar>,
    pub max_priority: Option<i32>,
    pub hard_deadlines: Option<bool>,
    pub nodes: Option<BTreeMap<String, Words>>,
    pub users: Option<Words>,
    pub groups: Option<Words>,
    pub closed: Option<bool>,
    pub order: Option<QueueOrder>,
    pub master_percent: Option<f64>,
    pub min_user_percent: Option<f64>,
    pub user_weights: Option<BTreeMap<String, f64>>,
    pub preempt: Option<bool>,
    pub preemptible: Option<bool>,
    pub min_run_time: Option<Scalar>,
    pub labels: Option<BTreeMap<String, Scalar>>,
}

/// One figure for every resource, or a table with one for each.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a share such as \"30%\", or a table such as { cpus = 8 }")]
pub enum AmountText {
    All(Scalar),
    Each(BTreeMap<String, Scalar>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum QueueOrder {
    Fifo,
    Fair,
    Drf,
    Deadline,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RuleTable {
    pub users: Option<Words>,
    pub groups: Option<Words>,
    pub queue: Option<String>,
    pub refuse: Option<bool>,
    pub force: Option<bool>,
}
