// The menus, the chosen token, and what the pointer and the keyboard do.

import { $, count, element } from "./dom.js";
import { drawOverview, MOST_ROWS, showMatrix } from "./matrix.js";
import { data, numbered, offer, within } from "./menus.js";
import { afterKey, explained, fill, named, reveal } from "./tokens.js";
import { colour, DARK, Matrix, paint, percent, shade, strongestOf } from "./weights.js";

const specials = new Map(Object.entries(data.specials));

const NAMES = {encoder: "Encoder self-attention", decoder: "Decoder self-attention", cross: "Cross-attention"};
const SHIFT = "The decoder's input is its output shifted by one: it reads the start token to write the first token, " +
  "and each token to write the next. A row is named after the token that it writes.";
const NOT_CHOSEN = {tabIndex: -1, ariaPressed: "false"};
const LISTED = 5;

let views, view, matrix;  // The window's views, the one on show, and the weights of its chosen layer and head.
let row = 0, isHeld = false;
let column = 0, strongestColumns = [];  // The chosen column is the row's strongest until the reader chooses another.
const rowsLeftAt = new Map();  // So that a view has its token again when you come back to it.

// The menus.

// A model that attends at several sizes has views such as "encoder_2".
const kindOf = key => key.split("_")[0];
const viewName = key => NAMES[kindOf(key)] + key.replace(/^[a-z]+/, "").replace("_", ", size ");
const isShifted = () => data.is_shifted && $("kind").value !== "encoder" && "cross" in views;

function about(kind) {
  if (kind === "encoder") return "Each token of the input attends to the input's tokens.";
  if (kind === "cross") return `Each token of the output attends to the source. ${isShifted() ? SHIFT : ""}`;
  if (isShifted()) return `Each token of the output attends to the output before it. ${SHIFT}`;
  return "Each token attends to itself and to the tokens before it, to predict the next one.";
}

function chooseView() {
  const place = () => JSON.stringify(view.queries);  // The decoder and cross views share their rows.
  if (view) rowsLeftAt.set(place(), row);
  views = data.windows[$("window").value - 1];
  offer($("kind"), Object.keys(views).map(key => [key, viewName(key)]));
  view = views[$("kind").value];
  row = rowsLeftAt.get(place()) ?? 0;
  $("about").textContent = about(kindOf($("kind").value));
  const tip = token => specials.has(token) ? {title: specials.get(token)} : {};
  fill($("queries"), view.queries, token => element("button", {...NOT_CHOSEN, ...tip(token)}, named(token)));
  fill($("keys"), view.keys, token => element("span", tip(token), named(token), element("small", {})));
  showMeanings();
  offer($("layer"), numbered(view.layers));
  chooseWeights();
  reveal($("queries"), $("queries").children[row]);
}

function showMeanings() {
  const read = isShifted() && views.decoder ? views.decoder.keys : [];  // The heading names these.
  const meanings = [...explained([...read, ...view.keys, ...view.queries], specials)];
  $("meanings").replaceChildren(...meanings.flatMap(([name, meaning]) => [element("dt", {}, name), element("dd", {}, meaning)]));
  $("specials").hidden = !meanings.length;
}

function chooseWeights() {
  const [mean, ...heads] = view.layers[$("layer").value - 1];
  offer($("head"), [["mean", "Mean of all"], ...numbered(heads)]);
  matrix = new Matrix($("head").value === "mean" ? mean : heads[$("head").value - 1], view.queries.length);
  $("ramp").style.background = `linear-gradient(to right, ${colour(0)}, ${colour(1)})`;
  drawOverview(view, matrix);
  show(row);
}

// The chosen token.

/** With a `key`, that is the chosen column. */
function show(query, key) {
  const isNewRow = query !== row || key === undefined;
  row = query;
  const weights = matrix.row(row), ranked = [...weights].sort((a, b) => b[1] - a[1]);
  const listed = ranked.slice(0, LISTED).filter(([, weight]) => weight);
  strongestColumns = listed.map(([place]) => place);
  column = key ?? ranked[0][0];
  markChosen();
  if (isNewRow) showStrongest(listed);  // A screen reader repeats it each time.
  showKeys(weights);
  showMatrix(view, matrix, {row, column, pinned: strongestColumns, followsColumn: key !== undefined});
  const weight = weights.has(column) ? `: ${percent(weights.get(column))}.` : ": left out of the page.";
  $("cell").replaceChildren("From ", ...quoted(view.queries, row), " to ", ...quoted(view.keys, column), weight);
  $("ticks").replaceChildren(...[0, 0.5, 1].map(level => element("span", {}, percent(level ** 2 * ranked[0][1]))));
  reveal($("keys"), $("keys").children[column]);
}

function hold(query, key) {
  isHeld = true;
  show(within(query, view.queries.length), key === undefined ? key : within(key, view.keys.length));
  reveal($("queries"), $("queries").children[row]);
}

/** Only the chosen token is a tab stop. */
function markChosen() {
  const before = $("queries").querySelector(".chosen"), button = $("queries").children[row];
  if (before) Object.assign(before, NOT_CHOSEN).classList.remove("chosen");
  Object.assign(button, {tabIndex: 0, ariaPressed: String(isHeld)}).classList.add("chosen");
}

