// The header, warnings, headline numbers, models, queues and sources.

import {clip, compact, count, duration, empty, h, meter, named, percent, pill, plural, sum, table} from "./dom.js";
import {state} from "./endpoints.js";

const BYPASS_SECONDS = 30;
const POINTS = 90;
const trends = new Map();
const totals = [];

export function identity({name, namespace, ready, synced, picker}) {
  return [
    h("h1", h("span.dim", `${namespace} / `), name),
    ready ? pill("good", "ready") : pill("warn", synced ? "not ready" : "waiting for the pool"),
    picker.leader != null && pill("", picker.leader ? "leader" : "standby"),
    h("span.dim", [`epp ${picker.version}`, picker.pod].filter(Boolean).join(" \u00b7 ")),
  ];
}

export function banners({picker, gateway, config, watches, endpoints, synced}) {
  const found = [];
  const add = (tone, title, text) => found.push(h("div.banner", {class: tone}, h("b", title), " ", text));
  if (gateway.bypassed_seconds >= BYPASS_SECONDS) {
    add("bad", "Traffic is going round the picker.",
      `Pods have been busy for ${duration(gateway.bypassed_seconds)} since this replica last saw a request.`);
  }
  if (gateway.served.elsewhere) {
    const where = gateway.served_elsewhere.map((s) => s.address + (s.in_pool ? "" : " (not in the pool)"));
    const many = gateway.served.elsewhere >= 0.1 * sum(Object.values(gateway.served));
    add(many ? "bad" : "warn", "The gateway serves from other pods than were picked.",
      `${gateway.served.elsewhere} of the last ${sum(Object.values(gateway.served))} answers came from ${where.join(", ")}.`);
  }
  if (config.error) add("bad", "The new config was refused, and the old one is in force.", config.error);
  if (picker.sharing?.state === "alone") add("warn", "This replica is routing on its own requests and scrapes.", picker.sharing.error);
  const estimated = endpoints.filter((e) => e.kv_events?.state === "fallback");
  if (estimated.length) {
    add("warn", `KV events were missed, so the cache is estimated on ${plural(estimated.length, "endpoint")}.`,
      `${estimated[0].name}: ${estimated[0].kv_events.detail}.`);
  }
  if (synced && !endpoints.length) add("bad", "The pool has no ready pod.", "Every request gets 503.");
  const blind = watches.filter((w) => w.state === "failing");
  if (blind.length) add("warn", `Kubernetes is not answering about ${blind.map((w) => w.kind).join(", ")}.`, blind[0].detail);
  if (found.length) found.push(h("p.dim", h("code", "epp doctor"), " gives the fix for each."));
  return found;
}

