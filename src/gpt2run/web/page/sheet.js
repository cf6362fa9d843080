// What the editor and the conversation share: saving, the memory, New, and the earlier ones.

import { showText, tieToHistory } from "./box.js";
import { byId, element, setEnabled } from "./dom.js";
import { Shelf } from "./shelf.js";
import { showStatus } from "./status.js";
import { forget } from "./storage.js";

const SAVE_EVERY_MS = 300;
const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

let shown = null; // the sheet that the shared controls work on

tieToHistory(byId("memory"), (change) => shown.change("memory", change));
byId("new").onclick = () => shown.replaceBy(null);
byId("download").onclick = () => shown.download();
byId("earlier").ontoggle = () => shown?.listEarlier();

export const shownText = () => shown.text;

/**
 * A subclass gives `text`, and `build(content)`, which makes its `parts`. Each part has a `now` and
 * can be `stored`.
 */
export class Sheet {
  #kind;
  #onChange;
  #saving = null;
  #isUnsaved = false;
  #isComposing = false;

  constructor(kind, runner, onChange) {
    [this.#kind, this.runner, this.#onChange] = [kind, runner, onChange];
    this.shelf = new Shelf(kind);
    addEventListener("storage", () => this.#followOtherTabs());
    addEventListener("pageshow", () => this.#followOtherTabs());
    addEventListener("pagehide", () => this.save());
    addEventListener("compositionstart", () => (this.#isComposing = true));
    addEventListener("compositionend", () => (this.#isComposing = false));
    document.addEventListener("visibilitychange", () => this.save());
    addEventListener("beforeunload", (event) => this.save() || event.preventDefault());
  }

  show() {
    shown = this;
    this.parts ??= this.build(this.shelf.resume() ?? {});
    this.#followOtherTabs();
    byId("memory-fold").open = Boolean(this.parts.memory.now.text);
  }

  /** The writer's own change is saved at once. */
  change(part, change) {
    change(this.parts[part]);
    this.changed();
    this.save();
  }

  /** The model's is saved a few times a second. */
  changed() {
    this.#isUnsaved = true;
    this.#saving ??= setTimeout(() => this.save(), SAVE_EVERY_MS);
    this.#onChange();
  }

  /** Whether all is saved. */
  save() {
    clearTimeout(this.#saving);
    this.#saving = null;
    if (!this.#isUnsaved) return true;
    const outcome = this.shelf.save(this.title, this.stored);
    this.#isUnsaved = outcome === "failed";
    byId("unsaved").hidden = !this.#isUnsaved;
    if (outcome === "forked") byId("forked").hidden = false;
    return !this.#isUnsaved;
  }

  get stored() {
    return Object.fromEntries(Object.entries(this.parts).map(([name, { stored }]) => [name, stored]));
  }

  get title() {
    return (this.text.trim() || this.parts.memory.now.text.trim()).slice(0, 120);
  }

  /** By an earlier one, or by a blank one. */
  replaceBy(record) {
    if (!record && !this.title) return;
    this.runner.stop();
    if (!this.save() && !confirm("This one cannot be saved, and will be lost. Go on?")) return;
    this.#isUnsaved = false;
    this.parts = this.build(this.shelf.open(record) ?? {});
    byId("forked").hidden = byId("unsaved").hidden = true;
    showStatus(record ? "" : "The last one is kept under Earlier.");
    this.#onChange();
    this.listEarlier();
    this.focus();
  }

  refresh() {
    showText(byId("memory"), this.parts.memory.now.text);
    setEnabled("new", this.title);
    for (const id of ["copy-text", "download"]) setEnabled(id, this.text);
  }

  listEarlier() {
    if (shown !== this || !byId("earlier").open) return;
    const rows = this.shelf.others.map(({ name, line, title, savedAt }) => {
      // Another tab may save it again between the listing and the click.
      const current = () => {
        const { others } = this.shelf;
        return others.find((each) => each.name === name) ?? others.find((each) => each.line === line);
      };
      const open = element("button", { type: "button", className: "open", dir: "auto" }, title || "Empty");
      open.onclick = () => (current() ? this.replaceBy(current()) : this.listEarlier());
      const remove = element("button", { type: "button", className: "quiet" }, "Delete");
      remove.onclick = () => {
        if (confirm(`Delete “${open.textContent.slice(0, 40)}” for good?`)) forget(name);
        this.listEarlier();
      };
      return element("li", {}, open, element("time", { className: "hint" }, WHEN.format(savedAt)), remove);
    });
    byId("shelf").replaceChildren(...rows);
  }

  download() {
    if (!this.text) return;
    const href = URL.createObjectURL(new Blob([this.text], { type: "text/plain;charset=utf-8" }));
    element("a", { href, download: `${this.#kind}.txt` }).click();
    setTimeout(URL.revokeObjectURL, 60_000, href);
  }

  /** Only while this tab has nothing of its own under way. Otherwise both versions are kept. */
  #followOtherTabs() {
    if (shown !== this) return;
    const isBusy = this.#isUnsaved || this.runner.running || this.#isComposing;
    const successor = !isBusy && this.shelf.successor;
    if (successor) {
      this.parts = this.build(this.shelf.open(successor));
      this.#onChange();
    }
    this.listEarlier();
  }
}
