//! Responses that one worker has stored.

use crate::support::*;

async fn assert_reaches(proxy: &Proxy, id: &Value) {
    let path = format!("/v1/responses/{}", id.as_str().unwrap());
    assert_eq!(proxy.get(&path).await.json().await["id"], *id);
    assert_eq!(
        proxy
            .send(&format!("POST {path}/cancel"), &[], "")
            .await
            .json()
            .await["id"],
        *id
    );
    let follow_up = proxy
        .post(
            "/v1/responses",
            &json!({"input": "b", "previous_response_id": id}),
        )
        .await;
    let next = follow_up.generated().await.parts[0]["id"].take();
    proxy
        .post(
            "/v1/responses",
            &json!({"input": "c", "previous_response_id": next, "stream": true}),
        )
        .await
        .generated()
        .await;
}

#[tokio::test]
async fn any_daemon_goes_straight_to_the_worker_that_the_id_names() {
    for mode in [Mode::Write, Mode::NixlPush] {
        let layout = Layout::new(mode, &[""], &["", "", ""]);
        let other = proxy(&layout.flags()).await;
        let cluster = Cluster::launch(binary(), layout, "").await.ready().await;
        let mut sockets = Vec::new();
        for sim in cluster.workers().filter(|_| mode.is_moriio()) {
            sockets.push(register(&other, &sim.config.registration()).await);
        }
        other.until_metric("pdproxy_worker_healthy", 4.0).await;

        for _ in 0..3 {
            let id = cluster
                .proxy
                .post("/v1/responses", &json!({"input": "a"}))
                .await
                .json()
                .await["id"]
                .take();
            assert_reaches(&other, &id).await;
        }
        // Each has had its own five requests, and no other worker was asked.
        assert!(cluster.decode.iter().all(|sim| legs(sim).len() == 5));
        assert_eq!(leg_count(&cluster.prefill), 3);
    }
}

#[tokio::test]
async fn a_response_made_without_the_proxy_is_searched_for() {
    let cluster = cluster(Mode::Read, &[""], &["", "", ""], "").await;
    for sim in &cluster.decode {
        let mut direct = Client::connect(sim.config.address()).await.unwrap();
        let id = direct
            .send("POST /v1/responses", &[], r#"{"input":"a"}"#)
            .await
            .unwrap()
            .json()
            .await["id"]
            .take();
        assert_reaches(&cluster.proxy, &id).await;
    }
    cluster
        .proxy
        .get("/v1/responses/resp_none")
        .await
        .error(404)
        .await;
    let hostile = json!({"input": "a", "previous_response_id": "x/cancel HTTP/1.1\r\n"});
    cluster
        .proxy
        .post("/v1/responses", &hostile)
        .await
        .error(404)
        .await;
    assert!(
        cluster
            .decode
            .iter()
            .flat_map(legs)
            .any(|leg| leg.target == "/v1/responses/x%2Fcancel%20HTTP%2F1%2E1%0D%0A")
    );
}

#[tokio::test]
async fn a_failed_follow_up_is_retried_on_the_same_worker() {
    let cluster = cluster(Mode::Read, &[""], &["", ""], "").await;
    let first = cluster
        .proxy
        .post(
            "/v1/responses",
            &json!({"input": "a", "max_output_tokens": 5}),
        )
        .await;
    let id = first.json().await["id"].take();
    let storing = cluster
        .decode
        .iter()
        .find(|sim| legs(sim).len() == 1)
        .unwrap();
    storing.fail_once(Fault::InternalError);
    let follow_up = json!({"input": "b", "previous_response_id": id});
    cluster
        .proxy
        .post("/v1/responses", &follow_up)
        .await
        .generated()
        .await;
    assert_eq!((legs(storing).len(), leg_count(&cluster.decode)), (3, 3));
}
