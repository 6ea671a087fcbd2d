// Polls the picker, and wires up the controls.

import {decision, decisionList} from "./decisions.js";
import {empty, plural, render} from "./dom.js";
import {endpointMap, endpointTable, matching} from "./endpoints.js";
import {banners, identity, models, queues, sources, tiles} from "./overview.js";

const $ = (id) => document.getElementById(id);
const PERIOD = 1000;
const sort = {by: "Endpoint", descending: false};
let pool = null;
let paused = false;
let opened = null;

async function get(path) {
  const response = await fetch(`api/${path}`, {signal: AbortSignal.timeout(10000)});
  return response.json();
}

function drawEndpoints() {
  if (!pool) return;
  const shown = matching(pool.endpoints, $("filter").value);
  const all = plural(pool.endpoints.length, "endpoint");
  render($("endpoint-count"), shown.length < pool.endpoints.length ? `${shown.length} of ${all}` : all);
  render($("map"), endpointMap(pool.endpoints, shown));
  render($("endpoints"), endpointTable(shown, sort));
}

async function drawPool() {
  pool = await get("pool");
  document.title = `${pool.name} \u00b7 epp`;
  for (const [id, part] of Object.entries({identity, banners, tiles, models, queues, sources})) {
    render($(id), part(pool));
  }
  drawEndpoints();
}

async function drawDecisions() {
  const troubled = $("troubled").checked;
  const {decisions} = await get(`decisions?limit=50${troubled ? "&only=troubled" : ""}`);
  if (troubled === $("troubled").checked) render($("decisions"), decisionList(decisions, troubled));
}

/** The address bar says which decision is open, as #id=...&serial=..., so that it can be shared. */
async function drawDecision() {
  const hash = location.hash;
  const wanted = new URLSearchParams(hash.slice(1));
  if (!wanted.get("id")) return $("sheet").close();
  const serial = wanted.has("serial") ? `?serial=${encodeURIComponent(wanted.get("serial"))}` : "";
  const found = await get(`decisions/${encodeURIComponent(wanted.get("id"))}${serial}`);
  if (hash !== location.hash) return;
  // What is being read stays, even after the picker has forgotten it.
  if (opened?.hash === hash && !found.profiles) found.profiles = opened.profiles;
  if (found.state || opened?.hash !== hash) {
    render($("decision"), found.state ? decision(found) : empty(`${wanted.get("id")}: ${found.error}.`));
  }
  opened = {...found, hash};
  if (!$("sheet").open) $("sheet").showModal();
}

async function attempt(...jobs) {
  try {
    await Promise.all(jobs.map((job) => job()));
    $("offline").hidden = true;
  } catch (error) {
    render($("offline"), `The picker does not answer, so these values are old. Is the port-forward up? (${error.message})`);
    $("offline").hidden = false;
  }
  document.body.classList.toggle("offline", !$("offline").hidden);
}

async function poll() {
  if (!paused && !document.hidden) {
    const jobs = [drawPool];
    // Rows hold still while they are being pointed at.
    if (!$("decisions").querySelector("tbody:hover, :focus-visible")) jobs.push(drawDecisions);
    if (opened?.state === "open") jobs.push(drawDecision);
    await attempt(...jobs);
  }
  setTimeout(poll, PERIOD);
}

$("pause").onclick = () => {
  paused = !paused;
  $("pause").setAttribute("aria-pressed", paused);
  render($("pause"), paused ? "Paused" : "Live");
};
$("filter").oninput = drawEndpoints;
$("map").onclick = ({target}) => {
  $("filter").value = target.dataset.address ?? "";
  drawEndpoints();
};
$("endpoints").onclick = ({target}) => {
  const by = target.dataset.sort;
  if (!by) return;
  Object.assign(sort, {by, descending: by === sort.by ? !sort.descending : by !== "Endpoint"});
  drawEndpoints();
};
$("troubled").onchange = () => attempt(drawDecisions);
$("decisions").onclick = ({target}) => {
  if (!target.closest("a") && getSelection().isCollapsed) target.closest("tr")?.querySelector("a")?.click();
};
$("lookup").onsubmit = (event) => {
  event.preventDefault();
  location.hash = new URLSearchParams({id: new FormData(event.target).get("id").trim()});
};
$("close").onclick = () => $("sheet").close();
$("sheet").onclick = ({target}) => target === $("sheet") && $("sheet").close();
$("sheet").onclose = () => {
  opened = null;
  history.replaceState(null, "", location.pathname);
};
window.onhashchange = () => attempt(drawDecision);

attempt(drawDecision);
poll();
