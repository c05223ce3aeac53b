//! The attempts that this node knows, and the supervisors that run them.
//!
//! A slot is reused only after the host has stored its last result, since until then the slot's
//! record is the only lasting proof that the attempt ran.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    io,
    time::Duration,
};

use heddle_proto::{
    Address, CgroupTree, Launch, Opening, Report, SlotRecord, Visit, launch::Output, socket,
    supervisor_order::Order,
};
use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until, timeout},
};

use crate::{
    brake::Brake,
    cgroup,
    folder::{Folder, slots_in},
    machine::millis_since_boot,
    node::Node,
    record,
    slot::{Connection, News, salvage},
    tunnel::Door,
};

const IDLE_LIFE: Duration = Duration::from_secs(60);
const GREETING_PATIENCE: Duration = Duration::from_secs(10);

enum Supervisor {
    Serving(mpsc::UnboundedSender<Order>),
    Retiring,
    /// It has exited, but its record is still needed.
    Gone,
}

enum State {
    /// Tells readers whether its output can be read yet and, by being dropped, of its end.
    Running(watch::Sender<bool>),
    Ended(Box<SlotRecord>),
}

struct Known {
    slot: Option<u32>,
    state: State,
    /// The devices that it holds.
    addresses: Vec<Address>,
}

pub(crate) struct Slots {
    folder: Folder,
    supervisors: BTreeMap<u32, Supervisor>,
    /// Longest idle first.
    idle: VecDeque<(u32, Instant)>,
    attempts: HashMap<u64, Known>,
    /// Where supervisors have made cgroups, which one that is killed leaves behind.
    cgroups: Option<CgroupTree>,
    brake: Brake,
    news: (mpsc::UnboundedSender<News>, mpsc::UnboundedReceiver<News>),
}

impl Slots {
    /// Takes over whatever an earlier agent left.
    pub(crate) async fn recover(folder: Folder) -> io::Result<Self> {
        let mut slots = Self {
            folder: folder.clone(),
            supervisors: BTreeMap::new(),
            idle: VecDeque::new(),
            attempts: HashMap::new(),
            cgroups: None,
            brake: Brake::default(),
            news: mpsc::unbounded_channel(),
        };
        for slot in folder.slots()? {
            let mut greeted = None;
            if let Ok(mut connection) = Connection::open(&folder, slot).await {
                let silence = |_| {
                    io::Error::other(format!(
                        "supervisor {slot} does not answer; resume it or kill it"
                    ))
                };
                let record = timeout(GREETING_PATIENCE, connection.next_record()).await;
                greeted = record.map_err(silence)?.map(|record| (connection, record));
            }
            if let Some((connection, record)) = greeted {
                let running = record.ended.is_none().then_some(record.attempt);
                slots.serve(slot, connection, running);
                slots.track(Some(slot), record, true);
            } else if let Some(record) = salvage(&folder, slot, None).await {
                slots.supervisors.insert(slot, Supervisor::Gone);
                slots.track(Some(slot), record, true);
            } else {
                folder.clear_slot(slot);
            }
        }
        Ok(slots)
    }

    fn serve(&mut self, slot: u32, connection: Connection, attempt: Option<u64>) {
        let (orders, received) = mpsc::unbounded_channel();
        tokio::spawn(connection.serve(self.folder.clone(), attempt, received, self.news.0.clone()));
        self.supervisors.insert(slot, Supervisor::Serving(orders));
    }

    fn track(&mut self, slot: Option<u32>, record: SlotRecord, is_readable: bool) {
        let (attempt, addresses) = (record.attempt, record.addresses.clone());
        let state = match (&record.ended, self.attempts.remove(&attempt).map(|known| known.state)) {
            (Some(_), _) => State::Ended(record.into()),
            (None, Some(State::Running(readers))) => {
                readers.send_replace(is_readable);
                State::Running(readers)
            }
            (None, _) => State::Running(watch::Sender::new(is_readable)),
        };
        self.attempts.insert(attempt, Known { slot, state, addresses });
    }

