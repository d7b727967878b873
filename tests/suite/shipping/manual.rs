//! These tests keep the manual true: they run the commands of the tutorial, and follow
//! every link between the pages.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use clap::Parser;

use crate::support::*;

const GETTING_STARTED: &str = include_str!("../../../docs/tutorial.md");

/// One command of the page, and the output that the page shows for it.
struct Step {
    command: String,
    shown: Option<String>,
}

/// Returns a step for each `sh` block. A `text` block holds the output of the step before it.
fn steps(page: &str) -> Vec<Step> {
    let mut steps = Vec::new();
    for block in page.split("```").skip(1).step_by(2) {
        match block.split_once('\n').unwrap() {
            ("sh", command) => steps.push(Step {
                command: command.replace("\\\n", "").trim().to_owned(),
                shown: None,
            }),
            ("text", output) => steps.last_mut().unwrap().shown = Some(output.to_owned()),
            (language, _) => panic!("a block of {language:?} would not be checked"),
        }
    }
    steps
}

/// Splits text so that each piece is either all digits or has none.
fn digit_runs(text: &str) -> impl Iterator<Item = &str> {
    let runs = text
        .as_bytes()
        .chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    runs.map(|run| str::from_utf8(run).unwrap())
}

/// Chooses a free port for each one that the page names. They keep their order, because
/// `pdproxy status` sorts workers by address.
fn free_port_for_each(page: &str) -> BTreeMap<u16, u16> {
    let after_prefix = ["port ", "127.0.0.1:"]
        .into_iter()
        .flat_map(|prefix| page.split(prefix).skip(1));
    let named = after_prefix.filter_map(|rest| digit_runs(rest).next()?.parse().ok());
    let mut ports: BTreeMap<u16, u16> = named.map(|port| (port, 0)).collect();
    let first = free_ports(ports.len() as u16);
    for (port, free) in ports.values_mut().zip(first..) {
        *port = free;
    }
    ports
}

fn replace_ports(page: &str, ports: &BTreeMap<u16, u16>) -> String {
    let replace = |run: &str| match run.parse().ok().and_then(|port| ports.get(&port)) {
        Some(free) => free.to_string(),
        None => run.to_owned(),
    };
    digit_runs(page).map(replace).collect()
}

/// Returns a line's words, with each number replaced if the line reports a time or a rate.
fn stable_words(line: &str) -> Vec<&str> {
    const MEASUREMENTS: [&str; 6] = ["(s):", "/s):", "(ms):", "Peak ", "Each second:", "{phase="];
    let is_measured = MEASUREMENTS.iter().any(|mark| line.contains(mark));
    let is_id = |word: &str| word.len() == 32 && word.bytes().all(|b| b.is_ascii_hexdigit());
    let words = line
        .split(|c: char| c.is_whitespace() || "-_\"".contains(c))
        .filter(|word| !word.is_empty());
    words
        .map(|word| match word {
            _ if is_id(word) => "ID",
            _ if word.starts_with("@[") => "TIMESTAMP",
            _ if is_measured && word.parse().is_ok_and(f64::is_finite) => "NUMBER",
            _ => word,
        })
        .collect()
}

/// Compares output with what the page shows, where a line of `...` stands for any lines.
fn is_as_shown(output: &str, shown: &str) -> bool {
    fn lines(text: &str) -> Vec<Vec<&str>> {
        let lines = text.lines().filter(|line| !line.starts_with("date: "));
        let lines = lines.map(stable_words);
        lines.filter(|words| !words.is_empty()).collect()
    }
    fn matches(output: &[Vec<&str>], shown: &[Vec<&str>]) -> bool {
        match shown {
            [] => output.is_empty(),
            [gap, rest @ ..] if gap == &["..."] => {
                (0..=output.len()).any(|skipped| matches(&output[skipped..], rest))
            }
            [line, rest @ ..] => output.first() == Some(line) && matches(&output[1..], rest),
        }
    }
    matches(&lines(output), &lines(shown))
}

/// The reader's shell: an empty folder, with the proxy on the path.
struct Shell {
    folder: tempfile::TempDir,
    metrics_port: u16,
}

impl Shell {
    fn command(&self, script: &str) -> Command {
        let programs = Path::new(BINARY).parent().unwrap().display();
        let mut bash = Command::new("bash");
        bash.args(["-c", script])
            .current_dir(&self.folder)
            .env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()))
            .env("no_proxy", "127.0.0.1")
            // The page lets `pdproxy status` use the default port, which has been replaced too.
            .env("PDPROXY_PROMETHEUS_PORT", self.metrics_port.to_string());
        bash
    }

    async fn check(&self, command: &str, shown: &str) {
        // These two only look, so a reader repeats them until what was just started is up.
        let may_repeat = command.starts_with("pdproxy status") || command.starts_with("promtool");
        let give_up = Instant::now() + PATIENCE;
        eventually("the output is as shown", async || {
            let mut bash = self.command(command);
            let ran = tokio::task::spawn_blocking(move || bash.output().unwrap());
            let ran = ran.await.unwrap();
            let [output, errors] = [&ran.stdout, &ran.stderr].map(|s| String::from_utf8_lossy(s));
            let is_same = is_as_shown(&output, shown);
            assert!(
                is_same || (may_repeat && Instant::now() < give_up),
                "{command}\nprinted:\n{output}{errors}\nbut the page shows:\n{shown}"
            );
            is_same
        })
        .await;
    }
}

