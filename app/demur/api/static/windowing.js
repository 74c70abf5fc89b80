/** @file Draws a grey image through a linear window, and owns the window's two sliders. */

import { element } from "./elements.js";

const DEFAULT_LEVEL = 0.5;
const DEFAULT_WIDTH = 1;
const MIN_WIDTH = 0.05;
const MAX_WIDTH = 2;

/** A canvas with a window level and width, which are fractions of the image's grey range. */
export class WindowedImage {
  canvas = element("canvas.radiograph");
  #levelSlider = this.#createSlider(0, 1, DEFAULT_LEVEL);
  #widthSlider = this.#createSlider(MIN_WIDTH, MAX_WIDTH, DEFAULT_WIDTH);
  controls = [element("label.tick.slider", "Level", this.#levelSlider), element("label.tick.slider", "Width", this.#widthSlider)];
  /** @type {?Uint8ClampedArray} The grey level of each pixel before windowing. */
  #greyLevels = null;

  /** @param {?(ImageBitmap | HTMLImageElement)} image Null clears the canvas. */
  setImage(image) {
    const { width, height } = image ?? { width: 1, height: 1 };
    const context = Object.assign(this.canvas, { width, height }).getContext("2d", { willReadFrequently: true });
    if (image) context.drawImage(image, 0, 0);
    const { data } = context.getImageData(0, 0, width, height);
    this.#greyLevels = new Uint8ClampedArray(width * height).map((_, index) => data[4 * index]);
    this.#draw();
  }

  /**
   * @param {number} widthChange
   * @param {number} levelChange
   */
  adjust(widthChange, levelChange) {
    this.#widthSlider.valueAsNumber += widthChange;
    this.#levelSlider.valueAsNumber += levelChange;
    this.#draw();
  }

  reset() {
    this.#widthSlider.value = DEFAULT_WIDTH;
    this.#levelSlider.value = DEFAULT_LEVEL;
    this.#draw();
  }

  #createSlider(min, max, value) {
    const slider = Object.assign(element("input"), { type: "range", min, max, step: "any", value });
    slider.addEventListener("input", () => this.#draw());
    return slider;
  }

  #draw() {
    const level = this.#levelSlider.valueAsNumber;
    const width = this.#widthSlider.valueAsNumber;
    const lookupTable = new Uint8ClampedArray(256).map((_, grey) => 255 * ((grey / 255 - level) / width + 0.5));
    const image = new ImageData(this.canvas.width, this.canvas.height);
    const { data } = image;
    this.#greyLevels.forEach((grey, index) => {
      data[4 * index] = data[4 * index + 1] = data[4 * index + 2] = lookupTable[grey];
      data[4 * index + 3] = 255;
    });
    this.canvas.getContext("2d").putImageData(image, 0, 0);
  }
}
