// A reader's unsaved labels. They live outside the DOM and in sessionStorage, so they survive a change of view, a
// refresh of the list and a reload of the page.

import { diffLabels, listFindingsBesideNormal } from "./labels.js";
import { fetchRecords, requestJson } from "./requests.js";

const STORAGE_KEY = "demur-drafts";
const MAX_STUDY_RECORDS = 50;

/** Dispatches "change" and "saved", each with the draft as `detail`. */
export const draftEvents = new EventTarget();
/** @type {Map<string, Draft>} The drafts that have something to save, by study key. */
export const unsavedDrafts = new Map();

/** The labels of one study as a reader is editing them. */
export class Draft {
  /** @type {"editing" | "queried" | "saving" | "conflict" | "failed"} */
  state = "editing";
  /** After a save, the present findings of a study that is stored as normal, including those of other readers. */
  findingsContradictingNormal = [];
  errorMessage = "";
  conflicts = [];
  /** The version at which the reader resolved the conflicts. It is valid only until the next edit. */
  #resolvedVersion = null;

  /**
   * @param {import("./studies.js").Study} study As the reader saw it. A refresh must not replace it, because the
   *   service detects a conflict by its version.
   * @param {import("./labels.js").Labels} labels
   */
  constructor(study, labels = study.labels) {
    this.study = study;
    this.labels = labels;
  }

  get changes() {
    return diffLabels(this.study.labels, this.labels);
  }

  get hasChanges() {
    return Object.keys(this.changes).length > 0;
  }

  /** Merges `labels` into the draft. This cancels any open question, which the next save asks again. */
  edit(labels) {
    this.labels = { ...this.labels, ...labels };
    this.#resolvedVersion = null;
    this.#setState(["saving", "failed"].includes(this.state) ? this.state : "editing");
  }

  discard() {
    this.labels = this.study.labels;
    this.#setState("editing");
  }

  /** Saves the changes, unless the study is labelled normal beside a present finding: then the state is "queried". */
  async validateAndSave() {
    if (this.state === "saving") return;
    if (listFindingsBesideNormal(this.labels).length) this.#setState("queried");
    else await this.save();
  }

  /** Sends only the changed labels, so that another reader's labels for the other findings remain. */
  async save() {
    const { changes, labels: sentLabels, study } = this;
    const entry = { record_id: study.recordId, version: this.#resolvedVersion ?? study.version, labels: changes };
    const isEdited = () => this.labels !== sentLabels;
    this.#setState("saving");
    let response;
    try {
      if (this.hasChanges) response = await requestJson("outcomes", { body: [entry] });
    } catch (error) {
      return this.#handleFailure(error, isEdited());
    }
    this.study = { ...study, labels: sentLabels };
    this.findingsContradictingNormal = response?.normal_with_findings[0]?.findings ?? [];
    await this.#updateVersion();
    this.#setState("editing");
    draftEvents.dispatchEvent(new CustomEvent("saved", { detail: this }));
  }

  /** Saves again. `overwritten` are those of `conflicts` where the reader's label replaces the stored one. */
  async resolveConflicts(overwritten) {
    for (const conflict of this.conflicts) {
      const storedLabel = { [conflict.finding]: conflict.current.label };
      this.study = { ...this.study, labels: { ...this.study.labels, ...storedLabel } };
      if (!overwritten.includes(conflict)) this.labels = { ...this.labels, ...storedLabel };
      this.#resolvedVersion = conflict.version;
    }
    await this.validateAndSave();
  }

  #handleFailure({ message, problem }, wasEdited) {
    this.conflicts = problem?.conflicts ?? [];
    if (!this.conflicts.length) {
      this.errorMessage = problem?.code === "not_found" ? "The study has been deleted." : message;
    } else if (wasEdited) {
      this.errorMessage = "Someone else has saved this study. Save again to compare the readings.";
    } else {
      return this.#setState("conflict");
    }
    this.#setState("failed");
  }

  /** Adopts the stored version if only the reader's own save changed it. Otherwise the next save may conflict. */
  async #updateVersion() {
    const { accession, studyUid, recordId, labels } = this.study;
    const query = studyUid ? { study_uid: studyUid } : { accession };
    const { records } = await fetchRecords(query, MAX_STUDY_RECORDS).catch(() => ({ records: [] }));
    const record = records.find(({ id }) => id === recordId);
    if (record && !Object.keys(diffLabels(record.labels, labels)).length) {
      this.study = { ...this.study, version: record.outcome_version, history: record.history };
    }
  }

  #setState(state) {
    this.state = state;
    if (this.hasChanges || ["saving", "queried"].includes(state)) unsavedDrafts.set(this.study.key, this);
    else unsavedDrafts.delete(this.study.key);
    const entries = [...unsavedDrafts.values()].map(({ study, labels }) => ({ study, labels }));
    draftEvents.dispatchEvent(new CustomEvent("change", { detail: this }));
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(entries));
  }
}

/** Loads the drafts that this tab held before a reload. */
export function restoreDrafts() {
  for (const { study, labels } of JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? []) {
    const draft = new Draft(study, labels);
    if (draft.hasChanges) unsavedDrafts.set(study.key, draft);
  }
}
