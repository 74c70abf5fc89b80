/** @file The viewer of a chest result: its radiographs, one heat map at a time, and the ratio's lines. */

import { createButton, element } from "./elements.js";
import { describeHeatMap, drawHeatMap, renderColourKey } from "./heat-map.js";
import { Viewport, ZOOM_STEP } from "./viewport.js";
import { WindowedImage } from "./windowing.js";

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const HELP_TEXT =
  "Click the image, then scroll or press + and \u2212 to zoom, or pinch. Drag or use the arrow keys to pan. " +
  "With Shift or the right button, they change the window. 0 resets.";

/**
 * @typedef {{file: string, sha256: string, preview: string}} Radiograph
 * @typedef {{value: number, heart: number[][], thorax: number[][], film?: number}} Ratio
 */

/** An overlay is shown only on the radiograph that it was computed from. */
export class Viewer {
  #radiographs;
  #ratio;
  #requestImage;
  #selectedIndex = null;
  /** @type {Map<Radiograph, Promise<ImageBitmap>>} */
  #imageRequests = new Map();
  #image = new WindowedImage();
  #heatMapCanvas = element("canvas.heat-map");
  #heatMapButtons = [];
  #colourKey = element("div.colour-key", "\u00a0");
  #heatMapCaption = Object.assign(element("p"), { ariaLive: "polite" });
  #loadingStatus = Object.assign(element("p.loading"), { ariaLive: "polite" });
  #ratioCheckbox = Object.assign(element("input"), { type: "checkbox", checked: true });
  #ratioControl = element("label.tick", this.#ratioCheckbox, "Ratio lines");
  #ratioOverlay;
  #imageButtons;
  #viewport;

