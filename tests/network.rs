//! Joining over TLS, tokens, and the limits on requests.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use heddle_client::Client;
use heddle_proto::{
    self as proto, AgentMessage, Empty, Hello, JobIds, NodeSpec, PROTOCOL, Vouch,
    agents_client::AgentsClient,
    route::{Link, Route, VOUCH_HEADER},
};
use prost::Message;
use tonic::{Code, Request, codegen::tokio_stream, metadata::MetadataValue};

use crate::site::*;

fn listening(config: &str) -> (Site, String) {
    let mut site = Site::empty();
    site.write("home/config.toml", config);
    let address = site.start_listening("host", site.command("host"));
    (site, address)
}

fn join(site: &mut Site, name: &str, token: &str) {
    site.start(
        name,
        site.on(name, &format!("agent --name {name} --cpus 2 --allow-root --join {token}")),
    );
    site.until_node(name, "ready");
}

fn user() -> String {
    ok({
        let mut id = std::process::Command::new("id");
        id.arg("-un");
        id
    })
    .trim()
    .into()
}

fn block_on<T>(work: impl Future<Output = T>) -> T {
    tokio::runtime::Runtime::new().unwrap().block_on(work)
}

async fn dial(token: &str) -> Link {
    Route::Remote(token.parse().unwrap()).dial().await.unwrap()
}

#[test]
fn an_agent_joins_once_and_keeps_its_identity_and_its_task_through_restarts_of_both() {
    let (mut site, address) = listening("");
    let (invitation, own) = (site.token(""), site.token(&format!("--user {}", user())));
    join(&mut site, "n", &invitation);
    let secret = invitation.split('.').nth(1).unwrap();
    assert!(
        !std::fs::read_to_string(format!("/proc/{}/cmdline", site.pid("n")))
            .unwrap()
            .contains(secret)
    );
    let script = format!("echo mark >> marks; {GATE}; echo ${{HEDDLE_TOKEN-none}}");
    let run = site
        .bearing(&own, &format!("run -- sh -c '{script}'"))
        .stdout(std::process::Stdio::piped())
        .spawn()
        .unwrap();
    until(|| !site.read("marks").is_empty());
    site.ok(&format!("token revoke {invitation}"));
    ["n", "host"].iter().for_each(|daemon| site.kill(daemon));
    site.start("host", site.command(&format!("host --listen {address}")));
    site.start("n", site.on("n", "agent --name n --allow-root"));
    site.until_node("n", "ready");
    site.release();
    assert_eq!(text(&run.wait_with_output().unwrap().stdout), "none\n");
    site.assert_marks("marks", ["mark"]);

    let stored = ["heddle.db", "heddle.db-wal"]
        .map(|file| std::fs::read(site.path("home").join(file)).unwrap())
        .concat();
    for token in [own, site.read("n/agents/n/identity")] {
        let bytes = token.parse::<heddle_proto::token::Secret>().unwrap().0;
        assert!(
            !stored.windows(32).any(|window| window == bytes)
                && !text(&stored).contains(&token[8..50])
        );
    }
}

#[test]
fn tokens_that_are_expired_revoked_cut_misused_or_from_elsewhere_are_refused() {
    let (mut site, address) = listening("");
    let brief = site.token("--user ada --expires 1s");
    until(|| !site.bearing(&brief, "whoami").output().unwrap().status.success());
    fails(site.bearing(&brief, "jobs"), "has expired");

    let (ada, invitation) = (site.token("--user ada"), site.token(""));
    fails(site.bearing(&ada[..ada.len() - 9], "jobs"), "not a whole token");
    fails(site.bearing(&invitation, "jobs"), "a join token does not allow that");
    fails(site.on("n", &format!("agent --join {ada}")), "that is a user's token");
    assert!(
        site.path("n/agents").read_dir().unwrap().all(|agent| !agent
            .unwrap()
            .path()
            .join("identity")
            .exists())
    );
    fails(site.bearing(&ada[3..], "jobs"), "not a whole token");
    fails(site.on("r", &format!("relay --join {invitation}")), "different tokens");
    let (other, _) = listening("");
    let mut astray = site.bearing(&other.token("--user ada"), "jobs");
    astray.env("HEDDLE_HOST", &address);
    fails(astray, "not a host of the token's cluster");

    // A call that is under way ends with its token.
    let id = ok(site.bearing(&ada, "submit -- true"));
    let ticket = ada.parse().unwrap();
    let ending = block_on(async {
        let client = Client::connect(Route::Remote(ticket)).await.unwrap();
        let mut ends = client
            .jobs()
            .wait(JobIds { ids: vec![id.trim().parse().unwrap()] })
            .await
            .unwrap()
            .into_inner();
        site.ok(&format!("token revoke {ada}"));
        ends.message().await.unwrap_err()
    });
    assert_eq!(ending.code(), Code::Unauthenticated);
    fails(site.bearing(&ada, "jobs"), "revoked");

    join(&mut site, "m", &invitation);
    let tokens = site.json("token list");
    let identity = tokens.as_array().unwrap().iter().find(|token| token["name"] == "m").unwrap();
    site.ok(&format!("token revoke {}", identity["id"]));
    site.exits("m", "revoked");
    site.until_node("m", "unreachable");
    fails(site.on("m", &format!("agent --name m --join {invitation}")), "the name m is taken");
    fails(site.on("m", &format!("agent --name m --join {}", other.token(""))), "another cluster");
}

