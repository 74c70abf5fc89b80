// A list of studies that refreshes in place.

import { counted, element, table } from "../elements.js";
import { createButton } from "./controls.js";
import { unsavedDrafts } from "./drafts.js";
import { fetchRecords } from "./requests.js";
import { COLUMN_HEADINGS, StudyRow } from "./row.js";
import { groupStudies, hasIdentifier } from "./studies.js";

const PAGE_SIZE = 50;
const FOCUS_STEPS = { ArrowDown: 1, j: 1, ArrowUp: -1, k: -1 };

/** The view of the records that match a query, or of the unsaved drafts. */
export class StudyList {
  #options;
  /** @type {Map<string, StudyRow>} By study key. */
  #rows = new Map();
  #recordCount = PAGE_SIZE;
  #requestNumber = 0;
  #scroller = table(COLUMN_HEADINGS, []);
  #note = element("p.minor");
  #moreButton = createButton("Show more", () => this.#showMore());

  /**
   * @param {object} options
   * @param {?object} options.query The query of GET /records, or null to list the unsaved drafts.
   * @param {string} options.emptyText
   * @param {Record<string, import("./labels.js").FindingGrades>} options.modelFindings
   * @param {() => Promise<void>} options.onRefreshNeeded
   */
  constructor(options) {
    this.#options = options;
    const blindingNote = element("p.minor.blinding-note", "Partly read studies are hidden here, with Demur's answers.");
    this.node = element(
      "section.card.studies.worklist",
      this.#scroller,
      blindingNote,
      element("div.toolbar", this.#note, this.#moreButton),
    );
    this.node.classList.toggle("wrong-answers", options.query?.status === "wrong");
    this.#scroller.addEventListener("keydown", (event) => this.#moveFocus(event));
  }

  async refresh() {
    const { query, modelFindings, emptyText } = this.#options;
    const requestNumber = ++this.#requestNumber;
    const { records, hasMore } = query ? await fetchRecords(query, this.#recordCount) : { records: [], hasMore: false };
    if (requestNumber !== this.#requestNumber) return;
    const draftStudies = [...unsavedDrafts.values()].map((draft) => draft.study);
    this.#updateRows(query ? groupStudies(records, modelFindings) : draftStudies);
    this.#moreButton.hidden = !hasMore;
    this.#scroller.hidden = !this.#rows.size;
    const unnamedCount = records.filter((record) => !hasIdentifier(record)).length;
    this.#note.textContent = [
      this.#rows.size || hasMore ? "" : emptyText,
      unnamedCount ? `Not listed, with no accession number or study UID: ${counted(unnamedCount, "result")}.` : "",
    ].join(" ");
  }

  focus() {
    this.#listToggleButtons()[0]?.focus({ preventScroll: true });
  }

  /** @param {import("./drafts.js").Draft} draft */
  renderDraft(draft) {
    this.#rows.get(draft.study.key)?.renderDraft();
  }

  /** Closes the editor of a fully saved draft. The focus moves on if the study is about to leave the worklist. */
  closeDraft(draft) {
    const row = this.#rows.get(draft.study.key);
    if (!row) return;
    const hadFocus = row.node.contains(document.activeElement);
    const isFinished = draft.study.verdicts.every(({ finding }) => (draft.labels[finding] ?? null) !== null);
    row.close();
    // Until the refresh, a reopened editor must start from the saved labels.
    row.update(draft.study);
    if (hadFocus && isFinished && this.#options.query?.status === "unfinished") this.#focusNeighbour(row);
  }

  /** Reconciles the rows with `studies`. A row with an open editor is neither removed nor moved on the screen. */
  #updateRows(studies) {
    const anchor =
      this.#scroller.querySelector("tbody:focus-within .outcome") ?? this.#scroller.querySelector(".outcome");
    const anchorTop = anchor?.getBoundingClientRect().top;
    const keys = new Set(studies.map((study) => study.key));
    for (const [key, row] of this.#rows) {
      if (!keys.has(key)) this.#removeRow(row);
    }
    let previousNode = this.#scroller.querySelector("thead");
    for (const study of studies) {
      if (!this.#rows.has(study.key)) this.#rows.set(study.key, new StudyRow(study));
      const row = this.#rows.get(study.key);
      row.update(study);
      while (previousNode.nextElementSibling?.classList.contains("unlisted")) {
        if (previousNode.nextElementSibling === row.node) break;
        previousNode = previousNode.nextElementSibling;
      }
      row.node.classList.remove("unlisted");
      // Moving a node drops its focus, so only a node that is out of order is moved.
      if (previousNode.nextElementSibling !== row.node && !row.node.contains(anchor)) previousNode.after(row.node);
      previousNode = row.node;
    }
    if (anchor) scrollBy(0, anchor.getBoundingClientRect().top - anchorTop);
  }

  #removeRow(row) {
    if (row.editor) {
      row.node.classList.add("unlisted");
      if (this.#options.query)
        row.editor.setNotice("This study has left the list. If someone else's labels differ, you will be asked.");
      return;
    }
    if (row.node.contains(document.activeElement)) this.#focusNeighbour(row);
    row.node.remove();
    this.#rows.delete(row.study.key);
  }

  #focusNeighbour({ node }) {
    (node.nextElementSibling ?? node.previousElementSibling).querySelector(".line button")?.focus();
  }

  async #showMore() {
    const previousCount = this.#listToggleButtons().length;
    this.#recordCount += PAGE_SIZE;
    await this.#options.onRefreshNeeded();
    this.#listToggleButtons()[previousCount]?.focus();
  }

  #listToggleButtons() {
    return [...this.#scroller.querySelectorAll(".line button")].filter((button) => button.checkVisibility());
  }

  #moveFocus(event) {
    const step = FOCUS_STEPS[event.key];
    if (!step || !event.target.matches(".line button")) return;
    const buttons = this.#listToggleButtons();
    buttons[buttons.indexOf(event.target) + step]?.focus();
    event.preventDefault();
  }
}
