//! Streams to a running task. `tunnel.proto` says what passes over them.

use heddle_proto::{Frame, Opening, frame::Content, tunnels_client::TunnelsClient};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Status, Streaming};

use crate::{Client, Error};

pub struct Tunnel {
    pub to: mpsc::Sender<Frame>,
    pub from: Streaming<Frame>,
    /// How much input the task has had already.
    pub taken: u64,
}

impl Client {
    /// `None` for the console of a job that has ended.
    pub async fn tunnel(&self, opening: Opening) -> Result<Option<Tunnel>, Error> {
        let (to, frames) = mpsc::channel(2);
        let _ = to.send(Content::Open(opening).into()).await;
        let mut from = TunnelsClient::new(self.link.clone())
            .open(ReceiverStream::new(frames))
            .await?
            .into_inner();
        match from.message().await?.and_then(|frame| frame.content) {
            Some(Content::Taken(taken)) => Ok(Some(Tunnel { to, from, taken })),
            Some(Content::End(_)) => Ok(None),
            Some(Content::Failure(cause)) => Err(Error::Node(cause)),
            _ => Err(Status::unavailable("the task's node hung up").into()),
        }
    }
}
