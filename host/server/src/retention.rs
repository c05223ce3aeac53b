//! Erases the environments of jobs that cannot run again, and deletes old jobs, a little at a time.
//! It also keeps the sieve in step with what is there.

use std::time::Duration;

use heddle_core::Usage;

use crate::{
    Config, Error,
    engine::Handle,
    store::{Readers, Sieve, events, tidy},
};

const EVERY: Duration = Duration::from_secs(60);
const SIEVE_REST: Duration = Duration::from_secs(1);
const ENVIRONMENTS_AT_ONCE: usize = 200;

pub(crate) async fn enforce(engine: Handle, readers: Readers, config: Config) {
    // The last host may have stopped between erasing and emptying the log.
    let mut log_has_secrets = true;
    loop {
        if let Err(error) = sweep(&engine, &readers, &config, &mut log_has_secrets).await {
            tracing::warn!("cannot delete old records for now: {error}");
        }
        tokio::time::sleep(EVERY).await;
    }
}

/// A search is right without this, but slow.
pub(crate) async fn keep_sieve_current(sieve: Sieve, readers: Readers) {
    loop {
        let mut next = Some(u64::MAX);
        while let Some(before) = next {
            let sieve = sieve.clone();
            next = readers.read(move |db| Ok(sieve.learn(db, before)?)).await.ok().flatten();
        }
        tokio::time::sleep(SIEVE_REST).await;
        let _ = tokio::time::timeout(EVERY, sieve.is_missed.notified()).await;
    }
}

async fn sweep(
    engine: &Handle,
    readers: &Readers,
    config: &Config,
    log_has_secrets: &mut bool,
) -> Result<(), Error> {
    let now = engine.read(|engine| Ok(engine.now())).await?;
    let [horizon, retriable] =
        [config.keep_history, config.retry_window()].map(|age| now.saturating_sub(age));
    let found = readers.read(move |db| Ok(tidy::unwanted(db, horizon, retriable)?));
    let tidy::Unwanted { mut jobs, environments, variables, newest } = found.await?;
    *log_has_secrets |= !environments.is_empty() || !variables.is_empty();
    for asks in variables.chunks(ENVIRONMENTS_AT_ONCE).map(Vec::from) {
        engine.call(move |engine| Ok(engine.store().erase_variables(&asks)?)).await?;
    }
    for ids in environments.chunks(ENVIRONMENTS_AT_ONCE).map(Vec::from) {
        engine.call(move |engine| Ok(engine.store().erase_environments(&ids, newest)?)).await?;
    }
    while engine
        .call(move |engine| Ok(engine.store().delete_an_unused_file(now, retriable)?))
        .await?
    {
        *log_has_secrets = true;
    }
    if *log_has_secrets {
        *log_has_secrets = !engine.read(|engine| Ok(engine.store().empty_log()?)).await?;
    }
    while !jobs.is_empty() {
        jobs = engine
            .call(move |engine| Ok(engine.store().delete_some(&mut jobs).map(|()| jobs)?))
            .await?;
    }
    let stale = horizon.max(now.saturating_sub(events::KEPT_FOR));
    let through = readers.read(move |db| Ok(events::last_before(db, stale)?)).await?;
    while engine.call(move |engine| Ok(engine.store().delete_some_events(through)?)).await? {}
    // Policies need the recent records of use, however short the history.
    let before = horizon.min(now.saturating_sub(Usage::KEPT_FOR + Usage::PERIOD));
    engine.call(move |engine| engine.delete_records(before)).await
}
