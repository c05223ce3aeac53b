//! The agent's connection to its host, made again whenever it breaks.

use std::{
    ffi::OsStr,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use heddle_proto::{
    AgentMessage, Connect, Empty, Hello, HostMessage, Launch, MASTER_VARIABLE, MAX_MESSAGE_BYTES,
    Opening, OutputPart, PROTOCOL, ReadOutput,
    agents_client::AgentsClient,
    member::{self, Member},
    notice,
    opening::Purpose,
    push_variable,
    route::{self, Route},
    supervisor_order::Order,
    token::{Secret, Ticket},
};
use tokio::{
    sync::{OnceCell, mpsc},
    time::{Interval, MissedTickBehavior},
};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::{Code, Status};

use crate::{
    AgentError,
    folder::{Folder, log_path, logs_in},
    node::Node,
    output::{self, Source},
    progress::{POLL_EVERY, Poller},
    slots::Slots,
    staging::Stager,
    tunnel,
};

const RETRY: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(500));
const SWEEP_EVERY: Duration = Duration::from_secs(3_600);

/// A connection for output and files, so that those cannot fill the control stream's window.
#[derive(Clone)]
pub(crate) struct SideLink(Arc<(Route, OnceCell<route::Link>)>);

impl SideLink {
    /// It is dialled when it is first needed.
    pub(crate) async fn get(&self) -> Result<route::Link, Status> {
        self.0.1.get_or_try_init(|| self.0.0.dial()).await.cloned()
    }
}

/// Gives a master its credential, with the way that this agent takes to the host.
fn show_the_way(launch: &mut Launch, route: &Route) {
    let Ok(secret) = std::mem::take(&mut launch.master_secret).parse::<Secret>() else { return };
    let mut environment = Vec::from(std::mem::take(&mut launch.environment));
    let credential = match route {
        Route::Remote(own) => Ticket { secret, cluster: own.cluster.clone() }.to_string(),
        Route::Local(home) => {
            push_variable(&mut environment, "HEDDLE_HOME", home.as_os_str().as_bytes());
            secret.to_string()
        }
    };
    push_variable(&mut environment, MASTER_VARIABLE, credential);
    launch.environment = environment.into();
}

fn every(period: Duration) -> Interval {
    let mut interval = tokio::time::interval(period);
    interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
    interval
}

pub(crate) struct Link {
    home: PathBuf,
    /// `None` if its host is the one in `home`.
    member: Option<Member>,
    node: Node,
    folder: Folder,
    slots: Slots,
    stager: Stager,
    sweeps: Interval,
    epoch: u64,
    pause: Duration,
    /// Why it was last cut off, so that each cause is logged once.
    last_cause: String,
}

impl Link {
    pub(crate) fn new(
        home: &Path,
        member: Option<Member>,
        node: Node,
        folder: Folder,
        slots: Slots,
        stager: Stager,
    ) -> Self {
        Self {
            home: home.into(),
            member,
            node,
            folder,
            slots,
            stager,
            sweeps: every(SWEEP_EVERY),
            epoch: 0,
            pause: RETRY.0,
            last_cause: String::new(),
        }
    }

    pub(crate) async fn run(mut self) -> Result<!, AgentError> {
        loop {
            let Err(status) = self.attach().await;
            let cause = route::explain(&status);
            if member::is_final(&status) {
                return Err(AgentError::Refused(cause));
            }
            if cause != self.last_cause {
                self.last_cause = cause;
                tracing::warn!(
                    "node {} takes no work for now, and its tasks run on: {}",
                    self.node.options.name,
                    self.last_cause
                );
            }
            if status.code() == Code::ResourceExhausted {
                self.pause = RETRY.1;
            }
            tokio::time::sleep(self.pause).await;
            self.pause = (self.pause * 2).min(RETRY.1);
        }
    }

    async fn attach(&mut self) -> Result<!, Status> {
        let unusable = |cause| Status::resource_exhausted(self.folder.error(cause).to_string());
        self.folder.check().map_err(unusable)?;
        let (link, mut hosts) = match &mut self.member {
            Some(member) => member.connect().await.map(|(link, hosts)| (link, Some(hosts)))?,
            None => (Route::from(&*self.home).dial().await?, None),
        };
        let route = self.member.as_ref().map_or_else(|| Route::from(&*self.home), Member::route);
        let outputs = SideLink(Arc::new((route, OnceCell::new())));
        let mut client = AgentsClient::new(link).max_decoding_message_size(MAX_MESSAGE_BYTES);
        let (running, ended) = self.slots.inventory();
        let hello = Hello {
            protocol: PROTOCOL,
            node: Some(self.node.spec()),
            incarnation: self.folder.incarnation.clone(),
            running,
        };
        let (to_host, messages) = mpsc::unbounded_channel();
        let _ = to_host.send(AgentMessage { hello: Some(hello), ended, ..AgentMessage::default() });
        let mut from_host =
            client.attach(UnboundedReceiverStream::new(messages)).await?.into_inner();
        tracing::info!(node = self.node.options.name, "the node has joined the host");
        self.pause = RETRY.0;
        self.last_cause.clear();
        let mut poller = Poller::new(self.folder.progress.clone());
        let mut polls = every(POLL_EVERY);
        loop {
            let is_busy = self.slots.running().next().is_some();
            tokio::select! {
                // The host must hear what the node has lost before it hears of the tasks that this failed.
                biased;
                () = self.node.changed() => {
                    let _ = to_host.send(AgentMessage { node: Some(self.node.spec()), ..AgentMessage::default() });
                }
                _ = polls.tick(), if is_busy => {
                    let progress = poller.news(self.slots.running());
                    if !progress.is_empty() {
                        let _ = to_host.send(AgentMessage { progress, ..AgentMessage::default() });
                    }
                }
                Some(cause) = async { Some(hosts.as_mut()?.ended().await) } => return Err(cause),
                _ = self.sweeps.tick() => self.delete_old_logs(),
                ended = self.slots.ended() => {
                    let ended = ended.map_err(Status::resource_exhausted)?;
                    let _ = to_host.send(AgentMessage { ended, ..AgentMessage::default() });
                }
                Some((attempt, staged)) = self.stager.next() => match staged {
                    Ok(launch) => self.slots.launch(launch, &self.node).await,
                    Err(cause) => self.slots.refuse(attempt, cause, false),
                },
                message = from_host.message() => {
                    let message = message?.ok_or_else(|| Status::unavailable("the host hung up"))?;
                    self.obey(message, &outputs).await?;
                }
            }
        }
    }

