// An item's link holds its request, after the #. It never holds text to show as the model's.

import { asSeed } from "./sampling.js";

const linked = () => new URLSearchParams(location.hash.slice(1));

export const linkedModel = () => linked().get("model");

export function linkTo(fields) {
  return `${location.origin}${location.pathname}#${new URLSearchParams(fields)}`;
}

/** The request in the page's address, of which only the named fields count. */
export function linkedRequest(names) {
  const fields = Object.fromEntries([...linked()].filter(([name]) => names.includes(name)));
  return fields.seed ? { ...fields, seed: asSeed(fields.seed) } : null;
}
