//! The shell completions and the man pages, which must keep up with `--help`.

use std::fs;

use crate::support::*;

async fn subcommands() -> Vec<String> {
    let help = run(command(&format!("{BINARY} --help")), "").await;
    let (_, list) = help.split_once("Other commands:").unwrap();
    let names = list
        .lines()
        .filter_map(|line| line.strip_prefix("  pdproxy ")?.split(' ').next());
    let names: Vec<_> = names.map(str::to_owned).collect();
    assert!(names.contains(&"status".to_owned()), "{help}");
    names
}

/// Returns what bash offers for the last of these words.
async fn offered(words: &str) -> Vec<String> {
    let script = format!(
        r#"source <({BINARY} completions bash)
        COMP_WORDS=(pdproxy {words})
        COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
        _pdproxy pdproxy "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[@]}}""#
    );
    let offers = run(command("bash"), &script).await;
    offers.split_whitespace().map(str::to_owned).collect()
}

#[tokio::test]
async fn bash_completes_subcommands_flags_and_values() {
    for name in subcommands().await {
        assert_eq!(offered(&name[..name.len() - 1]).await, [name]);
    }
    for (typed, offer) in [
        ("--kv-conn", "--kv-connector"),
        ("--kv-connector ni", "nixl"),
        ("doctor --kv-conn", "--kv-connector"),
        ("worker-config --mode w", "write"),
    ] {
        assert_eq!(offered(typed).await, [offer], "{typed}");
    }
}

#[tokio::test]
async fn each_command_has_a_man_page_with_every_flag_of_its_help() {
    let folder = tempfile::tempdir().unwrap();
    let pages = folder.path().join("man1");
    let mut write = command(&format!("{BINARY} man-pages"));
    write.arg(&pages);
    run(write, "").await;
    for name in [vec![String::new()], subcommands().await].concat() {
        let file = format!("pdproxy-{name}.1").replace("-.", ".");
        let page = fs::read_to_string(pages.join(&file)).unwrap();
        let page = page.replace("\\-", "-");
        let help = run(command(&format!("{BINARY} {name} --help")), "").await;
        let first_words = help.lines().flat_map(|line| line.split_whitespace().next());
        let flags = first_words.filter(|word| word.starts_with('-'));
        let flags: Vec<_> = flags
            .filter_map(|flag| flag.split([',', '.', '[']).next())
            .collect();
        assert!(!flags.is_empty(), "{help}");
        for flag in flags {
            assert!(page.contains(flag), "{file} lacks {flag}");
        }
    }
}
