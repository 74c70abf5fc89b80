// DOM builders that the worklist's views share.

import { element } from "../elements.js";

/** Returns a button that does not submit its form. */
export function createButton(text, onClick, selector = "button") {
  return Object.assign(element(selector, text), { type: "button", onclick: onClick });
}

/** Returns an element whose text a screen reader announces when it changes. */
export function createAlert(...children) {
  return Object.assign(element("p.fault", children), { role: "alert" });
}

export function createRadio(name) {
  return Object.assign(element("input"), { type: "radio", name });
}

/** Returns a group of radio buttons, labelled `name`. */
export function createRadioGroup(selector, name, ...children) {
  return Object.assign(element(selector, element("strong", name), children), { role: "radiogroup", ariaLabel: name });
}

/** Replaces the children of `node`. Children may be nested arrays, and falsy ones are skipped. */
export function setChildren(node, ...children) {
  node.replaceChildren(...children.flat(Infinity).filter(Boolean));
}
