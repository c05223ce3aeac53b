use heddle_core::{units::*, *};

use crate::rig::*;

fn request(user: &str, groups: &[&str], queue: &str) -> JobSpec {
    let owner = Owner { user: user.into(), groups: groups.iter().map(|&g| g.into()).collect() };
    JobSpec { owner: owner.into(), queue: queue.into(), ..job([cpus(0)]) }
}

fn admit(tree: &QueueTree, mut job: JobSpec) -> Result<JobSpec, String> {
    tree.admit(&mut job).map(|()| job).map_err(|cause| cause.to_string())
}

impl Rig {
    fn set_queues(&mut self, text: &str) {
        self.step(|cluster| cluster.set_queues(tree(text).unwrap()).unwrap());
        self.0.begin_round();
    }

    fn submit_as(&mut self, user: &str, queue: &str, stage: StageSpec) -> AskId {
        let job = JobSpec { stages: vec![stage], ..request(user, &[], queue) };
        AskId::new(self.step(|cluster| cluster.submit(job).unwrap()), 0)
    }

    fn eased(&mut self) -> bool {
        self.0.take_events().iter().any(|event| matches!(event, Event::LimitEased(_)))
    }
}

fn array(tasks: u32) -> StageSpec {
    StageSpec { tasks, ..cpus(1) }
}

