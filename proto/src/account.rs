//! This machine's users. A directory service can be slow, so answers are kept for a short while.

use std::{
    collections::BTreeMap,
    ffi::CString,
    io,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use nix::unistd::{Group, Uid, User, getgrouplist};

use crate::Guest;

const KEPT_FOR: Duration = Duration::from_secs(10);
/// The bearer of a token need have no account, and may make many calls.
const ABSENCE_KEPT_FOR: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Account {
    pub name: String,
    pub ids: Guest,
    /// The primary one comes first.
    pub groups: Vec<String>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Key {
    Uid(u32),
    Name(String),
}

/// With the time until which it stands.
type Answer = (Instant, Option<Arc<Account>>);

static FOUND: Mutex<BTreeMap<Key, Answer>> = Mutex::new(BTreeMap::new());

fn look_up(key: &Key) -> io::Result<Option<Account>> {
    let user = match key {
        Key::Uid(uid) => User::from_uid(Uid::from_raw(*uid)),
        Key::Name(name) => User::from_name(name),
    };
    let Some(User { name, uid, gid, .. }) = user? else { return Ok(None) };
    let gids = getgrouplist(&CString::new(&*name)?, gid)?;
    let mut groups = Vec::new();
    for &each in [&gid].into_iter().chain(gids.iter().filter(|&&other| other != gid)) {
        groups.extend(Group::from_gid(each)?.map(|group| group.name));
    }
    let ids = Guest {
        uid: uid.into(),
        gid: gid.into(),
        groups: gids.into_iter().map(Into::into).collect(),
    };
    Ok(Some(Account { name, ids, groups }))
}

async fn find(key: Key) -> io::Result<Option<Arc<Account>>> {
    let found = || FOUND.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, account)) = found().get(&key).filter(|(until, _)| Instant::now() < *until) {
        return Ok(account.clone());
    }
    let ask = move || {
        let account = look_up(&key)?.map(Arc::new);
        let kept_for = if account.is_some() { KEPT_FOR } else { ABSENCE_KEPT_FOR };
        found().insert(key, (Instant::now() + kept_for, account.clone()));
        Ok(account)
    };
    tokio::task::spawn_blocking(ask).await?
}

pub async fn named(name: &str) -> io::Result<Option<Arc<Account>>> {
    find(Key::Name(name.into())).await
}

/// A user with no name, as in many containers, goes by the number.
pub async fn of(uid: u32) -> io::Result<Arc<Account>> {
    let nameless = || Account {
        name: uid.to_string(),
        ids: Guest { uid, ..Guest::default() },
        groups: Vec::new(),
    };
    Ok(find(Key::Uid(uid)).await?.unwrap_or_else(|| nameless().into()))
}

pub fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}
