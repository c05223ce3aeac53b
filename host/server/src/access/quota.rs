//! What each user may ask of the host at once, so that no flood of theirs costs the others.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use heddle_core::Name;
use heddle_proto::{MAX_MESSAGE_BYTES, MAX_REQUEST_BYTES};

use crate::{Error, engine::Lane, store::Share};

/// A user who has been quiet may use up this much of their rate at once.
const BURST: Duration = Duration::from_secs(1);

/// Calls whose answers can be long. Each holds a megabyte or two while it is not read.
const STREAMS: usize = 512;

/// Each is for one user.
#[derive(Debug, Clone, Copy, serde::Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct RequestLimits {
    pub per_second: std::num::NonZeroU32,
    pub at_once: std::num::NonZeroUsize,
}

impl Default for RequestLimits {
    fn default() -> Self {
        Self {
            per_second: const { std::num::NonZero::new(50_000).unwrap() },
            at_once: const { std::num::NonZero::new(4_096).unwrap() },
        }
    }
}

pub(crate) struct Usage {
    pub(crate) lane: Lane,
    pub(crate) reads: Share,
    calls: AtomicUsize,
    streams: AtomicUsize,
    bytes: AtomicUsize,
    /// When the calls so far would have been made, had they come at just the allowed rate.
    caught_up: Mutex<Instant>,
}

pub(crate) struct Quotas {
    limits: RequestLimits,
    users: Mutex<HashMap<Name, Arc<Usage>>>,
}

/// Counts against its user until it is dropped.
pub(crate) struct OpenCall {
    pub(crate) usage: Arc<Usage>,
    bytes: AtomicUsize,
    most_bytes: usize,
    is_stream: bool,
}

impl Quotas {
    pub(crate) fn new(limits: RequestLimits) -> Self {
        Self { limits, users: Mutex::default() }
    }

    pub(crate) fn open(
        &self,
        user: &Name,
        is_admin: bool,
        is_stream: bool,
    ) -> Result<OpenCall, Error> {
        let now = Instant::now();
        let mut users = self.users.lock().unwrap_or_else(PoisonError::into_inner);
        let lane = Lane::of_user(users.len());
        let usage = users.entry(user.clone()).or_insert_with(|| {
            let (reads, calls, streams, bytes) = Default::default();
            Usage { lane, reads, calls, streams, bytes, caught_up: now.into() }.into()
        });
        let RequestLimits { per_second, at_once } = self.limits;
        if usage.calls.load(Relaxed) >= at_once.get() {
            return Err(Error::OverLimit(format!("{user} has {at_once} requests under way")));
        }
        if is_stream && usage.streams.load(Relaxed) >= STREAMS {
            return Err(Error::OverLimit(format!(
                "{user} has opened {STREAMS} logs, listings or tunnels"
            )));
        }
        let mut caught_up = usage.caught_up.lock().unwrap_or_else(PoisonError::into_inner);
        if *caught_up >= now + BURST {
            return Err(Error::OverLimit(format!(
                "{user} has made {per_second} requests in a second"
            )));
        }
        *caught_up = now.max(*caught_up) + Duration::from_secs(1) / per_second.get();
        usage.calls.fetch_add(1, Relaxed);
        usage.streams.fetch_add(is_stream.into(), Relaxed);
        let most_bytes = 2 * if is_admin { MAX_MESSAGE_BYTES } else { MAX_REQUEST_BYTES };
        Ok(OpenCall { usage: usage.clone(), bytes: AtomicUsize::new(0), most_bytes, is_stream })
    }
}

impl OpenCall {
    /// Counts a part of its request.
    pub(crate) fn receive(&self, bytes: usize) -> Result<(), Error> {
        self.bytes.fetch_add(bytes, Relaxed);
        if self.usage.bytes.fetch_add(bytes, Relaxed) + bytes > self.most_bytes {
            return Err(Error::OverLimit(format!(
                "this user has {} MiB of requests under way",
                self.most_bytes >> 20
            )));
        }
        Ok(())
    }
}

impl Drop for OpenCall {
    fn drop(&mut self) {
        self.usage.calls.fetch_sub(1, Relaxed);
        self.usage.streams.fetch_sub(self.is_stream.into(), Relaxed);
        self.usage.bytes.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}
