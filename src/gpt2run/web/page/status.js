// The line that says how the writing is going, and how it went.

import { byId, count } from "./dom.js";

const ENDINGS = {
  length: "Reached the length.",
  stop: "Reached the end.",
  deadline: "Cut short: the server's time limit was reached.",
  shutdown: "Cut short: the server is shutting down.",
  content_filter: "Cut short: the text broke one of this site's rules.",
};

export function showStatus(words) {
  if (byId("status").textContent !== words) byId("status").textContent = words; // or it is read out
}

export function wordsForEnding({ finish_reason: reason, usage }, askedLength) {
  const capped = reason === "length" && usage.completion_tokens < askedLength;
  return capped ? "Reached the most that the server allows." : (ENDINGS[reason] ?? "Finished.");
}

/** Events group tokens, so the figures come from the server's count alone. */
export function showFigures(seed, tokens = null, seconds = 0) {
  const speed = tokens / Math.max(seconds, 0.001);
  byId("tokens").hidden = byId("speed").hidden = tokens === null;
  byId("tokens").textContent = `${count(tokens ?? 0, "token")} in ${seconds.toFixed(2)} s`;
  byId("speed").textContent = `${speed.toFixed(speed < 10 ? 1 : 0)} tokens/s`;
  byId("reuse-seed").value = seed;
  byId("reuse-seed").textContent = `Seed ${seed}`;
  byId("figures").hidden = false;
}
