//! The application-master protocol, call by call. The master is a shell that lends out its credential.

use heddle_client::{
    Error,
    master::{Master, MasterLink, Need, Task},
};
use heddle_proto::{route::Route, *};
use tokio::runtime::Runtime;

use crate::site::*;

const LENDER: &str = "echo $HEDDLE_MASTER > credential.$HEDDLE_JOB_ID.$HEDDLE_ATTEMPT; echo $$ > master.pid; \
    until [ -e exit ] || [ ! -d home ]; do sleep 0.05; done";
const STAYS: &str = "until [ -e open ] || [ ! -d home ]; do sleep 0.05; done; echo done";

struct Puppet {
    runtime: Runtime,
    link: MasterLink,
    response_id: u64,
    /// All that the answers so far have said, less what the test has taken.
    heard: AllocateResponse,
}

fn link(site: &Site, job: u64, attempt: u32) -> MasterLink {
    let name = format!("credential.{job}.{attempt}");
    until(|| site.read(&name).ends_with('\n'));
    MasterLink::new(Route::Local(site.path("home")), site.read(&name).trim()).unwrap()
}

fn anywhere(count: u32) -> Ask {
    Ask { count, ..Ask::default() }
}

impl Puppet {
    fn new(site: &Site, job: u64, attempt: u32) -> Self {
        let (runtime, link) = (Runtime::new().unwrap(), link(site, job, attempt));
        Self { runtime, link, response_id: 0, heard: AllocateResponse::default() }
    }

    fn registered(site: &Site, flags: &str) -> (u64, Self) {
        let job = site.submit(&format!("--master {flags}"), LENDER);
        let puppet = Self::new(site, job, 1);
        puppet.register().unwrap();
        (job, puppet)
    }

    fn register(&self) -> Result<Registration, Error> {
        let hello = RegisterRequest { address: ":80".into(), tracking_url: "http://page".into() };
        self.runtime
            .block_on(self.link.call(&hello, async |host, hello| host.register(hello).await))
    }

    fn send(&self, request: AllocateRequest) -> Result<AllocateResponse, Error> {
        self.runtime.block_on(self.link.call(&request, async |host, all| host.allocate(all).await))
    }

    fn allocate(&mut self, request: AllocateRequest) {
        let answer =
            self.send(AllocateRequest { response_id: self.response_id, ..request }).unwrap();
        (self.response_id, self.heard.headroom) = (answer.response_id, None);
        prost::Message::merge(&mut self.heard, &prost::Message::encode_to_vec(&answer)[..])
            .unwrap();
    }

    fn ask(&mut self, asks: impl Into<Vec<Ask>>) {
        self.allocate(AllocateRequest { asks: asks.into(), ..Default::default() });
    }

    fn until(&mut self, has_heard: impl Fn(&AllocateResponse) -> bool) {
        until(|| {
            has_heard(&self.heard) || {
                self.allocate(AllocateRequest { wait_ms: 1_000, ..Default::default() });
                false
            }
        });
    }

    fn granted(&mut self, count: usize) -> Vec<Allocation> {
        self.until(|heard| heard.granted.len() >= count);
        std::mem::take(&mut self.heard.granted)
    }

    fn completed(&mut self) -> Completion {
        self.until(|heard| !heard.completed.is_empty());
        self.heard.completed.remove(0)
    }

    fn start(&self, container: u64, script: &str) -> Vec<Allocation> {
        let argv = ["sh", "-c", script].map(|word| word.to_owned().into()).into();
        let commands = vec![ContainerCommand {
            container,
            argv,
            env: vec!["X=y".into()],
            label: "own".into(),
        }];
        let request = StartRequest { commands };
        self.runtime
            .block_on(self.link.call(&request, async |host, all| host.start(all).await))
            .unwrap()
            .containers
    }

    fn stop(&self, container: u64) -> Vec<Allocation> {
        let ids = ContainerIds { ids: vec![container] };
        self.runtime
            .block_on(self.link.call(&ids, async |host, ids| host.stop(ids).await))
            .unwrap()
            .containers
    }

    fn finish(&self, failure: Option<&str>) {
        let request = FinishRequest { failure: failure.map(Into::into) };
        self.runtime
            .block_on(self.link.call(&request, async |host, end| host.finish(end).await))
            .unwrap();
    }
}

fn restart_host(site: &mut Site) {
    site.kill("host");
    site.start_host();
}

fn kill_master(site: &Site) {
    let pid = site.pid_in("master.pid");
    site.write("master.pid", "");
    signal(pid, rustix::process::Signal::KILL);
}

