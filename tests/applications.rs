//! The two example applications, and the Python package.

use std::{fs, path::Path, process::Command, sync::LazyLock};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rustix::process::Signal;

use crate::{
    authoring::{ROOT, tools},
    site::*,
};

/// Where the package is installed. The build writes to the checkout, so one runs at a time.
static PACKAGE: LazyLock<String> = LazyLock::new(|| {
    let folder =
        tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap().keep().display().to_string();
    let mut pip = Command::new("flock");
    pip.args(words("pyproject.toml pip install -q --no-build-isolation --no-deps . --target"))
        .arg(&folder);
    pip.current_dir(format!("{ROOT}/python")).env("PATH", tools().unwrap());
    ok(pip);
    folder
});

/// `cargo test` builds the examples too.
pub(crate) fn wordcount() -> String {
    Path::new(env!("CARGO_BIN_EXE_heddle"))
        .with_file_name("examples/wordcount")
        .display()
        .to_string()
}

fn with_python(mut command: Command) -> Command {
    command.env("PATH", tools().unwrap()).env("PYTHONPATH", &*PACKAGE);
    command
}

/// A host on loopback, and two nodes that have joined it over TLS.
struct Cluster {
    site: Site,
    address: String,
}

impl Cluster {
    fn new() -> Self {
        let mut site = Site::empty();
        site.write("home/config.toml", "node-lost-after = '5s'");
        let address = site.start_listening("host", site.command("host"));
        for name in ["a", "b"] {
            let join =
                format!("agent --name {name} --cpus 2 --allow-root --join {}", site.token(""));
            site.start(name, site.on(name, &join));
            site.until_node(name, "ready");
        }
        Self { site, address }
    }

    /// Runs an application while its master, an agent and the host are killed in turn. Gives its output.
    fn run_through_faults(&mut self, mut run: Command) -> Vec<u8> {
        let site = &mut self.site;
        let mut run = run.stdout(fs::File::create(site.path("out")).unwrap()).spawn().unwrap();
        let advance = |site: &Site| {
            until(|| site.output("show 1").status.success());
            let succeeded = || site.show(1)["tasks"]["succeeded"].as_u64().unwrap();
            let before = succeeded();
            until(|| succeeded() > before + 1 || site.show(1)["state"] == "failed");
            assert_eq!(site.show(1)["state"], "running", "{}", site.ok("show 1"));
        };
        advance(site);
        signal(site.pid_in("master.pid"), Signal::KILL);
        until(|| site.show(1)["master"]["attempt"] == 2);
        advance(site);
        // The node without the master stays away until it is given up.
        let attempts = site.show(1)["attempts"].as_array().unwrap().clone();
        let master = attempts.iter().find(|a| a["stage"] == "master" && a["attempt"] == 2).unwrap();
        let victim = if master["node"] == "a" { "b" } else { "a" };
        site.kill(victim);
        advance(site);
        site.kill("host");
        site.start("host", site.command(&format!("host --listen {}", self.address)));
        assert!(run.wait().unwrap().success(), "{}", site.ok("show 1"));
        fs::read(site.path("out")).unwrap()
    }
}

const NOTING_PID: &str = r#"sh -c 'echo $$ > master.pid; exec "$0" "$@"'"#;

#[test]
fn wordcount_agrees_with_unix_tools_though_its_master_an_agent_and_the_host_are_killed() {
    let (mut cluster, mut random) = (Cluster::new(), StdRng::seed_from_u64(1));
    let letters = b"aab\xff.E   \n\t\r\x0b";
    let text = Vec::from_iter(
        (0..random.random_range(200_000..300_000)).map(|_| *letters.choose(&mut random).unwrap()),
    );
    cluster.site.write("text", text);
    let run = cluster.site.command(&format!(
        "run --master -- {NOTING_PID} {} text --maps 40 --pause 200",
        wordcount()
    ));
    let counted = cluster.run_through_faults(run);
    let site = &cluster.site;
    let unix = r#"tr -s '[:space:]' '\n' < text | grep -a . | sort | uniq -c | awk '{ print $2 "\t" $1 }'"#;
    let expected = Command::new("sh")
        .args(["-c", unix])
        .env("LC_ALL", "C")
        .current_dir(site.path(""))
        .output()
        .unwrap();
    assert!(counted.len() > 10_000 && counted == expected.stdout);
    assert!(site.ok("show 1 --json").contains("fails once on purpose"));
    site.fails(
        &format!("run --master -- {} missing", wordcount()),
        "the master failed: cannot read missing",
    );
}

#[test]
fn the_maps_of_wordcount_run_where_their_pieces_are() {
    let mut site = Site::new("", 9);
    site.start_agent("b", "--cpus 9");
    site.write("text", "to be or not to be");
    assert_eq!(
        site.ok(&format!("run --master -- {} text", wordcount())),
        "be\t2\nnot\t1\nor\t1\nto\t2\n"
    );
    let attempts = site.show(1)["attempts"].as_array().unwrap().clone();
    let on = |node| {
        attempts.iter().filter(|a| a["stage"] == "containers-2" && a["node"] == node).count()
    };
    assert!(on("b") >= 4 && on("a") <= 2, "{}", site.ok("show 1"));
}