#[test]
fn a_bad_tree_is_refused_with_the_queue_and_the_cause() {
    let cases = [
        (r#"{ name = "a" }, { name = "root.a" }"#, "twice"),
        (r#"{ name = "a.b" }"#, "no queue \"a\""),
        (r#"{ name = "a b" }"#, "letters"),
        (r#"{}"#, "letters"),
        (r#"{ name = "a", guarantee = "60%" }, { name = "b", guarantee = "41%" }"#, "101.00%"),
        (r#"{ name = "a", guarantee = 30 }"#, "a share or an amount"),
        (r#"{ name = "a", guarantee = "2x" }"#, "no multiple"),
        (r#"{ name = "a", guarantee = "50%", maximum = "40%" }"#, "more than its maximum"),
        (r#"{ name = "a", maximum = "NaN%" }"#, "from 0 to 100"),
        (r#"{ name = "a", maximum = { cpu = 4 } }"#, "not cpus, memory or gpus"),
        (r#"{ name = "a", maximum = { memory = 400 } }"#, "400M or 400G"),
        (
            r#"{ name = "a", maximum = { gpus = 2 } }, { name = "a.b", guarantee = { gpus = 3 } }"#,
            "3 GPUs",
        ),
        (r#"{ name = "a", weight = nan }"#, "weight must be"),
        (r#"{ name = "a", users = "ada, bob" }"#, "not one name"),
        (r#"{ name = "a", max-time-limit = "1h", default-time-limit = "2h" }"#, "more than max"),
        (r#"{ name = "root", weight = 2 }"#, "whole cluster"),
    ];
    for (queues, cause) in cases {
        let message = tree(&format!("queue = [{queues}]")).unwrap_err().to_string();
        assert!(message.starts_with("queue ") && message.contains(cause), "{queues}: {message}");
    }
    for rule in [
        r#"{ queue = "typo" }"#,
        r#"{ queue = "%usr" }"#,
        r#"{ queue = "typo.%user" }"#,
        "{}",
        r#"{ queue = "root" }"#,
    ] {
        assert!(matches!(tree(&format!("rule = [{rule}]")), Err(QueueError::Rule(1, _))), "{rule}");
    }
}

#[test]
fn rules_choose_a_queue_and_its_list_decides_who_gets_in() {
    let tree = tree(
        r#"
        queue = [
            { name = "lab", groups = ["physics", "maths"] },
            { name = "lab.physics" }, { name = "lab.maths" }, { name = "lab.j_dot_doe", users = "*" },
            { name = "guests" }, { name = "old", closed = true }, { name = "old.maths", closed = false },
        ]
        rule = [
            { users = ["eve"], refuse = true, force = true },
            { groups = ["interns"], queue = "guests", force = true },
            { queue = "lab.%user" }, { queue = "lab.%group" }, { queue = "lab.%other-group" },
        ]"#,
    )
    .unwrap();
    let queue = |user, groups: &[&str], queue| {
        admit(&tree, request(user, groups, queue)).map_or_else(|e| e, |job| job.queue.to_string())
    };
    assert_eq!(queue("ada", &["maths", "physics"], ""), "lab.maths");
    assert_eq!(queue("ada", &["staff", "physics"], ""), "lab.physics");
    assert_eq!(queue("ada", &["maths"], "physics"), "lab.physics");
    assert_eq!(queue("ada", &["maths"], "root.guests"), "guests");
    assert_eq!(queue("j.doe", &[], ""), "lab.j_dot_doe");
    assert_eq!(queue("bob", &["physics", "interns"], "lab.physics"), "guests");
    assert!(queue("eve", &[], "guests").contains("rule 1"));
    assert_eq!(queue("bob", &[], ""), "the job needs --queue; you may use guests, lab.j_dot_doe");
    assert!(queue("bob", &[], "lab.maths").contains("may not submit"));
    assert!(queue("ada", &["maths"], "maths").contains("could mean"));
    assert!(queue("ada", &["maths"], "lab").contains("no jobs of its own"));
    assert!(queue("ada", &[], "old.maths").contains("closed"));
}

#[test]
fn a_queue_fills_in_what_a_job_leaves_open_and_caps_the_rest() {
    let tree = tree(
        r#"queue = [
            { name = "root", max-time-limit = "2h", default-memory = "1G", max-priority = 5 },
            { name = "gpu", default-cpus-per-gpu = 6, default-memory-per-gpu = "16G", max-time-limit = "9h" },
            { name = "low", default-cpus = 2, default-time-limit = "10m", max-priority = -1 },
        ]"#,
    )
    .unwrap();
    let asking = |queue, priority, stage| JobSpec {
        priority,
        stages: vec![stage],
        ..request("", &[], queue)
    };
    let got = |queue, stage| {
        let job = admit(&tree, asking(queue, 0, stage)).unwrap();
        (job.stages[0].each.to_string(), job.stages[0].time_limit.unwrap(), job.priority)
    };
    let half_gpu =
        StageSpec { each: Resources { gpu_millis: 500, ..Resources::cpus(0) }, ..cpus(0) };
    assert_eq!(got("gpu", half_gpu), ("3 CPUs, 8 GiB, 0.5 GPUs".into(), 2 * HOUR, 0));
    assert_eq!(got("gpu", cpus(0)), ("1 CPU, 1 GiB".into(), 2 * HOUR, 0));
    assert_eq!(got("low", cpus(0)), ("2 CPUs, 1 GiB".into(), 10 * MINUTE, -1));
    assert_eq!(got("low", limited(7, HOUR)), ("7 CPUs, 1 GiB".into(), HOUR, -1));
    assert!(admit(&tree, asking("gpu", 0, limited(1, 3 * HOUR))).unwrap_err().ends_with("is 2h"));
    assert!(admit(&tree, asking("gpu", 6, cpus(1))).unwrap_err().ends_with("is 5"));
}

#[test]
fn amounts_follow_the_nodes_that_are_ready() {
    let mut rig = Rig::with_cpus(&[60, 40]);
    rig.set_queues(
        r#"queue = [
            { name = "a", guarantee = "29%", maximum = "2x" },
            { name = "b", weight = 3, maximum = "80%" }, { name = "b.x", guarantee = "50%", maximum = "50%" },
            { name = "c", weight = 0 }, { name = "c.y", guarantee = { cpus = 11 } },
        ]"#,
    );
    let amounts = |rig: &mut Rig| -> Vec<_> {
        let queues = rig.0.queues().into_iter();
        queues.map(|q| (q.view.guarantee[0] / 1_000, q.view.maximum[0] / 1_000)).collect()
    };
    assert_eq!(amounts(&mut rig), [(100, 100), (29, 58), (60, 80), (30, 40), (11, 100), (11, 100)]);
    rig.0.node_unreachable(NodeId(1));
    assert_eq!(amounts(&mut rig), [(60, 60), (17, 34), (31, 48), (15, 24), (11, 60), (11, 60)]);
}

#[test]
fn maxima_hold_for_a_branch_and_for_each_user() {
    let mut rig = Rig::with_cpus(&[20]);
    rig.set_queues(
        r#"queue = [
            { name = "a", maximum = { cpus = 5 }, user-maximum = "60%" }, { name = "a.x" }, { name = "a.y" },
        ]"#,
    );
    let [ada_x, ada_y, bob] = [("ada", "a.x", 2), ("ada", "a.y", 9), ("bob", "a.y", 9)]
        .map(|(user, queue, tasks)| rig.submit_as(user, queue, array(tasks)));
    let first = rig.place(ada_x).unwrap();
    assert_eq!([ada_y, bob].map(|ask| rig.place(ask).unwrap().len()), [1, 2]);
    assert_eq!(rig.place(ada_y), Err(Refusal::OverLimit));
    assert_eq!(rig.0.reserve(bob, false), Err(Refusal::OverLimit));
    assert_eq!(
        rig.why(ada_y),
        "it needs 1 CPU; user ada in queue a has a user-maximum of 3 CPUs, and uses 3 CPUs"
    );
    assert_eq!(rig.why(bob), "it needs 1 CPU; queue a has a maximum of 5 CPUs, and uses 5 CPUs");
    assert!(!rig.eased());
    rig.exit(first[0], 0);
    assert!(rig.eased());
    assert_eq!(rig.place(bob).unwrap().len(), 1);
    let wide = rig.submit_as("cy", "a.x", gang(4));
    assert!(rig.0.misfit(wide.job()).unwrap().1.to_string().contains("user-maximum of 3 CPUs"));
}

#[test]
fn a_job_that_has_begun_is_not_held_up_by_the_limit_on_jobs() {
    let mut rig = Rig::with_cpus(&[1]);
    rig.set_queues(r#"queue = [{ name = "a", max-running-jobs = 1, max-waiting-jobs = 2 }]"#);
    let [first, second] = [(); 2].map(|()| rig.submit_as("ada", "a", array(2)));
    let third = || JobSpec { stages: vec![cpus(1)], ..request("bob", &[], "a") };
    assert!(rig.0.submit(third()).unwrap_err().to_string().contains("max-waiting-jobs, 2"));
    for _ in 0..2 {
        let started = rig.place(first).unwrap();
        assert_eq!(rig.place(second), Err(Refusal::OverLimit));
        rig.exit(started[0], 0);
    }
    assert!(rig.eased() && rig.place(second).is_ok() && rig.0.submit(third()).is_ok());
}

#[test]
fn waiting_work_follows_a_change_of_its_queues_nodes() {
    let mut rig = Rig::with_cpus(&[1, 1, 1]);
    rig.set_queues(r#"queue = [{ name = "a", nodes = { node = ["1"] } }]"#);
    let ask = rig.submit_as("ada", "a", array(3));
    let nodes = |rig: &mut Rig| Vec::from_iter(rig.place(ask).unwrap().iter().map(|s| s.node.0));
    assert_eq!(nodes(&mut rig), [1]);
    rig.set_queues(r#"queue = [{ name = "a", nodes = { node = "2" } }]"#);
    assert_eq!(nodes(&mut rig), [2]);
}

#[test]
fn a_removed_queue_keeps_its_jobs_and_its_limits_until_they_end() {
    let mut rig = Rig::with_cpus(&[4]);
    rig.set_queues(
        r#"queue = [{ name = "a", maximum = { cpus = 1 } }, { name = "a.x" }, { name = "b" }]"#,
    );
    let ask = rig.submit_as("ada", "a.x", array(2));
    let states = |rig: &mut Rig| -> Vec<_> {
        rig.0.queues().iter().map(|q| format!("{} {:?}", q.view.name, q.state)).collect()
    };
    for _ in 0..2 {
        rig.set_queues(r#"queue = [{ name = "c" }]"#);
        assert_eq!(states(&mut rig), ["root Open", "a Draining", "a.x Draining", "c Open"]);
        assert!(admit(rig.0.queue_tree(), request("ada", &[], "a.x")).is_err());
        let [only] = rig.place(ask).unwrap()[..] else { unreachable!("the maximum is 1") };
        rig.exit(only, 0);
    }
    assert_eq!(rig.ended(), [(ask.job(), None)]);
    assert_eq!(states(&mut rig), ["root Open", "c Open"]);
}

#[test]
fn only_ripe_marked_tasks_can_be_named_as_victims() {
    let mut rig = Rig::with_cpus(&[2]);
    rig.set_queues(r#"queue = [{ name = "a", preempt = true }, { name = "b" }]"#);
    let marked = StageSpec { requeue_on: [Requeue::Preempt].into_iter().collect(), ..cpus(1) };
    let held = [cpus(1), marked].map(|stage| rig.submit_as("ada", "b", stage));
    let [firm, loose] = held.map(|ask| rig.place(ask).unwrap()[0].attempt);
    let [asker, bystander] = ["a", "b"].map(|queue| rig.submit_as("bob", queue, cpus(1)));
    assert_eq!(rig.0.make_room(asker, &[loose]), Err(Refusal::NotAllowed));
    rig.0.advance(MINUTE);
    assert_eq!(rig.0.make_room(asker, &[firm, loose]), Err(Refusal::NotAllowed));
    assert_eq!(rig.0.make_room(bystander, &[loose]), Err(Refusal::NotAllowed));
    assert_eq!(rig.0.make_room(asker, &[]), Err(Refusal::NoRoom));
    assert_eq!(rig.step(|cluster| cluster.make_room(asker, &[loose])).unwrap()[0].id, loose);
    assert_eq!(rig.why(asker), "starts once the tasks preempted for it have stopped");
    assert_eq!(rig.0.queues()[0].used[0], 2_000);

    // Neither another node's leaving nor a new tree costs the asker its room.
    let other = rig.add(node("other", Resources::cpus(1)));
    rig.step(|cluster| cluster.node_unreachable(other));
    rig.set_queues(r#"queue = [{ name = "a", preempt = true }, { name = "b", closed = true }]"#);
    rig.obey(Started { attempt: loose, node: NodeId(0) });
    assert_eq!(rig.0.attempts_of(asker.job()).count(), 1);
}

#[test]
fn a_removed_queue_is_not_held_to_a_guarantee_or_a_default_that_it_has_lost() {
    let mut rig = Rig::with_cpus(&[4]);
    rig.set_queues(
        r#"queue = [{ name = "a", guarantee = "50%", user-maximum = "1x", default-time-limit = "9h" }]"#,
    );
    let ask = rig.submit_as("ada", "a", cpus(2));
    rig.set_queues(
        r#"queue = [{ name = "root", max-time-limit = "1h" }, { name = "b", guarantee = "100%" }]"#,
    );
    assert!(rig.place(ask).is_ok());
}

#[test]
fn a_limit_is_held_back_for_a_large_task_only_if_the_cluster_could_then_fit_it() {
    for (others, expected) in [(4, Err(Refusal::OverLimit)), (6, Ok(()))] {
        let mut rig = Rig::with_cpus(&[8]);
        rig.set_queues(r#"queue = [{ name = "a", maximum = { cpus = 4 } }, { name = "b" }]"#);
        for (queue, count) in [("b", others), ("a", 1)] {
            let ask = rig.submit_as("bob", queue, cpus(count));
            rig.place(ask).unwrap();
        }
        let large = rig.submit_as("ada", "a", cpus(4));
        assert_eq!(rig.place(large), Err(Refusal::OverLimit));
        let small = (0..5).try_for_each(|_| {
            let ask = rig.submit_as("ada", "a", cpus(1));
            rig.place(ask).map(|started| rig.exit(started[0], 0))
        });
        assert_eq!(small, expected);
    }
}

#[test]
fn nothing_is_held_back_for_a_job_that_must_wait_for_the_running_ones_to_end() {
    let mut rig = Rig::with_cpus(&[16]);
    rig.set_queues(r#"queue = [{ name = "q", maximum = { cpus = 2 }, max-running-jobs = 2 }]"#);
    let small = rig.submit_as("ada", "q", array(100));
    let (other, large) =
        (rig.submit_as("ada", "q", array(100)), rig.submit_as("ada", "q", cpus(2)));
    let place_one = |rig: &mut Rig, ask| {
        rig.step(|cluster| cluster.place(ask, &Target::Pack, 1, None)).map(|started| started[0])
    };
    let mut running = place_one(&mut rig, small).unwrap();
    assert_eq!(rig.place(large), Err(Refusal::OverLimit));
    let passing = place_one(&mut rig, small).unwrap();
    rig.exit(passing, 0);
    let second = place_one(&mut rig, other).unwrap();
    rig.exit(second, 0);
    for _ in 0..10 {
        rig.exit(running, 0);
        running = place_one(&mut rig, small).unwrap();
    }
}
