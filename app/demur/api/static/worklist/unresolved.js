// The view of the stored outcomes that fit several patients. A reader assigns each to one study, or discards it.

import { element } from "../elements.js";
import { createAlert, createButton, setChildren } from "./controls.js";
import { formatLabels, formatOrigin, formatTime } from "./labels.js";
import { requestJson } from "./requests.js";
import { formatPatient } from "./studies.js";

const CONFLICT_TEXTS = {
  ambiguous: "This outcome fits more than one patient.",
  contradictory: "This outcome's accession number and study UID belong to different studies.",
};

export class UnresolvedView {
  node = element("section.card");
  #renderedJson = null;
  #onResolved;

  /** @param {(message: string) => void} onResolved Called after each change. */
  constructor(onResolved) {
    this.#onResolved = onResolved;
  }

  async refresh() {
    const { outcomes, next } = await requestJson("outcomes/unresolved");
    const json = JSON.stringify(outcomes);
    if (json === this.#renderedJson) return;
    this.#renderedJson = json;
    setChildren(
      this.node,
      element(
        "p.minor",
        outcomes.length ? "These outcomes count in no rate until they are resolved." : "No outcome is unresolved.",
      ),
      outcomes.map((outcome) => this.#buildEntry(outcome)),
      next && element("p.minor", "More follow as you resolve these."),
    );
  }

  #buildEntry(outcome) {
    const alert = createAlert();
    const name = [outcome.accession, outcome.study_uid].filter(Boolean).join(", ");
    const resolve = async (method, query, message) => {
      try {
        await requestJson("outcomes/unresolved", { method, query: { outcome_id: outcome.id, ...query } });
        this.#onResolved(message);
      } catch (error) {
        alert.textContent = `Not saved. ${error.message}`;
      }
    };
    const recordsByStudy = new Map(outcome.candidates.map((record) => [record.study_key, record]));
    const candidates = [...recordsByStudy.values()].map((record) => {
      const details = [record.accession, record.study_uid, formatPatient(record.images), formatTime(record.time)];
      const button = createButton("Assign", () => resolve("POST", { record_id: record.id }, `Assigned ${name}.`));
      return element("li", button, ` ${details.filter(Boolean).join(" \u00b7 ")}`);
    });
    return element(
      "div.unresolved",
      element("h3", name),
      element("p", `${CONFLICT_TEXTS[outcome.conflict]} ${formatOrigin(outcome)}. ${formatLabels(outcome.labels)}`),
      element("ul", candidates),
      createButton("Discard", () => resolve("DELETE", {}, `Discarded ${name}.`)),
      alert,
    );
  }
}
