//! Unix sockets in a folder, and the host's in particular.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::net::UnixListener},
    path::{Path, PathBuf},
};

use hyper_util::rt::TokioIo;
use rustix::{
    fs::Mode,
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};

pub const HOST_SOCKET: &str = "host.sock";

/// A stream that nobody reads holds at most its own window. The connection's is so much larger
/// that stalled logs cannot use it up and block the streams beside them.
pub const STREAM_WINDOW: u32 = 1 << 20;
pub const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// The default of 16 KiB costs a system call for each that much of a log.
pub const FRAME: u32 = 256 << 10;

/// A socket's address holds 107 bytes, and a folder's path can be longer than that.
/// The address is good for as long as the returned handle is open.
fn short_address(folder: &Path, name: &str) -> io::Result<(File, PathBuf)> {
    let folder = File::open(folder)?;
    let address = format!("/proc/self/fd/{}/{name}", folder.as_raw_fd());
    Ok((folder, address.into()))
}

/// Listens on a socket that only this user can open, in place of any that was left there.
pub fn listen(folder: &Path, name: &str) -> io::Result<UnixListener> {
    let (_folder, address) = short_address(folder, name)?;
    match std::fs::remove_file(&address) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let socket = rustix::net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    // The file takes its mode from the socket, so it is never open to others, even briefly.
    rustix::fs::fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    rustix::net::bind(&socket, &SocketAddrUnix::new(address)?)?;
    rustix::net::listen(&socket, 4_096)?;
    Ok(socket.into())
}

pub async fn connect(folder: &Path, name: &str) -> io::Result<UnixStream> {
    let (_folder, address) = short_address(folder, name)?;
    UnixStream::connect(address).await
}

/// A channel to the host in `home`. After the host restarts, the next call connects again.
pub async fn dial_host(home: &Path) -> Result<Channel, tonic::transport::Error> {
    let home = home.to_owned();
    let connector = tower::service_fn(move |_| {
        let home = home.clone();
        async move { connect(&home, HOST_SOCKET).await.map(TokioIo::new) }
    });
    Endpoint::from_static("http://heddle")
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_frame_size(FRAME)
        .connect_with_connector(connector)
        .await
}

/// Whether a call failed because the connection did, rather than being answered with an error.
pub fn is_disconnection(status: &tonic::Status) -> bool {
    std::error::Error::source(status).is_some() || status.code() == tonic::Code::Unavailable
}
