// The stored weights, and their numbers and colours.

export const DARK = matchMedia("(prefers-color-scheme: dark)");

function numbers(base64) {
  const text = atob(base64), values = new Uint16Array(text.length / 2);
  for (let i = 0; i < values.length; i++) values[i] = text.charCodeAt(2 * i) | text.charCodeAt(2 * i + 1) << 8;
  return values;
}

/** One layer's head, or its mean of heads, as `packing.py` wrote it. */
export class Matrix {
  constructor(packed, queries) {
    this.roots = numbers(packed.roots);
    this.columns = packed.columns && numbers(packed.columns);
    this.perRow = this.roots.length / queries;
  }

  /** The weights that are stored for a query, as a map from their columns. */
  row(query) {
    const weights = new Map(), start = query * this.perRow;
    for (let i = 0; i < this.perRow; i++) {
      weights.set(this.columns ? this.columns[start + i] : i, (this.roots[start + i] / 65535) ** 2);
    }
    return weights;
  }
}

export const strongestOf = weights => Math.max(...weights.values());

/** From 0 to 1. The square root keeps the rest of a row visible beside one strong weight. */
export const shade = (weight, strongest) => weight ? Math.sqrt(weight / strongest) : 0;

export const blue = () => DARK.matches ? [110, 170, 255] : [13, 80, 170];

export const colour = level => `rgba(${blue()}, ${level.toFixed(3)})`;

export function percent(weight) {
  const value = 100 * weight;
  return `${Number(value < 0.1 ? value.toFixed(3) : value.toPrecision(2))}%`;
}

export function paint(box, level) {
  const isLight = DARK.matches ? level > 0.66 : level <= 0.78;
  box.style.background = colour(level);
  box.style.color = isLight ? "#000" : "#fff";
  return box;
}
