//! Reads what is committed, without holding up the engine.

use std::sync::{Arc, Mutex};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Db, Location};
use crate::{Error, off_thread};

const CONNECTIONS: usize = 12;
const CONNECTIONS_PER_USER: usize = 3;

/// One user's claim on the connections.
#[derive(Clone)]
pub(crate) struct Share(Arc<Semaphore>);

impl Default for Share {
    fn default() -> Self {
        Self(Semaphore::new(CONNECTIONS_PER_USER).into())
    }
}

struct Pool {
    location: Location,
    idle: Mutex<Vec<Db>>,
    room: Arc<Semaphore>,
}

#[derive(Clone)]
pub(crate) struct Readers {
    pool: Arc<Pool>,
    share: Share,
}

impl Pool {
    fn snapshot(&self) -> Result<Db, Error> {
        // The database may have been restarted since an idle connection was last used.
        while let Some(db) = self.idle.lock().ok().and_then(|mut idle| idle.pop()) {
            if db.begin_snapshot().and_then(|()| db.script("")).is_ok() {
                return Ok(db);
            }
        }
        let db = self.location.reader()?;
        Ok(db.begin_snapshot().map(|()| db)?)
    }
}

impl Readers {
    pub(crate) fn new(location: Location) -> Self {
        let pool =
            Pool { location, idle: Mutex::default(), room: Semaphore::new(CONNECTIONS).into() };
        Self { pool: pool.into(), share: Share::default() }
    }

    pub(crate) fn within(&self, share: Share) -> Self {
        Self { pool: self.pool.clone(), share }
    }

    async fn permits(&self) -> Permits {
        [
            self.share.0.clone().acquire_owned().await.ok(),
            self.pool.room.clone().acquire_owned().await.ok(),
        ]
    }

    /// Runs `query` on one snapshot.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Db) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let (pool, permits) = (self.pool.clone(), self.permits().await);
        off_thread(move || Snapshot::open(pool, permits)?.run(query)).await?
    }

    /// For a caller that chooses the snapshot's moment, with [`Snapshot::pinned`].
    pub(crate) async fn open(&self) -> Result<Snapshot, Error> {
        let (pool, permits) = (self.pool.clone(), self.permits().await);
        off_thread(move || Snapshot::open(pool, permits)).await?
    }
}

type Permits = [Option<OwnedSemaphorePermit>; 2];

/// It shows the store as that is at its first query.
pub(crate) struct Snapshot {
    db: Db,
    pool: Arc<Pool>,
    _permits: Permits,
}

impl Snapshot {
    fn open(pool: Arc<Pool>, _permits: Permits) -> Result<Self, Error> {
        Ok(Self { db: pool.snapshot()?, pool, _permits })
    }

    pub(crate) fn pinned(self) -> Result<Self, Error> {
        self.db.value::<u64>("SELECT epoch FROM host", &[])?;
        Ok(self)
    }

    fn run<T>(self, query: impl FnOnce(&Db) -> Result<T, Error>) -> Result<T, Error> {
        let answer = query(&self.db);
        if !matches!(answer, Err(Error::Store(_))) && self.db.commit().is_ok() {
            self.pool
                .idle
                .lock()
                .into_iter()
                .zip([self.db])
                .for_each(|(mut idle, db)| idle.push(db));
        }
        answer
    }

    pub(crate) async fn read<T: Send + 'static>(
        self,
        query: impl FnOnce(&Db) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        off_thread(move || self.run(query)).await?
    }
}
