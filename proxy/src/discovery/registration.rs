//! Parses and validates a worker's heartbeat.
//!
//! Its values later go into headers and request ids, so a value that is not safe there is refused.

use std::time::Duration;

use serde::Deserialize;

use crate::{
    config::{Workers, parallel_size},
    fleet::{MoriioMode, MoriioSpec, WorkerSpec},
    net::{Endpoint, Host, parse_port},
    role::Role,
};

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Registration {
    pub spec: WorkerSpec,
    /// How long the worker stays without another heartbeat: two missed beats, and half a period
    /// more.
    pub lifetime: Duration,
}

/// Why a registration was refused. It never quotes the value, so it is safe to log.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{field} {problem}")]
pub(crate) struct Invalid {
    pub field: &'static str,
    pub problem: &'static str,
}

/// The fields of all three forms of heartbeat: MoRI-IO's current one, its form in vLLM 0.19, and
/// P2pNccl's. Keys that later releases add are ignored.
#[derive(Deserialize)]
struct Payload {
    r#type: Option<String>,
    http_address: Option<String>,
    zmq_address: Option<String>,
    dp_size: Option<i64>,
    tp_size: Option<i64>,
    transfer_mode: Option<String>,
    // Only in the form of vLLM 0.19.
    role: Option<String>,
    request_address: Option<String>,
    handshake_port: Option<Port>,
    notify_port: Option<Port>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Port {
    Number(i64),
    Text(String),
}

/// Checks a field that must be there.
fn field<T, V>(
    field: &'static str,
    value: Option<T>,
    check: impl FnOnce(T) -> Result<V, &'static str>,
) -> Result<V, Invalid> {
    value
        .ok_or("is missing")
        .and_then(check)
        .map_err(|problem| Invalid { field, problem })
}

/// `tls` is for addresses that name no scheme of their own.
pub(crate) fn parse(bytes: &[u8], flags: &Workers, tls: bool) -> Result<Registration, Invalid> {
    let mut decoder = rmp_serde::Deserializer::from_read_ref(bytes);
    decoder.set_max_depth(8);
    let mut payload = field("the payload", Some(&mut decoder), |decoder| {
        Payload::deserialize(decoder).map_err(|_| "is not a msgpack map with vLLM's keys and types")
    })?;

    let old_form = payload.r#type.as_deref() == Some("register");
    let (role, endpoint) = if old_form {
        let endpoint = field("request_address", payload.request_address.take(), |url| {
            let path = url.match_indices('/').nth(2);
            Endpoint::parse(path.map_or(&url, |(at, _)| &url[..at]), tls)
        })?;
        (field("role", payload.role.take(), role)?, endpoint)
    } else {
        let role = field("type", payload.r#type.take(), role)?;
        let endpoint = field("http_address", payload.http_address.take(), |text| {
            Endpoint::parse(&text, tls)
        })?;
        (role, endpoint)
    };
    let mut spec = WorkerSpec::new(role, endpoint, flags.ranks_per_node(role));
    if flags.uses_moriio() {
        let moriio = moriio(payload, old_form.then_some(&spec.endpoint.host))?;
        (spec.dp_size, spec.moriio) = (moriio.dp_size, Some(moriio));
    } else {
        spec.p2p_address = Some(field("zmq_address", payload.zmq_address, |text| {
            let address = Endpoint::parse(&text, false)
                .map_err(|_| "is not IP:PORT (does the proxy need --kv-connector moriio?)")?;
            Ok(format!("{}:{}", address.host, address.port))
        })?);
    }
    let period = Duration::from_secs(if old_form { 5 } else { 3 });
    Ok(Registration {
        spec,
        lifetime: period * 7 / 2,
    })
}

/// The old form has no address of its own for transfers, and uses `old_form_host`.
fn moriio(payload: Payload, old_form_host: Option<&Host>) -> Result<MoriioSpec, Invalid> {
    let (host, handshake_port, notify_port) = match old_form_host {
        Some(host) => (
            host.clone(),
            field("handshake_port", payload.handshake_port, port)?,
            field("notify_port", payload.notify_port, port)?,
        ),
        None => field("zmq_address", payload.zmq_address, zmq_address)?,
    };
    let size = |size: i64| parallel_size(&size.to_string());
    let dp_size = field("dp_size", payload.dp_size, size)?;
    let tp_size = field("tp_size", payload.tp_size, |tp_size| {
        let tp_size = size(tp_size)?;
        let last_port = handshake_port.max(notify_port).checked_add(tp_size - 1);
        last_port
            .map(|_| tp_size)
            .ok_or("takes its ports past 65535")
    })?;
    Ok(MoriioSpec {
        mode: field("transfer_mode", payload.transfer_mode, mode)?,
        host,
        handshake_port,
        notify_port,
        tp_size,
        dp_size,
        first_rank: 0,
        span: None,
        old_form: old_form_host.is_some(),
    })
}

fn role(text: String) -> Result<Role, &'static str> {
    match &*text {
        "P" => Ok(Role::Prefill),
        "D" => Ok(Role::Decode),
        _ => Err("is neither P nor D"),
    }
}

fn mode(text: String) -> Result<MoriioMode, &'static str> {
    match &*text {
        "READ" => Ok(MoriioMode::Read),
        "WRITE" => Ok(MoriioMode::Write),
        _ => Err("is neither READ nor WRITE"),
    }
}

