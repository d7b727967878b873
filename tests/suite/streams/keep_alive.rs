//! `--sse-keep-alive-secs`: comments keep a quiet stream open, also before its first token.

use crate::support::*;

const COMMENT: &str = ": keep-alive\n\n";
const FLAGS: &str = "--sse-keep-alive-secs 0.1";

async fn stream(cluster: &Cluster, api: Api) -> Reply {
    let body = request_body(api, "hello", 5, true);
    cluster.proxy.post(api.path(), &body).await
}

async fn assert_next_is_a_comment(reply: &mut Reply) {
    assert!(reply.status == 200 && reply.is_stream());
    assert_eq!(reply.chunk().await.unwrap().unwrap(), COMMENT);
}

async fn error_event(reply: Reply) -> Value {
    match reply.generated().await.ending {
        Ending::Error(event) => event,
        ending => panic!("the stream ended as {ending:?}"),
    }
}

#[tokio::test]
async fn comments_fill_the_silence_in_the_queue_before_the_first_token_and_after_it() {
    let flags = format!("{FLAGS} --max-concurrent-requests 1");
    let cluster = cluster(Mode::Read, &[""], &["--step-ms 600000"], &flags).await;
    cluster.prefill[0].fail_once(Fault::StallBeforeHeaders);
    let mut prefilling = stream(&cluster, Api::Completions).await;
    let mut queued = stream(&cluster, Api::Completions).await;
    for _ in 0..3 {
        assert_next_is_a_comment(&mut prefilling).await;
        assert_next_is_a_comment(&mut queued).await;
    }
    assert_eq!(queued.header("x-request-id").unwrap().len(), 32);
    drop(prefilling);
    while queued.chunk().await.unwrap().unwrap() == COMMENT {}
    assert_eq!(cluster.decode[0].observed().tokens_generated.get(), 1);
    assert_next_is_a_comment(&mut queued).await;
    drop(queued);
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_request_is_still_retried_after_its_first_comment() {
    let cluster = cluster(Mode::Read, &["--prefill-ms 400"], &["", ""], FLAGS).await;
    cluster.decode[0].fail(Fault::ErrorBeforeOutput).await;
    for api in Api::ALL {
        let mut reply = stream(&cluster, api).await;
        assert_next_is_a_comment(&mut reply).await;
        let generated = reply.generated().await;
        let expected = expected_text(api, &request_body(api, "hello", 5, true), 5);
        assert_eq!(
            (generated.text, generated.ending),
            (expected, Ending::Finished)
        );
    }
    assert!(cluster.proxy.metric("pdproxy_retries_total").await >= 1.0);
    cluster
        .proxy
        .until_metric("pdproxy_requests_total outcome=ok", 5.0)
        .await;
}

#[tokio::test]
async fn a_failure_after_the_first_comment_is_an_error_event() {
    let flags = format!("{FLAGS} --disable-retries --access-log --log-format json");
    let cluster = cluster(Mode::Read, &["--prefill-ms 400"], &[""], &flags).await;
    for api in Api::ALL {
        cluster.decode[0].fail_once(Fault::InternalError);
        let event = error_event(stream(&cluster, api).await).await;
        let message = event["error"]["message"].as_str().unwrap();
        assert!(message.contains("decode worker answered 500"), "{event}");

        cluster.decode[0].fail_once(Fault::BadRequest);
        let event = error_event(stream(&cluster, api).await).await;
        assert_eq!(
            event["error"]["message"],
            "1 validation error:\n  a simulated fault"
        );
        assert_eq!(event["error"]["type"], "BadRequestError");
    }
    let proxy = &cluster.proxy;
    for outcome in ["worker_error", "client_error"] {
        proxy
            .until_metric(&format!("pdproxy_requests_total outcome={outcome}"), 5.0)
            .await;
        proxy
            .process
            .logs(&format!(r#""status":200,"outcome":"{outcome}""#))
            .await;
    }
    cluster.until_settled().await;
}

#[tokio::test]
async fn a_quick_failure_keeps_its_status_and_a_plain_answer_gets_no_comment() {
    let patient = pair(Mode::Read, "--sse-keep-alive-secs 600").await;
    patient.prefill[0].fail_once(Fault::BadRequest);
    patient.complete(true).await.error(400).await;

    let slow = cluster(Mode::Read, &["--prefill-ms 400"], &[""], FLAGS).await;
    slow.assert_serves(Api::Chat, false).await;
}
