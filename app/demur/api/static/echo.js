/** @file An echo result: the fused grade, then each clip with its view and whether it was used. */

import { abstention, badge, counted, element, formatProbability, gauge, plainly, table, words } from "./elements.js";

const VIEW_LABELS = { plax: "PLAX", psax: "PSAX", a4c: "A4C", ivc: "IVC" };

/** @type {import("./study.js").ResultView} */
export const echoView = {
  scopeNote: "No other valve or disease was looked for.",
  getTitle: () => "Echo study",
  listVerdicts,
  summarise,
  renderBody,
};

/** @returns {import("./study.js").Verdict[]} */
function listVerdicts({ severity, confidence, reason, detail }) {
  return [{ finding: "aortic_stenosis", decision: severity, probability: confidence, reason, detail }];
}

/** @returns {import("./study.js").Summary} A model names its own grades, and the first means no stenosis. */
function summarise(result) {
  const { severity, reason, probabilities } = result;
  if (reason) return { positives: "", abstentions: "aortic stenosis", sharedAbstention: listVerdicts(result)[0] };
  const isNormal = severity === Object.keys(probabilities)[0];
  const positives = isNormal ? "" : `aortic stenosis (${severity.replaceAll("_", " ")})`;
  return { positives, abstentions: "", sharedAbstention: null };
}

/** @param {import("./study.js").Study} study */
function renderBody({ result }) {
  const playCheckbox = Object.assign(element("input.play"), { type: "checkbox" });
  const clips = result.clips.toSorted((first, second) => second.used - first.used);
  return [
    element("div.echo", renderGrade(result), result.probabilities && renderGradeTable(result)),
    clips.some((clip) => clip.preview) && element("label.tick", playCheckbox, "Play the clips as the model saw them"),
    element("ul.clips", clips.map(renderClip)),
  ];
}

function renderGrade(result) {
  const { severity, confidence, reason, clips, study_uid } = result;
  const answer = reason
    ? [badge(severity), abstention(result)]
    : [
        element("p.severity", words(severity)),
        element("p.confidence", element("strong", `Confidence ${formatProbability(confidence)}`), ": the probability of this grade"),
      ];
  return element(
    reason ? "div.grade.abstained" : "div.grade",
    element("h3", "Aortic stenosis"),
    answer,
    element("p.minor", `${clips.filter((clip) => clip.used).length} of ${counted(clips.length, "clip")} used`),
    study_uid && element("p.minor.file", `Study ${study_uid}`),
  );
}

/** `worst_case` is the mean of the clips whose most probable grade is not normal, or of all clips if there is none. */
function renderGradeTable({ probabilities, worst_case, clips }) {
  const hasAbnormalClip = clips.some((clip) => {
    const [normalProbability, ...otherProbabilities] = Object.values(clip.probabilities ?? {});
    return clip.used && Math.max(...otherProbabilities) > normalProbability;
  });
  const rows = Object.keys(probabilities).map((grade) =>
    element(
      "tr",
      Object.assign(element("th", words(grade)), { scope: "row" }),
      [probabilities, worst_case].map((column) => element("td", gauge(column[grade]))),
    ),
  );
  const meanHeading = hasAbnormalClip ? "Mean of the abnormal clips" : "Mean of the clips";
  return table(["Grade", "Probability for the study", meanHeading], element("tbody", rows));
}

/** @param {object} clip An element of the result's `clips`. */
function renderClip({ file, used, reason, view, view_probability, probabilities, preview }) {
  const viewSource = typeof view_probability === "number" ? `probability ${formatProbability(view_probability)}` : "declared";
  return element(
    used ? "li" : "li.unused",
    preview ? renderCine(preview, file) : element("div.placeholder.minor", "No preview"),
    element("p.file", file),
    element("p", element("strong", used ? "Used" : `Left out. ${plainly(reason)}`)),
    view && element("p.view", `${VIEW_LABELS[view.toLowerCase()] ?? words(view)}, ${viewSource}`),
    Object.entries(probabilities ?? {}).map(([grade, probability]) => gauge(probability, [], grade.replaceAll("_", " "))),
  );
}

/**
 * @param {string} preview A data URL of square frames side by side, which the stylesheet steps through.
 * @param {string} file
 */
function renderCine(preview, file) {
  const image = Object.assign(element("img"), { src: preview, alt: `The clip ${file}` });
  image.addEventListener("load", () => image.style.setProperty("--frames", image.naturalWidth / image.naturalHeight));
  return image;
}
