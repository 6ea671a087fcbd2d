// The endpoints, as a table and, in a large pool, as a map of load.

import {compact, count, duration, empty, h, meter, percent, pill, shortened, table} from "./dom.js";
import {choosing, chosen} from "./view.js";

const MAP_FROM = 25;
const PAGE = 100;
const SLOW = 0.8;
const NOTABLE_ERRORS = 0.1;
export const NO_FAULT = ["asleep", "full"];
const byName = new Intl.Collator("en", {numeric: true}).compare;

const load = (e) => Math.max(e.inflight, e.fresh ? (e.running ?? 0) + (e.waiting ?? 0) : 0);
const pace = (e) => (e.speed ? Math.min(e.speed.prefill_vs_pool, e.speed.decode_vs_pool) : 1);

/** Its tone, its word, and why. */
function state(e) {
  if (e.trouble) {
    const {state: word, cause} = e.trouble;
    const ejected = e.health?.state === "ejected" ? `; ejected for ${Math.ceil(e.health.seconds_left)} s more` : "";
    const used = word === "failing" && !e.health?.avoided ? "; it still gets requests" : "";
    return [NO_FAULT.includes(word) ? "warn" : "bad", word, cause + ejected + used];
  }
  if (!e.fresh) return ["warn", e.engine ? "stale" : "new"];
  if (e.errors.cause && e.errors.rate >= NOTABLE_ERRORS) return ["warn", "errors", e.errors.cause];
  if (pace(e) < SLOW) return ["warn", "slow", `${pace(e)}\u00d7 the pool's speed`];
  if (e.kv_events?.state === "fallback") return ["warn", "cache estimated", `KV events: ${e.kv_events.detail}`];
  return ["good", "ok"];
}

/** A label, or a word that is the whole of some endpoint's field, must match whole: `pod-1` is not `pod-10`. */
export function matching(endpoints, filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  if (!words.length) return endpoints;
  const fields = endpoints.map((e) => [e.name, e.pod, e.address, e.address.replace(/:\d+$/, ""), e.engine, state(e)[1], ...labels(e), ...(e.models ?? [])]
    .filter(Boolean).map((field) => field.toLowerCase()));
  const tests = words.map((word) => {
    if (/=./.test(word)) return (field) => field === word || field.endsWith(`/${word}`);
    return fields.some((own) => own.includes(word)) ? (field) => field === word : (field) => field.includes(word);
  });
  return endpoints.filter((_, i) => tests.every((test) => fields[i].some(test)));
}

const labels = (e) => Object.entries(e.labels).map(([key, value]) => `${key}=${value}`);
const scraped = (e, ...content) => h("td.number", {class: !e.fresh && "dim"}, ...content);

function nameCell(e, {short}) {
  const about = [e.name, e.engine, e.models?.length && `serves ${e.models.join(", ")}`, ...labels(e), "Click to list its requests"];
  return h("td", short(e.name, {class: "strong", title: about.filter(Boolean).join("\n"), ...choosing({endpoint: e.name, before: ""})}, "button"));
}

function errorsCell({errors, failures}) {
  return h("td.number", {class: errors.rate >= NOTABLE_ERRORS ? "bad strong" : !errors.rate && "dim", title: `${count(failures)} got a 5xx in all`}, percent(errors.rate));
}

function kvCell(e) {
  return scraped(e, percent(e.kv_usage), meter(e.kv_usage, e.kv_usage > 0.9 ? "bad" : e.kv_usage > 0.8 && "warn"));
}

function hitsCell(e) {
  const title = e.cache_hit_estimated ? "The picker's estimate: the server does not report cached tokens" : null;
  return h("td.number", {title}, e.cache_hit_estimated && "~", percent(e.cache_hit_ratio), meter(e.cache_hit_ratio, "good"));
}

