// The worklist page's entry point: switches between the views, and refreshes the current one.

import { element, listed } from "./elements.js";
import { forgetKey, unlock } from "./key.js";
import { renderBanner } from "./worklist/banner.js";
import { createButton } from "./worklist/controls.js";
import { draftEvents, restoreDrafts, unsavedDrafts } from "./worklist/drafts.js";
import { StudyList } from "./worklist/list.js";
import { RatesView } from "./worklist/rates.js";
import { RequestError, downloadCsv, requestJson } from "./worklist/requests.js";
import { SheetView } from "./worklist/sheet.js";
import { UnresolvedView } from "./worklist/unresolved.js";

const REFRESH_INTERVAL_MS = 10_000;
const BLINDING_STORAGE_KEY = "demur-blind";
const EMPTY_TEXTS = {
  unfinished: "No study awaits a reader.",
  wrong: "No answer has turned out wrong.",
  reported: "No study has an outcome yet.",
  search: "No accession number or study UID contains that text.",
  unsaved: "Everything is saved.",
};

const viewContainer = document.getElementById("view");
const statusLine = document.getElementById("status");
const countsLine = document.getElementById("counts");
const refreshAlert = document.getElementById("refresh-error");
const searchInput = document.querySelector("#search input");
const blindingCheckbox = document.getElementById("blind");
const downloadButton = document.getElementById("download");
const tabs = [...document.querySelectorAll("[data-view]")];
const sheetView = new SheetView(() => {
  updateBanner();
  refreshPage();
});
let modelFindings = {};
/** @type {{node: HTMLElement, refresh?: () => Promise<void>}} */
let currentView = null;

start().catch(showStartupError);

async function start() {
  const { records } = await unlock().catch((problem) => Promise.reject(new RequestError(problem)));
  if (!records) throw new Error("This service keeps no records, so it has no worklist. Start it with --records.");
  modelFindings = (await requestJson("findings")).models;
  restoreDrafts();
  blindingCheckbox.checked = localStorage.getItem(BLINDING_STORAGE_KEY) === "true";
  applyBlinding();
  addListeners();
  updateBanner();
  document.querySelector("nav").hidden = false;
  await showView("unfinished");
  pollForChanges();
}

function addListeners() {
  for (const tab of tabs) tab.addEventListener("click", () => showView(tab.dataset.view));
  searchInput.form.addEventListener("submit", (event) => {
    event.preventDefault();
    showView(searchInput.value.trim() ? "search" : "unfinished");
  });
  blindingCheckbox.addEventListener("change", applyBlinding);
  downloadButton.addEventListener("click", downloadRecords);
  draftEvents.addEventListener("change", ({ detail: draft }) => {
    statusLine.textContent = "";
    currentView.renderDraft?.(draft);
    updateBanner();
  });
  draftEvents.addEventListener("saved", ({ detail: draft }) => {
    const { name } = draft.study;
    if (!draft.hasChanges) currentView.closeDraft?.(draft);
    const findings = draft.findingsContradictingNormal;
    const warning = findings.length ? ` It is stored as normal, with ${listed(findings)} present.` : "";
    reportChange(draft.hasChanges ? `${name} was edited during its save. Save it again.` : `Saved ${name}.${warning}`);
  });
  document.addEventListener("visibilitychange", () => document.hidden || refreshPage());
  window.addEventListener("beforeunload", (event) => unsavedDrafts.size && event.preventDefault());
}

function createView(name) {
  if (name === "sheet") return sheetView;
  if (name === "rates") return new RatesView();
  if (name === "unresolved") return new UnresolvedView(reportChange);
  const queries = { search: { search: searchInput.value.trim() }, unsaved: null };
  const query = name in queries ? queries[name] : { status: name };
  return new StudyList({ query, emptyText: EMPTY_TEXTS[name], modelFindings, onRefreshNeeded: refreshPage });
}

async function showView(name) {
  const view = createView(name);
  currentView = view;
  if (name !== "search") searchInput.value = ""; // it would appear to filter the view
  for (const tab of tabs) tab.ariaPressed = String(tab.dataset.view === name);
  statusLine.textContent = "";
  viewContainer.replaceChildren(view.refresh ? element("p.minor", "Loading\u2026") : view.node);
  await refreshPage();
}

/** Refreshes the current view and the counts. After a failure, the view stays as it is, under a warning. */
async function refreshPage() {
  const view = currentView;
  try {
    await Promise.all([refreshView(view), refreshCounts()]);
    refreshAlert.textContent = "";
  } catch (error) {
    if (view === currentView) refreshAlert.textContent = `This view may be out of date. ${error.message}`;
  }
}

async function refreshView(view) {
  await view.refresh?.();
  if (view !== currentView || view.node.isConnected) return;
  viewContainer.replaceChildren(view.node);
  view.focus?.();
}

async function refreshCounts() {
  const [counts, { outcomes }] = await Promise.all([requestJson("records/counts"), requestJson("outcomes/unresolved")]);
  const countUnfinished = ({ awaiting, partial }) => (awaiting + partial).toLocaleString("en");
  const { urgent, high } = counts.tiers;
  countsLine.textContent =
    `${countUnfinished(counts)} waiting (${countUnfinished(urgent)} urgent, ${countUnfinished(high)} high, ` +
    `${counts.partial.toLocaleString("en")} partly read). ${counts.finished.toLocaleString("en")} finished.`;
  const unresolvedTab = tabs.find((tab) => tab.dataset.view === "unresolved");
  unresolvedTab.hidden = !outcomes.length && unresolvedTab.ariaPressed !== "true";
}

/** Schedules each refresh after the previous one has ended, so that a slow service gets no backlog. */
function pollForChanges() {
  setTimeout(async () => {
    if (!document.hidden) await refreshPage();
    pollForChanges();
  }, REFRESH_INTERVAL_MS);
}

function reportChange(message) {
  statusLine.textContent = message;
  refreshPage();
}

function updateBanner() {
  renderBanner(document.getElementById("unsaved"), sheetView.pendingMessage, showView);
}

function applyBlinding() {
  viewContainer.classList.toggle("blind", blindingCheckbox.checked);
  localStorage.setItem(BLINDING_STORAGE_KEY, blindingCheckbox.checked);
}

async function downloadRecords() {
  downloadButton.disabled = true;
  statusLine.textContent = "Downloading\u2026";
  try {
    await downloadCsv("records/export", "records.csv");
    statusLine.textContent = "Downloaded records.csv.";
  } catch (error) {
    statusLine.textContent = `Not downloaded. ${error.message}`;
  }
  downloadButton.disabled = false;
}

function showStartupError({ message, problem }) {
  const keyButton = createButton("Use another key", () => {
    forgetKey();
    location.reload();
  });
  const card = element(
    "section.card.failure",
    element("p", message),
    problem?.code === "forbidden" && element("p", keyButton),
  );
  viewContainer.replaceChildren(Object.assign(card, { role: "alert" }));
}
