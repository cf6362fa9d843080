// What is wrong with a value, in plain words, beside its field.

import { byId, element } from "./dom.js";

const PLAIN_WORDS = [
  [/^seed:/, () => "Use a whole number, or leave this empty."],
  [/: is required/, () => "Please fill this in."],
  [/: may not contain (.+)/s, (part) => `Please leave out ${part}.`],
  [/: may not be/, () => "That one is not available here. Please try another."],
  [/: must be one of/, () => "Please choose one from the list."],
  [/at most (\d+) characters/, (most) => `Please keep this to ${most} characters.`],
  [/not allowed/, () => "That has a word which is not allowed here. Please try another."],
];

export function inPlainWords(message) {
  for (const [pattern, words] of PLAIN_WORDS) {
    const found = message.match(pattern);
    if (found) return words(found[1]);
  }
  return message.replace(/^\w+: should/, "This should").replace(/; got .*/s, ".");
}

export function showProblem(input, words) {
  clearProblem();
  const problem = element("p", { id: "problem", className: "problem", role: "alert" }, words);
  input.closest(".field, .dial").append(problem);
  input.closest("details")?.setAttribute("open", "");
  input.setAttribute("aria-invalid", "true");
  input.setAttribute("aria-errormessage", "problem");
  input.focus();
  problem.scrollIntoView({ block: "nearest" });
}

export function clearProblem() {
  byId("problem")?.remove();
  const input = document.querySelector("[aria-invalid]");
  input?.removeAttribute("aria-invalid");
  input?.removeAttribute("aria-errormessage");
}

/** The browser's own checks. It could not point at a field that is folded away. */
export function checkForm(form) {
  clearProblem();
  const input = [...form.querySelectorAll(":invalid")].find((each) => !each.closest("[hidden]"));
  if (!input) return true;
  showProblem(input, input.validity.valueMissing ? "Please fill this in." : input.validationMessage);
  return false;
}
