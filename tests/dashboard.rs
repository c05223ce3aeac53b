//! The dashboard, in a real browser and from outside one.

use std::process::Command;

use serde_json::Value;

use crate::{
    authoring::{ROOT, tools},
    browser::Browser,
    site::*,
};

const ENTER: &str = "\u{e007}";
const NASTY: &str = "<img src=x onerror=document.title=1>";

/// Its host gives out tokens.
fn listening(config: &str) -> Site {
    let mut site = Site::empty();
    site.write("home/config.toml", config);
    site.start_listening("host", site.command("host --web 127.0.0.1:0"));
    site
}

fn bearer(secret: &str) -> String {
    format!("-H 'Authorization: Bearer {}'", secret.trim())
}

#[test]
fn a_user_signs_in_and_follows_a_job_to_its_output_by_keyboard() {
    let Some(browser) = Browser::new() else { return };
    let site = Site::new("", 1);
    browser.open(&site.web());
    browser.sees("h1", "Sign in");
    let link = site.ok("web");
    browser.open(&link);
    browser.sees("h1", "Overview");
    assert_eq!(browser.run("return location.hash"), "");

    let blocker = site.submit("--name blocker", GATE);
    let script =
        format!(r"echo '{NASTY}'; printf '\033[31m10%%\r99%%\033[0m\n'; {GATE}; echo the end");
    browser.press("2");
    browser.sees("tbody", "blocker");
    let id = site.submit(&format!("--name '{NASTY}' --label 'note={NASTY}'"), &script);
    browser.sees("tbody", NASTY);
    browser.press("/");
    browser.press("ONERROR");
    until(|| !browser.text("tbody").contains("blocker"));
    browser.press("\u{e00c}");
    browser.press("j");
    browser.press(ENTER);
    browser.sees("#why", "Why it waits");

    site.ok(&format!("cancel {blocker}"));
    browser.sees(".log", &format!("{NASTY}\n99%\n"));
    browser.sees("#timeline", "running");
    site.release();
    browser.sees(".log", "the end");
    browser.sees("h1", &format!("Job {id} {NASTY} succeeded"));
    assert_eq!(browser.run("return document.querySelectorAll('main img').length"), 0);

    let session = browser.run("return JSON.parse(localStorage.session).secret");
    let view = || site.curl(&bearer(session.as_str().unwrap()), "view/jobs").0;
    assert_eq!(view(), 200);
    browser.click("#sign-out");
    browser.sees("h1", "Sign in");
    assert_eq!(view(), 401);
    browser.open(&link);
    browser.sees("#trouble", "used up");
}

#[test]
fn an_administrator_compares_uploads_swaps_and_rolls_back() {
    let Some(browser) = Browser::new() else { return };
    let site = Site::new("", 2);
    site.run("--tasks 3", "true");
    site.write("faulty.wasm", heddle_builtin::FAULTY);
    site.write("junk.wasm", "junk");
    browser.open(&site.ok("web"));
    browser.click("#sections [href='/policy']");
    browser.click("[value=backfill]");
    browser.type_in("[name='set:backfill:mode']", &format!("easy{ENTER}"));
    browser.sees(".comparison", "mean wait");
    browser.sees("#answer", "1 job on 1 node");
    assert_eq!(site.json("policy show")["name"], "fifo");

    browser.click("[name='with:late']");
    browser.click(".primary[formaction]");
    browser.agree();
    browser.sees("h1", "backfill with late");
    assert_eq!(site.json("policy show")["settings"]["mode"], "easy");
    browser.sees("[data-confirm='Replace backfill with late now?']", "Swap");

    browser.click("[name='with:late']");
    browser.click("[value='.file']");
    browser.type_in("[type=file]", site.path("junk.wasm").to_str().unwrap());
    browser.click(".primary[formaction]");
    browser.agree();
    browser.sees("#answer", "nothing changed");
    browser.type_in("[type=file]", site.path("faulty.wasm").to_str().unwrap());
    browser.type_in("textarea", "fault = trap\nafter=0");
    browser.click(".primary[formaction]");
    browser.agree();
    browser.sees("#history", "faulty was set");
    site.run("", "true");
    browser.sees("#faults", "faulty");

    browser.sees("#roll-back", "Roll back to fifo");
    browser.click("#roll-back button");
    browser.agree();
    browser.sees("h1", "Policy fifo");
    // The form follows a change that was made elsewhere.
    until(|| {
        browser.run("return document.querySelector('[name=policy]:checked')?.value") == "fifo"
    });
    browser.press("1");
    browser.sees(".changes", "faulty failed, and backfill with late took over");
    assert_eq!(browser.run("return document.querySelectorAll('.plot.cpu .mark').length"), 4);
}

