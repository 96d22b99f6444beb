// The page for a picture: the chosen patch, and its weights as a heat map over the picture.

import { $, element } from "./dom.js";
import { data, numbered, offer, within } from "./menus.js";
import { Matrix, percent, shade } from "./weights.js";

const {rows, columns, others, tokens} = data;  // `others` is 1 if a class token comes before the patches.
const OVERALL = -1;  // The mean of all tokens' weights, or the class token's if the model has one.
const LISTED = 5;

let heads;  // Of the chosen layer, with their mean first. Each has the matrices `overall` and `byToken`.
let query = OVERALL, heldQuery = OVERALL;

const weightsOf = ({overall, byToken}) => query === OVERALL ? overall.row(0) : byToken?.row(query);
const patchesOf = weights => tokens.slice(others).map((_, patch) => weights.get(others + patch) ?? 0);
const placeOf = token => [Math.floor((token - others) / columns), (token - others) % columns];
const tokenAt = (row, column) => others + within(row, rows) * columns + within(column, columns);

/** The colour for a level from 0 to 1. */
function heat(level) {
  const place = level * (data.ramp.length - 1), low = Math.floor(place), high = Math.ceil(place);
  return data.ramp[low].map((value, i) => value + (place - low) * (data.ramp[high][i] - value));
}

function heatMap(name) {
  const canvas = element("canvas", {width: columns, height: rows, role: "img", ariaLabel: name});
  return element("div", {className: "picture map"}, element("img", {src: data.picture, alt: ""}), canvas);
}

function draw(map, weights) {
  const patches = patchesOf(weights), strongest = Math.max(...patches), image = new ImageData(columns, rows);
  patches.forEach((weight, patch) => image.data.set([...heat(shade(weight, strongest)), 255], 4 * patch));
  map.querySelector("canvas").getContext("2d").putImageData(image, 0, 0);
  return strongest;
}

function chooseLayer() {
  const {overall, by_token: byToken} = data.layers[$("layer").value - 1];
  heads = overall.map((x, i) => ({overall: new Matrix(x, 1), byToken: byToken[i] && new Matrix(byToken[i], tokens.length)}));
  offer($("head"), [["mean", "Mean of all"], ...numbered(heads.slice(1))]);
  $("heads").replaceChildren(...[...$("head").options].map(({value}, i) => {
    const name = i ? `Head ${i}` : "Mean", button = element("button", {}, heatMap(""), name);
    button.onclick = () => { $("head").value = value; show(query); };
    return button;
  }));
  show(query);
}

function show(token) {
  query = token;
  const all = heads.map(weightsOf);  // For its size, the page may have only a patch's mean of heads.
  all.forEach((weights, i) => {
    $("head").options[i].disabled = $("heads").children[i].hidden = !weights;
    if (weights) draw($("heads").children[i], weights);
  });
  if (!all[$("head").selectedIndex]) $("head").value = "mean";
  [...$("heads").children].forEach((button, i) => button.ariaPressed = String(i === $("head").selectedIndex));
  $("overall").ariaPressed = String(query === OVERALL);

  const [row, column] = placeOf(query), share = (part, whole) => `${100 * part / whole}%`;
  $("patch").hidden = query === OVERALL;
  Object.assign($("patch").style, {top: share(row, rows), left: share(column, columns), height: share(1, rows), width: share(1, columns)});
  const weights = all[$("head").selectedIndex], strongest = draw($("heat"), weights);
  $("ticks").replaceChildren(...[0, 0.5, 1].map(level => element("span", {}, percent(level ** 2 * strongest))));
  summarize(weights);
}

function summarize(weights) {
  const name = query === OVERALL ? data.overall : `The patch in ${tokens[query]}`;
  $("chosen").textContent = `${name} attends most to`;
  const listed = [...weights].sort((a, b) => b[1] - a[1]).slice(0, LISTED);
  $("strongest").replaceChildren(...listed.map(([key, weight]) => element("li", {}, element("span", {}, percent(weight)), tokens[key])));
  $("rest").textContent = others && weights.has(0) ? `${percent(weights.get(0))} goes to the class token, which the map leaves out.` : "";
}

function hold(token) {
  heldQuery = token;
  show(token);
}

function pointedAt({clientX, clientY}) {
  const {left, top, width, height} = $("picture").getBoundingClientRect();
  return tokenAt(Math.floor((clientY - top) / height * rows), Math.floor((clientX - left) / width * columns));
}

$("patches").onclick = event => hold(pointedAt(event));
$("patches").onmouseleave = () => show(heldQuery);
$("patches").onmousemove = event => {
  if (heldQuery === OVERALL && pointedAt(event) !== query) show(pointedAt(event));
};
$("patches").onkeydown = event => {
  const step = {ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1]}[event.key];
  if (!step || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  const [row, column] = placeOf(query);
  hold(query === OVERALL ? others : tokenAt(row + step[0], column + step[1]));
};
onkeydown = event => {
  if (event.key === "Escape") hold(OVERALL);
};

$("overall").textContent = data.overall;
$("overall").onclick = () => hold(OVERALL);
$("picture").src = data.picture;
$("picture").onload = () => $("pair").classList.toggle("coarse", $("picture").naturalWidth < 100);
$("heat").append(heatMap("The weight of each patch"));
$("ramp").style.background = `linear-gradient(to right, ${data.ramp.map(x => `rgb(${x})`)})`;
offer($("layer"), numbered(data.layers));
$("layer").value = data.layers.length;  // The last says most about what the model has found.
$("layer").onchange = chooseLayer;
$("head").onchange = () => show(query);
chooseLayer();
