// The header, models, queues and sources.

import {clip, compact, count, duration, empty, h, meter, moment, named, percent, pill, plural, sum, table} from "./dom.js";

const YOUNG_SECONDS = 600;
const MAX_UNASKED_MODELS = 100;

export function identity({name, namespace, ready, synced, picker}) {
  return [
    h("h1", h("span.dim", `${namespace} / `), name),
    ready ? pill("good", "ready") : pill("warn", synced ? "not ready" : "waiting for the pool"),
    picker.leader != null && pill("", picker.leader ? "leader" : "standby"),
    h("span.dim", [`epp ${picker.version}`, picker.pod].filter(Boolean).join(" \u00b7 ")),
    h("span", {class: picker.uptime_seconds < YOUNG_SECONDS ? "warn" : "dim"}, `started ${moment(picker.started)}`),
  ];
}

/** A row for each target of each rule, then for all other traffic, then for served names that nobody asks for. */
export function models({models, rewrites, traffic, traffic_requests, endpoints, served_models}) {
  const served = new Map(served_models.map((model) => [model.name, model.endpoints]));
  const unclaimed = new Set(traffic);
  const claim = (test) => sum([...unclaimed].filter(test).map((t) => unclaimed.delete(t) && t.requests));
  const share = (requests) => h("td.number", {title: `${count(requests)} of the latest ${plural(traffic_requests, "request")}`},
    percent(traffic_requests ? requests / traffic_requests : null), meter(requests / traffic_requests));
  const row = ({name, target, requests, ready = endpoints.length > 0, continued, title, weight}) => {
    const pods = served.size && target ? served.get(target) ?? 0 : null;
    const state = pods === 0 ? pill(weight === 0 ? "" : "bad", "not served") : pods ? pill("good", `on ${count(pods)}`) : pill(ready ? "good" : "bad", ready ? "ready" : "not ready");
    return h("tr", {class: continued && "continued"},
      h("td.strong", {title}, !continued && named(name ?? "any other", 22)),
      h("td", target && target !== name && named(target, 22)),
      h("td", state), h("td.number.dim", weight != null && percent(weight)), share(requests));
  };
  const rules = [...rewrites, ...models];
  const rows = rules.flatMap(({name, source, priority, ready, targets}) => {
    const weights = sum(targets.map((target) => target.weight));
    const own = (t) => t.rule === (targets.length ? source : null) && [null, t.model].includes(name);
    return (targets.length ? targets : [{name}]).map(({name: target, weight}, index) => row({
      name, target, ready,
      requests: claim((t) => own(t) && t.target_model === (target ?? t.model)),
      continued: index > 0,
      title: `From ${source}, priority ${priority}`,
      weight: targets.length < 2 ? null : weights ? (weight ?? 0) / weights : 1 / targets.length,
    }));
  });
  const direct = [...unclaimed].sort((a, b) => a.model.localeCompare(b.model));
  rows.push(...direct.map((t) => row({name: t.model, target: t.target_model || t.model, requests: t.requests})));
  const rest = traffic_requests - sum(traffic.map((t) => t.requests));
  if (rest) rows.push(h("tr", h("td.dim", {colspan: 4}, "all rarer names"), share(rest)));
  const shown = new Set([...rules.flatMap((rule) => [rule, ...rule.targets]).map((each) => each.name), ...direct.map((t) => t.model)]);
  const unasked = [...served.keys()].filter((name) => !shown.has(name)).sort();
  rows.push(...unasked.slice(0, MAX_UNASKED_MODELS).map((name) => row({name, target: name, requests: 0})));
  if (unasked.length > MAX_UNASKED_MODELS) rows.push(h("tr", h("td.dim", {colspan: 5}, `and ${count(unasked.length - MAX_UNASKED_MODELS)} more that are served`)));
  return rows.length ? table(["Model", "Sent as", "Endpoints", ">Weight", ">Of all traffic"], rows) : empty("No model rules, and no requests yet.");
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

export function sources({watches, config, discovery_error, endpoints, picker: {sharing}}) {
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
    !watches.length && row("Endpoints", discovery_error, discovery_error ? pill("bad", "last good list kept") : pill("", "not from Kubernetes"), ""),
    watches.toSorted((a, b) => rank(a) - rank(b)).map((w) => row(
      [w.kind, h("small", ` ${w.group.replace("inference.networking.", "")}`)], w.detail,
      pill(WATCH_TONES[w.state], w.state === "missing" ? "no CRD" : w.state), duration(w.age_seconds))),
  ]);
}
