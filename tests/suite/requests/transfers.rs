//! What each worker is sent when nothing fails.

use std::collections::{HashMap, HashSet};

use crate::support::*;

#[tokio::test]
async fn every_api_gives_one_workers_text_in_every_order_of_legs() {
    for (mode, flags) in [
        (Mode::Read, "--allow-unequal-tp"),
        (Mode::Write, ""),
        (Mode::Write, "--write-order serial"),
    ] {
        let cluster = cluster(mode, &["--dp 2 --tp 2"], &["--dp 3 --tp 4 --mla"], flags).await;
        for api in Api::ALL {
            cluster.assert_serves(api, false).await;
            cluster.assert_serves(api, true).await;
        }
        assert_eq!(cluster.decode[0].observed().transfers.get(), 10);
        cluster.until_settled().await;
    }
}

#[tokio::test]
async fn write_legs_describe_each_other_exactly() {
    let cluster = cluster(Mode::Write, &["--dp 2 --tp 4"], &["--tp 8"], "").await;
    cluster.assert_serves(Api::Completions, true).await;
    cluster.assert_serves(Api::Completions, true).await;
    let (p, d) = (&cluster.prefill[0].config, &cluster.decode[0].config);
    let (prefill, decode) = (last_leg(&cluster.prefill[0]), last_leg(&cluster.decode[0]));

    let id = prefill.header("x-request-id").unwrap();
    let hex = &id[id.len() - 32..];
    assert_eq!(
        id,
        format!(
            "___prefill_addr_{}___decode_addr_{}_{hex}",
            p.zmq_address(),
            d.zmq_address()
        )
    );
    assert_eq!(decode.header("x-request-id"), Some(id));
    assert_eq!(prefill.header("x-data-parallel-rank"), Some("1"));
    assert_eq!(decode.header("x-data-parallel-rank"), None);
    assert_eq!(
        prefill.params(),
        json!({
            "do_remote_decode": true, "do_remote_prefill": false, "transfer_id": format!("tx-{hex}"),
            "remote_engine_id": null, "remote_block_ids": null, "remote_host": "127.0.0.1",
            "remote_handshake_port": d.handshake_port, "remote_notify_port": d.notify_port,
            "remote_tp_size": 8, "tp_size": 8, "remote_dp_size": 1,
        })
    );
    assert_eq!(
        decode.params(),
        json!({
            "do_remote_decode": false, "do_remote_prefill": true, "transfer_id": format!("tx-{hex}"),
            "remote_engine_id": null, "remote_block_ids": null, "remote_host": "127.0.0.1",
            "remote_handshake_port": p.handshake_port, "remote_notify_port": p.notify_port,
            "remote_tp_size": 4, "tp_size": 4, "remote_dp_size": 2, "remote_dp_rank": 1,
            "is_request_leader": true, "remote_prefill_cached_tokens": 0,
        })
    );
}

#[tokio::test]
async fn write_legs_are_concurrent_and_read_legs_are_not() {
    for (mode, flags, decode_legs) in [
        (Mode::Write, "", 1),
        (Mode::Write, "--write-order serial", 0),
        (Mode::Read, "--write-order concurrent", 0),
    ] {
        let cluster = cluster(mode, &["--prefill-ms 600000"], &[""], flags).await;
        let _client = begin(&cluster.proxy, 5, true).await;
        until_blocks_held(&cluster.prefill[0]).await;
        until_legs(&cluster.decode[0], decode_legs).await;
        // Decode's slot is reserved from the start, in either order.
        cluster
            .proxy
            .until_metric("pdproxy_inflight_requests role=decode", 1.0)
            .await;
        assert_eq!(leg_count(&cluster.decode), decode_legs);
    }
}

#[tokio::test]
async fn round_robin_gives_every_rank_its_exact_share_across_shards() {
    for mode in MODES {
        let cluster = cluster(
            mode,
            &["--dp 8", "--dp 8"],
            &["--dp 3", "--dp 2"],
            "--policy round_robin",
        )
        .await;
        futures_util::future::join_all((0..160).map(|_| cluster.assert_serves(Api::Chat, false)))
            .await;
        for (sims, share) in [(&cluster.prefill, 10), (&cluster.decode, 32)] {
            for sim in sims {
                let mut by_rank = HashMap::new();
                for leg in legs(sim) {
                    *by_rank
                        .entry(leg.header("x-data-parallel-rank").unwrap().parse().unwrap())
                        .or_insert(0) += 1;
                }
                assert_eq!(
                    by_rank,
                    (0..sim.config.dp).map(|rank| (rank, share)).collect()
                );
            }
        }
        let ids: HashSet<_> = cluster
            .prefill
            .iter()
            .flat_map(legs)
            .map(|leg| leg.params()["transfer_id"].clone())
            .collect();
        assert_eq!(ids.len(), 160);
    }
}

