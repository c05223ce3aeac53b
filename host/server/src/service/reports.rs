use std::{collections::BTreeMap, time::Duration};

use heddle_core::{Instant, Usage};
use heddle_proto::{
    ClusterOverview, Empty, EventPage, EventsRequest, MetricsText, OverviewRequest, UsageReport,
    UsageRequest, UsageRow, events_request::Start, reports_server::Reports,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status};

use super::{Answer, Call, Services};
use crate::{
    Error,
    engine::{Engine, width_for},
    store::{Db, events, samples, usage},
};

const MARKS: u32 = 100;
const EVENTS_IN_PAGE: u32 = 1_000;
/// On a busy cluster, a follower gets the events of this long together.
const GATHER: Duration = Duration::from_millis(20);

type Pages = mpsc::Sender<Result<EventPage, Status>>;

/// The page that comes before any event.
fn opening(db: &Db, start: Option<Start>) -> Result<EventPage, Error> {
    let (before, newest) = events::bounds(db)?;
    let cursor = match start {
        None => newest,
        Some(Start::AfterId(id)) if id > newest => {
            return Err(Error::Invalid(format!("there is no event {id}; the newest is {newest}")));
        }
        Some(Start::AfterId(id)) => id,
        Some(Start::Since(time)) => events::last_before(db, time)?,
        Some(Start::Newest(count)) => newest.saturating_sub(count.into()).max(before),
    };
    Ok(EventPage { events: Vec::new(), cursor: cursor.max(before), is_after_gap: cursor < before })
}

async fn send_events(call: Call, request: EventsRequest, to: &Pages) -> Result<(), Error> {
    let mut news = call.engine.read(|engine| Ok(engine.news())).await?;
    let mut page = call.readers.read(move |db| opening(db, request.start)).await?;
    let last = *news.borrow();
    loop {
        let cursor = page.cursor;
        let _ = to.send(Ok(std::mem::take(&mut page))).await;
        if cursor >= *news.borrow() && request.follow {
            tokio::time::sleep(GATHER).await;
            // With nothing left to watch, the engine has reloaded. The client will ask again.
            news.wait_for(|newest| *newest > cursor).await.map(drop).map_err(|_| Error::Stopped)?;
        } else if cursor >= last && !request.follow {
            return Ok(());
        }
        let events =
            call.readers.read(move |db| Ok(events::after(db, cursor, EVENTS_IN_PAGE)?)).await?;
        let is_after_gap = events.first().is_some_and(|first| first.id > cursor + 1);
        page = EventPage {
            cursor: events.last().map_or(cursor, |last| last.id),
            is_after_gap,
            events,
        };
    }
}

/// The store has the attempts that have ended, and the engine the rest. One that ended between the
/// two readings would count twice, so the engine waits while the reader takes its snapshot.
async fn usage(call: &Call, since: Instant, until: Instant) -> Result<Vec<Usage>, Error> {
    let snapshot = call.readers.open().await?;
    let both =
        move |engine: &mut Engine| Ok((engine.running_usage(since, until), snapshot.pinned()));
    let (mut all, snapshot) = call.engine.read(both).await?;
    all.extend(snapshot?.read(move |db| Ok(usage::totals(db, since, until)?)).await?);
    Ok(all)
}

#[tonic::async_trait]
impl Reports for Services {
    type EventsStream = ReceiverStream<Result<EventPage, Status>>;

    async fn overview(&self, request: Request<OverviewRequest>) -> Answer<ClusterOverview> {
        let (call, OverviewRequest { span_ms }) = self.open(request)?;
        let too_long = || Error::Invalid("the overview goes back 30 days at most".into());
        let width = width_for(span_ms).ok_or_else(too_long)?;
        let mut overview = call.engine.read(move |engine| Ok(engine.overview(width))).await?;
        let since = overview.now.map_or(0, |now| now.at).saturating_sub(span_ms);
        let add_past = move |db: &Db| {
            let mut past = samples::since(db, width, since)?;
            // The open bucket may have been stored meanwhile.
            past.retain(|stored| overview.samples.iter().all(|open| stored.at < open.at));
            overview.samples.splice(..0, past);
            Ok(ClusterOverview { marks: events::marks(db, since, MARKS)?, ..overview })
        };
        Ok(call.readers.read(add_past).await?.into())
    }

    async fn events(&self, request: Request<EventsRequest>) -> Answer<Self::EventsStream> {
        let ((call, request), (to, pages)) = (self.open(request)?, mpsc::channel(1));
        tokio::spawn(async move {
            tokio::select! {
                result = send_events(call, request, &to) => if let Err(error) = result {
                    let _ = to.send(Err(error.into())).await;
                },
                () = to.closed() => {}
            }
        });
        Ok(Response::new(pages.into()))
    }

    async fn usage(&self, request: Request<UsageRequest>) -> Answer<UsageReport> {
        let (call, UsageRequest { since, until, by_user, by_queue }) = self.open(request)?;
        let now = call.engine.read(|engine| Ok(engine.now())).await?;
        let until = until.unwrap_or(now).min(now);
        if since >= until {
            return Err(Error::Invalid(
                "the period must begin before it ends, and before now".into(),
            )
            .into());
        }
        let (since, end) = (since - since % Usage::PERIOD, until.next_multiple_of(Usage::PERIOD));
        let mut groups = BTreeMap::<_, UsageRow>::new();
        for used in usage(&call, since, end).await? {
            let key =
                (by_user.then(|| used.user.to_string()), by_queue.then(|| used.queue.to_string()));
            let row = groups.entry(key).or_default();
            row.cpu_hours += used.cpu_seconds / 3_600.0;
            row.gpu_hours += used.gpu_seconds / 3_600.0;
            row.memory_gib_hours += used.memory_mib_seconds / 3_600.0 / 1_024.0;
        }
        let mut rows = Vec::from_iter(groups.into_iter().map(|((user, queue), row)| UsageRow {
            user,
            queue,
            ..row
        }));
        rows.sort_by(|a, b| {
            b.gpu_hours.total_cmp(&a.gpu_hours).then(b.cpu_hours.total_cmp(&a.cpu_hours))
        });
        Ok(UsageReport { since, until: end.min(now), rows }.into())
    }

    async fn metrics(&self, _: Request<Empty>) -> Answer<MetricsText> {
        let all =
            |engine: &mut Engine| Ok((engine.overview(0), engine.queues(), engine.policy_status()));
        let (cluster, queues, policy) = self.engine.read(all).await?;
        Ok(MetricsText { open_metrics: self.setup.meters.open_metrics(&cluster, queues, &policy) }
            .into())
    }
}
