//! Chooses among nodes with GPUs, so that what is left of them stays usable.
//!
//! A node's free room has a **worth**: how much GPU the commonest kinds of task could still use
//! there. A task goes where it lowers that least. This builds on Fragmentation Gradient Descent
//! (Weng and others, 2023), which asks only whether one more task of each kind would fit.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::{Constraint, Devices, Node, Resources, StageSpec, WHOLE_GPU, resources::Room};

const COMMON_KINDS: usize = 32;
/// The commonest kinds are worked out after this many stages, and more often at first.
const REVIEW_EVERY: u64 = 128;
/// All counts are halved after this many stages, so that the mix follows a change of work.
const HALF_LIFE: u64 = 4_096;
const KINDS_KEPT: usize = 1_024;
/// What is assumed at first counts for as much as this many stages.
const PRIOR_STAGES: f32 = 8.0;
/// A gap that less than this part of tasks would fit may well stay empty.
const RARE: f32 = 0.01;

#[derive(Clone, PartialEq, Eq, Hash)]
struct Kind {
    each: Resources,
    constraints: Box<[Constraint]>,
}

/// The kinds of task with GPUs that have been submitted. It is not stored.
#[derive(Default)]
pub(crate) struct Mix {
    /// Each one's count, and when it was first seen.
    seen: FxHashMap<Kind, (f32, u64)>,
    stages: u64,
    /// With each one's part of them all.
    common: Vec<(Kind, f32)>,
    /// What `stages` was when those were worked out.
    reviewed: u64,
    /// For each amount that a GPU may have free, how much of it such tasks would go on to fill.
    fill: Vec<f32>,
}

/// What is free on a node, with its GPUs counted by how much they have free.
#[derive(Clone)]
struct Free {
    cpu_millis: i64,
    memory_mib: i64,
    gpus: SmallVec<(i32, i32), 8>,
}

impl Free {
    fn of(room: &Room) -> Self {
        let Room { cpu_millis, memory_mib, .. } = *room;
        let mut free = Self { cpu_millis, memory_mib, gpus: SmallVec::new() };
        room.gpus.iter().for_each(|&amount| free.count(amount, 1));
        free
    }

    fn count(&mut self, amount: i32, gpus: i32) {
        match self.gpus.iter_mut().find(|(free, _)| *free == amount) {
            Some((_, count)) => *count += gpus,
            None => self.gpus.extend((amount > 0).then_some((amount, gpus))),
        }
    }

    /// After a task has taken its share from GPUs that had `amount` free.
    fn less(&self, each: &Resources, amount: i32) -> Self {
        let ((count, share), mut rest) = (each.gpu_parts(), self.clone());
        rest.cpu_millis -= each.cpu_millis as i64;
        rest.memory_mib -= each.memory_mib as i64;
        rest.count(amount, -(count as i32));
        rest.count(amount - share, count as i32);
        rest
    }

    /// The GPU that is open to such tasks, counted again as far as CPUs and memory reach.
    fn usable(&self, each: &Resources) -> f32 {
        let times = |free: i64, need: u64| {
            if need == 0 { f32::MAX } else { (free as f32 / need as f32) as i64 as f32 }
        };
        let by_others =
            times(self.cpu_millis, each.cpu_millis).min(times(self.memory_mib, each.memory_mib));
        let (count, share) = each.gpu_parts();
        let open = self.gpus.iter().filter(|(free, _)| by_others >= 1.0 && *free >= share);
        let (open, shares) = open.fold((0, 0), |(open, shares), &(free, gpus)| {
            (open + free * gpus, shares + free / share * gpus)
        });
        match shares / count as i32 {
            0 => 0.0,
            by_gpus => open as f32 * (1.0 + (by_others / by_gpus as f32).min(1.0)),
        }
    }
}

impl Mix {
    pub(crate) fn learn(&mut self, stage: &StageSpec) {
        if stage.each.gpu_millis == 0 {
            return;
        }
        self.stages += 1;
        let kind =
            Kind { each: stage.each.clone(), constraints: stage.node_constraints().collect() };
        // One large array must not make every other kind look rare.
        self.seen.entry(kind).or_insert((0.0, self.stages)).0 += (stage.tasks as f32).sqrt();
        if self.stages.is_multiple_of(HALF_LIFE) || self.seen.len() > KINDS_KEPT {
            self.seen.values_mut().for_each(|(count, _)| *count /= 2.0);
            self.seen.retain(|_, (count, _)| *count >= 1.0);
        }
        if self.stages - self.reviewed >= REVIEW_EVERY.min(self.stages / 8) {
            self.review();
        }
    }

