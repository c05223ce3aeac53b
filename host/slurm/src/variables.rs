//! Slurm's variables, from Heddle's.

use std::ffi::OsStr;

use crate::{INDEX_LIMIT, Layout, spread};

/// Each member's `ADDRESS:PORT`, in order, for `srun`.
pub(crate) const MEMBERS: &str = "HEDDLE_SLURM_MEMBERS";
/// A folder on the first node, where steps say what they have.
pub(crate) const STEPS: &str = "HEDDLE_SLURM_STEPS";
/// Heddle gives these to a gang. Under Slurm, a script sets its own.
const OF_A_GANG: [&str; 7] = [
    "RANK",
    "LOCAL_RANK",
    "NODE_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
];

pub(crate) fn text(name: &str) -> String {
    std::env::var(name).unwrap_or_default()
}

pub(crate) fn number(name: &str) -> u64 {
    text(name).parse().unwrap_or(0)
}

pub(crate) fn list(name: &str) -> Vec<String> {
    text(name).split(',').filter(|item| !item.is_empty()).map(Into::into).collect()
}

/// Whether it would mislead the script. The submitter may have been in another job.
pub(crate) fn is_stale(name: &OsStr, layout: &Layout) -> bool {
    let name = name.to_string_lossy();
    name.starts_with("SLURM_")
        || (layout.nodes > 1 && (OF_A_GANG.contains(&&*name) || name.starts_with("PET_")))
}

/// Whether a task gets its own node's value, whatever `srun` had.
pub(crate) fn is_nodes_own(name: &OsStr) -> bool {
    let own = [
        "HEDDLE_NODE",
        "HEDDLE_FILES",
        "HEDDLE_PROGRESS",
        "HEDDLE_RESOURCES",
        "HEDDLE_TASK_TAG",
        "CUDA_VISIBLE_DEVICES",
    ];
    own.iter().any(|own| name == *own)
}

/// `4(x2),3`.
pub(crate) fn counts(each: impl Iterator<Item = u32>) -> String {
    let each = Vec::from_iter(each);
    let runs = each.chunk_by(u32::eq).map(|run| {
        if run.len() > 1 { format!("{}(x{})", run[0], run.len()) } else { run[0].to_string() }
    });
    Vec::from_iter(runs).join(",")
}

pub(crate) fn of_script(layout: &Layout, nodes: &[String]) -> Vec<(String, String)> {
    let booked: serde_json::Value =
        serde_json::from_str(&text("HEDDLE_RESOURCES")).unwrap_or_default();
    let cpus = (booked["cpus"].as_f64().unwrap_or(1.0) as u32).max(1);
    let (gpus, tasks) = (list("CUDA_VISIBLE_DEVICES").len(), layout.task_count());
    let (id, index) = (number("HEDDLE_JOB_ID"), number("HEDDLE_TASK_INDEX"));
    let own_id = layout.array.map_or(id, |_| id * INDEX_LIMIT + index);
    let mut all = layout.given.clone();
    let mut set = |names: &str, value: Option<String>| {
        all.extend(
            names.split(' ').filter_map(|name| Some((format!("SLURM_{name}"), value.clone()?))),
        );
    };
    let some = |value: u64| Some(value.to_string());
    set("JOB_ID JOBID", some(own_id));
    set("JOB_NAME", Some(text("HEDDLE_JOB_NAME")));
    set("JOB_PARTITION", Some(text("HEDDLE_QUEUE")));
    set("JOB_USER", std::env::var("USER").ok());
    set("CLUSTER_NAME", Some("heddle".into()));
    set("JOB_NODELIST NODELIST", Some(nodes.join(",")));
    set("JOB_NUM_NODES NNODES", some(layout.nodes.into()));
    set("NTASKS NPROCS", layout.tasks.or(layout.tasks_per_node).and(some(tasks.into())));
    set("NTASKS_PER_NODE", layout.tasks_per_node.map(|count| count.to_string()));
    set("TASKS_PER_NODE", Some(counts(spread(tasks, layout.nodes))));
    set("CPUS_ON_NODE", some(cpus.into()));
    set("JOB_CPUS_PER_NODE", Some(counts((0..layout.nodes).map(|_| cpus))));
    set(
        "CPUS_PER_TASK",
        some((cpus / tasks.div_ceil(layout.nodes)).max(1).into())
            .filter(|_| layout.has_cpus_per_task),
    );
    set("MEM_PER_NODE", booked["memory_mib"].as_u64().filter(|&mib| mib > 0).and_then(some));
    set("GPUS_ON_NODE", some(gpus as u64).filter(|_| gpus > 0));
    let numbers = Vec::from_iter((0..gpus).map(|gpu| gpu.to_string()));
    set("JOB_GPUS", (gpus > 0).then(|| numbers.join(",")));
    set("GPUS_PER_TASK", layout.gpus_per_task.map(|count| count.to_string()));
    set("PROCID LOCALID NODEID", some(0));
    set(
        "RESTART_COUNT",
        Some(number("HEDDLE_ATTEMPT").saturating_sub(1)).filter(|&count| count > 0).and_then(some),
    );
    if let Some([first, last, step]) = layout.array.map(|all| all.map(u64::from)) {
        let values = [id, index, number("HEDDLE_TASK_COUNT"), first, last, step];
        for (name, value) in
            ["JOB_ID", "TASK_ID", "TASK_COUNT", "TASK_MIN", "TASK_MAX", "TASK_STEP"]
                .into_iter()
                .zip(values)
        {
            set(&format!("ARRAY_{name}"), some(value));
        }
    }
    all.extend(nodes.first().map(|own| ("SLURMD_NODENAME".into(), own.clone())));
    all
}
