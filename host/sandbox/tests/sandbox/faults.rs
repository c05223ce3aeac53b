use heddle_core::*;
use heddle_sandbox::{Fault, FaultKind, LoadError};

use crate::rig::*;

fn loaded(fault: &str) -> Rig {
    let mut rig = Rig::new(&FAULTY, &format!("fault={fault}"), &[2]);
    rig.submit(0, StageSpec { tasks: 10, ..cpus(1) });
    rig
}

fn fault_of(fault: &str) -> Fault {
    let mut rig = loaded(fault);
    let fault = rig.try_round().unwrap_err();
    assert_eq!(rig.cluster.job_count(), 1, "the cluster must come back from the policy");
    fault
}

#[test]
fn each_fault_has_its_kind_and_a_backtrace_into_the_policy() {
    let cases = [
        ("trap", FaultKind::Trap, "give_up"),
        ("trap-in-observe", FaultKind::Trap, "give_up"),
        ("recurse", FaultKind::Trap, "recurse"),
        ("loop", FaultKind::CpuTime, "loop_forever"),
        ("host-loop", FaultKind::CpuTime, "schedule"),
        ("memory", FaultKind::Memory, "alloc"),
    ];
    for (name, kind, frame) in cases {
        let fault = fault_of(name);
        assert_eq!(fault.kind, kind, "{fault:?}");
        assert!(fault.backtrace.iter().any(|line| line.contains(frame)), "{fault:?}");
    }
}

#[test]
fn a_panic_keeps_its_message() {
    assert!(fault_of("trap").output.concat().contains("broken on purpose"));
}

#[test]
fn a_loop_while_starting_is_stopped() {
    let result = FAULTY.start(&settings("fault=loop-in-configure"));
    assert!(matches!(result, Err(LoadError::Fault(Fault { kind: FaultKind::CpuTime, .. }))));
}

#[test]
fn holding_work_is_a_fault_only_without_a_reason_and_only_after_the_stated_time() {
    for (fault, is_explained) in [("idle", false), ("hold", true)] {
        let mut rig = loaded(fault);
        let failed_at = (0..30).find(|second| {
            rig.cluster.advance(second * 1_000);
            rig.try_round().is_err_and(|fault| fault.kind == FaultKind::Stall)
        });
        assert_eq!(
            failed_at.map(|second| (10..=13).contains(&second)),
            (!is_explained).then_some(true)
        );
    }
}

#[test]
fn illegal_actions_are_refused_and_counted() {
    let mut rig = loaded("illegal");
    assert_eq!(rig.round().len(), 2);
    let counts = rig.policy.stats().illegal_actions;
    assert_eq!(counts[&Refusal::UnknownId], 3);
    assert!(counts[&Refusal::NotAllowed] > 2);
}

#[test]
fn output_past_the_limit_is_dropped() {
    let mut rig = loaded("chatter");
    rig.round();
    // 2,000 bytes hold seven of its thousand lines.
    assert_eq!(rig.policy.stats().dropped_lines, 993);
}

#[test]
fn a_policy_cannot_ask_for_rounds_without_a_pause() {
    let mut rig = loaded("spin");
    rig.round();
    assert!(rig.policy.wake_at() > Some(rig.cluster.now()));
}