#[test]
fn example_29_asks_replace_and_a_repeat_changes_nothing_even_across_a_restart() {
    let mut site = Site::new("", 1);
    let job = site.submit("--master", LENDER);
    let master = Puppet::new(&site, job, 1);
    let request = |response_id, count| AllocateRequest {
        response_id,
        asks: vec![anywhere(count)],
        ..Default::default()
    };
    assert_eq!(master.send(request(0, 5)).unwrap().order(), Order::Resync);
    site.fails(&format!("master {job}"), "has not registered");
    let registration = master.register().unwrap();
    assert_eq!((registration.largest.unwrap().cpu_millis, registration.nodes.len()), (0, 1));
    assert_eq!(master.send(request(0, 5)).unwrap().response_id, 1);
    let second = master.send(request(1, 3)).unwrap();
    for _ in 0..2 {
        assert_eq!((second.response_id, &master.send(request(1, 9)).unwrap()), (2, &second));
        assert_eq!(site.show(job)["tasks"]["pending"], 3);
        assert!(
            [0, 3].iter().all(|&id| master
                .send(request(id, 1))
                .unwrap_err()
                .to_string()
                .contains("2 is due"))
        );
        restart_host(&mut site);
    }

    let contact = site.json(&format!("master {job}"));
    let token = contact["token"].as_str().unwrap();
    assert_eq!(client_token::check(&registration.client_key, token), Some(&*registration.user));
    assert_eq!(client_token::check(&registration.client_key, &format!("x{token}")), None);
    assert!(contact["address"] == registration.address && registration.address.len() > 3);

    // A call that is refused changes nothing, and its id is still due.
    let wrong =
        [Ask { place: "a|b".into(), ..anywhere(1) }, Ask { request_id: 1, ..anywhere(u32::MAX) }];
    for ask in wrong {
        assert!(
            master.send(AllocateRequest { asks: vec![anywhere(7), ask], ..request(2, 0) }).is_err()
        );
    }
    assert_eq!(site.show(job)["tasks"]["pending"], 3);
    site.ok(&format!("cancel {job}"));
    site.until_state(job, "cancelled");
    assert!(master.send(request(2, 1)).unwrap_err().to_string().contains("running master"));
}

#[test]
fn containers_are_granted_started_once_stopped_and_reported_under_every_policy() {
    let mut site = Site::new("", 1);
    site.start_agent("b", "--cpus 2 --gpus 1 --rack r");
    let (job, mut master) = Puppet::registered(&site, "--constraint node=a --env OWN=1");
    for policy in heddle_builtin::POLICIES.iter().map(|(name, _)| name) {
        site.ok(&format!("policy set {policy}"));
        let resources = Some(Resources { gpu_millis: 1_000, ..Default::default() });
        master.ask([Ask { resources, ..anywhere(1) }, Ask { priority: 1, ..anywhere(1) }]);
        let [gpu, plain] = master.granted(2).try_into().unwrap();
        assert_eq!((&*gpu.node, &*gpu.rack, &gpu.gpus[..]), ("b", "r", &[0][..]));
        assert_eq!(master.heard.headroom.take().unwrap().cpu_millis, 0);
        assert_eq!(master.start(plain.id, "sleep 600")[0].state(), ContainerState::Running);
        master.start(gpu.id, "echo $X$OWN${HEDDLE_MASTER}; exit 3");
        master.start(gpu.id, "exit 4");
        let end = master.completed();
        assert_eq!(
            (end.container, end.cause(), end.exit_code, &end.last_output[..]),
            (gpu.id, Cause::Failed, 3, &b"y1\n"[..])
        );
        master.stop(plain.id);
        assert_eq!(master.completed().cause(), Cause::Released);
    }
    assert_eq!(site.show(job)["stages"].as_array().unwrap().len(), 3);
    assert_eq!(site.ok(&format!("logs {job} --stage containers-1 --task 0")), "y1\n");
    master.finish(Some("no luck"));
    master.until(|heard| heard.order() == Order::ShutDown);
    site.write("exit", "");
    site.fails(&format!("wait {job}"), "the master failed: no luck");
    assert_eq!(site.show(job)["stages"][0]["tasks"]["total"], 1);
}

#[test]
fn a_wait_ends_with_news_of_nodes_and_a_blacklist_and_a_grant_survive_a_restart() {
    let mut site = Site::new("", 3);
    let (job, mut master) = Puppet::registered(&site, "");
    master.allocate(AllocateRequest {
        asks: vec![anywhere(1)],
        blacklist_add: vec!["a".into()],
        ..Default::default()
    });
    restart_host(&mut site);
    site.start_agent("b", "--cpus 1");
    assert_eq!(master.granted(1)[0].node, "b");
    assert!(
        master.heard.changed_nodes.iter().any(|node| node.name == "b" && node.state == "ready")
    );
    master.allocate(AllocateRequest {
        asks: vec![anywhere(1)],
        blacklist_remove: vec!["a".into()],
        ..Default::default()
    });
    let grant = master.granted(1).remove(0);
    restart_host(&mut site);
    master.start(grant.id, "echo ran");
    assert_eq!(&master.completed().last_output[..], b"ran\n");

    // Its word stands, however it exits.
    master.finish(None);
    restart_host(&mut site);
    kill_master(&site);
    site.ok(&format!("wait {job}"));
    assert_eq!(site.json("nodes")[1]["running"], 0);
}

