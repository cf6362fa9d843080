// The sampling controls, as fields of a request.

import { byId } from "./dom.js";
import { keep, recall } from "./storage.js";

const DIALS = ["length", "temperature", "top_k", "top_p", "repetition_penalty"];
const NEUTRAL = { top_k: 0, top_p: 0, repetition_penalty: 1 }; // left out of the request
const LONGEST_SLIDE = 1023;

export const SAMPLING_FIELDS = [...DIALS, "truncate", "seed"];

let settable = DIALS;

const sliderOf = (name) => byId(name).nextElementSibling;

/** The page draws the seed, so that it is known even if the text is stopped. */
export const randomSeed = () => crypto.getRandomValues(new Uint32Array(1))[0] >>> 1;

/** A seed may have 64 bits, which a number would round. The server reads digits too. */
const asSeed = (text) => (/^-?\d{1,15}$/.test(text) ? Number(text) : text);

export function setUpSampling() {
  for (const name of DIALS) {
    const slider = sliderOf(name);
    byId(name).value = recall("sampling")?.[name] || byId(name).value;
    slider.addEventListener("input", () => (byId(name).value = slider.value));
  }
  byId("sampling").addEventListener("input", () => {
    keep("sampling", Object.fromEntries(DIALS.map((name) => [name, byId(name).value])));
    refresh();
  });
  refresh();
}

/** A template's length is the default as well as the most, and it may fix other dials. */
export function limitLength(model) {
  settable = model?.template?.sampling ?? DIALS;
  const length = byId("length");
  const most = Math.min(model?.max_length ?? Infinity, model?.template?.length ?? Infinity);
  length.max = Number.isFinite(most) ? most : "";
  sliderOf("length").max = Math.min(most, LONGEST_SLIDE);
  if (model?.template?.length || length.valueAsNumber > most) length.value = most;
  refresh();
}

export function readSampling() {
  const fields = {};
  for (const name of DIALS) {
    const { valueAsNumber: value, disabled } = byId(name);
    if (!disabled && !Number.isNaN(value) && value !== NEUTRAL[name]) fields[name] = value;
  }
  const truncate = byId("truncate").value.replaceAll("\\n", "\n");
  if (truncate) fields.truncate = truncate;
  const seed = byId("seed").value.trim();
  if (seed && seed !== "-1") fields.seed = asSeed(seed);
  const finish = byId("finish_sentence");
  if (finish.checked && !finish.closest("[hidden]")) fields.finish_sentence = true;
  return fields;
}

function refresh() {
  for (const name of DIALS) {
    const slider = sliderOf(name);
    slider.value = byId(name).value;
    const share = (slider.value - slider.min) / (slider.max - slider.min || 1);
    slider.style.setProperty("--share", share);
    const isOverruled = name === "top_k" && byId("top_p").valueAsNumber > 0;
    const isFixed = name !== "length" && !settable.includes(name);
    byId(name).disabled = slider.disabled = isOverruled || isFixed;
  }
}