function tile(label, value, format, note, floor) {
  const points = [...(trends.get(label) ?? []), ...(value == null ? [] : [value])].slice(-POINTS);
  trends.set(label, points);
  const top = Math.max(floor, ...points);
  const step = 100 / Math.max(points.length - 1, 10);
  const line = points.map((point, i) => `${100 - (points.length - 1 - i) * step},${23 - (22 * point) / top}`);
  return h("div.tile", h("span.dim", label), h("b", format(value)), h("small", note),
    h("svg", {viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": true}, h("polyline", {points: line.join(" ")})));
}

function mean(endpoints, key) {
  const known = endpoints.filter((e) => e[key] != null);
  return known.length ? sum(known.map((e) => e[key])) / known.length : null;
}

/** Over the last few polls. */
function requestRate(requests) {
  if (requests < totals.at(-1)?.requests) totals.length = 0;
  totals.push({requests, at: performance.now() / 1000});
  totals.splice(0, totals.length - 6);
  const [first, last] = [totals[0], totals.at(-1)];
  return first === last ? null : (last.requests - first.requests) / (last.at - first.at);
}

export function tiles({endpoints, picker, queues}) {
  const fresh = endpoints.filter((e) => e.fresh);
  const well = endpoints.filter((e) => e.fresh && state(e)[0] !== "bad").length;
  const unwell = endpoints.length - well;
  const queued = sum((queues?.bands ?? []).map((band) => band.requests));
  const waiting = sum(fresh.map((e) => e.waiting));
  return [
    tile("Healthy endpoints", well, count, unwell ? h("span.bad", `${count(unwell)} of ${count(endpoints.length)} are not`) : `of ${count(well)}`, endpoints.length || 1),
    tile("Requests a second", requestRate(picker.requests), compact, `${compact(picker.requests)} in all, ${compact(picker.rejections)} rejected`, 1),
    tile("In flight", sum(endpoints.map((e) => e.inflight)), count, `${count(waiting)} waiting${queued ? `, ${count(queued)} queued here` : " on servers"}`, 1),
    tile("KV use", mean(fresh, "kv_usage"), percent, "mean of endpoints", 1),
    tile("Cache hits", mean(endpoints, "cache_hit_ratio"), percent, "mean of endpoints", 1),
    tile("First token", mean(endpoints, "ttft_seconds"), duration, "mean of endpoints", 0.01),
  ];
}

/** A row for each target of each rule, then for each name that is asked for or served without one. */
export function models({models, rewrites, traffic, endpoints, served_models}) {
  const served = new Map(served_models.map((model) => [model.name, model.endpoints]));
  const rules = [...rewrites, ...models];
  const ruled = new Set(rules.flatMap((rule) => [rule.name, ...rule.targets.map((target) => target.name)]));
  const others = new Set([...traffic.filter((t) => !t.rule).map((t) => t.model), ...served.keys()]);
  const plain = [...others].filter((name) => name && !ruled.has(name)).slice(0, 100).sort();
  const rows = [...rules, ...plain.map((name) => ({name, targets: [], ready: endpoints.length > 0}))].flatMap((rule) => {
    const own = (t) => (rule.targets.length ? t.rule === rule.source : !t.rule) && [null, t.model].includes(rule.name);
    const seen = traffic.filter(own);
    const all = sum(seen.map((t) => t.requests));
    const weights = sum(rule.targets.map((target) => target.weight));
    return (rule.targets.length ? rule.targets : [{name: rule.name}]).map(({name, weight}, index, targets) => {
      const share = all ? sum(seen.filter((t) => t.target_model === name).map((t) => t.requests)) / all : null;
      const pods = served.size && name != null ? served.get(name) ?? 0 : null;
      const title = rule.source && `From ${rule.source}, priority ${rule.priority}`;
      return h("tr", {class: index > 0 && "continued"},
        h("td.strong", {title}, index === 0 && named(rule.name ?? "any other", 22)),
        h("td", name !== rule.name && named(name, 22)),
        h("td", !rule.ready ? pill("bad", "not ready") : pods === 0 ? pill("bad", "not served") : pill("good", pods ? `on ${count(pods)}` : "ready")),
        h("td.number.dim", targets.length > 1 && percent(weights ? (weight ?? 0) / weights : 1 / targets.length)),
        h("td.number", {title: `Of its ${plural(all, "request")} among the latest`}, percent(share), meter(share)));
    });
  });
  return rows.length ? table(["Model", "Sent as", "Endpoints", ">Weight", ">Traffic"], rows) : empty("No model rules, and no requests yet.");
}

export function queues({queues}) {
  if (!queues) return empty("Flow control is off, so no request waits in the picker.");
  const {saturation, oldest_seconds, bands} = queues;
  const waiting = (band) => [count(band.requests), band.max_requests && h("small", ` of ${count(band.max_requests)}`)];
  return [
    h("p.summary", `Saturation ${percent(saturation)}`, meter(saturation, saturation >= 1 && "warn"),
      h("br"), h("span.dim", oldest_seconds == null ? "No request is waiting." : `The oldest has waited ${duration(oldest_seconds)}.`)),
    bands.length > 0 && table([">Priority", ">Waiting", ">Flows", ">Bytes"], bands.map((band) => h("tr",
      [band.priority, waiting(band), count(band.flows), compact(band.bytes)].map((text) => h("td.number", text))))),
  ];
}

const FEED_TONES = {live: "good", waiting: "", fallback: "warn"};
const WATCH_TONES = {watching: "good", syncing: "warn", missing: "", forbidden: "warn", failing: "bad"};

export function sources({watches, config, endpoints, picker: {sharing}}) {
  const row = (name, title, status, age) => h("tr", {title}, h("td", name), h("td", status), h("td.number.dim", age));
  const rank = (w) => w.state === "missing";
  const feeds = endpoints.map((e) => e.kv_events).filter(Boolean);
  const feedRows = Object.entries(FEED_TONES).map(([name, tone]) => {
    const some = feeds.filter((feed) => feed.state === name);
    const ages = some.map((feed) => feed.age_seconds).filter((age) => age != null);
    return some.length > 0 && row(["KV events ", h("small", plural(some.length, "endpoint"))], some[0].detail,
      pill(tone, name), duration(ages.length ? Math.min(...ages) : null));
  });
  return table(["Source", "State", ">Age"], [
    row(["Config ", h("small", {title: config.source}, clip(config.source, 24))], config.error,
      config.error ? pill("bad", `generation ${config.generation} kept`) : pill("good", `generation ${config.generation}`), ""),
    sharing && row(["Shared bookings ", h("small", plural(sharing.peers, "peer"))], sharing.store,
      pill(sharing.state === "sharing" ? "good" : "warn", sharing.state), duration(sharing.lag_seconds)),
    feedRows,
    !watches.length && row("Endpoints", null, pill("", "not from Kubernetes"), ""),
    watches.toSorted((a, b) => rank(a) - rank(b)).map((w) => row(
      [w.kind, h("small", ` ${w.group.replace("inference.networking.", "")}`)], w.detail,
      pill(WATCH_TONES[w.state], w.state === "missing" ? "no CRD" : w.state), duration(w.age_seconds))),
  ]);
}
