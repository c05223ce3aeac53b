//! The fault suite: hosts, agents and PostgreSQL on a network of their own, abused under load.
//! `HEDDLE_FAULTS` and `HEDDLE_SEED` choose a longer run or another one.

mod net;
mod verdict;

use std::{
    io::Write,
    process::Command,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use jiff::Timestamp;
use rand::{
    RngExt, SeedableRng,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};
use rustix::process::{Pid, Signal, kill_process};

use self::{net::Net, verdict::Order};
use crate::{postgres::Postgres, site::*};

const HOSTS: [&str; 2] = ["h1", "h2"];
const NODES: [&str; 3] = ["n1", "n2", "n3"];
const NODE_CPUS: u32 = 4;
/// The load keeps about this many tasks waiting.
const BACKLOG: usize = 60;
/// A dead node can be given tasks until its host notices.
const NOTICED_WITHIN: Duration = Duration::from_secs(20);

const TASK: &str = r#"me="$1 $HEDDLE_TASK_INDEX $HEDDLE_JOB_ID $HEDDLE_ATTEMPT $HEDDLE_NODE $2"
trap 'echo stopped $me >> marks; exit 1' TERM
echo start $me >> marks; sleep ${3:-$((HEDDLE_ATTEMPT == 1 ? 50 : 0))}; echo done $me >> marks"#;

#[derive(Debug, Clone, Copy, PartialEq)]
enum Fault {
    KillLeader,
    PauseLeader,
    UnplugLeader,
    CutLeaderFromDatabase,
    CutLeaderFromNodes,
    KillStandby,
    KillAgent,
    PauseAgent,
    UnplugNode,
    KillNode,
    /// Its agent stays away until the host has given it up, and its tasks run on.
    AbandonNode,
    KillDatabase,
    PauseDatabase,
    UnplugDatabase,
    SwapPolicy,
}
use Fault::*;

const FAULTS: [Fault; 15] = [
    AbandonNode,
    KillLeader,
    PauseLeader,
    UnplugLeader,
    CutLeaderFromDatabase,
    CutLeaderFromNodes,
    KillStandby,
    KillAgent,
    PauseAgent,
    UnplugNode,
    KillNode,
    KillDatabase,
    PauseDatabase,
    UnplugDatabase,
    SwapPolicy,
];

struct Cluster {
    site: Site,
    database: Postgres,
    net: Net,
    invitation: String,
    token: String,
    orders: Arc<Mutex<Vec<Order>>>,
    /// When each node really died, or was abandoned.
    deaths: Vec<(&'static str, Timestamp)>,
}

impl Cluster {
    fn new() -> Option<Self> {
        if lacks("root and iproute2", is_root() && Command::new("ip").arg("-V").output().is_ok()) {
            return None;
        }
        let net = Net::new(&[&["db", "desk"][..], &HOSTS, &NODES].concat());
        let database = Postgres::new(&net.entrance("db"), "listen_addresses = '*'")?;
        let mut new = Self {
            site: Site::empty(),
            database,
            net,
            invitation: String::new(),
            token: String::new(),
            orders: Arc::default(),
            deaths: Vec::new(),
        };
        new.site.write("config.toml", "node-silent-after = '6s'\nnode-lost-after = '12s'");
        new.site.write("task.sh", TASK);
        HOSTS.iter().for_each(|host| new.start(host));
        until(|| {
            HOSTS.iter().all(|host| new.site.read(&format!("{host}.log")).contains("this host is"))
        });
        until(|| {
            new.token = ok(new.site.on("h1", "token create --user root --admin"));
            new.token.parse::<heddle_proto::token::Ticket>().unwrap().cluster.hosts.len()
                == HOSTS.len()
        });
        new.invitation = ok(new.site.on("h2", "token create"));
        NODES.iter().for_each(|node| new.start(node));
        Some(new)
    }

    fn start(&mut self, machine: &str) {
        let line = match HOSTS.contains(&machine) {
            true => format!(
                "host --config config.toml --listen {} --store postgres://heddle@{}/postgres?sslmode=disable",
                self.net.address(machine),
                self.net.address("db")
            ),
            false => format!(
                "agent --name {machine} --cpus {NODE_CPUS} --allow-root --no-cgroups --join {}",
                self.invitation
            ),
        };
        self.site
            .start(machine, through(&self.net.entrance(machine), self.site.on(machine, &line)));
    }

    fn client(&self, line: &str) -> Command {
        through(&self.net.entrance("desk"), self.site.bearing(&self.token, line))
    }

    /// Runs one task, however many tries that takes.
    fn probe(&self) {
        until(|| {
            self.client("run --cpus 0.01 --priority 9 --retries 9 --output none -- true")
                .output()
                .unwrap()
                .status
                .success()
        });
    }

    /// The machine that the fault befalls.
    fn victim(&self, fault: Fault, leader: &'static str, random: &mut StdRng) -> &'static str {
        match fault {
            KillLeader
            | PauseLeader
            | UnplugLeader
            | CutLeaderFromDatabase
            | CutLeaderFromNodes => leader,
            KillStandby => HOSTS.into_iter().find(|host| *host != leader).unwrap(),
            KillAgent | PauseAgent | UnplugNode | KillNode | AbandonNode => {
                NODES.choose(random).unwrap()
            }
            KillDatabase | PauseDatabase | UnplugDatabase => "db",
            SwapPolicy => "desk",
        }
    }

    fn inflict(&mut self, fault: Fault, machine: &'static str, random: &mut StdRng) {
        match fault {
            KillLeader | KillStandby | KillAgent => self.site.kill(machine),
            PauseLeader | PauseAgent => signal(self.site.pid(machine), Signal::STOP),
            UnplugLeader | UnplugNode | UnplugDatabase => self.net.unplug(machine),
            CutLeaderFromDatabase => self.net.cut(machine, &["db"]),
            CutLeaderFromNodes => self.net.cut(machine, &NODES),
            KillDatabase => self.database.kill(),
            PauseDatabase => self.database.signal(Signal::STOP),
            KillNode => self.kill_node(machine),
            AbandonNode => self.abandon(machine),
            SwapPolicy => {
                let policy =
                    ["fifo", "fair", "capacity", "backfill", "deadline", "fifo --with late"]
                        .choose(random)
                        .unwrap();
                // It may be cut short by the other fault of the round.
                let mut swap = self.client(&format!("policy set {policy}"));
                std::thread::spawn(move || swap.output());
            }
        }
    }

    /// It leaves a long task there, which must be ended before its CPUs are used again.
    fn abandon(&mut self, node: &'static str) {
        let mut orders = self.orders.lock().unwrap();
        let (number, flags) =
            (orders.len(), format!("--cpus 3 --priority 5 --retries 20 --constraint node={node}"));
        let id =
            ok(self.client(&format!("submit --name {number} {flags} -- sh task.sh {number} 3")));
        orders.push(Order { tasks: 1, may_repeat: true, id: id.trim().parse().ok() });
        drop(orders);
        until(|| self.site.read("marks").contains(&format!("start {number} 0 ")));
        self.deaths.push((node, Timestamp::now()));
        self.site.kill(node);
        until(|| {
            ok(self.client("nodes"))
                .lines()
                .any(|line| line.starts_with(node) && line.contains("lost"))
        });
    }

    /// As a loss of power would: with no last word, and with its records in doubt.
    fn kill_node(&mut self, node: &'static str) {
        self.net.unplug(node);
        self.deaths.push((node, Timestamp::now()));
        self.site.kill(node);
        until(|| {
            let left = self.net.processes(node);
            left.iter().for_each(|&pid| {
                _ = kill_process(Pid::from_raw(pid as i32).unwrap(), Signal::KILL)
            });
            left.is_empty()
        });
        std::fs::remove_dir_all(self.site.path(format!("{node}/agents/{node}/slots"))).unwrap();
        let mut marks =
            std::fs::File::options().append(true).open(self.site.path("marks")).unwrap();
        marks.write_all(format!("died {node}\n").as_bytes()).unwrap();
    }

    fn heal(&mut self, fault: Fault, machine: &str) {
        self.net.mend(machine);
        match fault {
            KillLeader | KillStandby | KillAgent | KillNode | AbandonNode => self.start(machine),
            PauseLeader | PauseAgent => signal(self.site.pid(machine), Signal::CONT),
            KillDatabase => self.database.start(),
            PauseDatabase => self.database.signal(Signal::CONT),
            _ => {}
        }
    }

    /// One fault, or two at once. After a leader's lone death, gives how long it took to run a task.
    fn round(&mut self, deck: &mut Vec<Fault>, random: &mut StdRng) -> Option<(Fault, Duration)> {
        let holder = self.database.query("SELECT address FROM heddle.lease");
        let leader =
            HOSTS.into_iter().find(|host| holder.starts_with(&self.net.address(host))).unwrap();
        let mut faults: Vec<(Fault, &str)> = Vec::new();
        for _ in 0..random.random_range(1..=2) {
            let Some(&fault) = deck.last() else { break };
            let machine = self.victim(fault, leader, random);
            // Giving a node up needs a host that works.
            if faults
                .iter()
                .all(|&(first, other)| other != machine && ![first, fault].contains(&AbandonNode))
            {
                faults.extend(deck.pop().zip(Some(machine)));
            }
        }
        let began = Instant::now();
        faults.iter().for_each(|&(fault, machine)| self.inflict(fault, machine, random));
        // The length of a fault is part of the test: some are shorter than the lease, and some longer.
        let length = Duration::from_millis(random.random_range(0..5_000));
        let fail_over = match faults[..] {
            [(fault @ (KillLeader | PauseLeader | UnplugLeader), _)] => {
                self.probe();
                Some((fault, began.elapsed()))
            }
            _ => None,
        };
        std::thread::sleep(length.saturating_sub(began.elapsed()));
        faults.sort_by_key(|(_, machine)| *machine != "db");
        faults.iter().for_each(|&(fault, machine)| self.heal(fault, machine));
        self.probe();
        for (_, host) in faults.iter().filter(|(_, machine)| HOSTS.contains(machine)) {
            until(|| self.site.on(host, "whoami").output().unwrap().status.success());
        }
        fail_over
    }

    /// Checks that a task with no mark of its end was on a node when that died.
    fn excuse(&self, id: u64, task: u32) {
        let job: serde_json::Value =
            serde_json::from_str(&ok(self.client(&format!("show {id} --json")))).unwrap();
        let is_gang = job["stages"][0]["gang"] == true;
        let attempts = job["attempts"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|attempt| is_gang || attempt["task"] == task);
        let died_under = |attempt: &serde_json::Value| {
            let [started, ended] = ["started", "ended"]
                .map(|key| attempt[key].as_str().unwrap().parse::<Timestamp>().unwrap());
            let was_then = |&(node, at): &(&str, Timestamp)| {
                attempt["node"] == node && started < at + NOTICED_WITHIN && at < ended
            };
            attempt["state"] == "lost" && self.deaths.iter().any(was_then)
        };
        assert!(
            job["stages"][0]["retries"] == 0 && attempts.into_iter().any(died_under),
            "task {task} never finished: {job:#}"
        );
    }
}

/// Submits jobs until told to stop. `template` is a client with no arguments.
fn load(template: &Command, orders: &Mutex<Vec<Order>>, seed: u64, is_over: &AtomicBool) {
    let (mut random, folder) = (StdRng::seed_from_u64(seed), template.get_current_dir().unwrap());
    while !is_over.load(Relaxed) {
        let marks = std::fs::read_to_string(folder.join("marks")).unwrap_or_default();
        let (started, mut list) = (marks.matches("start").count(), orders.lock().unwrap());
        let acknowledged =
            list.iter().filter(|order| order.id.is_some()).map(|order| order.tasks as usize);
        // Tasks that die with their node never start, so the allowance grows with each death.
        if acknowledged.sum::<usize>() > started + BACKLOG + 4 * marks.matches("died").count() {
            drop(list);
            std::thread::sleep(Duration::from_millis(50));
            continue;
        }
        let (number, is_gang, cpus) =
            (list.len(), random.random_ratio(1, 8), random.random_range(1..=2));
        let order = Order {
            tasks: random.random_range(1..=if is_gang { 3 } else { 8 }),
            may_repeat: random.random_ratio(1, 3),
            id: None,
        };
        let seconds = ["0", "0.05", "0.1", "0.3", "0.3", "2"].choose(&mut random).unwrap();
        let (gang, retries) =
            (if is_gang { "--gang" } else { "" }, if order.may_repeat { 20 } else { 0 });
        let line = format!(
            "submit --name {number} --tasks {} --cpus {cpus} --retries {retries} {gang} -- sh task.sh {number} {cpus} {seconds}",
            order.tasks
        );
        list.push(order);
        drop(list);
        let mut submit = Command::new(template.get_program());
        submit.args(template.get_args()).args(words(&line)).current_dir(folder);
        submit.envs(template.get_envs().filter_map(|(key, value)| Some((key, value?))));
        orders.lock().unwrap()[number].id =
            text(&submit.output().unwrap().stdout).trim().parse().ok();
    }
}

/// Stops the load even if the test fails.
struct Stop<'a>(&'a AtomicBool);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn no_job_is_lost_no_task_repeated_and_no_node_overbooked() {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (count, seed) = (setting("HEDDLE_FAULTS", FAULTS.len()), setting("HEDDLE_SEED", 1) as u64);
    let Some(mut cluster) = Cluster::new() else { return };
    let (mut random, mut deck) =
        (StdRng::seed_from_u64(seed), Vec::from_iter(FAULTS.into_iter().cycle().take(count)));
    deck.shuffle(&mut random);
    let (orders, is_over, client, mut fail_overs) =
        (cluster.orders.clone(), AtomicBool::new(false), cluster.client(""), Vec::new());
    std::thread::scope(|scope| {
        let (_stop, shared) = (Stop(&is_over), (&client, &*orders, &is_over));
        (1..=2).for_each(|n| {
            _ = scope.spawn(move || load(shared.0, shared.1, seed * 10 + n, shared.2))
        });
        until(|| cluster.site.read("marks").contains("done"));
        while !deck.is_empty() {
            fail_overs.extend(cluster.round(&mut deck, &mut random));
        }
    });
    until(|| ok(cluster.client("jobs --json")).trim() == "[]");

    let (orders, jobs) = (orders.lock().unwrap(), ok(cluster.client("jobs --all --json")));
    let jobs: Vec<serde_json::Value> = serde_json::from_str(&jobs).unwrap();
    let names = std::collections::BTreeMap::from_iter(
        jobs.iter().map(|job| (job["id"].as_u64(), job["name"].as_str().unwrap())),
    );
    for (number, order) in orders.iter().enumerate().filter(|(_, order)| order.id.is_some()) {
        assert_eq!(
            names.get(&order.id),
            Some(&&*number.to_string()),
            "an acknowledged job is lost"
        );
    }
    let tally = verdict::tally(&cluster.site.read("marks"), &orders, NODE_CPUS).unwrap();
    tally.unfinished.iter().for_each(|&(id, task)| cluster.excuse(id, task));
    assert!(tally.finished > 10 * count);
    fail_overs.sort_by_key(|(_, took)| *took);
    println!(
        "{count} faults, {} jobs, {} tasks finished, {} run again, {} lost with {} nodes; fail-overs: {fail_overs:.2?}",
        orders.len(),
        tally.finished,
        tally.repeated,
        tally.unfinished.len(),
        cluster.deaths.len()
    );
}
