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

export const isCutShort = (reason) => reason !== "stop" && reason !== "length";

export function wordsForEnding({ reason, tokens }, askedLength) {
  const capped = reason === "length" && tokens < askedLength;
  return capped ? "Reached the most that the server allows." : (ENDINGS[reason] ?? "Finished.");
}

/** Events group tokens, so the figures come from the server's count alone. */
export function showFigures(origin) {
  byId("figures").hidden = !origin;
  if (!origin) return;
  const { fields, tokens = null, seconds = 0 } = origin;
  const speed = tokens / Math.max(seconds, 0.001);
  byId("tokens").hidden = byId("speed").hidden = tokens === null;
  byId("tokens").textContent = `${count(tokens ?? 0, "token")} in ${seconds.toFixed(2)} s`;
  byId("speed").textContent = `${speed.toFixed(speed < 10 ? 1 : 0)} tokens/s`;
  byId("reuse-seed").value = fields.seed;
  byId("reuse-seed").textContent = `Seed ${fields.seed}`;
}
