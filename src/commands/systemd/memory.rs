//! `MemoryMax`. The kernel kills a service that passes it, so there is one only where the need has a known bound.

use std::time::Duration;

use anyhow::{Result, bail};

use crate::guard::{Circumstances, Guard, Judgement};
use crate::request::Usage;
use crate::size::GIB;

const NETWORK_TIMEOUT: Duration = Duration::from_secs(30);
/// For what the estimate leaves out: libraries, the driver's pinned memory, and requests with their images.
const HEADROOM: u64 = 4 * GIB;

pub fn judge(guard: &Guard) -> Judgement {
    guard.judge(&Circumstances { network_timeout: NETWORK_TIMEOUT, ..Circumstances::default() })
}

/// The error says why there is none.
pub fn limit(guard: &Guard, judgement: Option<&Judgement>) -> Result<u64> {
    if let Some(reason) = guard.tool.and_then(|tool| (tool.service.unbounded_ram)(&guard.typed, guard.env)) {
        bail!(reason);
    }
    let judged = match judgement {
        Some(Judgement::Judged(judged)) if judged.outlook.is_none() => judged,
        Some(Judgement::Unknown(cause)) => bail!("there is no estimate: {cause:#}"),
        _ => bail!("the command does not say which model will be loaded"),
    };
    if let Some(reason) = &judged.request.rough {
        bail!("the estimate is rough: {reason}");
    }
    // Today's plan may be cut to a busy card, and another day's will not be.
    let planned = judged.outcome.as_ref().map_or(0, |plan| all_in_ram(&plan.usage));
    Ok(all_in_ram(&judged.as_typed).max(planned).saturating_add(HEADROOM))
}

/// As if no GPU had room. The cache counts twice, as a prompt is saved whole before older ones are dropped.
fn all_in_ram(usage: &Usage) -> u64 {
    let on_gpus = usage.gpus.iter().flat_map(|used| [used.weights, used.cache, used.cache, used.compute]);
    let in_ram = [usage.ram.resident, usage.ram.resident, usage.ram.mapped, usage.ram.prompt_cache];
    on_gpus.chain(in_ram).fold(0, u64::saturating_add)
}
