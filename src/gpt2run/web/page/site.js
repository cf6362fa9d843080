// The visitors' page: a template's fields, one button, and an item with a link of its own.

import { byId, copyOnClick } from "./dom.js";
import { itemAsText, showItem } from "./item.js";
import { linkTo, linkedRequest } from "./link.js";
import { SAMPLING_FIELDS, randomSeed, readSampling } from "./sampling.js";
import { showFigures, showStatus } from "./status.js";
import { asLabel, labelOf, rulesOf, setValue, showInputs } from "./template.js";

export const FOR_DEVELOPER = new URLSearchParams(location.search).has("developer");

const END = { truncate: "<|endoftext|>" }; // for a template that names no end of its own

export class Site {
  #runner;
  #identity = {}; // names the model, where there are several
  #template = null;
  #rules = [];
  #inputs = new Map();
  #item = null;
  #owed = null; // the request of a link whose item has not arrived

  constructor(runner) {
    this.#runner = runner;
    byId("fields").addEventListener("input", () => (this.#owed = null));
    copyOnClick(byId("copy-item"), () => itemAsText(this.#item), byId("item"));
    copyOnClick(byId("copy-link"), () => byId("link").value, byId("link"));
    byId("link").addEventListener("focus", ({ target }) => target.select());
  }

  show({ id, template }, identity) {
    [this.#template, this.#identity, this.#owed] = [template, identity, null];
    this.#rules = rulesOf(template);
    this.#inputs = showInputs(this.#rules, this.#inputs);
    const { title, description, button } = template.page;
    document.title = byId("title").textContent = title || asLabel(id.replaceAll("-", " "));
    byId("description").textContent = description;
    byId("make").textContent = button || "Make one";
    this.#present(null);
  }

  focus() {} // on a phone, a keyboard would cover the page before it had been read

  inputOf(name) {
    return this.#inputs.get(name);
  }

  request() {
    const filled = [...this.#inputs].filter(([, { value }]) => value);
    const values = Object.fromEntries(filled.map(([name, { value }]) => [name, value]));
    return { ...values, ...(FOR_DEVELOPER ? readSampling() : this.#template.has_end ? {} : END) };
  }

  /** A finished item is kept in its history entry, so a reload or Back generates nothing. */
  followAddress() {
    this.#runner.stop();
    const fields = linkedRequest([...this.#inputs.keys(), ...SAMPLING_FIELDS]);
    this.#present(fields && history.state?.item);
    if (!fields) return;
    for (const rule of this.#rules) setValue(this.inputOf(rule.name), rule, fields[rule.name]);
    this.#owed = this.#item ? null : fields;
    if (this.#owed) this.#runner.run(() => this.generate());
  }

  get shownRequest() {
    return this.#item?.fields;
  }

  async generate() {
    const fields = this.#owed ?? { seed: randomSeed(), ...this.request() };
    let text = "";
    const { summary, seconds } = await this.#runner.stream(fields, (_, piece) => {
      const isFirst = !text;
      this.#present({ text: (text += piece), fields });
      if (isFirst) byId("result").scrollIntoView({ block: "nearest" });
    });
    const reason = summary.finish_reason;
    const isWhole = reason === "stop" || reason === "length";
    const link = isWhole ? linkTo({ ...this.#identity, ...fields }) : "";
    const item = { text, fields, link, parts: this.#parts(fields, summary.fields) };
    this.#present(reason === "content_filter" ? null : item);
    showFigures(fields.seed, summary.usage.completion_tokens, seconds);
    showStatus(this.#wordsFor(summary, isWhole));
    if (!isWhole) return;
    if (this.#owed) history.replaceState({ item }, "");
    else history.pushState({ item }, "", new URL(link).hash);
    this.#owed = null;
    byId("result").scrollIntoView({ block: "nearest" });
  }

  #wordsFor({ finish_reason: reason, fields }, isWhole) {
    if (reason === "content_filter") return "That one did not turn out well. Please try again.";
    const unmatched = this.#template.groups.length && !fields;
    return isWhole && !unmatched ? "Done." : "This one was cut short. Please try again.";
  }

  /** What the visitor chose, and then what the model wrote. */
  #parts(chosen, written) {
    if (!Object.keys(written ?? {}).length) return [];
    const { groups } = this.#template;
    const own = this.#rules
      .filter(({ name }) => !groups.includes(name))
      .map((rule) => [rule.name, labelOf(rule), chosen[rule.name] || rule.default]);
    return [...own, ...groups.map((name) => [name, asLabel(name), written[name]])]
      .map(([name, label, value]) => ({ name, label, value: value?.trim() }))
      .filter(({ value }) => value);
  }

  #present(item) {
    this.#item = item;
    byId("result").hidden = !item;
    byId("share").hidden = !item?.link;
    byId("link").value = item?.link ?? "";
    showItem(item ?? { text: "" });
  }
}
