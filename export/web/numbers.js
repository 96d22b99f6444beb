// Arithmetic on a model's outputs.

export function sum(values) {
  return values.reduce((total, value) => total + value, 0);
}

export function mean(values) {
  return sum(values) / values.length;
}

/** The index of the first of the highest. */
export function argmax(values) {
  return values.reduce((best, value, index) => (value > values[best] ? index : best), 0);
}

/** The indices of the highest, best first. Equal values keep their order. */
export function bestIndices(values, count = values.length) {
  // A typed array sorts with no comparing function, which for a vocabulary is many times quicker.
  const least = Float64Array.from(values).sort().at(-count);
  const leaders = [...values.keys()].filter((index) => !(values[index] < least));
  return leaders.sort((a, b) => values[b] - values[a] || 0).slice(0, count);
}

export function softmax(logits) {
  const highest = logits[argmax(logits)];
  const exponentials = Array.from(logits).map((logit) => Math.exp(logit - highest));
  const total = sum(exponentials);
  return exponentials.map((value) => value / total);
}

export function sigmoid(logit) {
  return 1 / (1 + Math.exp(-logit));
}

/** One row of a flat matrix. */
export function rowOf(matrix, index, width) {
  return matrix.subarray(index * width, (index + 1) * width);
}

/** As in 12,345. */
export function count(number) {
  return number.toLocaleString("en");
}