/// Runs the page's commands in order, except those of the programs named. Cargo has already built
/// the proxy, and the last section needs GPUs, so the test runs what lies between those two.
async fn follow_getting_started(except: &[&str]) {
    let (_, page) = GETTING_STARTED.split_once("\n## Start the proxy").unwrap();
    let (page, _) = page.split_once("\n## With real workers").unwrap();
    let ports = free_port_for_each(page);
    let shell = Shell {
        folder: tempfile::tempdir().unwrap(),
        metrics_port: ports[&29000],
    };
    let (mut workers, mut servers) = (Vec::new(), Vec::new());
    for Step { command, shown } in steps(&replace_ports(page, &ports)) {
        let program = command.split(' ').next().unwrap();
        match (command.strip_suffix('&'), shown) {
            _ if except.contains(&program) => {}
            // Cargo does not build another package's binary for a test. This is all that it does.
            (Some(job), None) if program == "pdproxy-sim" => {
                workers.push(Sim::start(SimConfig::parse_from(job.split_whitespace())).unwrap());
            }
            (Some(job), None) => {
                servers.push(Process::start(shell.command(&format!("exec {job}"))))
            }
            (None, None) => assert_eq!(run(shell.command(&command), "").await, ""),
            (None, Some(shown)) => shell.check(&command, &shown).await,
            (Some(job), Some(_)) => panic!("the output of {job} would not be checked"),
        }
    }
    assert_eq!(workers.len(), 2);
    for worker in &workers {
        assert!(worker.observed().take_violations().is_empty());
    }
}

#[tokio::test]
async fn getting_started_prints_what_it_shows() {
    if has_programs(&["curl", "prometheus", "promtool"]) {
        follow_getting_started(&["vllm"]).await;
    }
}

#[tokio::test]
#[ignore = "it needs vLLM, which `cargo xtask e2e manual` installs"]
async fn getting_started_prints_what_it_shows_with_vllm_bench_serve() {
    if has_programs(&["curl", "prometheus", "promtool", "vllm"]) {
        follow_getting_started(&[]).await;
    }
}

/// Returns a page without its code blocks.
fn prose(page: &Path) -> String {
    let text = fs::read_to_string(page).unwrap();
    text.split("```").step_by(2).collect()
}

/// Returns the anchor that GitHub gives each heading.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase();
        let kept = title.replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        kept.replace(' ', "-")
    };
    let prose = prose(page);
    let headings = prose.lines().filter(|line| line.starts_with('#'));
    headings.map(anchor).collect()
}

fn relative_links(page: &Path) -> Vec<String> {
    let prose = prose(page);
    let targets = prose.split("](").skip(1);
    let targets = targets.map(|rest| rest.split_once(')').unwrap().0.to_owned());
    targets.filter(|target| !target.contains("://")).collect()
}

/// The pages in a folder of the manual, and in the folders within it.
fn pages_in(folder: PathBuf) -> Vec<PathBuf> {
    let files = fs::read_dir(folder)
        .unwrap()
        .map(|file| file.unwrap().path());
    let files = files.flat_map(|path| {
        if path.is_dir() {
            pages_in(path)
        } else {
            vec![path]
        }
    });
    files
        .filter(|path| path.extension().is_some_and(|kind| kind == "md"))
        .collect()
}

#[test]
fn every_relative_link_and_anchor_resolves() {
    let mut broken = Vec::new();
    for page in pages_in(in_repository("docs").into())
        .into_iter()
        .chain(["README.md", "CHANGELOG.md"].map(|name| in_repository(name).into()))
    {
        for link in relative_links(&page) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = match file {
                "" => page.clone(),
                file => page.with_file_name(file),
            };
            let has_anchor = || anchor.is_empty() || anchors(&target).iter().any(|a| a == anchor);
            if !target.exists() || !has_anchor() {
                broken.push(format!("{}: {link}", page.file_name().unwrap().display()));
            }
        }
    }
    assert!(broken.is_empty(), "broken links: {broken:#?}");
}

#[test]
fn the_index_links_to_every_page() {
    let index = PathBuf::from(in_repository("docs/README.md"));
    let links = relative_links(&index);
    for page in pages_in(in_repository("docs").into()) {
        let link = page
            .strip_prefix(in_repository("docs"))
            .unwrap()
            .display()
            .to_string();
        assert!(
            page == index || links.contains(&link),
            "the index does not link to {link}"
        );
    }
}
