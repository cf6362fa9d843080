// The writer's editor: its commands, the requests that they make, and saving.

import { byId, copyOnClick, count, element, setEnabled } from "./dom.js";
import { BLANK, Draft } from "./draft.js";
import { showDraft, showEnd, showTakes } from "./paper.js";
import { randomSeed, readSampling } from "./sampling.js";
import { showFigures, showStatus, wordsForEnding } from "./status.js";
import { keep, onKeptElsewhere, recall } from "./storage.js";

const ALTERNATIVES = 3;
const STEPS_SAVED = 12;
const SAVE_EVERY_MS = 300;
const STRIDE = 40_000; // characters; a prefix may have 100,000

const story = byId("story");
const memory = byId("memory");

/** The start of a very long story is left out in strides, so that the server's cache still fits. */
function sendable(text) {
  const start = Math.max(0, Math.floor(text.length / STRIDE) - 1) * STRIDE;
  return text.slice(start).replace(/^[\udc00-\udfff]/, "");
}

/** A text area has only one kind of line end. */
const asProse = (text) => text.replaceAll("<|endoftext|>", "\n\n").replace(/\r\n?/g, "\n");

export class Editor {
  #runner;
  #draft = new Draft(recall("draft") ?? undefined);
  #saving = null;

  constructor(runner) {
    this.#runner = runner;
    const commands = {
      retry: () => this.#draft.now.passage && this.#start(1, true),
      alternatives: () => this.#start(ALTERNATIVES, false),
      undo: () => this.#change((draft) => draft.undo()),
      redo: () => this.#change((draft) => draft.redo()),
      new: () => this.#change((draft) => draft.now.text && draft.step(BLANK)),
      download: () => this.#download(),
    };
    for (const [id, command] of Object.entries(commands)) byId(id).onclick = command;
    byId("takes").onclick = ({ target }) => {
      const take = target.closest("button");
      if (take) this.#draft.choose(Number(take.value));
      this.#changed();
    };
    story.addEventListener("compositionstart", () => runner.stop());
    story.addEventListener("input", () => {
      this.#change((draft) => draft.edit(story.value, story.selectionEnd));
    });
    story.addEventListener("beforeinput", (event) => {
      const command = { historyUndo: commands.undo, historyRedo: commands.redo }[event.inputType];
      if (!command) return;
      event.preventDefault();
      command();
    });
    document.addEventListener("keydown", (event) => {
      const ownHistory = event.target !== story && event.target.matches("input, textarea");
      if (byId("editor").hidden || ownHistory || event.altKey) return;
      const command = { z: event.shiftKey ? "redo" : "undo", y: "redo" }[event.key.toLowerCase()];
      if (!command || !(event.ctrlKey || event.metaKey)) return;
      event.preventDefault();
      commands[command]();
    });
    copyOnClick(byId("copy-text"), () => story.value, story);

    memory.value = recall("memory") ?? "";
    byId("memory-fold").open = Boolean(memory.value);
    memory.addEventListener("input", () => keep("memory", memory.value));
    onKeptElsewhere("memory", (text) => (memory.value = text));
    onKeptElsewhere("draft", (states) => this.#adopt(states.at(-1)));
    addEventListener("pagehide", () => this.#save());
    document.addEventListener("visibilitychange", () => this.#save());
    this.refresh();
  }

  show() {
    document.title = "gpt2run";
    showEnd();
  }

  focus() {
    story.focus();
  }

  inputOf(name) {
    return { prefix: story, memory }[name];
  }

  request(text = this.#draft.now.text) {
    return {
      prefix: sendable(text),
      ...(memory.value.trim() && { memory: memory.value.replace(/\n?$/, "\n") }),
      ...readSampling(),
      include_prefix: false,
      context_shift: true,
    };
  }

  async generate(samples = 1, again = false) {
    const fields = this.request(again ? this.#draft.beforePassage : undefined);
    if (again || !("seed" in fields)) fields.seed = randomSeed();
    if (samples > 1) fields.nsamples = samples;
    byId("space-hint").hidden = !fields.prefix.endsWith(" ");
    showEnd();
    let outcome = await this.#write(fields, again).catch((failure) => {
      if (samples < 2 || !/at most \d+ sequences/.test(failure.message)) throw failure;
    });
    if (!outcome) return this.generate(samples - 1, again); // a small server takes fewer at once
    if (outcome.blank && outcome.summary.finish_reason === "stop" && fields.truncate) {
      // The model thinks that the text is over, and the writer does not.
      outcome = await this.#write({ ...fields, truncate: undefined }, again);
    }
    showStatus(wordsForEnding(outcome.summary, fields.length));
    showFigures(fields.seed, outcome.summary.usage.completion_tokens, outcome.seconds);
  }

  /** The draft changes only once there is text to put in it. */
  async #write(fields, again) {
    const texts = Array(fields.nsamples ?? 1).fill("");
    let first = null;
    const outcome = await this.#runner.stream(fields, (index, text) => {
      texts[index] += text;
      if (first === null) {
        if (!texts[index].trim()) return;
        first = this.#draft.open(texts.length, again);
      }
      texts.forEach((each, take) => this.#draft.write(first + take, asProse(each)));
      this.#changed();
    });
    return { ...outcome, blank: first === null };
  }

  refresh() {
    const { now, canUndo, canRedo } = this.#draft;
    const { running } = this.#runner;
    showDraft(now);
    showTakes(now.passage);
    const enabled = { retry: now.passage && !running, alternatives: !running, undo: canUndo };
    for (const [id, value] of Object.entries({ ...enabled, redo: canRedo })) setEnabled(id, value);
    for (const id of ["new", "copy-text", "download"]) setEnabled(id, now.text);
    byId("words").textContent = count(now.text.match(/\S+/g)?.length ?? 0, "word");
  }

  #start(samples, again) {
    this.#runner.run(() => this.generate(samples, again));
  }

  /** The writer's change comes first: the model stops where it is. */
  #change(change) {
    change(this.#draft); // before the stop, which redraws the text area from the draft
    this.#runner.stop();
    this.#changed();
  }

  #changed() {
    this.refresh();
    this.#saving ??= setTimeout(() => this.#save(), SAVE_EVERY_MS);
  }

  #save() {
    if (this.#saving === null) return;
    clearTimeout(this.#saving);
    this.#saving = null;
    const { states, now } = this.#draft;
    byId("unsaved").hidden = keep("draft", states.slice(-STEPS_SAVED)) || keep("draft", [now]);
  }

  /** Another tab has written. What this one had is one undo away. */
  #adopt(state) {
    if (state.text === this.#draft.now.text) return;
    this.#runner.stop();
    this.#draft.step(state);
    this.refresh();
  }

  #download() {
    if (!story.value) return;
    const href = URL.createObjectURL(new Blob([story.value], { type: "text/plain;charset=utf-8" }));
    element("a", { href, download: "story.txt" }).click();
    setTimeout(URL.revokeObjectURL, 60_000, href);
  }
}