    fn review(&mut self) {
        let mut kinds = Vec::from_iter(&self.seen);
        kinds.sort_unstable_by(|(_, a), (_, b)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        kinds.truncate(COMMON_KINDS);
        let total: f32 = kinds.iter().map(|(_, (count, _))| count).sum();
        self.common =
            kinds.into_iter().map(|(kind, (count, _))| (kind.clone(), count / total)).collect();
        let shares = Vec::from_iter(
            self.common.iter().map(|(kind, part)| (kind.each.gpu_parts().1 as usize, part)),
        );
        self.fill.clear();
        for free in 0..=WHOLE_GPU as usize {
            let fitting = shares.iter().filter(|(share, _)| *share <= free);
            let (sum, parts) = fitting.fold((0.0, 0.0), |(sum, parts), &(share, part)| {
                (sum + part * (share as f32 + self.fill[free - share]), parts + part)
            });
            self.fill.push(sum / RARE.max(parts));
        }
        self.reviewed = self.stages;
    }

    /// A bit for each common kind that may run on the node.
    fn welcome(&self, node: &Node) -> u64 {
        let (reviewed, known) = node.welcome.get();
        if reviewed == self.reviewed {
            return known;
        }
        let empty = Room::empty_node(&node.spec);
        let may_run = |Kind { each, constraints }: &Kind| {
            constraints.iter().all(|c| node.spec.meets(c)) && empty.count(each) > 0
        };
        let bits = self
            .common
            .iter()
            .rev()
            .fold(0, |bits, (kind, _)| bits << 1 | u64::from(may_run(kind)));
        node.welcome.set((self.reviewed, bits));
        bits
    }

    fn worth(&self, node: &Node, free: &Free) -> f32 {
        let total = |value: &dyn Fn(i32) -> f32| {
            free.gpus.iter().map(|&(amount, gpus)| value(amount) * gpus as f32).sum::<f32>()
        };
        if free.gpus.iter().all(|&(_, gpus)| gpus == 0) {
            return 0.0;
        }
        let welcome = self.welcome(node);
        let kinds = self.common.iter().enumerate().filter(|(bit, _)| welcome >> bit & 1 == 1);
        let usable: f32 = kinds.map(|(_, (kind, part))| part * free.usable(&kind.each)).sum();
        let filled = total(&|amount| self.fill.get(amount as usize).copied().unwrap_or(0.0));
        // Until much has been seen, whole GPUs are taken to be wanted, with their part of the node.
        let whole = total(&|amount| (amount - amount % WHOLE_GPU as i32) as f32);
        let part = |free: i64, all: u64| (free.max(0) + 1) as f32 / (all + 1) as f32;
        let all = &node.spec.capacity;
        let left = part(free.cpu_millis, all.cpu_millis).min(part(free.memory_mib, all.memory_mib));
        usable + filled + whole * left.sqrt() * PRIOR_STAGES / (PRIOR_STAGES + self.reviewed as f32)
    }

    /// The least that a task lowers the node's worth by, and for a share, the GPU where it does.
    /// `room` is the part of the node that the task may use.
    pub(crate) fn loss(
        &self,
        node: &Node,
        room: &Room,
        each: &Resources,
    ) -> (f32, Option<Devices>) {
        let free = Free::of(&node.free);
        let before = self.worth(node, &free);
        let loss = |amount: i32| before - self.worth(node, &free.less(each, amount));
        if !each.is_gpu_share() {
            return (loss(WHOLE_GPU as i32), None);
        }
        let amount = |device: &u16| node.free.gpus[usize::from(*device)];
        let mut devices: Devices = room.open_gpus(each).collect();
        devices.sort_by_key(amount);
        devices.dedup_by_key(|device| amount(device));
        let losses =
            devices.iter().map(|device| (loss(amount(device)), Some(Devices::from([*device]))));
        losses.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or((f32::MAX, None))
    }
}
