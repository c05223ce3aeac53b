//! Seeded random histories, driven by a policy that tries anything.

use std::collections::{BTreeMap, BTreeSet};

use heddle_core::*;
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};

use crate::rig::*;

#[derive(Debug, Clone)]
enum Step {
    Join(u8, u64, u64, bool),
    Silence(Index),
    Drain(u32, bool),
    Submit(Vec<(StageSpec, Option<Index>)>, Option<Index>, (&'static str, &'static str)),
    SetQueues(&'static str),
    MakeRoom(Index, Index),
    SubmitHard(Vec<(StageSpec, Option<Index>)>, Millis, (&'static str, &'static str)),
    Plan(Index, bool),
    Speculate(Index),
    Cancel(Index),
    Amend(Index, Amendment),
    Hold(Index, bool),
    Requeue(Index),
    Place(Index, Target, u32),
    Reserve(Index, bool),
    End(Index, i32),
    Wait(Millis),
    NewRound,
    SubmitMaster(StageSpec, bool, (&'static str, &'static str)),
    Request(Index, RequestKey, RequestChange),
    Release(Index),
}

const TREES: &[&str] = &[
    r#"queue = [{ name = "root", preempt = true, min-run-time = 0 }, { name = "a" }, { name = "b" }]"#,
    r#"queue = [
        { name = "root", preempt = true, min-run-time = "1m", user-max-running-jobs = 3 },
        { name = "a", maximum = "60%", nodes = { rack = "a" } },
        { name = "a.x", user-maximum = { cpus = 5 } },
    ]"#,
    r#"queue = [{ name = "b", max-running-jobs = 1, preempt = true, min-run-time = 0 }]"#,
];

fn stage() -> impl Strategy<Value = StageSpec> + Clone {
    let each = (1..4_u64, 0..3_u64, prop::sample::select(&[0, 0, 0, 300, 1_000, 2_000][..]));
    let layout = (1..6_u32, prop::bool::weighted(0.3), prop::option::weighted(0.2, Just(1)));
    let running =
        (prop::option::of(1..200_000_u64), 0..2_u32, any::<bool>(), prop::bool::weighted(0.2));
    (each, layout, running).prop_map(|(each, layout, (time_limit, retries, requeue, choosy))| {
        StageSpec {
            each: Resources { memory_mib: each.1, gpu_millis: each.2, ..Resources::cpus(each.0) },
            constraints: choosy
                .then(|| Constraint { key: "rack".into(), values: "a".into() })
                .into_iter()
                .collect(),
            tasks: layout.0,
            gang: layout.1,
            tasks_per_node: layout.2,
            time_limit,
            retries,
            speculative: !layout.1 && each.1 > 0,
            pacing: (each.0 == 2).then(|| {
                let at_once = (!layout.1).then_some(2);
                Pacing { at_once, retry_delay: 40_000, grace: Some(30_000), warning: Some(0) }
                    .into()
            }),
            requeue_on: RequeueOn { lost: requeue, timeout: requeue, preempt: requeue },
            ..StageSpec::default()
        }
    })
}

