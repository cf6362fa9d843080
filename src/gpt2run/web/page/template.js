// The inputs that a model's template asks for.

import { byId, element } from "./dom.js";

const OPENING = { name: "prefix", label: "Opening words", default: "", required: false, allowed: [] };

export function rulesOf({ fields, takes_prefix: takesPrefix }) {
  const others = fields.filter(({ name }) => name !== "prefix");
  const opening = fields.find(({ name }) => name === "prefix") ?? OPENING;
  return takesPrefix ? [...others, opening] : others;
}

/** The inputs by name. They start with the values that were `typed` under those names. */
export function showInputs(rules, typed) {
  const inputs = new Map(rules.map((rule) => [rule.name, inputFor(rule)]));
  for (const rule of rules) setValue(inputs.get(rule.name), rule, typed[rule.name]);
  byId("fields").replaceChildren(...rules.map((rule) => labelled(rule, inputs.get(rule.name))));
  return inputs;
}

function setValue(input, { allowed, default: fallback }, value = "") {
  if (!allowed.length) input.value = value;
  else input.value = [value, fallback].find((each) => allowed.includes(each)) ?? "";
}

function inputFor(rule) {
  const shared = { id: `field-${rule.name}`, required: rule.required };
  if (!rule.allowed.length) {
    const text = { ...shared, placeholder: rule.default, dir: "auto" };
    const isLong = rule.name === "prefix" && !(rule.max_length <= 100);
    return isLong ? element("textarea", { ...text, rows: 2 }) : element("input", text);
  }
  const choices = rule.allowed.includes(rule.default) ? rule.allowed : ["", ...rule.allowed];
  const options = choices.map((choice) => new Option(choice || rule.default, choice));
  return element("select", shared, ...options);
}

/** A limit on length is left to the server: `maxlength` would cut a pasted text without a word. */
function labelled(rule, input) {
  const isOptional = !rule.required && !rule.allowed.length;
  const hint = isOptional ? element("span", { className: "hint" }, " optional") : "";
  const label = element("label", { htmlFor: input.id }, rule.label, hint);
  return element("div", { className: "field" }, label, input);
}
