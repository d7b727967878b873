//! What the status page says when something is wrong, or only looks so. It runs in a real browser.

use std::{convert::Infallible, time::Duration};

use super::status::{page_of, printed_status, row_of, status_of};
use crate::support::{browser::Browser, *};

const ARRIVALS: &str = "[data-key='Arriving requests'] b";

fn cell(sim: &Sim, heading: &str) -> String {
    format!("{} [data-heading='{heading}']", row_of(sim))
}

/// Waits until the worker's state has this colour and these words.
async fn until_shown(page: &mut Browser, sim: &Sim, level: &str, words: &str) {
    let state = format!("{}.{level}", cell(sim, "State"));
    page.until_text(&state, words).await;
}

/// The number that the element's text begins with.
fn figure(page: &mut Browser, selector: &str) -> Option<f64> {
    let text = page.text(selector).replace(',', "");
    text.split([' ', '/', '%']).next()?.trim().parse().ok()
}

async fn keep_asking(cluster: &Cluster) -> Infallible {
    let mut ticks = tokio::time::interval(Duration::from_millis(100));
    loop {
        ticks.tick().await;
        cluster.complete(true).await.text().await;
    }
}

#[tokio::test]
async fn selected_text_goes_on_changing() {
    let mut cluster = pair(Mode::NixlPull, "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    page.until_text("#verdict.good", "Ready").await;
    assert_eq!(page.evaluate("document.title"), "Ready · pdproxy");
    page.evaluate("getSelection().selectAllChildren(document.body)");
    cluster.decode[0].kill();
    page.until_text("#verdict.bad", "Not ready: no healthy decode workers")
        .await;
    until_shown(&mut page, &cluster.decode[0], "bad", "down for").await;
    let selected = page.evaluate("String(getSelection())");
    assert!(selected.as_str().unwrap().contains("Not ready"));
    assert_eq!(page.evaluate("document.title"), "⚠ Not ready · pdproxy");
}

#[tokio::test]
async fn a_stall_is_flagged_with_its_wait_but_a_long_answer_or_a_slow_client_is_not() {
    let cluster = cluster(Mode::NixlPull, &[""], &["--step-ms 50", "", "", ""], "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    let [working, unread, mid_stream, before_head] = &cluster.decode[..] else {
        unreachable!()
    };
    mid_stream.fail_once(Fault::StallMidStream);
    before_head.fail_once(Fault::StallBeforeHeaders);
    let mut clients = Vec::new();
    for (sim, streams) in cluster.decode.iter().zip([false, true, true, false]) {
        clients.push(begin(&cluster.proxy, 1_000_000, streams).await);
        until_legs(sim, 1).await;
    }

    for sim in [mid_stream, before_head] {
        until_shown(&mut page, sim, "bad", "stalled").await;
        let wait = figure(&mut page, &format!("{}.bad", cell(sim, "Oldest wait")));
        assert!(wait >= Some(5.0), "{wait:?}");
    }
    page.until_text("#verdict.warn", "2 decode workers are stalled")
        .await;
    assert!(figure(&mut page, &cell(working, "Oldest wait")) >= Some(5.0));
    for sim in [working, unread] {
        assert_eq!(page.text(&cell(sim, "State")), "healthy");
        assert_eq!(page.text(&cell(sim, "Legs")), "1");
    }
    let printed = printed_status(&cluster.proxy).await;
    let line = format!("decode worker {} is stalled", mid_stream.config.address());
    assert!(printed.contains(&line), "{printed}");

    drop(clients);
    until_shown(&mut page, mid_stream, "good", "healthy").await;
}

#[tokio::test]
async fn a_stall_is_flagged_in_a_stream_that_is_passed_on_unread() {
    let cluster = pair(Mode::NixlPull, "--pass-route /trainer").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    let stream = cluster.proxy.get("/trainer/stream/events").await;
    until_shown(&mut page, &cluster.decode[0], "bad", "stalled").await;
    drop(stream);
    until_shown(&mut page, &cluster.decode[0], "good", "healthy").await;
}

#[tokio::test]
async fn a_stream_that_goes_on_again_is_no_longer_stalled() {
    let slow = ["--step-ms 10000"];
    let cluster = cluster(Mode::NixlPull, &[""], &slow, "--no-weights-probe").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    let _client = begin(&cluster.proxy, 1000, true).await;
    until_shown(&mut page, &cluster.decode[0], "bad", "stalled").await;
    until_shown(&mut page, &cluster.decode[0], "good", "healthy").await;
    assert_eq!(page.text(&cell(&cluster.decode[0], "Legs")), "1");
}

#[tokio::test]
async fn requests_count_when_they_arrive_and_a_rare_one_does_not_blink() {
    let cluster = cluster(Mode::NixlPull, &[""], &["--step-ms 200"], "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    let samples_with = async |member: &str| {
        let status = status_of(&cluster.proxy).await;
        let samples = status["trends"].as_array().unwrap().iter();
        samples.filter(|sample| sample[member] != 0.0).count()
    };
    let mut clients = vec![begin(&cluster.proxy, 10_000, true).await];
    eventually("one request is in several samples", async || {
        samples_with("arrivals").await >= 4
    })
    .await;
    page.until_text(".summary", "open requests 1 ").await;
    assert!(figure(&mut page, ARRIVALS) > Some(0.0));

    let start = tokio::time::Instant::now();
    eventually("the page shows five a second", async || {
        while clients.len() as u128 <= start.elapsed().as_millis() / 200 {
            clients.push(begin(&cluster.proxy, 10_000, true).await);
        }
        figure(&mut page, ARRIVALS).is_some_and(|rate| (4.5..5.5).contains(&rate))
    })
    .await;
    assert_eq!(samples_with("requests").await, 0);
    let printed = printed_status(&cluster.proxy).await;
    assert!(printed.contains("Each second: ") && !printed.contains(" 0.0 requests"));
}

#[tokio::test]
async fn a_named_worker_that_is_drained_or_removed_is_not_missed() {
    let mut cluster = cluster(Mode::NixlPull, &[""], &["", "", ""], "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    drain_by_api(&cluster.proxy, &cluster.decode[0]).await;
    cluster.decode[0].kill();
    until_shown(
        &mut page,
        &cluster.decode[0],
        "expected",
        "drained, and down",
    )
    .await;
    page.until_text("#verdict.good", "2 of 2 decode (1 drained)")
        .await;

    cluster.decode[1].kill();
    page.until_text("#verdict.warn", "1 of 2 decode").await;
    let remove = format!("DELETE {}", path_of(&cluster.decode[1]));
    edit(&cluster.proxy, &remove, Value::Null).await;
    until_shown(
        &mut page,
        &cluster.decode[1],
        "expected",
        "left as expected",
    )
    .await;
    page.until_text("#verdict.good", "1 of 1 decode (1 drained)")
        .await;
    let printed = printed_status(&cluster.proxy).await;
    for part in ["1 of 1 decode (1 drained)\n", "it was removed (expected)\n"] {
        assert!(printed.contains(part), "{printed}");
    }
}

#[tokio::test]
async fn a_registered_worker_is_missed_only_if_it_was_not_drained_and_until_it_is_replaced() {
    let mut cluster = cluster(Mode::Read, &[""], &["", "", ""], "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    drain_by_api(&cluster.proxy, &cluster.decode[0]).await;
    until_shown(&mut page, &cluster.decode[0], "expected", "drained").await;
    cluster.decode[..2].iter_mut().for_each(Sim::kill);
    until_shown(
        &mut page,
        &cluster.decode[0],
        "expected",
        "left as expected",
    )
    .await;
    until_shown(&mut page, &cluster.decode[1], "bad", "gone since").await;
    page.until_text("#verdict.warn", "1 of 2 decode").await;

    let _successor = Layout::new(Mode::Read, &[], &[""]).start(cluster.proxy.ports);
    until_shown(&mut page, &cluster.decode[1], "expected", "replaced").await;
    page.until_text("#verdict.good", "2 of 2 decode").await;
}

#[tokio::test]
async fn the_headline_says_that_requests_fail_and_for_which_model_until_they_succeed() {
    let cluster = pair(Mode::NixlPull, "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    cluster.decode[0].fail(Fault::InternalError).await;
    assert_eq!(cluster.complete(true).await.status, 502);
    let cause = "recent requests failed (worker error for sim)";
    let watch = async {
        page.until_text("#verdict.bad", cause).await;
        assert_eq!(page.evaluate("document.title"), "⚠ Failing · pdproxy");
        let printed = printed_status(&cluster.proxy).await;
        assert!(printed.contains(" is failing: ") && printed.contains(cause));

        cluster.decode[0].heal();
        page.until_text("#verdict.good", "Ready").await;
        until_shown(&mut page, &cluster.decode[0], "good", "recovered").await;
    };
    tokio::select! {
        () = watch => {}
        never = keep_asking(&cluster) => match never {},
    }
}

#[tokio::test]
async fn a_model_that_lacks_a_role_is_in_the_headline_and_in_the_roles_table() {
    let cluster = cluster(Mode::NixlPull, &["", "--model other"], &[""], "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    let headline = "Failing: other cannot be served (no healthy decode workers)";
    page.until_text("#verdict.bad", headline).await;
    assert_eq!(page.text("[data-key='other decode'] .bad"), "no worker");
    page.until_text("[data-key='sim decode'] .state.good", "has room")
        .await;
    cluster.assert_serves(Api::Completions, true).await;
}

#[tokio::test]
async fn a_worker_that_restarts_under_load_has_recovered_and_has_fresh_timings() {
    for is_seen_down in [true, false] {
        let mut cluster = cluster(Mode::NixlPull, &[""], &["--step-ms 20"], "").await;
        let Some(mut page) = page_of(&cluster.proxy) else {
            return;
        };
        let first_output = cell(&cluster.decode[0], "First output");
        let stream = endless_stream(&cluster.proxy).await;
        page.until_text(&first_output, " ms").await;
        cluster.decode[0].kill();
        stream.text().await;
        if is_seen_down {
            until_state(&cluster.proxy, &cluster.decode[0], "down").await;
        }
        cluster.decode[0].restart().unwrap();

        until_shown(&mut page, &cluster.decode[0], "good", "recovered").await;
        assert_eq!(page.text(&first_output), "–");
        assert_eq!(page.text(&cell(&cluster.decode[0], "Failed")), "1");
        cluster.assert_serves(Api::Completions, true).await;
        page.until_text(&first_output, " ms").await;
    }
}

#[tokio::test]
async fn a_worker_that_never_answers_has_a_cause_and_an_age() {
    let mut layout = Layout::new(Mode::NixlPull, &[""], &["", ""]);
    let proxy = proxy(&layout.flags()).await;
    let absent = layout.0.pop().unwrap().address();
    let _others = layout.start(proxy.ports);
    let Some(mut page) = page_of(&proxy) else {
        return;
    };
    let cause = " s: it could not be reached: connection refused";
    let age = |page: &mut Browser| {
        let text = page.text(&format!("[data-key='{absent}'] .state.warn"));
        let seconds = text.strip_prefix("starting for ")?.strip_suffix(cause)?;
        seconds.parse::<u64>().ok()
    };
    eventually("it has an age", async || age(&mut page).is_some()).await;
    let first = age(&mut page);
    eventually("its age grows", async || age(&mut page) > first).await;
    page.until_text("#verdict.warn", "Ready").await;
    assert!(printed_status(&proxy).await.contains(cause));
}

#[tokio::test]
async fn the_roles_table_says_which_role_is_short() {
    let small = ["--blocks 64 --step-ms 200"];
    let cluster = cluster(Mode::NixlPull, &[""], &small, "--place-at-once").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    page.until_text("[data-key='sim decode'] .state.good", "has room")
        .await;
    let body = request_body(Api::Completions, &"word ".repeat(3000), 10_000, true);
    let _stream = cluster.proxy.post("/v1/completions", &body).await;
    page.until_text("[data-key='sim decode'] .state.warn", "short")
        .await;
    page.until_text("#verdict.warn", "decode is short for sim")
        .await;
    assert_eq!(
        page.text("[data-key='sim prefill'] .state.good"),
        "has room"
    );
    let [prefill, decode] = ["prefill", "decode"].map(|role| {
        let bar = format!("document.querySelector(`[data-key='sim {role}'] .bar`)");
        let share = format!("{bar}.firstChild.offsetWidth / {bar}.offsetWidth");
        page.evaluate(&share).as_f64().unwrap()
    });
    assert!(prefill < 0.5 && decode > 0.85, "{prefill} {decode}");
}

#[tokio::test]
async fn trouble_is_on_a_phones_first_screen_and_ranks_fold() {
    let four = ["--dp 8"; 4];
    let mut cluster = cluster(Mode::NixlPull, &four, &four, "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    page.resize(360);
    cluster.decode[3].kill();
    let down = cluster.decode[3].config.address().to_string();
    page.until_text("[data-key=Alerts]", &format!("{down} is down"))
        .await;
    let bottom = "document.querySelector('[data-key=Alerts]').getBoundingClientRect().bottom";
    assert_eq!(page.evaluate(&format!("{bottom} < innerHeight")), true);
    assert_eq!(page.text("[data-key=Workers] td"), down);

    let rows = "document.querySelectorAll('[data-key=Workers] tbody tr').length";
    let click = "document.querySelector('[data-key=Workers] button').click()";
    assert_eq!(page.evaluate(rows), 8);
    page.evaluate(click);
    cluster.decode[3].restart().unwrap();
    page.until_text("#verdict.good", "4 of 4 decode").await;
    assert_eq!(page.evaluate(rows), 16);
    assert!(
        page.text(&format!("[data-key='{down} 7']"))
            .contains("rank 7")
    );
    page.evaluate("document.querySelector('[aria-expanded=true]').click()");
    assert_eq!(page.evaluate(rows), 8);
}

#[tokio::test]
async fn old_figures_stay_readable_and_the_title_says_that_the_proxy_does_not_answer() {
    let mut cluster = cluster(Mode::NixlPull, &[""], &["", ""], "").await;
    let Some(mut page) = page_of(&cluster.proxy) else {
        return;
    };
    let assert_readable = |page: &mut Browser| {
        for scheme in ["dark", "light"] {
            page.prefer(scheme);
            let contrast = page.evaluate(include_str!("contrast.js")).as_f64();
            assert!(contrast >= Some(4.5), "{scheme}: {contrast:?}");
        }
    };
    let healthy = cell(&cluster.decode[0], "State");
    let colour = format!("getComputedStyle(document.querySelector(`{healthy}`)).color");
    cluster.decode[1].kill();
    page.until_text("#verdict.warn", "1 of 2 decode").await;
    assert_readable(&mut page);
    let green = page.evaluate(&colour);

    cluster.proxy.process.pause().await;
    page.until_text("#verdict.bad", "does not answer, so these figures are")
        .await;
    assert_eq!(page.evaluate("document.title"), "⚠ No answer · pdproxy");
    assert_readable(&mut page);
    assert_ne!(page.evaluate(&colour), green);

    cluster.proxy.process.signal(Signal::CONT);
    page.until_text("#verdict.warn", "Ready").await;
    cluster.proxy.process.signal(Signal::KILL);
    page.until_text("#verdict.bad", " s old").await;
}
