//! The agent's side of one supervisor: starting it, talking to it, and clearing up if it dies.

use std::{fs::File, io, os::fd::OwnedFd, process::Stdio};

use heddle_proto::{
    Report, SlotRecord, SupervisorOrder, report::Exit, socket, supervisor_order::Order,
};
use prost::Message;
use tokio::{
    io::AsyncWriteExt,
    net::{
        UnixStream,
        unix::{OwnedReadHalf, OwnedWriteHalf},
    },
    process::Command,
    sync::mpsc,
};
use tokio_stream::StreamExt;
use tokio_util::codec::{FramedRead, LengthDelimitedCodec};

use crate::{
    SUPERVISE_COMMAND, cgroup, container,
    folder::{Folder, record_path, slots_in, socket_name},
    processes::{OWN_PROGRAM, kill_orphans},
    record,
};

pub(crate) enum News {
    /// The attempt has opened its own output file, which until now held something older.
    Opened(u64),
    Ended(Box<SlotRecord>),
    /// The attempt never started, through a fault of this node.
    Dropped(u64, String),
    /// The slot's supervisor has exited, and the end of any attempt that it had is reported.
    Gone(u32),
}

pub(crate) struct Connection {
    slot: u32,
    from: FramedRead<OwnedReadHalf, LengthDelimitedCodec>,
    to: OwnedWriteHalf,
    /// The supervisor's process id, which is also its session's.
    pid: Option<i32>,
}

impl Connection {
    pub(crate) async fn open(folder: &Folder, slot: u32) -> io::Result<Self> {
        let stream: UnixStream =
            socket::connect(&slots_in(&folder.root), &socket_name(slot)).await?;
        let (from, to) = stream.into_split();
        Ok(Self { slot, from: FramedRead::new(from, LengthDelimitedCodec::new()), to, pid: None })
    }

    /// Connects first, so that orders can queue while the supervisor is still starting.
    pub(crate) async fn spawn(folder: &Folder, slot: u32) -> io::Result<Self> {
        let listener = socket::listen(&slots_in(&folder.root), &socket_name(slot))?;
        let mut connection = Self::open(folder, slot).await?;
        let child = Command::new(OWN_PROGRAM)
            .arg0("heddle")
            .env_clear()
            .current_dir("/")
            .arg(SUPERVISE_COMMAND)
            .arg(&folder.root)
            .arg(slot.to_string())
            .stdin(OwnedFd::from(listener))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        connection.pid = child.id().map(|pid| pid as i32);
        Ok(connection)
    }

    /// `None` once the supervisor is gone.
    pub(crate) async fn next_record(&mut self) -> Option<SlotRecord> {
        SlotRecord::decode(self.from.next().await?.ok()?).ok()
    }

    /// Passes orders and results on. Dropping the orders' sender retires an idle supervisor.
    pub(crate) async fn serve(
        mut self,
        folder: Folder,
        mut attempt: Option<u64>,
        mut orders: mpsc::UnboundedReceiver<Order>,
        news: mpsc::UnboundedSender<News>,
    ) {
        let mut is_retiring = false;
        loop {
            tokio::select! {
                order = orders.recv(), if !is_retiring => {
                    if let Some(Order::Start(start)) = &order {
                        attempt = start.launch.as_ref().map(|launch| launch.attempt);
                    }
                    is_retiring = order.is_none();
                    // A failure to write shows as the end of the stream.
                    let _ = match order {
                        None => self.to.shutdown().await,
                        order => self.to.write_all(&record::frame(&SupervisorOrder { order })).await,
                    };
                }
                record = self.next_record() => match record {
                    Some(record) if record.ended.is_some() => {
                        attempt = None;
                        let _ = news.send(News::Ended(record.into()));
                    }
                    Some(record) => _ = news.send(News::Opened(record.attempt)),
                    None => break,
                },
            }
        }
        // A launch can still be waiting its turn, and it needs an answer too.
        orders.close();
        while let Ok(order) = orders.try_recv() {
            if let Order::Start(start) = order {
                attempt = start.launch.map(|launch| launch.attempt);
            }
        }
        if let Some(attempt) = attempt {
            let found =
                salvage(&folder, self.slot, self.pid).await.filter(|r| r.attempt == attempt);
            let dropped =
                || News::Dropped(attempt, "a supervisor could not record a launch".into());
            let _ = news.send(found.map_or_else(dropped, |record| News::Ended(record.into())));
        }
        let _ = news.send(News::Gone(self.slot));
    }
}

/// What the record of a supervisor that has exited says. If it died with its task unfinished, the
/// task is killed first, so that its resources are really free when its end is reported.
pub(crate) async fn salvage(
    folder: &Folder,
    slot: u32,
    session: Option<i32>,
) -> Option<SlotRecord> {
    let mut file = File::open(record_path(&folder.root, slot)).ok()?;
    let found: SlotRecord = record::read_frame(&mut file).ok()?;
    if found.ended.is_some() {
        return Some(found);
    }
    let tag = folder.tag(found.attempt);
    let limit_reached =
        found.kills.as_ref().filter(|kills| cgroup::has_risen(kills)).map(|k| k.limit_mib);
    let sweep = move || {
        kill_orphans(|found| found == tag, session);
        found.place.iter().for_each(container::remove_orphan);
    };
    tokio::task::spawn_blocking(sweep).await.ok()?;
    let lost = || Exit::Lost("its supervisor died, or its node restarted".into());
    let exit = Some(limit_reached.map_or_else(lost, Exit::OutOfMemory));
    Some(record::ended(Report {
        attempt: found.attempt,
        exit,
        peak_memory_mib: limit_reached,
        ..Report::default()
    }))
}
