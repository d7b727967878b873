"use strict";
const REFRESH_MS = 2000;
// The proxy keeps this many samples, two seconds apart.
const SAMPLES = 150;
const MAX_ROWS = 2000;
const MAX_WARNINGS = 20;
// A worker that has kept a first token waiting for this long is not shown as well.
const SLOW_MS = 5000;
const CHARTS = [
  { key: "requests", title: "Clients' requests", unit: "/s" },
  { key: "failures", title: "Failed requests", unit: "/s" },
  { key: "events", title: "Streamed events", unit: "/s" },
  { key: "first_token_ms", title: "Mean first token", unit: " ms" },
  { key: "on_time", title: "On time", unit: "%", factor: 100 },
  { key: "hit_rate", title: "Cache hits", unit: "%", factor: 100 },
];
const STATES = { healthy: "good", starting: "warn", drained: "warn", leaving: "warn" };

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
    const isSelected = !getSelection().isCollapsed && getSelection().containsNode(shown, true);
    if (shown.data !== fresh.data && !isSelected) shown.data = fresh.data;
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

function number(value, unit = "") {
  if (value == null) return "–";
  return value.toLocaleString("en", { maximumFractionDigits: value < 1 ? 2 : value < 100 ? 1 : 0 }) + unit;
}

const percent = (share) => (share == null ? "–" : `${Math.round(100 * share)}%`);
const seconds = (ms) => (ms < 120_000 ? number(ms / 1000, " s") : `${Math.round(ms / 60_000)} min`);
const serving = (roles) => roles.map((role) => `${role.serving} of ${role.total} ${role.role}`).join(", ");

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
  const axes = element("div", { class: "chart" }, ends("scale", number(top, unit), "0"), plot(values, top), ends("times", "5 min ago", "now"));
  return element("div", { class: "card" }, element("span", { class: "faint" }, title), element("b", {}, number(values.at(-1), unit)), axes);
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

function stateOf(worker) {
  if (worker.state !== "healthy") {
    const cause = worker.cause ? `: ${worker.cause.replaceAll("_", " ")}` : "";
    return [worker.state + cause, STATES[worker.state] ?? "bad"];
  }
  if (worker.recent_failures > 0) return ["up, but failing", "warn"];
  return worker.first_token_wait_ms >= SLOW_MS ? ["up, but slow", "warn"] : ["healthy", "good"];
}

function rowsOf(worker) {
  const [wait, top] = [Math.max(worker.first_token_wait_ms, worker.answer_wait_ms), topOfScale(worker.trend)];
  const whole = {
    Worker: worker.daemon ? `${worker.name} via ${worker.daemon}` : worker.name,
    Role: worker.role,
    Model: worker.model ?? "–",
    State: stateOf(worker),
    Failed: [number(worker.recent_failures), worker.recent_failures ? "bad" : ""],
    "Oldest wait": [seconds(wait), worker.first_token_wait_ms >= SLOW_MS ? "bad" : ""],
    RTT: number(worker.rtt_ms, " ms"),
    Resent: number(worker.retransmits),
    "Legs, last 5 min": element("div", { class: "recent" }, plot(worker.trend, top), `0–${top}`),
  };
  return worker.ranks.map((rank, index) => {
    const own = { Rank: `${index}`, Legs: number(rank.legs), Work: number(rank.work), KV: percent(rank.kv_usage), "First output": number(rank.first_output_ms, " ms") };
    return { key: `${worker.name} ${index}`, continues: index > 0, cells: index > 0 ? own : { ...whole, ...own } };
  });
}

function goneRow(worker) {
  const state = [`gone since ${new Date(worker.at).toLocaleTimeString()}: ${worker.cause}`, worker.was_expected ? "faint" : "bad"];
  return { key: `${worker.name} 0`, cells: { Worker: worker.name, Role: worker.role, Model: worker.model ?? "–", State: state } };
}

function workerTable(status) {
  const all = [...status.workers, ...status.gone].sort((a, b) => b.role.localeCompare(a.role) || a.name.localeCompare(b.name));
  const rows = [];
  let hidden = 0;
  for (const worker of all) {
    if (!worker.ranks) rows.push(goneRow(worker));
    else if (rows.length >= MAX_ROWS && stateOf(worker)[1] === "good") hidden += 1;
    else rows.push(...rowsOf(worker));
  }
  const columns = {
    Worker: "text", Role: "text", Model: "text model", State: "text state", Failed: "", "Oldest wait": "",
    Rank: "", Legs: "", Work: "", KV: "", "First output": "", RTT: "", Resent: "", "Legs, last 5 min": "wide",
  };
  const note = all.length === 0 ? "No worker is known yet." : hidden ? `${hidden} more healthy workers are not shown.` : "";
  return table("Workers", columns, rows, note);
}

// `columns` maps each heading to its class and to a function that gives an item's cell.
function list(title, items, keyOf, columns) {
  const entries = Object.entries(columns);
  const each = (get) => Object.fromEntries(entries.map(([heading, column]) => [heading, get(column)]));
  const rows = items.map((item) => ({ key: keyOf(item), cells: each(([, cell]) => cell(item)) }));
  return rows.length ? [table(title, each(([kind]) => kind), rows)] : [];
}

function details(status) {
  const daemonStates = { lease: ["has stopped renewing its Lease", "renews its Lease"], hints: ["cannot be reached for hints", "gets this daemon's hints"] };
  return [
    ...list("Roles", status.utilization, (load) => `${load.model} ${load.role}`, {
      Model: ["text model", (load) => load.model],
      Role: ["text", (load) => load.role],
      Requests: ["", (load) => number(load.requests)],
      Busy: ["", (load) => percent(load.ratio)],
      Waiting: ["", (load) => Object.entries(load.waiting).map(([reason, count]) => `${count} for ${reason}`).join(", ")],
      "Working set": ["", (load) => percent(load.cache_size ? load.working_set / load.cache_size : null)],
    }),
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

function showVerdict(text, kind) {
  update(document.getElementById("verdict"), element("span", { class: kind }, text));
}

function show(status) {
  const counts = status.roles.length ? ` · ${serving(status.roles)}` : "";
  const isWhole = status.roles.every((role) => role.serving === role.total);
  if (status.unready) showVerdict(`Not ready: ${status.unready}${counts}`, "bad");
  else showVerdict(`Ready${counts}`, isWhole ? "good" : "warn");
  const summary = `Version ${status.version} · oldest wait for a first token ${seconds(status.oldest_wait_ms)}`;
  update(document.getElementById("figures"), element("main", { class: "" },
    element("p", { class: "summary faint" }, summary),
    element("div", { class: "charts" }, ...CHARTS.map((one) => chart(status.trends, one))),
    element("ul", { class: "warnings" }, ...status.warnings.slice(0, MAX_WARNINGS).map((text) => element("li", {}, text))),
    workerTable(status),
    element("div", { class: "details" }, ...details(status)),
  ));
}

let lastAnswer;
async function refresh() {
  try {
    show(await (await fetch("status.json", { signal: AbortSignal.timeout(5000) })).json());
    lastAnswer = Date.now();
  } catch {
    const age = lastAnswer ? `, so these figures are ${seconds(Math.round((Date.now() - lastAnswer) / 1000) * 1000)} old` : "";
    showVerdict(`The proxy does not answer${age}`, "bad");
    document.getElementById("figures").className = "stale";
  }
  setTimeout(refresh, REFRESH_MS);
}
refresh();
