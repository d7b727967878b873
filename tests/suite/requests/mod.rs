//! What each kind of request becomes on its way to the workers.

mod agents;
mod bodies;
mod connectors;
mod huge_bodies;
mod long_uploads;
mod pass_routes;
mod prompt_ids;
mod routes;
mod sequences;
mod spellings;
mod stored;
mod transfers;
mod usage;