fn step() -> impl Strategy<Value = Step> {
    let any = any::<Index>;
    let pin = (0..14_u32, prop::collection::vec(0..3_u32, 0..3));
    let target = prop_oneof![
        3 => Just(Target::Pack),
        1 => Just(Target::Spread),
        1 => pin.prop_map(|(node, gpus)| Target::On { node: NodeId(node), gpus }),
    ];
    let stages = prop::collection::vec((stage(), prop::option::of(any())), 1..4);
    let seat =
        (prop::sample::select(&["ada", "bob"][..]), prop::sample::select(&["a", "b", "a.x"][..]));
    let place = (prop::sample::select(&["0", "1", "2", "/a", "/b"][..]), 0..3_u32, prop::bool::ANY);
    let places = prop::collection::vec(place, 0..3);
    prop_oneof![
        4 => (0..12_u8, 1..9_u64, 0..3_u64, prop::bool::ANY).prop_map(|(n, c, g, r)| Step::Join(n, c, g, r)),
        1 => any().prop_map(Step::Silence),
        1 => (0..12_u32, prop::bool::ANY).prop_map(|(node, is_on)| Step::Drain(node, is_on)),
        1 => (stages.clone(), 0..2_000_000_u64, seat.clone()).prop_map(|(s, d, to)| Step::SubmitHard(s, d, to)),
        4 => (any(), prop::bool::ANY).prop_map(|(first, preempts)| Step::Plan(first, preempts)),
        5 => any().prop_map(Step::Speculate),
        4 => (stages, prop::option::weighted(0.2, any()), seat.clone()).prop_map(|(s, a, to)| Step::Submit(s, a, to)),
        1 => prop::sample::select(TREES).prop_map(Step::SetQueues),
        6 => (any(), any()).prop_map(|(ask, first)| Step::MakeRoom(ask, first)),
        1 => any().prop_map(Step::Cancel),
        3 => (any(), prop::option::of(-2..3), prop::option::of(1..200_000_u64), prop::option::weighted(0.3, seat.clone())).prop_map(|(job, priority, time_limit, to)| {
            Step::Amend(job, Amendment { priority, time_limit, queue: to.map(|to| to.1.into()), ..Amendment::default() })
        }),
        2 => (any(), prop::bool::weighted(0.3)).prop_map(|(job, is_held)| Step::Hold(job, is_held)),
        1 => any().prop_map(Step::Requeue),
        14 => (any(), target, 0..8_u32).prop_map(|(ask, to, most)| Step::Place(ask, to, most)),
        3 => (any(), prop::bool::ANY).prop_map(|(ask, patient)| Step::Reserve(ask, patient)),
        9 => (any(), prop::sample::select(&[0, 0, 0, 1][..])).prop_map(|(a, code)| Step::End(a, code)),
        2 => (0..300_000_u64).prop_map(Step::Wait),
        4 => Just(Step::NewRound),
        2 => (stage(), prop::bool::ANY, seat).prop_map(|(stage, keeps, to)| Step::SubmitMaster(stage, keeps, to)),
        6 => (any(), (0..3, 0..2_u64), 0..5_u32, prop::bool::weighted(0.7), places).prop_map(|(job, key, count, relax, places)| {
            Step::Request(job, key, crate::applications::wanted(key.0, count, relax, &places))
        }),
        1 => any().prop_map(Step::Release),
    ]
}

/// What a policy knows, from events alone. It rejects events that come out of order.
#[derive(Debug, Clone, Default, PartialEq)]
struct Mirror {
    nodes: BTreeSet<NodeId>,
    queues: BTreeMap<Name, QueueView>,
    jobs: BTreeMap<JobId, JobView>,
    asks: BTreeMap<AskId, AskView>,
    attempts: BTreeSet<AttemptId>,
}

impl Mirror {
    fn observe(&mut self, events: impl IntoIterator<Item = Event>) {
        for event in events {
            match event {
                Event::NodeChanged(id, _) => assert!(self.nodes.insert(id)),
                Event::NodeRemoved(id) => assert!(self.nodes.remove(&id)),
                Event::JobChanged(job) => _ = self.jobs.insert(job.id, job),
                Event::JobRemoved(id) => assert!(self.jobs.remove(&id).is_some()),
                Event::AskChanged(ask) => {
                    assert!(self.jobs.contains_key(&ask.id.job()));
                    self.asks.insert(ask.id, ask);
                }
                Event::AskRemoved(id) => assert!(self.asks.remove(&id).is_some()),
                Event::AttemptRunning(attempt) => {
                    assert!(
                        self.asks.contains_key(&attempt.ask) && self.attempts.insert(attempt.id)
                    );
                }
                Event::AttemptEnded { attempt, .. } => assert!(self.attempts.remove(&attempt)),
                Event::QueueChanged(queue) => {
                    assert!(queue.parent.iter().all(|parent| self.queues.contains_key(parent)));
                    self.queues.insert(queue.name.clone(), (*queue).clone());
                }
                Event::QueueRemoved(name) => {
                    assert!(self.queues.remove(&name).is_some());
                    assert!(self.jobs.values().all(|job| job.queue != name));
                }
                Event::Progressed { attempt, .. } => assert!(self.attempts.contains(&attempt)),
                Event::NodePaced(..) | Event::LimitEased(_) | Event::Used(_) | Event::Ran(_) => {}
            }
        }
    }

