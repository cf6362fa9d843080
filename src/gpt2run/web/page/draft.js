// A story's text, with the model's passages in it.

import { History } from "./history.js";

const TAKES_KEPT = 6;

/**
 * `marks` are the model's parts, as [from, to]. `passage` is the latest of them, as
 * { from, takes, chosen, edited }, and `prefix` is the text that it continued. A take is one version
 * of it, as { text, fields, tokens, seconds }, where `fields` are those of its request.
 */
const BLANK = { text: "", prefix: "", marks: [], passage: null, typed: false };

function marksAfter(marks, { start, oldEnd, newEnd }) {
  const shift = newEnd - oldEnd;
  return marks
    .flatMap(([from, to]) => [
      [from, Math.min(to, start)],
      [Math.max(from, oldEnd) + shift, to + shift],
    ])
    .filter(([from, to]) => from < to);
}

export class Draft extends History {
  constructor(stored = { now: BLANK }) {
    super(stored);
  }

  get canRetry() {
    return Boolean(this.now.passage && !this.now.passage.edited);
  }

  /** The chosen take keeps its request for as long as any of its text is left. */
  edited(change) {
    const { marks, passage, prefix, text } = this.now;
    const left = passage ? marksAfter(passage.edited ?? [[passage.from, text.length]], change) : [];
    if (!left.length) return { ...BLANK, marks: marksAfter(marks, change) };
    const kept = { takes: [passage.takes[passage.chosen]], chosen: 0, edited: left };
    return { prefix, marks: marksAfter(marks, change), passage: kept };
  }

  /** Starts a new passage with this take, or puts it beside those of the latest one. */
  open(take, again) {
    const { text, passage } = this.now;
    const { from, takes } = again ? passage : { from: text.length, takes: [] };
    const kept = takes.slice(1 - TAKES_KEPT);
    this.step(this.#with({ from, takes: [...kept, take], chosen: kept.length }));
    return kept.length;
  }

  /** A further take of the passage that is being written. */
  add(take) {
    const { passage } = this.now;
    this.now = this.#with({ ...passage, takes: [...passage.takes, take] });
    return passage.takes.length;
  }

  write(at, changes) {
    const { passage } = this.now;
    const takes = passage.takes.with(at, { ...passage.takes[at], ...changes });
    this.now = this.#with({ ...passage, takes });
  }

  choose(chosen) {
    this.now = this.#with({ ...this.now.passage, chosen });
  }

  #with(passage) {
    const prefix = this.now.text.slice(0, passage.from);
    const text = prefix + passage.takes[passage.chosen].text;
    const earlier = this.now.marks.filter(([from]) => from < passage.from);
    return { text, prefix, marks: [...earlier, [passage.from, text.length]], passage, typed: false };
  }
}
