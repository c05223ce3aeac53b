//! Replays recent jobs under the running policy and under another.

use std::time::Duration;

use heddle_core::{QueueTree, units};
use heddle_proto::{CompareRequest, Comparison, Figure, NodeFilter, PastJob};
use heddle_sandbox::{Chain, Choice};
use heddle_sim::{TABLE_HEADER, Totals, Workload};

use super::{Call, Services, jobs::past_pages};
use crate::{Error, off_thread, replay, store::Db};

/// These keep the host's share of the work small. `heddle sim --history` has no such limits.
const MOST_TASKS: u64 = 100_000;
const CPU_TIME: Duration = Duration::from_secs(30);

/// Newest first, and whether the limit cut them short.
fn recent_jobs(db: &Db, since: u64) -> Result<(Vec<PastJob>, bool), Error> {
    let (mut next_page, mut jobs, mut tasks) = (past_pages(since), Vec::new(), 0);
    while let Some(page) = next_page(db)? {
        for past in page.jobs {
            tasks += past.stages.iter().map(|stage| stage.task_ms.len() as u64).sum::<u64>().max(1);
            if tasks > MOST_TASKS {
                return Ok((jobs, true));
            }
            jobs.push(past);
        }
    }
    Ok((jobs, false))
}

fn figures(
    workload: &Workload,
    (chain, choice): (Box<Chain>, Choice),
) -> Result<[String; 11], Error> {
    let (name, settings) = (choice.title(), chain.settings());
    let outcomes = heddle_sim::simulate_within(workload, *chain, CPU_TIME)
        .map_err(|cause| Error::Invalid(format!("policy {name} has no result: {cause}")))?;
    let mut totals = Totals::default();
    totals.add(workload, &outcomes);
    Ok(totals.summary(name, settings, workload).row())
}

impl Services {
    pub(super) async fn compare_policies(
        &self,
        call: Call,
        request: CompareRequest,
    ) -> Result<Comparison, Error> {
        let busy = |_| Error::OverLimit("one comparison is under way".into());
        let turn = self.comparing.clone().try_lock_owned().map_err(busy)?;
        let candidate = self.swapper.prepare(request.policy.unwrap_or_default()).await?;
        let current = self.swapper.copy_of_current().await?;
        let (now, queues) =
            call.engine.read(|engine| Ok((engine.now(), engine.queue_file()))).await?;
        let since = now.saturating_sub(request.span_ms);
        let (past, is_cut) = call.readers.read(move |db| recent_jobs(db, since)).await?;
        let machines = replay::machines(call.nodes(NodeFilter::default()).await?.nodes);
        let compare =
            move || {
                let (_turn, queues) = (turn, QueueTree::new(queues)?);
                let workload = Workload { queues, ..replay::workload(past, machines)? }.prepared();
                let mut notes = workload.describe();
                notes.extend(is_cut.then(|| {
                    format!("only the newest jobs, up to {MOST_TASKS} tasks, were replayed")
                }));
                if workload.jobs.is_empty() {
                    let span = units::duration(request.span_ms);
                    return Err(Error::Invalid(format!(
                        "there is no job to replay from the last {span}: {}",
                        notes.join("; ")
                    )));
                }
                let both = figures(&workload, current)?
                    .into_iter()
                    .zip(figures(&workload, (candidate.chain, candidate.choice))?);
                let figure = |(name, (current, candidate)): (&str, _)| Figure {
                    name: name.into(),
                    current,
                    candidate,
                };
                Ok(Comparison {
                    notes,
                    figures: TABLE_HEADER.into_iter().zip(both).map(figure).collect(),
                })
            };
        off_thread(compare).await?
    }
}
