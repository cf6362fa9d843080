// A conversation with a chat model.

import { showText, tieToHistory } from "./box.js";
import { byId, element, isAtTheEnd, setEnabled } from "./dom.js";
import { History } from "./history.js";
import { randomSeed } from "./sampling.js";
import { Sheet } from "./sheet.js";
import { showStatus, wordsForEnding } from "./status.js";

const SPEAKERS = { user: "You", assistant: "Reply" };

const message = byId("message");
const log = byId("turns");

/** Each turn is { role, content }, and a reply also has its `thought`, `seed`, `system` and figures. */
class Turns {
  constructor({ now = [] } = {}) {
    this.now = now;
  }

  get stored() {
    return { now: this.now };
  }
}

function requestFor(turns, { system, seed }) {
  const messages = turns.map(({ role, content }) => ({ role, content }));
  return { messages: system ? [{ role: "system", content: system }, ...messages] : messages, seed };
}

export class Chat extends Sheet {
  path = "v1/chat/completions";
  takesMemory = true; // An owner's site has no box for instructions.

  constructor(runner, onChange) {
    super("conversation", runner, onChange);
    tieToHistory(message, (change) => this.change("message", change));
    message.addEventListener("keydown", (event) => {
      const hasKeys = !matchMedia("(pointer: coarse)").matches;
      if (event.key !== "Enter" || event.shiftKey || event.isComposing || !hasKeys) return;
      event.preventDefault();
      this.submit();
    });
  }

  build({ turns, message: typed, memory }) {
    return { turns: new Turns(turns), message: new History(typed), memory: new History(memory) };
  }

  get text() {
    const said = this.#turns.map(({ role, content }) => `${SPEAKERS[role]}: ${content}`);
    return [...said, this.parts.message.now.text].filter(Boolean).join("\n\n");
  }

  focus() {
    if (this.takesMemory) message.focus();
  }

  inputOf(name) {
    return name === "messages" ? message : null;
  }

  request() {
    const next = { role: "user", content: this.parts.message.now.text };
    return requestFor([...this.#turns, next], { system: this.#system });
  }

  get origin() {
    const last = this.#turns.at(-1);
    return last?.role === "assistant" && { ...last, fields: requestFor(this.#turns.slice(0, -1), last) };
  }

  /** A message that gets no reply goes back into its box. */
  submit() {
    if (this.runner.running || !(this.parts.message.now.text.trim() || this.#isUnanswered)) return;
    this.#takeBackUnanswered();
    this.#turns = [...this.#turns, { role: "user", content: this.parts.message.now.text }];
    this.change("message", (history) => history.step({ text: "" }));
    log.scrollTop = log.scrollHeight;
    this.runner.run(() => this.#reply(this.#turns), { ended: () => this.#takeBackUnanswered() });
  }

  /** The earlier reply stays until the new one has begun. */
  retry() {
    const asked = this.#isUnanswered ? this.#turns : this.#turns.slice(0, -1);
    if (asked.length) this.runner.run(() => this.#reply(asked));
  }

  refresh() {
    super.refresh();
    showText(message, this.parts.message.now.text);
    setEnabled("retry", this.#turns.length && !this.runner.running);
    const following = isAtTheEnd(log);
    while (log.children.length > this.#turns.length) log.lastChild.remove();
    this.#turns.forEach(({ role, content, thought = "" }, at) => {
      const parts = () => [element("p", { className: "hint" }), element("p", { dir: "auto" })];
      const turn = log.children[at] ?? log.appendChild(element("div", { role: "article" }, ...parts()));
      Object.assign(turn, { className: role, ariaLabel: SPEAKERS[role] });
      [thought, content].forEach((text, part) => {
        if (turn.children[part].textContent !== text) turn.children[part].textContent = text;
      });
    });
    if (following) log.scrollTop = log.scrollHeight;
  }

  get #turns() {
    return this.parts.turns.now;
  }

  set #turns(turns) {
    this.parts.turns.now = turns;
  }

  get #system() {
    return this.takesMemory ? this.parts.memory.now.text.trim() : "";
  }

  get #isUnanswered() {
    return this.#turns.at(-1)?.role === "user";
  }

  async #reply(asked) {
    let reply = { role: "assistant", content: "", thought: "", seed: randomSeed(), system: this.#system };
    const fields = { ...requestFor(asked, reply), stream_options: { include_usage: true } };
    const put = (changes) => {
      reply = { ...reply, ...changes };
      this.#turns = [...asked, reply];
      this.changed();
    };
    const { reason, tokens, seconds } = await this.runner.stream(this.path, fields, (text, thought) =>
      put({ content: reply.content + text, thought: reply.thought + thought }),
    );
    const isBlank = !(reply.content || reply.thought);
    if (!isBlank) put({ tokens, seconds });
    this.save();
    if (reason !== "stop") showStatus(wordsForEnding({ reason, tokens }, 0));
    else showStatus(isBlank ? "There was no reply. Please try again." : "Done.");
  }

  #takeBackUnanswered() {
    if (!this.#isUnanswered) return;
    const text = [this.#turns.at(-1).content, this.parts.message.now.text].filter(Boolean).join("\n");
    this.#turns = this.#turns.slice(0, -1);
    this.change("message", (history) => history.step({ text, typed: true }));
  }
}
