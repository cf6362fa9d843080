// Runs one generation at a time, and says what it is waiting for.

import { Failure } from "./client.js";
import { COLD_START, QUEUED, SILENT, STARTING, clearNotice, noticeIfSlow } from "./notice.js";
import { showStatus } from "./status.js";

// A stream this brief may have arrived in one piece, so its own duration says nothing.
const BRIEFEST_STREAM_MS = 50;
const SILENCE_MS = 10_000;

export class Runner {
  #client;
  #hooks;
  #ended;
  #running = null; // the AbortController of the generation in progress

  /** `prepare` says whether to go ahead, and `identity` gives the fields that name the model. */
  constructor(client, { prepare, identity, changed, failed }) {
    this.#client = client;
    this.#hooks = { prepare, identity, changed, failed };
  }

  get running() {
    return Boolean(this.#running);
  }

  stop() {
    if (!this.#running) return;
    showStatus("Stopped.");
    clearNotice();
    this.#end();
  }

  /** `ended` is called once, however the work ends. Work that `usesTheForm` has it checked first. */
  async run(work, { ended = () => {}, usesTheForm = true } = {}) {
    if (this.#running) return;
    this.#ended = ended;
    const { signal } = (this.#running = new AbortController());
    showStatus("Sending…");
    noticeIfSlow(COLD_START);
    this.#hooks.changed();
    try {
      const ready = !usesTheForm || await this.#hooks.prepare(signal);
      signal.throwIfAborted();
      if (ready) await work();
      else showStatus("");
      signal.throwIfAborted();
      clearNotice();
    } catch (failure) {
      if (signal.aborted) return;
      showStatus("Not finished.");
      this.#hooks.failed(failure);
    }
    this.#end();
  }

  /** For `run`'s work. */
  async get(path) {
    const { signal } = this.#running;
    const query = new URLSearchParams(this.#hooks.identity());
    const reply = await this.#client.get(`${path}?${query}`, signal);
    signal.throwIfAborted();
    return reply;
  }

  /** For `run`'s work. Calls `onText(text, thought)` for each piece, and never after a stop. */
  async stream(path, fields, onText) {
    const { signal } = this.#running;
    const sentAt = performance.now();
    const events = await this.#client.generate(path, { ...this.#hooks.identity(), ...fields }, signal);
    const acceptedAt = performance.now();
    signal.throwIfAborted();
    let begun = false;
    noticeIfSlow(STARTING, undefined, async () => {
      const load = await this.#client.get("ready", signal).catch(() => null);
      if (load?.running && load.waiting && !begun) noticeIfSlow(QUEUED, 0);
    });
    showStatus("Starting…");
    const ending = {};
    for await (const { text, thought, finish_reason: reason, usage, item } of events) {
      signal.throwIfAborted();
      if (reason) Object.assign(ending, { reason, item });
      if (usage) ending.tokens = usage.completion_tokens;
      if (!text && !thought) continue;
      begun = true;
      noticeIfSlow(SILENT, SILENCE_MS, () => showStatus("Waiting…"));
      showStatus("Writing…");
      onText(text ?? "", thought ?? "");
    }
    signal.throwIfAborted();
    if (!ending.reason) throw new Failure({ code: "cut_off" });
    const now = performance.now();
    const from = now - acceptedAt < BRIEFEST_STREAM_MS ? sentAt : acceptedAt;
    return { ...ending, seconds: (now - from) / 1000 };
  }

  #end() {
    this.#running?.abort(); // also lets go of a stream that failed half-way
    this.#running = null;
    this.#ended();
    this.#hooks.changed();
  }
}
