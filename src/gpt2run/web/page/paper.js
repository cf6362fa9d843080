// Shows a draft: a plain text area, over a copy of its text that carries the model's marks.

import { byId, element } from "./dom.js";
import { difference } from "./draft.js";

const NEAR_THE_END_PX = 48;

const paper = byId("paper");
const story = byId("story");

export function showEnd() {
  paper.scrollTop = paper.scrollHeight;
}

/** Follows the text down, unless the reader has scrolled away. */
export function showDraft({ text, marks, passage }) {
  const following = paper.scrollHeight - paper.scrollTop - paper.clientHeight < NEAR_THE_END_PX;
  const typed = story.value === text;
  if (!typed) {
    const { start, oldEnd, newEnd } = difference(story.value, text);
    const caretFollows = story.selectionStart === story.value.length;
    story.setRangeText(text.slice(start, newEnd), start, oldEnd, "preserve");
    if (caretFollows) story.setSelectionRange(text.length, text.length);
  }
  let shown = 0;
  const parts = marks.flatMap(([from, to]) => {
    const own = text.slice(shown, from);
    const className = from === passage?.from ? "latest" : "";
    shown = to;
    return [own, element("mark", { className }, text.slice(from, to))];
  });
  byId("marks").replaceChildren(...parts, text.slice(shown));
  if (following && !typed) showEnd();
}

/** The buttons stay in place while their texts grow, so that they keep the focus. */
export function showTakes(passage) {
  const list = byId("takes");
  const takes = passage?.takes.length > 1 ? passage.takes : [];
  while (list.children.length > takes.length) list.lastChild.remove();
  takes.forEach((text, index) => {
    const button = list.children[index] ?? list.appendChild(element("button", { type: "button" }));
    if (!button.firstChild) button.append(element("span", { dir: "auto" }));
    button.value = index;
    button.firstChild.textContent = text.trim() || "…";
    button.setAttribute("aria-pressed", index === passage.chosen);
  });
  list.hidden = !takes.length;
}
