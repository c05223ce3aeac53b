//! Carries a TCP connection over a tunnel. The client's end and the agent's do the same.

use std::io;

use bytes::BytesMut;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
};
use tonic::Streaming;

use crate::{Empty, FRAME_DATA_BYTES, Frame, frame::Content};

/// Either way can end before the other.
pub async fn carry(
    mut stream: TcpStream,
    to: mpsc::Sender<Frame>,
    mut from: Streaming<Frame>,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let (mut reader, mut writer) = stream.split();
    let outward = async {
        let mut buffer = BytesMut::with_capacity(FRAME_DATA_BYTES);
        while reader.read_buf(&mut buffer).await? > 0 {
            to.send(Content::Data(buffer.split().freeze()).into())
                .await
                .map_err(io::Error::other)?;
            buffer.reserve(FRAME_DATA_BYTES);
        }
        to.send(Content::End(Empty {}).into()).await.map_err(io::Error::other)
    };
    let inward = async {
        loop {
            match from.message().await.map_err(io::Error::other)?.and_then(|frame| frame.content) {
                Some(Content::Data(data)) => writer.write_all(&data).await?,
                Some(Content::End(_)) => return writer.shutdown().await,
                _ => return Err(io::ErrorKind::ConnectionReset.into()),
            }
        }
    };
    tokio::try_join!(outward, inward)?;
    // To hang up at once could lose what is still on its way.
    drop(to);
    from.message().await.map(drop).map_err(io::Error::other)
}
