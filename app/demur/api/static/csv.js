/** @file Saves the results as the rows of `Accept: text/csv`. Requesting those would read every file again. */

const COLUMNS = [
  "files", "finding", "decision", "probability", "uncertainty", "reason", "detail", "study_uid", "model_version",
  "accession", "study_date", "instance_uid", "view", "complete", "priority", "impression", "not_excluded", "side",
  "zone", "cardiothoracic_ratio",
];

/**
 * @param {import("./study.js").Study[]} studies
 * @param {import("./prediction.js").SkippedFile[]} skipped
 */
export function downloadCsv(studies, skipped) {
  const rows = [
    ...studies.flatMap(listStudyRows),
    ...skipped.map(({ file, code, detail }) => ({ files: file, decision: "skipped", reason: code, detail, not_excluded: false })),
  ];
  const lines = [COLUMNS, ...rows.map((row) => COLUMNS.map((column) => escapeCell(row[column] ?? "")))];
  // Without the byte order mark, Excel decodes the file in the system's code page.
  const blob = new Blob(["\ufeff", ...lines.map((cells) => `${cells.join(",")}\n`)], { type: "text/csv" });
  const href = URL.createObjectURL(blob);
  Object.assign(document.createElement("a"), { href, download: "demur-results.csv" }).click();
  URL.revokeObjectURL(href);
}

/** @param {import("./study.js").Study} study */
function listStudyRows({ result, verdicts }) {
  const resultFields = {
    ...result,
    files: result.files.join("; "),
    model_version: result.model.version,
    cardiothoracic_ratio: result.measurements?.cardiothoracic_ratio?.value,
  };
  return verdicts.map((verdict) => ({ ...resultFields, ...verdict, ...verdict.location, not_excluded: Boolean(verdict.isNotExcluded) }));
}

/**
 * Quotes `value` if necessary. Text that a spreadsheet would evaluate as a formula gets a leading apostrophe.
 * @param {string | number | boolean} value
 */
function escapeCell(value) {
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "string") return value;
  const text = /^\s*[=+\-@]/.test(value) ? `'${value}` : value;
  return /[",\r\n]/.test(text) ? `"${text.replaceAll('"', '""')}"` : text;
}
