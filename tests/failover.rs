//! PostgreSQL as the store, and hosts that share it.

use std::process::{Command, Stdio};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{postgres::Postgres, site::*};

fn host(site: &Site, home: &str, database: &Postgres) -> Command {
    site.on(home, &format!("host --store {}", database.url()))
}

/// A leader in `first`, a standby in `home`, and a node `n` that joined before the standby was there.
fn pair() -> Option<(Site, Postgres)> {
    let (database, mut site) = (Postgres::new(&[], "")?, Site::empty());
    site.start_listening("first", host(&site, "first", &database));
    let invitation = ok(site.on("first", "token create"));
    site.start(
        "n",
        site.on("n", &format!("agent --name n --cpus 2 --allow-root --join {invitation}")),
    );
    until(|| site.read("n.log").contains("has joined"));
    let standby = site.start_listening("second", host(&site, "home", &database));
    until(|| {
        site.read("n/agents/n/identity")
            .parse::<heddle_proto::token::Ticket>()
            .unwrap()
            .cluster
            .hosts
            .contains(&standby)
    });
    site.until_node("n", "ready");
    Some((site, database))
}

/// Without what differs from run to run.
fn timeless(value: Value) -> Value {
    let varying =
        ["submitted", "started", "ended", "deadline", "at", "cpu_ms", "peak_memory_mib", "cwd"];
    match value {
        Value::Array(items) => items.into_iter().map(timeless).collect(),
        Value::Object(fields) => fields
            .into_iter()
            .filter(|(key, _)| !varying.contains(&&**key))
            .map(|(key, value)| (key, timeless(value)))
            .collect(),
        other => other,
    }
}

/// Leaves something in every table, restarts the host, and reports all that it then knows.
fn history(store: &str) -> Value {
    let mut site = Site::empty();
    site.write("queues.toml", "[[queue]]\nname = 'default'\n[[queue]]\nname = 'other'");
    site.write("file.wasm", heddle_builtin::FIFO);
    let start =
        |site: &mut Site| site.start_listening("host", site.command(&format!("host {store}")));
    start(&mut site);
    site.start_agent("a", "--cpus 4");
    for line in ["queues apply queues.toml", "policy set file.wasm", "policy set deadline"] {
        site.ok(line);
    }
    let token = site.token("--user ada");
    site.run("--name \"it's ünï?\" --label k=v --gang --tasks 2 --env OWN=own", "echo $OWN");
    site.ended(site.submit("--retries 1", "echo last words; exit 3"));
    site.submit("--after 2", "true");
    let running = site
        .submit("--env OWN=kept --time-limit 5m --tasks 2 --cpus 2", &format!("{GATE}; echo $OWN"));
    until(|| site.show(running)["tasks"]["running"] == 2);
    let promised =
        site.submit("--hard --deadline 1h --time-limit 1m --cpus 4 --env OWN=late", "echo $OWN");
    let waiting = site.submit("--queue other --constraint node=b", "true");
    site.ok(&format!("update {waiting} --priority 3"));
    site.ok("node drain a --reason fan");
    site.ok("node resume a");
    site.kill("host");
    start(&mut site);
    site.until_node("a", "ready");
    let live = json!([site.show(promised)["promise"], site.json("why 4")]);
    site.release();
    site.ok(&format!("wait {running} {promised}"));
    site.ok(&format!("cancel {waiting}"));
    site.ok(&format!("token revoke {token}"));
    site.ok("sim --history 1h --policy fifo");
    let jobs = Vec::from_iter(
        (1..=waiting).map(|id| json!([site.show(id), site.ok(&format!("logs {id}"))])),
    );
    let actions = site.json("audit").as_array().unwrap().len();
    timeless(json!([
        live,
        jobs,
        site.json("jobs --all"),
        site.json("policy rollback"),
        site.ok("queues export"),
        actions
    ]))
}

#[test]
fn both_stores_tell_the_same_story_after_a_restart() {
    let Some(database) = Postgres::new(&[], "") else { return };
    let told = history(&format!("--store {}", database.url()));
    assert_eq!((&told[0][0], &told[1][4][1]), (&json!("kept"), &json!("late\n")));
    assert_eq!(told, history(""));
}

