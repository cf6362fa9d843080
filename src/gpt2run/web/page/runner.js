// Runs one generation at a time, and says what it is waiting for.

import { Failure } from "./client.js";
import { COLD_START, QUEUED, SILENT, STARTING, clearNotice, noticeIfSlow } from "./notice.js";
import { showFigures, showStatus } from "./status.js";

// A stream this brief may have arrived in one piece, so its own duration says nothing.
const BRIEFEST_STREAM_MS = 50;
const SILENCE_MS = 10_000;

export class Runner {
  #client;
  #hooks;
  #running = null; // the AbortController of the generation in progress

  /** `prepare` says whether to go ahead, and `sending` completes a request's fields. */
  constructor(client, { prepare, sending, changed, failed }) {
    this.#client = client;
    this.#hooks = { prepare, sending, changed, failed };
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

  async run(work) {
    if (this.#running) return;
    const { signal } = (this.#running = new AbortController());
    showStatus("Sending…");
    noticeIfSlow(COLD_START);
    this.#hooks.changed();
    try {
      const ready = await this.#hooks.prepare(signal);
      signal.throwIfAborted();
      if (ready) await work();
      else showStatus("");
      clearNotice();
    } catch (failure) {
      if (signal.aborted) return;
      showStatus("Not finished.");
      this.#hooks.failed(failure);
    }
    this.#end();
  }

  /** For `run`'s work. Calls `onText(index, text)` for each piece, and never after a stop. */
  async stream(fields, onText) {
    const { signal } = this.#running;
    const sentAt = performance.now();
    const events = await this.#client.generate(this.#hooks.sending(fields), signal);
    const acceptedAt = performance.now();
    signal.throwIfAborted();
    let begun = false;
    noticeIfSlow(STARTING, undefined, async () => {
      const load = await this.#client.get("ready", signal).catch(() => null);
      if (load?.running && load.waiting && !begun) noticeIfSlow(QUEUED, 0);
    });
    showStatus("Starting…");
    showFigures(fields.seed);
    let summary = null;
    for await (const event of events) {
      signal.throwIfAborted();
      begun = true;
      if (event.finish_reason) summary = event;
      if (!event.text) continue;
      noticeIfSlow(SILENT, SILENCE_MS, () => showStatus("Waiting…"));
      showStatus("Writing…");
      onText(event.index ?? 0, event.text);
    }
    signal.throwIfAborted();
    if (!summary) throw new Failure({ code: "cut_off" });
    const now = performance.now();
    const from = now - acceptedAt < BRIEFEST_STREAM_MS ? sentAt : acceptedAt;
    return { summary, seconds: (now - from) / 1000 };
  }

  #end() {
    this.#running?.abort(); // also lets go of a stream that failed half-way
    this.#running = null;
    this.#hooks.changed();
  }
}