    /// The attempts that are running, and the ends that the host has not confirmed.
    pub(crate) fn inventory(&mut self) -> (Vec<u64>, Vec<Report>) {
        while let Ok(news) = self.news.1.try_recv() {
            let _ = self.hear(news);
        }
        let (mut running, mut ended) = (Vec::new(), Vec::new());
        for (&attempt, known) in &self.attempts {
            match &known.state {
                State::Running(_) => running.push(attempt),
                State::Ended(record) => ended.extend(report(record)),
            }
        }
        (running, ended)
    }

    pub(crate) fn running(&self) -> impl Iterator<Item = u64> {
        let running = self.attempts.iter().filter(|(_, k)| matches!(k.state, State::Running(_)));
        running.map(|(attempt, _)| *attempt)
    }

    pub(crate) fn watch(&self, attempt: u64) -> Option<watch::Receiver<bool>> {
        match &self.attempts.get(&attempt)?.state {
            State::Running(sender) => Some(sender.subscribe()),
            State::Ended(_) => None,
        }
    }

    pub(crate) fn knows(&self, attempt: u64) -> bool {
        self.attempts.contains_key(&attempt)
    }

    /// Counts the attempt as running before it has a slot. If the agent stops meanwhile, the host
    /// repeats the launch.
    pub(crate) fn expect(&mut self, attempt: u64) {
        self.track(None, SlotRecord { attempt, ..SlotRecord::default() }, false);
    }

    /// Ends an attempt that has no slot. `stopped` says that this was by the host's order.
    pub(crate) fn refuse(&mut self, attempt: u64, cause: String, stopped: bool) {
        self.expect(attempt);
        let mut record = record::not_started(attempt, cause);
        record.ended.iter_mut().for_each(|report| report.stopped = stopped);
        let _ = self.news.0.send(News::Ended(record.into()));
    }

    pub(crate) async fn launch(&mut self, launch: Launch, node: &Node) {
        let (attempt, is_readable) =
            (launch.attempt, !matches!(launch.output, Some(Output::File(_))));
        let guest = node.users.admit(&launch.user).await;
        let taken = |address: &Address| {
            self.attempts.values().any(|known| known.addresses.contains(address))
        };
        let start = match guest.and_then(|guest| node.equip(launch, guest, taken)) {
            Ok(start) => start,
            Err(cause) => return self.refuse(attempt, cause, false),
        };
        self.cgroups.get_or_insert_with(|| node.cgroups.clone());
        let slot = self.free_slot().await;
        let record =
            SlotRecord { attempt, addresses: start.addresses.clone(), ..SlotRecord::default() };
        self.track(slot.as_ref().ok().copied(), record, is_readable);
        match slot {
            Ok(slot) => self.order(slot, Order::Start(start)),
            Err(cause) => {
                let cause = format!("the agent cannot start a supervisor: {cause}");
                let _ = self.news.0.send(News::Dropped(attempt, cause));
            }
        }
    }

    async fn free_slot(&mut self) -> io::Result<u32> {
        while let Some((slot, _)) = self.idle.pop_back() {
            match self.supervisors.get_mut(&slot) {
                Some(Supervisor::Serving(orders)) if !orders.is_closed() => return Ok(slot),
                // It has died, and the news is on its way.
                Some(supervisor) => *supervisor = Supervisor::Retiring,
                None => {}
            }
        }
        let slot = self.supervisors.last_key_value().map_or(0, |(last, _)| last + 1);
        self.folder.clear_slot(slot);
        let connection = Connection::spawn(&self.folder, slot).await?;
        self.serve(slot, connection, None);
        Ok(slot)
    }

    fn order(&self, slot: u32, order: Order) {
        if let Some(Supervisor::Serving(orders)) = self.supervisors.get(&slot) {
            let _ = orders.send(order);
        }
    }

    /// Returns whether the attempt is running in a slot.
    pub(crate) fn tell(&self, attempt: u64, order: Order) -> bool {
        let Some(&Known { slot: Some(slot), state: State::Running(_), .. }) =
            self.attempts.get(&attempt)
        else {
            return false;
        };
        self.order(slot, order);
        true
    }

