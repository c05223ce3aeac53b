use heddle_core::JobId;
use heddle_proto::{
    CancelResponse, Empty, Explanation, JobDetail, JobEnd, JobIds, JobPage, ListRequest, LogChunk,
    LogsRequest, NodeList, ShowRequest, SubmitRequest, SubmitResponse, UpdateRequest, WhyRequest,
    jobs_server::Jobs,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};
use tonic::{Request, Response, Status};

use super::{Answer, Services};
use crate::{
    Error,
    spec::Submission,
    store::{Readers, read},
};

const PAGE: u64 = 1_000;
const MOST_ATTEMPTS: u32 = 100_000;

type Pages = mpsc::Sender<Result<JobPage, Status>>;

fn ids(request: Request<JobIds>) -> Vec<JobId> {
    request.into_inner().ids.into_iter().map(JobId).collect()
}

async fn send_pages(readers: Readers, request: ListRequest, pages: &Pages) -> Result<(), Error> {
    if !request.ids.is_empty() {
        let ids = request.ids.into_iter().map(JobId);
        let jobs = readers.read(|db| ids.map(|id| read::job(db, id)).collect()).await?;
        let _ = pages.send(Ok(JobPage { jobs })).await;
        return Ok(());
    }
    let (mut before, mut left) = (u64::MAX, request.limit.unwrap_or(u64::MAX));
    loop {
        let page = move |db: &_| Ok(read::jobs(db, request.include_ended, before, left.min(PAGE))?);
        let jobs = readers.read(page).await?;
        let Some(last) = jobs.last() else { return Ok(()) };
        (before, left) = (last.id, left - jobs.len() as u64);
        let is_last = (jobs.len() as u64) < PAGE;
        if pages.send(Ok(JobPage { jobs })).await.is_err() || is_last {
            return Ok(());
        }
    }
}

#[tonic::async_trait]
impl Jobs for Services {
    type WaitStream = UnboundedReceiverStream<Result<JobEnd, Status>>;
    type ListStream = ReceiverStream<Result<JobPage, Status>>;
    type LogsStream = ReceiverStream<Result<LogChunk, Status>>;

    async fn submit(&self, request: Request<SubmitRequest>) -> Answer<SubmitResponse> {
        let submission = Submission::new(request.into_inner(), self.caller.clone())?;
        Ok(self.engine.call(move |engine| engine.submit(submission)).await?.into())
    }

    async fn wait(&self, request: Request<JobIds>) -> Answer<Self::WaitStream> {
        let (jobs, (waiter, ends)) = (ids(request), mpsc::unbounded_channel());
        self.engine.read(move |engine| engine.wait(&jobs, &waiter)).await?;
        Ok(Response::new(ends.into()))
    }

    async fn cancel(&self, request: Request<JobIds>) -> Answer<CancelResponse> {
        let (jobs, caller) = (ids(request), self.caller.clone());
        let ended = self.engine.call(move |engine| engine.cancel(&jobs, &caller.user)).await?;
        Ok(CancelResponse { already_ended: ended.into_iter().map(|job| job.0).collect() }.into())
    }

    async fn update(&self, request: Request<UpdateRequest>) -> Answer<Empty> {
        let UpdateRequest { id, priority } = request.into_inner();
        let priority =
            priority.ok_or_else(|| Error::Invalid("there is nothing to change".into()))?;
        self.engine.call(move |engine| engine.set_priority(JobId(id), priority)).await?;
        Ok(Empty {}.into())
    }

    async fn list(&self, request: Request<ListRequest>) -> Answer<Self::ListStream> {
        let (readers, (pages, received)) = (self.readers.clone(), mpsc::channel(1));
        tokio::spawn(async move {
            if let Err(error) = send_pages(readers, request.into_inner(), &pages).await {
                let _ = pages.send(Err(error.into())).await;
            }
        });
        Ok(Response::new(received.into()))
    }

    async fn show(&self, request: Request<ShowRequest>) -> Answer<JobDetail> {
        let ShowRequest { id, attempts } = request.into_inner();
        let detail = move |db: &_| read::detail(db, JobId(id), attempts.min(MOST_ATTEMPTS));
        Ok(self.readers.read(detail).await?.into())
    }

    async fn why(&self, request: Request<WhyRequest>) -> Answer<Explanation> {
        let job = JobId(request.into_inner().id);
        Ok(self.engine.read(move |engine| engine.why(job)).await?.into())
    }

    async fn logs(&self, request: Request<LogsRequest>) -> Answer<Self::LogsStream> {
        Ok(Response::new(self.stream_logs(request.into_inner()).into()))
    }

    async fn list_nodes(&self, _: Request<Empty>) -> Answer<NodeList> {
        let mut nodes = self.engine.read(|engine| Ok(engine.nodes())).await?;
        nodes.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        Ok(NodeList { nodes }.into())
    }
}
