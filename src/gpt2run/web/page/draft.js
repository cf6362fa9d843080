// The story and its history. It knows nothing of the document or the server.

const STEPS_KEPT = 200;
const TAKES_KEPT = 6;

/**
 * A state is never changed. `marks` are the model's parts, as [from, to]. `passage` is the model's
 * latest part, { from, takes, chosen }, for as long as the writer has changed nothing since.
 */
export const BLANK = { text: "", marks: [], passage: null, typed: false };

/** The span of `before` that gave way to a span of `after`, which ends no sooner than `caret`. */
export function difference(before, after, caret = 0) {
  let tail = 0;
  const longestTail = Math.min(before.length, after.length - caret);
  while (tail < longestTail && before.at(-1 - tail) === after.at(-1 - tail)) tail++;
  const [oldEnd, newEnd] = [before.length - tail, after.length - tail];
  let start = 0;
  while (start < Math.min(oldEnd, newEnd) && before[start] === after[start]) start++;
  return { start, oldEnd, newEnd };
}

function marksAfter(marks, { start, oldEnd, newEnd }) {
  const shift = newEnd - oldEnd;
  return marks
    .flatMap(([from, to]) => [
      [from, Math.min(to, start)],
      [Math.max(from, oldEnd) + shift, to + shift],
    ])
    .filter(([from, to]) => from < to);
}

export class Draft {
  #past;
  #future = [];
  #typingAt = null; // typing that goes on from here belongs to the same step

  constructor(states = [BLANK]) {
    this.#past = states.slice(0, -1);
    this.now = states.at(-1);
  }

  get states() {
    return [...this.#past, this.now];
  }

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  /** The text that the latest passage continues. */
  get beforePassage() {
    return this.now.text.slice(0, this.now.passage?.from);
  }

  /** Typing that was undone moves into the past, where further undoing finds it. */
  step(state) {
    const undone = this.#future.find(({ typed }) => typed);
    this.#past = [...this.states, ...(undone ? [undone, this.now] : [])].slice(-STEPS_KEPT);
    [this.now, this.#future, this.#typingAt] = [state, [], null];
  }

  edit(text, caret) {
    const change = difference(this.now.text, text, caret);
    const state = { text, marks: marksAfter(this.now.marks, change), passage: null, typed: true };
    const adds = change.start === change.oldEnd;
    if (adds && change.start === this.#typingAt) this.now = state;
    else this.step(state);
    this.#typingAt = adds && !/[.!?\n]/.test(text[change.newEnd - 1]) ? change.newEnd : null;
  }

  /** Makes room for `count` takes: of a new passage, or beside those of the latest one. */
  open(count, again) {
    const { from, takes } = again ? this.now.passage : { from: this.now.text.length, takes: [] };
    const kept = takes.filter(Boolean).slice(count - TAKES_KEPT);
    this.step(this.#with({ from, takes: [...kept, ...Array(count).fill("")], chosen: kept.length }));
    return kept.length;
  }

  write(take, text) {
    const { passage } = this.now;
    this.now = this.#with({ ...passage, takes: passage.takes.with(take, text) });
  }

  choose(chosen) {
    this.now = this.#with({ ...this.now.passage, chosen });
  }

  undo() {
    if (!this.canUndo) return;
    this.#future.unshift(this.now);
    [this.now, this.#typingAt] = [this.#past.pop(), null];
  }

  redo() {
    if (!this.canRedo) return;
    this.#past.push(this.now);
    this.now = this.#future.shift();
  }

  #with(passage) {
    const text = this.now.text.slice(0, passage.from) + passage.takes[passage.chosen];
    const earlier = this.now.marks.filter(([from]) => from < passage.from);
    return { text, marks: [...earlier, [passage.from, text.length]], passage, typed: false };
  }
}
