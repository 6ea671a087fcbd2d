// Builds the page from plain objects. Every string becomes a text node, so a name is never read as markup.

const SVG = new Set(["svg", "path"]);

export const $ = (id) => document.getElementById(id);

/** h("td.number.dim", {title}, ...children). Children that are null or false are left out. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const given = children[0]?.constructor === Object && !children[0].tag ? children.shift() : {};
  const {vars = {}, ...attributes} = given;
  attributes.class = [...classes, attributes.class].filter(Boolean).join(" ") || null;
  return {tag, attributes, vars, children};
}

/** Changes only what differs, which keeps the selection, focus and scroll position through updates. */
export function render(parent, ...children) {
  const wanted = children.flat(Infinity).filter((child) => child != null && child !== false);
  let node = parent.firstChild;
  for (const child of wanted) {
    if (node?.nodeName.toLowerCase() !== (child.tag ?? "#text")) {
      const made = create(child.tag);
      if (node) node.replaceWith(made);
      else parent.append(made);
      node = made;
    }
    if (child.tag) update(node, child);
    else if (node.data !== String(child)) node.data = child;
    node = node.nextSibling;
  }
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Hides the section around `parent` while there is nothing to show in it. */
export function renderSection(parent, content) {
  parent.closest("section").hidden = !content;
  render(parent, content);
}

function create(tag) {
  if (!tag) return document.createTextNode("");
  return SVG.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
}

function update(node, {attributes, vars, children}) {
  for (const name of node.getAttributeNames()) {
    if (attributes[name] == null && name !== "style") node.removeAttribute(name);
  }
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null && node.getAttribute(name) !== String(value)) node.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(vars)) node.style.setProperty(`--${name}`, value);
  render(node, children);
}

const UNKNOWN = "\u2013";
const whole = new Intl.NumberFormat("en", {maximumFractionDigits: 0});
const short = new Intl.NumberFormat("en", {notation: "compact", maximumFractionDigits: 1});

export const count = (n) => (n == null ? UNKNOWN : whole.format(n));
export const compact = (n) => (n == null ? UNKNOWN : short.format(n));
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

// Swedish writes dates and times in the order of ISO 8601.
const dates = new Intl.DateTimeFormat("sv", {dateStyle: "short", timeStyle: "medium"});
const zones = new Intl.DateTimeFormat("en", {timeZoneName: "shortOffset"});

export const day = (time) => dates.format(time * 1000);
export const zone = (time) => zones.formatToParts(time * 1000).at(-1).value.replace(/^GMT(\+0$)?/, "UTC");
export const moment = (time) => `${day(time)} ${zone(time)}`;

/** Only none is 0%, and only all is 100%. */
export function percent(x) {
  if (x == null) return UNKNOWN;
  return x > 0 && x < 0.005 ? "<1%" : x >= 0.995 && x < 1 ? ">99%" : `${Math.round(x * 100)}%`;
}

export function duration(s) {
  if (s == null) return UNKNOWN;
  if (s > 0 && s < 0.00095) return `${Math.round(s * 1e6)} \u00b5s`;
  if (s < 0.9995) return `${Math.round(s * 1000)} ms`;
  if (s < 100) return `${s.toFixed(s < 10 ? 2 : 0)} s`;
  return s < 6000 ? `${Math.round(s / 60)} min` : `${Math.round(s / 3600)} h`;
}

export const pill = (tone, text, title) => h("span.pill", {class: tone, title}, text);
export const meter = (share, tone) => h("span.meter", {class: tone, vars: {share: Math.min(1, share || 0)}});
export const empty = (text) => h("p.empty", text);

/** A long name loses its middle. */
export function clip(text, most = 36) {
  const letters = [...text];
  const head = Math.floor(most / 3);
  return letters.length <= most ? text : [...letters.slice(0, head), "\u2026", ...letters.slice(head + 1 - most)].join("");
}

export const named = (text, most) => h("span.name", {title: text}, clip(text, most));

/** Gives a function that shows any of these names briefly, but unlike the others. What they all begin with goes first. */
export function shortened(names, most) {
  const long = [...new Set(names)].filter((name) => name.length > most).sort();
  let shared = 0;
  while (shared < long[0]?.length && long[0][shared] === long.at(-1)[shared]) shared++;
  const brief = (name) => {
    const start = Math.min(shared, name.length - most + 1);
    return name.length <= most ? name : clip((start ? "\u2026" : "") + name.slice(start), most);
  };
  const uses = new Map();
  for (const text of long.map(brief)) uses.set(text, (uses.get(text) ?? 0) + 1);
  return (name, attributes = {}, tag = "span") =>
    h(`${tag}.name.whole`, {title: name, ...attributes}, uses.get(brief(name)) > 1 ? name : brief(name));
}

/** A heading that starts with ">" is over numbers. */
export function table(headings, rows) {
  const cell = (text) => (text.tag ? text : h("th", {class: text[0] === ">" && "number"}, text.replace(/^>/, "")));
  return h("table", h("thead", h("tr", headings.map(cell))), h("tbody", rows));
}
