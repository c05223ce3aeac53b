use std::sync::Arc;

use heddle_core::{Instant, JobId, SpecError, limits};
use heddle_proto::{
    CancelResponse, ContactRequest, DrainRequest, Empty, Explanation, FilePart, FileState,
    HistoryPage, HistoryRequest, HoldRequest, JobDetail, JobEnd, JobIds, JobPage, ListRequest,
    LogChunk, LogsRequest, MasterContact, NODE_STATES, NodeFilter, NodeList, RetryRequest,
    ShowRequest, SubmitAllRequest, SubmitAllResponse, SubmitOutcome, SubmitRequest, SubmitResponse,
    TaskCount, UpdateRequest, WhyRequest, jobs_server::Jobs,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::{Code, Request, Response, Status};

use super::{Answer, Call, Services};
use crate::{
    Error,
    access::{OpenCall, Person},
    engine::Engine,
    spec::Submission,
    store::{Db, Readers, listing::Listing, read},
};

const PAGE: u64 = 1_000;
const MOST_ATTEMPTS: u32 = 100_000;
const NODES_AT_ONCE: usize = 250;
const MOST_IDS: usize = 100_000;
const MOST_SUBMISSIONS: usize = 1_000;
/// What a job takes while it waits for the engine, however few bytes it came in.
const BYTES_IN_LINE: usize = 1_024;

/// In order, and each once.
fn job_ids(mut ids: Vec<u64>) -> Result<Vec<JobId>, Error> {
    SpecError::count("jobs named", ids.len(), 0, MOST_IDS)?;
    ids.sort_unstable();
    ids.dedup();
    Ok(ids.into_iter().map(JobId).collect())
}

/// Leaves out what could hold its owner's secrets.
fn withhold(detail: &mut JobDetail) {
    detail.master = None;
    detail.stages.iter_mut().for_each(|stage| (stage.command, stage.cwd) = Default::default());
    for attempt in &mut detail.attempts {
        attempt.last_output = None;
        // While it runs, this quotes what it wrote as its progress.
        attempt.reason.take_if(|_| attempt.ended.is_none());
    }
}

/// Streams pages until there is none, each from a snapshot of its own.
fn paged<T: Send + 'static>(
    readers: Readers,
    mut next_page: impl FnMut(&Db) -> Result<Option<T>, Error> + Send + 'static,
) -> Answer<ReceiverStream<Result<T, Status>>> {
    let (pages, received) = mpsc::channel(1);
    tokio::spawn(async move {
        loop {
            let page = match readers.read(move |db| Ok((next_page(db)?, next_page))).await {
                Ok((Some(page), returned)) => {
                    next_page = returned;
                    page
                }
                Ok((None, _)) => return Ok(()),
                Err(error) => return pages.send(Err(error.into())).await.map_err(drop),
            };
            pages.send(Ok(page)).await.map_err(drop)?;
        }
    });
    Ok(Response::new(received.into()))
}

/// Gives the pages of the jobs that were submitted since then, newest first.
pub(super) fn past_pages(since: Instant) -> impl FnMut(&Db) -> Result<Option<HistoryPage>, Error> {
    let mut before = u64::MAX;
    move |db| {
        let jobs = read::past_jobs(db, since, before, PAGE)?;
        let Some(last) = jobs.last().and_then(|past| past.job.as_ref()) else { return Ok(None) };
        before = last.id;
        Ok(Some(HistoryPage { jobs }))
    }
}

impl Call {
    /// The job is in line by the time that this returns.
    fn submit(
        &self,
        request: SubmitRequest,
    ) -> impl Future<Output = Result<SubmitResponse, Status>> + use<> {
        let answer = Submission::new(request, self.by.owner.clone())
            .map(|submission| self.engine.call(move |engine| engine.submit(submission)));
        async { Ok(answer?.await?) }
    }