#[test]
fn postgresql_forgets_old_jobs_and_spent_secrets_too() {
    let Some(database) = Postgres::new(&[], "") else { return };
    let mut site = Site::empty();
    site.write("home/config.toml", "keep-history = '1s'");
    site.start("host", host(&site, "home", &database));
    site.start_agent("a", "");
    (0..2).for_each(|_| _ = site.run("--tasks 3 --env SECRET=spent", "true"));
    site.kill("host");
    site.start("host", host(&site, "home", &database));
    let counts = ["jobs", "attempts", "variables", "environments"]
        .map(|table| format!("(SELECT count(*) FROM heddle.{table})"));
    until(|| database.query(&format!("SELECT {}", counts.join(","))) == "1|3|0|0");
}

#[test]
fn a_standby_takes_over_and_agents_and_clients_follow_by_themselves() {
    let Some((mut site, _database)) = pair() else { return };
    let token = site.token(&format!("--user {}", site.json("whoami")["user"]));
    let script = format!("echo $HEDDLE_TASK_INDEX | tee -a marks; {GATE}");
    let run = site
        .bearing(&token, &format!("run --tasks 4 -- sh -c '{script}'"))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    until(|| site.read("marks").lines().count() == 2);
    site.kill("first");
    site.release();
    assert_eq!(text(&run.wait_with_output().unwrap().stdout), "0\n1\n2\n3\n");
    site.assert_marks("marks", 0..4);
}

#[test]
fn a_paused_leader_does_no_harm_and_a_submission_that_it_held_makes_one_job() {
    let Some((site, database)) = pair() else { return };
    // The first submission stalls, so the leader is paused in the middle of a transaction.
    database.query(
        "CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN
            IF nextval(''public.stalls'') = 1 THEN PERFORM pg_sleep(600); END IF; RETURN NEW; END';
         CREATE SEQUENCE public.stalls;
         CREATE TRIGGER stall AFTER INSERT ON heddle.stages FOR EACH ROW EXECUTE FUNCTION stall()",
    );
    let submit = site
        .on("first", "submit -- sh -c 'echo held >> marks'")
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    until(|| {
        database.query("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'") == "1"
    });
    signal(site.pid("first"), Signal::STOP);
    until(|| site.read("second.log").contains("this host is leading"));
    site.run("", "echo new >> marks");
    signal(site.pid("first"), Signal::CONT);
    assert_eq!(text(&submit.wait_with_output().unwrap().stdout), "2\n");
    site.ok("wait 2");
    site.assert_marks("marks", ["held", "new"]);
    assert_eq!(ok(site.on("first", "jobs --all --json")).matches("\"id\"").count(), 2);
}

#[test]
fn a_leader_whose_epoch_has_passed_commits_nothing_under_it() {
    let Some(database) = Postgres::new(&[], "") else { return };
    let mut site = Site::empty();
    site.start("host", host(&site, "home", &database));
    site.submit("", "true");
    let passed: u64 = database
        .query("UPDATE heddle.host SET epoch = epoch + 1000 RETURNING epoch")
        .lines()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    assert_eq!(site.submit("", "true"), 2);
    assert!(database.query("SELECT epoch FROM heddle.host").parse::<u64>().unwrap() > passed);
}

#[test]
fn without_its_database_a_host_refuses_work_and_then_recovers() {
    let Some((site, mut database)) = pair() else { return };
    let token = site.token("--user ada");
    let id = site.submit("--tasks 4", &format!("echo $HEDDLE_TASK_INDEX >> marks; {GATE}"));
    let waiter = site.spawn(&format!("wait {id}"));
    until(|| site.read("marks").lines().count() == 2);
    database.kill();
    site.release();
    until(|| {
        ["first.log", "second.log"]
            .iter()
            .all(|log| site.read(log).contains("cannot use its database"))
    });
    site.fails("submit -- touch refused", "cannot use its database");
    fails(site.bearing(&token, "jobs"), "it cannot use its database");
    database.start();
    assert!(waiter.wait_with_output().unwrap().status.success());
    site.assert_marks("marks", 0..4);
    assert_eq!(site.json("jobs --all").as_array().unwrap().len(), 1);
}

#[test]
fn a_database_that_is_full_is_named_as_the_cause_of_a_refusal() {
    let Some((site, database)) = pair() else { return };
    database.query(
        "CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RAISE disk_full; END';
         CREATE TRIGGER fill AFTER INSERT ON heddle.stages FOR EACH ROW EXECUTE FUNCTION fill()",
    );
    site.fails("submit -- true", "nothing was acknowledged: disk_full");
    database.query("DROP FUNCTION fill CASCADE");
    assert_eq!(site.run("", "echo $HEDDLE_JOB_ID"), "1\n");
}

