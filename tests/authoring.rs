//! Writing a policy, in each language, away from the checkout.

use std::{fs, process::Command, sync::LazyLock};

use serde_json::{Value, json};

use crate::site::*;

pub(crate) const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// A `PATH` with every language's tools.
static TOOLS: LazyLock<Option<String>> = LazyLock::new(|| {
    let output = Command::new(format!("{ROOT}/scripts/policy-tools")).output().unwrap();
    output.status.success().then(|| text(&output.stdout).trim().into())
});

pub(crate) fn tools() -> Option<&'static str> {
    (!lacks("the tools that scripts/policy-tools installs", TOOLS.is_some()))
        .then(|| TOOLS.as_deref().unwrap())
}

fn build_command(site: &Site, folder: &str) -> Command {
    let mut build = site.command(&format!("policy build {folder}"));
    build
        .env("PATH", TOOLS.as_ref().unwrap())
        .env("CARGO_TARGET_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/policy"));
    build
}

fn build(site: &Site, folder: &str) -> String {
    ok(build_command(site, folder)).trim().into()
}

fn edit(site: &Site, file: &str, from: &str, to: &str) {
    assert!(site.read(file).contains(from));
    site.write(file, site.read(file).replace(from, to));
}

/// The jobs' names, in the order that their tasks start on one CPU.
fn order(site: &Site, policy: &str, jobs: &str) -> String {
    site.write("order.toml", format!("node = [{{ cpus = 2 }}]\njob = [{jobs}]"));
    site.ok(&format!("sim order.toml --policy {policy} --attempts order.csv"));
    let table = site.read("order.csv");
    let mut rows = table.lines().map(|line| Vec::from_iter(line.split(',')));
    let column = rows.next().unwrap().iter().position(|title| *title == "job").unwrap();
    rows.map(|row| row[column]).collect()
}

#[test]
fn the_four_starters_build_pass_the_check_and_take_turns_on_a_busy_cluster() {
    let Some(tools) = tools() else { return };
    let site = Site::new("", 4);
    // Each has its own idea, which shows in the order of these jobs' tasks.
    let job = |name, extra, stage| {
        format!("{{ name = '{name}', {extra} stage = [{{ duration = '1h', {stage} }}] }},")
    };
    let starters = [
        (
            "rust",
            [
                job("a", "", "cpus = 2, time-limit = '2h'"),
                job("b", "", "cpus = 2, time-limit = '61m'"),
            ],
            "ba",
        ),
        (
            "python",
            [job("a", "", "cpus = 2, tasks = 3"), job("b", "user = 'bob',", "cpus = 2, tasks = 2")],
            "ababa",
        ),
        (
            "javascript",
            [
                job("a", "priority = -1, submit = '7h',", "cpus = 2"),
                job("b", "submit = '19h',", "cpus = 2"),
            ],
            "ba",
        ),
        ("c", [job("a", "", "cpus = 1"), job("b", "", "cpus = 2")], "ba"),
    ];
    let files = starters.map(|(language, jobs, expected)| {
        site.ok(&format!("policy new in-{language} --lang {language}"));
        assert!(
            ["README.md", "wit/policy.wit"]
                .iter()
                .all(|file| site.path(format!("in-{language}/{file}")).exists())
        );
        let file = build(&site, &format!("in-{language}"));
        site.ok(&format!("policy check {file}"));
        assert_eq!(order(&site, &file, &jobs.concat()), expected, "{language}");
        (language, file)
    });
    let linters = "cd in-python && ruff check . && ruff format --check *.py && mypy && cd ../in-javascript && oxlint --deny-warnings policy.js && tsc -p jsconfig.json --noEmit";
    let linted = Command::new("sh")
        .args(["-c", linters])
        .current_dir(site.path(""))
        .env("PATH", tools)
        .output()
        .unwrap();
    assert!(linted.status.success(), "{}", text(&[linted.stdout, linted.stderr].concat()));

    // Tasks stall a little past the point that the test has reached, so each swap is under load.
    let script = "i=$HEDDLE_TASK_INDEX; echo $i >> marks; until [ -e allowed.$((i / 200)) ] || [ ! -d home ]; do sleep 0.05; done";
    let id = site.submit("--tasks 1000", script);
    for (round, (language, file)) in files.iter().enumerate() {
        assert_eq!(site.json(&format!("policy set {file}"))["name"], format!("in-{language}"));
        site.write(&format!("allowed.{round}"), "");
        until(|| site.read("marks").lines().count() > (round + 1) * 200);
        assert!(site.json("policy show")["calls"]["schedule"]["calls"].as_u64() > Some(10));
    }
    site.write("allowed.4", "");
    site.ok(&format!("wait {id}"));
    site.assert_marks("marks", 0..1_000);
    assert_eq!(site.json("policy show")["faults"], json!([]));
    assert!(site.ok("policy show").contains("the waiting that each CPU counts for"));
    site.fails(&format!("policy set {} --set nihgt=1-2", files[2].1), "it takes night");
    site.fails(&format!("policy set {} --set night=25-2", files[2].1), "two hours from 0 to 23");
}

