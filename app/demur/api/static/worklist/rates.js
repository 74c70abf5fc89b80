// The view of GET /rates: each rate with its cases and interval, and the verdict on the card's promise.

import { counted, element, labelledCell, listed, table } from "../elements.js";
import { formatFinding } from "./labels.js";
import { requestJson } from "./requests.js";

// Each measure's name, and the unit of its denominator.
const MEASURES = {
  sensitivity: { name: "Sensitivity", unit: "true case" },
  false_negative_rate: { name: "False-negative rate", unit: "true case" },
  ppv: { name: "PPV", unit: "positive answer" },
  error: { name: "Errors among answers", unit: "answer" },
};
const COLUMN_MEASURES = ["sensitivity", "false_negative_rate", "ppv"];
const VERDICT_NAMES = { kept: "Kept", broken: "Broken", open: "Not known yet", not_validated: "Not judged" };
// With too few outcomes for one of these decisions, only the PPV is known.
const NEGATIVE_DECISIONS = ["negative", "normal", "not_excluded"];
const MIN_RELIABLE_CASES = 30;
const LEGEND =
  "The last 90 days, with 95% intervals. Each case is weighted for the unread studies of its worklist tier and " +
  "decision, so a rate may differ from its raw counts. A true case on which Demur abstained is neither found nor missed.";

export class RatesView {
  node = element("section.card.rates");
  #renderedJson = null;

  async refresh() {
    const { rates } = await requestJson("rates");
    const json = JSON.stringify(rates);
    if (json === this.#renderedJson) return;
    this.#renderedJson = json;
    const headings = ["Finding", ...COLUMN_MEASURES.map((measure) => MEASURES[measure].name), "Promise", "Outcomes"];
    this.node.replaceChildren(table(headings, rates.map(buildRow)), element("p.legend.minor", LEGEND));
  }
}

function buildRow(entry) {
  const isRuleInOnly = "not_excluded" in entry.verdicts;
  const heading = element("th", formatFinding(entry.finding), isRuleInOnly && element("div.minor", "Never ruled out"));
  const cells = COLUMN_MEASURES.map((measure) => {
    const missedText = isRuleInOnly && measure === "sensitivity" && describeUnflagged(entry.estimates[measure]);
    return labelledCell(element("div", describeEstimate(entry, measure), missedText), MEASURES[measure].name);
  });
  const promiseCell = labelledCell(element("div", describePromise(entry)), "Promise");
  const outcomesCell = labelledCell(element("div.minor", describeOutcomes(entry)), "Outcomes");
  return element("tbody", element("tr", heading, cells, promiseCell, outcomesCell));
}

function describeEstimate({ estimates }, measure) {
  if (!estimates[measure]) return element("span.minor", "Does not apply");
  const { value, interval, cases, events } = estimates[measure];
  const casesText = counted(cases, MEASURES[measure].unit);
  const counts = element("div.minor", cases ? `${events} of ${casesText}` : casesText);
  if (value === null) return [element("div", "Not known"), counts];
  return [
    element(
      "div",
      element("strong", formatPercent(value)),
      " ",
      cases < MIN_RELIABLE_CASES && element("span.marker", "Few cases"),
    ),
    element("div.minor", interval.map(formatPercent).join(" to ")),
    counts,
  ];
}

function describeUnflagged(sensitivity) {
  const count = sensitivity && sensitivity.cases - sensitivity.events;
  return count && element("div.fault", `${count} not flagged`);
}

function describePromise(entry) {
  if (!entry.promise_is) return element("span.minor", "None, so no alert");
  return [
    element(entry.promise_is === "broken" ? "div.fault" : "div", element("strong", VERDICT_NAMES[entry.promise_is])),
    Object.entries(entry.promised).map(([measure, limit]) => [
      element("div.minor", `${MEASURES[measure].name} at most ${formatPercent(limit)}`),
      !COLUMN_MEASURES.includes(measure) && describeEstimate(entry, measure),
    ]),
  ];
}

function describeOutcomes({ verdicts, outcomes, too_few_tiers: tiers, too_few_outcomes: sparseDecisions }) {
  const blockingDecision = sparseDecisions.find((decision) => NEGATIVE_DECISIONS.includes(decision));
  const decisions = Object.keys(verdicts).filter((decision) => verdicts[decision] > 0);
  return [
    decisions.map((decision) =>
      element("div", `${listed([decision])}: ${outcomes[decision]} of ${verdicts[decision]}`),
    ),
    !decisions.length && "No studies",
    tiers.length && element("strong", `Read more of the ${listed(tiers)} studies.`),
    blockingDecision && element("div", element("strong", `Too few ${listed([blockingDecision])} answers are labelled.`)),
  ];
}

function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}