const quoted = (tokens, index) => ["“", named(tokens[index]), `” (${count(index + 1)} of ${count(tokens.length)})`];

function showStrongest(listed) {
  const token = quoted(view.queries, row);
  let heading = [...token, " attends most to"];
  if (isShifted()) {
    const read = views.decoder ? ["Reading “", named(views.decoder.keys[row]), "” to write "] : ["To write "];
    heading = [...read, ...token, ", the decoder attends most to"];
  }
  const items = listed.map(([key, weight]) => {
    const share = paint(element("span", {}, percent(weight)), shade(weight, listed[0][1]));
    const item = element("li", {}, share, named(view.keys[key]), element("small", {}, `no. ${count(key + 1)}`));
    item.dataset.column = key;
    return item;
  });
  $("chosen").replaceChildren(...heading);
  $("strongest").replaceChildren(...items);
}

function showKeys(weights) {
  const strongest = strongestOf(weights);
  $("keys").querySelector(".current")?.classList.remove("current");
  $("keys").children[column].classList.add("current");
  [...$("keys").children].forEach((box, key) => {
    // Of a long text's thousands of tokens, most have no stored weight before or after.
    if (!weights.has(key) && !box.lastChild.firstChild) return;
    box.lastChild.textContent = weights.has(key) ? percent(weights.get(key)) : "";
    if (weights.has(key)) paint(box, shade(weights.get(key), strongest));
    else box.removeAttribute("style");
  });
  const left = view.keys.length - weights.size, share = 1 - [...weights.values()].reduce((a, b) => a + b);
  $("rest").textContent = left ? `The ${count(left)} tokens without a number share ${percent(Math.max(share, 0))}.` : "";
}

// The pointer and the keyboard.

const indexIn = (list, target) => [...list.children].findIndex(child => child.contains(target));

/** `move` gives the row and the column that a key leads to, if any. A digit leads to one of the strongest columns. */
function onKeys(target, move, afterwards) {
  target.onkeydown = event => {
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    const strong = /^\d$/.test(event.key) ? strongestColumns[event.key - 1] : undefined;
    const place = strong === undefined ? move(event.key) : [row, strong];
    if (!place || place.includes(undefined)) return;
    event.preventDefault();
    hold(...place);
    afterwards?.();
  };
}

const focusChosen = () => $("queries").children[row].focus();

onKeys($("queries"), key => [afterKey($("queries"), row, key, MOST_ROWS)], focusChosen);
onKeys($("keys"), key => [row, afterKey($("keys"), column, key, MOST_ROWS)]);
onKeys($("matrix"), key => ({
  ArrowRight: [row, column + 1], ArrowLeft: [row, column - 1], Home: [row, 0], End: [row, Infinity],
  ArrowDown: [row + 1, column], ArrowUp: [row - 1, column],
  PageDown: [row + MOST_ROWS, column], PageUp: [row - MOST_ROWS, column],
})[key], () => $("matrix").querySelector(".chosen").scrollIntoView({block: "nearest"}));

$("queries").onclick = event => {
  const query = indexIn($("queries"), event.target);
  if (query < 0) return;
  hold(query);
  focusChosen();  // Safari gives a clicked button no focus.
};

$("queries").onmousemove = event => {
  const query = isHeld ? -1 : indexIn($("queries"), event.target);
  if (query >= 0 && query !== row) show(query);
};

$("keys").onclick = event => {
  const key = indexIn($("keys"), event.target);
  if (key >= 0) hold(row, key);
};

$("matrix").onclick = $("strongest").onclick = event => {
  const clicked = (name, otherwise) => Number(event.target.closest(`[data-${name}]`)?.dataset[name] ?? otherwise);
  hold(clicked("row", row), clicked("column", column));
};

$("overview").onclick = event => {
  const {clientWidth, clientHeight} = $("overview");
  const at = (share, tokens) => Math.floor(share * tokens.length);
  hold(at(event.offsetY / clientHeight, view.queries), at(event.offsetX / clientWidth, view.keys));
};

onkeydown = event => {
  if (event.key !== "Escape") return;
  isHeld = false;
  markChosen();
};

// A phone's window changes its height as you scroll, which must not move the matrix.
let pageWidth = innerWidth;
onresize = () => {
  if (innerWidth !== pageWidth) show(row);
  pageWidth = innerWidth;
};

// The strongest tokens stay at the bottom of the window, and must not cover the token that has the focus.
new ResizeObserver(() => {
  document.documentElement.style.scrollPaddingBottom = `${$("answer").offsetHeight + 8}px`;
}).observe($("answer"));

offer($("window"), data.windows.map((_, i) => [i + 1, `${i + 1} of ${data.windows.length}`]));
$("window").parentElement.hidden = data.windows.length === 1;
$("kind").onchange = $("window").onchange = chooseView;
$("layer").onchange = $("head").onchange = DARK.onchange = chooseWeights;
chooseView();
