//! Why work waits, as far as the core can tell.

use std::{collections::BTreeSet, fmt};

use super::{Cluster, Refusal, search::allot};
use crate::{
    AskId, Condition, JobId, JobSpec, Limit, Millis, Name, Node, NodeSpec, NodeState, Resources,
    StageSpec,
    pool::Order,
    queue::{Charge, Seat},
    resources::Room,
    shape::{Layout, Shape},
    units,
};

/// How many waiting asks of each shape, and in all, [`Cluster::startable_asks`] looks at.
const SAMPLE_PER_SHAPE: usize = 16;
const SAMPLE: usize = 256;
/// How many jobs or stages a reason lists.
const LISTED: usize = 5;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Wait {
    Held,
    /// It was put off, for this much longer.
    Early(Millis),
    /// Its tasks are between their retries.
    Resting,
    /// As many of its tasks are running as it allows.
    AtOnce(u32),
    Jobs(Condition, Vec<JobId>),
    Stages(Vec<Name>),
    GangStopping,
    /// Its master has asked for other containers more urgently.
    Outranked,
    NoNodeReady,
    /// This node could hold it, and no ready one could.
    Drained(Name),
    /// No ready node could hold it even when empty, for the stated cause.
    TooLarge(String),
    Limit(Limit),
    /// Other tasks are being preempted for it.
    Promised,
    /// It is holding out for a preferred node, for this much longer at most.
    Near(Millis),
    NoRoom {
        each: Resources,
        members: u32,
        /// How soon time limits make room, and how many others wait and might take that.
        outlook: Option<(Millis, usize)>,
    },
    /// Room is being gathered for it. Time limits may tell how long that takes at most.
    Reserving(Option<Millis>),
    /// It fits, but would delay this job.
    HeldFor(JobId),
    /// Its next task has a slot, which begins in this time.
    Booked(Millis),
    /// It fits, but might not end before room is due to a hard deadline.
    HeldForDeadline,
    /// It could start now, so only the policy knows.
    Policy,
}

fn list<T: fmt::Display>(items: &[T]) -> String {
    let names: Vec<_> = items.iter().take(LISTED).map(T::to_string).collect();
    names.join(", ") + if items.len() > LISTED { " and more" } else { "" }
}

impl Wait {
    /// How soon it is expected to start, if nothing more urgent comes.
    pub fn expected(&self) -> Option<Millis> {
        match *self {
            Self::Early(wait)
            | Self::Booked(wait)
            | Self::NoRoom { outlook: Some((wait, 0)), .. } => Some(wait),
            Self::Reserving(wait) => wait,
            _ => None,
        }
    }
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Held => f.write_str("it is held, until `heddle release`"),
            Self::Early(wait) => write!(f, "may not start for another {}", units::duration(*wait)),
            Self::Resting => f.write_str("waits out its retry delay"),
            Self::AtOnce(most) => write!(f, "it may run only {most} of its tasks at once"),
            Self::Jobs(Condition::Success, jobs) => write!(f, "waits for job {} to succeed", list(jobs)),
            Self::Jobs(Condition::Failure, jobs) => write!(f, "waits for job {} to fail", list(jobs)),
            Self::Jobs(Condition::Any, jobs) => write!(f, "waits for job {} to end", list(jobs)),
            Self::Stages(stages) => write!(f, "waits for stage {} to succeed", list(stages)),
            Self::GangStopping => f.write_str("runs again once the rest of its gang has stopped"),
            Self::Outranked => f.write_str("waits for its master's more urgent asks"),
            Self::NoNodeReady => f.write_str("no node is ready yet, so it waits for an agent"),
            Self::Drained(node) => write!(f, "it needs a node that is drained, such as {node}"),
            Self::TooLarge(cause) => write!(f, "no node can hold it: {cause}"),
            Self::Limit(limit) => limit.fmt(f),
            Self::Promised => f.write_str("starts once the tasks preempted for it have stopped"),
            Self::Near(wait) => {
                write!(f, "waits up to {} more for a node that it prefers", units::duration(*wait))
            }
            Self::NoRoom { each, members, outlook } => {
                match members {
                    1 => write!(f, "waits for a node with {each} free")?,
                    _ => write!(f, "waits for room for all {members} tasks at once, each with {each}")?,
                }
                let Some((wait, rivals)) = *outlook else { return Ok(()) };
                write!(f, "; time limits make that within {}", units::duration(wait))?;
                f.write_str(if rivals > 0 { ", but other work may go first" } else { "" })
            }
            Self::Reserving(None) => f.write_str("is next in line, and waits for tasks to end"),
            Self::Reserving(Some(wait)) => {
                write!(f, "is next in line, with room reserved within {}", units::duration(*wait))
            }
            Self::HeldFor(job) => write!(f, "the room that it could use is reserved for job {job}"),
            Self::Booked(wait) => write!(f, "has room booked, within {}", units::duration(*wait)),
            Self::HeldForDeadline => f.write_str(
                "the room that it could use is promised to a hard deadline; a shorter time limit may fit before that",
            ),
            Self::Policy => f.write_str("fits now, but the policy has not started it"),
        }
    }
}

