//! Joins a client's stream to one from the agent of its task.

use std::time::Duration;

use heddle_core::{AskId, JobId};
use heddle_proto::{
    Connect, Empty, Frame, Opening, frame::Content, opening::Purpose, tunnels_server::Tunnels,
};
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Status, Streaming};

use super::{Answer, Call, Services, asked::Asked};
use crate::{
    Error,
    engine::{Engine, Handle},
    spec,
    store::{Db, read},
};

const AGENT_PATIENCE: Duration = Duration::from_secs(30);
const AGENT_RETRY: Duration = Duration::from_millis(200);

pub(super) type Frames = ReceiverStream<Result<Frame, Status>>;
type Sender = mpsc::Sender<Result<Frame, Status>>;
type End = (Streaming<Frame>, Sender);
pub(super) type Requests = Asked<oneshot::Sender<End>>;
/// Asks, each with the position of a task if one is named.
type Targets = Vec<(AskId, Option<u32>)>;

impl Requests {
    pub(super) async fn answer(
        &self,
        from: Option<&str>,
        mut frames: Streaming<Frame>,
    ) -> Result<Frames, Status> {
        let (to_agent, back) = mpsc::channel(2);
        if let Some(Frame { content: Some(Content::Request(number)) }) = frames.message().await?
            && let Some(waiter) = self.claim(number, from)?
        {
            let _ = waiter.send((frames, to_agent));
        }
        Ok(back.into())
    }
}

/// A console's client, for as long as this lasts.
struct Presence(Handle, JobId, u64);

impl Drop for Presence {
    fn drop(&mut self) {
        let &mut Self(_, job, client) = self;
        self.0.send(move |engine| engine.client_left(job, client));
    }
}

fn check(purpose: &Purpose) -> Result<(), Error> {
    match purpose {
        Purpose::Console(_) | Purpose::Port(1..=65_535) => Ok(()),
        Purpose::Port(port) => Err(Error::Invalid(format!("{port} is not a port"))),
        Purpose::Exec(exec) => spec::check_words(&heddle_proto::Command {
            argv: exec.argv.clone(),
            ..Default::default()
        }),
    }
}

fn targets(db: &Db, job: JobId, Opening { stage, task, .. }: &Opening) -> Result<Targets, Error> {
    let stages = (0..)
        .zip(read::outline(db, job)?)
        .filter(|(_, found)| stage.as_ref().is_none_or(|name| *name == found.name));
    let target = |(position, found): (u32, read::StageOutline)| match task {
        Some(task) => Some((AskId::new(job, position), Some(found.position_of(*task)?))),
        None => Some((AskId::new(job, position), None)),
    };
    let targets = Vec::from_iter(stages.filter_map(target));
    if targets.is_empty() {
        Err(Error::Invalid(format!("job {job} has no such task")))
    } else {
        Ok(targets)
    }
}

impl Services {
    /// `None` if the job of a console has ended.
    async fn reach(
        &self,
        call: &Call,
        opening: Opening,
        targets: Targets,
    ) -> Result<Option<End>, Error> {
        let (job, is_console) =
            (JobId(opening.job), matches!(opening.purpose, Some(Purpose::Console(_))));
        loop {
            let targets = targets.clone();
            let find =
                move |engine: &mut Engine| Ok((engine.running_task(&targets), engine.follow(job)));
            let (attempt, node) = match call.engine.read(find).await? {
                (Some(found), _) => found,
                (None, None) if is_console => return Ok(None),
                (None, None) => return Err(Error::Ended(job)),
                (None, Some(mut changes)) if is_console => {
                    let _ = changes.changed().await;
                    continue;
                }
                (None, Some(_)) => return Err(Error::NotRunning(job)),
            };
            let (waiter, end) = oneshot::channel();
            let pending = self.tunnels.open(&node, waiter);
            let (opening, user) = (Some(opening.clone()), call.by.name().into());
            let (connect, name) = (
                Connect { request: pending.number, attempt: attempt.0, opening, user },
                node.clone(),
            );
            let ask = move |engine: &mut Engine| {
                Ok(engine.ask_node(&name, |message| message.connect.push(connect)))
            };
            if call.engine.call(ask).await?
                && let Ok(Ok(end)) = tokio::time::timeout(AGENT_PATIENCE, end).await
            {
                return Ok(Some(end));
            }
            if !is_console {
                return Err(Error::NodeAway(node));
            }
            tokio::time::sleep(AGENT_RETRY).await;
        }
    }

    async fn serve_tunnel(
        &self,
        call: Call,
        mut from_client: Streaming<Frame>,
        to_client: &Sender,
    ) -> Result<(), Status> {
        let first = from_client.message().await?.and_then(|frame| frame.content);
        let Some(Content::Open(opening @ Opening { purpose: Some(_), .. })) = first else {
            return Err(Error::Invalid(
                "the first frame must be an opening, with a purpose".into(),
            )
            .into());
        };
        opening.purpose.iter().try_for_each(check)?;
        let (job, wanted, user) = (JobId(opening.job), opening.clone(), call.by.clone());
        let find = move |db: &Db| match read::owner(db, job)? {
            owner if owner == user.name() => targets(db, job, &wanted),
            owner => Err(Error::Denied(format!("only its owner, {owner}, may enter job {job}"))),
        };
        let targets = call.readers.read(find).await?;
        let presence = matches!(opening.purpose, Some(Purpose::Console(_))).then(|| {
            let client = rand::random();
            call.engine.send(move |engine| engine.client_came(job, client));
            Presence(call.engine.clone(), job, client)
        });
        let Some((mut from_agent, to_agent)) = self.reach(&call, opening, targets).await? else {
            let _ = to_client.send(Ok(Content::End(Empty {}).into())).await;
            return Ok(());
        };
        // Each way goes by itself, so that neither can hold up the other.
        let inward = async {
            while let Some(frame) = from_client.message().await? {
                let _ = to_agent.send(Ok(frame)).await;
            }
            std::future::pending().await
        };
        let outward = async {
            while let Some(frame) =
                from_agent.message().await.map_err(|_| Status::unavailable("its node has gone"))?
            {
                if presence.is_some() && matches!(frame.content, Some(Content::End(_))) {
                    call.engine.call(move |engine| engine.release_client(job)).await?;
                }
                let _ = to_client.send(Ok(frame)).await;
            }
            Ok(())
        };
        tokio::select! {
            result = inward => result,
            result = outward => result,
        }
    }
}

#[tonic::async_trait]
impl Tunnels for Services {
    type OpenStream = Frames;

    async fn open(&self, request: Request<Streaming<Frame>>) -> Answer<Frames> {
        let ((call, frames), (to_client, back), services) =
            (Services::open(self, request)?, mpsc::channel(2), self.clone());
        tokio::spawn(async move {
            tokio::select! {
                result = services.serve_tunnel(call, frames, &to_client) => if let Err(status) = result {
                    let _ = to_client.send(Err(status)).await;
                },
                () = to_client.closed() => {}
            }
        });
        Ok(Response::new(back.into()))
    }
}
