//! Makes a process, by `vfork`. `Command` would copy the supervisor's memory for a guest or a terminal,
//! and otherwise makes two system calls for each signal that exists: a twelfth of a short task's cost.

use std::{
    collections::BTreeMap,
    ffi::{CString, c_char, c_int, c_void},
    fs::File,
    io,
    mem::MaybeUninit,
    os::fd::OwnedFd,
    ptr,
    sync::LazyLock,
};

use rustix::{
    process::{Pid, WaitOptions, chdir, ioctl_tiocsctty, setpgid, setsid, waitpid},
    stdio::{dup2_stderr, dup2_stdin, dup2_stdout, stdin},
};

use crate::users::stay_guest;

/// There is room for a signal's handler too. The elements give it the alignment that a stack needs.
type Stack = [u128; 4_096];

static NOWHERE: LazyLock<io::Result<OwnedFd>> =
    LazyLock::new(|| Ok(File::options().read(true).write(true).open("/dev/null")?.into()));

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
    is_guest: bool,
    failure: Option<io::Error>,
}

#[expect(unsafe_code, reason = "no library has a `vfork` that can change user")]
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
        if self.is_guest {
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
        own.failure = Some(cause);
        127
    }

    fn spawn(mut self) -> io::Result<Pid> {
        let mut stack = MaybeUninit::<Stack>::uninit();
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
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
        let Some(cause) = self.failure else { return Ok(pid) };
        rustix::io::retry_on_intr(|| waitpid(Some(pid), WaitOptions::empty()))?;
        Err(cause)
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
        let nowhere =
            NOWHERE.as_ref().map_err(|cause| io::Error::other(format!("/dev/null: {cause}")))?;
        let child = Child {
            path: CString::new(self.path)?,
            argv: pointers(&argv),
            environment: pointers(&environment),
            cwd: CString::new(self.cwd)?,
            streams: [&streams.stdin, &streams.stdout, &streams.stderr]
                .map(|own| own.as_ref().unwrap_or(nowhere)),
            is_terminal: streams.is_terminal,
            is_guest: self.is_guest,
            failure: None,
        };
        child.spawn()
    }
}
