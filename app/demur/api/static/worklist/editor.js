// The form in which a reader labels one study. It never starts from Demur's answers.

import { badge, element, listed } from "../elements.js";
import { buildConflictForm } from "./conflicts.js";
import { createAlert, createButton, createRadio, createRadioGroup, setChildren } from "./controls.js";
import * as labels from "./labels.js";

const SHORTCUTS = {
  Y: "present",
  N: "absent",
  "1\u20139": "a grade",
  "?": "unsure",
  "-": "not assessed",
  R: "others absent",
  Enter: "save",
  Esc: "close",
};

/** A view of a `Draft`. It holds no label itself. */
export class OutcomeEditor {
  #rows;
  #onClose;
  #feedback = element("div.feedback");
  #notice = element("div");
  #history = element("ul.history.minor");
  #renderedState = null;
  #discardButton = createButton("Discard", () => this.#discard());

  /**
   * @param {import("./drafts.js").Draft} draft
   * @param {() => void} onClose
   */
  constructor(draft, onClose) {
    this.draft = draft;
    this.#onClose = onClose;
    this.#rows = Object.entries(draft.study.findings).map(([finding, grades]) => this.#buildRow(finding, grades));
    const shortcuts = Object.entries(SHORTCUTS).map(([key, meaning]) => [element("kbd", key), ` ${meaning}\u2003`]);
    const form = element(
      "form",
      element(
        "div.toolbar",
        createButton("Normal study: save", () => this.#saveAsNormal()),
      ),
      this.#rows.map((row) => row.node),
      element(
        "div.toolbar.actions",
        element("button.primary", "Save"),
        createButton("Others absent", () => this.#markOthersAbsent()),
        this.#discardButton,
        element("span.minor.shortcuts", shortcuts),
      ),
    );
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#save();
    });
    form.addEventListener("keydown", (event) => this.#handleKey(event));
    this.node = element("div.outcome", form, this.#feedback, this.#notice, this.#history);
    this.render();
  }

  focus() {
    this.#focusRow(0);
  }

  /** Shows `text` under the form, or nothing if it is empty. */
  setNotice(text) {
    setChildren(this.#notice, text && element("p.warning", text));
  }

  render() {
    const { draft } = this;
    for (const { finding, choices } of this.#rows) {
      for (const { label, radio } of choices) radio.checked = label === (draft.labels[finding] ?? null);
    }
    const changes = draft.study.history.map(
      (change) => `${labels.formatOrigin(change)}. ${labels.formatLabels(change.labels)}`,
    );
    setChildren(
      this.#history,
      changes.map((text) => element("li", text)),
    );
    this.#discardButton.disabled = draft.state === "saving";
    if (draft.state === this.#renderedState && draft.state !== "editing") return;
    this.#renderedState = draft.state;
    if (this.#feedback.contains(document.activeElement)) this.#focusRow(this.#rows.length - 1);
    setChildren(this.#feedback, this.#buildFeedback());
    if (this.node?.contains(document.activeElement) && this.#feedback.querySelector("[role=alert]")) {
      this.#feedback.scrollIntoView({ block: "nearest" });
    }
  }

  #buildRow(finding, grades) {
    const choices = labels.listChoices(finding, grades).map((choice) => ({ ...choice, radio: createRadio(finding) }));
    for (const { label, radio } of choices)
      radio.addEventListener("change", () => this.draft.edit({ [finding]: label }));
    const verdicts = this.draft.study.verdicts.filter((verdict) => verdict.finding === finding);
    const decisions = new Set(verdicts.map((verdict) => (verdict.not_excluded ? null : verdict.decision)));
    const badges = [...decisions].map((decision) =>
      decision ? badge(decision) : element("span.minor", "Not excluded"),
    );
    const node = createRadioGroup(
      "div.finding",
      labels.formatFinding(finding),
      element(
        "span.choices",
        choices.map(({ radio, text }) => element("label", radio, text)),
      ),
      element("span.demur", badges),
    );
    return { finding, choices, node };
  }

  #buildFeedback() {
    const { draft } = this;
    switch (draft.state) {
      case "saving":
        return element("p.minor", "Saving\u2026");
      case "failed":
        return createAlert(`Not saved. ${draft.errorMessage}`);
      case "queried":
        return this.#buildNormalQuery();
      case "conflict":
        return buildConflictForm(draft.conflicts, {
          question: "Not saved yet. Someone else has labelled this study differently. Which reading stands?",
          sentName: "Mine",
          getTitle: ({ finding }) => labels.formatFinding(finding),
          onResolved: (overwritten) => draft.resolveConflicts(overwritten),
        });
      default:
        return null;
    }
  }

  #buildNormalQuery() {
    const presentFindings = listed(labels.listFindingsBesideNormal(this.draft.labels));
    const saveAsAbnormal = () => {
      this.draft.edit({ [labels.TRIAGE]: 1 });
      this.draft.save();
    };
    return element(
      "div.question",
      createAlert(`Not saved yet. The whole study is marked normal, but these are marked present: ${presentFindings}.`),
      element(
        "div.toolbar",
        createButton("Save as abnormal", saveAsAbnormal, "button.primary"),
        createButton("Save as entered", () => this.draft.save()),
      ),
    );
  }

  #save() {
    if (this.draft.hasChanges) this.draft.validateAndSave();
    else if (this.draft.state !== "saving") setChildren(this.#feedback, createAlert("Nothing new has been entered."));
  }

  #markOthersAbsent() {
    this.draft.edit(labels.markOthersAbsent(this.draft.labels, this.draft.study.findings));
  }

  #saveAsNormal() {
    this.#markOthersAbsent();
    for (const [finding, grades] of Object.entries(this.draft.study.findings)) {
      if (finding === labels.TRIAGE || grades.length) this.draft.edit({ [finding]: grades[0] ?? 0 });
    }
    this.#save();
  }

  #discard() {
    this.draft.discard();
    this.#onClose();
  }

  #focusRow(index) {
    this.#rows[index]?.node.querySelector("input:checked")?.focus();
  }

  #handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const key = event.key.toLowerCase();
    if (key === "escape") return this.#onClose();
    const action = this.#findKeyAction(
      key,
      this.#rows.findIndex((row) => row.node.contains(event.target)),
    );
    if (!action) return;
    event.preventDefault();
    // A held key must not label or save a study.
    if (!event.repeat || key.startsWith("arrow")) action();
  }

  /** Returns the function that `key` runs in the row at `index`, if there is one. */
  #findKeyAction(key, index) {
    const row = this.#rows[index];
    const choice = key.length === 1 && row?.choices.find(({ keys }) => keys.includes(key));
    if (choice) {
      return () => {
        this.draft.edit({ [row.finding]: choice.label });
        this.#focusRow(Math.min(index + 1, this.#rows.length - 1));
      };
    }
    const actions = {
      arrowdown: () => this.#focusRow(index + 1),
      arrowup: () => this.#focusRow(index - 1),
      enter: () => this.#save(),
      r: () => {
        this.#markOthersAbsent();
        this.#focusRow(this.#rows.length - 1);
      },
    };
    return row && actions[key];
  }
}
