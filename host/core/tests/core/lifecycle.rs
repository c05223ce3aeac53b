use heddle_core::*;

use crate::rig::*;

fn after(stages: &[u32]) -> StageSpec {
    StageSpec { after: stages.into(), ..cpus(1) }
}

fn outcome(verdict: &Option<Verdict>) -> Outcome {
    match verdict {
        None => Outcome::Succeeded,
        Some(Verdict::Failed { ending, .. }) => ending.outcome,
        Some(Verdict::Cancelled(_)) => Outcome::Cancelled,
    }
}

#[test]
fn a_failed_stage_skips_its_dependents_but_not_the_others() {
    let mut rig = Rig::with_cpus(&[4]);
    let id =
        rig.step(|cluster| cluster.submit(job([after(&[]), after(&[0]), after(&[])])).unwrap());
    let ask = |stage| AskId::new(id, stage);
    assert_eq!(rig.place(ask(1)), Err(Refusal::NothingPending));
    let first = rig.place(ask(0)).unwrap()[0];
    rig.exit(first, 3);
    assert_eq!(rig.place(ask(1)), Err(Refusal::UnknownId));
    let other = rig.place(ask(2)).unwrap()[0];
    rig.exit(other, 0);
    let ending = Ending { outcome: Outcome::Failed, exit: Exit::Code(3) };
    assert_eq!(rig.ended(), [(id, Some(Verdict::Failed { stage: 0, task: 0, ending }))]);
}

#[test]
fn a_cycle_is_named() {
    let named = |name: &str, stages| StageSpec { name: name.into(), ..after(stages) };
    let spec = job([named("a", &[1]), named("b", &[2]), named("c", &[1])]);
    assert_eq!(Cluster::default().submit(spec), Err(SpecError::Cycle("b after c after b".into())));
}

#[test]
fn very_deep_chains_need_no_deep_stack() {
    let mut cluster = Cluster::default();
    let chain = (0..50_000).map(|stage| after(&[stage + 1])).chain([after(&[])]);
    let first = cluster.submit(job(chain.collect::<Vec<_>>())).unwrap();
    let mut last = first;
    for _ in 0..50_000 {
        last = cluster.submit(JobSpec { after: vec![last], ..job([cpus(1)]) }).unwrap();
    }
    cluster.cancel(first, Cancellation::ByUser("ada".into())).unwrap();
    assert_eq!(cluster.job_count(), 0);
}

#[test]
fn retries_run_out() {
    let mut rig = Rig::with_cpus(&[1]);
    let ask = rig.submit(StageSpec { retries: 2, ..cpus(1) });
    for number in 1..=3 {
        assert_eq!(rig.ended(), []);
        let started = rig.place(ask).unwrap()[0];
        assert_eq!(rig.0.attempt(started.attempt).unwrap().task.attempt, number);
        rig.exit(started, 1);
    }
    assert_eq!(outcome(&rig.ended()[0].1), Outcome::Failed);
}

#[test]
fn a_stopped_task_keeps_its_room_until_it_is_gone() {
    let mut rig = Rig::with_cpus(&[1]);
    let slow = rig.start(limited(1, 100))[0];
    let next = rig.submit(cpus(1));
    assert_eq!(rig.0.next_timer(), Some(100));
    rig.step(|cluster| cluster.advance(100));
    assert_eq!((rig.place(next), rig.0.next_timer()), (Err(Refusal::NoRoom), None));
    rig.obey(slow);
    assert!(rig.place(next).is_ok());
    assert_eq!(outcome(&rig.ended()[0].1), Outcome::TimedOut);
}

#[test]
fn a_task_that_finished_before_the_order_to_stop_reached_it_has_succeeded() {
    let mut rig = Rig::with_cpus(&[1]);
    let started = rig.start(limited(1, 100))[0];
    rig.step(|cluster| cluster.advance(5_000));
    rig.exit(started, 0);
    assert_eq!(outcome(&rig.ended()[0].1), Outcome::Succeeded);
}

#[test]
fn a_lost_task_runs_again_only_if_its_owner_said_so() {
    let mut rig = Rig::with_cpus(&[2]);
    rig.start(cpus(1));
    let again = rig.submit(StageSpec {
        requeue_on: RequeueOn { lost: true, ..Default::default() },
        ..cpus(1)
    });
    rig.place(again).unwrap();
    rig.step(|cluster| cluster.node_unreachable(NodeId(0)));
    let patience = Settings::default().node_lost_after;
    rig.step(|cluster| cluster.advance(patience - 1));
    assert_eq!(rig.0.attempt_count(), 2);
    rig.step(|cluster| cluster.advance(patience));
    let ended = rig.ended();
    assert_eq!((ended.len(), outcome(&ended[0].1), rig.0.pending(again)), (1, Outcome::Lost, 1));
}

#[test]
fn a_gang_runs_again_whole_and_fails_whole() {
    let mut rig = Rig::with_cpus(&[3]);
    let ask = rig.submit(StageSpec { retries: 1, ..gang(3) });
    for _ in 0..2 {
        let members = rig.place(ask).unwrap();
        assert_eq!(members.len(), 3);
        rig.exit(members[0], 0);
        rig.exit(members[1], 7);
        assert_eq!(rig.0.pending(ask), 0);
        rig.obey(members[2]);
    }
    assert!(matches!(rig.ended()[..], [(_, Some(Verdict::Failed { task: 1, .. }))]));
}

#[test]
fn usage_is_split_between_the_hours_that_it_spans() {
    let mut rig = Rig::with_cpus(&[2]);
    rig.0.advance(units::HOUR - 10_000);
    let started = rig.start(cpus(2))[0];
    rig.0.advance(units::HOUR + 30_000);
    rig.exit(started, 0);
    let history = Replay::new(Topics { nodes: false, ..Topics::ALL }).next_chunk(&rig.0, 10);
    let [Event::Used(first), Event::Used(second), Event::Ran(run)] = &history[..] else {
        panic!("{history:?}")
    };
    assert_eq!((first.cpu_seconds, second.cpu_seconds, run.took), (20.0, 60.0, 40_000));
}
