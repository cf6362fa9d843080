// The visitors' page: a template's fields, one button, and an item with a link of its own.

import { address } from "./client.js";
import { byId, copyOnClick, element } from "./dom.js";
import { OLD_LINK, clearNotice, showNotice } from "./notice.js";
import { clearProblem } from "./problems.js";
import { randomSeed, readSampling } from "./sampling.js";
import { showStatus } from "./status.js";
import { keep, recall } from "./storage.js";
import { rulesOf, showInputs } from "./template.js";

export const FOR_DEVELOPER = new URLSearchParams(location.search).has("developer");

const END = { truncate: "<|endoftext|>" }; // for a template that names no end of its own
const TRIES_FOR_ANOTHER = 4;

export class Site {
  path = "generate";
  #runner;
  #onChange;
  #model = null;
  #home = ""; // the page's address, for an item that has no link
  #inputs = new Map();
  #item = null; // the latest whole one, as { html, text, link, origin }

  constructor(runner, onChange) {
    [this.#runner, this.#onChange] = [runner, onChange];
    byId("fields").addEventListener("input", () => keep("fields", this.#values, "sessionStorage"));
    copyOnClick(byId("copy-item"), () => this.#item.text);
    copyOnClick(byId("copy-link"), () => byId("link").value);
    byId("link").addEventListener("focus", ({ target }) => target.select());
  }

  show(model) {
    const { live, button } = model.template.page;
    [this.#model, this.#home] = [model, location.pathname + location.search];
    this.#inputs = showInputs(live ? rulesOf(model.template) : [], recall("fields", "sessionStorage") ?? {});
    byId("make").textContent = button || (live ? "Make one" : "Show another");
    this.#present(null);
  }

  focus() {} // on a phone, a keyboard would cover the page before it had been read

  refresh() {}

  inputOf(name) {
    return this.#inputs.get(name);
  }

  request() {
    const ending = this.#model.template.has_end ? {} : END;
    return { ...this.#values, ...(FOR_DEVELOPER ? readSampling() : ending) };
  }

  get origin() {
    return this.#item?.origin;
  }

  /** A whole item is kept in its history entry, so Back asks for nothing. */
  async followAddress() {
    this.#runner.stop();
    clearNotice();
    clearProblem();
    showStatus("");
    const { item, model } = history.state ?? {};
    this.#present(model === this.#model.id ? item : null);
    const isOldLink = new URLSearchParams(location.hash.slice(1)).has("seed");
    if (isOldLink) showNotice(OLD_LINK);
    if (isOldLink || this.#item || !this.#model.template.page.has_items) return;
    const open = async () => {
      this.#present(await this.#runner.get("ui/random"));
      history.replaceState({ item: this.#item, model: this.#model.id }, "");
      showStatus("");
    };
    await this.#runner.run(open, { usesTheForm: false });
  }

  /** However it ends, the page is left showing a whole item, or none. */
  submit() {
    const work = () => (this.#model.template.page.live ? this.#generate() : this.#showAnother());
    this.#runner.run(work, { ended: () => this.#present(this.#item) });
  }

  get #values() {
    const filled = [...this.#inputs].filter(([, { value }]) => value);
    return Object.fromEntries(filled.map(([name, { value }]) => [name, value]));
  }

  async #generate() {
    const fields = { seed: randomSeed(), ...this.request() };
    const sofar = element("p", { className: "prose" });
    const { reason, item, tokens, seconds } = await this.#runner.stream("ui/generate", fields, (piece) => {
      sofar.append(piece);
      if (sofar.isConnected) return;
      byId("item").replaceChildren(sofar);
      [byId("result").hidden, byId("share").hidden] = [false, true];
      byId("result").scrollIntoView({ block: "nearest" });
    });
    if (item) this.#arrive({ ...item, origin: { fields, tokens, seconds } });
    if (item) showStatus(reason === "length" ? "It stops here, at this site's limit on length." : "Done.");
    else if (reason === "content_filter") showStatus("That one did not turn out well. Please try again.");
    else showStatus("That one was cut short. Please try again.");
  }

  async #showAnother() {
    let item = this.#item;
    for (let tries = 0; tries < TRIES_FOR_ANOTHER && item?.text === this.#item?.text; tries++) {
      item = await this.#runner.get("ui/random");
    }
    this.#arrive(item);
    showStatus("");
  }

  #arrive(item) {
    this.#present(item);
    history.pushState({ item, model: this.#model.id }, "", byId("link").value || this.#home);
    byId("result").scrollIntoView({ block: "nearest" });
  }

  #present(item = null) {
    this.#item = item;
    byId("result").hidden = byId("share").hidden = !item;
    byId("link").hidden = byId("copy-link").hidden = !item?.link;
    byId("link").value = item?.link ? address(item.link.slice(1)) : "";
    byId("item").innerHTML = item?.html ?? ""; // The server has escaped every value in it.
    this.#onChange();
  }
}