impl Cluster {
    /// A reason for each of the job's first `limit` stages that have tasks yet to start.
    pub fn why(&mut self, job: JobId, limit: usize) -> Vec<(Name, Wait)> {
        self.review_shapes();
        self.asks_of(job).filter_map(|ask| self.why_ask(ask)).take(limit).collect()
    }

    /// The first of the job's stages that could not start even on an idle cluster, and why.
    pub fn misfit(&mut self, job: JobId) -> Option<(Name, Wait)> {
        self.review_shapes();
        let job = self.jobs.get(&job)?;
        job.stages.iter().filter(|stage| !stage.closed).find_map(|stage| {
            let wait = self.why_never(job.seat, &stage.spec, &self.shapes[stage.shape])?;
            Some((stage.spec.name.clone(), wait))
        })
    }

    /// Why one of the job's stages could not start even on an idle cluster, if so.
    pub fn why_too_large(&mut self, job: &JobSpec) -> Option<String> {
        self.review_shapes();
        let seat = self.ledger.seat(&job.queue, &job.owner.user);
        let wait = job.stages.iter().find_map(|stage| {
            let nodes = &self.ledger.queue(seat).settings.nodes;
            let id = self.shapes.acquire(
                AskId::default(),
                stage,
                nodes,
                &job.owner.user,
                &mut self.fleet,
            );
            let wait = self.why_never(seat, stage, &self.shapes[id]);
            self.shapes.release(id, &mut self.fleet);
            wait
        });
        wait.map(|wait| match wait {
            Wait::TooLarge(cause) => cause,
            other => other.to_string(),
        })
    }

    pub(super) fn why_never(&self, seat: Seat, stage: &StageSpec, shape: &Shape) -> Option<Wait> {
        if !shape.holdable {
            return Some(self.why_not_holdable(shape));
        }
        self.ledger.never_allows(Charge::new(seat, stage)).map(Wait::Limit)
    }

    fn why_ask(&mut self, ask: AskId) -> Option<(Name, Wait)> {
        let (job, stage) = self.stage(ask)?;
        let (name, shape) = (stage.spec.name.clone(), &self.shapes[stage.shape]);
        let wait = if stage.progress.gang_restarting {
            Wait::GangStopping
        } else if stage.unstarted() == 0 {
            return None;
        } else if job.is_held {
            Wait::Held
        } else if !shape.holdable {
            self.why_not_holdable(shape)
        } else if let Some(&condition) = job.parents.values().next() {
            let alike = job.parents.iter().filter(|(_, own)| **own == condition);
            Wait::Jobs(condition, alike.map(|(id, _)| *id).take(LISTED + 1).collect())
        } else if stage.waits_for > 0 {
            let earlier = stage.spec.after.iter().map(|&index| &job.stages[index as usize]);
            Wait::Stages(earlier.filter(|s| !s.closed).map(|s| s.spec.name.clone()).collect())
        } else if job.not_before > 0 {
            Wait::Early(job.not_before - self.now)
        } else if stage.resting == stage.unstarted() {
            Wait::Resting
        } else if let Some(most) =
            stage.spec.pacing().at_once.filter(|&n| stage.progress.running >= n)
        {
            Wait::AtOnce(most)
        } else if let Some(slot) = self.plans.slots.get(&ask).and_then(|slots| slots.front()) {
            Wait::Booked(slot.start.saturating_sub(self.now))
        } else if stage.promised > 0 {
            Wait::Promised
        } else if stage.spec.role.is_containers() && !self.fits_beside_master(job, stage) {
            Wait::TooLarge("its own master has part of the only one that is large enough".into())
        } else if job.is_outranked(stage) {
            Wait::Outranked
        } else if let Err(limit) = self.ledger.allowance(job.charge(stage)) {
            Wait::Limit(limit)
        } else {
            let (id, each, members) = (stage.shape, shape.need.each.clone(), shape.need.members());
            let patience = shape.skipping.map_or(0, |s| s.until.saturating_sub(self.now));
            match (self.could_start(ask), self.reservations.start_of(ask)) {
                (Ok(()), _) if patience > 0 => Wait::Near(patience),
                (Ok(()), _) => Wait::Policy,
                (_, Some(start)) => Wait::Reserving(start.map(|at| at.saturating_sub(self.now))),
                (Err(Refusal::Reserved), _) => {
                    self.holder(&each).map_or(Wait::HeldForDeadline, Wait::HeldFor)
                }
                _ => {
                    let (start, rivals) = (self.foresee(id), self.waiting_asks.saturating_sub(1));
                    Wait::NoRoom {
                        each,
                        members,
                        outlook: start.map(|at| (at.saturating_sub(self.now), rivals)),
                    }
                }
            }
        };
        Some((name, wait))
    }

