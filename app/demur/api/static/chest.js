/** @file A chest result: the viewer, the ratio, and a table row for triage and for each finding. */

import { abstention, badge, element, gauge, labelledCell, listed, plainly, table, words } from "./elements.js";
import { requestImage } from "./service.js";
import { Viewer } from "./viewer.js";

/** @typedef {import("./study.js").Verdict} Verdict */

const COLUMNS = ["Finding", "Verdict", "Probability", "Uncertainty", "Heat map"];
const TRIAGE = "triage";
const NOT_EXCLUDED_DETAIL = "Not excluded: the model can flag this finding, but cannot rule it out.";

/** @type {import("./study.js").ResultView} */
export const chestView = {
  scopeNote: "Only the findings below were looked for.",
  getTitle: (result) => result.files.join(", "),
  listVerdicts,
  summarise,
  renderBody,
};

/** @returns {Verdict[]} In the order of the service's rows. */
function listVerdicts({ findings, flags, not_excluded, triage }) {
  const flatten = (verdicts, defaults) =>
    Object.entries(verdicts).map(([finding, verdict]) => ({ finding, ...defaults, ...verdict }));
  return [
    ...flatten(findings),
    ...flatten(flags, { decision: "positive", isFlag: true }),
    ...flatten(not_excluded, { decision: "abstain", reason: "not_validated", detail: NOT_EXCLUDED_DETAIL, isNotExcluded: true }),
    { finding: TRIAGE, ...triage },
  ];
}

/** @returns {import("./study.js").Summary} An image without findings needs a reader unless triage calls it normal. */
function summarise(result) {
  const verdicts = listVerdicts(result).filter((verdict) => !verdict.isNotExcluded);
  const listFindings = (decision) => verdicts.filter((verdict) => verdict.decision === decision && verdict.finding !== TRIAGE);
  const positives = listFindings("positive").map(({ finding, location }) =>
    formatLocation(location) ? `${finding} (${formatLocation(location)})` : finding,
  );
  const abstentions = listFindings("abstain").map(({ finding }) => finding);
  const abstainsOnAll = abstentions.length === Object.keys(result.findings).length;
  if (result.triage.decision === "abstain") abstentions.push("the image as a whole");
  if (result.triage.decision === "abnormal" && !positives.length) positives.push("an abnormal image, with no finding named");
  const hasSharedCause = verdicts.every(({ reason, detail }) => reason && detail === verdicts[0].detail);
  return {
    positives: listed(positives),
    abstentions: abstainsOnAll ? "every finding" : listed(abstentions),
    sharedAbstention: hasSharedCause ? verdicts[0] : null,
  };
}

/**
 * @param {?{side: ?string, zone: ?string}} [location]
 * @returns {string} For example "right, lower zone", or "" if neither is known.
 */
function formatLocation(location) {
  return [location?.side, location?.zone && `${location.zone} zone`].filter(Boolean).join(", ");
}

/** @param {import("./study.js").Study} study */
function renderBody({ result, uploads, verdicts, sharedAbstention }) {
  const ratio = result.measurements.cardiothoracic_ratio;
  // `film` indices refer to `films`, whose first entry is the image of a result that has only one.
  const radiographs = result.preview ? [{ ...result, file: result.files[0] }] : result.films.filter((film) => film.used);
  const viewer = new Viewer(radiographs, ratio, (radiograph) => requestImage(uploads, radiograph));
  const getRank = (verdict) => [verdict.finding === TRIAGE, verdict.decision === "positive", !verdict.isNotExcluded, true].indexOf(true);
  const rows = verdicts
    .toSorted((first, second) => getRank(first) - getRank(second))
    .map((verdict) => renderVerdictRow(verdict, result.tau, viewer, !sharedAbstention));
  const findingsPanel = element(
    "div",
    sharedAbstention && element("div.abstained.shared", abstention(sharedAbstention)),
    result.films && element("ul.minor.image-list", result.films.map(renderImageUsage)),
    element("p.measurement", "Cardiothoracic ratio: ", element("strong", ratio?.value.toFixed(2) ?? "not measured")),
    table(COLUMNS, rows),
    element(
      "p.minor.legend",
      "Negative needs a probability below the left line, and positive one from the right line up. ",
      `Both need an uncertainty within tau (${result.tau}). A finding that is not excluded can only be ruled in. `,
      "Sides are the patient's.",
    ),
  );
  return element("div.chest", viewer.node, findingsPanel);
}

/** @param {object} film An element of the result's `films`. */
function renderImageUsage({ file, used, reason, view }) {
  const usage = used ? `Used${view ? ` (${view})` : ""}` : `Not used. ${plainly(reason)}`;
  return element("li.file", element("strong", usage), `: ${file}`);
}

/**
 * @param {Verdict} verdict
 * @param {number} tau
 * @param {Viewer} viewer
 * @param {boolean} showsCause False if the cause of the abstention is shown once, above the table.
 */
function renderVerdictRow(verdict, tau, viewer, showsCause) {
  const { finding, uncertainty, heat_map, isFlag, isNotExcluded } = verdict;
  const name = finding === TRIAGE ? "Whole image" : words(finding);
  const location = formatLocation(verdict.location);
  const heading = element("th", name, isFlag && element("span.minor", " flag"), location && element("span.location", words(location)));
  const contents = [
    isNotExcluded ? badge("abstain", "Not excluded") : badge(verdict.decision),
    renderProbability(verdict),
    typeof uncertainty === "number" && gauge(uncertainty, [tau], `${uncertainty > tau ? "above" : "within"} tau`),
    heat_map && viewer.createHeatMapButton(name, heat_map),
  ];
  const cells = contents.map((content, index) => labelledCell(content, COLUMNS[index + 1]));
  const isAbstention = verdict.reason && !isNotExcluded;
  return element(
    isAbstention ? "tbody.abstained" : "tbody",
    element("tr", Object.assign(heading, { scope: "row" }), cells),
    isAbstention && showsCause && element("tr", Object.assign(element("td", abstention(verdict)), { colSpan: COLUMNS.length })),
  );
}

/** @param {Verdict} verdict A threshold of 0 or 1 means that the answer is never given, and has no mark. */
function renderProbability({ probability, negative_below, positive_from }) {
  const thresholds = [negative_below, positive_from].filter((threshold) => threshold > 0 && threshold < 1);
  const node = gauge(probability, thresholds);
  if (thresholds.length) {
    const negativeRule = negative_below > 0 ? `Negative below ${negative_below.toFixed(3)}` : "Never negative";
    const positiveRule = positive_from < 1 ? `positive from ${positive_from.toFixed(3)}` : "never positive";
    node.title = `${negativeRule}; ${positiveRule}`;
  }
  return node;
}
