//! Turns llm-d's flags into the proxy's settings, and checks them against each other.

use std::{
    env,
    ffi::OsString,
    net::{Ipv6Addr, TcpListener},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{FromArgMatches, Parser};

use super::{
    arguments,
    declared::{AbsentFeatures, Flags, Moriio, Stage, TlsVersion},
    proxy_flags,
};
use crate::{
    config::{
        Config, ConnectorName, EngineName, Instance, ListenAddress, PolicyName, PoolGroup,
        PoolName, SidecarSettings, WriteOrder, WriteSettings,
    },
    net::Host,
    role::Role,
};

/// Like [`Config::load`], for a sidecar.
pub(crate) fn load(words: Vec<OsString>) -> Result<(Config, Vec<String>)> {
    let (matches, mut warnings) = arguments::parse(words)?;
    let flags = Flags::from_arg_matches(&matches)?;
    warnings.extend(check_absent(&flags.absent)?);
    warnings.extend(flags.stray_words.iter().map(|word| {
        format!("the word {word} has no effect: a switch is turned off as in --secure-proxy=false")
    }));
    let mut config = config(&flags)?;
    proxy_flags::apply(&matches, &mut config)?;
    Ok((config, warnings))
}

/// The proxy's defaults, with what llm-d's flags change.
fn config(flags: &Flags) -> Result<Config> {
    let (connector, write_order) = connector(flags)?;
    let mut config = Config::try_parse_from(["pdproxy"])?;
    config.workers.kv_connector = connector;
    let settings = settings(flags, config.workers.expected_engine())?;

    // The gateway chooses the workers, so the sidecar neither ejects any nor follows their caches. It
    // reads its own worker's metrics only for the size of its cache, and to notice a restart.
    config.workers.chosen_by_gateway = true;
    config.workers.disaggregated = true;
    config.workers.allow_stale_pairs = true;
    config.breaker.disabled = true;
    config.routing.decode_fallback = true;
    config.routing.kv_events.no_kv_events = true;
    config.routing.policy = Some(PolicyName::Random);
    config.routing.load_check_interval = Duration::from_secs(5);

    let host = flags.host.clone().unwrap_or_else(all_interfaces);
    let more_ports = (1..settings.ports).map(|rank| ListenAddress::new(&host, flags.port + rank));
    config.serving.also_listen = more_ports.collect();
    if let Some((own_host, port)) = metrics_address(flags) {
        config.serving.prometheus_host = if own_host.is_empty() { &host } else { own_host }.into();
        config.serving.prometheus_port = port;
    }
    config.serving.host = host;
    config.serving.port = flags.port;
    if flags.secure_proxy
        && let Some(folder) = &flags.cert_path
    {
        config.access.tls_cert_path = Some(format!("{}/tls.crt", folder.display()).into());
        config.access.tls_key_path = Some(format!("{}/tls.key", folder.display()).into());
    }
    config.workers.write_order = write_order;
    if flags.moriio.parallel_dispatch {
        config.deadlines.prefill = Some(flags.moriio.prefill_wait);
    }
    config.telemetry.log_level = flags.zap_log_level;
    config.telemetry.enable_trace = flags.tracing;
    config.sidecar = Some(settings);
    Ok(config)
}

/// An IPv6 listener takes IPv4 too, but a pod may have no IPv6.
fn all_interfaces() -> String {
    let has_ipv6 = TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).is_ok();
    if has_ipv6 { "::" } else { "0.0.0.0" }.to_owned()
}

fn metrics_address(flags: &Flags) -> Option<(&str, u16)> {
    match (flags.metrics_port, &flags.metrics_address) {
        (0, None) => None,
        (0, Some(address)) => Some((&address.host, address.port)),
        (port, _) => Some(("", port)),
    }
}

