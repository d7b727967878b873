//! `--config` as it is read at the start, with `--check`, `--print-config`, the schema and the help.

use std::{fs, process::Command};

use super::ConfigFile;
use crate::support::*;

const WHOLE: &str = r#"
vllm-pd-disaggregation = true
kv-connector = "mooncake"
prefill = ["http://10.0.0.1:8100 8998", "10.0.0.2:8100"]
decode = "10.0.0.3:8200"
port = 28000
kv-hold-secs = "2m"
cache-threshold = 0.5
request-id-headers = []
client-api-key = ["first-secret", "second secret"]
otlp-traces-endpoint = "https://user:third-secret@collector:4318"

[groups."/models/v1"]
weight = 99.5

[groups.v2]
weight = 0.5
force = true

[workers."http://10.0.0.3:8200"]
group = "v2"
weight = 2
drain = "move"
"#;

/// Whether it succeeded, and all that it printed.
fn pdproxy(flags: &str, variables: &[(&str, &str)]) -> (bool, String) {
    let mut command = Command::new(BINARY);
    command.env_clear().envs(variables.iter().copied());
    let output = command.args(flags.split_whitespace()).output().unwrap();
    let text = String::from_utf8([output.stdout, output.stderr].concat());
    (output.status.success(), text.unwrap())
}

fn printed(file: &ConfigFile, flags: &str, variables: &[(&str, &str)]) -> String {
    let (is_valid, text) = pdproxy(
        &format!("{} --print-config {flags}", file.flag()),
        variables,
    );
    assert!(is_valid, "{text}");
    text.replace(file.beside("").to_str().unwrap(), "")
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let file = ConfigFile::new(
        "port = 1\nshards = 1\nqueue-size = 1\naccess-log = true\nhost = 'file'\nsession-idle-secs = 1",
    );
    let variables = [
        ("PDPROXY_PORT", "2"),
        ("PDPROXY_SHARDS", "2"),
        ("PDPROXY_ACCESS_LOG", "false"),
        ("PDPROXY_HOST", ""),
        ("VLLM_ROUTER_SLL_SESSION_EXPIRATION_IN_S", "2"),
    ];
    let text = printed(&file, "--port 3", &variables);
    for line in [
        "port = 3  # the command line",
        "shards = 2  # PDPROXY_SHARDS",
        "access-log = false  # PDPROXY_ACCESS_LOG",
        "session-idle-secs = 2  # VLLM_ROUTER_SLL_SESSION_EXPIRATION_IN_S",
        "queue-size = 1  # pdproxy.toml, line 3",
        "host = \"file\"  # pdproxy.toml, line 5",
        "# kv-hold-secs = 60  # the default",
        "# state-file is not set",
    ] {
        assert!(
            text.lines().any(|printed| printed == line),
            "{line}: {text}"
        );
    }
    let (_, warnings) = pdproxy(&format!("{} --check --port 3", file.flag()), &[]);
    assert!(warnings.contains("`port` in --config has no effect: the command line overrides it"));
}

#[test]
fn what_is_printed_has_no_secret_and_reads_back_the_same_however_the_file_was_saved() {
    let values = |text: &str| {
        let text = printed(&ConfigFile::new(text), "", &[]);
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        lines
            .map(|line| line.split("  # ").next().unwrap().to_owned() + "\n")
            .collect::<String>()
    };
    assert!(!printed(&ConfigFile::new(WHOLE), "", &[]).contains("secret"));
    let first = values(WHOLE);
    for part in [
        r#"prefill = ["http://10.0.0.1:8100", 8998, "10.0.0.2:8100"]"#,
        "request-id-headers = []",
        "[workers.\"10.0.0.3:8200\"]\ndrain = \"move\"",
    ] {
        assert!(first.contains(part), "{part}: {first}");
    }
    assert_eq!(values(&first), first);
    assert_eq!(
        values(&format!("\u{feff}{}", WHOLE.replace('\n', " \r\n"))),
        first
    );
}

