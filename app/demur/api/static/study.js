/** @file A result of any kind as the page uses it, and its card. */

import { chestView } from "./chest.js";
import { echoView } from "./echo.js";
import { element } from "./elements.js";

/**
 * @typedef {object} Verdict One row of the service's CSV, with the finding's other JSON fields.
 * @property {string} finding
 * @property {string} decision
 * @property {?string} [reason]
 * @property {?string} [detail]
 *
 * @typedef {object} Summary
 * @property {string} positives What was found, or "".
 * @property {string} abstentions What needs a reader, or "".
 * @property {?Verdict} sharedAbstention An abstention whose cause applies to the whole result.
 *
 * @typedef {object} ResultView What differs between the kinds of result.
 * @property {string} scopeNote What the model does not look for.
 * @property {(result: object) => string} getTitle
 * @property {(result: object) => Verdict[]} listVerdicts
 * @property {(result: object) => Summary} summarise
 * @property {(study: Study) => Node | Node[]} renderBody
 *
 * @typedef {Summary & {result: object, view: ResultView, name: string, verdicts: Verdict[],
 *   uploads: import("./selection.js").Upload[]}} Study
 */

const VIEWS_BY_KIND = { chest_xray: chestView, echo_study: echoView };
const PRIORITY_LABELS = { urgent: "Urgent", high: "High priority", routine: "Routine" };

/**
 * @param {object} result An element of the prediction's `results`.
 * @param {import("./selection.js").Upload[]} uploads
 * @returns {Study}
 */
export function createStudy(result, uploads) {
  const view = VIEWS_BY_KIND[result.kind];
  const name = result.files[0] + (result.files.length > 1 ? ` and ${result.files.length - 1} more` : "");
  return { result, view, name, uploads, verdicts: view.listVerdicts(result), ...view.summarise(result) };
}

/** @param {Study} study */
export function renderStudyCard(study) {
  const { result, view } = study;
  const { name, version, trained_on } = result.model;
  const metadata = [
    result.accession && `Accession ${result.accession}`,
    result.study_date,
    result.view,
    `${name} ${version}, trained on ${trained_on}`,
  ];
  return element(
    "section.card.result",
    element("div.title", element("h2", view.getTitle(result)), element("p.minor", metadata.filter(Boolean).join(" \u00b7 "))),
    element("p.impression", renderPriority(result.priority), element("span", result.impression)),
    element("p.minor.scope", view.scopeNote),
    !result.complete && renderWarning("Incomplete study.", "A file that may belong to it could not be read. Send it again, whole."),
    !result.calibrated && renderWarning("Not calibrated.", "Nobody has checked this model against readers at your site."),
    view.renderBody(study),
  );
}

/** @param {"urgent" | "high" | "routine"} priority */
export function renderPriority(priority) {
  return element(`span.priority.${priority}`, PRIORITY_LABELS[priority]);
}

/**
 * @param {string} title
 * @param {string} text
 */
function renderWarning(title, text) {
  return element("p.warning", element("strong", `${title} `), text);
}
