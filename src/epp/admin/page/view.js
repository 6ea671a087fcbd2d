// What the reader has chosen: filters, sorting and pages. It lives in the address, so it survives a reload.

export const chosen = (name) => new URLSearchParams(location.search).get(name) ?? "";

/** An empty value clears its choice. */
export function choose(changes) {
  const url = new URL(location);
  for (const [name, value] of Object.entries(changes)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  history.replaceState(null, "", url);
}

/** The attributes of a button that makes these choices. Without any, it is disabled. */
export const choosing = (changes) => ({type: "button", "data-choose": changes && JSON.stringify(changes), disabled: changes ? null : ""});
