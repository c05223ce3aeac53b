//! The agent's end of a tunnel: to a task's supervisor, or to a port on this node.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use heddle_proto::{Frame, Guest, agents_client::AgentsClient, frame::Content, tunnel::carry};
use prost::Message;
use tokio::{
    io::AsyncWriteExt,
    net::{TcpSocket, TcpStream, UnixListener, UnixStream, lookup_host},
    sync::mpsc,
    time::timeout,
};
use tokio_stream::{StreamExt, wrappers::ReceiverStream};
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};
use tonic::Streaming;

use crate::{link::SideLink, record, users::as_guest};

const PATIENCE: Duration = Duration::from_secs(10);

pub(crate) enum Far {
    Supervisor(UnixStream),
    Port(TcpStream),
}

/// A socket that a supervisor has been told to connect to.
pub(crate) struct Door(pub(crate) UnixListener, pub(crate) PathBuf);

impl Drop for Door {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.1);
    }
}

impl Door {
    pub(crate) async fn answered(self) -> Result<Far, String> {
        let accepted = timeout(PATIENCE, self.0.accept()).await.ok().and_then(Result::ok);
        accepted.map(|(stream, _)| Far::Supervisor(stream)).ok_or("the task is not running".into())
    }
}

/// On loopback, or else at the node's own address. The connection is the user's, to whatever asks whose it is.
pub(crate) async fn dial(port: u16, address: &str, guest: Option<Guest>) -> Result<Far, String> {
    let connect = async |to: SocketAddr| {
        let socket = as_guest(
            guest.as_ref(),
            if to.is_ipv4() { TcpSocket::new_v4 } else { TcpSocket::new_v6 },
        )??;
        timeout(PATIENCE, socket.connect(to)).await?
    };
    let mut result = connect((Ipv4Addr::LOCALHOST, port).into()).await;
    if result.is_err() {
        let own = lookup_host((address, port)).await.into_iter().flatten();
        for other in [(Ipv6Addr::LOCALHOST, port).into()].into_iter().chain(own) {
            if let Ok(stream) = connect(other).await {
                result = Ok(stream);
                break;
            }
        }
    }
    result.map(Far::Port).map_err(|cause: io::Error| {
        format!("nothing answers on port {port} of the task's node: {cause}")
    })
}

pub(crate) async fn serve(
    host: SideLink,
    request: u64,
    far: impl Future<Output = Result<Far, String>>,
) -> Option<()> {
    let (to_host, frames) = mpsc::channel(2);
    to_host.send(Content::Request(request).into()).await.ok()?;
    let answer =
        AgentsClient::new(host.get().await.ok()?).tunnel(ReceiverStream::new(frames)).await;
    let mut from_host = answer.ok()?.into_inner();
    match far.await {
        Ok(Far::Supervisor(stream)) => pass_on(stream, to_host, from_host).await,
        Ok(Far::Port(stream)) => {
            to_host.send(Content::Taken(0).into()).await.ok()?;
            carry(stream, to_host, from_host).await.ok()?;
        }
        Err(cause) => {
            to_host.send(Content::Failure(cause).into()).await.ok()?;
            drop(to_host);
            from_host.message().await.ok()?;
        }
    }
    Some(())
}

/// It is the host that hangs up, once it has had all.
async fn pass_on(
    stream: UnixStream,
    to_host: mpsc::Sender<Frame>,
    mut from_host: Streaming<Frame>,
) {
    let (reader, mut writer) = stream.into_split();
    let outward = async move {
        let mut frames = FramedRead::new(reader, LengthDelimitedCodec::new());
        while let Some(frame) =
            frames.next().await.and_then(|bytes| Frame::decode(bytes.ok()?).ok())
        {
            let _ = to_host.send(frame).await;
        }
        drop(to_host);
        std::future::pending().await
    };
    let inward = async {
        while let Ok(Some(frame)) = from_host.message().await {
            let _ = writer.write_all(&record::frame(&frame)).await;
        }
    };
    tokio::select! {
        () = outward => {}
        () = inward => {}
    }
}
