//! The access rules, with real users. They exist in a mount namespace, and not on the machine.

use std::{
    fs,
    os::unix::fs::MetadataExt,
    process::{Child, Command, Stdio},
};

use serde_json::Value;

use crate::site::*;

const PASSWD: &str = "root:x:0:0::/:/bin/sh
toor:x:0:0::/:/bin/sh
ada:x:61001:61001::/:/bin/sh
bob:x:61002:61002::/:/bin/sh
ops:x:61003:61003::/:/bin/sh
";
const GROUP: &str =
    "root:x:0:\nada:x:61001:\nbob:x:61002:\nops:x:61003:\nlab:x:61100:ada\nstaff:x:61101:ops\n";

struct Lab {
    site: Site,
    namespace: Child,
}

impl Lab {
    /// Its host runs as `user`, and listens on loopback.
    fn new(user: &str, flags: &str) -> Option<Self> {
        if lacks("root", is_root()) {
            return None;
        }
        let mut site = Site::empty();
        site.open_to_all();
        fs::create_dir_all(site.path("etc/heddle")).unwrap();
        fs::remove_dir(site.path("home")).unwrap();
        site.write("etc/passwd", PASSWD);
        site.write("etc/group", GROUP);
        site.write("etc/nsswitch.conf", "passwd: files\ngroup: files\n");
        site.write("config.toml", "admin-groups = ['staff']\n[[queue]]\nname = 'default'\n[[queue]]\nname = 'lab'\ngroups = ['lab']");
        let mut unshare = Command::new("unshare");
        unshare.args(["-m", "sh", "-c", "cp -rnP /etc/alternatives /etc/ld.so.cache etc; mount --bind etc /etc && touch ready && exec cat"]);
        let namespace = unshare.current_dir(site.path("")).stdin(Stdio::piped()).spawn().unwrap();
        until(|| site.path("ready").exists());
        let mut lab = Self { site, namespace };
        let host = lab.by(user, &format!("host --config config.toml {flags}"));
        lab.site.start_listening("host", host);
        Some(lab)
    }

    fn wrap(&self, user: &str, command: Command) -> Command {
        let enter = format!(
            "nsenter -t {} -m -w setpriv --reuid {user} --regid {user} --init-groups",
            self.namespace.id()
        );
        through(&words(&enter), command)
    }

    fn by(&self, user: &str, line: &str) -> Command {
        self.wrap(user, self.site.command(line))
    }

    fn json(&self, user: &str, line: &str) -> Value {
        serde_json::from_str(&ok(self.by(user, &format!("{line} --json")))).unwrap()
    }

    fn start_agent(&mut self, user: &str, machine: &str, name: &str, flags: &str) {
        let agent = self
            .wrap(user, self.site.on(machine, &format!("agent --name {name} --cpus 2 {flags}")));
        self.site.start(name, agent);
        self.site.until_node(name, "ready");
    }

    fn with_agent() -> Option<Self> {
        let mut lab = Self::new("root", "")?;
        lab.start_agent("root", "home", "a", "");
        Some(lab)
    }
}

impl Drop for Lab {
    fn drop(&mut self) {
        let _ = self.namespace.kill().and_then(|()| self.namespace.wait());
    }
}

#[test]
fn a_task_has_its_submitters_ids_and_groups_and_no_way_back_to_root() {
    let Some(lab) = Lab::with_agent() else { return };
    let status = "run -- grep -E '^(Uid|Gid|Groups|CapPrm|CapEff)' /proc/self/status";
    let mut claiming = lab.by("ada", status);
    claiming.env("USER", "root").env("LOGNAME", "root");
    let expected = "Uid: 61001 61001 61001 61001 Gid: 61001 61001 61001 61001 Groups: 61001 61100 \
        CapPrm: 0000000000000000 CapEff: 0000000000000000";
    assert_eq!(Vec::from_iter(ok(claiming).split_whitespace()).join(" "), expected);
    // The same supervisor serves the next users.
    assert_eq!(ok(lab.by("bob", "run -- sh -c 'id -Gn > /dev/stdout; ! kill -0 $PPID'")), "bob\n");
    assert_eq!(ok(lab.by("root", "run -- id -Gn")), "root\n");

    let id = ok(lab.by("ada", &format!("submit -- sh -c 'echo 25% > $HEDDLE_PROGRESS; {GATE}'")));
    until(|| lab.json("ada", &format!("show {id}"))["attempts"][0]["progress"] == 0.25);
    fails(lab.by("bob", "submit --queue lab -- true"), "bob may not submit to queue lab");
    ok(lab.by("ada", "run --queue lab -- true"));
}

