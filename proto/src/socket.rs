//! Unix sockets in a folder, and the host's in particular.

use std::{
    io,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::net::UnixListener,
    },
    path::{Path, PathBuf},
};

use rustix::{
    fs::{Mode, OFlags},
    net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};
use tokio::net::UnixStream;

pub const HOST_SOCKET: &str = "host.sock";

/// A stream that nobody reads holds at most its own window. The connection's is larger than all the
/// streams that one user may have.
pub const STREAM_WINDOW: u32 = 1 << 20;
pub const CONNECTION_WINDOW: u32 = (1 << 31) - 1;
/// The default of 16 KiB costs a system call for each that much of a log.
pub const FRAME: u32 = 256 << 10;

/// A socket's address holds 107 bytes, and a folder's path can be longer than that.
/// The address is good for as long as the returned handle is open.
fn short_address(folder: &Path, name: &str) -> io::Result<(OwnedFd, PathBuf)> {
    let folder = rustix::fs::open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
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

pub fn connect_blocking(folder: &Path, name: &str) -> io::Result<std::os::unix::net::UnixStream> {
    let (_folder, address) = short_address(folder, name)?;
    std::os::unix::net::UnixStream::connect(address)
}