const PRYING: &str = r#"
import os
import socket
import time

from heddle import Policy, lines, manifest, types


def attempt(name, action):
    try:
        print(name, "gave", action())
    except OSError as error:
        print(name, "failed:", type(error).__name__)


def give_up():
    raise ValueError("on purpose")


class WitWorld(Policy):
    def describe(self):
        return manifest("prying", "Looks around.")

    def configure(self, settings, add_on):
        self.drawn = os.urandom(8).hex()

    def observe(self, now, events):
        for event in events:
            if isinstance(event, types.Event_AskChanged):
                attempt("clock", lambda: round(time.time() * 1000) - now)
                attempt("sleep", lambda: time.sleep(3600))
                attempt("file", lambda: open("/etc/passwd").read())
                attempt("socket", socket.socket)
                attempt("home", lambda: os.environ.get("HEDDLE_HOME"))
                attempt("random", lambda: self.drawn)
                attempt("hour", lambda: time.strptime("22", "%H").tm_hour)
                give_up()

    def schedule(self, now):
        lines.serve(0)
"#;

#[test]
fn a_python_policy_gets_only_the_clock_randomness_and_the_log_and_its_fault_has_a_traceback() {
    let Some(_) = tools() else { return };
    let site = Site::new("", 1);
    site.ok("policy new prying --lang python");
    site.write("prying/policy.py", PRYING);
    let file = build(&site, "prying");
    site.ok(&format!("policy set {file}"));
    site.ok("run -- true");
    let shown = site.ok("policy show");
    for line in [
        "clock gave 0",
        "sleep gave None",
        "file failed",
        "socket failed",
        "home gave None",
        "policy.py\", line 17, in give_up",
        "in observe: ValueError: on purpose",
        "hour gave 22",
    ] {
        assert!(shown.contains(line), "{line}: {shown}");
    }
    site.write("one.toml", "node = [{ cpus = 1 }]\njob = [{ stage = [{ duration = '1m' }] }]");
    let random = |seed| {
        let told =
            text(&site.output(&format!("sim one.toml --policy {file} --seed {seed}")).stderr);
        told.split_once("random gave ").unwrap().1[..16].to_owned()
    };
    assert!(random(1) == random(1) && random(1) != random(2));
}

#[test]
fn a_changed_file_says_what_it_replaced_and_a_broken_build_keeps_the_last_good_one() {
    let Some(_) = tools() else { return };
    let site = Site::new("", 1);
    site.ok("policy new wide --lang c");
    site.fails("policy new wide --lang c", "is there already");
    let first = site.json(&format!("policy set {}", build(&site, "wide")));
    edit(&site, "wide/main.c", "#include <stdlib.h>", "#include <stdio.h>\n#include <stdlib.h>");
    edit(
        &site,
        "wide/main.c",
        "    lines_serve(0);",
        "    fprintf(stderr, \"round at %d\\n\", now > 0);\n    lines_serve(0);",
    );
    let file = build(&site, "wide");
    let replaced =
        format!("has replaced wide ({}, head-start=10m)", &first["sha256"].as_str().unwrap()[..12]);
    assert!(site.ok(&format!("policy set {file}")).contains(&replaced));
    until(|| site.read("host.log").contains("round at 1"));

    let good = fs::read(&file).unwrap();
    edit(&site, "wide/main.c", "    return is_valid;", "    abort();");
    fails(build_command(&site, "wide"), "exports_policy_configure");
    assert!(fs::read(&file).unwrap() == good);
}

#[test]
fn a_missing_tool_is_named_with_how_to_get_it() {
    let site = Site::empty();
    for (language, advice) in [
        ("rust", "rustup.rs"),
        ("python", "pip install componentize-py"),
        ("javascript", "npm install"),
        ("c", "pip install ziglang"),
    ] {
        site.ok(&format!("policy new {language} --lang {language}"));
        let mut build = site.command(&format!("policy build {language}"));
        build.env("PATH", site.path("home")).env_remove("WASI_SDK_PATH");
        fails(build, advice);
    }
    site.fails("policy build home", "no Cargo.toml, policy.py");
    site.fails("policy check python", "is a folder");
}