    /// Has the attempt's supervisor connect to a new socket.
    pub(crate) fn visit(
        &self,
        attempt: u64,
        request: u64,
        opening: Option<Opening>,
    ) -> Result<Door, String> {
        let (folder, socket) = (slots_in(&self.folder.root), format!("visit-{request:x}"));
        let listener = socket::listen(&folder, &socket).and_then(|listener| {
            listener.set_nonblocking(true)?;
            tokio::net::UnixListener::from_std(listener)
        });
        let door = Door(
            listener.map_err(|cause| format!("its node cannot make a socket: {cause}"))?,
            folder.join(&socket),
        );
        self.tell(attempt, Order::Visit(Visit { socket, opening }))
            .then_some(door)
            .ok_or("the task is not running yet".into())
    }

    pub(crate) fn forget(&mut self, attempt: u64) {
        let Some(&Known { slot, state: State::Ended(_), .. }) = self.attempts.get(&attempt) else {
            return;
        };
        self.attempts.remove(&attempt);
        self.folder.progress.remove(attempt);
        match slot.and_then(|slot| Some((slot, self.supervisors.get(&slot)?))) {
            Some((slot, Supervisor::Gone)) => self.release(slot),
            Some((slot, _)) => self.idle.push_back((slot, Instant::now())),
            None => {}
        }
    }

    fn release(&mut self, slot: u32) {
        self.supervisors.remove(&slot);
        self.idle.retain(|(idle, _)| *idle != slot);
        self.folder.clear_slot(slot);
        self.cgroups.iter().for_each(|tree| cgroup::remove(tree, &cgroup::slot_prefix(slot)));
    }

    /// Waits for attempts to end, and retires idle supervisors meanwhile. Safe to cancel.
    ///
    /// If this node failed to start an attempt, it gives the cause. The agent must then leave the
    /// host, so that it takes no more work, and gets that launch again when it is back.
    pub(crate) async fn ended(&mut self) -> Result<Vec<Report>, String> {
        let mut reports = Vec::new();
        while reports.is_empty() {
            let retire_at = self.idle.front().map(|(_, since)| *since + IDLE_LIFE);
            tokio::select! {
                biased;
                Some(news) = self.news.1.recv() => {
                    reports.extend(self.hear(news)?.and_then(|report| self.brake.pass(report)));
                    while let Ok(news) = self.news.1.try_recv() {
                        reports.extend(self.hear(news)?.and_then(|report| self.brake.pass(report)));
                    }
                }
                Some(held) = self.brake.released() => reports = held,
                () = sleep_until(retire_at.unwrap_or_else(Instant::now)), if retire_at.is_some() => {
                    let retired = self.idle.pop_front().map(|(slot, _)| (slot, Supervisor::Retiring));
                    self.supervisors.extend(retired);
                }
            }
        }
        Ok(reports)
    }

    fn hear(&mut self, news: News) -> Result<Option<Report>, String> {
        match news {
            News::Opened(attempt) => {
                if let Some(State::Running(is_readable)) =
                    self.attempts.get(&attempt).map(|k| &k.state)
                {
                    is_readable.send_replace(true);
                }
            }
            News::Ended(record) => {
                let Some(known) = self.attempts.get_mut(&record.attempt) else { return Ok(None) };
                let report = report(&record);
                (known.state, known.addresses) = (State::Ended(record), Vec::new());
                return Ok(report);
            }
            News::Dropped(attempt, cause) => {
                self.attempts.remove(&attempt);
                return Err(cause);
            }
            News::Gone(slot) => {
                if self.attempts.values().any(|known| known.slot == Some(slot)) {
                    self.supervisors.insert(slot, Supervisor::Gone);
                } else {
                    self.release(slot);
                }
            }
        }
        Ok(None)
    }
}

fn report(record: &SlotRecord) -> Option<Report> {
    let age_ms = millis_since_boot().saturating_sub(record.ended_at_ms);
    Some(Report { age_ms, ..record.ended.clone()? })
}
