// Tensors as plain objects, which can be sent to a worker.

export const ARRAYS = { float32: Float32Array, int64: BigInt64Array, bool: Uint8Array };

export function tensor(type, values, dims) {
  return { type, data: ARRAYS[type].from(values, type === "int64" ? BigInt : Number), dims };
}

export function sizeOf(dims) {
  return dims.reduce((product, size) => product * size, 1);
}

/** The inputs for one text. */
export function idFeeds(ids) {
  const dims = [1, ids.length];
  return {
    input_ids: tensor("int64", ids, dims),
    attention_mask: tensor("int64", Array(ids.length).fill(1), dims),
  };
}
