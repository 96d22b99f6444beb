const $ = id => document.getElementById(id);
const data = JSON.parse($("data").textContent);

const NAMES = {encoder: "Encoder self-attention", decoder: "Decoder self-attention", cross: "Cross-attention"};
const SHIFT = "The decoder's input is its output shifted by one: it reads the start token to write the first token, " +
  "and each token to write the next. A row is named after the token that it writes.";
const NOT_CHOSEN = {tabIndex: -1, ariaPressed: "false"};
const BLUE = [13, 80, 170];
const LISTED = 5, MOST_ROWS = 24, OVERVIEW_CELLS = 256;
const SMALLEST_CELL = 18, LARGEST_CELL = 30, ROW_LABEL = 80;  // Pixels.

let views, view, matrix;  // The window's views, the one on show, and the weights of its chosen layer and head.
let row = 0, isHeld = false;
let firstRow = 0;  // Of the part of the matrix that has labels.
const rowsLeftAt = new Map();  // So that a view has its token again when you come back to it.

// Weights.

function numbers(base64) {
  const text = atob(base64), values = new Uint16Array(text.length / 2);
  for (let i = 0; i < values.length; i++) values[i] = text.charCodeAt(2 * i) | text.charCodeAt(2 * i + 1) << 8;
  return values;
}

function unpack(packed) {
  const roots = numbers(packed.roots);
  return {roots, columns: packed.columns && numbers(packed.columns), perRow: roots.length / view.queries.length};
}

/** The weights that are stored for a query, as a map from their columns. */
function weightsOf(query) {
  const weights = new Map(), start = query * matrix.perRow;
  for (let i = 0; i < matrix.perRow; i++) {
    weights.set(matrix.columns ? matrix.columns[start + i] : i, (matrix.roots[start + i] / 65535) ** 2);
  }
  return weights;
}

const strongestOf = weights => Math.max(...weights.values());

/** From 0 to 1. The square root keeps the rest of a row visible beside one strong weight. */
const shade = (weight, strongest) => weight ? Math.sqrt(weight / strongest) : 0;

const colour = level => `rgba(${BLUE}, ${level.toFixed(3)})`;

function percent(weight) {
  const value = 100 * weight;
  return `${Number(value < 0.1 ? value.toFixed(3) : value.toPrecision(2))}%`;
}

function paint(element, level) {
  element.style.background = colour(level);
  element.style.color = level > 0.78 ? "#fff" : "#000";
}

// Tokens.

const count = number => number.toLocaleString("en");
const INVISIBLE = /^[\s\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}]*$/u;
const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;

