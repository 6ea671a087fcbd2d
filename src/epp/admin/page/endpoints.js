// The endpoints, as a table and, in a large pool, as a map of load.

import {clip, compact, count, duration, empty, h, meter, percent, pill, table} from "./dom.js";

const MAP_FROM = 25;
const SLOW = 0.8;
const byName = new Intl.Collator("en", {numeric: true}).compare;

const load = (e) => Math.max(e.inflight, e.fresh ? (e.running ?? 0) + (e.waiting ?? 0) : 0);
const pace = (e) => (e.speed ? Math.min(e.speed.prefill_vs_pool, e.speed.decode_vs_pool) : 1);

/** Its tone, its word, and why. */
export function state(e) {
  if (e.health?.state === "ejected") return ["bad", "ejected", `${e.health.cause}; ${Math.ceil(e.health.seconds_left)} s left`];
  if (e.health?.state === "probing") return ["bad", "probing", e.health.cause];
  if (e.health?.avoided) return ["bad", "failing", e.health.cause];
  if (!e.fresh && e.scrape_error) return ["bad", "no metrics", e.scrape_error];
  if (!e.fresh) return ["warn", e.engine ? "stale" : "new"];
  if (pace(e) < SLOW) return ["warn", "slow", `${pace(e)}\u00d7 the pool's speed`];
  if (e.kv_events?.state === "fallback") return ["warn", "cache estimated", `KV events: ${e.kv_events.detail}`];
  return ["good", "ok"];
}

export function matching(endpoints, filter) {
  const words = filter.toLowerCase().split(/\s+/).filter(Boolean);
  return endpoints.filter((e) => {
    const text = [e.name, e.address, e.engine, state(e)[1], ...labels(e), ...(e.models ?? [])].join(" ").toLowerCase();
    return words.every((word) => text.includes(word));
  });
}

const labels = (e) => Object.entries(e.labels).map(([key, value]) => `${key}=${value}`);
const scraped = (e, ...content) => h("td.number", {class: !e.fresh && "dim"}, ...content);

function stateCell(e) {
  const [tone, word, why] = state(e);
  return h("td", pill(tone, word, why), why && h("div.why", {title: why}, why));
}

function nameCell(e) {
  const about = [e.name, e.engine, e.models?.length && `serves ${e.models.join(", ")}`, ...labels(e)].filter(Boolean);
  return h("td", h("span.name.strong", {title: about.join("\n")}, clip(e.pod || e.name, 32)));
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
  ["Address", "Its IP and port", (e) => e.address, (e) => h("td.code.dim", e.address)],
  ["State", "Trouble sorts first", (e) => ["good", "warn", "bad"].indexOf(state(e)[0]), stateCell],
  ["In flight", "Requests that this picker has open there", (e) => e.inflight,
    (e, most) => h("td.number", count(e.inflight), meter(e.inflight / most))],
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
  ["Served", "Requests that have ended, and those that got a 5xx", (e) => e.requests,
    (e) => h("td.number", e.failures > 0 && h("small.bad", `${count(e.failures)} failed \u00b7 `), count(e.requests))],
  ["Scraped", "The age of its metrics", (e) => e.scrape_age_seconds,
    (e) => h("td.number", {class: e.fresh ? "dim" : "warn"}, duration(e.scrape_age_seconds))],
];
const TEXT_COLUMNS = 3;

export function endpointTable(endpoints, sort) {
  if (!endpoints.length) return empty("No endpoints.");
  const key = COLUMNS.find(([name]) => name === sort.by)[2];
  const compare = (a, b) => (typeof a === "string" ? byName(a, b) : (a ?? -1) - (b ?? -1));
  const sign = sort.descending ? -1 : 1;
  const sorted = endpoints.toSorted((a, b) => sign * compare(key(a), key(b)) || byName(a.name, b.name));
  const most = Math.max(8, ...endpoints.map((e) => e.inflight));
  const headings = COLUMNS.map(([name, title], index) => {
    const order = name !== sort.by ? null : sort.descending ? "descending" : "ascending";
    const button = h("button", {type: "button", "data-sort": name, title}, name);
    return h("th", {class: index >= TEXT_COLUMNS && "number", "aria-sort": order}, button);
  });
  return table(headings, sorted.map((e) => h("tr", COLUMNS.map((column) => column[3](e, most)))));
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
      "data-address": e.address,
      vars: {share: load(e) / most},
    });
  });
  const key = `One square for each endpoint, from idle to ${most} requests. Amber and red are in trouble. Click one to find it.`;
  return [h("div.squares", cells), h("p.dim", key)];
}
