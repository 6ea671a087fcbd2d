// The configs that are being tried beside the main one.

import {count, duration, h, meter, named, percent, plural, sum, table} from "./dom.js";

export const SHADOW_RESULTS = {
  same: "picked the same endpoint",
  tied: "picked another that it rates the same",
  different: "picked another",
  refused: "would have refused",
  failed: "had a plugin fail",
};

function about({source, plugin_faults}, text) {
  return h("p.summary.dim", named(source, 48), ` ${text}. `, plugin_faults > 0 && h("span.bad", `${plural(plugin_faults, "plugin fault")}.`));
}

export function shadow({shadow}) {
  if (!shadow) return null;
  const {results, ttft_seconds: ttft} = shadow;
  const all = sum(Object.values(results));
  return [
    about(shadow, `scores ${percent(shadow.sample)} of requests, and routes none`),
    ttft.live != null && h("p.summary", `Mean predicted TTFT: ${duration(ttft.shadow)} on its picks, ${duration(ttft.live)} on the live ones.`),
    table(["The shadow", ">Requests", ">Share"], Object.entries(SHADOW_RESULTS).map(([name, text]) => h("tr",
      h("td", text), h("td.number", count(results[name])), h("td.number", percent(all ? results[name] / all : null), meter(results[name] / all))))),
  ];
}

export function canary({canary}) {
  if (!canary) return null;
  const total = (config) => sum(Object.values(canary.outcomes[config]));
  const share = (...names) => (config) => percent(total(config) ? sum(names.map((name) => canary.outcomes[config][name])) / total(config) : null);
  const rows = {
    "Requests": (config) => count(total(config)),
    "Errors": share("failed", "refused", "rejected"),
    "Ended early": share("aborted"),
    "Mean first token": (config) => duration(canary.ttft_seconds[config]),
    "Mean duration": (config) => duration(canary.duration_seconds[config]),
  };
  return [
    about(canary, `routes ${percent(canary.share)} of sessions`),
    table(["Since the picker started", ">Main", ">Canary"], Object.entries(rows).map(([name, of]) => h("tr",
      h("td", name), h("td.number", of("main")), h("td.number", of("canary"))))),
  ];
}
