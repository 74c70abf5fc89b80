/** @file Renders a prediction: a card for a single result, a table for several, or the cause of a failure. */

import { downloadCsv } from "./csv.js";
import { counted, createButton, element } from "./elements.js";
import { createStudy, renderStudyCard } from "./study.js";
import { renderStudyTable } from "./study-table.js";

const MAX_EXPANDED_SKIPPED_FILES = 5;

/** @typedef {{file: string, code: string, detail: string}} SkippedFile */

/**
 * @param {{results: object[], skipped: SkippedFile[]}} prediction
 * @param {import("./selection.js").Upload[]} uploads The files that it was made from.
 * @param {() => void} onSaved Called when the results have been downloaded.
 * @returns {{status: string, nodes: Node[]}}
 */
export function renderPrediction({ results, skipped }, uploads, onSaved) {
  const studies = results.map((result) => createStudy(result, uploads));
  const downloadButton = createButton("Download CSV", () => {
    downloadCsv(studies, skipped);
    onSaved();
  });
  const status = formatStatus(studies, skipped);
  if (studies.length > 1) return { status, nodes: [renderStudyTable(studies, skipped, downloadButton)] };
  const nodes = [renderStudyCard(studies[0]), downloadButton];
  if (skipped.length) {
    const summary = element("summary", `${counted(skipped.length, "file")} not read`);
    const details = element("details.card", summary, renderSkippedList(skipped));
    details.open = skipped.length <= MAX_EXPANDED_SKIPPED_FILES;
    nodes.unshift(details);
  }
  return { status, nodes };
}

/** @param {{detail?: string, code?: string, skipped?: SkippedFile[]}} problem The service's, or a network error. */
export function renderFailure({ detail, code, skipped = [] }) {
  const cause = detail ?? "The files could not be sent, or Demur did not answer. Check that it is running.";
  const card = element(
    "section.card.failure",
    element("h2", "Nothing was read, so there is no verdict"),
    skipped.length !== 1 && element("p", code === "overloaded" ? "Demur is busy. Try again in a moment." : cause),
    skipped.length > 0 && renderSkippedList(skipped),
    detail && code && element("p.minor", `Code: ${code}`),
  );
  return Object.assign(card, { role: "alert" });
}

/**
 * @param {import("./study.js").Study[]} studies
 * @param {SkippedFile[]} skipped
 */
function formatStatus(studies, skipped) {
  const urgentCount = studies.filter((study) => study.result.priority === "urgent").length;
  const counts = [
    urgentCount && `${urgentCount} urgent`,
    `${studies.filter((study) => study.positives).length} with something found`,
    `${counted(studies.filter((study) => study.abstentions).length, "needs", "need")} a reader`,
  ];
  const skippedNote = skipped.length ? ` ${counted(skipped.length, "file was", "files were")} not read.` : "";
  return `${counted(studies.length, "result")}: ${counts.filter(Boolean).join(", ")}.${skippedNote}`;
}

/** @param {SkippedFile[]} skipped */
function renderSkippedList(skipped) {
  return element("ul.skipped", skipped.map(({ file, detail }) => element("li", element("strong", `${file}: `), detail)));
}