    fn of(cluster: &Cluster) -> Self {
        let mut mirror = Self::default();
        mirror.observe(Replay::new(Topics::ALL).next_chunk(cluster, usize::MAX));
        mirror
    }
}

/// What a store would hold, from effects alone.
#[derive(Default)]
struct Disk {
    jobs: BTreeMap<JobId, SavedJob>,
    started: BTreeSet<(AskId, u32, u32)>,
    succeeded: BTreeSet<(AskId, u32)>,
    /// On request.
    requeued: BTreeSet<AskId>,
    reserved: BTreeSet<AskId>,
}

impl Disk {
    fn submit(&mut self, cluster: &mut Cluster, spec: JobSpec) {
        let (id, submitted) = (cluster.submit(spec.clone()).unwrap(), cluster.now());
        let stages = vec![SavedStage::default(); spec.stages.len()];
        self.jobs
            .insert(id, SavedJob { id, spec, submitted, verdict: None, stages, running: vec![] });
    }

    fn write(&mut self, effect: Effect) {
        match effect {
            Effect::Started(attempt) => {
                let Task { index, attempt: number, .. } = attempt.task;
                assert!(
                    self.started.insert((attempt.ask, index, number)),
                    "an attempt started twice"
                );
                let job = self.jobs.get_mut(&attempt.ask.job()).unwrap();
                let spec = &job.spec.stages[attempt.ask.stage() as usize];
                let most = (spec.retries + 1) * if spec.speculative { 1_000 } else { 1 };
                assert!(
                    number <= most || spec.requeue_on.lost || self.requeued.contains(&attempt.ask),
                    "a task ran unasked"
                );
                assert!(
                    !self.succeeded.contains(&(attempt.ask, index)),
                    "a finished task ran again"
                );
                job.stages[attempt.ask.stage() as usize]
                    .requeued
                    .retain(|(task, _)| task.index != index);
                job.running.push(attempt);
            }
            Effect::Stopping(attempt) => {
                let running = &mut self.jobs.get_mut(&attempt.ask.job()).unwrap().running;
                running.iter_mut().find(|a| a.id == attempt.id).unwrap().stopping =
                    attempt.stopping;
            }
            Effect::Ended { attempt, ending, .. } => {
                let is_gang =
                    self.jobs[&attempt.ask.job()].spec.stages[attempt.ask.stage() as usize].gang;
                if ending.outcome == Outcome::Succeeded && !is_gang {
                    assert!(
                        self.succeeded.insert((attempt.ask, attempt.task.index)),
                        "a task won twice"
                    );
                }
                self.jobs
                    .get_mut(&attempt.ask.job())
                    .unwrap()
                    .running
                    .retain(|a| a.id != attempt.id);
            }
            Effect::Requeued { ask, task, not_before } => {
                self.stage(ask).requeued.push((task, not_before))
            }
            Effect::Retimed(attempt) => {
                let running = &mut self.jobs.get_mut(&attempt.ask.job()).unwrap().running;
                running.iter_mut().find(|a| a.id == attempt.id).unwrap().due = attempt.due;
            }
            Effect::Progressed { ask, progress } => self.stage(ask).progress = progress,
            Effect::Judged { job, verdict } => {
                self.jobs.get_mut(&job).unwrap().verdict = Some(verdict)
            }
            Effect::JobEnded { job, .. } => {
                assert!(self.jobs.remove(&job).unwrap().running.is_empty())
            }
            Effect::Planned { ask, slots } => self.stage(ask).slots = slots,
            Effect::Requested { ask, spec, wish, .. } => {
                let job = self.jobs.get_mut(&ask.job()).unwrap();
                if ask.stage() as usize == job.stages.len() {
                    job.stages.push(SavedStage::default());
                    job.spec.stages.push(StageSpec::default());
                }
                job.spec.stages[ask.stage() as usize] = *spec;
                self.stage(ask).wish = wish;
            }
            Effect::JobStarted { .. }
            | Effect::Used(_)
            | Effect::Ran(_)
            | Effect::Granted { .. } => {}
        }
    }

