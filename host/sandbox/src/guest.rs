//! All that a running policy can reach, and the meters on it.

use std::{collections::BTreeMap, time::Duration};

use heddle_core::{AskId, AttemptId, Cluster, Instant, NodeId, Refusal};
use rand::SeedableRng;
use rand_chacha::ChaCha20Rng;
use rustix::time::{ClockId, clock_gettime};

use crate::{
    FaultKind, Limits,
    bindings::{cluster, log, types, units},
    limits::{CPU_PER_ITEM, MEMORY_PER_ITEM},
    lines::Lines,
    output::Output,
};

pub(crate) const LINE_BYTES: usize = 1_000;
const STEPS_PER_ITEM: u64 = 50;

/// A policy's text, cut to a length that is safe to keep.
pub(crate) fn clipped(mut text: String) -> String {
    if text.len() > LINE_BYTES {
        text.truncate(text.floor_char_boundary(LINE_BYTES));
        text.push('…');
        text.shrink_to_fit();
    }
    text
}

pub fn thread_cpu_time() -> Duration {
    Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default()
}

/// Stops a call, and tells [`crate::Instance`] which limit did it.
#[derive(Debug, thiserror::Error)]
#[error("{1}")]
pub(crate) struct Overrun(pub(crate) FaultKind, String);

/// What the call in progress may do to the cluster.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Rights {
    None,
    Copies,
    Plans,
    All,
}

pub(crate) struct Guest {
    limits: Limits,
    /// The real cluster during a round, and otherwise an empty stand-in.
    pub(crate) cluster: Box<Cluster>,
    pub(crate) rights: Rights,
    plan_effort: u64,
    pub(crate) now: Instant,
    /// How much state the policy has to keep, which raises its memory limit.
    pub(crate) state_items: u64,
    pub(crate) memory_bytes: u64,
    /// How much work this call has done, which raises its time limit.
    call_items: u32,
    /// The thread's CPU time at the call's first interruption. Short calls never read the clock.
    call_began: Option<Duration>,
    pub(crate) refusals: BTreeMap<Refusal, u64>,
    pub(crate) output: Output,
    /// `None` unless it imports them.
    pub(crate) lines: Option<Lines>,
    pub(crate) random: ChaCha20Rng,
    /// How many WASI resources it holds.
    pub(crate) handles: u32,
}

impl Guest {
    pub(crate) fn new(limits: Limits, has_lines: bool) -> Self {
        Self {
            limits,
            cluster: Box::default(),
            rights: Rights::None,
            plan_effort: 0,
            now: 0,
            state_items: 0,
            memory_bytes: 0,
            call_items: 0,
            call_began: None,
            refusals: BTreeMap::new(),
            output: Output::new(limits.output),
            lines: has_lines.then(Lines::default),
            random: ChaCha20Rng::seed_from_u64(0),
            handles: 0,
        }
    }

    pub(crate) fn begin_call(&mut self, items: usize) {
        self.call_items = items.try_into().unwrap_or(u32::MAX);
        self.call_began = None;
        self.plan_effort = heddle_core::limits::PLAN_EFFORT;
    }

    /// Counts the thread's CPU time, so that a paused or starved host blames no policy.
    pub(crate) fn check_cpu_time(&mut self) -> Result<(), Overrun> {
        let now = thread_cpu_time();
        let used = now.saturating_sub(*self.call_began.get_or_insert(now));
        let allowed = Duration::from_millis(self.limits.cpu_time) + CPU_PER_ITEM * self.call_items;
        if used <= allowed {
            return Ok(());
        }
        let allowed = heddle_core::units::duration(allowed.as_millis() as u64);
        Err(Overrun(FaultKind::CpuTime, format!("it used more than {allowed} of CPU time")))
    }

    fn grow(&mut self, bytes: u64) -> wasmtime::Result<bool> {
        let allowed = self.limits.memory + MEMORY_PER_ITEM * self.state_items;
        if self.memory_bytes.saturating_add(bytes) > allowed {
            let allowed = heddle_core::units::size(allowed >> 20);
            let message = format!("it asked for more than {allowed} of memory");
            return Err(Overrun(FaultKind::Memory, message).into());
        }
        self.memory_bytes += bytes;
        Ok(true)
    }

    fn act<T>(
        &mut self,
        needed: Rights,
        action: impl FnOnce(&mut Cluster) -> Result<T, Refusal>,
    ) -> Result<T, cluster::Refusal> {
        let result = if [needed, Rights::All].contains(&self.rights) {
            action(&mut self.cluster)
        } else {
            Err(Refusal::NotAllowed)
        };
        result.map_err(|refusal| {
            self.count(refusal);
            refusal.into()
        })
    }

    /// The first mistake of each kind is explained in the policy's own output.
    pub(crate) fn count(&mut self, refusal: Refusal) {
        let count = self.refusals.entry(refusal).or_default();
        *count += 1;
        let hint = match refusal {
            Refusal::UnknownId => "no ask, attempt or node has that id now",
            Refusal::NothingPending => "the ask has no task that waits for room",
            _ => {
                "it acted outside `schedule`, on part of a gang, or on a node or victim that is ruled out"
            }
        };
        if *count == 1 && refusal.is_mistake() {
            let line = format!("(the host refused an action as {}: {hint})", <&str>::from(refusal));
            log::Host::print(self, line);
        }
    }
}

