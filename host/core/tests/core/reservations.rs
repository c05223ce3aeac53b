use heddle_core::*;

use crate::rig::*;

fn reserve(rig: &mut Rig, ask: AskId, patient: bool) -> Option<Instant> {
    rig.step(Cluster::begin_round);
    rig.step(|cluster| cluster.reserve(ask, patient)).unwrap()
}

#[test]
fn only_work_that_ends_in_time_or_fits_the_spare_room_may_pass() {
    let mut rig = Rig::with_cpus(&[10]);
    rig.start(limited(6, 100));
    let head = rig.submit(cpus(9));
    let [too_long, in_time, spare, no_spare] =
        [limited(2, 101), limited(2, 100), cpus(1), cpus(1)].map(|stage| rig.submit(stage));
    assert_eq!(reserve(&mut rig, head, false), Some(100));
    let windows: Vec<_> = rig.0.openings().iter().map(|opening| opening.within).collect();
    assert_eq!(windows, [Some(100), None]);
    let results = [too_long, in_time, spare, no_spare].map(|ask| rig.place(ask).err());
    assert_eq!(results, [Some(Refusal::Reserved), None, None, Some(Refusal::Reserved)]);
    assert_eq!(
        rig.why(no_spare),
        format!("the room that it could use is reserved for job {}", head.job())
    );
}

#[test]
fn without_time_limits_one_node_drains_and_the_others_stay_in_use() {
    let mut rig = Rig::with_cpus(&[2, 2]);
    let mut running = rig.start(StageSpec { tasks: 4, ..cpus(1) });
    let (head, stream) = (rig.submit(cpus(2)), rig.submit(StageSpec { tasks: 100, ..cpus(1) }));
    let mut passed = Vec::new();
    while rig.place(head).is_err() {
        assert_eq!(reserve(&mut rig, head, false), None);
        passed.extend(rig.place(stream).unwrap_or_default());
        rig.exit(running.remove(0), 0);
    }
    assert_eq!(passed.iter().map(|started| started.node).collect::<Vec<_>>(), [NodeId(0); 2]);
}

#[test]
fn a_patient_reservation_lets_one_generation_pass() {
    let mut rig = Rig::with_cpus(&[4]);
    let old = rig.start(cpus(3))[0];
    let (head, stream) = (rig.submit(cpus(4)), rig.submit(StageSpec { tasks: 100, ..cpus(1) }));
    reserve(&mut rig, head, true);
    let passer = rig.place(stream).unwrap()[0];
    rig.exit(old, 0);
    reserve(&mut rig, head, true);
    assert_eq!(rig.place(stream), Err(Refusal::Reserved));
    rig.exit(passer, 0);
    assert!(rig.place(head).is_ok());
}

#[test]
fn a_reservation_moves_off_a_node_whose_task_never_ends() {
    let mut rig = Rig::with_cpus(&[2, 2]);
    let mut running = rig.start(StageSpec { tasks: 4, ..cpus(1) });
    running.truncate(3); // The last one, on the node that is reserved first, is endless.
    let (head, stream) = (rig.submit(cpus(2)), rig.submit(StageSpec { tasks: 100, ..cpus(1) }));
    for minute in 0.. {
        assert!(minute < 10, "the head is starving");
        rig.0.advance(minute * units::MINUTE);
        if rig.place(head).is_ok() {
            break;
        }
        reserve(&mut rig, head, false);
        running.extend(rig.place(stream).unwrap_or_default());
        rig.exit(running.remove(0), 0);
    }
}
