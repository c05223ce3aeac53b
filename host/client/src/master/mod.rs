//! An application master that only has to say which tasks to run. See `docs/applications.md`.

mod backlog;
mod link;

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    ffi::OsString,
    os::unix::ffi::OsStrExt,
    time::{Duration, Instant},
};

use backlog::Backlog;
pub use backlog::Need;
use heddle_proto::{
    AllocateRequest, AllocateResponse, Cause, Completion, ContainerCommand, FinishRequest, Order,
    RegisterRequest, Registration, Resources, StartRequest, client_token,
};
pub use link::MasterLink;

use crate::Error;

/// The host ends a wait sooner, if that is needed to keep the master alive.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// While it hands out ends that it already has, the host still hears from it this often.
const LONGEST_SILENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TaskId(pub u64);

#[derive(Debug, Clone, Default)]
pub struct Task {
    pub argv: Vec<OsString>,
    /// Besides the master's own. Each run also gets `HEDDLE_TRY`, which counts its failures from 0.
    pub env: Vec<(String, String)>,
    pub need: Need,
    /// How often to run it again after it fails. A lost or preempted task always runs again.
    pub retries: u32,
    /// If an earlier attempt of the master left a container with this label, the task takes that over.
    pub label: String,
}

/// A task that will not run again.
#[derive(Debug, Clone)]
pub struct Ended {
    pub task: TaskId,
    pub completion: Completion,
}

impl Ended {
    pub fn has_succeeded(&self) -> bool {
        self.completion.cause() == Cause::Succeeded
    }
}

struct Live {
    task: Task,
    failures: u32,
    container: Option<u64>,
}

pub struct Master {
    link: MasterLink,
    hello: RegisterRequest,
    registration: Registration,
    /// The containers of an earlier attempt that no task has taken over, by label.
    orphans: Vec<(String, u64)>,
    tasks: BTreeMap<TaskId, Live>,
    last_task: u64,
    backlog: Backlog,
    running: HashMap<u64, TaskId>,
    blacklist: Vec<String>,
    /// What the next call will say, and the call that has not been answered yet.
    draft: AllocateRequest,
    sent: Option<AllocateRequest>,
    unstarted: StartRequest,
    ended: VecDeque<Ended>,
    headroom: Resources,
    last_answer: Instant,
}

fn check_place(place: &str) -> Result<(), Error> {
    let wrong =
        || Error::Setting(format!("{place:?} is neither a node's name, nor a slash and a rack's"));
    heddle_proto::is_place(place).then_some(()).ok_or_else(wrong)
}

impl Task {
    /// The host would refuse a whole call for one such task.
    fn check(&self) -> Result<(), Error> {
        let has_zero = self.argv.iter().any(|word| word.as_bytes().contains(&0))
            || self.env.iter().any(|(key, value)| key.contains('\0') || value.contains('\0'));
        let cause = match () {
            () if self.argv.first().is_none_or(|program| program.is_empty()) => "has no program",
            () if has_zero => "has a zero byte",
            () if self.env.iter().any(|(key, _)| key.is_empty() || key.contains('=')) => {
                "has a variable with no proper name"
            }
            () if self.label.len() > 1_024 => "has a label of over 1,024 bytes",
            () if self.need.only_there && self.need.places.is_empty() => {
                "has only_there, but no places"
            }
            () => return self.need.places.iter().try_for_each(|place| check_place(place)),
        };
        Err(Error::Setting(format!("the task {:?} {cause}", self.argv)))
    }
}

impl Master {
    /// `address` is where clients reach this master, such as ":8080". Either may be empty.
    pub async fn register(address: &str, tracking_url: &str) -> Result<Self, Error> {
        Self::register_through(MasterLink::from_environment()?, address, tracking_url).await
    }

    pub async fn register_through(
        link: MasterLink,
        address: &str,
        tracking_url: &str,
    ) -> Result<Self, Error> {
        let hello = RegisterRequest { address: address.into(), tracking_url: tracking_url.into() };
        let registration =
            link.call(&hello, async |host, hello| host.register(hello).await).await?;
        Ok(Self {
            link,
            hello,
            orphans: registration.kept.iter().map(|kept| (kept.label.clone(), kept.id)).collect(),
            registration,
            tasks: BTreeMap::new(),
            last_task: 0,
            backlog: Backlog::default(),
            running: HashMap::new(),
            blacklist: Vec::new(),
            draft: AllocateRequest::default(),
            sent: None,
            unstarted: StartRequest::default(),
            ended: VecDeque::new(),
            headroom: Resources::default(),
            last_answer: Instant::now(),
        })
    }

    pub fn registration(&self) -> &Registration {
        &self.registration
    }

    /// As of the last answer.
    pub fn headroom(&self) -> &Resources {
        &self.headroom
    }

