use heddle_core::*;

use crate::rig::*;

#[test]
fn priority_then_arrival() {
    let mut rig = Rig::new(&FIFO, "", &[4]);
    let [low, first, high, raised] = [-1, 0, 5, 0].map(|priority| rig.submit(priority, cpus(1)));
    rig.cluster
        .amend(raised, &heddle_core::Amendment { priority: Some(9), ..Default::default() })
        .unwrap();
    assert_eq!(rig.round(), [raised, high, first, low]);
}

#[test]
fn a_later_job_uses_what_the_first_cannot_unless_strict() {
    for (given, passes) in [("", true), ("strict=true", false)] {
        let mut rig = Rig::new(&FIFO, given, &[4]);
        let [running, head, later] = [3, 4, 1].map(|count| rig.submit(0, cpus(count)));
        assert_eq!(rig.round(), if passes { vec![running, later] } else { vec![running] });
        let reason = rig.policy.explain(later).unwrap();
        assert_eq!(reason.is_some_and(|reason| reason.contains(&format!("job {head}"))), !passes);
    }
}

#[test]
fn an_endless_stream_of_small_tasks_starves_no_large_job() {
    for large in [cpus(4), StageSpec { tasks: 12, gang: true, ..cpus(1) }] {
        let mut rig = Rig::new(&FIFO, "", &[4, 4, 4]);
        rig.submit(0, StageSpec { tasks: 1_000_000, ..cpus(1) });
        rig.round();
        let large = rig.submit(1, large);
        let waited = (0..100).position(|_| {
            rig.finish_oldest();
            rig.round().contains(&large)
        });
        // The twelve tasks that were there, and one generation after them.
        assert!(waited.unwrap() < 24, "{waited:?}");
    }
}

#[test]
fn small_jobs_that_arrive_one_by_one_starve_no_large_job() {
    let mut rig = Rig::new(&FIFO, "", &[4]);
    rig.submit(0, StageSpec { tasks: 2, ..cpus(1) });
    let large = rig.submit(0, cpus(4));
    rig.round();
    let waited = (0..100).position(|_| {
        rig.submit(0, cpus(1));
        rig.round();
        rig.finish_oldest();
        rig.round().contains(&large)
    });
    assert!(waited.unwrap() < 6, "{waited:?}");
}

#[test]
fn a_job_that_no_node_can_hold_blocks_nobody_even_when_strict() {
    let mut rig = Rig::new(&FIFO, "strict=true", &[4]);
    let [_, small] = [99, 1].map(|count| rig.submit(0, cpus(count)));
    assert_eq!(rig.round(), [small]);
}

#[test]
fn a_short_job_passes_longer_ones_of_its_own_shape_to_fill_a_gap() {
    let mut rig = Rig::new(&FIFO, "", &[4]);
    let stages = [(2, 100), (4, 100), (2, 500), (2, 100)];
    let jobs = stages
        .map(|(count, limit)| rig.submit(0, StageSpec { time_limit: Some(limit), ..cpus(count) }));
    assert_eq!(rig.round(), [jobs[0], jobs[3]]);
}
