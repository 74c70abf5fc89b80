/** @file DOM builders and text formatters. Strings become text nodes, so names and tags are never parsed as HTML. */

import { REASON_LABELS } from "./reasons.js";

/**
 * Creates an element.
 * @param {string} selector "p.minor" is <p class="minor">.
 * @param {...unknown} children Nodes, strings or nested arrays of them. Falsy values are skipped.
 * @returns {HTMLElement}
 */
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

/**
 * @param {string} text
 * @param {(button: HTMLButtonElement) => void} onClick
 * @param {string} [classes] For example ".plain".
 */
export function createButton(text, onClick, classes = "") {
  const button = element(`button${classes}`, text);
  button.addEventListener("click", () => onClick(button));
  return button;
}

/** @param {string} name "pleural_effusion" gives "Pleural effusion". */
export function words(name) {
  return name[0].toUpperCase() + name.slice(1).replaceAll("_", " ");
}

/**
 * @param {number} count
 * @param {string} singular
 * @param {string} [plural]
 * @returns {string} For example "2 files".
 */
export function counted(count, singular, plural = `${singular}s`) {
  return `${count} ${count === 1 ? singular : plural}`;
}

/**
 * @param {string[]} names
 * @returns {string} For example "edema, mass and pleural effusion".
 */
export function listed(names) {
  return new Intl.ListFormat("en-GB").format(names.map((name) => name.replaceAll("_", " ")));
}

/**
 * Creates a table in a horizontal scroll container.
 * @param {(Node | string)[]} headings
 * @param {Node | Node[]} bodies The <tbody> elements.
 */
export function table(headings, bodies) {
  const head = element("thead", element("tr", headings.map((heading) => element("th", heading))));
  return element("div.scrolls", element("table", head, bodies));
}

/**
 * Creates a table cell.
 * @param {unknown} content
 * @param {string} label On a narrow screen, the stylesheet shows it in place of the column heading.
 */
export function labelledCell(content, label) {
  const cell = element("td", content);
  if (content) cell.dataset.label = label;
  return cell;
}

/**
 * Renders a decision. Text, symbol and outline each distinguish the decisions, so colour is never required.
 * @param {string} decision
 * @param {string} [text]
 */
export function badge(decision, text = decision === "abstain" ? "Needs a human reader" : words(decision)) {
  const isRuledOut = ["negative", "normal"].includes(decision);
  const [kind, sign] = decision === "abstain" ? ["abstain", "?"] : isRuledOut ? ["negative", "\u2212"] : ["positive", "+"];
  return element(`span.badge.${kind}`, Object.assign(element("b", sign), { ariaHidden: "true" }), text);
}

/** @param {string} reason The code of an abstention or of an unused image. */
export function plainly(reason) {
  return REASON_LABELS[reason] ?? words(reason);
}

/**
 * Renders the cause of an abstention. Text between backticks in `detail` is a command.
 * @param {{reason: string, detail: ?string}} verdict
 */
export function abstention({ reason, detail }) {
  const parts = (detail ?? "").split("`").map((part, index) => (index % 2 ? element("code", part) : part));
  return element("p.why", element("strong", `${plainly(reason)}. `), parts);
}

/**
 * Renders a number and a bar.
 * @param {?number} value From 0 to 1.
 * @param {number[]} [thresholds] Each gets a mark on the bar.
 * @param {string} [note]
 */
export function gauge(value, thresholds = [], note = "") {
  if (value === null) return element("span.minor", "None given");
  const fill = element("span.fill");
  fill.style.width = `${100 * value}%`;
  const marks = thresholds.map((threshold) => {
    const mark = element("span.mark");
    mark.style.left = `${100 * threshold}%`;
    return mark;
  });
  const label = element("span.figure", formatProbability(value));
  return element("div.gauge", label, note && element("span.minor", ` ${note}`), element("div.bar", fill, marks));
}

/**
 * Formats with two decimals, but never as 0.00 or 1.00, which would imply certainty.
 * @param {number} value
 */
export function formatProbability(value) {
  if (value < 0.01) return "<0.01";
  return value > 0.99 ? ">0.99" : value.toFixed(2);
}