    /// The user whom the host gave this token, if it is genuine.
    pub fn check_token<'t>(&self, token: &'t str) -> Option<&'t str> {
        client_token::check(&self.registration.client_key, token)
    }

    /// This and the next three take effect in [`Self::next`].
    pub fn submit(&mut self, task: Task) -> Result<TaskId, Error> {
        task.check()?;
        self.last_task += 1;
        let id = TaskId(self.last_task);
        let orphan =
            self.orphans.iter().position(|(label, _)| !label.is_empty() && *label == task.label);
        let container = orphan.map(|position| self.orphans.swap_remove(position).1);
        match container {
            Some(container) => _ = self.running.insert(container, id),
            None => self.backlog.push(id, &task.need),
        }
        self.tasks.insert(id, Live { task, failures: 0, container });
        Ok(id)
    }

    /// Drops the task or stops it. Its end is not reported.
    pub fn cancel(&mut self, id: TaskId) {
        self.ended.retain(|ended| ended.task != id);
        let Some(Live { task, container, .. }) = self.tasks.remove(&id) else { return };
        if !self.backlog.remove(id, &task.need) {
            self.draft
                .release
                .extend(container.inspect(|container| _ = self.running.remove(container)));
        }
    }

    /// No more containers go to this node, or to this rack after a slash.
    pub fn avoid(&mut self, place: &str) -> Result<(), Error> {
        check_place(place)?;
        self.blacklist.push(place.into());
        self.draft.blacklist_add.push(place.into());
        Ok(())
    }

    /// From 0 to 1.
    pub fn set_progress(&mut self, done: f32) {
        self.draft.progress = Some(done.clamp(0.0, 1.0)).filter(|done| !done.is_nan());
    }

    /// Runs the tasks until one ends, or gives `None` if there are none. Safe to cancel.
    ///
    /// The host hears from the master only in here, and stops one that is silent for 15 minutes.
    pub async fn next(&mut self) -> Result<Option<Ended>, Error> {
        self.next_within(Duration::MAX).await
    }

    /// The same, but it also gives `None` once the time is up.
    pub async fn next_within(&mut self, time: Duration) -> Result<Option<Ended>, Error> {
        let (began, mut has_called) = (Instant::now(), false);
        self.draft.release.extend(self.orphans.drain(..).map(|(_, container)| container));
        loop {
            if !self.unstarted.commands.is_empty() {
                self.link.call(&self.unstarted, async |host, all| host.start(all).await).await?;
                self.unstarted.commands.clear();
            }
            let left = if self.tasks.is_empty() || !self.ended.is_empty() {
                Duration::ZERO
            } else {
                time.saturating_sub(began.elapsed())
            };
            let is_fresh = !self.ended.is_empty() && self.last_answer.elapsed() < LONGEST_SILENCE;
            if is_fresh || (has_called && left.is_zero()) {
                return Ok(self.ended.pop_front());
            }
            self.exchange(left.min(LONGEST_WAIT)).await?;
            has_called = true;
        }
    }

    async fn exchange(&mut self, wait: Duration) -> Result<(), Error> {
        // One that was cancelled is brought to an end at once, since there may be more to say.
        let wait_ms = if self.sent.is_some() { 0 } else { wait.as_millis() as u64 };
        let request = self.sent.get_or_insert_with(|| {
            let next =
                AllocateRequest { response_id: self.draft.response_id, ..Default::default() };
            AllocateRequest {
                asks: self.backlog.take_asks(),
                ..std::mem::replace(&mut self.draft, next)
            }
        });
        request.wait_ms = wait_ms;
        let answer = self.link.call(request, async |host, all| host.allocate(all).await).await;
        let answer = answer.inspect_err(|_| {
            // Nothing was applied, so the next try can leave out what has been cancelled by then.
            self.backlog.resend_all();
            request.asks.clear();
        })?;
        match answer.order() {
            Order::CarryOn => self.hear(answer),
            Order::ShutDown => return Err(Error::ShutDown),
            Order::Resync => {
                self.registration = self
                    .link
                    .call(&self.hello, async |host, hello| host.register(hello).await)
                    .await?;
                self.backlog.resend_all();
                self.draft.release.extend(std::mem::take(&mut request.release));
                (self.draft.response_id, self.draft.blacklist_add) = (0, self.blacklist.clone());
            }
        }
        (self.sent, self.last_answer) = (None, Instant::now());
        Ok(())
    }

    fn hear(&mut self, answer: AllocateResponse) {
        (self.draft.response_id, self.headroom) =
            (answer.response_id, answer.headroom.unwrap_or_default());
        for grant in answer.granted {
            let task = self.backlog.take(grant.request_id);
            let Some((id, live)) = task.and_then(|id| Some((id, self.tasks.get_mut(&id)?))) else {
                self.draft.release.push(grant.id);
                continue;
            };
            live.container = Some(grant.id);
            self.running.insert(grant.id, id);
            let env = live.task.env.iter().map(|(key, value)| format!("{key}={value}"));
            self.unstarted.commands.push(ContainerCommand {
                container: grant.id,
                argv: live.task.argv.iter().map(|word| word.as_bytes().to_vec().into()).collect(),
                env: env.chain([format!("HEDDLE_TRY={}", live.failures)]).map(Into::into).collect(),
                label: live.task.label.clone(),
            });
        }
        for completion in answer.completed {
            let Some(id) = self.running.remove(&completion.container) else { continue };
            let Some(live) = self.tasks.get_mut(&id) else { continue };
            live.failures +=
                u32::from(matches!(completion.cause(), Cause::Failed | Cause::TimedOut));
            if completion.cause() == Cause::Succeeded || live.failures > live.task.retries {
                self.tasks.remove(&id);
                self.ended.push_back(Ended { task: id, completion });
            } else {
                self.backlog.push(id, &live.task.need);
            }
        }
    }

    /// Settles the job's result, so write all output first: the master will not run again.
    pub async fn finish(self, result: Result<(), String>) -> Result<(), Error> {
        let request = FinishRequest { failure: result.err() };
        self.link.call(&request, async |host, request| host.finish(request).await).await.map(drop)
    }
}
