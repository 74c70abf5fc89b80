// The bar that shows unsaved work in every view, so that a failed save cannot pass unseen.

import { counted, element } from "../elements.js";
import { createAlert, createButton, setChildren } from "./controls.js";
import { unsavedDrafts } from "./drafts.js";

const PROBLEM_STATES = ["failed", "conflict", "queried"];

/**
 * Renders the bar into `node`, and hides it if nothing is unsaved.
 * @param {HTMLElement} node
 * @param {string} sheetMessage What the sheet upload still needs, or empty.
 * @param {(viewName: string) => void} showView
 */
export function renderBanner(node, sheetMessage, showView) {
  const problemNames = [...unsavedDrafts.values()]
    .filter((draft) => PROBLEM_STATES.includes(draft.state))
    .map((draft) => draft.study.name);
  const draftsMessage = problemNames.length
    ? createAlert(`Not saved: ${problemNames.join(", ")}.`)
    : element("p", `Unsaved entries in ${counted(unsavedDrafts.size, "study", "studies")}.`);
  const draftsButton = createButton("Show unsaved", () => showView("unsaved"));
  const sheetButton = createButton("Show sheet", () => showView("sheet"));
  setChildren(
    node,
    unsavedDrafts.size && element("div", draftsMessage, draftsButton),
    sheetMessage && element("div", element("p.fault", sheetMessage), sheetButton),
  );
  node.hidden = !node.hasChildNodes();
}
