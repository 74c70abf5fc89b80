// One study of a list: its summary line, and its editor while that is open.

import { element, labelledCell, listed } from "../elements.js";
import { createButton } from "./controls.js";
import { Draft, unsavedDrafts } from "./drafts.js";
import { OutcomeEditor } from "./editor.js";
import {
  TRIAGE,
  formatFinding,
  formatLabels,
  formatTime,
  listFindingsBesideNormal,
  listFindingsWithLabel,
} from "./labels.js";
import { TIER_NAMES } from "./studies.js";

export const COLUMN_HEADINGS = ["Study", "Priority", "Received", "Patient", "Demur", "Reader"];

/** Updates in place, so that a refresh keeps the focus and the open editor. */
export class StudyRow {
  /** @type {?OutcomeEditor} */
  editor = null;
  #toggleButton = createButton("", () => (this.editor ? this.close() : this.#openAndFocus()), "button.plain");
  #draftMarker = element("span.marker", "Unsaved");
  #studyUid = element("div.minor.uid");
  #heading = element("th", this.#toggleButton, " ", this.#draftMarker, this.#studyUid);
  #summary = element("tr.line", this.#heading);
  node = element("tbody", this.#summary);

  /** @param {import("./studies.js").Study} study */
  constructor(study) {
    this.#toggleButton.ariaExpanded = "false";
    this.update(study);
    if (unsavedDrafts.has(study.key)) this.#open();
  }

  /** Shows the stored state of `study`. An open editor keeps the version from which it started. */
  update(study) {
    if (JSON.stringify(study) !== JSON.stringify(this.study)) {
      this.study = study;
      this.#renderSummary();
    }
    if (this.editor?.draft.state !== "saving") {
      const isStale = study.version > this.editor?.draft.study.version;
      this.editor?.setNotice(isStale && "Someone else has saved this study. If your labels differ, you will be asked.");
    }
  }

  renderDraft() {
    this.#draftMarker.hidden = !unsavedDrafts.has(this.study.key);
    this.editor?.render();
  }

  focus() {
    this.#toggleButton.focus();
  }

  /** Closes the editor. Its draft is kept. */
  close() {
    if (this.node.contains(document.activeElement)) this.focus();
    this.#summary.nextElementSibling?.remove();
    this.#toggleButton.ariaExpanded = "false";
    this.editor = null;
  }

  #open() {
    const draft = unsavedDrafts.get(this.study.key) ?? new Draft(this.study);
    this.editor = new OutcomeEditor(draft, () => this.close());
    if (!Object.keys(draft.study.findings).length) this.editor.setNotice("No served model takes this study's outcome.");
    const cell = Object.assign(element("td", this.editor.node), { colSpan: COLUMN_HEADINGS.length });
    this.node.append(element("tr", cell));
    this.#toggleButton.ariaExpanded = "true";
  }

  #openAndFocus() {
    this.#open();
    this.editor.focus();
  }

  #renderSummary() {
    const { study } = this;
    this.node.classList.toggle("unfinished", study.unreadFindings.length > 0);
    this.#toggleButton.textContent = study.name;
    this.#studyUid.textContent = study.accession && study.studyUid;
    while (this.#heading.nextSibling) this.#heading.nextSibling.remove();
    this.#summary.append(
      element("td", element(`span.demur.tier.${study.tier}`, TIER_NAMES[study.tier])),
      element("td.minor", formatTime(study.time)),
      element("td.minor", study.patient),
      labelledCell(element("div.demur", describeVerdicts(study.verdicts)), "Demur"),
      labelledCell(describeOutcome(study), "Reader"),
    );
    this.renderDraft();
  }
}

/** Returns the wrong answers and unflagged true cases, if any. Otherwise, what was ruled in and what was left open. */
function describeVerdicts(verdicts) {
  const errors = verdicts
    .filter((verdict) => verdict.wrong || verdict.unflagged)
    .map(({ finding, decision, truth, unflagged }) => {
      return `${formatFinding(finding)}: ${unflagged ? "present, but not flagged" : `said ${decision}, was ${truth}`}`;
    });
  if (errors.length) return [...new Set(errors)].map((text) => element("div.fault", text));
  const positives = verdicts.filter((verdict) => verdict.decision !== "abstain" && !verdict.rules_out);
  const specificPositives = positives.filter(({ finding }) => finding !== TRIAGE);
  const positiveNames = specificPositives.map(({ finding, decision }) => {
    return decision === "positive" ? finding : `${decision} ${finding}`;
  });
  if (positives.length && !positiveNames.length) positiveNames.push("an abnormality");
  const abstainedNames = verdicts
    .filter((verdict) => verdict.decision === "abstain" && !verdict.not_excluded)
    .map(({ finding }) => formatFinding(finding).toLowerCase());
  return [
    positiveNames.length && element("div", element("strong", `Found ${listed([...new Set(positiveNames)])}`)),
    abstainedNames.length && element("div.minor", `Left open: ${listed([...new Set(abstainedNames)])}`),
    !positiveNames.length && !abstainedNames.length && "Nothing flagged",
  ];
}

/** Returns what the reader found, or null if the study has no label. */
function describeOutcome({ labels, unreadFindings }) {
  if (!Object.keys(labels).length) return null;
  const absentCount = listFindingsWithLabel(labels, 0).length;
  const notableEntries = Object.entries(labels).filter(([finding, label]) => label !== 0 || finding === TRIAGE);
  const summary = formatLabels(Object.fromEntries(notableEntries));
  return element(
    "div",
    summary && element(listFindingsBesideNormal(labels).length ? "div.fault" : "div", summary),
    absentCount && element("span.minor", `${absentCount} absent. `),
    unreadFindings.length && element("span.marker", `Partly read: ${unreadFindings.length} to go`),
  );
}