#[test]
fn another_user_sees_but_is_refused() {
    let Some(browser) = Browser::new() else { return };
    let mut site = listening("");
    site.start_agent("a", "--cpus 1");
    let id = site.submit("", &format!("echo hush; {GATE}"));
    site.until_state(id, "running");
    let token = site.token("--user ada");
    browser.open(&format!("{}policy", site.web()));
    browser.type_in("#token", &format!("{token}{ENTER}"));
    browser.sees("#chooser", "Only an administrator");
    browser.run("document.querySelector('fieldset').disabled = false");
    browser.click("[value=fair]");
    browser.click(".primary[formaction]");
    browser.agree();
    browser.sees("#answer", "only an administrator may do that, and ada is not one");
    assert_eq!(site.json("policy show")["name"], "fifo");

    browser.open(&format!("{}jobs/{id}", site.web()));
    browser.sees("#output", "administrators may read");
    assert!(!browser.text("main").contains("hush"));
    let session =
        bearer(browser.run("return JSON.parse(localStorage.session).secret").as_str().unwrap());
    assert_eq!(site.curl(&session, &format!("view/jobs/{id}/log")).0, 403);
    for act in [&format!("jobs/{id}/cancel"), "policy/roll-back", "nodes/a/drain", "sign-in"] {
        assert_eq!(
            site.curl(&format!("{session} -F reason=x"), &format!("act/{act}")).0,
            403,
            "{act}"
        );
    }
    site.ok(&format!("token revoke {token}"));
    browser.sees("#trouble", "Your session has ended");
}

#[test]
fn another_site_cannot_act_through_a_browser_that_is_signed_in() {
    let Some(browser) = Browser::new() else { return };
    let (site, other) = (Site::host(""), Site::host(""));
    let id = site.submit("", "true");
    browser.open(&site.ok("web"));
    browser.sees("h1", "Overview");
    assert_eq!(browser.run("return document.cookie"), "");
    let cancel = format!("{}act/jobs/{id}/cancel", site.web());
    browser.open(&format!("data:text/html,<form method=post action={cancel}><button>Go"));
    browser.click("button");
    browser.sees("body", "needs a token");
    assert_eq!(site.show(id)["state"], "pending");
    // Another port of the same machine learns nothing.
    browser.open(&other.web());
    browser.sees("h1", "Sign in");
    let (_, headers) = site.curl("-i", "");
    assert!(
        headers.contains("frame-ancestors 'none'") && !headers.contains("access-control-allow")
    );

    browser.open(&format!("{}jobs/{id}", site.web()));
    browser.click("#cancel button");
    browser.agree();
    site.until_state(id, "cancelled");
}

#[test]
fn nothing_is_shown_without_a_credential_and_each_does_only_its_own_job() {
    let site = listening("");
    let (metrics, join) = (bearer(&site.token("--metrics")), bearer(&site.token("")));
    let code = bearer(site.ok("web").split_once('#').unwrap().1);
    for path in [
        "overview",
        "jobs",
        "jobs/1",
        "jobs/1/log",
        "queues",
        "nodes",
        "nodes/a",
        "policy",
        "policy/chooser",
        "usage",
    ] {
        let status = |flags: &str| site.curl(flags, &format!("view/{path}")).0;
        assert_eq!(
            [status(""), status(&code), status(&metrics), status(&join)],
            [401, 401, 403, 403],
            "{path}"
        );
    }
    assert_eq!(["", &join, &metrics].map(|flags| site.curl(flags, "metrics").0), [401, 403, 200]);
    let session: Value =
        serde_json::from_str(&site.curl(&format!("{code} -X POST"), "act/sign-in").1).unwrap();
    // A session is no token.
    let (token, secret) = (site.token("--user ada"), session["secret"].as_str().unwrap());
    let forged = format!("{secret}.{}", token.rsplit('.').next().unwrap());
    fails(site.bearing(&forged, "jobs"), "does not know this token");
    for (path, status) in [
        ("jobs/99999999999999999", 404),
        ("jobs/x", 400),
        ("nodes?state=x", 400),
        ("usage?days=-1", 400),
        ("x", 404),
    ] {
        assert_eq!(site.curl(&bearer(secret), &format!("view/{path}")).0, status, "{path}");
    }
}