  /**
   * Creates the viewer, and requests the first radiograph's image.
   * @param {Radiograph[]} radiographs
   * @param {?Ratio} ratio
   * @param {(radiograph: Radiograph) => Promise<ImageBitmap>} requestImage
   */
  constructor(radiographs, ratio, requestImage) {
    this.#radiographs = radiographs;
    this.#ratio = ratio;
    this.#requestImage = requestImage;
    this.#ratioOverlay = renderRatioLines(ratio);
    this.#ratioCheckbox.addEventListener("change", () => this.#updateRatioOverlay());
    this.#viewport = new Viewport(
      [this.#image.canvas, this.#heatMapCanvas, this.#ratioOverlay],
      (widthChange, levelChange) => this.#image.adjust(widthChange, levelChange),
      () => this.#image.reset(),
    );
    this.#imageButtons = radiographs.map(({ file }, index) => createButton(file, () => this.#selectRadiograph(index)));
    this.node = element(
      "figure.viewer",
      radiographs.length > 1 && element("div.toolbar", this.#imageButtons),
      element("div.display", this.#viewport.node, this.#colourKey),
      element("div.toolbar", this.#createToolButtons(), this.#ratioControl),
      element("div.toolbar", this.#image.controls),
      element("figcaption.minor", this.#loadingStatus, this.#heatMapCaption, element("p", HELP_TEXT)),
    );
    this.#selectRadiograph(0);
  }

  /**
   * Creates a button that toggles `heatMap`, and switches to the radiograph that it belongs to.
   * @param {string} name The finding.
   * @param {import("./heat-map.js").HeatMap} heatMap
   */
  createHeatMapButton(name, heatMap) {
    const button = createButton("Show", () => {
      const wasShown = button.ariaPressed === "true";
      this.#hideHeatMap();
      if (wasShown) return;
      this.#selectRadiograph(heatMap.film ?? 0);
      drawHeatMap(this.#heatMapCanvas, heatMap);
      this.#heatMapCanvas.hidden = false;
      this.#colourKey.replaceChildren(...renderColourKey(name, heatMap));
      this.#heatMapCaption.textContent = describeHeatMap(name, heatMap);
      this.node.classList.add("has-map");
      button.ariaPressed = "true";
      button.scrollIntoView({ block: "nearest" }); // on a small screen, the sticky image may now cover it
    });
    this.#heatMapButtons.push(button);
    return Object.assign(button, { ariaLabel: `Show the heat map for ${name}`, ariaPressed: "false" });
  }

  #createToolButtons() {
    const windowButton = createButton("Window", () => {
      windowButton.ariaPressed = String(this.#viewport.node.classList.toggle("windowing"));
    });
    return [
      Object.assign(createButton("\u2212", () => this.#viewport.zoomBy(1 / ZOOM_STEP)), { ariaLabel: "Zoom out" }),
      Object.assign(createButton("+", () => this.#viewport.zoomBy(ZOOM_STEP)), { ariaLabel: "Zoom in" }),
      Object.assign(windowButton, { ariaPressed: "false", title: "Dragging changes the window instead of panning" }),
      createButton("Reset", () => this.#viewport.reset()),
    ];
  }

  #hideHeatMap() {
    for (const button of this.#heatMapButtons) button.ariaPressed = "false";
    this.#heatMapCanvas.hidden = true;
    this.#heatMapCaption.textContent = "";
    this.node.classList.remove("has-map");
  }

  #updateRatioOverlay() {
    const ratioIndex = this.#radiographs.length > 1 ? this.#ratio?.film : 0;
    this.#ratioControl.hidden = !this.#ratio || ratioIndex !== this.#selectedIndex;
    this.#ratioOverlay.toggleAttribute("hidden", this.#ratioControl.hidden || !this.#ratioCheckbox.checked);
  }

  /** @param {number} index */
  #selectRadiograph(index) {
    if (index === this.#selectedIndex) return;
    this.#selectedIndex = index;
    this.#imageButtons.forEach((button, buttonIndex) => (button.ariaPressed = String(buttonIndex === index)));
    this.#image.setImage(null);
    this.#viewport.reset();
    this.#hideHeatMap();
    this.#updateRatioOverlay();
    this.#loadImage(this.#radiographs[index]);
  }

  /**
   * Shows the image of `radiograph`, or its preview if the request fails. Does nothing once another is selected.
   * @param {Radiograph} radiograph
   */
  async #loadImage(radiograph) {
    this.#loadingStatus.replaceChildren("Loading the image\u2026");
    this.#viewport.node.ariaBusy = "true";
    if (!this.#imageRequests.has(radiograph)) this.#imageRequests.set(radiograph, this.#requestImage(radiograph));
    let image;
    let failureNote = [];
    try {
      image = await this.#imageRequests.get(radiograph);
    } catch ({ detail }) {
      this.#imageRequests.delete(radiograph);
      image = Object.assign(new Image(), { src: radiograph.preview });
      await image.decode();
      const cause = detail ?? "The file has changed, or Demur did not answer.";
      failureNote = [
        element("span.fault", `This is the model's small, square input, because the image could not be loaded. ${cause} `),
        createButton("Try again", () => this.#loadImage(radiograph)),
      ];
    }
    if (radiograph !== this.#radiographs[this.#selectedIndex]) return;
    this.#image.setImage(image);
    this.#viewport.node.style.setProperty("--aspect-ratio", image.width / image.height);
    this.#viewport.node.ariaBusy = "false";
    this.#loadingStatus.replaceChildren(...failureNote);
  }
}

/**
 * @param {?Ratio} ratio Its coordinates are fractions of the image.
 * @returns {SVGElement}
 */
function renderRatioLines(ratio) {
  const overlay = createSvgElement("svg", { class: "ratio" });
  for (const name of ratio ? ["heart", "thorax"] : []) {
    const [[x1, y1], [x2, y2]] = ratio[name].map((point) => point.map((fraction) => `${100 * fraction}%`));
    overlay.append(createSvgElement("line", { class: name, x1, y1, x2, y2 }));
    if (name === "heart") {
      const label = createSvgElement("text", { x: `${50 * (ratio.heart[0][0] + ratio.heart[1][0])}%`, y: y1, dy: "-0.5em" });
      label.textContent = `CTR ${ratio.value.toFixed(2)}`;
      overlay.append(label);
    }
  }
  return overlay;
}

/**
 * @param {string} tag
 * @param {Record<string, string>} attributes
 */
function createSvgElement(tag, attributes) {
  const node = document.createElementNS(SVG_NAMESPACE, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}
