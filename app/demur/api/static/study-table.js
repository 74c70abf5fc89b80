/** @file The sortable, filterable table of several results and of the files that were not read. */

import { abstention, badge, createButton, element, labelledCell, table, words } from "./elements.js";
import { renderPriority, renderStudyCard } from "./study.js";

/**
 * @typedef {import("./study.js").Study} Study
 * @typedef {{node: HTMLElement, sortKeys: string[], study?: Study}} Row A skipped file has no `study`.
 */

const COLUMNS = ["Study", "Accession", "Date", "Attention", "Found", "Needs a reader"];
const DEFAULT_SORT_COLUMN = COLUMNS.indexOf("Attention");
/** @type {Record<string, (row: Row) => unknown>} */
const STATUS_FILTERS = {
  All: () => true,
  Urgent: ({ study }) => study?.result.priority === "urgent",
  "Something found": ({ study }) => study?.positives,
  "Needs a reader": ({ study }) => study?.abstentions,
  Incomplete: ({ study }) => study && !study.result.complete,
  "Not read": ({ study }) => !study,
};
const collator = new Intl.Collator("en", { numeric: true });

/**
 * @param {Study[]} studies
 * @param {import("./prediction.js").SkippedFile[]} skipped
 * @param {HTMLElement} downloadButton
 */
export function renderStudyTable(studies, skipped, downloadButton) {
  const rows = [...studies.map(createStudyRow), ...skipped.map(createSkippedRow)];
  const sortButtons = COLUMNS.map((name, column) => createButton(name, () => sortRows(column), ".plain"));
  const container = table(sortButtons, []);

  /** Sorts by `column`, or reverses its order. Empty cells go last in either direction. */
  function sortRows(column) {
    const heading = sortButtons[column].parentNode;
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const button of sortButtons) button.parentNode.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const compareKeys = (first, second) => !first - !second || sign * collator.compare(first, second);
    const sortedRows = rows.toSorted((first, second) => compareKeys(first.sortKeys[column], second.sortKeys[column]));
    container.firstChild.append(...sortedRows.map((row) => row.node));
  }

  sortRows(DEFAULT_SORT_COLUMN);
  const { controls, emptyNote } = createFilters(rows);
  return element("section.card.studies.batch", element("div.toolbar", controls, downloadButton), container, emptyNote);
}

/**
 * Creates the status buttons and the finding menu. A row is shown if it passes both.
 * @param {Row[]} rows
 */
function createFilters(rows) {
  let statusFilter = STATUS_FILTERS.All;
  const statusButtons = Object.entries(STATUS_FILTERS)
    .filter(([, filter]) => rows.some(filter))
    .map(([name, filter]) =>
      createButton(`${name} (${rows.filter(filter).length})`, (selectedButton) => {
        for (const button of statusButtons) button.ariaPressed = String(button === selectedButton);
        statusFilter = filter;
        applyFilters();
      }),
    );
  const findingMenu = createFindingMenu(rows);
  findingMenu.addEventListener("change", applyFilters);
  const emptyNote = element("p.minor.legend", "No study passes both filters.");

  function applyFilters() {
    for (const row of rows) {
      row.node.hidden = !statusFilter(row) || (findingMenu.value !== "" && !listFindingKeys(row).includes(findingMenu.value));
    }
    emptyNote.hidden = rows.some((row) => !row.node.hidden);
  }

  statusButtons[0].click();
  return { controls: [statusButtons, findingMenu], emptyNote };
}

/**
 * Creates a menu of every finding and decision that occurs in `rows`, with its count.
 * @param {Row[]} rows
 */
function createFindingMenu(rows) {
  const occurrences = Map.groupBy(rows.flatMap(listFindingKeys).sort(collator.compare), (key) => key);
  const options = [...occurrences].map(([key, { length }]) => new Option(`${key} (${length})`, key));
  return Object.assign(element("select", new Option("Any finding", ""), options), { ariaLabel: "Filter by finding" });
}

/**
 * @param {Row} row
 * @returns {string[]} For example "Edema: positive".
 */
function listFindingKeys({ study }) {
  return (study?.verdicts ?? []).map(({ finding, decision, isNotExcluded }) => {
    const label = isNotExcluded ? "not excluded" : decision === "abstain" ? "needs a reader" : decision;
    return `${words(finding)}: ${label}`.replaceAll("_", " ");
  });
}

/**
 * Creates the row of `study`. Its card is rendered, and its image requested, only when the row is expanded.
 * @param {Study} study
 * @returns {Row}
 */
function createStudyRow(study) {
  const { result, positives, abstentions, sharedAbstention } = study;
  const toggleButton = createButton(study.name, toggleCard, ".plain");
  toggleButton.ariaExpanded = "false";

  function toggleCard() {
    const shouldExpand = toggleButton.ariaExpanded === "false";
    toggleButton.ariaExpanded = String(shouldExpand);
    if (shouldExpand) node.append(element("tr", createWideCell(renderStudyCard(study), COLUMNS.length)));
    else node.lastChild.remove();
  }

  const attention = [
    result.priority === "urgent" ? renderPriority("urgent") : badge(positives ? "found" : abstentions ? "abstain" : "normal"),
    !result.complete && element("p.minor", "Incomplete"),
  ];
  const abstentionText = abstentions && [words(abstentions), sharedAbstention && abstention(sharedAbstention)];
  const contents = [result.accession, result.study_date, attention, positives && words(positives), abstentionText];
  const cells = contents.map((content, index) => labelledCell(content, COLUMNS[index + 1]));
  const node = element("tbody", element("tr.line", Object.assign(element("th", toggleButton), { scope: "row" }), cells));
  const attentionRank = [result.priority === "urgent", positives, !result.complete, abstentions, true].findIndex(Boolean);
  const sortKeys = [study.name, result.accession, result.study_date, String(attentionRank), positives, abstentions];
  return { node, sortKeys, study };
}

/**
 * @param {import("./prediction.js").SkippedFile} skippedFile
 * @returns {Row}
 */
function createSkippedRow({ file, detail }) {
  const heading = Object.assign(element("th.file", file), { scope: "row" });
  const cause = createWideCell(element("p.cause", element("strong", "Not read. "), detail), COLUMNS.length - 1);
  return { node: element("tbody", element("tr.line.unread", heading, cause)), sortKeys: [file] };
}

/**
 * @param {Node} content
 * @param {number} colSpan
 */
function createWideCell(content, colSpan) {
  return Object.assign(element("td", content), { colSpan });
}