#[test]
fn the_port_can_be_closed_or_take_a_sites_own_certificate() {
    let mut site = Site::empty();
    site.start("host", site.command("host --web off"));
    until(|| site.output("nodes").status.success());
    site.fails("web", "--web off");
    site.kill("host");

    let own = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    site.write("cert.pem", own.cert.pem());
    site.write("home/config.toml", "[web]\ncertificate = 'cert.pem'\nkey = 'key.pem'");
    site.fails("host", "key.pem");
    site.write("key.pem", own.signing_key.serialize_pem());
    site.start_host();
    assert!(site.web().starts_with("https://"));
    assert_eq!(site.curl("--cacert cert.pem", "app.js").0, 200);
}

#[test]
fn beyond_loopback_it_speaks_only_tls() {
    if lacks("root", is_root()) {
        return;
    }
    let site = Site::empty();
    let script = "ip link set lo up; ip addr add 10.7.0.1/32 dev lo; $0 host --web 10.7.0.1 & \
        until token=$($0 token create --metrics); do :; done; \
        get() { curl -s --noproxy '*' --cacert home/authority.pem -H \"Authorization: Bearer $token\" $1://10.7.0.1:7434/metrics; }; \
        get http || echo refused; get https; $0 web; kill $!";
    let output =
        ok(through(&["unshare", "-n", "sh", "-c", script].map(String::from), site.command("")));
    assert!(
        output.starts_with("refused\n# HELP")
            && output.contains("\nhttps://10.7.0.1:7434/#heddle1."),
        "{output}"
    );
}

fn tour(browser: &Browser, site: &Site, scene: &str, pages: &[(&str, &str, &str)]) {
    for (name, path, words) in pages {
        browser.open(&format!("{}{path}", site.web()));
        browser.sees("main", words);
        [1_280, 390].into_iter().for_each(|width| browser.look(&format!("{scene}-{name}"), width));
    }
}

#[test]
fn every_page_fits_a_phone_both_empty_and_busy() {
    let Some(browser) = Browser::new() else { return };
    let queues = "queue = [{ name = 'root', min-run-time = '2s' }, { name = 'vision', weight = 2, preempt = true }, { name = 'speech' }, { name = 'speech.batch' }]";
    let mut site = listening(&format!("grace = '1s'\n{queues}"));
    browser.open(&site.web());
    browser.sees("h1", "Sign in");
    browser.look("sign-in", 1_280);
    browser.open(&site.ok("web"));
    browser.sees("h1", "Overview");
    let empty = [
        ("overview", "", "No node has joined"),
        ("jobs", "jobs", "No job has been submitted"),
        ("queues", "queues", "speech.batch"),
        ("nodes", "nodes", "No node has joined"),
        ("policy", "policy", "Your own"),
        ("usage", "usage", "Nothing ran"),
    ];
    tour(&browser, &site, "empty", &empty);

    for name in ["gpu1", "gpu2"] {
        site.start_agent(name, "--cpus 8 --memory 64G --gpus 4 --gpu-model A100 --rack r1");
    }
    let batch = site.submit(
        "--name transcribe --queue speech.batch --tasks 14 --memory 4G --requeue-on preempt",
        &format!("echo working; {GATE}"),
    );
    site.until_state(batch, "running");
    site.ok("policy set fair");
    let train = site.submit(
        "--name train --queue vision --tasks 2 --gang --gpus 2 --cpus 4 --memory 16G",
        GATE,
    );
    site.submit("--name notebook --queue vision --gpus 0.5 --cpus 0.5", GATE);
    site.submit("--name huge --queue vision --gpus 8", "true");
    site.until_state(train, "running");
    site.ok("node drain gpu2 --reason 'new fan'");
    let busy = [
        ("overview", "?span=2m", "fair was set"),
        ("jobs", "jobs", "transcribe"),
        ("job", "jobs/1", "preempted"),
        ("waiting", "jobs/4", "Why it waits"),
        ("queues", "queues", "share"),
        ("nodes", "nodes", "new fan"),
        ("node", "nodes/gpu1", "A100"),
        ("policy", "policy", "Your own"),
        ("usage", "usage?by=both", "in vision"),
    ];
    let backdrop = || browser.run("return getComputedStyle(document.body).backgroundColor");
    let light = backdrop();
    tour(&browser, &site, "busy", &busy[..5]);
    browser.click("#theme");
    tour(&browser, &site, "busy", &busy[5..]);
    assert_ne!(backdrop(), light);
}

#[test]
fn the_scripts_pass_the_linter_and_the_type_checker() {
    let Some(tools) = tools() else { return };
    let mut check = Command::new("sh");
    check.args(["-c", "oxlint --deny-warnings assets >&2 && tsc -p jsconfig.json --noEmit >&2"]);
    check.current_dir(format!("{ROOT}/host/web")).env("PATH", tools);
    ok(check);
}