#[test]
fn only_a_token_for_that_name_takes_a_node_over_and_only_once() {
    let (mut site, _) = listening("");
    let invitation = site.token("");
    join(&mut site, "n", &invitation);
    fails(
        site.on("thief", &format!("agent --name n --join {invitation}")),
        "token create --node n",
    );
    let named = site.token("--node n");
    fails(site.on("thief", &format!("agent --name x --join {named}")), "for n alone");
    site.start("heir", site.on("heir", &format!("agent --name n --cpus 7 --join {named}")));
    site.exits("n", "revoked");
    until(|| site.node()["capacity"]["cpu_millis"] == 7_000 && site.node()["state"] == "ready");
    fails(site.on("thief", &format!("agent --name n --join {named}")), "revoked");
}

#[test]
fn jobs_in_one_call_are_taken_or_refused_one_by_one_and_outlive_a_crash() {
    let (mut site, _) = listening("");
    let ada = site.token("--user ada");
    let job = |name: &str, queue: &str| {
        let command =
            proto::Command { argv: vec!["true".into()], cwd: "/".into(), ..Default::default() };
        let stages = vec![proto::Stage { command: Some(command), ..Default::default() }];
        proto::JobSpec { name: name.into(), queue: queue.into(), stages, ..Default::default() }
    };
    block_on(async {
        let client = Client::connect(Route::Remote(ada.parse().unwrap())).await.unwrap();
        let mixed = [job("a", ""), job("b", "nowhere"), Default::default(), job("c", "")];
        let answers = client.submit_all(mixed).await.unwrap();
        let [Ok(a), Err(b), Err(_), Ok(c)] = &answers[..] else { panic!("{answers:?}") };
        assert!((a.id, c.id) == (1, 2) && b.to_string().contains("nowhere"), "{answers:?}");

        let too_many = client.submit_all(vec![job("d", ""); 1_001]).await.unwrap_err();
        assert!(too_many.to_string().contains("jobs in one call"), "{too_many}");
        let empty = proto::SubmitAllRequest { requests: vec![Default::default(); 1_000_001] };
        let bulky = client.jobs().submit_all(empty).await.unwrap_err();
        assert_eq!(bulky.message(), "the request has more than 1000000 parts");
        let most = client.submit_all(vec![job("d", ""); 1_000]).await.unwrap();
        assert!(most.into_iter().map(|answer| answer.unwrap().id).eq(3..1_003));

        let keyed = proto::SubmitRequest { job: Some(job("e", "")), key: "once".into() };
        let twice = proto::SubmitAllRequest { requests: vec![keyed; 2] };
        let outcomes = client.jobs().submit_all(twice).await.unwrap().into_inner().outcomes;
        let accepted = outcomes.into_iter().flat_map(|outcome| outcome.accepted);
        assert!(accepted.map(|job| (job.id, job.existed)).eq([(1_003, false), (1_003, true)]));
    });
    site.kill("host");
    site.start_host();
    assert_eq!([2, 1_003].map(|id| site.show(id)["name"].clone()), ["c", "e"]);
    assert_eq!(site.show(1)["user"], "ada");
}