#[tokio::test]
async fn only_prefills_own_cache_hits_are_billed_as_such() {
    for (mode, flags, cached) in [
        (Mode::Read, "", 1),
        (Mode::Write, "--write-order serial", 1),
        (Mode::Write, "", 1),
    ] {
        let cluster = cluster(mode, &["--cached-tokens 1"], &[""], flags).await;
        let usage = cluster.complete(false).await.json().await["usage"].take();
        assert_eq!(
            (
                &usage["prompt_tokens"],
                &usage["prompt_tokens_details"]["cached_tokens"]
            ),
            (&json!(2), &json!(cached))
        );
    }
}

#[tokio::test]
async fn decode_serves_alone_what_cannot_share_a_transfer() {
    let cluster = pair(Mode::Write, "").await;
    for (reason, members, choices) in [
        ("n", json!({"n": 3}), 3),
        (
            "prompt_list",
            json!({"prompt": [[1, 2], [3]], "echo": true, "logprobs": 1}),
            2,
        ),
        ("beam_search", json!({"use_beam_search": true}), 1),
        ("prompt_logprobs", json!({"echo": true, "logprobs": 1}), 1),
    ] {
        let mut body = json!({"prompt": "hello", "max_tokens": 2});
        body.as_object_mut()
            .unwrap()
            .extend(members.as_object().unwrap().clone());
        let answer = cluster
            .proxy
            .post("/v1/completions", &body)
            .await
            .json()
            .await;
        assert_eq!(answer["choices"].as_array().unwrap().len(), choices);
        assert_eq!(last_leg(&cluster.decode[0]).text(), body.to_string());
        assert_eq!(
            cluster
                .proxy
                .metric(&format!("pdproxy_decode_only_total reason={reason}"))
                .await,
            1.0
        );
    }
    assert_eq!(leg_count(&cluster.prefill), 0);

    cluster
        .proxy
        .post("/v1/completions", &json!({"prompt": ["one"], "n": 1}))
        .await
        .generated()
        .await;
    assert_eq!(cluster.decode[0].observed().transfers.get(), 1);
}

#[tokio::test]
async fn a_workers_refusal_passes_through_whole_and_is_not_retried() {
    for mode in MODES {
        let cluster = pair(mode, "").await;
        for body in [
            json!({"prompt": "a", "model": "other"}),
            json!({"prompt": "a", "max_tokens": 1u64 << 40, "stream": true}),
        ] {
            let mut direct = Client::connect(cluster.decode[0].config.address())
                .await
                .unwrap();
            let direct = direct
                .send(COMPLETIONS, &[], body.to_string())
                .await
                .unwrap();
            let relayed = cluster.proxy.post("/v1/completions", &body).await;
            assert!(matches!(relayed.status, 400 | 404));
            assert_eq!(
                (relayed.status, relayed.header("content-type")),
                (direct.status, direct.header("content-type"))
            );
            assert_eq!(relayed.text().await, direct.text().await);
        }
        cluster.until_settled().await;
        assert_eq!(leg_count(&cluster.prefill), 2);
    }
}

#[tokio::test]
async fn metrics_count_requests_times_and_gaps() {
    let cluster = cluster(Mode::Read, &["--prefill-ms 30"], &["--step-ms 5"], "").await;
    cluster.assert_serves(Api::Completions, true).await;
    cluster.assert_serves(Api::Chat, false).await;
    cluster
        .proxy
        .get("/made/up/by/a/client")
        .await
        .error(404)
        .await;
    cluster
        .proxy
        .until_metric("pdproxy_requests_total outcome=ok", 2.0)
        .await;
    cluster
        .proxy
        .until_metric(
            "pdproxy_requests_total route=unknown outcome=client_error",
            1.0,
        )
        .await;

    let metrics = cluster.proxy.metrics().await;
    assert_eq!(
        metrics.sum("pdproxy_requests_total route=/v1/chat/completions outcome=ok"),
        1.0
    );
    assert_eq!(metrics.sum("pdproxy_prefill_duration_seconds_count"), 2.0);
    assert_eq!(
        metrics.sum("pdproxy_prefill_duration_seconds_bucket le=0.025"),
        0.0
    );
    assert_eq!(
        metrics.sum("pdproxy_time_to_first_token_seconds_count"),
        1.0
    );
    assert!(metrics.sum("pdproxy_time_to_first_token_seconds_sum") >= 0.03);
    let worker = cluster.decode[0].config.address();
    assert_eq!(
        metrics.values(&format!(
            "pdproxy_inflight_requests worker={worker} role=decode"
        )),
        [0.0]
    );
    assert!(!metrics.0.contains("made/up"));
}
