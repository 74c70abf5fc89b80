/** @file Zoom and pan, and the mouse, touch and keyboard input that controls them and the grey-level window. */

import { element } from "./elements.js";

export const ZOOM_STEP = 1.5;
const MAX_ZOOM = 12;
const WHEEL_PIXELS_PER_DOUBLING = 300;
const WHEEL_LINE_PIXELS = 33;
const PAN_KEY_STEP = 0.1; // of the viewport
const WINDOW_KEY_STEP = 0.05; // of the grey range
const RIGHT_BUTTON_MASK = 2;
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const CENTRE = { x: 0.5, y: 0.5 };

/** @typedef {{x: number, y: number}} Point Fractions of the viewport's width and height. */

/** A clipping box whose layers zoom and pan together. The layers always cover it. */
export class Viewport {
  #zoom = 1;
  #offset = { x: 0, y: 0 };
  /** @type {Map<number, Point>} The pressed pointers, by id. */
  #pointers = new Map();
  #stage;
  #onWindowChange;
  #onReset;

  /**
   * @param {Element[]} layers
   * @param {(widthChange: number, levelChange: number) => void} onWindowChange In fractions of the grey range.
   * @param {() => void} onReset
   */
  constructor(layers, onWindowChange, onReset) {
    this.#stage = element("div.stage", layers);
    this.#onWindowChange = onWindowChange;
    this.#onReset = onReset;
    this.node = Object.assign(element("div.viewport", this.#stage), { tabIndex: 0, role: "application", ariaLabel: "The radiograph" });
    this.node.addEventListener("pointerdown", (event) => {
      this.node.setPointerCapture(event.pointerId);
      this.#pointers.set(event.pointerId, this.#toPoint(event));
    });
    this.node.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    for (const type of ["pointerup", "pointercancel"]) {
      this.node.addEventListener(type, (event) => this.#pointers.delete(event.pointerId));
    }
    this.node.addEventListener("contextmenu", (event) => event.preventDefault());
    this.node.addEventListener("dblclick", (event) => this.zoomBy(this.#zoom > 1 ? 0 : ZOOM_STEP ** 2, this.#toPoint(event)));
    this.node.addEventListener("wheel", (event) => this.#handleWheel(event), { passive: false });
    this.node.addEventListener("keydown", (event) => this.#handleKey(event));
    this.#panBy(0, 0);
  }

  /**
   * Multiplies the zoom by `factor`, within its limits. The image point under `anchor` stays in position.
   * @param {number} factor
   * @param {Point} [anchor]
   */
  zoomBy(factor, anchor = CENTRE) {
    const zoom = Math.min(Math.max(this.#zoom * factor, 1), MAX_ZOOM);
    const shrinkage = 1 - zoom / this.#zoom;
    this.#zoom = zoom;
    this.#panBy((anchor.x - this.#offset.x) * shrinkage, (anchor.y - this.#offset.y) * shrinkage);
  }

  /** Restores the zoom and the window. */
  reset() {
    this.zoomBy(0);
    this.#onReset();
  }

  #panBy(deltaX, deltaY) {
    const clampOffset = (offset) => Math.min(Math.max(offset, 1 - this.#zoom), 0);
    this.#offset = { x: clampOffset(this.#offset.x + deltaX), y: clampOffset(this.#offset.y + deltaY) };
    this.#stage.style.transform = `translate(${100 * this.#offset.x}%, ${100 * this.#offset.y}%) scale(${this.#zoom})`;
    this.#stage.style.setProperty("--zoom", this.#zoom);
    this.node.classList.toggle("zoomed", this.#zoom > 1);
  }

  /** @param {MouseEvent} event */
  #toPoint({ clientX, clientY }) {
    const { left, top, width, height } = this.node.getBoundingClientRect();
    return { x: (clientX - left) / width, y: (clientY - top) / height };
  }

  /** Two pointers pinch and pan. One pans, or changes the window with the right button, Shift or the window mode. */
  #handlePointerMove(event) {
    const previous = this.#pointers.get(event.pointerId);
    if (!previous) return;
    const current = this.#toPoint(event);
    this.#pointers.set(event.pointerId, current);
    const deltaX = current.x - previous.x;
    const deltaY = current.y - previous.y;
    const other = [...this.#pointers.values()].find((point) => point !== current);
    if (other) {
      const { clientWidth, clientHeight } = this.node;
      const getDistancePx = ({ x, y }) => Math.hypot((x - other.x) * clientWidth, (y - other.y) * clientHeight) || 1;
      const midpoint = { x: (previous.x + other.x) / 2, y: (previous.y + other.y) / 2 };
      this.zoomBy(getDistancePx(current) / getDistancePx(previous), midpoint);
      this.#panBy(deltaX / 2, deltaY / 2);
    } else if (event.buttons & RIGHT_BUTTON_MASK || event.shiftKey || this.node.classList.contains("windowing")) {
      this.#onWindowChange(deltaX, deltaY);
    } else {
      this.#panBy(deltaX, deltaY);
    }
  }

  /** The wheel scrolls the page unless the viewport has the focus. A touchpad's pinch sets `ctrlKey`. */
  #handleWheel(event) {
    if (!event.ctrlKey && document.activeElement !== this.node) return;
    event.preventDefault();
    const deltaPx = event.deltaMode === WheelEvent.DOM_DELTA_PIXEL ? event.deltaY : event.deltaY * WHEEL_LINE_PIXELS;
    this.zoomBy(2 ** (-deltaPx / WHEEL_PIXELS_PER_DOUBLING), this.#toPoint(event));
  }

  /** @param {KeyboardEvent} event */
  #handleKey(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key in ARROW_DIRECTIONS) {
      const [x, y] = ARROW_DIRECTIONS[event.key];
      if (event.shiftKey) this.#onWindowChange(x * WINDOW_KEY_STEP, y * WINDOW_KEY_STEP);
      else this.#panBy(-x * PAN_KEY_STEP, -y * PAN_KEY_STEP);
    } else if (["+", "="].includes(event.key)) {
      this.zoomBy(ZOOM_STEP);
    } else if (event.key === "-") {
      this.zoomBy(1 / ZOOM_STEP);
    } else if (event.key === "0") {
      this.reset();
    } else {
      return;
    }
    event.preventDefault();
  }
}
