// Whatever needs an operator's attention, the worst first.

import {ended, errorShare} from "./charts.js";
import {count, duration, h, moment, percent, plural, sum} from "./dom.js";
import {NO_FAULT} from "./endpoints.js";
import {choosing} from "./view.js";

const BYPASS_SECONDS = 30;
const MIN_ERRORS = 3;
const NAMED = 3;

const some = (names) => names.slice(0, NAMED).join("; ") + (names.length > NAMED ? `; and ${count(names.length - NAMED)} more` : "");

// Each check yields a tone, a title and a text for each banner.

function* pool({synced, discovery_error, endpoints, draining, queues, watches}) {
  const waiting = sum((queues?.bands ?? []).map((band) => band.requests));
  const wait = queues?.empty_pool_wait_seconds;
  const fate = !queues ? "Every request gets 503."
    : `Requests wait in the queue for an endpoint${wait ? `, and get 503 after ${duration(wait)}` : ""}. Waiting now: ${count(waiting)}.`;
  if (!synced) yield ["bad", "The picker has no pool.", `${discovery_error ?? "It has not listed the pods yet"}. ${fate}`];
  else if (discovery_error) yield ["bad", "The list of endpoints could not be renewed, and the last good one is in force.", discovery_error];
  if (synced && !endpoints.length) yield ["bad", draining.length ? "Every pod is draining." : "The pool has no ready pod.", fate];
  const blind = watches.filter((w) => w.state === "failing" || (w.state === "forbidden" && w.kind === "Pod"));
  if (blind.length) yield ["warn", `Kubernetes is not answering about ${blind.map((w) => w.kind).join(", ")}.`, blind[0].detail];
}

function* failures({endpoints, last_minute: recent}) {
  const errors = {"got a 5xx": recent.failed, "got a 4xx": recent.refused, "rejected by the picker": recent.rejected};
  const share = errorShare(recent);
  if (sum(Object.values(errors)) >= MIN_ERRORS && share >= 0.05) {
    const parts = Object.entries(errors).filter(([, n]) => n).map(([what, n]) => `${count(n)} ${what}`);
    yield [share >= 0.25 ? "bad" : "warn", `${percent(share)} of requests failed in the last minute.`,
      `Of ${count(ended(recent))}, ${parts.join(", ")}.`];
  }
  if (recent.aborted >= MIN_ERRORS && recent.aborted >= 0.5 * ended(recent)) {
    yield ["warn", `${percent(recent.aborted / ended(recent))} of requests ended early in the last minute.`,
      "Servers cut their responses, or clients left. The picker cannot tell which."];
  }
  const down = endpoints.filter((e) => e.trouble && !NO_FAULT.includes(e.trouble.state));
  const blind = down.filter((e) => e.trouble.state === "no metrics");
  for (const [found, what] of [[down.filter((e) => !blind.includes(e)), "Failing"], [blind, "No metrics"]]) {
    if (!found.length) continue;
    yield [found.length >= 0.1 * endpoints.length ? "bad" : "warn", `${what}: ${count(found.length)} of ${plural(endpoints.length, "endpoint")}.`,
      `${some(found.map((e) => `${e.name} (${e.trouble.cause})`))}.`];
  }
  if (endpoints.length && endpoints.every((e) => e.trouble?.state === "asleep")) yield ["bad", "Every engine is asleep.", "Wake one to serve requests."];
}

function* modelRules({models, rewrites, served_models, endpoints}) {
  const served = new Set(served_models.map((model) => model.name));
  const broken = [...rewrites, ...models].filter((rule) => endpoints.length && !rule.ready).map((rule) => {
    const targets = rule.targets.length ? rule.targets.filter((target) => target.weight !== 0).map((target) => target.name) : [rule.name];
    return `${rule.source} sends ${rule.name ?? "any other model"} to ${targets.filter((name) => !served.has(name)).join(", ")}`;
  });
  if (broken.length) yield ["bad", "Requests fail because no pod serves a rule's target.", `${some(broken)}. Load it, or give it a weight of 0.`];
}

function* gatewayFaults({gateway}) {
  if (gateway.bypassed_seconds >= BYPASS_SECONDS) {
    yield ["bad", "Traffic is going round the picker.",
      `Pods have been busy for ${duration(gateway.bypassed_seconds)} since this replica last saw a request.`];
  }
  if (gateway.served.elsewhere) {
    const where = gateway.served_elsewhere.map((s) => s.address + (s.in_pool ? "" : " (not in the pool)"));
    const answers = sum(Object.values(gateway.served));
    yield [gateway.served.elsewhere >= 0.1 * answers ? "bad" : "warn", "The gateway serves from other pods than were picked.",
      `${gateway.served.elsewhere} of the last ${answers} answers came from ${where.join(", ")}.`];
  }
}

function* ownFaults({config, shadow, canary, picker, endpoints}) {
  for (const [name, each] of [["", config], ["shadow ", shadow], ["canary ", canary]]) {
    if (each?.error) yield ["bad", `The new ${name}config was refused, and the old one is in force.`, each.error];
  }
  if (picker.sharing?.state === "alone") yield ["warn", "This replica is routing on its own requests and scrapes.", picker.sharing.error];
  const estimated = endpoints.filter((e) => e.kv_events?.state === "fallback");
  if (estimated.length) {
    yield ["warn", `KV events were missed, so the cache is estimated on ${plural(estimated.length, "endpoint")}.`,
      `${estimated[0].name}: ${estimated[0].kv_events.detail}.`];
  }
}

function* targets({last_minute: {met_targets: met, missed_targets: missed}}) {
  if (missed >= MIN_ERRORS && missed >= 0.1 * (met + missed)) {
    yield ["warn", `${percent(missed / (met + missed))} of requests with a latency target missed it in the last minute.`,
      h("button.text", choosing({show: "only=missed", before: ""}), "List them")];
  }
}

export function banners(state, restarted) {
  const found = [pool, modelRules, failures, gatewayFaults, ownFaults, targets].flatMap((check) => [...check(state)]);
  found.sort((a, b) => (b[0] === "bad") - (a[0] === "bad"));
  const banner = ([tone, title, text]) => h("div.banner", {class: tone}, h("b", title), " ", text);
  return [
    restarted && banner(["warn", `The picker restarted at ${moment(state.picker.started)}, or this is another replica.`,
      ["Nothing from before is shown, and requests that were open then may have been cut. ", h("button.text", {id: "dismiss", type: "button"}, "Dismiss")]]),
    found.map(banner),
    found.length > 0 && h("p.dim", h("code", "epp doctor"), " checks the deployment, and gives a fix for each fault."),
  ];
}