#[test]
fn a_tasks_files_are_opened_as_its_user() {
    let Some(lab) = Lab::with_agent() else { return };
    let site = &lab.site;
    site.run("", "umask 077; echo secret > private; mkdir locked; cp /bin/true locked/true");
    fails(lab.by("ada", "run --output private -- true"), "Permission denied");
    fails(lab.by("ada", "run --output locked/new/out -- true"), "Permission denied");
    fails(lab.by("ada", "run --cwd locked -- true"), "may not enter");
    fails(lab.by("ada", "run --unchecked -- locked/true"), "Permission denied");
    assert_eq!(site.read("private"), "secret\n");

    let id = ok(lab.by("ada", "submit --output mine/out -- echo hello"));
    assert_eq!(ok(lab.by("ada", &format!("logs --follow {id}"))), "hello\n");
    assert_eq!(
        ["mine", "mine/out"].map(|name| site.path(name).metadata().unwrap().uid()),
        [61_001; 2]
    );
    ok(lab.by("ada", "run -- ln -sf ../private mine/out"));
    fails(lab.by("ada", &format!("logs {id}")), "Permission denied");
    for file in ["home/heddle.db", "home/heddle.db-wal", "home/agents/a/logs"] {
        fails(lab.by("ada", &format!("run -- cat {file}")), "Permission denied");
    }
}

#[test]
fn only_its_owner_or_an_administrator_changes_a_job_or_reads_what_it_holds() {
    let Some(lab) = Lab::with_agent() else { return };
    lab.by("ada", "run -- sh -c 'echo password; exit 1'").output().unwrap();
    ok(lab.by("ada", &format!("submit -- sh -c '{GATE}'")));
    ok(lab.by("bob", "submit --after 2 -- true"));
    for line in ["logs 1", "logs 2 --follow", "cancel 1", "cancel 3 2", "update 2 --priority 1"] {
        fails(lab.by("bob", line), "only its owner, ada, or an administrator");
    }
    assert_eq!(lab.site.show(3)["state"], "pending");
    for (user, may_see) in [("ada", true), ("ops", true), ("bob", false)] {
        assert_eq!(lab.json(user, "show 1").to_string().contains("password"), may_see);
    }
    assert!(!ok(lab.by("bob", "jobs --all --json")).contains("password"));
    assert_eq!(ok(lab.by("ops", "logs 1")), "password\n");
    ok(lab.by("ada", "update 2 --priority 1"));
    ok(lab.by("ops", "update 2 --priority 2"));
    ok(lab.by("ops", "cancel 2"));
    assert_eq!(lab.site.show(2)["reason"], "cancelled by ops");
    assert!(ok(lab.by("ops", "audit --limit 2")).ends_with("ops  cancelled job 2 of ada\n"));
}

#[test]
fn only_administrators_change_the_cluster_and_each_change_is_on_record() {
    let Some(lab) = Lab::with_agent() else { return };
    let (ada, spare) = (lab.site.token("--user ada"), lab.site.token("--user bob"));
    lab.site.write("queues.toml", "[[queue]]\nname = 'other'");
    let revoke = format!("token revoke {spare}");
    let changes = [
        ("policy set fair", "set the policy to fair"),
        ("policy rollback", "rolled the policy back to fifo"),
        ("queues apply queues.toml", "applied a queue tree; added other; removed default, lab"),
        ("node drain a --reason fan", "drained a: fan"),
        ("node resume a", "resumed a"),
        ("token create --user ada --admin", "created admin token"),
        (&revoke, "revoked user token"),
    ];
    for line in changes.iter().map(|(line, _)| *line).chain(["token list", "audit"]) {
        fails(lab.by("ada", line), "only an administrator may do that, and ada is not one");
        fails(lab.site.bearing(&ada, line), "only an administrator");
    }
    for (line, action) in changes {
        ok(lab.by("ops", line));
        let entry = &lab.json("ops", "audit --limit 1")[0];
        assert!(
            entry["user"] == "ops" && entry["action"].as_str().unwrap().starts_with(action),
            "{entry}"
        );
    }
    ok(lab.site.bearing(&lab.site.token("--user visitor --admin"), "audit"));
    for line in ["nodes", "queues", "queues export", "policy list", "policy show", "jobs"] {
        ok(lab.by("bob", line));
    }
    // Not even an administrator: an agent is sent users' environments.
    lab.site.run("--queue other", "mkdir -m 777 own; ln -s ../home/host.sock own/");
    fails(lab.wrap("ops", lab.site.on("own", "agent --name rogue")), "without a token");
}

