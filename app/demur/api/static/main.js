/** @file The entry point of the upload page: the form, the pending request and the results area. */

import { counted, createButton, element } from "./elements.js";
import { unlock } from "./key.js";
import { renderFailure, renderPrediction } from "./prediction.js";
import { listDroppedFiles } from "./selection.js";
import { requestPrediction } from "./service.js";

const form = document.getElementById("upload");
const fileInput = document.getElementById("files");
const statusLine = document.getElementById("status");
const pendingPanel = document.getElementById("pending");
const progressBar = document.querySelector("progress");
const resubmitButton = document.getElementById("resubmit");
const resultsArea = document.getElementById("results");

/** @type {() => Promise<import("./selection.js").Upload[]>} */
let getUploads = async () => [];
let requestController = new AbortController();
let hasUnsavedResults = false;

fileInput.addEventListener("change", () => {
  const uploads = [...fileInput.files].map((file) => ({ file, path: file.name }));
  fileInput.value = ""; // otherwise choosing the same file again fires no change event
  selectUploads(async () => uploads);
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  const items = [...event.dataTransfer.items].filter((item) => item.kind === "file");
  const entries = items.map((item) => item.webkitGetAsEntry() ?? item.getAsFile());
  if (entries.length) selectUploads(() => listDroppedFiles(entries));
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  submitUploads();
});
form.addEventListener("invalid", () => (form.querySelector("details").open = true), true);
document.getElementById("cancel").addEventListener("click", () => {
  resetResults("Cancelled. There is no result.");
  resubmitButton.focus();
});
window.addEventListener("beforeunload", (event) => {
  if (hasUnsavedResults || !pendingPanel.hidden) event.preventDefault();
});
unlock(showServiceInfo).catch(() => {}); // the error is reported on the first upload

/** @param {{records: boolean}} service The body of GET /models. */
function showServiceInfo({ records }) {
  document.getElementById("worklist").hidden = !records;
  document.getElementById("retention").textContent = records
    ? "The service records each result with its accession number, and keeps no image or name."
    : "The service keeps nothing.";
}

/** @param {typeof getUploads} getSelectedUploads */
function selectUploads(getSelectedUploads) {
  getUploads = getSelectedUploads;
  resubmitButton.hidden = false;
  resetResults("");
  form.requestSubmit();
}

/**
 * Removes the results and aborts the pending request, so one patient's verdicts never appear under another's files.
 * @param {string} status
 */
function resetResults(status) {
  requestController.abort();
  statusLine.textContent = status;
  pendingPanel.hidden = true;
  hasUnsavedResults = false;
  resultsArea.replaceChildren();
}

/** Sends the selected files, and renders the prediction or the failure unless the request was aborted. */
async function submitUploads() {
  resetResults("Reading\u2026");
  requestController = new AbortController();
  const { signal } = requestController;
  progressBar.removeAttribute("value");
  pendingPanel.hidden = false;
  try {
    // The key is checked first, so that a wrong key is reported before a large upload.
    const { records } = await unlock(showServiceInfo);
    const uploads = await getUploads();
    const options = [...new FormData(form)].filter(([, value]) => value);
    const onProgress = (decodedCount) => showProgress(decodedCount, uploads);
    const prediction = await requestPrediction(uploads, options, { signal, onProgress });
    signal.throwIfAborted();
    const { status, nodes } = renderPrediction(prediction, uploads, () => (hasUnsavedResults = false));
    resetResults(status);
    if (!form.elements.group.value && hasUngroupedVideos(prediction)) resultsArea.append(renderGroupingOffer());
    resultsArea.append(...nodes);
    hasUnsavedResults = !records;
  } catch (problem) {
    if (signal.aborted) return;
    resetResults("");
    resultsArea.append(renderFailure(problem));
  }
}

/** @param {{results: object[]}} prediction */
function hasUngroupedVideos({ results }) {
  return results.filter((result) => result.clips && !result.study_uid).length > 1;
}

/** Videos have no patient tags, so they are graded together only after the user has confirmed that they may be. */
function renderGroupingOffer() {
  const button = createButton("Grade each folder as one exam", () => {
    form.elements.group.value = "folder";
    form.querySelector("details").open = true; // the option also applies to the next selection, so it must be visible
    form.requestSubmit();
  });
  return element("p.warning", "These clips have no study tags, so each was graded alone. If each folder is one patient's: ", button);
}

/**
 * @param {number} decodedCount
 * @param {import("./selection.js").Upload[]} uploads The total is unknown if they include a zip.
 */
function showProgress(decodedCount, uploads) {
  if (decodedCount <= uploads.length && !uploads.some(({ path }) => /\.zip$/i.test(path))) {
    statusLine.textContent = `Reading\u2026 ${decodedCount} of ${counted(uploads.length, "file")}`;
    progressBar.value = decodedCount / uploads.length;
  } else {
    statusLine.textContent = `Reading\u2026 ${counted(decodedCount, "file")} so far`;
    progressBar.removeAttribute("value");
  }
}