#[test]
fn an_unused_grant_expires_and_one_that_is_lost_undelivered_is_asked_for_again() {
    let mut site = Site::new("grant-expires-after = '1s'\nnode-lost-after = '1s'", 1);
    let (job, mut master) = Puppet::registered(&site, "");
    master.ask([anywhere(1)]);
    site.start_agent("b", "--cpus 1");
    until(|| site.show(job)["tasks"]["running"] == 2);
    site.kill("b");
    site.until_node("b", "lost");
    site.start_agent("c", "--cpus 1");
    let grant = master.granted(1).remove(0);
    let end = master.completed();
    assert_eq!((&*grant.node, end.container, end.cause()), ("c", grant.id, Cause::Expired));
    assert!(master.start(grant.id, "true").is_empty());
    assert_eq!(site.show(job)["tasks"]["pending"], 0);
}

#[test]
fn a_silent_master_is_restarted_up_to_its_limit() {
    let site = Site::new("master-silent-after = '1s'", 1);
    let job = site.submit("--master", "sleep 600");
    site.fails(&format!("wait {job}"), "the master failed: it fell silent");
    assert_eq!(site.show(job)["attempts"].as_array().unwrap().len(), 2);
}

#[test]
fn a_credential_serves_one_attempt_of_one_application_and_containers_are_kept_on_request() {
    let site = Site::new("[[queue]]\nname = 'default'\nmaster-percent = 100", 5);
    let (other_job, mut other) = Puppet::registered(&site, "");
    other.ask([anywhere(1)]);
    let foreign = other.granted(1).remove(0).id;
    other.start(foreign, STAYS);
    kill_master(&site);
    let mut other = Puppet::new(&site, other_job, 2);
    assert!(other.register().unwrap().kept.is_empty());
    until(|| site.show(other_job)["tasks"]["cancelled"] == 1);
    other.ask([anywhere(1)]);
    let foreign = other.granted(1).remove(0).id;
    assert!(other.heard.completed.is_empty());
    site.pid_in("master.pid");
    site.write("master.pid", "");

    let (job, mut first) = Puppet::registered(&site, "--keep-containers");
    assert!(first.stop(foreign).is_empty() && first.start(foreign, "true").is_empty());
    first.ask([anywhere(9)]);
    let kept = first.granted(2).remove(0).id;
    first.start(kept, STAYS);
    kill_master(&site);
    let second = link(&site, job, 2);
    assert!(first.register().unwrap_err().to_string().contains("running master"));
    first.runtime.block_on(async {
        let mut master = Master::register_through(second, "", "").await.unwrap();
        let argv = vec!["false".into()];
        let task = master.submit(Task {
            argv,
            label: "own".into(),
            need: Need::default(),
            ..Task::default()
        });
        let task = task.unwrap();
        assert!(master.submit(Task::default()).is_err() && master.avoid("no such!").is_err());
        site.release();
        let ended = master.next().await.unwrap().unwrap();
        assert_eq!(
            (ended.task, ended.completion.container, ended.has_succeeded()),
            (task, kept, true)
        );
        assert!(master.next().await.unwrap().is_none());
    });
    assert_eq!(site.show(job)["tasks"]["pending"], 0);
    assert_eq!(other.start(foreign, "true")[0].state(), ContainerState::Running);
    assert!(site.json("token list").as_array().unwrap().is_empty());
}

#[test]
fn a_master_is_warned_of_preemption_and_is_itself_spared() {
    let queues = "queue = [{ name = 'root', preempt = true, min-run-time = 0 }, \
        { name = 'a', guarantee = { cpus = 1 } }, { name = 'b', guarantee = { cpus = 1 } }]";
    let site = Site::new(queues, 2);
    site.ok("policy set capacity");
    let (job, mut master) = Puppet::registered(&site, "--queue a --requeue-on preempt");
    master.ask([anywhere(1)]);
    let container = master.granted(1).remove(0).id;
    master.start(container, "sleep 600");
    site.ok("run --queue b -- true");
    assert_eq!(master.completed().cause(), Cause::Preempted);
    assert_eq!(master.heard.preempted, [Preemption { container, grace_ms: 10_000 }]);
    assert_eq!(site.show(job)["master"]["attempt"], 1);
}

#[test]
fn reflection_lists_the_services_and_health_says_serving() {
    use tonic_health::pb::{
        HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
    };
    use tonic_reflection::pb::v1::{
        ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
        server_reflection_request::MessageRequest,
    };
    let site = Site::host("");
    Runtime::new().unwrap().block_on(async {
        let link = Route::Local(site.path("home")).dial().await.unwrap();
        let health =
            HealthClient::new(link.clone()).check(HealthCheckRequest::default()).await.unwrap();
        assert_eq!(health.get_ref().status(), ServingStatus::Serving);
        let list = ServerReflectionRequest {
            message_request: Some(MessageRequest::ListServices(String::new())),
            host: String::new(),
        };
        let answers = ServerReflectionClient::new(link)
            .server_reflection_info(tonic::codegen::tokio_stream::once(list))
            .await;
        let listed = format!("{:?}", answers.unwrap().get_mut().message().await.unwrap());
        assert!(
            listed.contains("heddle.v1.Masters") && listed.contains("heddle.v1.Jobs"),
            "{listed}"
        );
    });
}