#[test]
fn each_node_runs_only_the_jobs_that_it_may() {
    let Some(mut lab) = Lab::new("root", "") else { return };
    let join = format!("--join {}", lab.site.token(""));
    let ids = ["ada", "bob", "root"]
        .map(|user| ok(lab.by(user, "submit -- sh -c 'echo $(id -un) $HEDDLE_NODE'")));
    let assert_ran = |lab: &Lab, id: &str, output| {
        assert_eq!(lab.site.ok(&format!("logs --follow {id}")), output)
    };
    let assert_waits = |lab: &Lab, id: &str| {
        assert!(lab.site.ok(&format!("why {id}")).contains("no ready node runs this user's jobs"))
    };

    lab.start_agent("ada", "desk", "desk", &join);
    assert_ran(&lab, &ids[0], "ada desk\n");
    assert_waits(&lab, &ids[1]);
    lab.start_agent("root", "rack", "rack", &join);
    assert_ran(&lab, &ids[1], "bob rack\n");
    assert_waits(&lab, &ids[2]);
    assert!(lab.site.ok("nodes").contains("rack: runs the jobs of all but root"));
    for (user, cause) in
        [("toor", "runs nothing as root"), ("ghost", "there is no user ghost on its node")]
    {
        fails(lab.site.bearing(&lab.site.token(&format!("--user {user}")), "run -- true"), cause);
    }
    lab.site.kill("rack");
    lab.start_agent("root", "rack", "rack", "--allow-root");
    assert_ran(&lab, &ids[2], "root rack\n");
    lab.start_agent("ops", "pool", "pool", &format!("--any-user {join}"));
    assert_eq!(ok(lab.by("bob", "run --constraint node=pool -- id -un")), "ops\n");
    fails(lab.wrap("root", lab.site.on("x", "agent --any-user")), "every job as root");
}

#[test]
fn a_login_nodes_users_need_no_token_and_nothing_set() {
    let Some(mut lab) = Lab::with_agent() else { return };
    let relay = format!("relay --name login --join {}", lab.site.token("--relay"));
    lab.site.start("relay", lab.wrap("bob", lab.site.on("login", &relay)));
    until(|| lab.site.read("relay.log").contains("has joined"));
    lab.site.write(
        "etc/heddle/client.toml",
        format!("\u{feff}home = {:?}\r\n", lab.site.path("login")),
    );
    let there = |lab: &Lab, user: &str, line: &str| {
        let mut command = lab.by(user, line);
        command.env_remove("HEDDLE_HOME");
        command
    };
    assert_eq!(ok(there(&lab, "ada", "run --queue lab -- id -un")), "ada\n");
    ok(there(&lab, "ops", "audit"));
    // Running the relay makes nobody an administrator.
    fails(there(&lab, "bob", "logs 1"), "only its owner");
    fails(there(&lab, "root", "jobs"), "cannot speak for root");
    let tokens = lab.site.json("token list");
    lab.site.ok(&format!("token revoke {}", tokens[1]["id"]));
    lab.site.exits("relay", "revoked");
    fails(lab.wrap("bob", lab.site.on("login", &relay)), "the name login is taken");
}

#[test]
fn a_host_that_is_not_root_is_closed_to_others_unless_it_is_shared() {
    let Some(own) = Lab::new("ada", "") else { return };
    fails(own.by("bob", "jobs"), "Permission denied");
    fails(own.by("ada", "agent --any-user"), "act as the host's own");
    assert_eq!(own.json("ada", "whoami")["admin"], true);
    let shared = Lab::new("ada", "--shared").unwrap();
    assert_eq!(shared.json("bob", "whoami")["admin"], false);
}