fn connector(flags: &Flags) -> Result<(ConnectorName, WriteOrder)> {
    let older = flags.older.connector.as_deref();
    let name = flags.kv_connector.as_deref().or(older).unwrap_or("nixlv2");
    let moriio = &flags.moriio;
    Ok(match (name, moriio.write_mode, moriio.parallel_dispatch) {
        (_, false, true) => bail!("--moriio-parallel-dispatch needs --moriio-write-mode"),
        ("nixlv2", false, _) => (ConnectorName::Nixl, WriteOrder::Serial),
        ("nixlv2", true, false) => (ConnectorName::Moriio, WriteOrder::Serial),
        ("nixlv2", true, true) => (ConnectorName::Moriio, WriteOrder::Auto),
        ("mooncake", false, _) => (ConnectorName::Mooncake, WriteOrder::Auto),
        ("sglang", false, _) => (ConnectorName::Sglang, WriteOrder::Auto),
        ("mooncake" | "sglang", true, _) => {
            bail!("--moriio-write-mode needs --kv-connector nixlv2")
        }
        _ => {
            bail!("--kv-connector {name} is not supported: pdproxy has nixlv2, mooncake and sglang")
        }
    })
}

fn settings(flags: &Flags, engine: EngineName) -> Result<SidecarSettings> {
    let (older, moriio, ports) = (&flags.older, &flags.moriio, flags.data_parallel_size);
    let first_decode_port = flags.model_server_port.or(older.vllm_port).unwrap_or(8200);
    for (flag, first) in [
        ("--port", flags.port),
        ("--model-server-port", first_decode_port),
    ] {
        ensure!(
            first.checked_add(ports - 1).is_some(),
            "{flag} {first} leaves no room for the {ports} ports of --data-parallel-size"
        );
    }
    ensure!(
        flags.port.abs_diff(first_decode_port) >= ports,
        "--port and --model-server-port overlap, so the sidecar would send requests to itself"
    );
    let roles = |stages: &[Stage], prefill: bool, decode: bool| {
        let prefill = (prefill || stages.contains(&Stage::Prefiller)).then_some(Role::Prefill);
        let decode = (decode || stages.contains(&Stage::Decoder)).then_some(Role::Decode);
        prefill.into_iter().chain(decode).collect()
    };
    let names_pool = flags.inference_pool.is_some() || older.inference_pool_name.is_some();
    let checks_pool = flags.enable_ssrf_protection.unwrap_or(names_pool);
    let pod_address = env::var("POD_IP").ok().and_then(|text| text.parse().ok());
    Ok(SidecarSettings {
        first_port: flags.port,
        first_decode_port,
        ports,
        instance_ranks: moriio.dp_size,
        pod_address,
        samples_prefill: flags.enable_prefiller_sampling,
        pool: checks_pool.then(|| pool(flags)).transpose()?,
        only_private_prefill: !checks_pool && flags.enable_ssrf_protection.is_none(),
        trusted_sidecars: flags.trusted_sidecars.clone(),
        prefill_retries: flags.prefill_max_retries,
        prefill_retry_pause: flags.prefill_retry_backoff,
        engine,
        bootstrap_port: match engine {
            EngineName::Vllm => Some(flags.mooncake_bootstrap_port),
            EngineName::Sglang => flags.sglang_bootstrap_port,
        },
        write: moriio
            .write_mode
            .then(|| write_settings(moriio, ports))
            .transpose()?,
        serves_metrics: metrics_address(flags).is_some(),
        signs_own_certificate: flags.secure_proxy && flags.cert_path.is_none(),
        needs_tls_1_3: flags.tls_min_version == TlsVersion::V1_3,
        cipher_suites: flags.tls_cipher_suites.clone(),
        tls_roles: roles(
            &flags.enable_tls,
            older.prefiller_use_tls,
            older.decoder_use_tls,
        ),
        unverified_roles: roles(
            &flags.tls_insecure_skip_verify,
            older.prefiller_tls_insecure_skip_verify,
            older.decoder_tls_insecure_skip_verify,
        ),
    })
}

fn pool(flags: &Flags) -> Result<(PoolGroup, PoolName)> {
    let name = match (&flags.inference_pool, &flags.older.inference_pool_name) {
        (Some(pool), _) => pool.clone(),
        (None, Some(name)) => format!("{}/{name}", flags.older.inference_pool_namespace)
            .parse()
            .map_err(|_| anyhow!("--inference-pool-name or its namespace is not a valid name"))?,
        (None, None) => bail!("--enable-ssrf-protection needs --inference-pool or INFERENCE_POOL"),
    };
    Ok((flags.pool_group, name))
}

