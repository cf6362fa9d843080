// Decides which view a model gets, and shows the parts of the page that belong to it.

import { address } from "./client.js";
import { byId } from "./dom.js";
import { FOR_DEVELOPER } from "./site.js";

/** "editor", "chat" or "site". `wanted` counts if the model can do either. */
export function kindOfView({ template, chat }, wanted) {
  if (!template) return chat ? wanted : "editor";
  const makesItems = template.fields.length || template.groups.length || template.page.has_items;
  return chat && !makesItems ? "chat" : "site";
}

export function showParts({ template, chat }, kind, identity, needsKey) {
  const page = template?.page;
  const isForDevelopers = !template || (FOR_DEVELOPER && page.live);
  const holds = {
    [kind]: true,
    plain: !template,
    owners: template,
    either: chat && !template,
    memory: !template,
    code: isForDevelopers,
    dials: isForDevelopers && kind !== "chat",
    gallery: page?.has_items && !needsKey,
  };
  for (const part of document.querySelectorAll("[data-for]")) {
    part.hidden = !part.dataset.for.split(" ").some((name) => holds[name]);
  }
  document.body.dataset.view = template ? "site" : "editor";
  document.title = byId("title").textContent = page?.heading ?? "gpt2run";
  for (const name of ["description", "about"]) byId(name).textContent = page?.[name] ?? "";
  const sheet = page?.accent && address(`ui/accent-${page.accent}.css`);
  if (sheet && byId("accent").href !== sheet) byId("accent").href = sheet;
  byId("accent").disabled = !sheet;
  byId("to-gallery").href = address(`gallery?${new URLSearchParams(identity)}`).replace(/\?$/, "");
}
