// Small helpers for the document. Strings only ever enter it as text.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const count = (number, noun) =>
  `${number.toLocaleString("en-GB")} ${noun}${number === 1 ? "" : "s"}`;

/** Not `disabled`, which would take the focus from the button. */
export function setEnabled(id, enabled) {
  byId(id).setAttribute("aria-disabled", !enabled);
}

/** Makes the button copy a text. Plain HTTP has no clipboard: there its source is selected. */
export function copyOnClick(button, text, source) {
  const label = button.textContent;
  let timer;
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text());
      button.textContent = "Copied";
    } catch {
      if (source.select) source.select();
      else getSelection().selectAllChildren(source);
      button.textContent = "Selected";
    }
    clearTimeout(timer);
    timer = setTimeout(() => (button.textContent = label), 1500);
  });
}
