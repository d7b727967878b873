//! No stall of the proxy or of an API server lets the text of a late READ reach a client.

use crate::support::*;

const HOLD: &str = "--defer-timeout-ms 2000";
const FLAGS: &str = "--kv-hold-secs 2 --disable-circuit-breaker --health-check-timeout-secs 60";

#[tokio::test]
async fn an_answer_that_a_stall_has_kept_from_the_proxy_past_the_hold_is_not_used() {
    for stalls_proxy in [false, true] {
        let cluster = cluster(Mode::Read, &[HOLD], &[""], FLAGS).await;
        let (prefill, process) = (&cluster.prefill[0], &cluster.proxy.process);
        prefill.fail_once(Fault::StallServer);
        let stall = async {
            let expired = || prefill.observed().expired_holds.get() > 0;
            eventually("prefill has run", async || {
                prefill.observed().blocks_used.get() > 0 || expired()
            })
            .await;
            if stalls_proxy {
                process.pause().await;
                prefill.heal();
            }
            eventually("the hold has ended", async || expired()).await;
            prefill.heal();
            process.signal(Signal::CONT);
        };
        tokio::join!(cluster.assert_serves(Api::Chat, false), stall);
        cluster.until_settled().await;
        assert_eq!(cluster.decode[0].observed().late_reads.get(), 0);
    }
}

#[tokio::test]
async fn a_late_read_that_a_stall_kept_the_proxy_from_stopping_reaches_no_client_then_or_later() {
    for stalls_proxy in [false, true] {
        let cluster = cluster(
            Mode::Read,
            &[HOLD],
            &["--queue-ms 3000 --may-read-late"],
            FLAGS,
        )
        .await;
        let (decode, process) = (&cluster.decode[0], &cluster.proxy.process);
        let (seen, body) = (
            decode.observed(),
            request_body(Api::Chat, "hello", 5, false),
        );
        // On a busy machine the proxy may close the leg before the test has stalled anything.
        eventually("a READ has been late", async || {
            let earlier = legs(decode).len();
            let stall = async {
                until_legs(decode, earlier + 1).await;
                match stalls_proxy {
                    true => process.pause().await,
                    false => decode.fail(Fault::Stalled).await,
                }
                eventually("the leg has run", async || seen.running.get() == 0).await;
                decode.heal();
                process.signal(Signal::CONT);
            };
            tokio::join!(right_answer(&cluster.proxy, Api::Chat, &body, 5), stall);
            seen.late_reads.get() > 0
        })
        .await;
        let abandoned = cluster
            .proxy
            .metric("pdproxy_caches_abandoned_total cause=late_read");
        assert!(abandoned.await >= 1.0);
        let for_decode_alone = with(body, json!({"prompt_logprobs": 1}));
        right_answer(&cluster.proxy, Api::Chat, &for_decode_alone, 5).await;
    }
}
