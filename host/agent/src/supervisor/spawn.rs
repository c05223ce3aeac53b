//! Starts a task's first process, or says in plain words why that failed.

use std::{
    ffi::OsStr,
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, OpenOptionsExt},
            net::UnixStream,
        },
    },
    path::Path,
};

use heddle_proto::{Launch, OutputFile, Start, program, variables};
use rustix::{
    fs::{Mode, OFlags},
    io::{Errno, FdFlags},
    process::Pid,
};

use super::exec::{Program, Streams};
use crate::{
    CONTAIN_COMMAND,
    processes::{OWN_PROGRAM, TAG},
    record,
    users::as_guest,
};

fn path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Applies what the task's files, its output file included, are created with.
pub(super) fn prepare(launch: &Launch) -> Result<(), String> {
    rustix::process::umask(Mode::from_bits_truncate(launch.umask.unwrap_or(0o077)));
    let cwd = path(&launch.cwd);
    // The dot makes this need the right to enter it.
    match fs::metadata(cwd.join(".")) {
        Ok(_) => Ok(()),
        Err(cause) if cause.kind() == io::ErrorKind::NotADirectory => {
            Err(format!("its folder, {}, is not a folder on this node", cwd.display()))
        }
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            Err(format!("its user may not enter its folder, {}, on this node", cwd.display()))
        }
        Err(cause) => Err(format!("its folder, {}, is not on this node: {cause}", cwd.display())),
    }
}

pub(super) fn open_output(output: &OutputFile) -> Result<File, String> {
    let path = path(&output.path);
    let open = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        // A named pipe with no reader must fail, and not hang the supervisor.
        let mut flags = OFlags::NONBLOCK | OFlags::NOCTTY;
        flags.set(OFlags::TRUNC, output.truncate);
        let mut options = OpenOptions::new();
        let file =
            options.create(true).append(true).custom_flags(flags.bits() as i32).open(path)?;
        rustix::fs::fcntl_setfl(&file, OFlags::APPEND)?;
        Ok(file)
    };
    open().map_err(|cause: io::Error| format!("cannot write to {}: {cause}", path.display()))
}

pub(super) fn no_switch(cause: io::Error) -> String {
    format!("its node cannot act as its user: {cause}")
}

/// For a container, it starts the keeper, and gives the socket that its report comes on.
pub(super) fn start(start: &Start, streams: Streams) -> Result<(Pid, Option<UnixStream>), String> {
    let (launch, guest) =
        (start.launch.as_ref().ok_or("there is no launch")?, start.guest.as_ref());
    if start.place.is_none() {
        return Ok((
            as_guest(guest, || spawn(launch, guest.is_some(), streams)).map_err(no_switch)??,
            None,
        ));
    }
    let keeper = spawn_keeper(start, launch, streams);
    keeper
        .map(|(pid, socket)| (pid, Some(socket)))
        .map_err(|cause| format!("cannot start its keeper: {cause}"))
}

/// For a guest, call this as them.
fn spawn(launch: &Launch, is_guest: bool, streams: Streams) -> Result<Pid, String> {
    let name = path(launch.argv.first().ok_or("its command is empty")?);
    let program = program::find(name, path(&launch.cwd), &launch.environment)
        .ok_or_else(|| format!("the program {} is not in its PATH on this node", name.display()))?;
    let found = Program {
        path: program.as_os_str().as_bytes(),
        argv: launch.argv.iter().map(|word| &word[..]).collect(),
        environment: variables(&launch.environment).collect(),
        cwd: &launch.cwd,
        is_guest,
    };
    found.spawn(&streams).map_err(|cause| {
        let hint = match Errno::from_io_error(&cause) {
            Some(Errno::NOEXEC) => "; a script must begin with a line such as #!/bin/sh",
            Some(Errno::NOENT) if program.exists() => {
                "; the interpreter on its #! line is missing, or the line has a Windows ending"
            }
            _ => "",
        };
        format!("cannot run {}: {cause}{hint}", name.display())
    })
}

fn spawn_keeper(start: &Start, launch: &Launch, streams: Streams) -> io::Result<(Pid, UnixStream)> {
    let (mut ours, theirs) = UnixStream::pair()?;
    // Only this thread spawns, so no other child can inherit it.
    rustix::io::fcntl_setfd(&theirs, FdFlags::empty())?;
    let channel = theirs.as_raw_fd().to_string();
    let keeper = Program {
        path: OWN_PROGRAM.as_bytes(),
        argv: vec![b"heddle", CONTAIN_COMMAND.as_bytes(), channel.as_bytes()],
        environment: variables(&launch.environment)
            .filter(|(key, _)| *key == TAG.as_bytes())
            .collect(),
        cwd: b"/",
        is_guest: false,
    };
    let pid = keeper.spawn(&streams)?;
    drop(theirs);
    // If it has died already, it is collected like any other.
    let _ = ours.write_all(&record::frame(start));
    Ok((pid, ours))
}

/// This process's `oom_score_adj`, and what that was at first.
pub(super) struct KillRank(Option<(File, i16)>);

impl KillRank {
    pub(super) fn open() -> Self {
        let path = "/proc/self/oom_score_adj";
        let own = fs::read_to_string(path).ok().and_then(|text| text.trim().parse().ok());
        Self(File::options().write(true).open(path).ok().zip(own))
    }

    /// A child inherits it, so this takes it on for just as long as it spawns.
    pub(super) fn passing_on<T>(&self, rank: Option<i16>, spawn: impl FnOnce() -> T) -> T {
        let Some(((file, own), rank)) = self.0.as_ref().zip(rank) else { return spawn() };
        let set = |rank: i16| _ = file.write_at(rank.to_string().as_bytes(), 0);
        set(rank.max(*own));
        let spawned = spawn();
        set(*own);
        spawned
    }
}
