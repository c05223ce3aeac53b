//! Amounts of resources, and the room that a node has left, device by device.

use std::{fmt, sync::Arc};

use smallvec::SmallVec;

use crate::{Gpu, Name, NodeSpec, gpu::best_connected, units};

/// One GPU, in thousandths.
pub const WHOLE_GPU: u64 = 1_000;

/// Positions in a node's list of GPUs.
pub type Devices = SmallVec<u16, 8>;

/// Whole numbers throughout, so that shares add up exactly.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash)]
pub struct Resources {
    pub cpu_millis: u64,
    pub memory_mib: u64,
    /// For one task, either a share of one device or a number of whole devices.
    pub gpu_millis: u64,
    /// What a task's share of each of its GPUs must amount to at least.
    pub gpu_memory_mib: u64,
    /// What its GPUs must be. Alternatives are joined by `|`.
    pub gpu_model: Option<Name>,
    /// Site-defined countable resources, sorted by name.
    pub other: Box<[(Name, u64)]>,
}

impl Resources {
    pub fn cpus(count: u64) -> Self {
        Self { cpu_millis: count * 1_000, ..Self::default() }
    }

    pub fn named(&self, name: &str) -> u64 {
        self.other.iter().find(|(n, _)| **n == *name).map_or(0, |(_, amount)| *amount)
    }

    pub(crate) fn is_gpu_share(&self) -> bool {
        (1..WHOLE_GPU).contains(&self.gpu_millis)
    }

    /// How many devices a task takes, and how much of each.
    pub(crate) fn gpu_parts(&self) -> (usize, i32) {
        (self.gpu_millis.div_ceil(WHOLE_GPU) as usize, self.gpu_millis.min(WHOLE_GPU) as i32)
    }
}

impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&units::counted(self.cpu_millis, "CPU"))?;
        if self.memory_mib > 0 {
            write!(f, ", {}", units::size(self.memory_mib))?;
        }
        if self.gpu_millis > 0 {
            write!(f, ", {}", units::counted(self.gpu_millis, "GPU"))?;
        }
        if let Some(model) = &self.gpu_model {
            write!(f, " ({model})")?;
        }
        if self.gpu_memory_mib > 0 {
            write!(f, " with {} of GPU memory", units::size(self.gpu_memory_mib))?;
        }
        self.other.iter().try_for_each(|(name, amount)| write!(f, ", {amount} {name}"))
    }
}

/// What is left on a node.
///
/// Amounts are signed: a reservation can claim more than is free yet, and an agent can come back
/// smaller than the work that still runs on it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Room {
    pub(crate) cpu_millis: i64,
    pub(crate) memory_mib: i64,
    pub(crate) gpus: SmallVec<i32, 8>,
    /// What each of those is, if the node said.
    described: Option<Arc<[Gpu]>>,
    other: Vec<(Name, i64)>,
}

impl Room {
    pub(crate) fn empty_node(NodeSpec { capacity, gpus, .. }: &NodeSpec) -> Self {
        let whole = |gpu: &Gpu| if gpu.fault.is_none() { WHOLE_GPU as i32 } else { 0 };
        Self {
            cpu_millis: capacity.cpu_millis as i64,
            memory_mib: capacity.memory_mib as i64,
            gpus: match gpus.is_empty() {
                true => std::iter::repeat_n(
                    WHOLE_GPU as i32,
                    (capacity.gpu_millis / WHOLE_GPU) as usize,
                )
                .collect(),
                false => gpus.iter().map(whole).collect(),
            },
            described: (!gpus.is_empty()).then(|| gpus.clone()),
            other: capacity.other.iter().map(|(name, n)| (name.clone(), *n as i64)).collect(),
        }
    }

    pub(crate) fn gpu_millis(&self) -> i64 {
        self.gpus.iter().map(|&free| i64::from(free.max(0))).sum()
    }

    fn named(&self, name: &str) -> i64 {
        self.other.iter().find(|(n, _)| **n == *name).map_or(0, |(_, amount)| *amount)
    }

    /// The devices that suit the task, whether or not they have room.
    fn suitable_gpus(&self, each: &Resources) -> impl Iterator<Item = u16> {
        let is_mixed = |all: &[Gpu]| all.iter().any(|gpu| gpu.model != all[0].model);
        let is_mixed = each.gpu_model.is_some() && self.described.as_deref().is_some_and(is_mixed);
        (0..self.gpus.len() as u16).filter(move |&device| match &self.described {
            Some(all) => all.get(usize::from(device)).is_some_and(|gpu| gpu.suits(each, is_mixed)),
            None => each.gpu_memory_mib == 0,
        })
    }