// A heading, what it means, what it sorts by, and its cell.
const COLUMNS = [
  ["Endpoint", "The pod", (e) => e.name, nameCell],
  ["State", "Trouble sorts first", (e) => ["good", "warn", "bad"].indexOf(state(e)[0]), (e) => h("td", pill(...state(e)))],
  ["Address", "Its IP and port", (e) => e.address, (e) => h("td.code.dim", e.address, e.rank != null && ` rank ${e.rank}`)],
  ["Errors", "The share of its latest requests that got a 4xx or 5xx, hung or ended early", (e) => e.errors.rate, errorsCell],
  ["In flight", "Requests that this picker has open there", (e) => e.inflight,
    (e, {most}) => h("td.number", count(e.inflight), meter(e.inflight / most))],
  ["Running", "As the server reports", (e) => e.running, (e) => scraped(e, count(e.running))],
  ["Waiting", "As the server reports", (e) => e.waiting,
    (e) => scraped(e, h("span", {class: e.fresh && e.waiting > 0 && "warn strong"}, count(e.waiting)))],
  ["KV use", "The share of its KV cache in use", (e) => e.kv_usage, kvCell],
  ["Cache hits", "The share of recent prompt tokens that it had cached", (e) => e.cache_hit_ratio, hitsCell],
  ["TTFT", "Recent time to the first token", (e) => e.ttft_seconds, (e) => h("td.number", duration(e.ttft_seconds))],
  ["Prefill", "Learned: prompt tokens a second", (e) => e.speed?.prefill_tokens_per_second,
    (e) => h("td.number", compact(e.speed?.prefill_tokens_per_second), e.speed && h("small", " tok/s"))],
  ["Decode", "Learned: time for each output token, at its present load", (e) => e.speed?.seconds_per_output_token,
    (e) => h("td.number", duration(e.speed?.seconds_per_output_token), e.speed && h("small", "/tok"))],
  ["Served", "Requests that have ended", (e) => e.requests, (e) => h("td.number", count(e.requests))],
  ["Scraped", "The age of its metrics", (e) => e.scrape_age_seconds,
    (e) => h("td.number", {class: e.fresh ? "dim" : "warn"}, duration(e.scrape_age_seconds))],
];
const TEXT_COLUMNS = 3;

/** One page of the table, and the buttons that turn it. Trouble comes first, unless another order is chosen. */
export function endpointTable(endpoints, pool) {
  if (!endpoints.length) return [empty(pool.length ? "No endpoint matches." : "No endpoints.")];
  const [by, , key] = COLUMNS.find(([name]) => name === chosen("sort")) ?? COLUMNS.find(([name]) => name === "State");
  const descending = chosen("order") !== "ascending";
  const compare = (a, b) => (typeof a === "string" ? byName(a, b) : (a ?? -1) - (b ?? -1));
  const sorted = endpoints.toSorted((a, b) => (descending ? -1 : 1) * compare(key(a), key(b)) || byName(a.name, b.name));
  const headings = COLUMNS.map(([name, title], index) => {
    const ascendsNext = name === by ? descending : name === "Endpoint" || name === "Address";
    const choices = choosing({sort: name, order: ascendsNext ? "ascending" : "", page: ""});
    const order = name !== by ? null : descending ? "descending" : "ascending";
    return h("th", {class: index >= TEXT_COLUMNS && "number", "aria-sort": order}, h("button", {"data-sort": name, title, ...choices}, name));
  });
  const scales = {most: Math.max(8, ...endpoints.map((e) => e.inflight)), short: shortened(pool.map((e) => e.name), 28)};
  const last = Math.ceil(sorted.length / PAGE) - 1;
  const page = Math.max(0, Math.min(last, parseInt(chosen("page")) || 0));
  const shown = sorted.slice(page * PAGE, (page + 1) * PAGE);
  const rows = shown.map((e) => {
    const why = state(e)[2];
    return [h("tr", COLUMNS.map((column) => column[3](e, scales))), why && h("tr.continued", h("td", {colspan: COLUMNS.length}, h("div.why", why)))];
  });
  return [table(headings, rows), last > 0 && [
    h("span.dim", `${count(page * PAGE + 1)} to ${count(page * PAGE + shown.length)} of ${count(sorted.length)}`),
    h("button", choosing(page > 0 ? {page: page - 1} : null), "Previous"),
    h("button", choosing(page < last ? {page: page + 1} : null), "Next"),
  ]];
}

export function draining({draining, picker}) {
  if (!draining.length) return null;
  const short = shortened(draining.map((e) => e.name), 64);
  // The leader may still have streams that a standby knows nothing of.
  const idle = picker.leader === false && picker.sharing?.state !== "sharing" ? pill("", "draining; ask the leader")
    : pill("good", "drained, safe to stop", "As far as this replica, and any that share state with it, can see");
  return h("div.drains", draining.map(({name, inflight}) => h("p", short(name, {class: "strong"}), " ",
    inflight ? pill("warn", `draining, ${count(inflight)} open`) : idle)));
}

export function endpointMap(endpoints, shown) {
  if (endpoints.length < MAP_FROM) return null;
  const most = Math.max(4, ...endpoints.map(load));
  const lit = new Set(shown);
  const cells = endpoints.toSorted((a, b) => byName(a.name, b.name)).map((e) => {
    const [tone, word] = state(e);
    return h("i", {
      class: `${tone}${lit.has(e) ? "" : " faded"}`,
      title: `${e.name}\n${e.address}\n${word}, ${load(e)} requests, KV ${percent(e.kv_usage)}`,
      "data-choose": JSON.stringify({filter: e.name, page: ""}),
      vars: {share: load(e) / most},
    });
  });
  const key = `One square for each endpoint, from idle to ${most} requests. Amber and red are in trouble. Click one to find it.`;
  return [h("div.squares", cells), h("p.dim", key)];
}
