// Joins the parts: finds the models, asks for a key, and shows the view that the model calls for.

import { Chat } from "./chat.js";
import { Client, address } from "./client.js";
import { byId, copyOnClick, setEnabled } from "./dom.js";
import { Editor } from "./editor.js";
import { CHANGED, COLD_START, clearNotice, noticeFailure, noticeIfSlow, showNotice } from "./notice.js";
import { checkForm, clearProblem, inPlainWords, showProblem } from "./problems.js";
import { Runner } from "./runner.js";
import { SAMPLING_FIELDS, limitLength, setUpSampling } from "./sampling.js";
import { shownText } from "./sheet.js";
import { FOR_DEVELOPER, Site } from "./site.js";
import { SNIPPETS } from "./snippets.js";
import { showFigures, showStatus } from "./status.js";
import { forget, keep, recall } from "./storage.js";
import { kindOfView, showParts } from "./views.js";

const HOME = new URL(location.href);
const form = byId("request");
const picker = byId("model");
const client = new Client();
const identity = () => (picker.length > 1 ? { model: picker.value } : {});
const runner = new Runner(client, { prepare, identity, changed: refresh, failed: report });
const views = {
  editor: new Editor(runner, refresh),
  chat: new Chat(runner, refresh),
  site: new Site(runner, refresh),
};
let view = null; // There is none until the server has described the model.
let model = null;
let needsKey = false;
let facts = null;

const forVisitors = () => Boolean(model?.template) && !FOR_DEVELOPER;

// Only this route knows of a template that travels with a model which is not yet loaded.
const describe = (name, signal) => client.get(`v1/models/${encodeURIComponent(name)}`, signal);

async function listModels() {
  const names = (await client.get("v1/models")).data.map(({ id }) => id);
  const wanted = [HOME.searchParams.get("model"), recall("model")].find((name) => names.includes(name));
  picker.replaceChildren(...names.map((name) => new Option(name, name, false, name === wanted)));
  byId("picker").hidden = names.length < 2;
}

/** At the start, with each new key, and with each choice of model. */
async function connect() {
  runner.stop();
  delete form.dataset.model;
  showStatus("");
  noticeIfSlow(COLD_START);
  byId("reconnect").hidden = true;
  try {
    if (!picker.length) await listModels();
    const name = picker.value;
    const described = await describe(name);
    if (name !== picker.value) return;
    runner.stop();
    model = described;
    byId("key-form").hidden = true;
    byId("key").value = "";
    clearNotice();
    showView();
    if (!isVisible(document.activeElement)) view.focus();
    if (view === views.site) await view.followAddress();
    if (recall("changed", "sessionStorage")) showNotice(CHANGED);
    forget("changed", "sessionStorage");
    form.dataset.model = model.id;
  } catch (failure) {
    byId("reconnect").hidden = failure.code === "invalid_api_key";
    report(failure);
  }
}

function showView() {
  const kind = kindOfView(model, form.elements.kind.value);
  showParts(model, kind, identity(), needsKey);
  form.hidden = false;
  limitLength(model);
  views.chat.takesMemory = !model.template;
  view = null;
  views[kind].show(model);
  view = views[kind];
  refresh();
}

const isVisible = (element) => element !== document.body && element.checkVisibility();

/** A tab may have been open since before the server changed, and would then send the wrong fields. */
async function prepare(signal) {
  const now = await describe(picker.value, signal).catch((failure) => {
    if (failure.code !== "model_not_found") throw failure;
  });
  if (JSON.stringify(now) === JSON.stringify(model)) return checkForm(form);
  keep("changed", true, "sessionStorage");
  history.replaceState(null, "", HOME.pathname + HOME.search);
  location.reload();
  return false;
}

function report(failure) {
  const { code, param, message } = failure;
  const control = SAMPLING_FIELDS.includes(param) && !byId("sampling").hidden && byId(param);
  const input = view?.inputOf(param) ?? control;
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
  if (!view) return;
  view.refresh();
  const { origin } = view;
  const snippet = SNIPPETS[form.elements.language.value];
  const fields = { ...identity(), ...(origin?.fields ?? view.request()) };
  byId("snippet").textContent = snippet(address(view.path), fields, needsKey);
  byId("code-hint").textContent = origin ? "This wrote the latest text." : "This is the next request.";
  showFigures(origin);

  // /ready describes the default model, and another may have another precision.
  const isDefault = picker.selectedIndex <= 0;
  const parts = [model.id, isDefault && facts?.precision, facts?.device];
  byId("facts").textContent = parts.filter(Boolean).join(" · ");

  const { running } = runner;
  if (!running && document.activeElement === byId("stop")) {
    byId(view === views.chat ? "send" : "continue").focus();
  }
  for (const id of ["continue", "send", "make"]) setEnabled(id, !running);
  setEnabled("stop", running);
  for (const id of ["paper", "item", "turns"]) byId(id).setAttribute("aria-busy", running);
}

function onKey(event) {
  if (event.isComposing || event.defaultPrevented) return;
  if (event.key === "Escape") runner.stop();
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    event.preventDefault();
    (event.target.form ?? form).requestSubmit();
  }
}

setUpSampling();
form.elements.kind.value = recall("kind") ?? "chat";
form.addEventListener("input", ({ target }) => {
  if (target.ariaInvalid) clearProblem();
  if (target.name === "kind") {
    keep("kind", target.value);
    runner.stop();
    showStatus("");
    showView();
  }
  refresh();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (form.dataset.model) view.submit();
});
picker.addEventListener("change", () => {
  keep("model", picker.value);
  HOME.searchParams.set("model", picker.value);
  HOME.hash = "";
  history.replaceState(null, "", HOME);
  connect();
});
addEventListener("popstate", () => view === views.site && view.followAddress());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
byId("reconnect").addEventListener("click", connect);
byId("key").addEventListener("input", ({ target }) => client.useKey(target.value.trim()));
byId("retry").addEventListener("click", () => view.retry());
byId("stop").addEventListener("click", () => runner.stop());
byId("reuse-seed").addEventListener("click", ({ target }) => {
  byId("seed").value = target.value;
  byId("sampling").open = true;
  byId("seed").focus();
});
document.addEventListener("keydown", onKey);
copyOnClick(byId("copy-text"), shownText);
copyOnClick(byId("copy-code"), () => byId("snippet").textContent);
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