/// A worker that is told of a rank or a node which does not exist hangs, so the sizes must add up.
fn write_settings(flags: &Moriio, ports: u16) -> Result<WriteSettings> {
    let own_host = flags.own_host.clone();
    let own_host = own_host.context("--moriio-write-mode needs --moriio-local-pod-ip or POD_IP")?;
    let dp_size = match flags.dp_size {
        1 => ports,
        given => given,
    };
    let spans_nodes = flags.prefill_nodes.len().max(flags.decode_nodes.len()) > 1;
    let ranks_per_node = if spans_nodes {
        flags.ranks_per_node
    } else {
        dp_size
    };
    let instance = |flag: &str, nodes: &[Host], handshake_port, notify_port| {
        let count = nodes.len();
        ensure!(
            count <= 1 || count * usize::from(ranks_per_node) == usize::from(dp_size),
            "{flag} names {count} nodes, so --moriio-dp-size must be {count} times --moriio-dp-size-local"
        );
        let nodes = if count > 1 { nodes } else { &[] };
        Ok(Instance {
            handshake_port,
            notify_port,
            nodes: nodes.to_vec(),
        })
    };
    let settings = WriteSettings {
        own_host,
        prefill: instance(
            "--moriio-remote-hosts",
            &flags.prefill_nodes,
            flags.prefill_handshake_port,
            flags.prefill_notify_port,
        )?,
        decode: instance(
            "--moriio-decode-hosts",
            &flags.decode_nodes,
            flags.decode_handshake_port,
            flags.decode_notify_port,
        )?,
        tp_size: flags.tp_size,
        dp_size,
        ranks_per_node,
        resolve_every: flags.resolve_every,
        resolve_timeout: flags.resolve_timeout,
    };
    ensure!(
        ports == 1 || ports == ranks_per_node,
        "--data-parallel-size must be 1, or {ranks_per_node} as the MoRI-IO flags say: several nodes need --moriio-remote-hosts and --moriio-decode-hosts"
    );
    Ok(settings)
}

/// Fails for a flag that cannot be left out, and returns a warning for each that can.
fn check_absent(flags: &AbsentFeatures) -> Result<Vec<String>> {
    ensure!(
        flags.ec_connector.is_none(),
        "--ec-connector is not supported: pdproxy has no encoder stage"
    );
    ensure!(
        flags.metrics_cert_dir.is_none(),
        "--metrics-cert-dir is not supported: the metrics port has no TLS"
    );
    const NO_PULL: &str = "prefixes are not pulled from other workers";
    const ONE_FORMAT: &str = "the log's form is set by --log-format";
    let ignored = [
        ("enable-p2p-pull", flags.enable_p2p_pull, NO_PULL),
        (
            "p2p-connector-port",
            flags.p2p_connector_port.is_some(),
            NO_PULL,
        ),
        (
            "decode-chunk-size",
            flags.decode_chunk_size > 0,
            "each answer comes from one decode leg",
        ),
        (
            "max-idle-conns-per-host",
            flags.max_idle_conns_per_host.is_some(),
            "each thread keeps up to 256 idle connections to a worker",
        ),
        ("zap-devel", flags.zap_devel, ONE_FORMAT),
        ("zap-encoder", flags.zap_encoder.is_some(), ONE_FORMAT),
        (
            "zap-stacktrace-level",
            flags.zap_stacktrace_level.is_some(),
            ONE_FORMAT,
        ),
        (
            "zap-time-encoding",
            flags.zap_time_encoding.is_some(),
            ONE_FORMAT,
        ),
        ("v", flags.verbosity.is_some(), "use --zap-log-level"),
    ];
    let given = ignored.into_iter().filter(|&(_, is_given, _)| is_given);
    Ok(given
        .map(|(flag, _, why)| format!("--{flag} has no effect: {why}"))
        .collect())
}
