//! Makes a process, by `vfork`. `Command` makes two system calls for each signal that exists, which is a
//! twelfth of a short task's cost.

use std::{
    collections::BTreeMap,
    ffi::{CString, c_char, c_int, c_void},
    fs::{self, File},
    io::{self, PipeWriter, Read},
    mem::MaybeUninit,
    os::fd::OwnedFd,
    ptr,
    sync::OnceLock,
};

use rustix::{
    process::{Pid, WaitOptions, chdir, ioctl_tiocsctty, setpgid, setsid, waitpid},
    stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stdin},
};

use crate::users::stay_guest;

/// There is room for a signal's handler too. The elements give it the alignment that a stack needs.
type Stack = [u128; 4_096];

static NOWHERE: OnceLock<OwnedFd> = OnceLock::new();

/// Call first, before any handler is set. Whatever the agent was started with must not reach a task:
/// its open files may be private, and a signal that is ignored cannot be trapped by a script.
#[expect(unsafe_code, reason = "these have no safe form")]
pub(super) fn prepare() -> io::Result<()> {
    let nowhere = File::options().read(true).write(true).open("/dev/null")?;
    NOWHERE.get_or_init(|| nowhere.into());
    let open = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    // SAFETY: None of these calls closes anything or sets a handler, and `none` is a valid set.
    unsafe {
        open.filter(|&file: &c_int| file > 2)
            .for_each(|file| _ = libc::fcntl(file, libc::F_SETFD, libc::FD_CLOEXEC));
        for signal in (1..=libc::SIGRTMAX()).filter(|&signal| signal != libc::SIGPIPE) {
            libc::signal(signal, libc::SIG_DFL);
        }
        let mut none = MaybeUninit::uninit();
        libc::sigemptyset(none.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
    }
    Ok(())
}

/// `None` is /dev/null.
pub(super) struct Streams {
    pub(super) stdin: Option<OwnedFd>,
    pub(super) stdout: Option<OwnedFd>,
    pub(super) stderr: Option<OwnedFd>,
    pub(super) is_terminal: bool,
}

impl Streams {
    pub(super) fn of_terminal(terminal: OwnedFd) -> io::Result<Self> {
        let (stdin, stdout) = (Some(terminal.try_clone()?), Some(terminal.try_clone()?));
        Ok(Self { stdin, stdout, stderr: Some(terminal), is_terminal: true })
    }
}

pub(super) struct Program<'a> {
    pub(super) path: &'a [u8],
    pub(super) argv: Vec<&'a [u8]>,
    pub(super) environment: BTreeMap<&'a [u8], &'a [u8]>,
    pub(super) cwd: &'a [u8],
    /// It is being started within `as_guest`.
    pub(super) is_guest: bool,
}

/// All that the child needs, since it shares this process's memory and so must not allocate.
struct Child<'a> {
    path: CString,
    argv: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    cwd: CString,
    streams: [&'a OwnedFd; 3],
    is_terminal: bool,
    /// A guest must not share root's memory for even a moment. It gets a copy, and reports a failure here.
    guests_pipe: Option<PipeWriter>,
    failure: c_int,
}

#[expect(unsafe_code, reason = "no well-kept library offers `vfork`")]
impl Child<'_> {
    fn replace_self(&self) -> io::Result<!> {
        let [input, output, errors] = self.streams;
        dup2_stdin(input)?;
        dup2_stdout(output)?;
        dup2_stderr(errors)?;
        // A group of its own, since a script's `kill 0` must not reach the supervisor.
        match self.is_terminal {
            true => setsid().and_then(|_| ioctl_tiocsctty(stdin())),
            false => setpgid(None, None),
        }?;
        if self.guests_pipe.is_some() {
            stay_guest()?;
        }
        chdir(&*self.cwd)?;
        // SAFETY: Both lists end in a null, and their strings outlive the call.
        unsafe {
            // Rust ignores this signal, and `execve` resets only those that have handlers.
            libc::signal(libc::SIGPIPE, libc::SIG_DFL);
            libc::execve(self.path.as_ptr(), self.argv.as_ptr(), self.environment.as_ptr());
        }
        Err(io::Error::last_os_error())
    }

    extern "C" fn begin(own: *mut c_void) -> c_int {
        // SAFETY: It is the value that `spawn` lent, and that thread is suspended.
        let own = unsafe { &mut *own.cast::<Self>() };
        let Err(cause) = own.replace_self();
        own.failure = cause.raw_os_error().unwrap_or(libc::EINVAL);
        own.guests_pipe.as_ref().map(|pipe| rustix::io::write(pipe, &own.failure.to_ne_bytes()));
        127
    }

    fn spawn(mut self, is_guest: bool) -> io::Result<Pid> {
        let report;
        (report, self.guests_pipe) = is_guest.then(io::pipe).transpose()?.unzip();
        let mut stack = MaybeUninit::<Stack>::uninit();
        let flags = libc::CLONE_VFORK | libc::SIGCHLD | if is_guest { 0 } else { libc::CLONE_VM };
        // SAFETY: This thread sleeps until the child has called `execve` or exited, and until then the
        // child only makes system calls, on a stack of its own. A signal's handler only writes to a socket.
        let pid = unsafe {
            libc::clone(
                Self::begin,
                stack.as_mut_ptr().add(1).cast(),
                flags,
                (&raw mut self).cast(),
            )
        };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)?;
        let mut failure = self.failure.to_ne_bytes();
        self.guests_pipe = None;
        // Nothing comes if it has started.
        report.map(|mut report| report.read_exact(&mut failure));
        let failure @ 1.. = c_int::from_ne_bytes(failure) else { return Ok(pid) };
        rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?;
        Err(io::Error::from_raw_os_error(failure))
    }
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect()
}

impl Program<'_> {
    pub(super) fn spawn(&self, streams: &Streams) -> io::Result<Pid> {
        let argv = self.argv.iter().copied().map(CString::new).collect::<Result<Vec<_>, _>>()?;
        let entries = self
            .environment
            .iter()
            .map(|(key, value)| CString::new([key, &b"="[..], value].concat()));
        let environment = entries.collect::<Result<Vec<_>, _>>()?;
        let nowhere = NOWHERE.get().ok_or(io::ErrorKind::NotFound)?;
        let child = Child {
            path: CString::new(self.path)?,
            argv: pointers(&argv),
            environment: pointers(&environment),
            cwd: CString::new(self.cwd)?,
            streams: [&streams.stdin, &streams.stdout, &streams.stderr]
                .map(|own| own.as_ref().unwrap_or(nowhere)),
            is_terminal: streams.is_terminal,
            guests_pipe: None,
            failure: 0,
        };
        child.spawn(self.is_guest)
    }
}
