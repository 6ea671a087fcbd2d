// The lists of waiting and decided requests.

import {get} from "./api.js";
import {$, count, day, duration, empty, h, moment, named, pill, render, shortened, table, zone} from "./dom.js";
import {choosing, chosen} from "./view.js";

const PAGE = 50;
const HOLD_MS = 3000;
const TONES = {waiting: "busy", open: "busy", completed: "good", aborted: "", unseen: "", unknown: "warn", refused: "warn", failed: "bad", rejected: "bad"};
const FILTERS = ["show", "endpoint", "model", "tenant", "since", "until"];
let last = null;
let asked = 0;
let hold = null;

export const model = (d) => (d.target_model && d.target_model !== d.model ? `${d.model} \u2192 ${d.target_model}` : d.model);
export const unsettled = (d) => d.state === "open" || d.state === "waiting";
/** A request that was under way when the picker was last heard from may have ended since. */
export const outOfDate = (d) => (unsettled(d) ? {...d, state: "unknown"} : d);

export function result(d) {
  const word = d.state === "completed" ? d.status ?? d.state : `${d.status >= 400 ? d.status : ""} ${d.state}`.trim();
  return [
    pill(TONES[d.state], word, d.error),
    d.moved && pill("warn", "moved", `Served by ${d.served}`),
    d.targets.met === false && pill("warn", "missed target"),
    d.config === "canary" && pill("", "canary"),
  ];
}

function link(d) {
  const href = `#${new URLSearchParams({id: d.id, ...(d.serial && {serial: d.serial})})}`;
  return h("td.code", h("a.name.id", {href, title: d.id}, d.id || "(no id)"));
}

function sender(d) {
  return [h("td", named(model(d) || d.path, 32)), h("td", named(d.tenant, 20)), h("td.number", d.priority)];
}

function decidedTable(decisions) {
  const short = shortened(decisions.map((d) => d.endpoint?.name ?? ""), 28);
  const headings = [`Time (${zone(decisions[0].time)})`, "Request", "Model", "Tenant", ">Priority", "Sent to", "Result",
    ">TTFT", ">predicted", ">Cached", ">Prompt", ">Took"];
  return table(headings, decisions.map((d) => h("tr.link",
    h("td.dim", {title: moment(d.time)}, day(d.time)),
    link(d),
    sender(d),
    h("td", d.endpoint && short(d.endpoint.name)),
    h("td", result(d)),
    h("td.number", duration(d.ttft_seconds.actual)),
    h("td.number.dim", duration(d.ttft_seconds.predicted)),
    h("td.number", {title: `Predicted: ${count(d.cached_tokens.predicted)}`}, count(d.cached_tokens.actual)),
    h("td.number", count(d.prompt_tokens)),
    h("td.number", duration(d.duration_seconds)))));
}

function waitingTable(requests) {
  return table(["Request", "Model", "Tenant", ">Priority", "State", ">Waited", ">TTFT target"], requests.map((d) => h("tr.link",
    link(d),
    sender(d),
    h("td", result(d)),
    h("td.number", {class: d.wait_seconds > (d.targets.ttft_seconds ?? Infinity) && "warn"}, duration(d.wait_seconds)),
    h("td.number.dim", duration(d.targets.ttft_seconds)))));
}

function nothingDecided({started, requests}, error) {
  if (error) return empty(`${error}.`);
  const since = `since the picker started, at ${moment(started)}`;
  if (!requests) return empty(`No requests yet ${since}.`);
  return empty(`No such request is in the history. It holds this replica's latest requests ${since}.`);
}

/** `name` is the choice that holds the place of this page. */
function pages(name, rows, {matched, next}, first, later) {
  if (next == null && !chosen(name)) return null;
  return [
    h("span.dim", `${count(rows.length)} of ${count(matched)}`, name === "before" && chosen(name) && ". New requests do not appear on this page"),
    h("button", choosing(chosen(name) ? {[name]: ""} : null), first),
    h("button", choosing(next == null ? null : {[name]: next}), later),
  ];
}

function draw({pool, decided, queued}, asKnown = (d) => d) {
  const decisions = (decided.decisions ?? []).map(asKnown);
  render($("decisions"), decisions.length ? decidedTable(decisions) : nothingDecided(pool.picker, decided.error));
  render($("decision-pages"), pages("before", decisions, decided, "Newest", "Older"));
  $("queued").hidden = !queued;
  if (!queued) return;
  const waiting = (queued.waiting ?? []).map(asKnown);
  const narrowed = ["model", "tenant", "offset"].some(chosen);
  render($("waiting"), waiting.length ? waitingTable(waiting) : empty(queued.error ?? `No ${narrowed ? "such " : ""}request is waiting.`));
  render($("waiting-pages"), pages("offset", waiting, queued, "First", "Next"));
}

export async function drawRequests(pool) {
  const turn = ++asked;
  const [show, endpoint, model, tenant, since, until] = FILTERS.map(chosen);
  const seconds = (local) => local && Date.parse(local) / 1000;
  const common = {limit: PAGE, model, tenant};
  // The list shows whole seconds, so all of the last one is included.
  const times = {since: seconds(since), until: until && seconds(until) + 0.999};
  const [decided, queued] = await Promise.all([
    get("decisions", {...Object.fromEntries(new URLSearchParams(show)), ...common, ...times, endpoint, before: chosen("before")}),
    pool.queues && get("waiting", {...common, offset: chosen("offset")}),
  ]);
  if (turn === asked) draw(last = {pool, decided, queued});
}

export const markRequestsStale = () => last && draw(last, outOfDate);
export const isHeld = () => !$("held").hidden;

/** Rows hold still for a moment after the pointer or the keyboard has moved among them, and the page says so. */
function setHeld(held) {
  clearTimeout(hold);
  $("held").hidden = !held;
  if (held) hold = setTimeout(setHeld, HOLD_MS, false);
}

for (const list of document.querySelectorAll(".list")) {
  list.onpointermove = ({target}) => setHeld(Boolean(target.closest("tbody")));
  list.onkeyup = ({key}) => key === "Tab" && setHeld(true);
  list.onpointerleave = () => setHeld(false);
  list.onclick = ({target}) => {
    setHeld(false);
    if (!target.closest("a") && getSelection().isCollapsed) target.closest("tr")?.querySelector("a")?.click();
  };
}