    pub(crate) fn open_gpus(&self, each: &Resources) -> impl Iterator<Item = u16> {
        self.suitable_gpus(each)
            .filter(|&device| self.gpus[usize::from(device)] >= each.gpu_parts().1)
    }

    /// How many tasks of this size fit.
    #[inline]
    pub(crate) fn count(&self, each: &Resources) -> u64 {
        // Most calls are misses on a full node, so rule those out before dividing.
        if self.cpu_millis < each.cpu_millis as i64
            || self.memory_mib.max(0) < each.memory_mib as i64
        {
            return 0;
        }
        let times =
            |free: i64, need: u64| (free.max(0) as u64).checked_div(need).unwrap_or(u64::MAX);
        let mut count =
            times(self.cpu_millis, each.cpu_millis).min(times(self.memory_mib, each.memory_mib));
        if let (devices @ 1.., share) = each.gpu_parts() {
            let shares: i32 = self.open_gpus(each).map(|d| self.gpus[usize::from(d)] / share).sum();
            count = count.min(shares as u64 / devices as u64);
        }
        each.other
            .iter()
            .fold(count, |count, (name, need)| count.min(times(self.named(name), *need)))
    }

    /// The fullest devices that have room, which keeps whole GPUs whole; of whole ones, the best connected.
    /// Where too few have room, the emptiest of the rest, which are the nearest to it.
    pub(crate) fn pick_gpus(&self, each: &Resources) -> Devices {
        let (count, share) = each.gpu_parts();
        if count == 0 {
            return Devices::new();
        }
        let mut devices: Devices = self.suitable_gpus(each).collect();
        devices.sort_by_key(|&device| {
            let free = self.gpus[usize::from(device)];
            (free < share, (free - share).abs())
        });
        let open = devices.partition_point(|&device| self.gpus[usize::from(device)] >= share);
        if let Some(all) = self.described.as_deref().filter(|all| !all[0].links.is_empty())
            && open > count
            && !each.is_gpu_share()
        {
            devices = best_connected(all, &devices[..open], count);
        }
        devices.truncate(count);
        devices.sort_unstable();
        devices
    }

    /// Whether `devices`, which a policy chose, are a valid and free choice for the task.
    pub(crate) fn offers_gpus(&self, each: &Resources, devices: &[u16]) -> bool {
        let mut open = self.open_gpus(each);
        devices.len() == each.gpu_parts().0
            && devices.iter().all(|&wanted| open.any(|d| d == wanted))
    }

    pub(crate) fn take(&mut self, each: &Resources, devices: &[u16]) {
        self.add(-1, each, devices);
    }

    pub(crate) fn give(&mut self, each: &Resources, devices: &[u16]) {
        self.add(1, each, devices);
    }

    pub(crate) fn add(&mut self, sign: i32, each: &Resources, devices: &[u16]) {
        self.cpu_millis += i64::from(sign) * each.cpu_millis as i64;
        self.memory_mib += i64::from(sign) * each.memory_mib as i64;
        for device in devices.iter().map(|&d| usize::from(d)) {
            if device >= self.gpus.len() {
                self.gpus.resize(device + 1, 0);
            }
            self.gpus[device] += sign * each.gpu_parts().1;
        }
        for (name, amount) in &each.other {
            let change = i64::from(sign) * *amount as i64;
            match self.other.iter_mut().find(|(n, _)| n == name) {
                Some((_, free)) => *free += change,
                None => self.other.push((name.clone(), change)),
            }
        }
    }

    /// What is free both here and in `other`, another view of the same node.
    pub(crate) fn overlap(&self, other: &Self) -> Self {
        Self {
            cpu_millis: self.cpu_millis.min(other.cpu_millis),
            memory_mib: self.memory_mib.min(other.memory_mib),
            gpus: self.gpus.iter().zip(&other.gpus).map(|(a, b)| *a.min(b)).collect(),
            described: self.described.clone(),
            other: self.other.iter().map(|(n, a)| (n.clone(), other.named(n).min(*a))).collect(),
        }
    }

    pub(crate) fn is_overdrawn(&self) -> bool {
        self.cpu_millis < 0
            || self.memory_mib < 0
            || self.gpus.iter().any(|&free| free < 0)
            || self.other.iter().any(|(_, free)| *free < 0)
    }

    pub(crate) fn total(&self) -> Resources {
        Resources {
            cpu_millis: self.cpu_millis.max(0) as u64,
            memory_mib: self.memory_mib.max(0) as u64,
            gpu_millis: self.gpu_millis() as u64,
            other: self.other.iter().map(|(n, free)| (n.clone(), (*free).max(0) as u64)).collect(),
            ..Resources::default()
        }
    }
}
