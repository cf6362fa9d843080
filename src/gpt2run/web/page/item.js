// One of a template's items, laid out from its parts.

import { byId, element } from "./dom.js";

const LONGEST_HEADING = 80;
const LONGEST_FACT = 28;

/** `parts` are { name, label, value }. Without any, the item is its text. */
export function showItem({ text, parts = [] }) {
  const plain = element("p", { className: "prose" }, text);
  byId("item").replaceChildren(...(parts.length ? laidOut(parts) : [plain]));
}

export const itemAsText = ({ text, parts = [] }) =>
  parts.map(({ label, value }) => `${label}: ${value}`).join("\n") || text;

function laidOut(parts) {
  const short = parts.filter(({ value }) => value.length <= LONGEST_HEADING);
  const heading = short.find(({ name }) => /(^|_)(name|title|headline)$/i.test(name)) ?? short[0];
  const rest = parts.filter((part) => part !== heading);
  const rows = rest.map(({ label, value }) => {
    const className = value.length <= LONGEST_FACT ? "fact" : "prose";
    return element("div", { className }, element("dt", {}, label), element("dd", {}, value));
  });
  return [heading ? element("h2", {}, heading.value) : "", rows.length ? element("dl", {}, ...rows) : ""];
}
