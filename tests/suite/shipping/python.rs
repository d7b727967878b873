//! Against the real libzmq and the real OpenAI client.

use crate::support::*;

#[tokio::test]
async fn libzmq_registers_in_both_forms_and_receives_notify_messages() {
    let (Some(mut old_form), Some(mut new_form)) = (script("zmq_worker"), script("zmq_worker"))
    else {
        return;
    };
    let layout = Layout::new(
        Mode::Write,
        &["--fault 4xx --fault no-heartbeat --vllm-version 0.19.0"],
        &["--fault stall-after-headers --fault no-heartbeat"],
    );
    let cluster = Cluster::launch(
        binary(),
        layout,
        "--write-order concurrent --kv-hold-secs 1",
    )
    .await;
    let discovery = cluster.proxy.ports.discovery.to_string();
    old_form.args([
        &discovery,
        &cluster.prefill[0].config.registration().to_string(),
    ]);
    let decode = SimConfig {
        notify_port: free_ports(1),
        ..cluster.decode[0].config.clone()
    };
    new_form.args([
        discovery,
        decode.registration().to_string(),
        decode.notify_port.to_string(),
    ]);
    let (_prefill, decode) = (Process::start(old_form), Process::start(new_form));
    cluster.until_all_serve().await;

    let reply = cluster.complete(true).await;
    let hex = reply.header("x-request-id").unwrap();
    decode
        .logs(&format!(
            r#"{{"transfer_id": "tx-{hex}", "type": "write_failed"}}"#
        ))
        .await;
    cluster
        .proxy
        .until_metric("pdproxy_cleanups_total action=write_failed result=ok", 1.0)
        .await;
    // The simulator rightly objects that the id names a notify port which is not its own.
    assert_eq!(cluster.decode[0].observed().take_violations().len(), 1);
}

#[tokio::test]
async fn the_openai_client_reads_answers_and_raises_on_broken_streams() {
    let cluster = pair(Mode::Write, "").await;
    let text = |api| expected_text(api, &request_body(api, "hello", 5, false), 5);
    let run = async || {
        let mut command = script("openai_client")?;
        command.arg(format!("http://{}/v1", cluster.proxy.ports.clients));
        let mut client = Process::start(command);
        assert!(client.exit().await.success());
        serde_json::from_str::<Value>(client.log().lines().last().unwrap())
            .map(Some)
            .unwrap()
    };
    let Some(answers) = run().await else { return };
    assert_eq!(
        answers,
        json!({
            "completion": text(Api::Completions), "chat_stream": text(Api::Chat),
            "response": text(Api::Responses), "response_stream": text(Api::Responses),
        })
    );

    cluster.decode[0].fail(Fault::EndEarly).await;
    let answers = run().await.unwrap();
    for call in ["chat_stream", "response_stream"] {
        assert!(
            answers[call]
                .as_str()
                .unwrap()
                .starts_with("raised: pdproxy: the decode worker closed"),
            "{answers}"
        );
    }
}