    fn holder(&self, each: &Resources) -> Option<JobId> {
        let held = self.reservations.held().iter().map(|&node| &self.fleet[node]);
        let mut holds = held.filter(|node| node.free.count(each) > 0).flat_map(|node| &node.hold);
        holds.next().map(|hold| hold.ask.job())
    }

    fn could_start(&mut self, ask: AskId) -> Result<(), Refusal> {
        let (shape, _, claim) = self.request(ask, None)?;
        let (job, stage) = self.stage(ask).ok_or(Refusal::UnknownId)?;
        let allowance = self.ledger.allowance(job.charge(stage));
        allowance.map_err(|_| Refusal::OverLimit)?;
        let shape = &mut self.shapes[shape];
        allot(shape, &self.fleet, claim, Order::Any, shape.need.members()).map(drop)
    }

    /// A sample, oldest first, of the asks that could start now if the policy chose.
    pub fn startable_asks(&mut self) -> Vec<AskId> {
        self.review_shapes();
        let mut shapes: BTreeSet<_> = self.openings().into_iter().map(|open| open.shape).collect();
        // An ask is not hindered by its own reservation, which `openings` cannot know.
        let holds = self.reservations.held().iter().flat_map(|&node| &self.fleet[node].hold);
        let mut asks: BTreeSet<_> = holds.map(|hold| hold.ask).collect();
        while let Some(shape) = shapes.pop_first() {
            asks.extend(self.shapes[shape].waiting.iter().take(SAMPLE_PER_SHAPE));
        }
        asks.into_iter().filter(|&ask| self.could_start(ask).is_ok()).take(SAMPLE).collect()
    }

    fn why_not_holdable(&self, shape: &Shape) -> Wait {
        let is_suitable = |node: &&Node| {
            self.fleet.pools[shape.pool.0].admits(node)
                && shape.need.slots(&Room::empty_node(&node.spec), 0) > 0
        };
        // A gang may be too large even with it.
        let drained = self.nodes().iter().filter(|node| node.is_drained).find(is_suitable);
        if let Some(node) = drained.filter(|_| shape.need.members() == 1) {
            return Wait::Drained(node.spec.name.clone());
        }
        let ready = || self.nodes().iter().filter(|node| node.state == NodeState::Ready);
        if ready().next().is_none() {
            return Wait::NoNodeReady;
        }
        let (need, each) = (&shape.need, &shape.need.each);
        if !ready().any(|node| node.spec.users.include(&need.user)) {
            let cause = "no ready node runs this user's jobs; `heddle nodes` says whose each runs";
            return Wait::TooLarge(cause.into());
        }
        let is_welcome = ready().all(|node| node.spec.users.include(&need.user));
        let open = if is_welcome { "" } else { " that runs this user's jobs" };
        let pool = &self.fleet.pools[shape.pool.0];
        let sizes: Vec<_> = pool.nodes().map(|node| &*self.fleet[node].spec).collect();
        if sizes.is_empty() {
            return Wait::TooLarge(format!("no ready node{open} has {}", list(&need.constraints)));
        }
        let among = if need.constraints.is_empty() { "node" } else { "matching node" };
        let among = format!("{among}{open}");
        let short = |amount: &dyn Fn(&Resources) -> u64, show: &dyn Fn(u64) -> String| {
            let most = sizes.iter().map(|size| amount(&size.capacity)).max().unwrap_or(0);
            let (wanted, has) = (show(amount(each)), show(most));
            (amount(each) > most)
                .then(|| format!("it needs {wanted}, and the largest {among} has {has}"))
        };
        let named = |(name, _): &(Name, u64)| short(&|r| r.named(name), &|n| format!("{n} {name}"));
        let cause = short(&|r| r.cpu_millis, &|n| units::counted(n, "CPU"))
            .or_else(|| short(&|r| r.memory_mib, &|n| units::size(n) + " of memory"))
            .or_else(|| short(&|r| r.gpu_millis, &|n| units::counted(n, "GPU")))
            .or_else(|| {
                let gpus = sizes.iter().flat_map(|node| node.gpus.iter());
                let most = gpus.map(|gpu| gpu.memory_mib).max().unwrap_or(0);
                let needed = each.gpu_memory_mib;
                (needed > most).then(|| {
                    format!(
                        "it needs {needed} MiB of GPU memory, and the largest GPU has {most} MiB"
                    )
                })
            })
            .or_else(|| each.other.iter().find_map(named));
        Wait::TooLarge(cause.unwrap_or_else(|| match need.layout {
            Layout::Gang { members, .. } => {
                let slots = |size: &&NodeSpec| need.slots(&Room::empty_node(size), 0);
                let most: u32 = sizes.iter().map(slots).sum();
                format!("the gang has {members} tasks of {each}, and the ready nodes hold {most}")
            }
            _ => format!("no one {among} has all of {each}"),
        }))
    }
}