    fn stage(&mut self, ask: AskId) -> &mut SavedStage {
        &mut self.jobs.get_mut(&ask.job()).unwrap().stages[ask.stage() as usize]
    }

    fn restore(&self, original: &Cluster) -> Cluster {
        let mut cluster = Cluster::default();
        cluster.advance(original.now());
        cluster.restore_queues(original.queue_tree().clone());
        original
            .nodes()
            .iter()
            .for_each(|node| _ = cluster.describe_node(node.spec().clone()).unwrap());
        self.jobs.values().for_each(|job| cluster.restore_job(job.clone()).unwrap());
        cluster.finish_restoring();
        let ready = original.nodes().iter().filter(|node| node.state() == NodeState::Ready);
        ready.for_each(|node| cluster.node_ready(node.id()));
        cluster.take_events();
        cluster.check().unwrap();
        cluster
    }
}

fn pick<T: Copy>(index: &Index, items: impl IntoIterator<Item = T>) -> Option<T> {
    let items: Vec<_> = items.into_iter().collect();
    (!items.is_empty()).then(|| *index.get(&items))
}

/// Whether a task fits anywhere, worked out with no index.
fn fits_somewhere(cluster: &Cluster, spec: &StageSpec) -> bool {
    let (each, ready) = (&spec.each, |node: &&Node| node.state() == NodeState::Ready);
    cluster.nodes().iter().filter(ready).any(|node| {
        let (free, share) = (node.free(), each.gpu_millis.min(WHOLE_GPU));
        let devices =
            node.free_millis_by_gpu().iter().filter(|free| u64::from(**free) >= share).count();
        (spec.constraints.is_empty() || &*node.spec().rack == "a")
            && free.cpu_millis >= each.cpu_millis
            && free.memory_mib >= each.memory_mib
            && devices as u64 >= each.gpu_millis.div_ceil(WHOLE_GPU)
    })
}

fn spec(
    known: &Mirror,
    stages: &[(StageSpec, Option<Index>)],
    (user, queue): (&str, &str),
) -> Option<JobSpec> {
    let stages = (0..).zip(stages).map(|(position, (stage, earlier))| {
        let after = earlier.and_then(|earlier| pick(&earlier, 0..position));
        StageSpec { after: after.into_iter().collect(), ..stage.clone() }
    });
    let queue = known.queues.keys().find(|name| ***name == *queue).or(known.queues.keys().next());
    Some(JobSpec {
        owner: Owner { user: user.into(), groups: Vec::new() }.into(),
        queue: queue?.clone(),
        ..job(stages.collect::<Vec<_>>())
    })
}

