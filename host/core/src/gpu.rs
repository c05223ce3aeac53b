//! A node's GPUs: which of them suit a task, and which go best together.

use crate::{Devices, Name, Resources, WHOLE_GPU};

/// The key of the constraint that a node's GPUs' models meet, as well as a label of that name.
pub const GPU_MODEL: &str = "gpu-model";

/// With more to choose from, only this many are tried as the first of a set.
const STARTS_TRIED: usize = 16;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Gpu {
    pub id: Name,
    /// Empty if it is not known.
    pub model: Name,
    /// 0 if it is not known.
    pub memory_mib: u64,
    /// A MIG instance. A process can use only one.
    pub is_slice: bool,
    /// Why it is withdrawn.
    pub fault: Option<Name>,
    /// How well it is connected to each of the node's GPUs; higher is better.
    pub links: Box<[u32]>,
}

/// Whether the words of one of the alternatives come together in the model's name, in any case.
/// So `a100` matches `NVIDIA A100-SXM4-80GB`, and `A10` does not.
pub(crate) fn is_model(model: &str, alternatives: &str) -> bool {
    fn words(text: &str) -> impl Iterator<Item = &str> + Clone {
        text.split([' ', '-', '_']).filter(|word| !word.is_empty())
    }
    let begins_at = |start: usize, wanted: &str| {
        let mut own = words(model).skip(start);
        words(wanted).all(|word| own.next().is_some_and(|own| own.eq_ignore_ascii_case(word)))
    };
    let mut alternatives = alternatives.split('|').filter(|wanted| words(wanted).next().is_some());
    alternatives.any(|wanted| (0..words(model).count()).any(|start| begins_at(start, wanted)))
}

impl Gpu {
    /// Where a node's GPUs are all of one model, its pool has settled whether that suits.
    pub(crate) fn suits(&self, each: &Resources, is_mixed: bool) -> bool {
        let share = each.gpu_millis.min(WHOLE_GPU);
        self.fault.is_none()
            && self.memory_mib * share >= each.gpu_memory_mib * WHOLE_GPU
            && !(self.is_slice && each.gpu_millis > WHOLE_GPU)
            && each
                .gpu_model
                .as_ref()
                .is_none_or(|wanted| !is_mixed || is_model(&self.model, wanted))
    }
}

/// The `count` of `free` that are best connected to each other, and then least to the rest.
pub(crate) fn best_connected(gpus: &[Gpu], free: &[u16], count: usize) -> Devices {
    let link = |a: u16, b: u16| {
        let links = gpus.get(usize::from(a)).and_then(|gpu| gpu.links.get(usize::from(b)));
        links.filter(|_| a != b).map_or(0, |&score| i64::from(score))
    };
    let pull = |gpu: u16, set: &[u16]| set.iter().map(|&other| link(gpu, other)).sum::<i64>();
    let grow = |&first: &u16| {
        let mut set = Devices::from([first]);
        while set.len() < count {
            let rest = free.iter().copied().filter(|gpu| !set.contains(gpu));
            let Some(next) = rest.min_by_key(|&gpu| -pull(gpu, &set)) else { break };
            set.push(next);
        }
        set
    };
    let cost = |set: &Devices| {
        let total = |among: &[u16]| set.iter().map(|&gpu| pull(gpu, among)).sum::<i64>();
        (-total(set), total(free))
    };
    free.iter().take(STARTS_TRIED).map(grow).min_by_key(cost).unwrap_or_default()
}
