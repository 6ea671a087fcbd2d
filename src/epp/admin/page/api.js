// Asks the picker.

/** Parameters without a value are left out. A refusal is returned too, with its `error`. */
export async function get(path, parameters = {}) {
  const query = new URLSearchParams(Object.entries(parameters).filter(([, value]) => value));
  const response = await fetch(`api/${path}?${query}`, {signal: AbortSignal.timeout(10000)});
  return response.json();
}
