// The headline numbers, each with a chart of up to an hour.

import {compact, count, duration, h, moment, percent, plural, sum} from "./dom.js";

const MIN_SPAN_S = 300;
const MAX_POINTS = 60;
const [WIDTH, HEIGHT] = [100, 30];

export const ended = (c) => c.completed + c.refused + c.failed + c.aborted + c.rejected + c.unseen;
export const errorShare = (c) => (ended(c) ? (c.refused + c.failed + c.rejected) / ended(c) : null);
export const metShare = (c) => (c.met_targets + c.missed_targets ? c.met_targets / (c.met_targets + c.missed_targets) : null);
const rate = (c) => (c.seconds >= 1 ? c.requests / c.seconds : null);

const mean = (values) => (values.length ? sum(values) / values.length : null);
const known = (values) => values.filter((value) => value != null);

/** Each point is the mean of a few steps, and one without a value leaves a gap. The scale goes from 0 to at least `floor`. */
function chart(steps, of, format, floor) {
  if (!steps.length) return [h("svg"), h("small.axis", "no history yet")];
  const end = steps.at(-1).time;
  const span = Math.max(MIN_SPAN_S, end - steps[0].time);
  const size = Math.ceil(steps.length / MAX_POINTS);
  const points = [];
  for (let i = steps.length; i > 0; i -= size) {
    points.unshift({time: steps[i - 1].time, value: mean(known(steps.slice(Math.max(0, i - size), i).map(of)))});
  }
  const values = known(points.map((point) => point.value));
  const peak = Math.max(0, ...values);
  const path = points.map(({time, value}, i) => {
    if (value == null) return "";
    const at = `${(WIDTH * (1 - (end - time) / span)).toFixed(2)},${(HEIGHT * (1 - value / Math.max(floor, peak))).toFixed(2)}`;
    return points[i - 1]?.value == null ? `M${at}h0` : `L${at}`;
  });
  const when = (value) => `${format(value)} at ${moment(points.findLast((point) => point.value === value).time)}`;
  const title = values.length ? `Lowest: ${when(Math.min(...values))}\nHighest: ${when(peak)}` : null;
  return h("div", {title},
    h("svg", {viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": title}, h("path", {d: path.join("")})),
    h("small.axis", h("span", `${Math.round(span / 60)} min`), title && h("span", `max ${format(peak)}`)));
}

export function tiles({endpoints, draining, picker, queues, last_minute}, steps) {
  const fresh = endpoints.filter((e) => e.fresh);
  const now = {
    ...last_minute,
    healthy: fresh.filter((e) => !e.trouble).length,
    inflight: sum([...endpoints, ...draining].map((e) => e.inflight)),
    queued: sum((queues?.bands ?? []).map((band) => band.requests)),
    kv_usage: mean(known(fresh.map((e) => e.kv_usage))),
  };
  const tile = (label, of, format, floor, note, tone) => h("div.tile",
    h("span.dim", label), h("b", {class: tone}, format(of(now))), h("small", note), chart(steps, of, format, floor));
  const unwell = endpoints.length - now.healthy;
  const hasTargets = [now, ...steps].some((counts) => metShare(counts) != null);
  return [
    tile("Healthy", (c) => c.healthy, count, endpoints.length || 1,
      unwell ? h("span.bad", `${count(unwell)} of ${count(endpoints.length)} are not`) : `of ${plural(endpoints.length, "endpoint")}`),
    tile("Requests/s", rate, compact, 1, `${compact(picker.requests)} in all`),
    tile("Errors", errorShare, percent, 0.1, now.aborted ? `and ${count(now.aborted)} ended early` : "last minute", errorShare(now) >= 0.05 && "bad"),
    tile("First token", (c) => c.ttft_seconds, duration, 0.01, "1-minute mean"),
    hasTargets && tile("Targets met", metShare, percent, 1, "last minute"),
    tile("Cache hits", (c) => c.cache_hit_ratio, percent, 1, "last minute"),
    tile("In flight", (c) => c.inflight, count, 1, `${count(sum(fresh.map((e) => e.waiting)))} wait on servers`),
    queues && tile("Queued here", (c) => c.queued, count, 1, queues.oldest_seconds == null ? "none waiting" : `oldest ${duration(queues.oldest_seconds)}`),
    tile("KV use", (c) => c.kv_usage, percent, 1, "endpoints' mean"),
  ];
}
