//! Finds the jobs that pass a filter, newest first.

use std::collections::BTreeMap;

use heddle_core::{JobId, ROOT_QUEUE, SpecError, limits};
use heddle_proto::{Job, JobFilter, JobState};

use super::{
    Sieve,
    db::{Db, Result, Row, params},
    read::{self, LAST_ID},
    sieve::{BLOCK, Needs},
    value::Json,
};
use crate::Error;

/// One page looks at no more than this, so that a search holds no snapshot for long.
const ROWS_FOR_A_PAGE: u64 = 50_000;
const FAR: u64 = 64 * BLOCK;

/// Letter by letter, since a whole word's case can depend on where it ends.
pub(super) fn folded(text: &str) -> String {
    text.chars().flat_map(char::to_lowercase).collect()
}

/// What a filter looks at.
pub(super) struct Entry {
    pub(super) id: u64,
    pub(super) name: String,
    pub(super) user: String,
    pub(super) queue: String,
    labels: BTreeMap<String, String>,
    /// `None` until it has ended.
    pub(super) outcome: Option<JobState>,
}

impl Entry {
    fn read(row: &Row<'_>) -> Result<Self> {
        let (ended, verdict): (Option<u64>, Option<Json<_>>) = (row.at(5)?, row.at(6)?);
        Ok(Self {
            id: row.at(0)?,
            name: row.at(1)?,
            user: row.at(2)?,
            queue: row.at(3)?,
            labels: row.at::<Json<_>>(4)?.0,
            outcome: ended.map(|_| read::outcome(verdict.map(|Json(verdict)| verdict)).0),
        })
    }

    /// What a search looks in.
    pub(super) fn text(&self) -> String {
        let mut text = [&*self.name, &self.user].join("\n");
        self.labels.iter().for_each(|(key, value)| text.extend(["\n", key, "=", value]));
        folded(&text)
    }

    /// Its own and those above it, but for the root.
    pub(super) fn queues(&self) -> impl Iterator<Item = &str> {
        self.queue.match_indices('.').map(|(end, _)| &self.queue[..end]).chain([&*self.queue])
    }
}

/// Which jobs can pass at all. Each has an index.
#[derive(Clone, Copy)]
pub(super) enum Scope {
    Begun,
    Live,
    All,
}

/// Rules out many jobs before they are read. An empty text rules out none.
#[derive(Default)]
pub(super) struct Coarse<'a> {
    user: &'a str,
    queue_prefix: &'a str,
    has_ended: bool,
}

/// Looks at as many as a block has. Gives the lowest id among those, and the ones that may pass, newest first.
pub(super) fn entries(
    db: &Db,
    scope: Scope,
    before: u64,
    only: &Coarse<'_>,
) -> Result<(Option<u64>, Vec<Entry>)> {
    macro_rules! select {
        ($scope:literal) => {
            [
                concat!("SELECT min(id) FROM (SELECT id FROM jobs WHERE ", $scope, " id < ? ORDER BY id DESC LIMIT ?) AS block"),
                concat!(
                    "SELECT id, name, owner, queue, labels, ended, verdict FROM jobs WHERE ",
                    $scope,
                    " id >= ?1 AND id < ?2 AND (?3 = '' OR owner = ?3) AND substr(queue, 1, length(?4)) = ?4
                    AND coalesce(ended, 0) >= ?5 ORDER BY id DESC"
                ),
            ]
        };
    }
    let [bound, rows] = match scope {
        Scope::Begun => select!("ended IS NULL AND started IS NOT NULL AND"),
        Scope::Live => select!("ended IS NULL AND"),
        Scope::All => select!(""),
    };
    let lowest: Option<u64> = db.value(bound, params![before, BLOCK])?;
    let values = params![
        lowest.unwrap_or(before),
        before,
        only.user,
        only.queue_prefix,
        u64::from(only.has_ended)
    ];
    Ok((lowest, db.all(rows, values, Entry::read)?))
}

pub(crate) struct Listing {
    /// Its search is in lower case.
    filter: JobFilter,
    scope: Scope,
    sieve: Sieve,
    needs: Needs,
    /// All from this id up have been looked at.
    before: u64,
    left: u64,
}

impl Listing {
    pub(crate) fn new(request: heddle_proto::ListRequest, sieve: Sieve) -> Result<Self, Error> {
        let mut filter = request.filter.unwrap_or_default();
        SpecError::count("length of the search", filter.search.len(), 0, limits::TEXT)?;
        SpecError::count("states to list", filter.states.len(), 0, limits::ENTRIES)?;
        filter.search = folded(&filter.search);
        filter.queue = filter.queue.filter(|queue| queue != ROOT_QUEUE);
        let scope = match &filter.states[..] {
            [] if request.include_ended => Scope::All,
            [_] if filter.states().eq([JobState::Running]) => Scope::Begun,
            _ if filter.states().any(JobState::has_ended) => Scope::All,
            _ => Scope::Live,
        };
        let before = request.before.map_or(LAST_ID, |before| before.min(LAST_ID));
        let (needs, left) = (Needs::of(&filter), request.limit.unwrap_or(u64::MAX));
        Ok(Self { filter, scope, sieve, needs, before, left })
    }

    fn wants(&self, state: JobState) -> bool {
        self.filter.states.is_empty() || self.filter.states.contains(&state.into())
    }

    fn wants_live(&self) -> bool {
        self.wants(JobState::Pending) || self.wants(JobState::Running)
    }

    /// Whether a live job is running takes a closer look.
    fn may_pass(&self, entry: &Entry) -> bool {
        let JobFilter { user, queue, name, search, .. } = &self.filter;
        let is_found = |text: String| search.split_whitespace().all(|word| text.contains(word));
        user.as_ref().is_none_or(|user| *user == entry.user)
            && name.as_ref().is_none_or(|name| *name == entry.name)
            && queue.as_ref().is_none_or(|queue| entry.queues().any(|own| own == queue))
            && entry.outcome.map_or_else(|| self.wants_live(), |state| self.wants(state))
            && (search.is_empty() || is_found(entry.text()))
    }

    /// It may be empty, and still not be the last.
    pub(crate) fn next_page(&mut self, db: &Db) -> Result<Option<Vec<Job>>, Error> {
        if self.left == 0 {
            return Ok(None);
        }
        let (mut batch, mut looked_at, mut lowest) = (Vec::new().into_iter(), 0, None);
        let mut next = || -> Result<Option<Job>, Error> {
            while self.left > 0 {
                let Some(entry) = batch.next() else {
                    self.before = lowest.unwrap_or(self.before);
                    if looked_at >= ROWS_FOR_A_PAGE {
                        break;
                    }
                    looked_at += BLOCK;
                    if looked_at == FAR {
                        self.sieve.is_missed.notify_one();
                    }
                    self.before = self.sieve.skip(self.before, &self.needs);
                    let (user, queue_prefix) = (self.filter.user(), self.filter.queue());
                    let only = Coarse { user, queue_prefix, has_ended: !self.wants_live() };
                    let found = entries(db, self.scope, self.before, &only)?;
                    (lowest, batch) = (found.0, found.1.into_iter());
                    self.left *= u64::from(lowest.is_some());
                    continue;
                };
                self.before = entry.id;
                let job = self.may_pass(&entry).then(|| read::job(db, JobId(entry.id)));
                if let Some(job) = job.transpose()?.filter(|job| self.wants(job.state())) {
                    self.left -= 1;
                    return Ok(Some(job));
                }
            }
            Ok(None)
        };
        read::fill_page(std::iter::from_fn(|| next().transpose())).map(Some)
    }
}
