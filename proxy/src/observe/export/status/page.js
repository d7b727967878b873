"use strict";
const REFRESH_MS = 2000;
// The proxy keeps this many samples, two seconds apart.
const SAMPLES = 150;
const MAX_ROWS = 1000;
const MAX_ALERTS = 4;
const MAX_WARNINGS = 20;
const CHARTS = [
  { key: "arrivals", title: "Arriving requests", unit: "/s" },
  { key: "failures", title: "Failed requests", unit: "/s" },
  { key: "events", title: "Streamed events", unit: "/s" },
  { key: "first_token_ms", title: "Mean first token", unit: " ms" },
  { key: "on_time", title: "On time", unit: "%", factor: 100 },
  { key: "hit_rate", title: "Cache hits", unit: "%", factor: 100 },
];
// The lower a level's number, the higher up its workers stand.
const ORDER = { bad: 0, warn: 1, good: 2, expected: 3 };

// The latest status, when it came, and whether the proxy has failed to answer since.
let latest, answeredAt, isStale;
// The names of the workers whose ranks the reader has unfolded.
const unfolded = new Set();

// Strings become text nodes, so no name is ever read as markup.
function element(tag, attributes, ...children) {
  const isSvg = tag === "svg" || tag === "path";
  const node = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// Makes `shown` equal to `fresh`, but keeps its nodes. Replacing them would clear the reader's selection.
function update(shown, fresh) {
  if (shown.nodeType === Node.TEXT_NODE) {
    if (shown.data !== fresh.data) shown.data = fresh.data;
    return;
  }
  for (const { name, value } of fresh.attributes) shown.setAttribute(name, value);
  const byKey = (parent) => new Map([...parent.childNodes].map((node, index) => [node.dataset?.key ?? `${index} ${node.nodeName}`, node]));
  const [old, wanted] = [byKey(shown), byKey(fresh)];
  for (const [key, node] of old) if (!wanted.has(key)) node.remove();
  let next = shown.firstChild;
  for (const [key, node] of wanted) {
    const kept = old.get(key);
    if (kept) update(kept, node);
    if (kept === next) next = next.nextSibling;
    else shown.insertBefore(kept ?? node, next);
  }
}

// A row that moves would lose the selection too, so that is put back.
function keepingSelection(change) {
  const selection = getSelection();
  const ends = () => [selection.anchorNode, selection.anchorOffset, selection.focusNode, selection.focusOffset];
  const [wasEmpty, before] = [selection.isCollapsed, ends()];
  change();
  const [anchor, start, focus, end] = before;
  if (wasEmpty || ends().every((part, index) => part === before[index]) || !anchor.isConnected || !focus.isConnected) return;
  const within = (node, offset) => Math.min(offset, node.length ?? node.childNodes.length);
  selection.setBaseAndExtent(anchor, within(anchor, start), focus, within(focus, end));
}

function number(value, unit = "") {
  if (value == null) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 }) + unit;
}

const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);
const seconds = (ms) => (ms < 120_000 ? number(ms / 1000, " s") : `${Math.round(ms / 60_000)} min`);
const capital = (text) => text[0].toUpperCase() + text.slice(1);
const countOf = ({ role, serving, total, drained }) => `${serving} of ${total - drained} ${role}${drained ? ` (${drained} drained)` : ""}`;
const serving = (roles) => roles.map(countOf).join(", ");

// The least of 1, 2, 5, 10, 20 and so on that no value exceeds.
function topOfScale(values) {
  const highest = Math.max(...values, 1);
  const power = 10 ** Math.floor(Math.log10(highest));
  return [1, 2, 5, 10].map((step) => step * power).find((top) => top >= highest);
}

// The latest value is at the right edge. A missing one leaves a gap.
function plot(values, top) {
  const point = (value, index) => `${SAMPLES - values.length + index} ${1 - value / top}`;
  const steps = values.map((value, index) => (value == null ? "" : `${values[index - 1] == null ? "M" : "L"}${point(value, index)}h0`));
  return element("svg", { viewBox: `0 0 ${SAMPLES - 1} 1`, preserveAspectRatio: "none" }, element("path", { d: steps.join("") }));
}

function chart(trends, { key, title, unit, factor = 1 }) {
  const values = trends.map((sample) => (sample[key] == null ? null : sample[key] * factor));
  const top = unit === "%" ? 100 : topOfScale(values);
  const ends = (kind, ...texts) => element("div", { class: kind }, ...texts.map((text) => element("span", {}, text)));
  const times = isStale ? ends("times", "−5 min", "then") : ends("times", "5 min ago", "now");
  const axes = element("div", { class: "chart" }, ends("scale", number(top, unit), "0"), plot(values, top), times);
  return element("div", { class: "card", "data-key": title }, element("span", { class: "faint" }, title), element("b", {}, number(values.at(-1), unit)), axes);
}