    /// Makes the change only if all of the jobs exist, and those that have ended are the caller's too.
    async fn change<T: Send + 'static>(
        self,
        ids: Vec<u64>,
        act: &'static str,
        change: impl FnOnce(&mut Engine, &[JobId], &Person) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (Self { by, engine, readers }, jobs) = (self, job_ids(ids)?);
        let (rest, jobs) = engine.read(move |engine| Ok((engine.not_live(&jobs), jobs))).await?;
        if !rest.is_empty() {
            let by = by.clone();
            let check = move |db: &Db| {
                rest.iter().try_for_each(|&job| by.check_owns(&read::owner(db, job)?, act, job))
            };
            readers.read(check).await?;
        }
        engine.call(move |engine| change(engine, &jobs, &by)).await
    }

    /// The engine describes a few hundred at a time, between its other work.
    pub(super) async fn nodes(&self, mut filter: NodeFilter) -> Result<NodeList, Error> {
        SpecError::count("nodes named", filter.names.len(), 0, MOST_IDS)?;
        SpecError::count("length of the search", filter.search.len(), 0, limits::TEXT)?;
        if let Some(state) = filter.state.as_ref().filter(|state| !NODE_STATES.contains(&&***state))
        {
            return Err(Error::Invalid(format!(
                "{state:.100} is not one of {}",
                NODE_STATES.join(", ")
            )));
        }
        filter.names.sort_unstable();
        filter.names.dedup();
        let (mut nodes, limit) =
            (Vec::new(), filter.limit.map_or(usize::MAX, |limit| limit as usize));
        loop {
            let most = NODES_AT_ONCE.min(limit - nodes.len());
            let mut part;
            (part, filter) =
                self.engine.read(move |engine| Ok((engine.nodes(&filter, most), filter))).await?;
            nodes.append(&mut part.nodes);
            match nodes.last().filter(|_| part.more && nodes.len() < limit) {
                Some(last) => filter.after.clone_from(&last.name),
                None => return Ok(NodeList { nodes, ..part }),
            }
        }
    }
}

#[tonic::async_trait]
impl Jobs for Services {
    type WaitStream = UnboundedReceiverStream<Result<JobEnd, Status>>;
    type ListStream = ReceiverStream<Result<JobPage, Status>>;
    type HistoryStream = ReceiverStream<Result<HistoryPage, Status>>;
    type LogsStream = ReceiverStream<Result<LogChunk, Status>>;

    async fn submit(&self, request: Request<SubmitRequest>) -> Answer<SubmitResponse> {
        let (call, request) = self.open(request)?;
        Ok(call.submit(request).await?.into())
    }

    async fn submit_all(&self, request: Request<SubmitAllRequest>) -> Answer<SubmitAllResponse> {
        let count = request.get_ref().requests.len();
        SpecError::count("jobs in one call", count, 0, MOST_SUBMISSIONS).map_err(Error::from)?;
        let meter = request.extensions().get::<Arc<OpenCall>>();
        meter.map(|call| call.receive(count * BYTES_IN_LINE)).transpose()?;
        let (call, SubmitAllRequest { requests }) = self.open(request)?;
        let mut outcomes = Vec::with_capacity(requests.len());
        for answer in Vec::from_iter(requests.into_iter().map(|request| call.submit(request))) {
            outcomes.push(match answer.await {
                Ok(accepted) => SubmitOutcome { accepted: Some(accepted), ..Default::default() },
                // The job may have been stored, so it cannot be called refused.
                Err(doubt) if doubt.code() == Code::Unavailable => return Err(doubt),
                Err(refusal) => SubmitOutcome {
                    accepted: None,
                    code: refusal.code().into(),
                    message: refusal.message().into(),
                },
            });
        }
        Ok(SubmitAllResponse { outcomes }.into())
    }

    async fn wait(&self, request: Request<JobIds>) -> Answer<Self::WaitStream> {
        let (call, JobIds { ids }) = self.open(request)?;
        let (jobs, (waiter, ends)) = (job_ids(ids)?, mpsc::unbounded_channel());
        let (rest, waiter) =
            call.engine.read(move |engine| Ok((engine.wait(&jobs, &waiter), waiter))).await?;
        if !rest.is_empty() {
            let report = move |db: &Db| {
                // One that has not ended has been submitted since, so there was no such job then.
                let end = |&job| read::job_end(db, job)?.ok_or(Error::UnknownJob(job));
                rest.iter().try_for_each(|job| end(job).map(|end| _ = waiter.send(Ok(end))))
            };
            call.readers.read(report).await?;
        }
        Ok(Response::new(ends.into()))
    }

    async fn cancel(&self, request: Request<JobIds>) -> Answer<CancelResponse> {
        let (call, JobIds { ids }) = self.open(request)?;
        let ended = call.change(ids, "cancel", Engine::cancel).await?;
        Ok(CancelResponse { already_ended: ended.into_iter().map(|job| job.0).collect() }.into())
    }

