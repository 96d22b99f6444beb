// What the tasks that give labels share, whatever they read: from logits to results.

import { bestIndices, sigmoid, softmax } from "../numbers.js";

const THRESHOLD = 0.5; // With several labels for an input, those at least this probable are given.

/**
 * The `topK` best, or else the best one, or all that hold if it `givesSeveral`. `areIndependent`
 * says that the labels do not compete.
 */
export function predictions(labels, logits, givesSeveral, topK, areIndependent = givesSeveral) {
  const scores = areIndependent ? logits.map(sigmoid) : softmax(logits);
  const count = givesSeveral ? scores.filter((score) => score >= THRESHOLD).length : 1;
  const chosen = bestIndices(logits, topK ?? count);
  return chosen.map((index) => ({ label: labels[index], score: scores[index] }));
}
