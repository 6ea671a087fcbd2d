// One decision in full.

import {count, duration, empty, h, moment, percent, pill, plural, shortened, sum, table} from "./dom.js";
import {model, result} from "./requests.js";
import {SHADOW_RESULTS} from "./trials.js";

const COLOURS = 16;
const VISIBLE = 0.0005;
const MAX_CANDIDATES = 100;
const FACTS = {
  ttft: ["TTFT", duration],
  cached_tokens: ["Cached", count],
  ttft_trust: ["Trust in times", percent],
  cache_trust: ["Trust in hits", percent],
};

const milliseconds = (seconds) => `${count(seconds == null ? null : seconds * 1000)} ms`;

function targets({ttft_seconds: ttft, tpot_seconds: tpot, met}) {
  const parts = [ttft && `first token in ${duration(ttft)}`, tpot && `each later one in ${duration(tpot)}`];
  return parts.filter(Boolean).join(", ") + (met == null ? "" : met ? ": met" : ": missed");
}

function shadow({result, endpoint, ttft_seconds: ttft}) {
  const predicted = ttft?.shadow != null && result !== "same" ? `, predicting ${duration(ttft.shadow)} against ${duration(ttft.live)}` : "";
  return SHADOW_RESULTS[result] + (endpoint && result !== "same" ? `: ${endpoint}` : "") + predicted;
}

export function decision(d) {
  const where = (e) => (e.name === e.address ? e.name : `${e.name} (${e.address})`);
  const facts = [
    ["Time", moment(d.time)],
    ["Path", d.path],
    ["Model", model(d) + (d.rule ? `, by ${d.rule}` : "")],
    ["Tenant", d.tenant],
    ["Priority", String(d.priority)],
    ["Targets", targets(d.targets)],
    ["Tokens", d.prompt_tokens != null && `${count(d.prompt_tokens)} in, ${count(d.output_tokens)} out`],
    ["Upload and queue", duration(d.wait_seconds)],
    ["Picked in", d.endpoint && duration(d.schedule_seconds)],
    ["Took", d.duration_seconds != null && duration(d.duration_seconds)],
    ["Shadow", d.shadow && shadow(d.shadow)],
    ["Fallbacks", d.fallbacks.map(where).join(", ")],
    ...Object.entries(d.stages).map(([stage, e]) => [stage, where(e)]),
  ];
  return [
    h("p.code.dim", d.id),
    h("h2", d.endpoint ? `Sent to ${where(d.endpoint)}` : {waiting: "In the queue", unknown: "Last seen in the queue"}[d.state] ?? "Sent nowhere", result(d)),
    d.error && h("div.banner.bad", d.error),
    d.moved && h("div.banner.warn", `The gateway served it from ${d.served}.`),
    d.plugin_faults.length > 0 && h("div.banner.warn", `These plugins failed: ${d.plugin_faults.join(", ")}.`),
    h("dl", facts.filter(([, text]) => text).map(([name, text]) => h("div", h("dt", name), h("dd", text)))),
    d.endpoint && h("div.forecasts",
      forecast("Time to first token", d.ttft_seconds, duration, 0),
      forecast("Cached prompt tokens", d.cached_tokens, count, d.prompt_tokens)),
    d.profiles?.map((p) => profile(p, d.profiles.length > 1)) ?? empty("Its candidates have made room for newer decisions."),
  ];
}

function forecast(title, {predicted, actual}, format, whole) {
  const top = Math.max(predicted, actual, whole) || 1;
  const line = (name, value) => [h("span.dim", name), h("span.track", {class: name, vars: {share: value / top}}), h("b", format(value))];
  return h("div", h("h3", title), h("div.forecast", line("predicted", predicted), line("actual", actual)));
}