impl wasmtime::ResourceLimiter for Guest {
    fn memory_growing(
        &mut self,
        from: usize,
        to: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow(to.saturating_sub(from) as u64)
    }

    fn table_growing(
        &mut self,
        from: usize,
        to: usize,
        _: Option<usize>,
    ) -> wasmtime::Result<bool> {
        self.grow((to.saturating_sub(from) as u64).saturating_mul(size_of::<usize>() as u64))
    }

    fn instances(&self) -> usize {
        256
    }

    /// Each one reserves gigabytes of address space, however small it is.
    fn memories(&self) -> usize {
        8
    }
}

impl types::Host for Guest {}

impl log::Host for Guest {
    fn print(&mut self, line: String) {
        self.output.print(self.now, line);
    }
}

impl units::Host for Guest {
    fn parse_duration(&mut self, text: String) -> Result<u64, String> {
        heddle_core::units::parse_duration(&clipped(text)).map_err(|cause| cause.to_string())
    }

    fn show_duration(&mut self, time: u64) -> String {
        heddle_core::units::duration(time)
    }

    fn show_resources(&mut self, amounts: types::Resources) -> String {
        heddle_core::Resources::from(amounts).to_string()
    }
}

impl cluster::Host for Guest {
    fn openings(&mut self) -> Vec<cluster::Opening> {
        let openings = self.cluster.openings().into_iter();
        openings.map(|o| cluster::Opening { shape: o.shape.0, within: o.within }).collect()
    }

    fn place(
        &mut self,
        ask: u64,
        to: cluster::Target,
        at_most: u32,
        expected: Option<u64>,
    ) -> Result<Vec<cluster::Started>, cluster::Refusal> {
        let started = self
            .act(Rights::All, |cluster| cluster.place(AskId(ask), &to.into(), at_most, expected))?;
        self.call_items = self.call_items.saturating_add(started.len() as u32);
        self.lines.iter_mut().for_each(|lines| lines.note_starts(ask, started.len() as u32));
        let started = started.into_iter();
        Ok(started.map(|s| cluster::Started { attempt: s.attempt.0, node: s.node.0 }).collect())
    }

    fn allowance(&mut self, ask: u64) -> u32 {
        self.cluster.allowance(AskId(ask)).unwrap_or(0)
    }

    fn candidates(&mut self, ask: u64, limit: u32) -> Vec<cluster::Candidate> {
        let convert = |found: heddle_core::Candidate| cluster::Candidate {
            node: found.node.0,
            free: (&found.free).into(),
            free_millis_by_gpu: found.free_millis_by_gpu,
        };
        self.cluster.candidates(AskId(ask), limit).into_iter().map(convert).collect()
    }

    fn reserve(&mut self, ask: u64, patient: bool) -> Result<Option<u64>, cluster::Refusal> {
        self.act(Rights::All, |cluster| cluster.reserve(AskId(ask), patient))
    }

    fn speculate(
        &mut self,
        attempt: u64,
        nodes: Vec<u32>,
    ) -> Result<cluster::Started, cluster::Refusal> {
        let nodes: Vec<_> = nodes.into_iter().map(NodeId).collect();
        let copy =
            self.act(Rights::Copies, |cluster| cluster.speculate(AttemptId(attempt), &nodes))?;
        self.call_items = self.call_items.saturating_add(1);
        Ok(cluster::Started { attempt: copy.attempt.0, node: copy.node.0 })
    }

    fn plan(&mut self, draft: cluster::Draft) -> Result<cluster::Forecast, String> {
        let (before, mut effort) = (self.plan_effort, self.plan_effort);
        let answer =
            self.act(Rights::Plans, |cluster| Ok(cluster.plan(&draft.into(), &mut effort)));
        // The size of a user's job must not get the policy stopped.
        self.call_items =
            self.call_items.saturating_add(((before - effort) / STEPS_PER_ITEM) as u32);
        self.plan_effort = effort;
        let forecast = answer.map_err(|_| "no plan may be made now")?.map_err(|e| e.to_string())?;
        Ok(cluster::Forecast { ends: forecast.ends, promised: forecast.is_promised })
    }

    fn unplanned(&mut self) -> Vec<u64> {
        self.cluster.unplanned().into_iter().map(|job| job.0).collect()
    }

    fn last_reserved(&mut self) -> Vec<u64> {
        self.cluster.last_reserved().into_iter().map(|ask| ask.0).collect()
    }

    fn preemptible(&mut self, queue: String, limit: u32) -> Vec<types::Attempt> {
        self.cluster.preemptible(&queue, limit).iter().map(Into::into).collect()
    }

    fn make_room(
        &mut self,
        ask: u64,
        victims: Vec<u64>,
    ) -> Result<Vec<types::Attempt>, cluster::Refusal> {
        let victims: Vec<_> = victims.into_iter().map(AttemptId).collect();
        let ended = self.act(Rights::All, |cluster| cluster.make_room(AskId(ask), &victims))?;
        self.call_items = self.call_items.saturating_add(1 + ended.len() as u32);
        Ok(ended.iter().map(Into::into).collect())
    }
}
