/** @file The upload page's requests. A failed request throws the service's problem, which has `detail` and `code`. */

import { keyHeaders } from "./key.js";
import { findCandidateFiles } from "./selection.js";

const POLL_INTERVAL_MS = 400;

/** @typedef {import("./selection.js").Upload} Upload */

/**
 * Sends all files in one request: only the service can determine which studies a corrupt file may belong to.
 * @param {Upload[]} uploads
 * @param {[string, string][]} options The query parameters.
 * @param {{signal: AbortSignal, onProgress: (decodedCount: number) => void}} controls Polling ends with `signal`.
 * @returns {Promise<{results: object[], skipped: object[]}>}
 */
export async function requestPrediction(uploads, options, { signal, onProgress }) {
  const query = new URLSearchParams([...options, ["heat_maps", true], ["previews", true]]);
  const token = crypto.getRandomValues(new Uint32Array(4)).join("-");
  signal.throwIfAborted();
  pollProgress(token, signal, onProgress);
  const response = await postFiles(`predict?${query}`, uploads, signal, { "Demur-Progress": token });
  return response.json();
}

/**
 * Sends the file of one radiograph again, since the service keeps nothing, and returns its rendering.
 * @param {Upload[]} uploads The files of the prediction.
 * @param {{file: string, sha256: string}} radiograph
 * @returns {Promise<ImageBitmap>}
 */
export async function requestImage(uploads, { file, sha256 }) {
  const response = await postFiles(`image?sha256=${sha256}`, await findCandidateFiles(uploads, file));
  return createImageBitmap(await response.blob());
}

/**
 * @param {string} url
 * @param {Upload[]} uploads
 * @param {AbortSignal} [signal]
 * @param {Record<string, string>} [headers]
 * @returns {Promise<Response>} A successful response.
 */
async function postFiles(url, uploads, signal, headers = {}) {
  const body = new FormData();
  for (const { file, path } of uploads) body.append("file", file, path);
  const response = await fetch(url, { method: "POST", body, headers: { ...keyHeaders(), ...headers }, signal });
  if (response.ok) return response;
  throw await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
}

/**
 * Calls `onProgress` with the number of decoded files, until `signal` aborts.
 * @param {string} token
 * @param {AbortSignal} signal
 * @param {(decodedCount: number) => void} onProgress
 */
async function pollProgress(token, signal, onProgress) {
  let decodedCount = 0;
  while (true) {
    await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
    const request = fetch(`progress/${token}`, { headers: keyHeaders(), signal });
    const progress = await request.then((response) => response.json()).catch(() => ({}));
    if (signal.aborted) return;
    // Behind a load balancer, another replica may answer with 0.
    decodedCount = Math.max(decodedCount, progress.files_decoded ?? 0);
    if (decodedCount) onProgress(decodedCount);
  }
}
