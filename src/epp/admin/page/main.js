// Polls the picker, and wires up the controls.

import {get} from "./api.js";
import {banners} from "./banners.js";
import {tiles} from "./charts.js";
import {$, count, moment, plural, render, renderSection} from "./dom.js";
import {draining, endpointMap, endpointTable, matching} from "./endpoints.js";
import {identity, models, queues, sources} from "./overview.js";
import {drawRequests, isHeld, markRequestsStale} from "./requests.js";
import {drawSheet, markSheetStale, sheetIsUnsettled} from "./sheet.js";
import {tenantTable} from "./tenants.js";
import {canary, shadow} from "./trials.js";
import {choose, chosen} from "./view.js";

const PERIOD_MS = 1000;
// A refresh costs the picker CPU for each endpoint, so a large pool is asked less often.
const MS_PER_ENDPOINT = 3;
const TIMELINE_PERIOD_MS = 5000;
let pool = null;
let timeline = {steps: [], at: -Infinity};
let paused = false;
let answeredAt = null;

function drawEndpoints() {
  if (!pool) return;
  const shown = matching(pool.endpoints, chosen("filter"));
  const all = plural(pool.endpoints.length, "endpoint");
  const [table, pages] = endpointTable(shown, pool.endpoints);
  render($("endpoint-count"), shown.length < pool.endpoints.length ? `${count(shown.length)} of ${all}` : all);
  render($("map"), endpointMap(pool.endpoints, shown));
  render($("endpoints"), table);
  render($("endpoint-pages"), pages);
}

/** Whether this tab has seen an earlier process at this address, and the banner is not yet dismissed. */
function restarted({started}) {
  sessionStorage.started ??= started;
  return Number(sessionStorage.started) !== started;
}

async function drawPool() {
  const [found, {tenants, matched}] = await Promise.all([get("pool"), get("tenants", {limit: 50})]);
  if (pool && found.picker.started !== pool.picker.started) {
    timeline.at = -Infinity;
    choose({before: "", offset: ""});
  }
  pool = found;
  if (performance.now() - timeline.at > TIMELINE_PERIOD_MS) timeline = {...await get("timeline"), at: performance.now()};
  document.title = `${pool.name} \u00b7 epp`;
  for (const [id, part] of Object.entries({identity, models, queues, sources})) render($(id), part(pool));
  for (const [id, part] of Object.entries({draining, shadow, canary})) renderSection($(id), part(pool));
  $("shadow").closest(".cards").hidden = !(pool.shadow || pool.canary);
  render($("banners"), banners(pool, restarted(pool.picker)));
  render($("tiles"), tiles(pool, timeline.steps));
  renderSection($("tenants"), tenantTable(tenants));
  render($("tenant-count"), matched > tenants.length && `the busiest ${tenants.length} of ${count(matched)}, `, "since the picker started");
  drawEndpoints();
}

const drawLists = () => pool && drawRequests(pool);

/** Runs the jobs in turn, and says so wherever the reader looks if the picker does not answer. */
async function attempt(...jobs) {
  try {
    for (const job of jobs) await job();
    answeredAt = jobs.includes(drawPool) ? Date.now() / 1000 : answeredAt;
    $("offline").hidden ||= jobs.includes(drawPool);
  } catch (error) {
    const age = answeredAt ? `, so these values are from ${moment(answeredAt)}` : "";
    render($("offline"), `The picker does not answer${age}. Is the port-forward up? (${error.message})`);
    $("offline").hidden = false;
    markRequestsStale();
  }
  drawLiveness();
}

function drawLiveness() {
  const offline = !$("offline").hidden;
  document.body.classList.toggle("offline", offline);
  $("pause").setAttribute("aria-pressed", paused);
  render($("pause"), paused ? "Paused" : offline ? "Offline" : "Live");
  markSheetStale(offline ? $("offline").textContent : paused && "Updates are paused.", offline);
}

async function poll() {
  if (!paused && !document.hidden) {
    await attempt(drawPool, () => isHeld() || drawLists(), () => sheetIsUnsettled() && drawSheet(pool));
  }
  setTimeout(poll, Math.max(PERIOD_MS, MS_PER_ENDPOINT * (pool?.endpoints.length ?? 0)));
}

const inputs = [...document.querySelectorAll("#filter, #search [name]")];

function apply(changes) {
  choose(changes);
  for (const input of inputs) {
    if (input.value.trim() !== chosen(input.name)) input.value = chosen(input.name);
  }
  drawEndpoints();
  attempt(drawLists);
}

const firstPage = {before: "", offset: ""};
$("filter").oninput = ({target}) => {
  choose({filter: target.value.trim(), page: ""});
  drawEndpoints();
};
$("search").oninput = ({target}) => apply({[target.name]: target.value.trim(), ...firstPage});
$("search").onsubmit = (event) => event.preventDefault();
$("clear").onclick = () => apply({...Object.fromEntries([...new FormData($("search")).keys()].map((name) => [name, ""])), ...firstPage});
$("pause").onclick = () => {
  paused = !paused;
  drawLiveness();
};
document.onclick = ({target}) => {
  if (target.id === "dismiss") {
    sessionStorage.started = pool.picker.started;
    render($("banners"), banners(pool, false));
  }
  if (!target.dataset.choose) return;
  const changes = JSON.parse(target.dataset.choose);
  apply(changes);
  if (changes.endpoint || changes.tenant) $("requests").scrollIntoView();
};
window.onhashchange = () => attempt(() => drawSheet(pool));

apply({});
poll();
window.onhashchange();
