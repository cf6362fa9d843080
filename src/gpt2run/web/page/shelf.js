// Keeps stories and conversations in the browser, for any number of tabs.
//
// Tabs cannot lock the storage, so none ever writes over another's record. Each save makes a new
// record, and then removes the one that it grew from. If two tabs change one story, both are kept.

import { forget, keep, keptNames, recall } from "./storage.js";

const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

/** Without their undo steps, which go first when the storage is full. */
const withoutSteps = (content) =>
  Object.fromEntries(Object.entries(content).map(([name, { now }]) => [name, { now }]));

export class Shelf {
  #kind;
  #name = null; // of the record that this tab shows
  #line = newId(); // A story's records share this.

  constructor(kind) {
    this.#kind = kind;
  }

  /** The newest first. Each is { name, line, parent, savedAt, title, content }. */
  get records() {
    const found = keptNames(`${this.#kind}/`).map((name) => ({ name, ...recall(name) }));
    return found.filter(({ content }) => content).sort((a, b) => b.savedAt - a.savedAt);
  }

  get others() {
    return this.records.filter(({ name }) => name !== this.#name);
  }

  /** What this tab showed before a reload, or for a new tab the latest. */
  resume() {
    const own = recall(this.#kind, "sessionStorage");
    if (!own) return this.open(this.records[0]);
    [this.#name, this.#line] = [own.name, own.line];
    return this.open(this.records.find(({ name }) => name === own.name) ?? this.successor);
  }

  /** What another tab has made of this one's record, if it has changed it. */
  get successor() {
    if (!this.#isGone) return null;
    const ofTheLine = this.records.filter(({ line }) => line === this.#line);
    return ofTheLine.find(({ parent }) => parent === this.#name) ?? ofTheLine[0];
  }

  /** Gives its content. With no record, a new story begins. */
  open(record) {
    this.#remember(record?.name ?? null, record?.line ?? newId());
    return record?.content;
  }

  /** "saved", "failed", or "forked" if another tab had changed it meanwhile. */
  save(title, content) {
    const [parent, isForked] = [this.#name, Boolean(this.successor)];
    const line = isForked ? newId() : this.#line;
    const name = this.#write({ line, parent, title, content });
    if (!name) return "failed";
    this.#remember(name, line);
    if (parent) forget(parent);
    return isForked ? "forked" : "saved";
  }

  /** As a story of its own. */
  keepApart(title, content) {
    return Boolean(this.#write({ line: newId(), title, content }));
  }

  get #isGone() {
    return Boolean(this.#name) && !keptNames(this.#name).includes(this.#name);
  }

  #write(record) {
    const [name, savedAt] = [`${this.#kind}/${newId()}`, Date.now()];
    if (keep(name, { ...record, savedAt })) return name;
    for (const { name: other, content, ...rest } of this.records) {
      keep(other, { ...rest, content: withoutSteps(content) });
    }
    const fits = (content) => keep(name, { ...record, savedAt, content });
    return fits(record.content) || fits(withoutSteps(record.content)) ? name : null;
  }

  #remember(name, line) {
    [this.#name, this.#line] = [name, line];
    keep(this.#kind, { name, line }, "sessionStorage");
  }
}
