use heddle_core::*;

use crate::rig::*;

fn gpus(gpu_millis: u64, count: u64) -> Resources {
    Resources { gpu_millis, ..Resources::cpus(count) }
}

fn nodes_of(started: &[Started]) -> Vec<u32> {
    started.iter().map(|started| started.node.0).collect()
}

#[test]
fn gpu_shares_fit_device_by_device() {
    for (devices, share, fit) in
        [(16, 180, 80), (4, 2_000, 2), (4, 300, 12), (4, 750, 4), (1, 111, 9)]
    {
        let mut rig = Rig::default();
        rig.add(node("n", gpus(devices * WHOLE_GPU, 1_000)));
        assert_eq!(rig.start(StageSpec { tasks: 100, each: gpus(share, 1), ..cpus(1) }).len(), fit);
    }
}

#[test]
fn shares_gather_on_used_gpus_and_leave_whole_ones() {
    let mut rig = Rig::default();
    rig.add(node("n", gpus(2_000, 8)));
    rig.start(StageSpec { tasks: 2, each: gpus(400, 1), ..cpus(1) });
    assert_eq!(rig.0.nodes()[0].free_millis_by_gpu(), [200, 1_000]);
}

#[test]
fn work_without_gpus_keeps_off_gpu_nodes() {
    let mut rig = Rig::default();
    rig.add(node("gpu", gpus(1_000, 2)));
    rig.add(node("plain", Resources::cpus(64)));
    assert_eq!(nodes_of(&rig.start(cpus(1))), [1]);
}

#[test]
fn pack_fills_the_fullest_and_spread_the_emptiest() {
    let mut rig = Rig::with_cpus(&[4, 2, 4]);
    assert_eq!(nodes_of(&rig.start(StageSpec { tasks: 3, ..cpus(1) })), [1, 1, 0]);
    let ask = rig.submit(StageSpec { tasks: 3, ..cpus(1) });
    let spread = rig.step(|cluster| cluster.place(ask, &Target::Spread, 3, None)).unwrap();
    assert_eq!(nodes_of(&spread), [2, 2, 0]);
}

#[test]
fn of_two_whole_cluster_gangs_one_runs_and_the_other_holds_nothing() {
    let mut rig = Rig::with_cpus(&[2, 2]);
    let (first, second) = (rig.submit(gang(4)), rig.submit(gang(4)));
    let part = rig.step(|cluster| cluster.place(first, &Target::Pack, 3, None));
    assert_eq!(part, Err(Refusal::NotAllowed));
    let members = rig.place(first).unwrap();
    members[..3].iter().for_each(|&member| rig.exit(member, 0));
    assert_eq!(rig.place(second), Err(Refusal::NoRoom));
    assert_eq!(rig.0.attempt_count(), 1);
}

#[test]
fn tasks_per_node_is_exact_for_a_gang_and_a_cap_otherwise() {
    let mut rig = Rig::with_cpus(&[1, 8, 8]);
    let mut placed = nodes_of(&rig.start(StageSpec { tasks_per_node: Some(2), ..gang(4) }));
    placed.sort_unstable();
    assert_eq!(placed, [1, 1, 2, 2]);
    let ask = rig.submit(StageSpec { tasks: 10, tasks_per_node: Some(2), ..cpus(1) });
    let started = rig.place(ask).unwrap();
    assert_eq!(nodes_of(&started), [0, 1, 1, 2, 2]);
    assert_eq!(rig.place(ask), Err(Refusal::NoRoom));
    rig.exit(started[4], 0);
    assert_eq!(nodes_of(&rig.place(ask).unwrap()), [2]);
}

#[test]
fn a_job_that_no_node_can_hold_says_why_until_one_joins() {
    let mut rig = Rig::with_cpus(&[4]);
    let large = rig.submit(cpus(9));
    assert_eq!(
        rig.why(large),
        "no node can hold it: it needs 9 CPUs, and the largest node has 4 CPUs"
    );
    let constraints = [Constraint { key: "rack".into(), values: "a|b".into() }].into();
    let choosy = rig.submit(StageSpec { constraints, ..cpus(1) });
    assert_eq!(rig.why(choosy), "no node can hold it: no ready node has rack=a|b");
    let pending = |rig: &mut Rig| -> Vec<u32> {
        let asks = rig.0.take_events().into_iter().filter_map(|event| match event {
            Event::AskChanged(ask) => Some(ask.pending),
            _ => None,
        });
        asks.collect()
    };
    assert_eq!(pending(&mut rig), [0, 0]);
    rig.add(NodeSpec { rack: "b".into(), ..node("big", Resources::cpus(16)) });
    assert_eq!(pending(&mut rig), [1, 1]);
}

#[test]
fn a_node_that_comes_back_smaller_takes_nothing_until_it_has_room() {
    let mut rig = Rig::with_cpus(&[4]);
    let running = rig.start(StageSpec { tasks: 3, ..cpus(1) });
    rig.add(node(0, Resources::cpus(2)));
    let ask = rig.submit(cpus(1));
    for started in &running[..2] {
        assert_eq!(rig.place(ask), Err(Refusal::NoRoom));
        rig.exit(*started, 0);
    }
    assert!(rig.place(ask).is_ok());
}
