// Shows both readings of each conflicting label, and asks which one to keep.

import { element } from "../elements.js";
import { createAlert, createButton, createRadio, createRadioGroup } from "./controls.js";
import { formatLabel, formatOrigin } from "./labels.js";

/**
 * Returns a form with no choice preselected.
 * @param {object[]} conflicts As POST /outcomes lists them.
 * @param {object} options
 * @param {string} options.question
 * @param {string} options.sentName What to call the reading that was sent.
 * @param {(conflict: object) => string} options.getTitle
 * @param {(overwritten: object[]) => unknown} options.onResolved Gets the conflicts where the sent label was chosen.
 */
export function buildConflictForm(conflicts, { question, sentName, getTitle, onResolved }) {
  const rows = conflicts.map((conflict, index) => {
    const { finding, current, sent } = conflict;
    const storedRadio = Object.assign(createRadio(`conflict-${index}`), { required: true });
    const sentRadio = createRadio(`conflict-${index}`);
    const origin = element("span.minor", ` (${formatOrigin(current)})`);
    const node = createRadioGroup(
      "div.conflict",
      getTitle(conflict),
      element("label", storedRadio, element("span", `Stored: ${formatLabel(finding, current.label)}`, origin)),
      element("label", sentRadio, `${sentName}: ${formatLabel(finding, sent)}`),
    );
    return { conflict, storedRadio, sentRadio, node };
  });
  const selectAll = (radioName) => () => rows.forEach((row) => (row[radioName].checked = true));
  const form = element(
    "form.question",
    createAlert(question),
    rows.map((row) => row.node),
    element(
      "div.toolbar",
      element("button.primary", "Save choices"),
      rows.length > 1 && createButton("Select all stored", selectAll("storedRadio")),
      rows.length > 1 && createButton(`Select all ${sentName.toLowerCase()}`, selectAll("sentRadio")),
    ),
  );
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    onResolved(rows.filter((row) => row.sentRadio.checked).map((row) => row.conflict));
  });
  return form;
}
