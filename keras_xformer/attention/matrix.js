// The part of the matrix that has labels, and the overview of all of it.

import { $, count, element } from "./dom.js";
import { label, named } from "./tokens.js";
import { blue, paint, percent, shade, strongestOf } from "./weights.js";

export const MOST_ROWS = 24;
const OVERVIEW_CELLS = 256;
const SMALLEST_CELL = 18, LARGEST_CELL = 30, ROW_LABEL = 84;  // Pixels.

let firstRow = 0, middleColumn = 0;

const range = (start, length) => Array.from({length}, (_, i) => start + i);
const centred = (middle, length, total) => Math.max(0, Math.min(middle - (length >> 1), total - length));

/** The middle one of the neighbouring columns that are darkest in these rows. */
function darkestColumn(rows, length, total) {
  const sums = new Float64Array(total);
  for (const weights of rows) weights.forEach((weight, column) => sums[column] += Math.sqrt(weight));
  let best = 0, gain = 0, mostGain = 0;
  for (let start = 1; start + length <= total; start++) {
    gain += sums[start + length - 1] - sums[start - 1];
    if (gain > mostGain) [best, mostGain] = [start, gain];
  }
  return best + (length >> 1);
}

/** The longest run of columns around the middle one that leaves room for those that are `pinned`. */
function runOfColumns(pinned, width, total) {
  for (let length = width; ; length--) {
    const run = range(centred(middleColumn, length, total), length);
    if (length === 1 || new Set([...run, ...pinned]).size <= width) return run;
  }
}

function header(token, index, scope) {
  return element("th", {scope, title: `${label(token)} (no. ${count(index + 1)})`}, named(token));
}

/** A line with a cell for each column. A gap shows where columns are left out. */
function tableRow(head, columns, chosenColumn, cellOf) {
  const cells = columns.map((column, i) => {
    const cell = cellOf(column);
    cell.dataset.column = column;
    cell.classList.toggle("gap", i > 0 && columns[i - 1] !== column - 1);
    cell.classList.toggle("current", column === chosenColumn);
    return cell;
  });
  return element("tr", {}, head, ...cells);
}

/**
 * As many rows and columns as have room for labels, around the chosen `row`. The `pinned` columns are always among
 * them. The others surround the chosen `column` if `followsColumn`, and are otherwise the darkest.
 */
export function showMatrix(view, matrix, {row, column, pinned, followsColumn}) {
  const queries = view.queries.length, keys = view.keys.length, room = $("all").clientWidth - ROW_LABEL;
  const height = Math.min(queries, MOST_ROWS), width = Math.max(Math.min(keys, Math.floor(room / SMALLEST_CELL)), 1);
  if (row < firstRow || row >= firstRow + height || firstRow + height > queries) firstRow = centred(row, height, queries);
  const rows = range(firstRow, height).map(query => matrix.row(query));
  if (!followsColumn) middleColumn = darkestColumn(rows, Math.max(width - pinned.length, 1), keys);
  else if (!runOfColumns(pinned, width, keys).includes(column)) middleColumn = column;
  const run = runOfColumns(pinned, width, keys);
  const columns = [...new Set([...run, ...pinned])].sort((a, b) => a - b);

  const lines = rows.map((weights, i) => {
    const query = firstRow + i, strongest = strongestOf(weights);
    const line = tableRow(header(view.queries[query], query, "row"), columns, column, key => {
      const cell = element("td", {title: weights.has(key) ? percent(weights.get(key)) : "Left out"});
      return paint(cell, shade(weights.get(key), strongest));
    });
    line.dataset.row = query;
    line.classList.toggle("chosen", query === row);
    return line;
  });
  const heads = tableRow(element("td", {}), columns, column, key => header(view.keys[key], key, "col"));
  $("matrix").style.setProperty("--cell", `${Math.min(Math.floor(room / width), LARGEST_CELL)}px`);
  $("matrix").replaceChildren(element("thead", {}, heads), element("tbody", {}, ...lines));

  const span = (first, length, total) => `${count(first + 1)} to ${count(first + length)} of ${count(total)}`;
  const others = columns.length > run.length ? ", and the chosen row's strongest" : "";
  $("whole").hidden = height === queries && width === keys;
  const part = `Rows ${span(firstRow, height, queries)}, columns ${span(run[0], run.length, keys)}${others}. `;
  $("part").textContent = ($("whole").hidden ? "" : part) + (matrix.columns ? "Weights that the page left out are blank." : "");
  Object.assign($("marker").style, {
    top: `${100 * firstRow / queries}%`, height: `${100 * height / queries}%`,
    left: `${100 * run[0] / keys}%`, width: `${100 * run.length / keys}%`,
  });
}

/** Where tokens share a pixel, the darkest shows. */
export function drawOverview(view, matrix) {
  const queries = view.queries.length, keys = view.keys.length;
  const height = Math.min(queries, OVERVIEW_CELLS), width = Math.min(keys, OVERVIEW_CELLS);
  const image = new ImageData(width, height);
  for (let i = 0; i < image.data.length; i += 4) image.data.set(blue(), i);
  for (let query = 0; query < queries; query++) {
    const weights = matrix.row(query), strongest = strongestOf(weights), y = Math.floor(query * height / queries);
    weights.forEach((weight, column) => {
      const alpha = 4 * (y * width + Math.floor(column * width / keys)) + 3;
      image.data[alpha] = Math.max(image.data[alpha], 255 * shade(weight, strongest));
    });
  }
  Object.assign($("overview"), {width, height}).getContext("2d").putImageData(image, 0, 0);
  const ends = (name, total) => ["1", name, count(total)].map(text => element("span", {}, text));
  $("across").replaceChildren(...ends("Token attended to", keys));
  $("down").replaceChildren(...ends("Token that attends", queries));
}
