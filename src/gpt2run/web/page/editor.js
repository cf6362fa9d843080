// The writer's editor: its commands, and the requests that they make.

import { historyCommand, tieToHistory } from "./box.js";
import { byId, count, setEnabled } from "./dom.js";
import { Draft } from "./draft.js";
import { History } from "./history.js";
import { showDraft, showEnd, showTakes } from "./paper.js";
import { randomSeed, readSampling } from "./sampling.js";
import { Sheet } from "./sheet.js";
import { isCutShort, showStatus, wordsForEnding } from "./status.js";
import { forget, recall } from "./storage.js";

const ALTERNATIVES = 3;
const STRIDE = 40_000; // characters; a prefix may have 100,000
const END_OF_TEXT = "<|endoftext|>";
const LARGE_LOSS = 80; // characters

const story = byId("story");

/** The start of a very long story is left out in strides, so that the server's cache still fits. */
function sendable(text) {
  const start = Math.max(0, Math.floor(text.length / STRIDE) - 1) * STRIDE;
  return text.slice(start).replace(/^[\udc00-\udfff]/, "");
}

/** A text area has only one kind of line end. */
const asProse = (text) => text.replaceAll(END_OF_TEXT, "\n\n").replace(/\r\n?/g, "\n");

export class Editor extends Sheet {
  path = "generate";
  #hasBegun = false; // The passage that is being written has some text.

  constructor(runner, onChange) {
    super("story", runner, onChange);
    this.#takeOverTheOnlyDraft();
    tieToHistory(story, (change) => this.#edit(change));
    story.addEventListener("compositionstart", () => runner.stop());
    for (const id of ["undo", "redo"]) byId(id).onclick = () => this.#edit((draft) => draft[id]());
    document.addEventListener("keydown", (event) => {
      const command = historyCommand(event);
      if (!command || byId("paper").hidden || event.target.matches("input, textarea")) return;
      event.preventDefault();
      byId(command).click();
    });
    byId("alternatives").onclick = () => runner.run(() => this.#generate(ALTERNATIVES, false));
    byId("takes").onclick = ({ target }) => {
      const take = target.closest("button");
      if (!take) return;
      if (!this.#hasBegun) runner.stop(); // It would continue the version that was shown before.
      this.change("story", (draft) => draft.choose(Number(take.value)));
    };
  }

  build({ story: stored, memory }) {
    return { story: new Draft(stored), memory: new History(memory) };
  }

  get text() {
    return this.parts.story.now.text;
  }

  show() {
    super.show();
    this.refresh();
    showEnd();
  }

  focus() {
    story.focus();
  }

  inputOf(name) {
    return { prefix: story, memory: byId("memory") }[name];
  }

  request(text = this.text) {
    const memory = this.parts.memory.now.text;
    return {
      prefix: sendable(text),
      ...(memory.trim() && { memory: memory.replace(/\n?$/, "\n") }),
      ...readSampling(),
      include_prefix: false,
      context_shift: true,
    };
  }

  /** The request and the figures of the passage on screen. */
  get origin() {
    const { passage, prefix } = this.parts.story.now;
    const take = passage?.takes[passage.chosen];
    return take?.fields && { ...take, fields: { prefix: sendable(prefix), ...take.fields } };
  }

  submit() {
    this.runner.run(() => this.#generate(1, false));
  }

  retry() {
    if (this.parts.story.canRetry) this.runner.run(() => this.#generate(1, true));
  }

  refresh() {
    super.refresh();
    const { now, canUndo, canRedo, canRetry } = this.parts.story;
    const { running } = this.runner;
    if (!running) this.#hasBegun = false;
    showDraft(now);
    showTakes(now.passage);
    const enabled = { retry: canRetry && !running, alternatives: !running, undo: canUndo };
    for (const [id, value] of Object.entries({ ...enabled, redo: canRedo })) setEnabled(id, value);
    byId("words").textContent = count(now.text.match(/\S+/g)?.length ?? 0, "word");
  }

  /** Each take is a request with a seed of its own. The first reads the prompt for the others. */
  async #generate(takes, again) {
    const fields = this.request(again ? this.parts.story.now.prefix : undefined);
    if (again || !("seed" in fields)) fields.seed = randomSeed();
    byId("space-hint").hidden = !fields.prefix.endsWith(" ");
    showEnd();
    const others = [];
    const open = (take) => {
      this.#hasBegun = true;
      while (others.length < takes - 1) {
        const other = this.#write({ ...fields, seed: randomSeed() }, (t) => this.parts.story.add(t));
        // A small server has no room for all of them.
        others.push(other.catch((failure) => ({ failure: failure.status !== 429 && failure })));
      }
      return this.parts.story.open(take, again);
    };
    const endings = [await this.#write(fields, open), ...(await Promise.all(others))];
    for (const { failure } of endings) if (failure) throw failure;
    const worst = endings.find(({ reason }) => reason && isCutShort(reason)) ?? endings[0];
    const isCutAtOnce = worst.isBlank && worst.reason === "stop";
    showStatus(isCutAtOnce ? "It reached “Cut at” before any text." : wordsForEnding(worst, fields.length));
  }

  /** The draft changes only once there is text to put in it. `place` gives the take its place. */
  async #write(fields, place) {
    const { prefix, ...own } = fields;
    let [text, at] = ["", null];
    const { reason, tokens, seconds } = await this.runner.stream(this.path, fields, (piece) => {
      text += piece;
      if (at === null && !text.trim()) return;
      at ??= place({ text: "", fields: own });
      this.parts.story.write(at, { text: asProse(text) });
      this.changed();
    });
    if (at !== null) this.change("story", (draft) => draft.write(at, { tokens, seconds }));
    // The model thinks that the text is over, and the writer does not.
    const goesOn = at === null && reason === "stop" && fields.truncate === END_OF_TEXT;
    if (goesOn) return this.#write({ ...fields, truncate: undefined }, place);
    return { reason, tokens, isBlank: at === null };
  }

  /** The writer's change comes first: the model stops where it is. */
  #edit(change) {
    const [before, title, stored] = [this.text.length, this.title, this.parts.story.now];
    this.change("story", change); // before the stop, which redraws the text area from the draft
    this.runner.stop();
    // A story that was typed over would otherwise last only as long as its undo step.
    const { now, canRedo } = this.parts.story;
    const wasReplaced = now.typed && !canRedo && !now.text.includes(title.slice(0, 40));
    if (wasReplaced && before >= LARGE_LOSS && !now.text.includes(stored.text.slice(-40))) {
      this.shelf.keepApart(title, { story: { now: stored }, memory: { now: this.parts.memory.now } });
    }
  }

  /** Release 0.2.0 stored one draft for all tabs, as a list of states, and one memory. */
  #takeOverTheOnlyDraft() {
    const states = (recall("draft") ?? []).map(({ passage, ...state }) => ({
      ...state,
      prefix: passage ? state.text.slice(0, passage.from) : "",
      passage: passage && { ...passage, takes: passage.takes.map((text) => ({ text })) },
    }));
    const memory = recall("memory") ?? "";
    if (!states.length && !memory) return;
    const draft = new Draft(states.length ? { now: states[0] } : undefined);
    for (const state of states.slice(1)) draft.step(state);
    const content = { story: draft.stored, memory: { now: { text: memory } } };
    if (!this.shelf.keepApart((draft.now.text || memory).slice(0, 120), content)) return;
    for (const name of ["draft", "memory"]) forget(name);
  }
}