/** Stacked bars on one scale. Each part is {name, note, colour, of(candidate)}. */
function bars(parts, scored, format) {
  const totals = scored.map((c) => sum(parts.map((part) => Math.max(0, part.of(c)))));
  // One hopeless candidate must not shrink the bars of those that had a chance.
  const top = Math.min(Math.max(...totals), 3 * Math.max(...totals.slice(0, 10))) || 1;
  const shown = parts.filter((part) => scored.some((c) => part.of(c) >= VISIBLE));
  const swatch = (part, more) => h("i", {class: `c${part.colour % COLOURS}`, ...more});
  return {
    cell: (c) => h("td.wide", h("div.stack", shown.map((part) =>
      part.of(c) > 0 && swatch(part, {title: `${part.name}: ${format(part.of(c))}`, vars: {share: part.of(c) / top}})))),
    shown,
  };
}

function profile(p, titled) {
  const scored = p.candidates.filter((c) => !c.filtered_by);
  const score = (value) => value?.toFixed(3) ?? "";
  const terms = p.terms.map(({name, meaning}, colour) => ({name, note: meaning, colour, of: (c) => c.terms[name]}));
  const scorers = p.scorers.map(({name, weight}, i) => ({name, note: `\u00d7${weight}`, colour: terms.length + i, of: (c) => weight * c.scores[name]}));
  const charts = [];
  if (p.basis === "score") charts.push({heading: "Score: the highest wins", parts: scorers, format: score, total: (c) => c.total});
  if (terms.length) {
    const heading = p.basis === "cost" ? "Cost: the lowest wins" : "Cost";
    charts.push({heading, parts: terms, format: milliseconds, total: (c) => c.cost_seconds});
  }
  for (const chart of charts) Object.assign(chart, bars(chart.parts, scored, chart.format));
  const facts = Object.keys(scored[0]?.facts ?? {});
  const fact = (name, value) => FACTS[name]?.[1]?.(value) ?? value;
  const headings = ["Candidate", "Address", ...facts.map((name) => `>${FACTS[name]?.[0] ?? name}`), ...charts.flatMap((chart) => [chart.heading, ">Total"])];
  const listed = p.candidates.filter((c) => c.filtered_by !== "shortlist" || !p.not_shortlisted);
  const short = shortened(listed.map((c) => c.name), 30);
  const rows = listed.slice(0, MAX_CANDIDATES).map((c) => h("tr", {class: c.pick === 1 ? "picked" : c.filtered_by && "dim"},
    h("td", short(c.name), c.pick && pill(c.pick === 1 ? "good" : "", c.pick === 1 ? "picked" : "fallback")),
    h("td.code.dim", c.address),
    c.filtered_by
      ? h("td", {colspan: headings.length - 2}, "ruled out by ", h("b", c.filtered_by))
      : [facts.map((name) => h("td.number", fact(name, c.facts[name]))),
        charts.map((chart) => [chart.cell(c), h("td.number.strong", chart.format(chart.total(c)))])]));
  return h("div.profile",
    h("h3", titled && `Profile ${p.name}: `, plural(p.candidates.length, "candidate"), h("small", " as the picker saw them")),
    h("p.reason", h("b", scored[0]?.pick ? `Why ${scored[0].name}: ` : "Why none: "), p.why),
    p.not_shortlisted > 0 && h("p.reason.dim",
      `A large pool scores only a shortlist of likely winners: those with this prompt cached, the least loaded, and one at random. ${count(scored.length)} were scored, and ${count(p.not_shortlisted)} were not.`),
    h("div.scroll.framed", table(headings, rows)),
    listed.length > rows.length && h("p.dim", `${count(listed.length - rows.length)} more are not shown. `, h("code", "epp explain --all"), " lists them."),
    scored.length > 0 && charts.map((chart) => breakdown(chart, scored.slice(0, 4))));
}

/** The bars' key, with the values of the pick and the runners-up. */
function breakdown({heading: title, shown, format}, leaders) {
  const short = shortened(leaders.map((c) => c.name), 16);
  const heading = (c) => h("th.number", {class: c.pick === 1 && "good"}, short(c.name));
  return shown.length > 0 && h("div.scroll.breakdown", table([title.split(":")[0] + ", part by part", ...leaders.map(heading)], shown.map((part) => h("tr",
    h("td", h("i", {class: `c${part.colour % COLOURS}`}), part.name, part.note && h("span.dim", ` ${part.note}`)),
    leaders.map((c) => h("td.number", {class: part.of(c) < VISIBLE && "dim"}, format(part.of(c))))))));
}
