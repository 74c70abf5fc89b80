// Groups records into studies. An outcome belongs to a study, which may have several records.

/**
 * @typedef {object} Study
 * @property {string} key Equal for the records of one patient's study.
 * @property {number} recordId The record to which an outcome is sent.
 * @property {number} version The version of the stored outcome.
 * @property {string} name The accession number, or else the study UID.
 * @property {?string} accession
 * @property {?string} studyUid
 * @property {string} time
 * @property {string} patient Age band, sex and view.
 * @property {string} tier
 * @property {object[]} verdicts
 * @property {import("./labels.js").FindingGrades} findings Those that the form asks for.
 * @property {import("./labels.js").Labels} labels The stored outcome.
 * @property {string[]} unreadFindings
 * @property {object[]} history
 */

/** The text of each worklist tier, in worklist order. */
export const TIER_NAMES = {
  urgent: "Urgent",
  high: "High",
  abstained: "Abstained",
  sampled: "Random check",
  negative: "Negative",
};

/**
 * Returns the studies of `records`, in order. A record without an accession number or a study UID is left out.
 * @param {object[]} records
 * @param {Record<string, import("./labels.js").FindingGrades>} modelFindings By the name of each served model.
 * @returns {Study[]}
 */
export function groupStudies(records, modelFindings) {
  const groups = Map.groupBy(records.filter(hasIdentifier), (record) => record.study_key);
  return [...groups.values()].map((group) => buildStudy(group, modelFindings));
}

export function hasIdentifier(record) {
  return Boolean(record.accession ?? record.study_uid);
}

/** Returns the distinct age bands, sexes and views of `images`, as one line. */
export function formatPatient(images) {
  const values = ["age_band", "sex", "view"].flatMap((tag) => images.map((image) => image[tag]));
  return [...new Set(values.filter(Boolean))].join(", ");
}

function buildStudy(allRecords, modelFindings) {
  const currentRecords = allRecords.filter((record) => !record.superseded);
  const records = currentRecords.length ? currentRecords : allRecords;
  const [firstRecord] = records;
  return {
    key: firstRecord.study_key,
    recordId: firstRecord.id,
    version: firstRecord.outcome_version,
    name: firstRecord.accession ?? firstRecord.study_uid,
    accession: firstRecord.accession,
    studyUid: firstRecord.study_uid,
    time: firstRecord.time,
    patient: formatPatient(records.flatMap((record) => record.images)),
    tier: Object.keys(TIER_NAMES).find((tier) => records.some((record) => record.tier === tier)),
    verdicts: records.flatMap((record) => record.verdicts),
    findings: Object.assign({}, ...records.map((record) => findModelFindings(record, modelFindings))),
    labels: firstRecord.labels,
    unreadFindings: [...new Set(records.flatMap((record) => record.unread_findings))],
    history: firstRecord.history,
  };
}

/** Returns the findings of the record's model or, if it is no longer served, of a model that shares a finding. */
function findModelFindings({ model, verdicts }, modelFindings) {
  const sharesFinding = (findings) => verdicts.some(({ finding }) => finding in findings);
  return modelFindings[model] ?? Object.values(modelFindings).find(sharesFinding);
}
