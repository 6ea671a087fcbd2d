// Opens one request over the page. The address says which, as #id=...&serial=..., so that it can be shared.

import {get} from "./api.js";
import {decision} from "./decision.js";
import {$, empty, moment, render} from "./dom.js";
import {outOfDate, unsettled} from "./requests.js";

let opened = null;

export const sheetIsUnsettled = () => opened != null && unsettled(opened);

export async function drawSheet(pool) {
  const hash = location.hash;
  const wanted = new URLSearchParams(hash.slice(1));
  if (!wanted.get("id")) return $("sheet").close();
  const found = await get(`decisions/${encodeURIComponent(wanted.get("id"))}`, {serial: wanted.get("serial")});
  if (hash !== location.hash) return;
  // What is being read stays, even after the picker has forgotten it.
  const before = opened?.hash === hash && opened.state ? opened : null;
  if (found.state) opened = {...found, profiles: found.profiles ?? before?.profiles};
  else if (before) opened = {...outOfDate(before), error: whyLost(before, pool)};
  else opened = {};
  opened.hash = hash;
  render($("decision"), opened.state ? decision(opened) : empty(`${wanted.get("id")}: ${found.error ?? "not a request id"}.`));
  if (!$("sheet").open) $("sheet").showModal();
}

function whyLost(request, pool) {
  return pool?.picker.started > request.time
    ? `The picker restarted at ${moment(pool.picker.started)}, and does not know how this request ended.`
    : "Newer requests have pushed this one out of the history, so its end is not known.";
}

/** The sheet covers the page's own notices, so it repeats them. */
export function markSheetStale(notice, offline) {
  $("stale").hidden = !notice;
  render($("stale"), notice);
  if (offline && sheetIsUnsettled()) render($("decision"), decision(outOfDate(opened)));
}

$("lookup").onsubmit = (event) => {
  event.preventDefault();
  location.hash = new URLSearchParams({id: new FormData(event.target).get("id").trim()});
};
$("close").onclick = () => $("sheet").close();
$("sheet").onclick = ({target}) => target === $("sheet") && $("sheet").close();
$("sheet").onclose = () => {
  opened = null;
  history.replaceState(null, "", location.pathname + location.search);
};