#[test]
fn the_search_finds_the_best_rate_though_its_master_an_agent_and_the_host_are_killed() {
    let Some(_) = tools() else { return };
    let mut cluster = Cluster::new();
    let line = format!(
        "run --master --keep-containers -- {NOTING_PID} python3 {ROOT}/examples/search.py --pause 0.3"
    );
    let printed = text(&cluster.run_through_faults(with_python(cluster.site.command(&line))));
    let loss = |rate: f64| (1.0 - rate).powi(40) + 9.0 * (1.0 - 9.0 * rate).powi(40);
    let best = (0..2_500)
        .map(|step| f64::from(step) / 1e4)
        .min_by(|a, b| loss(*a).total_cmp(&loss(*b)))
        .unwrap();
    let found: f64 = printed.strip_prefix("best rate ").unwrap()[..6].parse().unwrap();
    assert!(
        (found - best).abs() < 0.001 && printed.lines().count() == 1,
        "{printed}, where {best} is best"
    );
}

const SCRIPT: &str = r#"
import os, sys, time
import heddle

if "HEDDLE_MASTER" in os.environ:
    master = heddle.Master(":1")
    master.cancel(master.submit(heddle.Task(["false"])))
    master.submit(heddle.Task(["sh", "-c", "test $HEDDLE_TRY = 1 && cat data"], retries=1))
    print([ended.completion.last_output for ended in master])
    while not os.path.exists(sys.argv[1]):
        master.next()
    token = open(sys.argv[1]).read()
    print(master.check_token(token) == master.registration.user, master.check_token("é" + token))
    sys.exit(master.finish())

client, token = heddle.Client(), os.path.abspath("token")
job = client.submit(["python3", "script.py", token], files=["script.py", "data"], master=True)
while not client.show(job).HasField("master"):
    time.sleep(0.05)
client.set_priority(job, 3)
with open("draft", "w") as file:
    file.write(client.contact(job).token)
os.rename("draft", token)
print(b"".join(client.logs(job, stage="master", follow=True)).decode(), client.wait(job).exit_code)
os.remove(token)
try:
    client.cancel(99)
except heddle.HeddleError as error:
    print(error)
from heddle.v1.job_pb2 import Command, JobSpec, Stage
good = JobSpec(stages=[Stage(command=Command(argv=[b"true"], cwd=b"/"))])
first, refused, last = client.submit_all([good, JobSpec(), good])
assert (first, last) == (job + 1, job + 2) and "stages" in str(refused)
"#;

#[test]
fn the_python_package_works_on_the_socket_and_with_a_token_and_passes_its_linters() {
    let Some(_) = tools() else { return };
    let mut site = Site::empty();
    site.start_listening("host", site.command("host"));
    site.start_agent("a", "--cpus 2");
    site.write("script.py", SCRIPT);
    site.write("data", "staged");
    let user = site.json("whoami")["user"].as_str().unwrap().to_owned();
    for command in [site.command(""), site.bearing(&site.token(&format!("--user {user}")), "")] {
        let printed = ok(with_python(through(&words("sh -c 'exec python3 script.py'"), command)));
        assert!(printed.starts_with("[b'staged']\nTrue None\n 0\nthere is no job 99"), "{printed}");
    }
    let linters = "files='heddle generate.py ../examples/search.py'; ruff check --config pyproject.toml $files \
        && ruff format --check --config pyproject.toml $files && flock pyproject.toml mypy $files";
    let mut lint = Command::new("sh");
    let linted = lint
        .args(["-c", linters])
        .current_dir(format!("{ROOT}/python"))
        .env("PATH", tools().unwrap())
        .output()
        .unwrap();
    assert!(linted.status.success(), "{}", text(&[linted.stdout, linted.stderr].concat()));
}

const DAWDLER: &str = r#"
import time
from heddle import Master, Need, Task

master = Master()
for wrong in [lambda: Task([]), lambda: Task("echo hi"), lambda: Need(only_there=True), lambda: master.avoid("no such!")]:
    try:
        wrong()
        print("accepted")
    except ValueError:
        pass
tasks = [master.submit(Task(["sh", "-c", f"echo {n}; sleep 0.3"], Need(cpus=0.1))) for n in range(12)]
master.next(0.2)
time.sleep(1)
for number, ended in enumerate(master):
    time.sleep(0.5)
    if number == 8:
        for task in tasks:
            master.cancel(task)
print("heard of", number + 1)
"#;

#[test]
fn a_master_that_takes_its_time_over_ends_is_not_silent_and_following_gives_its_containers_output()
{
    let Some(_) = tools() else { return };
    let site = Site::new("master-silent-after = '4s'", 3);
    site.write("master.py", DAWDLER);
    ok(with_python(site.command("submit --master --retries 0 -- python3 master.py")));
    let numbers = String::from_iter((0..12).map(|n| format!("{n}\n")));
    assert_eq!(site.ok("logs --follow 1"), format!("heard of 9\n{numbers}"));
    site.ok("wait 1");
}
