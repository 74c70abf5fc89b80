/** @file Draws heat maps on their fixed scale of log odds, with the colours of the DICOM summary capture. */

import { element } from "./elements.js";

const CANVAS_SIZE = 384;
// Red, green, blue and opacity, at equal steps of a heat map's scale.
const RAMP = [
  [60, 60, 255, 0],
  [110, 50, 230, 0.3],
  [235, 30, 70, 0.42],
  [255, 140, 0, 0.52],
  [255, 250, 60, 0.62],
];

/** @typedef {{values: number[][], scale: number[], peak: [number, number], film?: number}} HeatMap */

/**
 * Draws `heatMap` over the whole of `canvas`. The values are interpolated before they are mapped to colours.
 * @param {HTMLCanvasElement} canvas
 * @param {HeatMap} heatMap
 */
export function drawHeatMap(canvas, { values, scale }) {
  fillCanvas(canvas, CANVAS_SIZE, CANVAS_SIZE, (x, y) => computeIntensity(interpolateGrid(values, x, y), scale));
}

/**
 * @param {string} name The finding.
 * @param {HeatMap} heatMap
 * @returns {(Node | string)[]} The parts of the colour key.
 */
export function renderColourKey(name, { scale }) {
  const gradient = element("canvas");
  fillCanvas(gradient, CANVAS_SIZE, 1, (x) => x);
  const labels = element("div.steps", ...scale.map((logOdds) => element("span", String(logOdds))));
  return [element("strong", name), element("div.ramp", gradient, labels), element("span", "log odds")];
}

/**
 * @param {string} name The finding.
 * @param {HeatMap} heatMap
 * @returns {string} A text alternative to the overlay.
 */
export function describeHeatMap(name, { values, scale: [low], peak: [x, y] }) {
  const maximum = Math.max(...values.flat());
  if (maximum <= low) return `${name}: no region is above ${low} log odds, so the map has no colour.`;
  return `${name}: the peak is ${maximum.toFixed(1)} log odds, ${Math.round(100 * x)}% across and ${Math.round(100 * y)}% down.`;
}

/**
 * @param {number} logOdds
 * @param {number[]} scale
 * @returns {number} The position of `logOdds` on `scale`, from 0 to 1.
 */
function computeIntensity(logOdds, scale) {
  const index = scale.findLastIndex((step) => step <= logOdds);
  if (index < 0) return 0;
  if (index === scale.length - 1) return 1;
  return (index + (logOdds - scale[index]) / (scale[index + 1] - scale[index])) / (scale.length - 1);
}

/**
 * @param {HTMLCanvasElement} canvas
 * @param {number} width
 * @param {number} height
 * @param {(x: number, y: number) => number} getIntensity From fractional coordinates to the scale's 0 to 1.
 */
function fillCanvas(canvas, width, height, getIntensity) {
  const image = new ImageData(width, height);
  for (let row = 0; row < height; row++) {
    for (let column = 0; column < width; column++) {
      const position = getIntensity((column + 0.5) / width, (row + 0.5) / height) * (RAMP.length - 1);
      const offset = 4 * (row * width + column);
      for (let channel = 0; channel < 4; channel++) {
        const value = interpolateAt(RAMP, position, (colour) => colour[channel]);
        image.data[offset + channel] = channel === 3 ? 255 * value : value;
      }
    }
  }
  Object.assign(canvas, { width, height }).getContext("2d").putImageData(image, 0, 0);
}

/**
 * Interpolates bilinearly between the cell centres of `grid`.
 * @param {number[][]} grid
 * @param {number} x A fraction of the width.
 * @param {number} y A fraction of the height.
 */
function interpolateGrid(grid, x, y) {
  return interpolateLine(grid, y, (row) => interpolateLine(row, x, (value) => value));
}

/**
 * @template Cell
 * @param {Cell[]} cells
 * @param {number} fraction
 * @param {(cell: Cell) => number} getValue
 */
function interpolateLine(cells, fraction, getValue) {
  return interpolateAt(cells, Math.min(Math.max(fraction * cells.length - 0.5, 0), cells.length - 1), getValue);
}

/**
 * @template Cell
 * @param {Cell[]} cells
 * @param {number} position A fractional index into `cells`.
 * @param {(cell: Cell) => number} getValue
 */
function interpolateAt(cells, position, getValue) {
  const weight = position % 1;
  return (1 - weight) * getValue(cells[Math.floor(position)]) + weight * getValue(cells[Math.ceil(position)]);
}
