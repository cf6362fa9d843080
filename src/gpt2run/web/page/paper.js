// Shows a draft: a plain text area, over a copy of its text that carries the model's marks.

import { byId, element, isAtTheEnd } from "./dom.js";
import { showText } from "./box.js";

const paper = byId("paper");
const story = byId("story");

export function showEnd() {
  paper.scrollTop = paper.scrollHeight;
}

export function showDraft({ text, marks, passage }) {
  const following = isAtTheEnd(paper);
  const typed = story.value === text;
  showText(story, text);
  let shown = 0;
  const parts = marks.flatMap(([from, to]) => {
    const own = text.slice(shown, from);
    const className = from === passage?.from && !passage.edited ? "latest" : "";
    shown = to;
    return [own, element("mark", { className }, text.slice(from, to))];
  });
  byId("marks").replaceChildren(...parts, text.slice(shown));
  if (following && !typed) showEnd();
}

/** The buttons stay in place while their texts grow, so that they keep the focus. */
export function showTakes(passage) {
  const list = byId("takes");
  const takes = passage?.takes.length > 1 && !passage.edited ? passage.takes : [];
  while (list.children.length > takes.length) list.lastChild.remove();
  takes.forEach(({ text }, index) => {
    const button = list.children[index] ?? list.appendChild(element("button", { type: "button" }));
    if (!button.firstChild) button.append(element("span", { dir: "auto" }));
    button.value = index;
    button.firstChild.textContent = text.trim() || "…";
    button.setAttribute("aria-pressed", index === passage.chosen);
  });
  list.hidden = !takes.length;
}
