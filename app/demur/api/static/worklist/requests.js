// HTTP requests to the records routes, with the API key if the service requires one.

import { keyHeaders, unlock } from "../key.js";

const TIMEOUT_MS = 60_000;
const MAX_PAGE_SIZE = 1000;

/** A failed request. `problem` is the response's problem details, or empty if there was no response. */
export class RequestError extends Error {
  constructor(problem = {}) {
    super(problem.detail ?? "Demur did not answer. Check that it is running, and try again.");
    this.problem = problem;
  }
}

/**
 * @typedef {object} RequestOptions
 * @property {Record<string, string | number>} [query]
 * @property {Blob | object} [body] A file, or a value to send as JSON.
 * @property {string} [method] POST if there is a body, else GET.
 */

/**
 * Returns the parsed response of `route`, or null for status 204.
 * @param {string} route
 * @param {RequestOptions} [options]
 * @throws {RequestError}
 */
export async function requestJson(route, options) {
  const response = await sendRequest(route, options, TIMEOUT_MS);
  return response.status === 204 ? null : response.json().catch(throwNoResponse);
}

/** Saves the CSV response of `route` as `filename`. There is no timeout, since an export can be large. */
export async function downloadCsv(route, filename) {
  const response = await sendRequest(route);
  const content = await response.blob().catch(throwNoResponse);
  // Excel reads CSV as UTF-8 only after a byte order mark.
  const url = URL.createObjectURL(new Blob(["\ufeff", content], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href: url, download: filename }).click();
  setTimeout(() => URL.revokeObjectURL(url), TIMEOUT_MS);
}

/**
 * Returns the first `count` records that match `query`.
 * @returns {Promise<{records: object[], hasMore: boolean}>}
 */
export async function fetchRecords(query, count) {
  const records = [];
  let after = null;
  do {
    const limit = Math.min(count - records.length, MAX_PAGE_SIZE);
    const page = await requestJson("records", { query: { ...query, limit, ...(after && { after }) } });
    records.push(...page.records);
    after = page.next;
  } while (after && records.length < count);
  return { records, hasMore: Boolean(after) };
}

async function sendRequest(route, { query, body, method = body ? "POST" : "GET" } = {}, timeoutMs = null) {
  const url = new URL(`../../${route}?${new URLSearchParams(query)}`, import.meta.url);
  const payload = body instanceof Blob ? body : JSON.stringify(body);
  function send() {
    const signal = timeoutMs && AbortSignal.timeout(timeoutMs);
    return fetch(url, { method, headers: keyHeaders(), body: payload, signal }).catch(throwNoResponse);
  }
  let response = await send();
  if (response.status === 401) response = await unlock().then(send, throwNoResponse);
  if (!response.ok) throw new RequestError(await response.json().catch(throwNoResponse));
  return response;
}

function throwNoResponse() {
  throw new RequestError();
}
