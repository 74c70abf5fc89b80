// The labels that a reader can give a finding, and their text.

import { words } from "../elements.js";

/** @typedef {number | string | null} Label 1, 0, -1 for unsure, a grade, or null for not assessed. */
/** @typedef {Record<string, Label>} Labels By finding. */
/** @typedef {Record<string, string[]>} FindingGrades From normal to worst; empty for a binary finding. */

export const TRIAGE = "triage";
const UNSURE = -1;

/**
 * Returns the labels of `finding`, each with its text and its keyboard shortcuts.
 * @returns {{label: Label, text: string, keys: string}[]}
 */
export function listChoices(finding, grades) {
  const definiteChoices = grades.length
    ? grades.map((grade, index) => ({ label: grade, text: formatLabel(finding, grade), keys: `${index + 1}` }))
    : [
        { label: 1, text: formatLabel(finding, 1), keys: "y1" },
        { label: 0, text: formatLabel(finding, 0), keys: "n0" },
      ];
  return [
    ...definiteChoices,
    { label: UNSURE, text: formatLabel(finding, UNSURE), keys: "?u" },
    { label: null, text: formatLabel(finding, null), keys: "-" },
  ];
}

export function formatFinding(finding) {
  return finding === TRIAGE ? "The whole study" : words(finding);
}

export function formatLabel(finding, label) {
  if (typeof label === "string") return words(label);
  if (label === null) return "Not assessed";
  if (label === UNSURE) return "Unsure";
  return (finding === TRIAGE ? ["Normal", "Abnormal"] : ["Absent", "Present"])[label];
}

/** Returns text such as "Edema: absent; Mass: unsure". */
export function formatLabels(labels) {
  return Object.entries(labels)
    .map(([finding, label]) => `${formatFinding(finding)}: ${formatLabel(finding, label).toLowerCase()}`)
    .join("; ");
}

/** Returns when a reading was stored, from what source, and with which API key. */
export function formatOrigin({ time, key, source }) {
  return [formatTime(time), source === "sheet" && "from a sheet", key && `key ${key}`].filter(Boolean).join(", ");
}

export function formatTime(time) {
  return new Date(time).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

/** Returns the findings, other than triage, whose label is `label`. */
export function listFindingsWithLabel(labels, label) {
  return Object.keys(labels).filter((finding) => finding !== TRIAGE && labels[finding] === label);
}

/** Returns the findings that are present although the whole study is labelled normal. */
export function listFindingsBesideNormal(labels) {
  return labels[TRIAGE] === 0 ? listFindingsWithLabel(labels, 1) : [];
}

/** Returns the entries of `labels` that differ from `storedLabels`. A withdrawn label is null. */
export function diffLabels(storedLabels, labels) {
  const entries = Object.keys({ ...storedLabels, ...labels }).map((finding) => [finding, labels[finding] ?? null]);
  return Object.fromEntries(entries.filter(([finding, label]) => label !== (storedLabels[finding] ?? null)));
}

/**
 * Returns `labels` with every unassessed finding absent. An unassessed triage becomes abnormal if a finding is
 * present, and never normal: the study may show something that the form does not list.
 * @param {Labels} labels
 * @param {FindingGrades} findings
 */
export function markOthersAbsent(labels, findings) {
  const completed = { ...labels };
  for (const [finding, grades] of Object.entries(findings)) {
    if (finding !== TRIAGE) completed[finding] ??= grades[0] ?? 0;
    else if (listFindingsWithLabel(labels, 1).length) completed[finding] ??= 1;
  }
  return completed;
}
