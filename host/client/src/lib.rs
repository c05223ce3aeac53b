//! A client for Heddle's hosts. Its calls ride out a restart or a fail-over.

mod files;
mod find;
pub mod master;
mod tunnel;

use std::{
    collections::BTreeSet,
    io,
    time::{Duration, Instant, SystemTime},
};

pub use find::{SITE_FILE, home, route, with_given_hosts};
pub use heddle_proto as proto;
use heddle_proto::{
    EventPage, EventsRequest, Job, JobEnd, JobIds, JobSpec, ListRequest, LogChunk, LogsRequest,
    MAX_MESSAGE_BYTES, Node, NodeFilter, NodeList, SubmitAllRequest, SubmitOutcome, SubmitRequest,
    SubmitResponse,
    access_client::AccessClient,
    events_request::Start,
    jobs_client::JobsClient,
    policies_client::PoliciesClient,
    queues_client::QueuesClient,
    reports_client::ReportsClient,
    route::{Link, Route, UNTOUCHED_HEADER, explain, is_disconnection},
};
use tonic::{Code, Status};
pub use tunnel::Tunnel;

/// A host that was started a moment ago, as in a script, gets this long to come up.
const START_PATIENCE: Duration = Duration::from_secs(1);
/// How long a change that the host may or may not have received is repeated.
const CHANGE_PATIENCE: Duration = Duration::from_secs(60);
/// How long a call is repeated while the host refuses it outright.
const REFUSAL_PATIENCE: Duration = Duration::from_secs(5);
const RETRY: (Duration, Duration) = (Duration::from_millis(10), Duration::from_millis(250));

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Setting(String),
    #[error("{0}")]
    NoHost(String),
    #[error("lost the connection to the host, so any change may or may not have been made: {}", explain(.0))]
    Disconnected(Box<Status>),
    /// The host cannot serve for now, and has changed nothing.
    #[error("{}", explain(.0))]
    Unavailable(Box<Status>),
    #[error("{}", explain(.0))]
    Refused(Box<Status>),
    #[error("cannot stage {}: {}", .0.display(), .1)]
    File(std::path::PathBuf, io::Error),
    /// The task's node could not do it.
    #[error("{0}")]
    Node(String),
    #[error("the host has told this master to exit")]
    ShutDown,
    #[error(transparent)]
    Output(#[from] io::Error),
}

impl From<Status> for Error {
    fn from(status: Status) -> Self {
        match () {
            () if status.metadata().contains_key(UNTOUCHED_HEADER) => {
                Self::Unavailable(status.into())
            }
            () if is_disconnection(&status) => Self::Disconnected(status.into()),
            () => Self::Refused(status.into()),
        }
    }
}

/// Paces the repeats of a call while the host is away.
struct Retry {
    patience: Duration,
    since: Option<Instant>,
    pause: Duration,
    /// Some try may have got through.
    is_in_doubt: bool,
}

impl Retry {
    fn new(patience: Duration) -> Self {
        Self { patience, since: None, pause: RETRY.0, is_in_doubt: false }
    }

    /// Returns the error unless the call should be made again.
    async fn after(&mut self, error: Error) -> Result<(), Error> {
        self.is_in_doubt |= matches!(error, Error::Disconnected(_));
        let (Error::Disconnected(status) | Error::Unavailable(status)) = error else {
            return Err(error);
        };
        let since = *self.since.get_or_insert_with(|| {
            tracing::warn!("the host is away ({}); trying again", explain(&status).escape_debug());
            Instant::now()
        });
        if since.elapsed() > self.patience {
            return Err(Error::Disconnected(status));
        }
        if !self.is_in_doubt && self.patience != Duration::MAX && since.elapsed() > REFUSAL_PATIENCE
        {
            return Err(Error::Unavailable(status));
        }
        tokio::time::sleep(self.pause).await;
        self.pause = (self.pause * 2).min(RETRY.1);
        Ok(())
    }
}

/// Repeats a call while the host is away, so the call must be safe to make twice.
pub async fn patiently<T, F>(call: impl Fn() -> F) -> Result<T, Error>
where
    F: Future<Output = Result<tonic::Response<T>, Status>>,
{
    let mut retry = Retry::new(CHANGE_PATIENCE);
    loop {
        match call().await {
            Ok(response) => return Ok(response.into_inner()),
            Err(status) => retry.after(status.into()).await?,
        }
    }
}

/// The time comes first, so that keys go in at the end of the host's index.
fn new_key() -> String {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
    format!("{now:012x}{:016x}", rand::random::<u64>())
}

#[derive(Clone)]
pub struct Client {
    link: Link,
}

impl Client {
    pub async fn connect(route: impl Into<Route>) -> Result<Self, Error> {
        let (route, began) = (route.into(), Instant::now());
        loop {
            match route.dial().await {
                Ok(link) => return Ok(Self { link }),
                Err(status) if status.code() != Code::Unavailable => return Err(status.into()),
                Err(status) if began.elapsed() > START_PATIENCE => {
                    let advice = match route {
                        Route::Local(folder) if home().is_ok_and(|own| own != folder) => {
                            format!(
                                "; that is the site's, from {SITE_FILE}. For a host of your own, set HEDDLE_HOME"
                            )
                        }
                        Route::Local(_) => {
                            "; start one with `heddle up`, or set HEDDLE_HOME".into()
                        }
                        Route::Remote(_) => String::new(),
                    };
                    return Err(Error::NoHost(format!("{}{advice}", status.message())));
                }
                Err(_) => tokio::time::sleep(RETRY.0).await,
            }
        }
    }