// `columns` maps each heading to its class. A row's cell is its content, or that with a class of its own.
function table(title, columns, rows, note = "") {
  const headings = Object.keys(columns);
  const cell = (row, heading) => {
    const [content, kind = ""] = [row.cells[heading] ?? []].flat();
    return element("td", { class: `${columns[heading]} ${kind}`, "data-heading": heading }, ...(content ? [content] : []));
  };
  const line = (row) => element("tr", { "data-key": row.key, class: row.continues ? "" : "first" }, ...headings.map((heading) => cell(row, heading)));
  const head = element("thead", {}, element("tr", {}, ...headings.map((heading) => element("th", { class: columns[heading] }, heading))));
  const parts = [element("h2", {}, title), element("table", {}, head, element("tbody", {}, ...rows.map(line)))];
  return element("section", { class: "card", "data-key": title }, ...parts, element("div", { class: "faint" }, note));
}

function whyGone(worker) {
  const [level, note] = worker.was_expected ? ["expected", "left as expected"] : worker.is_replaced ? ["expected", "replaced, and gone"] : ["bad", "gone"];
  return { level, text: `${note} ${worker.was_expected ? "at" : "since"} ${new Date(worker.at).toLocaleTimeString()}: ${worker.cause}` };
}

// Those that are present and those that are gone, with trouble first.
function workersOf(status) {
  const all = [...status.workers, ...status.gone.map((worker) => ({ ...worker, condition: whyGone(worker) }))];
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  return all.sort((a, b) => ORDER[a.condition.level] - ORDER[b.condition.level] || byName(b.role, a.role) || byName(a.name, b.name));
}

// The load of several ranks is their sum, and their KV and their time are those of the worst.
function loadOf(ranks) {
  const known = (key) => ranks.map((rank) => rank[key]).filter((value) => value != null);
  const sum = (key) => known(key).reduce((a, b) => a + b, 0);
  const worst = (key) => (known(key).length ? Math.max(...known(key)) : null);
  return { Legs: number(sum("legs")), Work: number(sum("work")), KV: percent(worst("kv_usage")), "First output": number(worst("first_output_ms"), " ms") };
}

function rowsOf(worker) {
  const { name, ranks, condition } = worker;
  const cells = { Worker: worker.daemon ? `${name} via ${worker.daemon}` : name, Role: worker.role, Model: worker.model ?? "–", State: [condition.text, condition.level] };
  if (!ranks) return [{ key: name, cells }];
  const wait = Math.max(worker.first_token_wait_ms, worker.answer_wait_ms, worker.next_token_wait_ms);
  const [top, isOpen] = [topOfScale(worker.trend), unfolded.has(name) && ranks.length > 1];
  const fold = { "data-worker": name, "aria-expanded": isOpen, "aria-label": `${ranks.length} ranks of ${name}` };
  Object.assign(cells, loadOf(ranks), {
    Failed: [number(worker.recent_failures), worker.recent_failures && condition.state !== "recovered" ? "bad" : ""],
    "Oldest wait": [seconds(wait), ["slow", "stalled"].includes(condition.state) ? "bad" : ""],
    Ranks: ranks.length > 1 ? element("button", fold, `${ranks.length}`) : "1",
    RTT: number(worker.rtt_ms, " ms"),
    Resent: number(worker.retransmits),
    "Legs, last 5 min": element("div", { class: "recent" }, plot(worker.trend, top), `0–${top}`),
  });
  const rankRow = (rank, index) => ({ key: `${name} ${index}`, continues: true, cells: { Ranks: `rank ${index}`, ...loadOf([rank]) } });
  return [{ key: name, cells }, ...(isOpen ? ranks.map(rankRow) : [])];
}

function workerTable(workers) {
  const columns = {
    Worker: "text", Role: "text", Model: "text model", State: "text state", Failed: "", "Oldest wait": "",
    Ranks: "", Legs: "", Work: "", KV: "", "First output": "", RTT: "", Resent: "", "Legs, last 5 min": "trend",
  };
  const hidden = workers.length - MAX_ROWS;
  const note = workers.length === 0 ? "No worker is known yet." : hidden > 0 ? `${hidden} more are not shown. None is worse off than these.` : "";
  return table("Workers", columns, workers.slice(0, MAX_ROWS).flatMap(rowsOf), note);
}

// Each item is a level and a text.
function notices(key, items, limit) {
  const more = items.length > limit ? [["expected", `And ${items.length - limit} more.`]] : [];
  const lines = [...items.slice(0, limit), ...more].map(([level, text]) => element("li", { "data-level": level }, text));
  return element("ul", { class: "notices", "data-key": key }, ...lines);
}

function alerts(workers) {
  const troubled = workers.filter((worker) => ORDER[worker.condition.level] < ORDER.good);
  return notices("Alerts", troubled.map(({ role, name, condition }) => [condition.level, `${capital(role)} worker ${name} is ${condition.text}`]), MAX_ALERTS);
}

function busy({ ratio, condition }) {
  if (ratio == null) return "–";
  const fill = element("span", { style: `width: ${Math.min(100 * ratio, 100)}%` });
  return element("div", { class: "busy" }, element("span", { class: `bar ${condition.level}` }, fill), percent(ratio));
}