/** What stands for a token on the page. It is never blank. */
function label(token) {
  if (!INVISIBLE.test(token)) return token.trim();
  const sign = x => x === " " ? "␣" : `U+${x.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
  return [...token].map(sign).join("") || "∅";
}

function make(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function named(token) {
  const element = make("bdi", label(token));
  if (/^ +$/.test(token)) {
    element.role = "img";
    element.ariaLabel = token.length === 1 ? "space" : `${token.length} spaces`;
  }
  return element;
}

function direction(token) {
  if (/\p{Nd}/u.test(token)) return "ltr";
  if (RIGHT_TO_LEFT.test(token)) return "rtl";
  return /\p{L}/u.test(token) ? "ltr" : null;
}

/** Lay out tokens in reading order. A box has no direction of its own, so marks around it give it one. */
function fill(container, tokens, box) {
  const directions = tokens.map(direction), letters = tokens.join("").match(/\p{L}/gu) ?? [];
  const content = new DocumentFragment();
  tokens.forEach((token, i) => {
    const element = box(token), mark = {ltr: "\u200e", rtl: "\u200f"}[directions[i]];
    element.classList.toggle("word", token.startsWith(" "));
    if (mark) element.dir = directions[i];  // So that the gap before a word is on the side where it begins.
    content.append(...(mark ? [mark, element, mark] : [element]));
  });
  container.dir = letters.filter(x => RIGHT_TO_LEFT.test(x)).length > letters.length / 2 ? "rtl" : "ltr";
  container.replaceChildren(content);
}

/** Scroll a list to one of its tokens, without moving the page. */
function reveal(container, element) {
  const top = element.offsetTop - container.scrollTop;
  if (top < 0 || top + element.offsetHeight > container.clientHeight) {
    container.scrollTop = element.offsetTop - (container.clientHeight - element.offsetHeight) / 2;
  }
}

// The menus.

function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, name]) => new Option(name, value)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

const numbered = items => items.map((_, i) => [i + 1, i + 1]);
const isShifted = () => $("kind").value !== "encoder" && "cross" in views;

function about(kind) {
  if (kind === "encoder") return "Each token of the text attends to the text's tokens.";
  if (kind === "cross") return `Each token of the output attends to the source text. ${SHIFT}`;
  if (isShifted()) return `Each token of the output attends to the output before it. ${SHIFT}`;
  return "Each token attends to itself and to the tokens before it, to predict the next one.";
}

function chooseView() {
  const place = () => JSON.stringify(view.queries);  // The decoder and cross views share their rows.
  if (view) rowsLeftAt.set(place(), row);
  views = data.windows[$("window").value - 1];
  view = views[$("kind").value];
  row = rowsLeftAt.get(place()) ?? 0;
  $("about").textContent = about($("kind").value);
  fill($("queries"), view.queries, token => Object.assign(make("button", named(token)), NOT_CHOSEN));
  fill($("keys"), view.keys, token => make("span", named(token), make("small")));
  offer($("layer"), numbered(view.layers));
  chooseWeights();
  reveal($("queries"), $("queries").children[row]);
}

function chooseWeights() {
  const [mean, ...heads] = view.layers[$("layer").value - 1];
  offer($("head"), [["mean", "Mean of all"], ...numbered(heads)]);
  matrix = unpack($("head").value === "mean" ? mean : heads[$("head").value - 1]);
  drawOverview();
  show(row);
}

// The chosen token.

function show(query, column) {
  row = query;
  const weights = weightsOf(row), ranked = [...weights].sort((a, b) => b[1] - a[1]);
  markChosen();
  showStrongest(ranked);
  showKeys(weights);
  showMatrix(column);
  $("ticks").replaceChildren(...[0, 0.5, 1].map(level => make("span", percent(level ** 2 * ranked[0][1]))));
  reveal($("keys"), $("keys").children[column ?? ranked[0][0]]);
}

function hold(query, column) {
  isHeld = true;
  show(query, column);
  reveal($("queries"), $("queries").children[row]);
}

/** Only the chosen token is a tab stop. */
function markChosen() {
  const before = $("queries").querySelector(".chosen"), button = $("queries").children[row];
  if (before) Object.assign(before, NOT_CHOSEN).classList.remove("chosen");
  Object.assign(button, {tabIndex: 0, ariaPressed: String(isHeld)}).classList.add("chosen");
}

function showStrongest(ranked) {
  const token = ["“", named(view.queries[row]), `” (${count(row + 1)} of ${count(view.queries.length)})`];
  if (isShifted()) {
    const read = views.decoder ? ["Reading “", named(views.decoder.keys[row]), "” to write "] : ["To write "];
    $("chosen").replaceChildren(...read, ...token, ", the decoder attends most to");
  } else {
    $("chosen").replaceChildren(...token, " attends most to");
  }
  $("strongest").replaceChildren(...ranked.slice(0, LISTED).filter(([, weight]) => weight).map(([column, weight]) => {
    const item = make("li", named(view.keys[column]), make("span", percent(weight)), make("small", `no. ${count(column + 1)}`));
    paint(item, shade(weight, ranked[0][1]));
    return item;
  }));
}

function showKeys(weights) {
  const strongest = strongestOf(weights);
  [...$("keys").children].forEach((element, column) => {
    // Of a long text's thousands of tokens, most have no stored weight before or after.
    if (!weights.has(column) && !element.lastChild.firstChild) return;
    element.lastChild.textContent = weights.has(column) ? percent(weights.get(column)) : "";
    paint(element, shade(weights.get(column), strongest));
  });
  const left = view.keys.length - weights.size, share = 1 - [...weights.values()].reduce((a, b) => a + b);
  $("rest").textContent = left ? `The ${count(left)} tokens without a number share ${percent(Math.max(share, 0))}.` : "";
}

// The matrix.

const range = (start, length) => Array.from({length}, (_, i) => start + i);
const centred = (middle, length, total) => Math.max(0, Math.min(middle - (length >> 1), total - length));

/** The first of the neighbouring columns that are darkest in these rows. */
function darkestColumns(rows, length) {
  const sums = new Float64Array(view.keys.length);
  for (const weights of rows) weights.forEach((weight, column) => sums[column] += Math.sqrt(weight));
  let best = 0, gain = 0, mostGain = 0;
  for (let start = 1; start + length <= sums.length; start++) {
    gain += sums[start + length - 1] - sums[start - 1];
    if (gain > mostGain) [best, mostGain] = [start, gain];
  }
  return best;
}

function header(token, scope) {
  return Object.assign(make("th", named(token)), {scope, title: label(token)});
}

function matrixRow(query, weights, columns) {
  const strongest = strongestOf(weights);
  const cells = columns.map(column => {
    const cell = make("td");
    cell.title = weights.has(column) ? percent(weights.get(column)) : "Left out";
    paint(cell, shade(weights.get(column), strongest));
    return cell;
  });
  const line = make("tr", header(view.queries[query], "row"), ...cells);
  line.classList.toggle("chosen", query === row);
  line.onclick = () => hold(query, columns[columns.length >> 1]);
  return line;
}

/** As many rows and columns as have room for labels, around the chosen row and `column`, if one is given. */
function showMatrix(column) {
  const queries = view.queries.length, keys = view.keys.length, room = $("all").clientWidth - ROW_LABEL;
  const height = Math.min(queries, MOST_ROWS), width = Math.min(keys, Math.floor(room / SMALLEST_CELL));
  if (row < firstRow || row >= firstRow + height || firstRow + height > queries) firstRow = centred(row, height, queries);
  const rows = range(firstRow, height).map(weightsOf);
  const firstColumn = column === undefined ? darkestColumns(rows, width) : centred(column, width, keys);
  const columns = range(firstColumn, width);

  $("matrix").style.setProperty("--cell", `${Math.min(Math.floor(room / width), LARGEST_CELL)}px`);
  $("matrix").replaceChildren(
    make("thead", make("tr", make("td"), ...columns.map(i => header(view.keys[i], "col")))),
    make("tbody", ...rows.map((weights, i) => matrixRow(firstRow + i, weights, columns))),
  );

  const span = (first, length, total) => `${count(first + 1)} to ${count(first + length)} of ${count(total)}`;
  $("whole").hidden = height === queries && width === keys;
  const part = `Rows ${span(firstRow, height, queries)}, columns ${span(firstColumn, width, keys)}. `;
  $("part").textContent = ($("whole").hidden ? "" : part) + (matrix.columns ? "Weights that the page left out are white." : "");
  Object.assign($("marker").style, {
    top: `${100 * firstRow / queries}%`, height: `${100 * height / queries}%`,
    left: `${100 * firstColumn / keys}%`, width: `${100 * width / keys}%`,
  });
}

/** Where tokens share a pixel, the darkest shows. */
function drawOverview() {
  const queries = view.queries.length, keys = view.keys.length;
  const height = Math.min(queries, OVERVIEW_CELLS), width = Math.min(keys, OVERVIEW_CELLS);
  const image = new ImageData(width, height);
  for (let i = 0; i < image.data.length; i += 4) image.data.set(BLUE, i);
  for (let query = 0; query < queries; query++) {
    const weights = weightsOf(query), strongest = strongestOf(weights), y = Math.floor(query * height / queries);
    weights.forEach((weight, column) => {
      const alpha = 4 * (y * width + Math.floor(column * width / keys)) + 3;
      image.data[alpha] = Math.max(image.data[alpha], 255 * shade(weight, strongest));
    });
  }
  Object.assign($("overview"), {width, height}).getContext("2d").putImageData(image, 0, 0);
  const ends = (name, total) => ["1", name, count(total)].map(text => make("span", text));
  $("across").replaceChildren(...ends("Token attended to", keys));
  $("down").replaceChildren(...ends("Token that attends", queries));
}

// The pointer and the keyboard.

const indexOf = target => [...$("queries").children].indexOf(target.closest("button"));

/** The token that is nearest to the chosen one in the line below it (1) or above it (-1). */
function inNextLine(step) {
  const buttons = $("queries").children, middle = i => buttons[i].offsetLeft + buttons[i].offsetWidth / 2;
  let i = row;
  while (buttons[i]?.offsetTop === buttons[row].offsetTop) i += step;
  if (!buttons[i]) return row;
  let best = i;
  for (const top = buttons[i].offsetTop; buttons[i]?.offsetTop === top; i += step) {
    if (Math.abs(middle(i) - middle(row)) < Math.abs(middle(best) - middle(row))) best = i;
  }
  return best;
}

function afterKey(key) {
  const right = $("queries").dir === "rtl" ? -1 : 1;
  switch (key) {
    case "ArrowRight": return row + right;
    case "ArrowLeft": return row - right;
    case "ArrowDown": return inNextLine(1);
    case "ArrowUp": return inNextLine(-1);
    case "PageDown": return row + MOST_ROWS;
    case "PageUp": return row - MOST_ROWS;
    case "Home": return 0;
    case "End": return view.queries.length - 1;
  }
}

$("queries").onkeydown = event => {
  const next = afterKey(event.key);
  if (next === undefined || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  hold(Math.max(0, Math.min(next, view.queries.length - 1)));
  $("queries").children[row].focus();
};

$("queries").onclick = event => {
  const query = indexOf(event.target);
  if (query < 0) return;
  hold(query);
  $("queries").children[row].focus();  // Safari gives a clicked button no focus.
};

$("queries").onmousemove = event => {
  const query = isHeld ? -1 : indexOf(event.target);
  if (query >= 0 && query !== row) show(query);
};

$("overview").onclick = event => {
  const at = (offset, size, total) => Math.max(0, Math.min(Math.floor(total * offset / size), total - 1));
  const {clientWidth, clientHeight} = $("overview");
  hold(at(event.offsetY, clientHeight, view.queries.length), at(event.offsetX, clientWidth, view.keys.length));
};

onkeydown = event => {
  if (event.key !== "Escape") return;
  isHeld = false;
  markChosen();
};

// A phone's window changes its height as you scroll, which must not move the matrix.
let pageWidth = innerWidth;
onresize = () => {
  if (innerWidth !== pageWidth) showMatrix();
  pageWidth = innerWidth;
};

$("text").textContent = data.text;
$("notes").append(...data.notes.map(note => make("li", note)));
$("ramp").style.background = `linear-gradient(to right, ${colour(0)}, ${colour(1)})`;
offer($("kind"), Object.keys(data.windows[0]).map(kind => [kind, NAMES[kind]]));
offer($("window"), data.windows.map((_, i) => [i + 1, `${i + 1} of ${data.windows.length}`]));
$("window").parentElement.hidden = data.windows.length === 1;
$("kind").onchange = $("window").onchange = chooseView;
$("layer").onchange = $("head").onchange = chooseWeights;
chooseView();