#[test]
fn a_users_staged_files_and_master_are_their_own() {
    let Some(lab) = Lab::with_agent() else { return };
    lab.site.write("data", "secret");
    let script = format!(
        "cat data > copy; echo $PWD $(id -un) $(cat copy) > {}; sleep 600",
        lab.site.path("said").display()
    );
    ok(lab.by("ada", &format!("submit --master --file data -- sh -c '{script}'")));
    until(|| lab.site.read("said").ends_with('\n'));
    let said = lab.site.read("said");
    let (folder, rest) = said.split_once(' ').unwrap();
    assert_eq!(rest, "ada secret\n");
    fails(lab.by("bob", &format!("run -- cat {folder}/data")), "Permission denied");
    fails(lab.by("bob", &format!("run -- ls {folder}/../cache")), "Permission denied");
    fails(lab.by("ada", &format!("run -- chmod u+w {folder}/data")), "not permitted");
    fails(lab.by("bob", "master 1"), "only its owner");
    ok(lab.by("ada", "cancel 1"));
    fs::remove_dir_all(std::path::Path::new(folder).parent().unwrap()).unwrap();
}

#[test]
fn only_its_owner_enters_a_task_and_does_so_as_themselves() {
    let Some(lab) = Lab::with_agent() else { return };
    let id = ok(lab.by("ada", &format!("submit -- sh -c '{GATE}'"))).trim().parse().unwrap();
    lab.site.until_state(id, "running");
    assert_eq!(
        ok(lab.by("ada", &format!("exec {id} -- sh -c 'id -un; id -Gn > /dev/stdout'"))),
        "ada\nada lab\n"
    );
    assert_eq!(ok(lab.by("ada", "run --pty -- sh -c 'stat -c %U $(tty)'")), "ada\r\n");
    for user in ["bob", "ops", "root"] {
        fails(lab.by(user, &format!("exec {id} -- id")), "only its owner, ada, may enter");
        fails(lab.by(user, &format!("forward {id} 80")), "only its owner, ada, may enter");
    }
    let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut forward =
        lab.by("ada", &format!("forward {id} {}", server.local_addr().unwrap().port()));
    let mut forward = forward.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let first_line = |from: &mut dyn std::io::Read| {
        std::io::BufRead::lines(std::io::BufReader::new(from)).next().unwrap().unwrap()
    };
    let mut stranger =
        std::net::TcpStream::connect(first_line(forward.stdout.as_mut().unwrap())).unwrap();
    assert_eq!(std::io::Read::read(&mut stranger, &mut [0]).unwrap(), 0);
    lab.site.release();
    assert!(
        text(&forward.wait_with_output().unwrap().stderr).contains("another user of this machine")
    );
}

#[test]
fn an_administrators_hold_and_the_queues_time_limit_bind_the_owner() {
    let Some(lab) = Lab::with_agent() else { return };
    lab.site.write("queues.toml", "[[queue]]\nname = 'default'\nmax-time-limit = '1h'\n[[queue]]\nname = 'lab'\ngroups = ['lab']");
    ok(lab.by("root", "queues apply queues.toml"));
    lab.site.write("who.sh", "#!/bin/sh\n#SBATCH -o who.out\nsrun id -un");
    ok(lab.by("bob", "submit --hold who.sh"));
    fails(
        lab.by("bob", "update 1 --time-limit 2h"),
        "the longest time limit in queue default is 1h",
    );
    fails(lab.by("bob", "update 1 --queue lab"), "may not submit to queue lab");
    ok(lab.by("ops", "update 1 --time-limit 2h"));
    fails(lab.by("ada", "release 1"), "only its owner");
    ok(lab.by("ops", "hold 1"));
    fails(lab.by("bob", "release 1"), "ops has held job 1");
    ok(lab.by("ops", "cancel --state pending"));
    ok(lab.by("ops", "release --state pending --all-users"));
    ok(lab.by("bob", "wait 1"));
    assert_eq!(lab.site.read("who.out"), "bob\n");
}