    async fn hold(&self, request: Request<HoldRequest>) -> Answer<CancelResponse> {
        let (call, HoldRequest { ids, release }) = self.open(request)?;
        let ended = call
            .change(ids, "change", move |engine, jobs, by| engine.hold(jobs, !release, by))
            .await?;
        Ok(CancelResponse { already_ended: ended.into_iter().map(|job| job.0).collect() }.into())
    }

    async fn requeue(&self, request: Request<JobIds>) -> Answer<TaskCount> {
        let (call, JobIds { ids }) = self.open(request)?;
        Ok(TaskCount { tasks: call.change(ids, "requeue", Engine::requeue).await? }.into())
    }

    async fn retry(&self, request: Request<RetryRequest>) -> Answer<TaskCount> {
        let ((call, request), sieve) = (self.open(request)?, self.sieve.clone());
        let retry = move |engine: &mut Engine| {
            engine.retry(request, &call.by).inspect(|_| sieve.unsettle(request.id))
        };
        Ok(TaskCount { tasks: call.engine.call(retry).await? }.into())
    }

    async fn update(&self, request: Request<UpdateRequest>) -> Answer<Empty> {
        let (call, request) = self.open(request)?;
        call.engine.call(move |engine| engine.update(request, &call.by)).await?;
        Ok(Empty {}.into())
    }

    async fn list(&self, request: Request<ListRequest>) -> Answer<Self::ListStream> {
        let (call, mut request) = self.open(request)?;
        let mut ids = job_ids(std::mem::take(&mut request.ids))?;
        if ids.is_empty() {
            let mut listing = Listing::new(request, self.sieve.clone())?;
            return paged(call.readers, move |db| {
                Ok(listing.next_page(db)?.map(|jobs| JobPage { jobs }))
            });
        }
        paged(call.readers, move |db| {
            let jobs =
                read::fill_page(std::iter::from_fn(|| ids.pop()).map(|id| read::job(db, id)))?;
            Ok((!jobs.is_empty()).then_some(JobPage { jobs }))
        })
    }

    async fn history(&self, request: Request<HistoryRequest>) -> Answer<Self::HistoryStream> {
        let (call, HistoryRequest { span_ms }) = self.open(request)?;
        let since = call.engine.read(|engine| Ok(engine.now())).await?.saturating_sub(span_ms);
        paged(call.readers, past_pages(since))
    }

    async fn show(&self, request: Request<ShowRequest>) -> Answer<JobDetail> {
        let (call, ShowRequest { id, attempts }) = self.open(request)?;
        let most = attempts.min(MOST_ATTEMPTS);
        let live = move |engine: &mut Engine| Ok(engine.live_state(JobId(id), most as usize + 1));
        let (running, JobDetail { promise, master, .. }) = call.engine.read(live).await?;
        let stored =
            call.readers.read(move |db| read::detail(db, JobId(id), &running, most)).await?;
        let mut detail = JobDetail { promise, master, ..stored };
        if !detail.job.as_ref().is_some_and(|job| call.by.may_manage(&job.user)) {
            withhold(&mut detail);
        }
        Ok(detail.into())
    }

    async fn why(&self, request: Request<WhyRequest>) -> Answer<Explanation> {
        let (call, WhyRequest { id }) = self.open(request)?;
        Ok(call.engine.read(move |engine| engine.why(JobId(id))).await?.into())
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Answer<Self::LogsStream> {
        let (call, request) = self.open(request)?;
        Ok(Response::new(self.outputs.stream(call, request).into()))
    }

    async fn put_file(&self, request: Request<FilePart>) -> Answer<FileState> {
        let (call, part) = self.open(request)?;
        Ok(call.put_file(part).await?.into())
    }

    async fn contact(&self, request: Request<ContactRequest>) -> Answer<MasterContact> {
        let (Call { by, engine, .. }, ContactRequest { id }) = self.open(request)?;
        Ok(engine.read(move |engine| engine.contact(JobId(id), &by)).await?.into())
    }

    async fn drain_nodes(&self, request: Request<DrainRequest>) -> Answer<Empty> {
        let (call, request) = self.open(request)?;
        call.engine.call(move |engine| engine.drain(request, call.by.name())).await?;
        Ok(Empty {}.into())
    }

    async fn list_nodes(&self, request: Request<NodeFilter>) -> Answer<NodeList> {
        let (call, filter) = self.open(request)?;
        Ok(call.nodes(filter).await?.into())
    }
}
