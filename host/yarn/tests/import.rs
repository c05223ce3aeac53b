#![allow(clippy::unwrap_used, reason = "test helpers")]

use heddle_core::{JobSpec, Owner, QueueFile, QueueTree, StageSpec};
use heddle_yarn::{Import, import};
use proptest::{prelude::*, test_runner::RngSeed};

fn capacity(properties: &[(impl AsRef<str>, impl AsRef<str>)]) -> String {
    let properties = properties.iter().map(|(name, value)| {
        let (name, value) = (name.as_ref(), value.as_ref());
        format!("<property><name>yarn.scheduler.capacity.{name}\n </name><value>{value}</value></property>")
    });
    format!(
        "\n<?xml version='1.0'?><configuration>{}</configuration>",
        properties.collect::<String>()
    )
}

fn expected(toml: &str) -> QueueFile {
    toml::from_str(toml).unwrap()
}

fn noted(import: &Import) -> Vec<&str> {
    import.notes.iter().map(|note| note.setting.split(" = ").next().unwrap()).collect()
}

/// The queue that the job gets.
fn submit(import: &Import, user: &str, group: &str, queue: &str) -> Option<String> {
    let owner = Owner { user: user.into(), groups: vec![group.into()] }.into();
    let stages = vec![StageSpec::default()];
    let mut job = JobSpec { owner, queue: queue.into(), stages, ..JobSpec::default() };
    QueueTree::new(import.file.clone()).unwrap().admit(&mut job).ok()?;
    Some(job.queue.to_string())
}

#[test]
fn a_capacity_file_is_carried_over_and_the_rest_is_listed() {
    let import = import(&capacity(&[
        ("root.queues", " etl , lab,"),
        ("root.acl_submit_applications", " "),
        ("root.etl.capacity", "33.5"),
        ("root.etl.maximum-capacity", "-1"),
        ("root.etl.user-limit-factor", "-1"),
        ("root.etl.acl_submit_applications", " batch"),
        ("root.etl.state", "stopped"),
        ("root.etl.priority", "4"),
        ("root.lab.queues", "gpu,cpu"),
        ("root.lab.capacity", "66.5"),
        ("root.lab.maximum-capacity", "[memory=10Gi, vcores=12,yarn.io/fpga=1]"),
        ("root.lab.acl_submit_applications", "ada,bob"),
        ("root.lab.gpu.capacity", "3w"),
        ("root.lab.gpu.minimum-user-limit-percent", "25"),
        ("root.lab.gpu.user-settings.j.doe.weight", "1.5"),
        ("root.lab.gpu.disable_preemption", "TRUE"),
        ("root.lab.cpu.capacity", "1w"),
        ("root.lab.cpu.ordering-policy", "fair"),
        ("root.lab.cpu.user-limit-factor", "2"),
        ("root.lab.cpu.maximum-application-lifetime", "3600"),
        ("root.gone.capacity", "100"),
        ("queue-mappings", "u:ada:gpu,\n g:batch:etl"),
        ("queue-mappings-override.enable", "true"),
    ]))
    .unwrap();
    let tree = r#"
        queue = [
            { name = "root", users = [] },
            { name = "etl", guarantee = "33.5%", users = [], groups = ["batch"], closed = true },
            { name = "lab", guarantee = "66.5%", maximum = { memory = "10GI", cpus = 12 }, users = ["ada", "bob"] },
            { name = "lab.gpu", weight = 3, user-maximum = "1x", min-user-percent = 25, user-weights = { "j.doe" = 1.5 }, preemptible = false },
            { name = "lab.cpu", weight = 1, user-maximum = "2x", order = "fair", max-time-limit = "3600s" },
        ]
        rule = [{ users = ["ada"], queue = "gpu", force = true }, { groups = ["batch"], queue = "etl", force = true }]"#;
    assert_eq!((import.policy, &import.file), ("capacity", &expected(tree)));
    let left = [
        "root.lab.maximum-capacity",
        "root.lab.cpu.maximum-application-lifetime",
        "user-limit-factor",
        "root.etl.priority",
        "root.gone.capacity",
    ];
    assert_eq!(noted(&import), left);
}

#[test]
fn a_fair_file_is_carried_over_and_the_rest_is_listed() {
    let import = import(
        r#"<allocations>
          <queueMaxAppsDefault>9</queueMaxAppsDefault>
          <defaultQueueSchedulingPolicy>DRF</defaultQueueSchedulingPolicy>
          <pool name="etl">
            <minResources>2 VCORES 1024 MB</minResources> <maxResources>50% cpu, 25% memory</maxResources>
            <schedulingMode>fifo</schedulingMode> <maxAMShare>0.5</maxAMShare>
            <allowPreemptionFrom>false</allowPreemptionFrom>
          </pool>
          <queue name="lab">
            <weight> 2<!-- was 3 -->.5 </weight> <maxResources>80%</maxResources>
            <queue name="gpu"><maxRunningApps>2</maxRunningApps><minResources>vcores=2, memory-mb=512</minResources></queue>
          </queue>
          <queuePlacementPolicy>
            <rule name="specified" create="false"/> <rule name="default"/>
          </queuePlacementPolicy>
        </allocations>"#,
    )
    .unwrap();
    let tree = r#"
        queue = [
            { name = "root", order = "drf" },
            { name = "etl", guarantee = { cpus = 2, memory = "1024M" }, maximum = { cpus = "50%", memory = "25%" }, order = "fifo", master-percent = 50.0, preemptible = false, max-running-jobs = 9 },
            { name = "lab", weight = 2.5, maximum = "80%", max-running-jobs = 9 },
            { name = "lab.gpu", guarantee = { cpus = 2, memory = "512M" }, max-running-jobs = 2 },
            { name = "default" },
        ]
        rule = [{ queue = "default" }]"#;
    assert_eq!((import.policy, &import.file), ("fair", &expected(tree)));
    assert!(noted(&import).is_empty());
}

