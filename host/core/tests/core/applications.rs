use heddle_core::*;

use crate::rig::*;

fn master(each: Resources) -> StageSpec {
    StageSpec { each, role: Role::Master { keeps_containers: false }, ..StageSpec::default() }
}

pub(crate) fn wanted(
    priority: i32,
    count: u32,
    relax: bool,
    places: &[(&str, u32, bool)],
) -> RequestChange {
    let requeue_on = RequeueOn { preempt: true, ..RequeueOn::default() };
    let spec = StageSpec { role: Role::Containers { priority }, requeue_on, ..cpus(1) };
    let places = places.iter().map(|&(place, count, relax)| (place.into(), Level { count, relax }));
    RequestChange { total: Some((Level { count, relax }, spec)), places: places.collect() }
}

impl Rig {
    fn application(&mut self) -> JobId {
        let ask = self.submit(master(Resources::cpus(1)));
        self.place(ask).unwrap();
        ask.job()
    }

    fn request(&mut self, job: JobId, key: RequestKey, change: RequestChange) {
        self.step(|cluster| cluster.request_containers(job, [(key, change)].into())).unwrap();
    }

    /// The nodes that the stage's containers get.
    fn grants(&mut self, job: JobId, stage: u32) -> Vec<u32> {
        let started = self.place(AskId::new(job, stage)).unwrap_or_default();
        started.iter().map(|started| started.node.0).collect()
    }
}

fn racked() -> Rig {
    let mut rig = Rig::default();
    for (name, rack) in ["x", "x", "y", "y"].into_iter().enumerate() {
        rig.add(NodeSpec { rack: rack.into(), ..node(name, Resources::cpus(3)) });
    }
    rig
}

#[test]
fn each_local_grant_counts_against_its_node_its_rack_and_the_total() {
    let mut rig = racked();
    let job = rig.application();
    rig.request(
        job,
        (0, 0),
        wanted(0, 3, false, &[("2", 1, true), ("3", 1, true), ("/y", 3, false)]),
    );
    let mut nodes = rig.grants(job, 1);
    nodes.sort();
    assert_eq!((nodes, rig.0.take_events().is_empty()), (vec![2, 3], false));
    assert!(rig.why(AskId::new(job, 1)).contains("no node can hold it"));
    let rack = RequestChange { total: None, ..wanted(0, 0, false, &[("/y", 1, true)]) };
    rig.request(job, (0, 0), rack);
    assert!(matches!(rig.grants(job, 1)[..], [2 | 3]));
}

#[test]
fn a_relaxed_ask_prefers_its_node_and_a_blacklist_overrules_it() {
    let mut rig = racked();
    let job = rig.application();
    rig.request(job, (0, 0), wanted(0, 1, true, &[("3", 1, true)]));
    assert_eq!(rig.grants(job, 1), [3]);
    rig.step(|cluster| cluster.set_blacklist(job, ["/y", "0"].into_iter()));
    rig.request(job, (0, 1), wanted(0, 9, true, &[("3", 9, true)]));
    assert_eq!((rig.grants(job, 1), rig.0.stage_count(job)), (vec![1; 3], 2));
    rig.step(|cluster| cluster.set_blacklist(job, ["/y"].into_iter()));
    assert_eq!(rig.grants(job, 1), [0; 2]);
}

#[test]
fn a_less_urgent_ask_waits_for_a_more_urgent_one_that_could_go_anywhere() {
    let mut rig = Rig::with_cpus(&[8]);
    let job = rig.application();
    rig.request(job, (5, 0), wanted(5, 2, true, &[]));
    rig.request(job, (0, 0), wanted(0, 1, false, &[("elsewhere", 1, true)]));
    rig.request(job, (1, 0), wanted(1, 2, true, &[]));
    assert_eq!(rig.why(AskId::new(job, 1)), "waits for its master's more urgent asks");
    assert_eq!([1, 3, 1].map(|stage| rig.grants(job, stage).len()), [0, 2, 2]);
    assert_eq!(rig.0.headroom(job)[0], 3_000);
}

