//! Serves and sends what was recorded: scrapes, the status page and traces.

mod router_series;
mod scrape;
pub(crate) mod status;
mod tenant_series;
mod totals;
pub(crate) mod traces;
mod utilization;
mod worker_series;

pub(crate) use self::{scrape::Exporter, totals::TenantTotals};
