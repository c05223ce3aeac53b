//! The numbered cases are Hadoop's own tests of its capacity scheduler, with CPUs for gigabytes.

use heddle_core::{units::*, *};

use crate::rig::*;

#[test]
fn example_14_the_least_served_queue_goes_first() {
    for (used, first) in [([0, 1], 0), ([2, 2], 1), ([3, 4], 1), ([3, 8], 0), ([0, 0], 1)] {
        let queues = "{ name = 'a', guarantee = '30%' }, { name = 'b', guarantee = '70%' }";
        let mut rig = Rig::sharing(&CAPACITY, "", &[room(100, 20)], queues);
        let jobs = [("a", used[0]), ("b", used[1])].map(|(queue, gib)| {
            (0..gib).for_each(|_| _ = rig.hold(queue, array(1, room(1, 1))));
            rig.submit_to(queue, array(1, room(1, 1)))
        });
        assert_eq!(rig.round()[0], jobs[first], "{used:?}");
    }
}

#[test]
fn idle_room_is_lent_within_a_branch_first_and_last_to_a_queue_with_no_guarantee() {
    let queues = "{ name = 'a', guarantee = '50%' }, { name = 'a.x' }, { name = 'a.y' },
        { name = 'b', guarantee = '50%', maximum = '60%' }, { name = 'c', guarantee = '0%' }";
    let counts = |wanted: u32| {
        let mut rig = Rig::sharing(&CAPACITY, "", &[room(20, 0)], queues);
        let jobs =
            [("c", 99), ("a.x", wanted), ("b", 99)].map(|(to, n)| rig.submit_to(to, tasks(n)));
        let shares = ["c", "a.x", "b"].map(|queue| rig.share(queue).cpu_millis as usize / 1_000);
        rig.round();
        assert_eq!(rig.counts(jobs), shares);
        shares
    };
    assert_eq!(counts(99), [0, 10, 10]);
    assert_eq!(counts(3), [5, 3, 12]);
}

#[test]
fn priority_and_then_arrival_rule_within_a_queue_only() {
    let mut rig = Rig::sharing(&CAPACITY, "", &[room(4, 0)], "{ name = 'a' }, { name = 'b' }");
    let jobs = ["ada@a", "bob@a", "cy@a", "b"].map(|to| rig.submit_to(to, tasks(9)));
    rig.cluster
        .amend(jobs[1], &heddle_core::Amendment { priority: Some(5), ..Default::default() })
        .unwrap();
    rig.cluster
        .amend(jobs[2], &heddle_core::Amendment { priority: Some(5), ..Default::default() })
        .unwrap();
    rig.round();
    assert_eq!(rig.counts(jobs), [0, 2, 0, 2]);
}

#[test]
fn example_15_a_user_never_overshoots() {
    let queues = |keys| format!("{{ name = 'a', guarantee = '12.5%', {keys} }}");
    let mut rig = Rig::sharing(&CAPACITY, "", &[room(8, 0)], &queues("user-maximum = '1x'"));
    let jobs = [3, 2].map(|count| rig.submit_to("a", tasks(count)));
    rig.round();
    assert_eq!(rig.counts(jobs), [1, 0]);
    rig.set_queues(&queues("user-maximum = '10x', maximum = '50%'"));
    rig.round();
    assert_eq!(rig.counts(jobs), [3, 1]);
}

#[test]
fn examples_16_and_17_users_take_turns_by_weight() {
    let order = |keys: &str, each| {
        let queues =
            format!("{{ name = 'a', guarantee = '37.5%', min-user-percent = 50, {keys} }}");
        let mut rig = Rig::sharing(&CAPACITY, "", &[room(8, 0), room(8, 0)], &queues);
        rig.submit_to("u0@a", array(3, room(each, 0)));
        rig.submit_to("u1@a", tasks(2));
        Vec::from_iter(rig.round().iter().map(|job| job.0 - 1))
    };
    assert_eq!(order("weight = 1", 3), [0, 1, 1, 0, 0]);
    assert_eq!(order("weight = 1", 4), [1, 1, 0, 0, 0]);
    assert_eq!(order("user-weights = { u0 = 1.5 }", 4), [0, 1, 1, 0, 0]);
}

#[test]
fn example_18_each_user_gets_at_least_the_minimum_percentage_in_order_of_arrival() {
    let expected: [&[usize]; 5] = [&[120], &[60; 2], &[40; 3], &[30; 4], &[30, 30, 30, 30, 0]];
    for expected in expected {
        let queues = "{ name = 'a', min-user-percent = 25 }";
        let mut rig = Rig::sharing(&CAPACITY, "", &[room(120, 0)], queues);
        let users = 0..expected.len();
        let jobs: Vec<_> =
            users.map(|user| rig.submit_to(&format!("{user}@a"), tasks(500))).collect();
        rig.round();
        assert_eq!(Vec::from_iter(jobs.iter().map(|&job| rig.counts([job])[0])), expected);
    }
}

#[test]
fn example_20_a_large_task_keeps_its_node_until_that_has_drained() {
    for program in [&CAPACITY, &FAIR] {
        let mut rig = Rig::sharing(program, "", &[room(4, 0)], "{ name = 'a' }, { name = 'b' }");
        let limited = |stage| StageSpec { time_limit: Some(HOUR), ..stage };
        rig.hold("a", limited(tasks(2)));
        rig.wait(MINUTE);
        let [large, _] =
            [("b", cpus(4)), ("a", tasks(9))].map(|(to, s)| rig.submit_to(to, limited(s)));
        for _ in 0..2 {
            assert_eq!(rig.round(), []);
            rig.finish_oldest();
        }
        assert_eq!(rig.round(), [large]);
    }
}

#[test]
fn streams_of_small_tasks_in_other_queues_do_not_starve_a_large_one() {
    for program in [&CAPACITY, &FAIR] {
        let queues = "{ name = 'a' }, { name = 'b' }, { name = 'c' }";
        let mut rig = Rig::sharing(program, "", &[room(8, 0), room(8, 0)], queues);
        rig.hold("a", tasks(1));
        let large = rig.submit_to("a", StageSpec { gang: true, ..tasks(14) });
        ["b", "c"].into_iter().for_each(|queue| _ = rig.hold(queue, tasks(7)));
        ["a", "b", "c"].into_iter().for_each(|queue| _ = rig.submit_to(queue, tasks(1_000)));
        let has_started = (0..40).any(|_| {
            rig.finish_oldest();
            rig.round().contains(&large)
        });
        assert!(has_started);
    }
}

#[test]
fn a_queue_that_is_due_nothing_reserves_nothing_against_one_that_is() {
    let queues = "{ name = 'paid', guarantee = '100%' }, { name = 'free', guarantee = '0%' }";
    let mut rig = Rig::sharing(&CAPACITY, "", &[room(4, 0)], queues);
    let limited = |stage| StageSpec { time_limit: Some(units::HOUR), ..stage };
    rig.hold("paid", limited(tasks(2)));
    rig.submit_to("free", limited(cpus(4)));
    rig.submit_to("free", tasks(1));
    assert_eq!(rig.round(), []);
    let paid = rig.submit_to("paid", tasks(2));
    assert_eq!(rig.round(), [paid; 2]);
}