fn apply(cluster: &mut Cluster, disk: &mut Disk, known: &Mirror, step: &Step) -> Option<()> {
    let waiting = || known.asks.values().filter(|ask| ask.pending > 0).map(|ask| ask.id);
    match step {
        Step::Join(name, count, gpus, in_rack) => {
            let capacity = Resources {
                memory_mib: 6,
                gpu_millis: gpus * WHOLE_GPU,
                ..Resources::cpus(*count)
            };
            let rack = if *in_rack { "a" } else { "b" }.into();
            let id = cluster.describe_node(NodeSpec { rack, ..node(name, capacity) }).unwrap();
            cluster.node_ready(id);
        }
        Step::Silence(node) => cluster.node_unreachable(pick(node, known.nodes.iter().copied())?),
        Step::Drain(node, is_on) => cluster.set_drained(NodeId(*node), *is_on),
        Step::SetQueues(text) => cluster.set_queues(tree(text).unwrap()).unwrap(),
        Step::MakeRoom(ask, first) => {
            let ask = pick(ask, waiting())?;
            let queues = known.queues.keys().flat_map(|queue| cluster.preemptible(queue, 50));
            let mut victims: Vec<_> =
                queues.filter(|a| a.ask.job() != ask.job()).map(|a| a.id).collect();
            let first = first.index(victims.len() + 1);
            victims.rotate_left(first);
            let _ = cluster.make_room(ask, &victims);
        }
        Step::Submit(stages, parent, seat) => {
            let after = parent.and_then(|parent| pick(&parent, known.jobs.keys().copied()));
            let mut spec = spec(known, stages, *seat)?;
            [&mut spec.after, &mut spec.after_any, &mut spec.after_failed][stages.len() - 1]
                .extend(after);
            spec.not_before = (spec.stages[0].tasks == 3).then(|| cluster.now() + 100_000);
            disk.submit(cluster, spec);
        }
        Step::SubmitHard(stages, time, seat) => {
            let deadline = Some(cluster.now() + time);
            let mut spec = JobSpec { deadline, hard: true, ..spec(known, stages, *seat)? };
            for stage in &mut spec.stages {
                (stage.time_limit, stage.pacing) = (stage.time_limit.or(Some(50_000)), None);
            }
            disk.submit(cluster, spec);
        }
        Step::Plan(first, preempts) => {
            let mut jobs: Vec<_> = known.jobs.values().filter(|j| j.hard).map(|j| j.id).collect();
            jobs.drain(..first.index(jobs.len() + 1));
            let queues = known.queues.keys().filter(|_| *preempts);
            let victims = queues.flat_map(|queue| cluster.preemptible(queue, 50)).map(|a| a.id);
            let draft = Draft { jobs, victims: victims.collect(), not_before: 0, commit: true };
            let _ = cluster.plan(&draft, &mut 100_000);
        }
        Step::Speculate(attempt) => {
            let attempt = pick(attempt, known.attempts.iter().copied())?;
            cluster.report_progress(attempt, 0.5, 0);
            let copy = cluster.speculate(attempt, &[]).ok()?;
            assert_ne!(copy.node, cluster.attempt(attempt)?.node);
        }
        Step::Cancel(job) => {
            cluster
                .cancel(pick(job, known.jobs.keys().copied())?, Cancellation::ByUser("ada".into()))
                .unwrap();
        }
        Step::Amend(job, change) => {
            let job = pick(job, known.jobs.keys().copied())?;
            let JobSpec { queue, priority, stages, .. } = cluster.amend(job, change).ok()?;
            let spec = &mut disk.jobs.get_mut(&job)?.spec;
            (spec.queue, spec.priority, spec.stages) = (queue, priority, stages);
        }
        Step::Hold(job, is_held) => {
            let job = pick(job, known.jobs.keys().copied())?;
            cluster.hold(job, *is_held).ok()?;
            disk.jobs.get_mut(&job)?.spec.is_held = *is_held;
        }
        Step::Requeue(attempt) => {
            let attempt = pick(attempt, known.attempts.iter().copied())?;
            disk.requeued.insert(cluster.attempt(attempt)?.ask);
            cluster.requeue(attempt);
        }
        Step::Place(ask, target, at_most) => {
            let ask = pick(ask, waiting())?;
            let spec = &disk.jobs[&ask.job()].spec.stages[ask.stage() as usize];
            let is_free =
                cluster.queue_tree().file().queue.iter().all(|queue| queue.nodes.is_none())
                    && cluster.queue_tree().removed().is_empty();
            let fits = fits_somewhere(cluster, spec);
            let (shape, openings) = (known.asks[&ask].shape, cluster.openings());
            let is_open = openings.contains(&Opening { shape, within: None });
            let is_listed = openings.iter().any(|opening| opening.shape == shape);
            // An ask may use the room that is reserved for it, which is no opening.
            let is_unhindered = !spec.role.is_containers() && !disk.reserved.contains(&ask);
            let result = cluster.place(ask, target, *at_most, None);
            let is_judged = !matches!(result, Err(Refusal::NotAllowed | Refusal::OverLimit));
            if !matches!(target, Target::On { .. }) && is_judged {
                assert!(!is_open || result.is_ok(), "an opening was refused");
                assert!(is_listed || result.is_err() || !is_unhindered, "an opening was left out");
                let is_plain = is_free
                    && !spec.role.is_containers()
                    && !spec.gang
                    && spec.tasks_per_node.is_none();
                assert!(
                    !is_plain || fits == (result != Err(Refusal::NoRoom)),
                    "the search is wrong"
                );
            }
        }
        Step::Reserve(ask, patient) => {
            let ask = pick(ask, waiting())?;
            disk.reserved.insert(ask);
            let _ = cluster.reserve(ask, *patient);
        }
        Step::End(attempt, code) => {
            let attempt = pick(attempt, known.attempts.iter().copied())?;
            let stopped = cluster.attempt(attempt)?.stopping.is_some() && *code == 0;
            cluster.attempt_ended(attempt, Report { stopped, ..Report::new(Exit::Code(*code)) });
        }
        Step::Wait(time) => cluster.advance(cluster.now() + time),
        Step::NewRound => cluster.begin_round(),
        Step::SubmitMaster(stage, keeps_containers, seat) => {
            let role = Role::Master { keeps_containers: *keeps_containers };
            let stage = StageSpec { role, tasks: 1, speculative: false, ..stage.clone() };
            disk.submit(cluster, spec(known, &[(stage, None)], *seat)?);
        }
        Step::Request(job, key, change) => {
            let masters = known
                .asks
                .values()
                .filter(|ask| ask.running > 0 && cluster.role(ask.id).is_master());
            let job = pick(job, masters.map(|ask| ask.id.job()))?;
            cluster.request_containers(job, [(*key, change.clone())].into()).unwrap();
        }
        Step::Release(attempt) => cluster.release(pick(attempt, known.attempts.iter().copied())?),
    }
    Some(())
}

