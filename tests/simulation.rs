use crate::site::*;

const LAB: &str = include_str!("../examples/lab.toml");

#[test]
fn policies_are_compared_each_with_its_own_settings() {
    let site = Site::empty();
    site.write("lab.toml", LAB);
    let line = "sim lab.toml --policy fifo --policy backfill:mode=easy --set strict=true";
    let results = site.json(&format!("{line} --report r.html --attempts a.csv"));
    assert_eq!(
        (&results[0]["settings"]["strict"], &results[1]["settings"]["mode"]),
        (&"true".into(), &"easy".into())
    );
    assert_eq!((&results[0]["policy"], &results[1]["jobs"]), (&"fifo".into(), &549.into()));
    assert!(
        site.read("r.html").contains("Distribution of waits")
            && site.read("a.csv").lines().count() > 6_000
    );
    site.fails("sim lab.toml --policy fifo --set mode=easy", "no policy here has the setting");
    site.fails("sim lab.toml --attempts ./lab.toml", "is an input");
}

#[test]
fn one_faulty_policy_fails_the_whole_run() {
    let site = Site::empty();
    site.write("lab.toml", LAB);
    site.write("faulty.wasm", heddle_builtin::FAULTY);
    let output = site
        .output("sim lab.toml --policy fifo --policy faulty.wasm:after=20 --json --report r.html");
    assert!(!output.status.success() && output.stdout.is_empty() && !site.path("r.html").exists());
    assert!(text(&output.stderr).contains("give_up"), "{}", text(&output.stderr));
}

/// The jobs' names, CPUs, time limits in minutes, and priorities. They queue behind a first job.
const JOBS: [(&str, u32, u32, i32); 6] = [
    ("a", 3, 30, 0),
    ("b", 4, 10, 0),
    ("c", 1, 90, 0),
    ("d", 1, 5, 0),
    ("e", 2, 20, 1),
    ("f", 2, 2, 0),
];

/// The `job` column of an attempts file.
fn start_order(site: &Site, file: &str) -> Vec<String> {
    site.read(file).lines().skip(1).map(|row| row.split(',').nth(1).unwrap().into()).collect()
}

#[test]
fn a_workload_starts_in_the_same_order_live_and_simulated() {
    let mut orders = Vec::new();
    for policy in ["fifo", "backfill"] {
        let site = Site::new("", 4);
        site.ok(&format!("policy set {policy}"));
        site.submit("--name gate --cpus 4 --time-limit 1h", GATE);
        let mut workload = "[[node]]\ncpus = 4\n[[job]]\nname = 'gate'\n".to_owned();
        workload += "stage = [{ cpus = 4, duration = '2s', time-limit = '1h' }]\n";
        for (name, cpus, limit, priority) in JOBS {
            let flags =
                format!("--name {name} --cpus {cpus} --time-limit {limit}m --priority {priority}");
            site.submit(
                &flags,
                &format!("until [ -e end.{name} ] || [ ! -d home ]; do sleep 0.01; done"),
            );
            workload +=
                &format!("[[job]]\nname = '{name}'\nsubmit = '1s'\npriority = {priority}\n");
            workload += &format!(
                "stage = [{{ cpus = {cpus}, duration = '{limit}0ms', time-limit = '{limit}m' }}]\n"
            );
        }
        site.write("w.toml", workload);
        site.ok(&format!("sim w.toml --policy {policy} --attempts a.csv"));
        let simulated = start_order(&site, "a.csv");

        // Live, the tasks are let go one by one, in the order in which they end in virtual time.
        let attempts = site.read("a.csv");
        let rows = attempts.lines().skip(2).map(|row| row.split(',').collect::<Vec<_>>());
        let mut ends: Vec<_> = rows.map(|row| (row[12].parse::<f64>().unwrap(), row[1])).collect();
        ends.sort_by(|a, b| a.0.total_cmp(&b.0));
        let id = |name: &str| 2 + JOBS.iter().position(|job| job.0 == name).unwrap();
        site.release();
        site.ok("wait 1");
        for (_, name) in ends {
            assert_eq!(site.show(id(name) as u64)["state"], "running", "{policy}: {name}");
            site.write(&format!("end.{name}"), "");
            site.ok(&format!("wait {}", id(name)));
        }
        let store = rusqlite::Connection::open(site.path("home/heddle.db")).unwrap();
        let sql = "SELECT name FROM attempts JOIN jobs ON jobs.id = ask >> 20 ORDER BY attempts.id";
        let live: Vec<String> = store
            .prepare(sql)
            .unwrap()
            .query_map([], |row| row.get(0))
            .unwrap()
            .flatten()
            .collect();
        assert_eq!(live, simulated, "{policy}");
        orders.push(live);
    }
    assert_ne!(orders[0], orders[1]);
}

#[test]
fn history_replays_what_ran_and_says_what_it_left_out() {
    let site = Site::new("", 1);
    site.fails("sim --history 1d", "no job to simulate");
    site.submit("--tasks 2", GATE);
    site.submit("", "true");
    site.submit("--priority 1", "false");
    site.submit("--after 3", "true");
    site.submit("--cpus 9", "true");
    site.release();
    site.ok("wait 1 2");
    let output = site.output("sim --history 1d --policy fifo --attempts a.csv");
    assert_eq!(start_order(&site, "a.csv"), ["1", "3", "1", "2"]);
    let notes = text(&output.stderr);
    assert!(
        notes.contains("it never started (first: job 4)")
            && notes.contains("it has not ended (first: job 5)")
    );
}
