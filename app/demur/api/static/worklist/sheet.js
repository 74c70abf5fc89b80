// The view that uploads an audit sheet. A label that contradicts a stored one is held back until the user chooses.

import { counted, element, listed } from "../elements.js";
import { buildConflictForm } from "./conflicts.js";
import { createAlert, setChildren } from "./controls.js";
import { formatFinding } from "./labels.js";
import { requestJson } from "./requests.js";

const BLANK_POLICIES = { "": "an error", negative: "absent", uncertain: "unsure", ignore: "not assessed" };

/** One instance lasts as long as the page, so that its result and its open conflicts survive a change of view. */
export class SheetView {
  /** What the user still has to deal with, or empty. */
  pendingMessage = "";
  #onChange;
  #fileInput = Object.assign(element("input"), { type: "file", accept: ".csv,.tsv,.txt,.xlsx", required: true });
  #blankSelect = element(
    "select",
    Object.entries(BLANK_POLICIES).map(([value, text]) => new Option(text, value)),
  );
  #result = element("div.sheet-result");
  #normalWithFindings = [];
  #normalWarning = element("div.sheet-result");
  #questions = element("div");
  #errorAlert = createAlert();

  /** @param {() => void} onChange Called after each request. */
  constructor(onChange) {
    this.#onChange = onChange;
    const form = element(
      "form.toolbar",
      element("label", "Sheet (CSV or xlsx) ", this.#fileInput),
      element("label", "An empty cell is ", this.#blankSelect),
      element("button.primary", "Upload"),
    );
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#runExclusively(() => this.#upload(this.#fileInput.files[0]));
    });
    const sections = [this.#errorAlert, this.#result, this.#normalWarning, this.#questions];
    this.node = element("section.card.sheet", form, sections);
  }

  async #runExclusively(action) {
    if (this.node.ariaBusy) return;
    this.node.ariaBusy = "true";
    this.#errorAlert.textContent = "";
    try {
      await action();
    } catch (error) {
      const cause = error.message.replace(/with \?blank=[\w|]+/, "under \u201cAn empty cell is\u201d");
      this.#errorAlert.textContent = `Not saved. ${cause}`;
      this.pendingMessage = "The sheet was not saved.";
    }
    this.node.ariaBusy = null;
    this.#onChange();
  }

  async #upload(file) {
    const blank = this.#blankSelect.value;
    this.#askConflicts([]);
    setChildren(this.#result);
    this.#showNormalWithFindings([]);
    // A browser cannot read a file that changed after it was chosen.
    const content = await file.arrayBuffer().catch(() => {
      throw new Error("The file has changed or moved. Choose it again.");
    });
    const query = { on_conflict: "keep", ...(blank && { blank }) };
    const response = await requestJson("outcomes", { query, body: new Blob([content]) });
    setChildren(this.#result, describeUpload(file.name, response));
    this.#showNormalWithFindings(response.normal_with_findings);
    this.#askConflicts(response.conflicts);
  }

  #askConflicts(
    conflicts,
    question = "These labels differ from stored ones, and are not saved yet. Which reading stands?",
  ) {
    this.pendingMessage = conflicts.length ? `The sheet has ${counted(conflicts.length, "conflict")} to resolve.` : "";
    const options = {
      question,
      sentName: "From the sheet",
      getTitle: (conflict) => `${formatRow(conflict)}, ${formatFinding(conflict.finding).toLowerCase()}`,
      onResolved: (overwritten) => this.#runExclusively(() => this.#overwrite(overwritten)),
    };
    setChildren(this.#questions, conflicts.length && buildConflictForm(conflicts, options));
  }

  async #overwrite(conflicts) {
    const groups = [...Map.groupBy(conflicts, formatRow).values()];
    let response;
    try {
      if (groups.length) response = await requestJson("outcomes", { body: groups.map(buildEntry) });
    } catch (error) {
      if (!error.problem?.conflicts) throw error;
      // In the response, `row` is the position in the request.
      const updatedConflicts = groups.flatMap((group, index) =>
        group.map((conflict) => {
          const newer = error.problem.conflicts.find(
            ({ row, finding }) => row === index + 1 && finding === conflict.finding,
          );
          return newer ? { ...conflict, current: newer.current, version: newer.version } : conflict;
        }),
      );
      return this.#askConflicts(updatedConflicts, "Not saved yet: someone has changed these meanwhile. Choose again.");
    }
    this.#askConflicts([]);
    this.#result.append(element("p", `Choices saved: ${counted(conflicts.length, "label")} replaced.`));
    const changedRows = new Set(conflicts.map(formatRow));
    this.#showNormalWithFindings([
      ...this.#normalWithFindings.filter((row) => !changedRows.has(formatRow(row))),
      ...(response?.normal_with_findings ?? []).map(({ row, findings }) => ({ ...groups[row - 1][0], findings })),
    ]);
  }

  /** @param {object[]} rows As POST /outcomes lists them in `normal_with_findings`. */
  #showNormalWithFindings(rows) {
    this.#normalWithFindings = rows;
    const warning = "These studies are stored as normal, with a finding present. Search for each to correct it.";
    const items = rows.map((row) => element("li", `${formatRow(row)}, ${listed(row.findings)}`));
    setChildren(this.#normalWarning, rows.length && [element("p.warning", warning), element("ul.unmatched", items)]);
  }
}

/** Returns the entry of POST /outcomes that overwrites `conflicts`, which are all of one study. */
function buildEntry(conflicts) {
  const labels = Object.fromEntries(conflicts.map(({ finding, sent }) => [finding, sent]));
  const [{ record_id, accession, study_uid }] = conflicts;
  const version = Math.max(...conflicts.map((conflict) => conflict.version));
  return record_id ? { record_id, version, labels } : { accession, study_uid, labels };
}

function describeUpload(filename, response) {
  const { unmatched_rows: unmatchedRows, ignored_columns: columns, ignored_worksheets: worksheets } = response;
  return [
    element(
      "h3",
      `${filename}: ${counted(response.stored, "study", "studies")} stored, ${response.unchanged} unchanged`,
    ),
    response.hidden_rows && element("p", `Hidden rows that were read: ${response.hidden_rows}.`),
    columns.length && element("p", `Columns that were not read: ${columns.join(", ")}.`),
    worksheets?.length && element("p", `Worksheets that were not read: ${worksheets.join(", ")}.`),
    unmatchedRows.length && [
      element(
        "p.warning",
        `No record fits ${counted(unmatchedRows.length, "row")}. The labels apply if the study arrives later.`,
      ),
      element(
        "ul.unmatched",
        unmatchedRows.map((row) => element("li", formatRow(row))),
      ),
    ],
  ];
}

function formatRow({ row, worksheet, accession, study_uid }) {
  return `${worksheet ? `${worksheet}, row` : "Row"} ${row}: ${accession ?? study_uid}`;
}