/// Drops what a restart or a replay may rightly change: ids of shapes and accounts, stages that ended
/// lately, and promises.
fn comparable(mut mirror: Mirror, cluster: &Cluster, live: &Mirror) -> Mirror {
    for ask in mirror.asks.values_mut() {
        (ask.shape, ask.account, ask.after) = (ShapeId(0), AccountId(0), Vec::new());
        ask.account_once_begun = AccountId(0);
        ask.pending += std::mem::take(&mut ask.promised);
        // Without its promise, a container may be behind a more urgent one.
        if cluster.role(ask.id).is_containers() && live.asks[&ask.id].promised > 0 {
            ask.blocked += std::mem::take(&mut ask.pending);
        }
    }
    mirror
}

/// Returns every effect.
fn play(steps: &[Step], replay_from: usize) -> Vec<Effect> {
    let (mut cluster, mut disk, mut effects) = (Cluster::default(), Disk::default(), Vec::new());
    cluster.set_queues(tree(TREES[0]).unwrap()).unwrap();
    let (mut known, mut newcomer, mut replay) =
        (Mirror::default(), Mirror::default(), Replay::new(Topics::ALL));
    for (number, step) in steps.iter().enumerate() {
        apply(&mut cluster, &mut disk, &known, step);
        cluster.check().unwrap();
        let events = cluster.take_events();
        newcomer.observe(events.iter().filter(|event| replay.covers(event)).cloned());
        known.observe(events);
        if number >= replay_from {
            newcomer.observe(replay.next_chunk(&cluster, 2));
        }
        for effect in cluster.take_effects() {
            effects.push(effect.clone());
            disk.write(effect);
        }
        let live = Mirror::of(&cluster);
        let comparable = |mirror| comparable(mirror, &cluster, &live);
        let truth = comparable(live.clone());
        assert_eq!(comparable(known.clone()), truth, "events and a replay disagree");
        assert_eq!(
            comparable(Mirror::of(&disk.restore(&cluster))),
            truth,
            "a restart changes the state"
        );
        if replay.is_done() {
            assert_eq!(comparable(newcomer.clone()), truth, "a replay in chunks went wrong");
        }
    }
    effects
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_history_keeps_the_invariants_and_survives_a_restart_after_each_step(
        steps in prop::collection::vec(step(), 50..200),
        replay_from in 0..150_usize,
    ) {
        prop_assert_eq!(play(&steps, replay_from), play(&steps, usize::MAX));
    }
}