fn port(port: Port) -> Result<u16, &'static str> {
    match port {
        Port::Number(number) => parse_port(&number.to_string()),
        Port::Text(text) => parse_port(&text),
    }
}

/// Ids are built from the parsed values, so other pairs in the text go no further.
fn zmq_address(text: String) -> Result<(Host, u16, u16), &'static str> {
    let value = |key| {
        let mut pairs = text.split(',').filter_map(|pair| pair.split_once(':'));
        let found = pairs.rfind(|&(name, _)| name == key);
        found.map(|(_, value)| value).ok_or(
            "is not host:IP,handshake:PORT,notify:PORT (is the worker on another connector?)",
        )
    };
    Ok((
        value("host")?.parse()?,
        parse_port(value("handshake")?)?,
        parse_port(value("notify")?)?,
    ))
}

/// Panics if a payload is taken although it could break a header, an id or JSON.
#[cfg(any(test, fuzzing))]
pub(crate) fn check_is_harmless(payload: &[u8]) {
    use std::sync::LazyLock;

    use crate::config::command_line::Config;

    static CONFIGS: LazyLock<[Config; 2]> =
        LazyLock::new(|| ["", "--kv-connector nixl"].map(Config::for_test));
    for config in &*CONFIGS {
        let Ok(Registration { spec, .. }) = parse(payload, &config.workers, false) else {
            continue;
        };
        let commas = if spec.moriio.is_some() { 3 } else { 1 };
        let zmq_address = spec.moriio.as_ref().map(MoriioSpec::zmq_address);
        let transfers = zmq_address.or(spec.p2p_address).unwrap_or_default();
        let text = format!("{},{transfers}", spec.endpoint);
        let is_safe = |b: u8| b.is_ascii_alphanumeric() || b".-:,[]".contains(&b);
        assert!(text.bytes().all(is_safe), "{text}");
        assert_eq!(text.matches(',').count(), commas, "{text}");
        assert!(spec.dp_size > 0 && spec.endpoint.port > 0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::config::Config;

    fn parse(payload: &[u8]) -> Result<Registration, Invalid> {
        super::parse(payload, &Config::for_test("").workers, false)
    }

    fn today_with(key: &str, value: Value) -> Vec<u8> {
        let mut payload = json!({
            "type": "P", "http_address": "192.0.2.1:8100", "dp_size": 2, "tp_size": 8,
            "zmq_address": "host:192.0.2.1,handshake:6301,notify:61005", "transfer_mode": "WRITE",
        });
        payload[key] = value;
        rmp_serde::to_vec(&payload).unwrap()
    }

    #[test]
    fn both_forms_describe_the_same_worker() {
        let today = parse(&today_with("added_later", json!([1, {"a": 2}]))).unwrap();
        assert_eq!(today.spec.endpoint.url(), "http://192.0.2.1:8100");
        assert_eq!(
            today.spec.moriio.as_ref().unwrap().zmq_address(),
            "host:192.0.2.1,handshake:6301,notify:61005"
        );
        assert_eq!(today.lifetime, Duration::from_millis(10_500));

        let old = json!({
            "type": "register", "role": "P", "index": "7", "handshake_port": 6301, "notify_port": 61005,
            "request_address": "http://192.0.2.1:8100/v1/completions",
            "dp_size": 2, "tp_size": 8, "transfer_mode": "WRITE",
        });
        let old = parse(&rmp_serde::to_vec(&old).unwrap()).unwrap();
        let mut expected = today.spec;
        expected.moriio.as_mut().unwrap().old_form = true;
        assert_eq!(
            old,
            Registration {
                spec: expected,
                lifetime: Duration::from_millis(17_500)
            }
        );
    }

    #[test]
    fn a_bad_field_is_named() {
        for (key, value) in [
            ("type", json!("X")),
            ("http_address", json!("192.0.2.1")),
            ("http_address", json!("192.0.2.1:0")),
            ("http_address", json!("169.254.169.254:80")),
            ("http_address", json!("a\r\nX-Evil: 1")),
            ("zmq_address", json!("192.0.2.1:14579")),
            ("zmq_address", json!("host:0.0.0.0,handshake:1,notify:2")),
            (
                "zmq_address",
                json!("host:x___decode_addr_y,handshake:1,notify:2"),
            ),
            ("zmq_address", json!("host:a,handshake:+1,notify:2")),
            ("dp_size", json!(0)),
            ("dp_size", json!(1u64 << 40)),
            ("tp_size", json!(-1)),
            ("tp_size", Value::Null),
            ("transfer_mode", json!("read")),
        ] {
            let invalid = parse(&today_with(key, value.clone())).unwrap_err();
            assert_eq!(invalid.field, key, "{value}");
        }
    }

    proptest! {
        #![proptest_config(crate::util::testing::seeded(1024))]

        #[test]
        fn no_host_text_or_damaged_byte_gets_into_an_id(
            host in "[a-z0-9_.,:\\[\\]\r\n\" -]{0,12}",
            at in any::<prop::sample::Index>(),
            byte in any::<u8>(),
        ) {
            check_is_harmless(&today_with("http_address", format!("{host}:80").into()));
            let mut payload = today_with("zmq_address", format!("host:{host},handshake:1,notify:9").into());
            check_is_harmless(&payload);
            *at.get_mut(&mut payload) = byte;
            check_is_harmless(&payload);
        }
    }
}
