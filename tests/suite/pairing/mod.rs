//! Which workers may exchange KV, and which requests they may share.

mod formats;
mod moriio;
mod prompts;
mod weights;

use crate::support::*;

/// Starts one more MoRI-IO worker, and returns once it has been admitted.
async fn join(cluster: &mut Cluster, role: Role, flags: &str) {
    let config = worker(role, cluster.decode[0].config.mode, flags);
    let (prefill, decode) = Layout(vec![config]).start(cluster.proxy.ports);
    cluster.prefill.extend(prefill);
    cluster.decode.extend(decode);
    cluster.until_all_serve().await;
}

async fn assert_cannot_pair(cluster: &Cluster, sim: &Sim, cause: &str) {
    let entry = entry_of(&cluster.proxy, sim).await;
    let given = entry["cannot_pair"].as_str().unwrap_or_default();
    assert!(given.contains(cause), "{cause}: {entry}");
}

async fn serve(cluster: &Cluster, requests: usize) {
    for api in Api::ALL.into_iter().cycle().take(requests) {
        cluster.assert_serves(api, true).await;
    }
}
