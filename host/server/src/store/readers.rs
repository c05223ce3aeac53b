//! Reads what is committed, without holding up the engine.

use std::sync::{Arc, Mutex};

use tokio::sync::Semaphore;

use super::{Db, Location};
use crate::Error;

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

    /// Runs `query` on one snapshot.
    pub(crate) async fn read<T: Send + 'static>(
        &self,
        query: impl FnOnce(&Db) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let pool = self.pool.clone();
        let permits =
            (self.share.0.clone().acquire_owned().await, pool.room.clone().acquire_owned().await);
        let run = move || {
            let (db, _permits) = (pool.snapshot()?, permits);
            let answer = query(&db);
            if !matches!(answer, Err(Error::Store(_))) && db.commit().is_ok() {
                pool.idle.lock().into_iter().zip([db]).for_each(|(mut idle, db)| idle.push(db));
            }
            answer
        };
        tokio::task::spawn_blocking(run).await.map_err(|_| Error::Stopped)?
    }
}
