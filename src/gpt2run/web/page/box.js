// Ties a text area to a history of its own, in place of the browser's, which all boxes would share.

import { difference } from "./history.js";

/** "undo", "redo" or nothing. */
export function historyCommand(event) {
  if (!(event.ctrlKey || event.metaKey) || event.altKey) return null;
  const letter = /^[a-z]$/i.test(event.key) ? event.key : event.code.replace("Key", "");
  return { z: event.shiftKey ? "redo" : "undo", y: "redo" }[letter.toLowerCase()];
}

/** `change` is given a function, which it calls with the box's history. */
export function tieToHistory(box, change) {
  box.addEventListener("input", () => change((history) => history.edit(box.value, box.selectionEnd)));
  box.addEventListener("keydown", (event) => {
    const command = historyCommand(event);
    if (!command) return;
    event.preventDefault();
    change((history) => history[command]());
  });
  // From a menu, or from another box whose own steps have run out.
  box.addEventListener("beforeinput", (event) => {
    const command = { historyUndo: "undo", historyRedo: "redo" }[event.inputType];
    if (!command) return;
    event.preventDefault();
    if (document.activeElement === box && !keyInAnotherBox) change((history) => history[command]());
  });
}

let keyInAnotherBox = false;
document.addEventListener("keydown", (event) => (keyInAnotherBox = Boolean(historyCommand(event))));
document.addEventListener("keyup", () => (keyInAnotherBox = false));

/** It changes only what differs, so the caret stays where it was. */
export function showText(box, text) {
  if (box.value === text) return;
  const { start, oldEnd, newEnd } = difference(box.value, text);
  const caretFollows = box.selectionStart === box.value.length;
  box.setRangeText(text.slice(start, newEnd), start, oldEnd, "preserve");
  if (caretFollows) box.setSelectionRange(text.length, text.length);
}
