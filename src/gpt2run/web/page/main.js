// Joins the parts: finds the models, asks for a key, and shows the editor or the visitors' page.

import { Client, address } from "./client.js";
import { byId, copyOnClick, setEnabled } from "./dom.js";
import { Editor } from "./editor.js";
import { linkedModel } from "./link.js";
import { COLD_START, clearNotice, noticeFailure, noticeIfSlow } from "./notice.js";
import { checkForm, clearProblem, inPlainWords, showProblem } from "./problems.js";
import { Runner } from "./runner.js";
import { SAMPLING_FIELDS, limitLength, setUpSampling } from "./sampling.js";
import { FOR_DEVELOPER, Site } from "./site.js";
import { SNIPPETS } from "./snippets.js";
import { showStatus } from "./status.js";
import { keep, recall } from "./storage.js";

const form = byId("request");
const picker = byId("model");
const client = new Client();
const runner = new Runner(client, { prepare, sending, changed: refresh, failed: report });
const editor = new Editor(runner);
const site = new Site(runner);
let view = editor;
let model = null; // the chosen one, once the server has described it
let sent = null; // the latest request, until the form changes
let needsKey = false;
let facts = null;

const identity = () => (picker.length > 1 ? { model: picker.value } : {});
const forVisitors = () => view === site && !FOR_DEVELOPER;

async function loadModel(signal) {
  if (!picker.length) {
    const names = (await client.get("v1/models", signal)).data.map(({ id }) => id);
    const wanted = [linkedModel(), recall("model")].find((name) => names.includes(name));
    picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === wanted)));
    byId("picker").hidden = names.length < 2;
  }
  const name = picker.value;
  // Only this route knows of a template that travels with a model which is not yet loaded.
  const described = await client.get(`v1/models/${encodeURIComponent(name)}`, signal);
  if (name !== picker.value || model) return;
  model = described;
  showView();
  byId("key-form").hidden = true;
  byId("key").value = "";
}

function showView() {
  view = model?.template ? site : editor;
  document.body.dataset.view = view === site ? "site" : "editor";
  for (const part of document.querySelectorAll("[data-for]")) {
    const viewers = part.dataset.for;
    part.hidden = viewers === "developer" ? forVisitors() : viewers !== document.body.dataset.view;
  }
  form.hidden = false;
  limitLength(model);
  view.show(model, identity());
  refresh();
}

/** At the start, with each new key, and with each choice of model. */
async function connect() {
  runner.stop();
  [model, sent] = [null, null];
  delete form.dataset.model;
  showStatus("");
  noticeIfSlow(COLD_START);
  try {
    await loadModel();
    if (runner.running || !model) return;
    clearNotice();
    if (!isVisible(document.activeElement)) view.focus();
    if (view === site) site.followAddress();
    refresh();
  } catch (failure) {
    if (form.hidden) showView();
    if (!runner.running) report(failure);
  }
}

const isVisible = (element) => element !== document.body && element.checkVisibility();

async function prepare(signal) {
  if (!model) await loadModel(signal);
  return checkForm(form);
}

function sending(fields) {
  sent = fields;
  refresh();
  return { ...identity(), ...fields };
}

function report(failure) {
  const { code, param, message } = failure;
  const control = !forVisitors() && SAMPLING_FIELDS.includes(param) && byId(param);
  const input = view.inputOf(param) ?? control;
  const keyWanted = code === "invalid_api_key";
  clearNotice();
  if (input) showProblem(input, inPlainWords(message));
  else if (!keyWanted || client.hasKey) noticeFailure(failure, forVisitors());
  if (keyWanted) {
    needsKey = true;
    byId("key-form").hidden = false;
    byId("key").focus();
    byId("key").select();
    refresh();
  }
}

/** Brings all that follows from the form and the state up to date. */
function refresh() {
  const { running } = runner;
  const snippet = SNIPPETS[form.elements.language.value];
  const fields = { ...identity(), ...(view.shownRequest ?? sent ?? view.request()) };
  byId("snippet").textContent = snippet(address("generate"), fields, needsKey);

  // /ready describes the default model, and another may have another precision.
  const isDefault = picker.selectedIndex <= 0;
  const parts = [model?.id ?? facts?.model, isDefault && facts?.precision, facts?.device];
  byId("facts").textContent = parts.filter(Boolean).join(" · ");

  if (model) form.dataset.model = model.id;
  if (!running && document.activeElement === byId("stop")) byId("continue").focus();
  for (const id of ["continue", "make"]) setEnabled(id, !running);
  setEnabled("stop", running);
  for (const id of ["paper", "item"]) byId(id).setAttribute("aria-busy", running);
  editor.refresh();
}

function onKey(event) {
  if (event.isComposing) return;
  if (event.key === "Escape") runner.stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    (event.target.form ?? form).requestSubmit();
  }
}

setUpSampling();
form.addEventListener("input", ({ target }) => {
  if (target.ariaInvalid) clearProblem();
  if (target.name !== "language") sent = null;
  refresh();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  runner.run(() => view.generate());
});
picker.addEventListener("change", () => {
  keep("model", picker.value);
  if (location.hash) history.pushState(null, "", location.pathname + location.search);
  connect();
});
addEventListener("popstate", () => {
  const name = linkedModel();
  if (name !== picker.value && [...picker.options].some(({ value }) => value === name)) {
    picker.value = name;
    connect();
  } else if (view === site) {
    showStatus("");
    site.followAddress();
    refresh();
  }
});
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
byId("key").addEventListener("input", ({ target }) => client.useKey(target.value.trim()));
byId("stop").addEventListener("click", () => runner.stop());
byId("reuse-seed").addEventListener("click", ({ target }) => {
  byId("seed").value = target.value;
  byId("sampling").open = true;
  byId("seed").focus();
});
document.addEventListener("keydown", onKey);
copyOnClick(byId("copy-code"), () => byId("snippet").textContent, byId("snippet"));
if (/Mac|iPhone|iPad/.test(navigator.userAgent)) {
  byId("continue").querySelector("kbd").textContent = "⌘ Enter";
}

connect();
client.get("ready").then(
  (ready) => {
    facts = ready;
    refresh();
  },
  () => {}, // the header does without them, and `connect` reports a server that is away
);
