// Prompts for the API key if the service requires one, and keeps it in sessionStorage.

import { element } from "./elements.js";

const MODELS_URL = new URL("../models", import.meta.url);
const STORAGE_KEY = "demur-key";
let pendingPrompt = null;

export function keyHeaders(key = sessionStorage.getItem(STORAGE_KEY)) {
  return key ? { "X-API-Key": key } : {};
}

export function forgetKey() {
  sessionStorage.removeItem(STORAGE_KEY);
}

// Returns the body of GET /models. On a 401, prompts for a key until the service accepts one.
export async function unlock(onUnlocked = () => {}) {
  let response = await fetch(MODELS_URL, { headers: keyHeaders() });
  if (response.status === 401) response = (await (pendingPrompt ??= promptForKey())).clone();
  const body = await response.json();
  if (!response.ok) throw body;
  onUnlocked(body);
  return body;
}

function promptForKey() {
  const input = Object.assign(element("input"), { type: "password", autocomplete: "off", required: true });
  const errorMessage = element("p.fault");
  const form = element(
    "form.card.key",
    element("h2", "This service needs a key"),
    element("p.minor", "Whoever runs Demur at your site can give you one. This tab keeps it until you close it."),
    element("div.toolbar", element("label", "Key ", input), element("button", "Continue")),
    errorMessage,
  );
  const showError = (text) => Object.assign(errorMessage, { textContent: text, role: "alert" });
  if (sessionStorage.getItem(STORAGE_KEY)) showError("The key that you gave earlier is no longer accepted.");
  document.querySelector("main").prepend(form);
  input.focus();
  return new Promise((resolve) => {
    form.addEventListener("submit", async (event) => {
      event.preventDefault();
      const key = input.value.trim();
      // API keys are printable ASCII. Other characters would make fetch reject the header.
      const headers = keyHeaders(/^[!-~]+$/.test(key) ? key : null);
      const response = await fetch(MODELS_URL, { headers }).catch(() => null);
      if (!response || response.status === 401) {
        showError(
          response ? "That key is wrong. Check it, and try again." : "Demur did not answer. Check that it is running.",
        );
        return input.select();
      }
      sessionStorage.setItem(STORAGE_KEY, key);
      form.remove();
      pendingPrompt = null;
      resolve(response);
    });
  });
}
