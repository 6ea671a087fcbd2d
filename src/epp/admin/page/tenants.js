// What each tenant sent, and how it fared.

import {errorShare, metShare} from "./charts.js";
import {clip, compact, count, duration, h, meter, percent, table} from "./dom.js";
import {choosing} from "./view.js";

/** Nothing, while no request has named a tenant or a target. */
export function tenantTable(tenants) {
  if (tenants.every((t) => t.name === "default-flow" && metShare(t) == null)) return null;
  const headings = ["Tenant", ">Requests", ">Errors", ">Rejected", ">Ended early", ">Tokens in", ">Tokens out", ">Cache hits", ">First token", ">Targets met"];
  return table(headings, tenants.map((t) => h("tr",
    h("td", h("button.name.text", {title: `${t.name}\nList its requests`, ...choosing({tenant: t.name, before: "", offset: ""})}, clip(t.name, 48))),
    h("td.number", count(t.requests), meter(t.requests / tenants[0].requests)),
    h("td.number", {class: errorShare(t) >= 0.05 && "bad"}, percent(errorShare(t))),
    [count(t.rejected), count(t.aborted), compact(t.prompt_tokens), compact(t.output_tokens), percent(t.cache_hit_ratio), duration(t.ttft_seconds)]
      .map((text) => h("td.number", text)),
    h("td.number", {title: `${count(t.met_targets)} met, ${count(t.missed_targets)} missed`},
      percent(metShare(t)), meter(metShare(t), metShare(t) < 0.9 ? "warn" : "good")))));
}
