//! Interrupts running policies every few milliseconds, so that their CPU time can be checked.
//! The thread sleeps while no policy runs.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::{self, Thread},
    time::Duration,
};

const TICK: Duration = Duration::from_millis(10);

#[derive(Default)]
struct Activity {
    running: AtomicUsize,
    /// A call began since the last tick. Staying awake then saves waking up for each round.
    recent: AtomicBool,
    parked: AtomicBool,
}

pub(crate) struct Ticker {
    activity: Option<Arc<Activity>>,
    thread: Thread,
}

impl Ticker {
    pub(crate) fn start(engine: wasmtime::Engine) -> std::io::Result<Self> {
        let activity = Arc::<Activity>::default();
        let watched = Arc::downgrade(&activity);
        let builder = thread::Builder::new().name("policy-ticker".into());
        let thread = builder.spawn(move || tick(&engine, &watched))?.thread().clone();
        Ok(Self { activity: Some(activity), thread })
    }

    pub(crate) fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        let Some(activity) = &self.activity else { return call() };
        activity.running.fetch_add(1, SeqCst);
        activity.recent.store(true, SeqCst);
        if activity.parked.load(SeqCst) {
            self.thread.unpark();
        }
        let result = call();
        activity.running.fetch_sub(1, SeqCst);
        result
    }
}

impl Drop for Ticker {
    fn drop(&mut self) {
        // The thread must find the activity gone when it wakes.
        self.activity = None;
        self.thread.unpark();
    }
}

fn tick(engine: &wasmtime::Engine, watched: &Weak<Activity>) {
    while let Some(activity) = watched.upgrade() {
        // Announce the sleep before looking, so that a call that begins now is sure to wake us.
        activity.parked.store(true, SeqCst);
        if activity.recent.swap(false, SeqCst) || activity.running.load(SeqCst) > 0 {
            activity.parked.store(false, SeqCst);
            thread::sleep(TICK);
            engine.increment_epoch();
        } else {
            drop(activity);
            thread::park();
        }
    }
}