// `columns` maps each heading to its class and to a function that gives an item's cell.
function list(title, items, keyOf, columns) {
  const entries = Object.entries(columns);
  const each = (get) => Object.fromEntries(entries.map(([heading, column]) => [heading, get(column)]));
  const rows = items.slice(0, MAX_ROWS).map((item) => ({ key: keyOf(item), cells: each(([, cell]) => cell(item)) }));
  const note = items.length > MAX_ROWS ? `${items.length - MAX_ROWS} more are not shown.` : "";
  return rows.length ? [table(title, each(([kind]) => kind), rows, note)] : [];
}

function roleTable(status) {
  const waiting = (load) => Object.entries(load.waiting).filter(([, count]) => count).map(([reason, count]) => `${count} for ${reason}`);
  return list("Roles", status.utilization, (load) => `${load.model} ${load.role}`, {
    Model: ["text model", (load) => load.model || "–"],
    Role: ["text", (load) => load.role],
    State: ["text state", (load) => [load.condition.text, load.condition.level]],
    Workers: ["", (load) => number(load.workers)],
    Requests: ["", (load) => number(load.requests)],
    Busy: ["", busy],
    Waiting: ["", (load) => waiting(load).join(", ") || "0"],
    "Working set": ["", (load) => percent(load.cache_size ? load.working_set / load.cache_size : null)],
  });
}

function details(status) {
  const daemonStates = { lease: ["has stopped renewing its Lease", "renews its Lease"], hints: ["cannot be reached for hints", "gets this daemon's hints"] };
  return [
    ...list("Tenants at this daemon", status.tenants, (tenant) => tenant.name, {
      Tenant: ["text", (tenant) => tenant.name],
      Priority: ["", (tenant) => `${tenant.priority}`],
      Weight: ["", (tenant) => `${tenant.weight}`],
      Open: ["", (tenant) => number(tenant.open)],
      Queued: ["", (tenant) => number(tenant.queued)],
      "Oldest wait": ["", (tenant) => seconds(tenant.oldest_wait_ms)],
      Refused: ["", (tenant) => number(tenant.refused)],
      Tokens: ["", (tenant) => number(tenant.tokens)],
    }),
    ...list("Groups", status.groups, (group) => `${group.model} ${group.name}`, {
      Group: ["text model", (group) => group.name],
      Model: ["text model", (group) => group.model ?? "–"],
      Weight: ["", (group) => number(group.weight)],
      Serving: ["wide", (group) => serving(group.roles)],
    }),
    ...list("Other daemons", status.other_daemons, (daemon) => daemon.name, {
      Daemon: ["text", (daemon) => daemon.name],
      State: ["text state", (daemon) => [daemonStates[daemon.known_by][+daemon.is_up], daemon.is_up ? "good" : "bad"]],
    }),
  ];
}

function showVerdict({ level, state, text }) {
  update(document.getElementById("verdict"), element("span", { class: level }, capital(text)));
  document.title = `${level === "good" ? "" : "⚠ "}${capital(state)} · pdproxy`;
}

function showFigures(status) {
  const summary = `Version ${status.version} · open requests ${number(status.open_requests)} · oldest wait for a first token ${seconds(status.oldest_wait_ms)}`;
  const workers = workersOf(status);
  update(document.getElementById("figures"), element("main", {},
    element("p", { class: "summary faint" }, summary),
    alerts(workers),
    element("div", { class: "charts" }, ...CHARTS.map((one) => chart(status.trends, one))),
    notices("Warnings", status.warnings.map((text) => ["warn", text]), MAX_WARNINGS),
    ...roleTable(status),
    workerTable(workers),
    element("div", { class: "details" }, ...details(status)),
  ));
}

function show() {
  document.body.classList.toggle("stale", isStale);
  if (isStale) {
    const age = latest ? `, so these figures are ${seconds(Math.round((Date.now() - answeredAt) / 1000) * 1000)} old` : "";
    showVerdict({ level: "bad", state: "no answer", text: `the proxy does not answer${age}` });
  } else {
    const counts = latest.roles.length ? ` · ${serving(latest.roles)}` : "";
    showVerdict({ ...latest.verdict, text: latest.verdict.text + counts });
  }
  if (latest) showFigures(latest);
}

async function refresh() {
  try {
    const answer = await fetch("status.json", { signal: AbortSignal.timeout(5000) });
    if (!answer.ok) throw new Error(answer.statusText);
    [latest, answeredAt, isStale] = [await answer.json(), Date.now(), false];
  } catch {
    isStale = true;
  }
  setTimeout(refresh, REFRESH_MS);
  try {
    keepingSelection(show);
  } catch (error) {
    // Another release may have taken over since the page was loaded.
    document.body.classList.add("stale");
    showVerdict({ level: "bad", state: "out of date", text: "this page cannot read the proxy's status: reload it" });
    throw error;
  }
}

document.addEventListener("click", ({ target }) => {
  const name = target.dataset?.worker;
  if (!name) return;
  if (!unfolded.delete(name)) unfolded.add(name);
  show();
});
refresh();