    async fn obey(&mut self, message: HostMessage, host: &SideLink) -> Result<(), Status> {
        if message.epoch < self.epoch {
            return Err(Status::unavailable("a newer host has replaced this one"));
        }
        self.epoch = message.epoch;
        // Forgetting comes first, because it frees the supervisors that the launches reuse.
        for attempt in message.forget {
            self.slots.forget(attempt);
            self.stager.clear(attempt);
        }
        for mut launch in message.launch {
            if self.slots.knows(launch.attempt) {
                continue;
            }
            show_the_way(&mut launch, &host.0.0);
            if launch.files.is_empty() {
                self.slots.launch(launch, &self.node).await;
            } else {
                self.slots.expect(launch.attempt);
                self.stager.begin(launch, self.node.users.clone(), host.clone());
            }
        }
        message.stop.into_iter().for_each(|attempt| self.stop(attempt, Order::Stop(Empty {})));
        for notice in message.notice {
            match notice.order {
                Some(notice::Order::StopInMs(_)) => {
                    self.stop(notice.attempt, Order::Notice(notice))
                }
                _ => _ = self.slots.tell(notice.attempt, Order::Notice(notice)),
            }
        }
        message.connect.into_iter().for_each(|connect| self.connect(connect, host.clone()));
        message.read.into_iter().for_each(|read| self.send_output(read, host.clone()));
        Ok(())
    }

    fn stop(&mut self, attempt: u64, order: Order) {
        match self.stager.abandon(attempt) {
            true => self.slots.refuse(attempt, "it was stopped first".into(), true),
            false => _ = self.slots.tell(attempt, order),
        }
    }

    fn connect(&self, Connect { request, attempt, opening, user }: Connect, host: SideLink) {
        if let Some(Opening { purpose: Some(Purpose::Port(port)), .. }) = opening {
            let (users, address) = (self.node.users.clone(), self.node.options.address.clone());
            let dial =
                async move { tunnel::dial(port as u16, &address, users.admit(&user).await?).await };
            tokio::spawn(tunnel::serve(host, request, dial));
        } else {
            let door = self.slots.visit(attempt, request, opening);
            tokio::spawn(tunnel::serve(host, request, async { door?.answered().await }));
        }
    }

    fn delete_old_logs(&self) {
        let (root, keep) = (&self.folder.root, self.node.options.keep_logs);
        let running: Vec<_> = self.slots.running().map(|attempt| log_path(root, attempt)).collect();
        let logs = logs_in(root);
        tokio::task::spawn_blocking(move || output::delete_old(&logs, keep, &running));
        tokio::task::spawn_blocking(self.stager.sweep(keep, self.slots.running().collect()));
    }

    fn send_output(&self, read: ReadOutput, host: SideLink) {
        let (kept, users) = (log_path(&self.folder.root, read.attempt), self.node.users.clone());
        let running = self.slots.watch(read.attempt);
        let (parts, received) = mpsc::channel(2);
        let produce = async move {
            let _ = parts.send(OutputPart { request: read.request, ..OutputPart::default() }).await;
            let send = async {
                let source = match &read.file {
                    Some(path) => Source::Plain(
                        OsStr::from_bytes(path).into(),
                        users.admit(&read.user).await?,
                    ),
                    None => Source::Kept(kept),
                };
                source.send(&read, running, &parts).await.map_err(|cause| cause.to_string())
            };
            let error = send.await.err();
            let _ = parts.send(OutputPart { error, is_last: true, ..OutputPart::default() }).await;
        };
        tokio::spawn(async move {
            let Ok(link) = host.get().await else { return };
            let (mut host, producer) = (AgentsClient::new(link), tokio::spawn(produce));
            // The host ends the call early when its reader goes away.
            let _ = host.send_output(ReceiverStream::new(received)).await;
            producer.abort();
        });
    }
}