#[test]
fn example_19_caps_the_masters_of_a_queue_and_of_each_user() {
    for (gib, percent, queue_cap, user_cap) in
        [(1_600, 10, 160, 80), (1_920, 10, 192, 96), (1_600, 50, 800, 400)]
    {
        let mut rig = Rig::default();
        let queues = format!(
            r#"queue = [{{ name = "default", guarantee = "10%", user-maximum = "5x", master-percent = {percent} }}]"#
        );
        rig.0.set_queues(tree(&queues).unwrap()).unwrap();
        rig.add(node("n", Resources { memory_mib: gib << 10, ..Resources::cpus(100_000) }));
        rig.0.take_events();
        let held = ["ada", "bob", "cyd"].map(|user| {
            let start = |_: &u64| {
                let owner = Owner { user: user.into(), groups: Vec::new() }.into();
                let spec = job([master(Resources { memory_mib: 8 << 10, ..Resources::cpus(1) })]);
                let id = rig.0.submit(JobSpec { owner, ..spec }).unwrap();
                rig.place(AskId::new(id, 0)).is_ok()
            };
            (0..).take_while(start).count() * 8
        });
        assert_eq!(held, [user_cap, queue_cap - user_cap, 0]);
    }
}

#[test]
fn the_first_master_always_starts_and_the_next_when_that_has_ended() {
    let mut rig = Rig::with_cpus(&[4]);
    rig.0.take_events();
    let (first, second) =
        (rig.start(master(Resources::cpus(1)))[0], rig.submit(master(Resources::cpus(1))));
    assert_eq!(rig.place(second), Err(Refusal::OverLimit));
    assert!(
        rig.why(second).contains("the masters of queue default may have 0.4 CPUs"),
        "{}",
        rig.why(second)
    );
    assert_eq!(rig.start(cpus(1)).len(), 1);
    rig.exit(first, 0);
    assert!(rig.0.take_events().iter().any(|event| matches!(event, Event::LimitEased(_))));
    rig.place(second).unwrap();
}

#[test]
fn example_25_takes_containers_from_the_newest_applications_and_spares_masters() {
    let mut rig = Rig::with_cpus(&[100]);
    let queues = r#"queue = [
        { name = "root", preempt = true, min-run-time = 0, master-percent = 100 },
        { name = "a", guarantee = "50%" }, { name = "b", guarantee = "50%" },
    ]"#;
    rig.0.set_queues(tree(queues).unwrap()).unwrap();
    rig.0.take_events();
    let requeue_on = RequeueOn { preempt: true, ..RequeueOn::default() };
    let applications = [(); 4].map(|()| {
        let spec = JobSpec {
            queue: "a".into(),
            ..job([StageSpec { requeue_on, ..master(Resources::cpus(1)) }])
        };
        let id = rig.0.submit(spec).unwrap();
        rig.place(AskId::new(id, 0)).unwrap();
        rig.request(id, (0, 0), wanted(0, 24, true, &[]));
        assert_eq!(rig.grants(id, 1).len(), 24);
        id
    });
    let claimant = rig
        .0
        .submit(JobSpec { queue: "b".into(), ..job([StageSpec { tasks: 50, ..cpus(1) }]) })
        .unwrap();
    for _ in 0..50 {
        // Even a policy that goes by age alone spares them.
        let mut victims =
            Vec::from_iter(rig.0.preemptible("a", 100).iter().map(|victim| victim.id));
        victims.sort_by(|a, b| b.cmp(a));
        rig.step(|cluster| cluster.make_room(AskId::new(claimant, 0), &victims)).unwrap();
    }
    let losses = |id| {
        Vec::from_iter(
            rig.0.attempts_of(id).filter(|a| a.stopping.is_some()).map(|a| a.ask.stage()),
        )
    };
    assert_eq!(applications.map(losses), [0, 2, 24, 24].map(|count| vec![1; count]));
}

#[test]
fn an_ask_that_its_own_master_crowds_out_holds_up_no_other() {
    let mut rig = Rig::with_cpus(&[4]);
    let (job, mut whole) = (rig.application(), wanted(0, 1, true, &[]));
    whole.total.iter_mut().for_each(|(_, spec)| spec.each = Resources::cpus(4));
    rig.request(job, (0, 0), whole);
    rig.request(job, (1, 0), wanted(1, 1, true, &[]));
    assert!(rig.why(AskId::new(job, 1)).contains("its own master"));
    assert_eq!((rig.0.largest_container(job)[0], rig.grants(job, 2).len()), (3_000, 1));
}