#[test]
fn compiled_code_is_reused_unless_it_is_damaged_or_others_could_have_written_it() {
    use std::os::unix::fs::{MetadataExt, PermissionsExt};
    let mut site = Site::host("");
    let file = site.path("home/compiled").read_dir().unwrap().next().unwrap().unwrap().path();
    let mut is_reused_after = |change: &dyn Fn()| {
        site.kill("host");
        change();
        let before = file.metadata().unwrap().ino();
        site.start_host();
        file.metadata().unwrap().ino() == before
    };
    assert!(is_reused_after(&|| ()));
    assert!(!is_reused_after(
        &|| fs::set_permissions(&file, PermissionsExt::from_mode(0o666)).unwrap()
    ));
    assert!(!is_reused_after(&|| {
        let mut code = fs::read(&file).unwrap();
        code[5_000] ^= 1;
        fs::write(&file, code).unwrap();
    }));
    site.fails(&format!("policy set {}", file.display()), "not WebAssembly");
}

#[test]
fn every_built_in_passes_the_check() {
    let site = Site::empty();
    for policy in heddle_builtin::POLICIES.iter().map(|(name, _)| *name).chain(["fair --with late"])
    {
        let findings = site.json(&format!("policy check {policy}"));
        let is_clean =
            |finding: &Value| finding["passed"] == true && finding["illegal_actions"] == 0;
        assert!(
            findings.as_array().unwrap().iter().filter(|finding| is_clean(finding)).count() == 7,
            "{policy}: {findings}"
        );
    }
}

#[test]
fn each_rule_is_broken_by_some_policy_and_the_scenario_that_is_given_shows_it_again() {
    let site = Site::empty();
    site.write("faulty.wasm", heddle_builtin::FAULTY);
    let cases = [
        ("places-work", "idle", "neither placed nor explained"),
        ("no-starvation", "small-first", "victim waited"),
        ("lost-nodes", "trusts-nodes", "in observe"),
        ("cancellations", "trusts-asks", "in observe"),
        ("deterministic", "touchy", "one at a time"),
        ("take-over", "forgetful", "neither placed nor explained"),
        ("scale", "hoard", "of memory"),
    ];
    for (rule, fault, cause) in cases {
        let check = |flags: &str| {
            let mut command = site
                .command(&format!("policy check faulty.wasm --set fault={fault} {flags} --json"));
            let output = command.env("TMPDIR", site.path("")).output().unwrap();
            let finding = serde_json::from_slice::<Value>(&output.stdout).unwrap()[0].clone();
            assert_eq!(finding["passed"], output.status.success());
            finding
        };
        assert_eq!(check("--rule places-work")["passed"], rule != "places-work", "{fault}");
        let finding = check(&format!("--rule {rule}"));
        assert!(
            finding["cause"].as_str().is_some_and(|told| told.contains(cause)),
            "{fault}: {finding}"
        );
        assert!(
            finding["scenario"].as_str().unwrap().matches("[[job]]").count() <= 20,
            "{finding}"
        );
        assert_eq!(
            check(&format!("--rule {rule} --scenario {}", finding["scenario_file"]))["cause"],
            finding["cause"]
        );
        site.ok(&format!("sim {} --policy fifo", finding["scenario_file"]));
    }
}

#[test]
fn the_tutorials_commands_work_and_print_what_it_says() {
    let Some(tools) = tools() else { return };
    let (site, page) =
        (Site::new("", 1), fs::read_to_string(format!("{ROOT}/docs/tutorial.md")).unwrap());
    let blocks = |kind: &str| {
        Vec::from_iter(page.split(kind).skip(1).map(|rest| rest.split("```").next().unwrap()))
    };
    let program = std::path::Path::new(env!("CARGO_BIN_EXE_heddle")).parent().unwrap().display();
    let mut script = through(&words("sh -c 'exec bash -ec \"$SCRIPT\"'"), site.command(""));
    script
        .env("PATH", format!("{program}:{tools}"))
        .env("TMPDIR", site.path(""))
        .env("SCRIPT", blocks("```sh\n").concat());
    let printed = ok(script);
    let shown = blocks("```text\n").concat();
    assert!(shown.lines().count() > 5);
    for part in shown.lines().flat_map(|line| line.split('…')) {
        assert!(printed.contains(part), "{part:?} is not in:\n{printed}");
    }
}
