// Small helpers for the document. Strings only ever enter it as text.

const NEAR_THE_END_PX = 48;

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const count = (number, noun) =>
  `${number.toLocaleString("en-GB")} ${noun}${number === 1 ? "" : "s"}`;

/** A growing text is followed down only while this holds, so a reader can scroll away. */
export const isAtTheEnd = (box) =>
  box.scrollHeight - box.scrollTop - box.clientHeight < NEAR_THE_END_PX;

/** Not `disabled`, which would take the focus from the button. */
export function setEnabled(id, enabled) {
  byId(id).setAttribute("aria-disabled", !enabled);
}

/** Makes the button copy a text. It keeps its width, so that no other moves under the pointer. */
export function copyOnClick(button, text) {
  const label = button.textContent;
  let timer;
  button.addEventListener("click", async () => {
    button.style.minWidth = `${button.getBoundingClientRect().width}px`;
    const copied = await copy(text());
    button.focus();
    button.textContent = copied ? "Copied" : "Failed";
    clearTimeout(timer);
    timer = setTimeout(() => (button.textContent = label), 1500);
  });
}

/** A page that came over plain HTTP has no `clipboard`. */
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text).then(() => true, () => false);
  const carrier = element("textarea", { value: text, readOnly: true, className: "carrier" });
  document.body.append(carrier);
  carrier.select();
  const copied = document.execCommand("copy");
  carrier.remove();
  return copied;
}
