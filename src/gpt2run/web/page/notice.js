// Waits and failures, in plain words.

import { byId, count } from "./dom.js";

const PATIENCE_MS = 2000;

export const COLD_START = {
  title: "The server is waking up",
  advice:
    "It sleeps when nobody is using it, and can take up to a minute to start. " +
    "Your request is waiting, so there is no need to send it again.",
};
export const STARTING = {
  title: "Getting ready to write",
  advice: "Your request has arrived. A long text, or a model's first use, takes a little longer.",
};
export const QUEUED = {
  title: "Waiting for a turn",
  advice: "The server has your request, and is finishing other texts first.",
};
export const SILENT = {
  title: "The server has gone quiet",
  advice: "Nothing has arrived for a while. You can wait, or press Esc and try again.",
};

const BUSY = ["The server is busy", "It has no room for another request just now."];
const AWAY = ["The server is not available", "It may be restarting. Try again in a moment."];
const FAILED = ["Something went wrong", "Try again in a moment."];
const BY_CODE = {
  overloaded: BUSY,
  rate_limited: ["You have reached the rate limit", "A shorter length uses less of it."],
  invalid_api_key: ["That key was not accepted", "Check it and enter it again."],
  origin_not_allowed: ["This page may not use the server", "Its address is not an allowed origin."],
  model_not_found: ["That model is no longer served", "Reload the page to see the current list."],
  model_unavailable: ["That model could not be loaded", "The server's other models still work."],
  shutting_down: AWAY,
  unavailable: AWAY,
  unreachable: ["The server cannot be reached", "Check your connection, then try again."],
  cut_off: ["The connection was lost", "The text is incomplete. Try again."],
};
const NOT_THE_VISITORS = {
  title: "The site could not do that",
  advice: "If you entered a long text, try a shorter one. Otherwise its owner needs to look into it.",
};
export const OLD_LINK = {
  title: "That link no longer opens",
  advice: "It is from an earlier version of this site, and did not hold its item.",
};
export const CHANGED = { title: "This site has just changed", advice: "Please try again." };
const FOR_VISITORS = {
  rate_limited: { title: "That is all for now", advice: "You have made a lot in a short time." },
};
const BY_STATUS = { 429: BUSY, 502: AWAY, 503: AWAY, 504: AWAY };

let timer;

export function clearNotice() {
  clearTimeout(timer);
  byId("notice").hidden = true;
}

/** Shows the words unless the notice is cleared or replaced soon. */
export function noticeIfSlow(words, patienceMs = PATIENCE_MS, onShown = () => {}) {
  clearNotice();
  timer = setTimeout(() => {
    showNotice(words);
    onShown();
  }, patienceMs);
}

export function noticeFailure({ code, status, message, retryAfterS }, forVisitors) {
  const said = message || (status ? `The reply was HTTP ${status}, and not the API's.` : "");
  const refused = status >= 400 && status < 500 && ["The request was refused", ""];
  const [title, advice] = BY_CODE[code] ?? BY_STATUS[status] ?? (refused || FAILED);
  const detail = code === "invalid_api_key" ? "" : said;
  const tone = status === 429 ? "wait" : "fault";
  const plain = FOR_VISITORS[code] ?? (advice ? { title, advice } : NOT_THE_VISITORS);
  if (forVisitors) showNotice({ ...plain, tone });
  else showNotice(advice ? { title, advice, detail, tone } : { title, advice: said, tone });
  if (retryAfterS > 0) countDown(performance.now() + retryAfterS * 1000);
}

export function showNotice({ title, advice, detail = "", tone = "wait" }) {
  clearTimeout(timer);
  for (const [part, text] of Object.entries({ title, advice, detail, wait: "" })) {
    byId(`notice-${part}`).textContent = text;
  }
  const notice = byId("notice");
  notice.dataset.tone = tone;
  notice.hidden = false;
}

function countDown(untilMs) {
  const leftS = Math.ceil((untilMs - performance.now()) / 1000);
  byId("notice-wait").textContent =
    leftS > 0 ? `Try again in ${duration(leftS)}.` : "You can try again now.";
  if (leftS > 0) timer = setTimeout(countDown, 1000, untilMs);
}

function duration(seconds) {
  if (seconds <= 90) return count(seconds, "second");
  if (seconds <= 90 * 60) return count(Math.ceil(seconds / 60), "minute");
  return count(Math.ceil(seconds / 3600), "hour");
}