#[test]
fn a_store_that_cannot_be_used_is_explained_without_its_password() {
    let Some(database) = Postgres::new(&[], "") else { return };
    let mut site = Site::empty();
    let elsewhere = database.url().replace("heddle@/postgres", "heddle:hunter2@/missing");
    for (url, cause) in [
        (&*elsewhere, "\"missing\" does not exist"),
        ("mysql://u:hunter2@h/d", "postgres://USER"),
        ("postgres://u:hunter2@h:x/d", "port"),
    ] {
        let output = site.output(&format!("host --store {url}"));
        let message = text(&output.stderr);
        assert!(
            !output.status.success() && message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
    database.query("CREATE DATABASE latin ENCODING LATIN1 TEMPLATE template0");
    site.fails(
        &format!("host --store {}", database.url().replace("/postgres?", "/latin?")),
        "LATIN1",
    );
    site.start("host", host(&site, "home", &database));
    site.ok("jobs");
    site.kill("host");
    database.query("UPDATE heddle.format SET number = 99");
    fails(host(&site, "home", &database), "from a newer Heddle");
}

#[test]
fn a_database_is_trusted_over_tls_only_with_a_certificate_that_checks_out() {
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    let mut site = Site::empty();
    site.open_to_all();
    for name in ["own", "other"] {
        let made = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        site.write(&format!("{name}.crt"), made.cert.pem());
        site.write(&format!("{name}.key"), made.signing_key.serialize_pem());
    }
    let [certificate, key] = ["own.crt", "own.key"].map(|name| site.path(name));
    std::fs::set_permissions(&key, std::os::unix::fs::PermissionsExt::from_mode(0o600)).unwrap();
    std::os::unix::fs::chown(&key, is_root().then_some(65_534), None).unwrap();
    let settings = format!(
        "listen_addresses = '127.0.0.1'\nport = {port}\nssl = on\nssl_cert_file = '{}'\nssl_key_file = '{}'",
        certificate.display(),
        key.display()
    );
    let Some(database) = Postgres::new(&[], &settings) else { return };
    let line = |query| format!("host --store postgres://heddle@127.0.0.1:{port}/postgres?{query}");
    site.fails(&line("sslrootcert=other.crt"), "invalid peer certificate");
    site.fails(&line("sslmode=require"), "sslrootcert=FILE");
    site.start("host", site.command(&line("sslrootcert=own.crt")));
    site.ok("jobs");
    let sql = "SELECT bool_and(ssl) FROM pg_stat_ssl JOIN pg_stat_activity USING (pid) WHERE application_name LIKE 'heddle%'";
    assert_eq!(database.query(sql), "t");
}

#[test]
fn a_leader_that_is_stopped_gives_its_lease_up_and_so_does_one_that_no_node_reaches() {
    let Some((mut site, database)) = pair() else { return };
    site.run("", "sleep 1.5");
    site.kill("n");
    until(|| site.read("second.log").contains("this host is leading"));
    site.kill("first");
    signal(site.pid("second"), Signal::TERM);
    until(|| database.query("SELECT holder IS NULL FROM heddle.lease") == "t");
}

#[test]
fn an_application_and_its_files_outlive_the_leader_whether_its_node_has_joined_or_is_the_standbys()
{
    let wordcount = crate::applications::wordcount();
    for node in ["n", "own"] {
        let Some((mut site, _database)) = pair() else { return };
        site.start_agent("own", "--cpus 2");
        site.write("text", "a b a\n".repeat(1_000));
        let line = format!(
            "run --master --constraint node={node} --file text -- {wordcount} text --maps 20 --pause 200"
        );
        let run = site.spawn(&line);
        until(|| {
            site.output("show 1").status.success()
                && site.show(1)["tasks"]["succeeded"].as_u64() > Some(0)
        });
        site.kill("first");
        assert_eq!(text(&run.wait_with_output().unwrap().stdout), "a\t2000\nb\t1000\n");
        let attempts = site.show(1)["attempts"].as_array().unwrap().clone();
        assert!(attempts.iter().all(|attempt| attempt["attempt"] == 1));
    }
}
