//! A program that the task's owner runs beside it. As the supervisor's child it has the task's limits,
//! and ends with the task.

use std::{
    fs::File,
    io,
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    sync::{Arc, Mutex, OnceLock, mpsc},
    time::Duration,
};

use bytes::Bytes;
use heddle_proto::{Console, Exec, Start, frame::Content};
use rustix::process::{Pid, Signal, kill_process_group};

use super::{
    console::{Input, chunks, in_background, lock, send},
    exec::Streams,
    spawn,
};
use crate::users::as_guest;

/// What it left in the background may keep its terminal open for good.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

pub(super) struct Visitor {
    pub(super) pid: Pid,
    /// As a shell would give it.
    pub(super) status: Arc<OnceLock<i32>>,
}

type Outputs = Vec<(File, fn(Bytes) -> Content)>;

fn open(exec: &Exec) -> io::Result<(Input, Streams, Outputs)> {
    let (input, stdin) = Input::open(exec.terminal)?;
    if let Some(screen) = input.screen()? {
        return Ok((input, Streams::of_terminal(stdin)?, vec![(screen, Content::Data)]));
    }
    let ((out, stdout), (err, stderr)) = (io::pipe()?, io::pipe()?);
    let [out, err] = [out, err].map(|reader| File::from(OwnedFd::from(reader)));
    let streams = Streams {
        stdin: Some(stdin),
        stdout: Some(stdout.into()),
        stderr: Some(stderr.into()),
        is_terminal: false,
    };
    Ok((input, streams, vec![(out, Content::Data), (err, Content::ErrorData)]))
}

impl Visitor {
    /// The error is for the client.
    pub(super) fn admit(task: &Start, exec: Exec, link: &UnixStream) -> Result<Self, String> {
        let cannot = |cause: io::Error| format!("cannot set up its streams: {cause}");
        let (input, streams, outputs) =
            as_guest(task.guest.as_ref(), || open(&exec)).flatten().map_err(cannot)?;
        let mut start = Start { is_visit: true, ..task.clone() };
        let launch = start.launch.get_or_insert_default();
        launch.environment = [&launch.environment[..], &exec.environment].concat().into();
        (launch.argv, launch.console) = (exec.argv, Some(Console { terminal: exec.terminal }));
        let visitor = Self { pid: spawn::start(&start, streams)?.0, status: Arc::default() };
        visitor.attend(link, input, outputs).map_err(cannot)?;
        Ok(visitor)
    }

    fn attend(&self, link: &UnixStream, mut input: Input, outputs: Outputs) -> io::Result<()> {
        send(link, Content::Taken(0))?;
        let (writer, is_terminal) = (Arc::new(Mutex::new(link.try_clone()?)), outputs.len() == 1);
        let (copying, copied) = mpsc::channel::<()>();
        for (output, wrap) in outputs {
            let (writer, copying) = (writer.clone(), copying.clone());
            in_background(move || {
                let _ = chunks(output).try_for_each(|data| send(&lock(&writer), wrap(data)));
                drop(copying);
            })?;
        }
        let (reader, status, pid) = (link.try_clone()?, self.status.clone(), self.pid);
        in_background(move || {
            while input.take_frame(&reader) {}
            if status.get().is_none() {
                let _ = kill_process_group(pid, Signal::HUP);
            }
        })?;
        let status = self.status.clone();
        in_background(move || {
            let status = *status.wait();
            let _ = copied.recv_timeout(if is_terminal { LAST_OUTPUT } else { Duration::MAX });
            let link = lock(&writer);
            let _ = send(&link, Content::Exit(status)).and_then(|()| link.shutdown(Shutdown::Both));
        })
    }
}
