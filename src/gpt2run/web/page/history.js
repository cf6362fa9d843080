// The undo steps of one text. It knows nothing of the document or the server.

const STEPS_KEPT = 200;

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

// A step is stored as its differences from its neighbour, so that every step of a long story fits.
const asStrings = ({ text, prefix = "", ...rest }) => [text, prefix, JSON.stringify(rest)];
const asState = ([text, prefix, rest]) => ({ text, prefix, ...JSON.parse(rest) });
const known = new WeakMap();

function patches(state, neighbour) {
  if (known.get(state)?.neighbour !== neighbour) {
    const from = asStrings(neighbour);
    const made = asStrings(state).map((to, at) => {
      if (to === from[at]) return 0;
      const { start, oldEnd, newEnd } = difference(from[at], to);
      return [start, oldEnd, to.slice(start, newEnd)];
    });
    known.set(state, { neighbour, made });
  }
  return known.get(state).made;
}

const packed = (now, states) => states.map((state, at) => patches(state, states[at - 1] ?? now));

function unpacked(now, steps) {
  let strings = asStrings(now);
  return steps.map((step) => {
    strings = strings.map((text, at) =>
      step[at] ? text.slice(0, step[at][0]) + step[at][2] + text.slice(step[at][1]) : text,
    );
    return asState(strings);
  });
}

/** A state has a `text`, and says if that was `typed`. It is never changed. */
export class History {
  #past; // Both lists start with the nearest state.
  #future;
  #run = null; // Typing or deleting that goes on from here belongs to the same step.

  /** Takes what `stored` gave. */
  constructor({ now = { text: "" }, past = [], future = [] } = {}) {
    [this.now, this.#past, this.#future] = [now, unpacked(now, past), unpacked(now, future)];
  }

  get stored() {
    const { now } = this;
    return { now, past: packed(now, this.#past), future: packed(now, this.#future) };
  }

  get canUndo() {
    return this.#past.length > 0;
  }

  get canRedo() {
    return this.#future.length > 0;
  }

  /** Typing that was undone moves into the past, where further undoing finds it. */
  step(state) {
    const undone = this.#future.filter(({ typed }) => typed).reverse();
    const detour = undone.length ? [this.now, ...undone] : [];
    this.#past = [...detour, this.now, ...this.#past].slice(0, STEPS_KEPT);
    [this.now, this.#future, this.#run] = [state, [], null];
  }

  edit(text, caret) {
    const change = difference(this.now.text, text, caret);
    const state = { ...this.edited(change), text, typed: true };
    const [adds, deletes] = [change.start === change.oldEnd, change.start === change.newEnd];
    const goesOn = adds ? this.#run?.addsAt === change.start : this.#run?.deletesAt === change.oldEnd;
    if (goesOn && (adds || deletes)) this.now = state;
    else this.step(state);
    const endsASentence = /[.!?\n]/.test(text[change.newEnd - 1]);
    this.#run = deletes ? { deletesAt: change.start } : endsASentence ? null : { addsAt: change.newEnd };
  }

  /** What a state has besides its text, after this change. */
  edited() {
    return {};
  }

  undo() {
    if (!this.canUndo) return;
    this.#future.unshift(this.now);
    [this.now, this.#run] = [this.#past.shift(), null];
  }

  redo() {
    if (!this.canRedo) return;
    this.#past.unshift(this.now);
    [this.now, this.#run] = [this.#future.shift(), null];
  }
}