#[test]
fn a_node_speaks_for_no_other_node_and_for_no_user() {
    let (mut site, _) = listening("");
    let invitation = site.token("");
    ["m", "n"].iter().for_each(|name| join(&mut site, name, &invitation));
    let (identity, ada) = (site.read("m/agents/m/identity"), site.token("--user ada"));
    fails(site.bearing(&identity, "jobs"), "a node token does not allow that");
    block_on(async {
        let mut agent = AgentsClient::new(dial(&identity).await);
        let mut attach = async |name: &str, protocol| {
            let node = Some(NodeSpec {
                name: name.into(),
                version: "9.9.9".into(),
                ..NodeSpec::default()
            });
            let hello = Some(Hello { protocol, node, ..Hello::default() });
            agent
                .attach(tokio_stream::once(AgentMessage { hello, ..AgentMessage::default() }))
                .await
                .unwrap_err()
        };
        assert_eq!(attach("n", PROTOCOL).await.message(), "node m cannot speak for \"n\"");
        assert!(attach("m", PROTOCOL + 1).await.message().contains("Heddle 9.9.9, with protocol"));
        for token in [&identity, &ada] {
            let (mut request, vouch) = (
                Request::new(Empty {}),
                Vouch { user: "bob".into(), groups: Vec::new(), is_operator: true },
            );
            request
                .metadata_mut()
                .insert_bin(VOUCH_HEADER, MetadataValue::from_bytes(&vouch.encode_to_vec()));
            let answer = heddle_proto::access_client::AccessClient::new(dial(token).await)
                .who_am_i(request)
                .await;
            assert_eq!(answer.unwrap_err().message(), "only a relay may speak for a user");
        }
    });
}

#[test]
fn plain_tcp_gets_no_answer_and_idle_strangers_keep_nobody_out_for_long() {
    let (site, address) = listening("");
    let mut plain = TcpStream::connect(&address).unwrap();
    plain.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n").unwrap();
    let mut answer = Vec::new();
    let _ = plain.read_to_end(&mut answer);
    const TLS_ALERT: u8 = 21;
    assert!(answer.first().is_none_or(|&kind| kind == TLS_ALERT), "{answer:?}");
    let idle = Vec::from_iter((0..200).map(|_| TcpStream::connect(&address).unwrap()));
    let token = site.token("--user ada");
    idle.into_iter().for_each(|mut stream| assert_eq!(stream.read(&mut [0]).unwrap(), 0));
    ok(site.bearing(&token, "jobs"));
}

#[test]
fn a_user_past_a_limit_is_refused_while_others_are_served() {
    let (site, _) = listening("[requests]\nat-once = 5\nper-second = 20");
    let [ada, bob, eve] = ["ada", "bob", "eve"].map(|name| site.token(&format!("--user {name}")));
    let id = site.submit("", "true");
    block_on(async {
        let client = async |token: &str| {
            Client::connect(Route::Remote(token.parse().unwrap())).await.unwrap()
        };
        let (slow, mut held) = (client(&ada).await, Vec::new());
        for _ in 0..5 {
            held.push(slow.jobs().wait(JobIds { ids: vec![id] }).await.unwrap());
        }
        fails(site.bearing(&ada, "jobs"), "ada has 5 requests under way");
        let flooder = client(&eve).await;
        let refusal = loop {
            if let Err(refusal) = flooder.access().who_am_i(Empty {}).await {
                break refusal;
            }
        };
        assert!(refusal.message().contains("eve has made 20 requests in a second"));
        ok(site.bearing(&bob, "jobs"));
        let too_many = client(&bob).await.jobs().wait(JobIds { ids: vec![id; 100_001] }).await;
        assert!(too_many.unwrap_err().message().contains("jobs named"));
    });
    until(|| site.bearing(&ada, "jobs").output().unwrap().status.success());
}

#[test]
fn large_or_repeated_jobs_make_no_large_answer_and_unread_streams_are_counted() {
    let (site, _) = listening("");
    let labels = String::from_iter((0..60).map(|n| format!("--label k{n}={} ", "x".repeat(1_000))));
    let ids = Vec::from_iter((0..20).map(|_| site.submit(&labels, "true")));
    block_on(async {
        let (client, mut held) = (Client::connect(&*site.path("home")).await.unwrap(), Vec::new());
        for ids in [ids.repeat(1_000), Vec::new()] {
            let (request, mut listed) =
                (heddle_proto::ListRequest { ids, ..Default::default() }, 0);
            let mut pages = client.jobs().list(request).await.unwrap().into_inner();
            while let Some(page) = pages.message().await.unwrap() {
                assert!(page.encoded_len() < 400_000);
                listed += page.jobs.len();
            }
            assert_eq!(listed, 20);
        }
        let follow = heddle_proto::LogsRequest { id: 1, follow: true, ..Default::default() };
        while let Ok(stream) = client.jobs().logs(follow.clone()).await {
            held.push(stream);
        }
        assert!((510..=512).contains(&held.len()));
        site.ok("cancel 1");
    });
}