    pub fn access(&self) -> AccessClient<Link> {
        AccessClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// For the calls that need no help from this crate.
    pub fn jobs(&self) -> JobsClient<Link> {
        JobsClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn policies(&self) -> PoliciesClient<Link> {
        PoliciesClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn queues(&self) -> QueuesClient<Link> {
        QueuesClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    pub fn reports(&self) -> ReportsClient<Link> {
        ReportsClient::new(self.link.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Rides out a restart of the host.
    pub async fn nodes(&self) -> Result<Vec<Node>, Error> {
        Ok(self.some_nodes(NodeFilter::default()).await?.nodes)
    }

    pub async fn some_nodes(&self, filter: NodeFilter) -> Result<NodeList, Error> {
        patiently(|| async { self.jobs().list_nodes(filter.clone()).await }).await
    }

    /// Gives each event once, in order.
    pub async fn events(
        &self,
        mut request: EventsRequest,
        mut receive: impl FnMut(EventPage) -> io::Result<()>,
    ) -> Result<(), Error> {
        let mut retry = Retry::new(if request.follow { Duration::MAX } else { CHANGE_PATIENCE });
        loop {
            let listen = async {
                let mut stream = self.reports().events(request).await?.into_inner();
                while let Some(page) = stream.message().await? {
                    request.start = Some(Start::AfterId(page.cursor));
                    receive(page)?;
                }
                Ok(())
            };
            match listen.await {
                Ok(()) => return Ok(()),
                Err(error) => retry.after(error).await?,
            }
        }
    }

    /// Makes exactly one job, even if the host restarts in the middle.
    pub async fn submit(&self, job: JobSpec) -> Result<SubmitResponse, Error> {
        self.submit_once(job, new_key()).await
    }

    /// Like [`Self::submit`] for up to 1,000 jobs, each of which is taken or refused by itself.
    pub async fn submit_all(
        &self,
        jobs: impl IntoIterator<Item = JobSpec>,
    ) -> Result<Vec<Result<SubmitResponse, Error>>, Error> {
        let keyed = |job| SubmitRequest { job: Some(job), key: new_key() };
        let request = SubmitAllRequest { requests: jobs.into_iter().map(keyed).collect() };
        let answer = patiently(|| async { self.jobs().submit_all(request.clone()).await }).await?;
        let result = |SubmitOutcome { accepted, code, message }| {
            accepted.ok_or_else(|| Status::new(code.into(), message).into())
        };
        Ok(answer.outcomes.into_iter().map(result).collect())
    }

    /// Makes no job if this user has used the key before, and gives the one from then.
    pub async fn submit_once(&self, job: JobSpec, key: String) -> Result<SubmitResponse, Error> {
        let request = SubmitRequest { job: Some(job), key };
        patiently(|| async { self.jobs().submit(request.clone()).await }).await
    }

    /// Returns those of the jobs that had ended already.
    pub async fn cancel(&self, ids: &[u64]) -> Result<Vec<u64>, Error> {
        let cancel = || async { self.jobs().cancel(JobIds { ids: ids.into() }).await };
        Ok(patiently(cancel).await?.already_ended)
    }

    /// How each job ended, in the order that they did.
    pub async fn wait(&self, ids: &[u64]) -> Result<Vec<JobEnd>, Error> {
        let mut left: BTreeSet<_> = ids.iter().copied().collect();
        let (mut ends, mut retry) = (Vec::new(), Retry::new(Duration::MAX));
        while !left.is_empty() {
            let listen = async {
                let ids = left.iter().copied().collect();
                let mut stream = self.jobs().wait(JobIds { ids }).await?.into_inner();
                while !left.is_empty() {
                    let end =
                        stream.message().await?.ok_or_else(|| Status::unavailable("it hung up"))?;
                    left.remove(&end.id);
                    ends.push(end);
                }
                Ok::<_, Status>(())
            };
            if let Err(status) = listen.await {
                retry.after(status.into()).await?;
            }
        }
        Ok(ends)
    }

    /// Gives each chunk of output once, in order.
    pub async fn logs(
        &self,
        mut request: LogsRequest,
        mut receive: impl AsyncFnMut(LogChunk) -> io::Result<()>,
    ) -> Result<(), Error> {
        let mut retry = Retry::new(if request.follow { Duration::MAX } else { CHANGE_PATIENCE });
        loop {
            let listen = async {
                let mut stream = self.jobs().logs(request.clone()).await?.into_inner();
                while let Some(chunk) = stream.message().await? {
                    request.resume = chunk.next.or(request.resume);
                    receive(chunk).await?;
                }
                Ok(())
            };
            match listen.await {
                Ok(()) => return Ok(()),
                Err(error) => retry.after(error).await?,
            }
        }
    }

    /// Oldest first.
    pub async fn list(&self, request: ListRequest) -> Result<Vec<Job>, Error> {
        let all = || async {
            let (mut pages, mut jobs) =
                (self.jobs().list(request.clone()).await?.into_inner(), Vec::new());
            while let Some(page) = pages.message().await? {
                jobs.extend(page.jobs);
            }
            Ok(jobs.into())
        };
        let mut jobs: Vec<Job> = patiently(all).await?;
        jobs.sort_by_key(|job| job.id);
        Ok(jobs)
    }
}
