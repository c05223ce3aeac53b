//! Starts a task's first process, or says in plain words why that failed.

use std::{
    ffi::OsStr,
    fs::{self, File, OpenOptions},
    io::{self, Write},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::{
            ffi::OsStrExt,
            fs::{FileExt, OpenOptionsExt},
            net::UnixStream,
            process::CommandExt,
        },
    },
    path::Path,
    process::{Command, Stdio},
};

use heddle_proto::{Launch, OutputFile, Start, program, variables};
use rustix::{
    fs::{Mode, OFlags},
    io::{Errno, FdFlags},
    process::{Pid, ioctl_tiocsctty, setsid},
};

use crate::{
    CONTAIN_COMMAND,
    processes::{TAG, own_program},
    record,
    users::{as_guest, stay_guest},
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

pub(super) struct Streams {
    pub(super) stdin: Stdio,
    pub(super) stdout: Stdio,
    pub(super) stderr: Stdio,
    pub(super) is_terminal: bool,
}

impl Streams {
    pub(super) fn of_terminal(terminal: OwnedFd) -> io::Result<Self> {
        let (stdin, stdout) = (terminal.try_clone()?.into(), terminal.try_clone()?.into());
        Ok(Self { stdin, stdout, stderr: terminal.into(), is_terminal: true })
    }

    /// In a group of its own, since a script's `kill 0` must not reach the supervisor.
    fn spawn(self, command: &mut Command) -> io::Result<Pid> {
        let take_terminal = || Ok(setsid().and_then(|_| ioctl_tiocsctty(rustix::stdio::stdin()))?);
        if self.is_terminal {
            #[expect(unsafe_code, reason = "`Command` cannot give a process its terminal")]
            // SAFETY: It only makes system calls.
            unsafe {
                command.pre_exec(take_terminal);
            }
        } else {
            command.process_group(0);
        }
        let child = command.stdin(self.stdin).stdout(self.stdout).stderr(self.stderr).spawn()?;
        Ok(Pid::from_child(&child))
    }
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
    let mut argv = launch.argv.iter().map(|word| OsStr::from_bytes(word));
    let name = Path::new(argv.next().ok_or("its command is empty")?);
    // Giving `Command` a full path keeps it on the fast `posix_spawn`.
    let program = program::find(name, path(&launch.cwd), &launch.environment)
        .ok_or_else(|| format!("the program {} is not in its PATH on this node", name.display()))?;
    let environment = variables(&launch.environment);
    let mut command = Command::new(&program);
    if is_guest {
        #[expect(unsafe_code, reason = "`Command::uid` would drop the user's groups")]
        // SAFETY: It only makes system calls.
        unsafe {
            command.pre_exec(stay_guest);
        }
    }
    command
        .arg0(name)
        .args(argv)
        .current_dir(path(&launch.cwd))
        .env_clear()
        .envs(environment.map(|(key, value)| (OsStr::from_bytes(key), OsStr::from_bytes(value))));
    streams.spawn(&mut command).map_err(|cause| {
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
    let tag = variables(&launch.environment).filter(|(key, _)| *key == TAG.as_bytes()).last();
    let mut keeper = own_program(CONTAIN_COMMAND);
    keeper
        .arg(theirs.as_raw_fd().to_string())
        .envs(tag.map(|(_, value)| (TAG, OsStr::from_bytes(value))));
    let pid = streams.spawn(&mut keeper)?;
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