#[test]
fn a_user_who_could_not_choose_a_queue_still_cannot() {
    let policies = [
        r#"<rule name="primaryGroup" create="false"/><rule name="reject"/>"#,
        r#"<rule name="primaryGroup"/><rule name="specified"/>"#,
        r#"<rule name="primaryGroup" create="false"/><rule name="com.example.Rule"/><rule name="specified"/>"#,
    ];
    for rules in policies {
        let xml = format!(
            "<allocations><queue name='staff'/><queue name='default'/>
             <queuePlacementPolicy>{rules}</queuePlacementPolicy></allocations>"
        );
        let import = import(&xml).unwrap();
        assert_eq!(submit(&import, "ada", "staff", "default").as_deref(), Some("staff"), "{rules}");
        assert_eq!(
            ["", "staff", "default"].map(|q| submit(&import, "eve", "guests", q)),
            [None, None, None]
        );
    }
}

#[test]
fn a_forced_mapping_to_a_queue_that_is_missing_gives_no_free_choice() {
    for mapping in ["u:%user:%user", "u:%user:%primary_group", "u:%user:typo.%user"] {
        let xml = capacity(&[
            ("root.queues", "ada,default"),
            ("queue-mappings", mapping),
            ("queue-mappings-override.enable", "true"),
        ]);
        assert_eq!(submit(&import(&xml).unwrap(), "eve", "guests", "ada"), None, "{mapping}");
    }
}

#[test]
fn fair_amounts_that_yarn_puts_up_with_are_dropped_and_listed() {
    let import = import(
        "<allocations>
          <queue name='a'><minResources>9000 mb,0vcores</minResources><maxResources>1000 mb,0vcores</maxResources></queue>
          <queue name='b'><minResources>10 mb,1vcores</minResources>
            <queue name='c'><minResources>20 mb,2vcores</minResources></queue>
          </queue>
        </allocations>",
    )
    .unwrap();
    assert_eq!(
        noted(&import)[..3],
        ["root.a.maxResources", "root.a.minResources", "root.b.minResources"]
    );
    let kept = r#"queue = [
        { name = "a", maximum = { memory = "1000M" } }, { name = "b" },
        { name = "b.c", guarantee = { cpus = 2, memory = "20M" } },
    ]"#;
    assert_eq!(import.file.queue[1..4], expected(kept).queue);
}

#[test]
fn what_cannot_be_read_safely_is_refused_by_name() {
    let deep = format!(
        "<allocations>{}{}</allocations>",
        "<queue name='a'>".repeat(100_000),
        "</queue>".repeat(100_000)
    );
    let cases = [
        ("<allocations>".into(), "well-formed"),
        ("<html/>".into(), "<html>"),
        (deep, "deep"),
        (
            "<configuration xmlns:xi='x'><xi:include href='acl.xml'/></configuration>".into(),
            "includes",
        ),
        (capacity(&[("maximum-applications", "5")]), "root.queues"),
        (capacity(&[("root.queues", "a"), ("root.a.capacity", "${half}")]), "root.a.capacity"),
        (
            capacity(&[
                ("root.queues", "a,b"),
                ("root.a.capacity", "70"),
                ("root.b.capacity", "70"),
            ]),
            "140.00%",
        ),
        ("<allocations><queue name='a'/><queue name='a'/></allocations>".into(), "twice"),
        (
            "<allocations><queue name='a'><maxResources>12 gb</maxResources></queue></allocations>"
                .into(),
            "root.a.maxResources",
        ),
    ];
    for (xml, cause) in cases {
        let message = import(&xml).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// YARN's own rule: a grant anywhere on the path is enough, and a root with no list allows all.
fn yarn_allows(path: &[Option<&str>], user: &str, group: &str) -> bool {
    let grants = |list: &str| {
        let (users, groups) = list.split_once(' ').unwrap_or((list, ""));
        let has =
            |names: &str, name| names.trim() == "*" || names.split(',').any(|n| n.trim() == name);
        has(users, user) || has(groups, group)
    };
    path[0].is_none() || path.iter().flatten().any(|list| grants(list))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn access_never_comes_out_wider_and_is_the_same_if_root_has_a_list(
        lists in prop::collection::vec(prop::option::of(prop::sample::select(&[
            "", " ", "*", " *", "ada", "ada ", " staff", "ada,bob staff", "bob, ada", "\n  ada\n", "ada,*", "staff ada",
        ][..])), 3),
    ) {
        let tag = |n: usize| lists[n].map(|list| format!("<aclSubmitApps>{list}</aclSubmitApps>")).unwrap_or_default();
        let fair = format!(
            "<allocations><queue name='root'>{}<queue name='a'>{}<queue name='b'>{}</queue></queue></queue></allocations>",
            tag(0), tag(1), tag(2)
        );
        let stated = ["root", "root.a", "root.a.b"].into_iter().zip(&lists);
        let stated = stated.filter_map(|(path, list)| Some((format!("{path}.acl_submit_applications"), (*list)?)));
        let shape = [("root.queues".to_owned(), "a"), ("root.a.queues".to_owned(), "b")];
        for xml in [fair, capacity(&Vec::from_iter(stated.chain(shape)))] {
            let import = import(&xml).unwrap();
            for (user, group) in [("ada", "x"), ("bob", "staff"), ("eve", "ada"), ("eve", "x"), ("staff", "x")] {
                let (before, after) = (yarn_allows(&lists, user, group), submit(&import, user, group, "a.b").is_some());
                prop_assert!(before == after || (before && lists[0].is_none()), "{user}: {xml}");
            }
        }
    }
}