#[test]
fn a_mistake_names_its_line_and_the_nearest_key_and_quotes_no_secret() {
    for (text, message) in [
        (
            "kv_conector = 'nixl'",
            "line 2: there is no key `kv_conector`: the nearest is `kv-connector`",
        ),
        ("'--port' = 1", "the nearest is `port`"),
        ("[worker.'a:1']", "the nearest is `workers`"),
        (
            "sk-secret-9f8e7d6c5b4a39281706 = 1",
            "line 2: there is no such key",
        ),
        ("api-key = sk-secret", "line 2: "),
        (
            "api-key = ['sk-secret']",
            "line 2: `api-key` takes text or a number, and not this array",
        ),
        (
            "port = 70000",
            "line 2: invalid value '70000' for '--port <PORT>'",
        ),
        ("policy = 'fastest'", "[possible values: cache_aware"),
        (
            "access-log = 'yes'",
            "line 2: `access-log` is true or false",
        ),
        ("port = 1\nport = 2", "line 3: duplicate key"),
        (
            "check = true",
            "line 2: --check belongs on the command line",
        ),
        (
            "tls-cert-path = 'a'",
            "line 2: the following required arguments were not provided: --tls-key-path",
        ),
        (
            "decode = ['a:1']",
            "line 2: --prefill, --decode and --vllm-discovery-address need",
        ),
        (
            "worker-urls = ['a:1', 'a:1']",
            "line 2: --worker-urls: a:1 is named twice",
        ),
        ("epd-config = 'a'", "line 2: --epd-config is not supported"),
        (
            "[groups]\nv1 = 5",
            "line 3: expected a table such as [groups.\"NAME\"]",
        ),
        ("[groups.v1]", "line 2: this group has no `weight`"),
        (
            "[groups.v1]\nweight = '5%'",
            "line 3: a weight is a number from 0 to 1000000",
        ),
        (
            "[groups.v1]\nweight = 1\nport = 1",
            "line 4: `port` belongs above the first table",
        ),
        (
            "[workers.'a:1']\nwieght = 1",
            "line 3: there is no key `wieght`: the nearest is `weight`",
        ),
        (
            "[workers.'a:1']\ndrain = 'yes'",
            "line 3: `drain` is true, false or \"move\"",
        ),
        (
            "[workers.'a:1']\n[workers.'http://a:1']",
            "line 3: this worker has two tables",
        ),
        ("[workers.'a:b']", "line 2: this worker's address"),
    ] {
        let file = ConfigFile::new(&format!("# A comment\n{text}"));
        let (is_valid, output) = pdproxy(&format!("{} --check", file.flag()), &[]);
        assert!(
            !is_valid && output.contains(message) && !output.contains("secret"),
            "{text}: {output}"
        );
    }
}

#[test]
fn a_check_reads_every_file_from_the_configurations_folder_and_starts_nothing() {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let text = format!(
        "port = {port}\ntenants-file = 'tenants'\napi-key-file = 'key'\npeer-key-file = 'peer'\nstate-file = 'state'\nhealth-check-endpoint = '/ping'"
    );
    let file = ConfigFile::new(&text);
    let check = || {
        pdproxy(
            "--check",
            &[(
                "PDPROXY_CONFIG",
                file.beside("pdproxy.toml").to_str().unwrap(),
            )],
        )
    };
    for (name, content, flag) in [
        ("key", "a", "--api-key"),
        ("tenants", "[tenants.a]", "--tenants-file"),
        ("peer", "b", "--peer-key-file"),
    ] {
        let (is_valid, output) = check();
        assert!(!is_valid && output.contains(flag), "{output}");
        fs::write(file.beside(name), content).unwrap();
    }
    assert_eq!(check(), (true, "the configuration is valid\n".to_owned()));
    assert!(!file.beside("state").exists());

    fs::write(file.beside("state"), "{").unwrap();
    assert!(check().1.contains("state cannot be used") && file.beside("state").exists());
    file.write("tls-cert-path = 'key'\ntls-key-path = 'key'");
    assert!(matches!(check(), (false, output) if output.contains("--tls-")));
}

#[test]
fn the_help_opens_with_ten_flags() {
    let flags = |option| {
        let (_, text) = pdproxy(option, &[]);
        let names = text
            .lines()
            .filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
        names.map(str::to_owned).collect::<Vec<_>>()
    };
    let (short, long) = (flags("-h"), flags("--help"));
    assert!(
        short.len() == 10 && short[0] == "vllm-pd-disaggregation",
        "{short:?}"
    );
    assert!(long.starts_with(&short) && long.len() > 130, "{long:?}");
}

#[tokio::test]
async fn a_real_validator_takes_a_good_file_by_the_schema_and_finds_mistakes() {
    let Some(mut validate) = script("validate_toml") else {
        return;
    };
    let schema = file_with(pdproxy("schema", &[]).1);
    validate.arg(schema.path());
    let manual = include_str!("../../../docs/reference/configuration.md");
    let example = manual
        .split("```toml")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let good = [
        WHOLE.to_owned(),
        example.to_owned(),
        printed(&ConfigFile::new(example), "", &[]),
    ];
    let bad = [
        "prot = 1",
        "access-log = 1",
        "policy = 'fastest'",
        "[groups.a]",
        "[workers.'a:1']\ndrain = 'no'",
    ];
    let verdicts = run(validate, &json!([good, bad]).to_string()).await;
    assert_eq!(
        verdicts.trim(),
        "[[true, true, true], [false, false, false, false, false]]"
    );
}
