use crate::site::{GATE, Site, until};

const TEAMS: &str = r#"
[[queue]]
name = "a"
guarantee = "12.5%"
weight = 3

[[queue]]
name = "b"
guarantee = "37.5%"
"#;

impl Site {
    /// One figure of each queue below the root, in CPUs.
    fn cpus(&self, figure: &str) -> Vec<Option<u64>> {
        let queues = self.json("queues");
        let queues = queues.as_array().unwrap()[1..].iter();
        queues.map(|queue| Some(queue[figure]["cpu_millis"].as_u64()? / 1_000)).collect()
    }

    fn queue_names(&self) -> Vec<String> {
        let queues = self.json("queues");
        let describe =
            |q: &serde_json::Value| format!("{} {}", q["name"], q["state"]).replace('"', "");
        queues.as_array().unwrap()[1..].iter().map(describe).collect()
    }

    fn apply(&self, tree: &str) -> String {
        self.write("queues.toml", tree);
        self.ok("queues apply queues.toml")
    }
}

#[test]
fn shares_move_from_fifo_to_capacity_to_fair_under_load() {
    let site = Site::new(TEAMS, 8);
    let jobs = ["a", "b"]
        .map(|queue| site.submit(&format!("--queue {queue} --tasks 100000"), "sleep 0.05"));
    until(|| site.cpus("used") == [Some(8), Some(0)]);
    assert_eq!(site.cpus("share"), [None, None]);
    assert_eq!(site.cpus("guarantee"), [Some(1), Some(3)]);
    assert!(site.cpus("demand").iter().all(|demand| *demand > Some(90_000)));
    for (policy, shares, reason) in [
        ("capacity", [2, 6], "200% of its guarantee of 3 CPUs"),
        ("fair", [5, 3], "of a share of 3 CPUs"),
    ] {
        site.ok(&format!("policy set {policy}"));
        assert_eq!(site.cpus("share"), shares.map(Some));
        until(|| site.cpus("used") == shares.map(Some));
        until(|| site.ok(&format!("why {}", jobs[1])).contains(reason));
    }
    assert_eq!(site.json("policy show")["faults"], serde_json::json!([]));
    site.ok(&format!("cancel {} {}", jobs[0], jobs[1]));
}

#[test]
fn the_host_enforces_access_limits_and_defaults() {
    let tree = r#"
        queue = [
            { name = "private", users = ["somebody-else"] },
            { name = "small", maximum = { cpus = 2 }, max-waiting-jobs = 1, max-priority = 3, default-cpus = 2, max-time-limit = "1h" },
        ]
        rule = [{ queue = "small" }]"#;
    let site = Site::new(tree, 8);
    site.fails(
        "submit --queue private -- true",
        "may not submit to queue private; you may use small",
    );
    site.fails("submit --time-limit 2h -- true", "longest time limit in queue small is 1h");
    let [running, waiting] = [(); 2].map(|()| {
        let id = site.submit("", GATE);
        until(|| site.cpus("used")[1] == Some(2));
        id
    });
    site.fails("submit -- true", "max-waiting-jobs, 1");
    site.fails(&format!("update {waiting} --priority 4"), "highest priority in queue small is 3");
    assert!(
        site.ok(&format!("why {waiting}"))
            .contains("queue small has a maximum of 2 CPUs, and uses 2 CPUs")
    );
    assert_eq!(site.show(running)["stages"][0]["time_limit_ms"], 3_600_000);
    site.release();
    site.ok(&format!("wait {running} {waiting}"));
}

#[test]
fn a_tree_changes_whole_or_not_at_all_and_a_removed_queue_loses_no_job() {
    let mut site = Site::new(TEAMS, 1);
    let job =
        site.submit("--queue b --tasks 3", &format!("{GATE}; echo $HEDDLE_TASK_INDEX >> marks"));
    for (bad, cause) in [
        (format!("{TEAMS}[[queue]]\nname = 'c'\nguarantee = '60%'"), "110.00%"),
        (format!("{TEAMS}wieght = 2"), "line 10"),
        (String::new(), "no [[queue]]"),
    ] {
        site.write("bad.toml", bad);
        site.fails("queues apply bad.toml", cause);
    }
    assert_eq!(site.queue_names(), ["a open", "b open"]);
    let changes = site.apply("[[queue]]\nname = 'c'\nmaximum = { cpus = 1 }");
    assert!(changes.ends_with("added: c; removed: a; kept until their jobs end: b\n"), "{changes}");
    site.kill("host");
    site.start_host();
    assert_eq!(site.queue_names(), ["b draining", "c open"], "an unchanged configuration undid it");
    site.fails("submit --queue b -- true", "no queue \"b\"");
    site.release();
    site.ok(&format!("wait {job}"));
    site.assert_marks("marks", 0..3);
    assert_eq!(site.queue_names(), ["c open"]);
    assert_eq!(site.apply(&site.ok("queues export")), "the queues are applied\n");
    site.kill("host");
    site.write("home/config.toml", "[[queue]]\nname = 'd'");
    site.start_host();
    assert_eq!(site.queue_names(), ["d open"]);
}

#[test]
fn a_victim_is_warned_and_its_successor_starts_only_once_it_is_gone() {
    let tree = r#"grace = "1h"
        queue = [{ name = "a", guarantee = "0%", min-run-time = 0 }, { name = "b", preempt = true, guarantee = "100%" }]"#;
    let mut site = Site::new(tree, 1);
    site.ok("policy set capacity");
    let script =
        format!("trap 'echo warned >> events' TERM; echo victim $HEDDLE_ATTEMPT >> events; {GATE}");
    let victim = site.submit("--queue a --requeue-on preempt", &script);
    until(|| site.read("events") == "victim 1\n");
    let successor = site.submit("--queue b", "echo successor >> events");
    until(|| site.read("events").ends_with("warned\n"));
    site.kill("host");
    site.start_host();
    until(|| site.ok(&format!("why {successor}")).contains("preempted for it"));
    site.release();
    site.ok(&format!("wait {victim} {successor}"));
    assert_eq!(site.read("events"), "victim 1\nwarned\nsuccessor\nvictim 2\n");
    assert_eq!(site.show(victim)["attempts"][0]["state"], "preempted");
}

#[test]
fn an_imported_file_can_be_applied() {
    let site = Site::new("", 4);
    let xml = "\u{feff}<allocations>\r\n<queue name='etl'><weight>3</weight><fairSharePreemptionTimeout>1</fairSharePreemptionTimeout></queue></allocations>";
    site.write("fair-scheduler.xml", xml);
    let toml = site.ok("queues import fair-scheduler.xml");
    assert!(toml.contains("#   root.etl.fairSharePreemptionTimeout = 1"), "{toml}");
    site.apply(&toml);
    assert_eq!(site.cpus("guarantee"), [Some(1), Some(3)]);
}

#[test]
fn the_export_of_a_new_cluster_leads_back_to_its_one_queue() {
    let site = Site::host("");
    let (first, table) = (site.ok("queues export"), site.ok("queues"));
    site.apply("[[queue]]\nname = 'lab'");
    site.apply(&first);
    assert_eq!(site.ok("queues"), table);
}
