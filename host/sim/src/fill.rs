//! The packing experiment of Weng and others (2023): jobs are offered one at a time, in a random
//! order, until they have asked for a multiple of all GPUs. None ends, and one that does not start
//! at once is dropped.

use heddle_core::{Cancellation, Cluster, Effect, JobSpec};
use heddle_sandbox::Chain;
use rand::{
    SeedableRng,
    seq::{IndexedRandom, SliceRandom},
};
use rand_chacha::ChaCha8Rng;

use crate::{RunError, Workload};

const MOST_JOBS: usize = 10_000_000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Filled {
    pub offered: usize,
    pub placed: usize,
    pub gpu_allocation_percent: f64,
}

fn gpu_millis(job: &JobSpec) -> f64 {
    job.stages.iter().map(|stage| stage.each.gpu_millis as f64 * f64::from(stage.tasks)).sum()
}

/// The workload's jobs, and then random ones again, up to the last that stays within `demand`.
fn offers(workload: &Workload, demand: f64, seed: u64) -> Vec<&JobSpec> {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut jobs = Vec::from_iter(workload.jobs.iter().map(|job| &job.spec));
    jobs.shuffle(&mut random);
    let again = std::iter::from_fn(|| jobs.choose(&mut random).copied());
    let mut left = demand;
    let is_within = |job: &&JobSpec| {
        left -= gpu_millis(job);
        left >= 0.0
    };
    jobs.iter().copied().chain(again).take_while(is_within).take(MOST_JOBS).collect()
}

pub fn fill(
    workload: &Workload,
    mut policy: Chain,
    ratio: f64,
    seed: u64,
) -> Result<Filled, RunError> {
    let capacity = workload.capacity(|all| all.gpu_millis);
    if capacity == 0.0 || workload.jobs.iter().all(|job| gpu_millis(&job.spec) == 0.0) {
        return Err(RunError::NoGpus);
    }
    let mut cluster = Box::<Cluster>::default();
    cluster.restore_queues(workload.queues.clone());
    workload.machines.nodes.iter().try_for_each(|node| node.join(&mut cluster).map(drop))?;
    let (jobs, mut placed) = (offers(workload, capacity * ratio, seed), 0);
    for &job in &jobs {
        let spec = JobSpec { after: Vec::new(), deadline: None, hard: false, ..job.clone() };
        let Ok(id) = cluster.submit(spec) else { continue };
        let events = cluster.take_events();
        policy.tell(&cluster, &events);
        crate::run::run_all(&mut policy, &mut cluster)
            .map_err(|fault| RunError::Fault { after: 0, fault })?;
        match cluster.take_effects().iter().any(|effect| matches!(effect, Effect::Started(_))) {
            true => placed += 1,
            false => _ = cluster.cancel(id, Cancellation::ByUser(String::new())),
        }
    }
    let free: u64 = cluster.nodes().iter().map(|node| node.free().gpu_millis).sum();
    let gpu_allocation_percent = 100.0 * (1.0 - free as f64 / capacity);
    Ok(Filled { offered: jobs.len(), placed, gpu_allocation_percent })
}
