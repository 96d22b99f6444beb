// The inner loops of a matmul with quantized weights, in WebAssembly's 128-bit vectors.
//
// The weights lie as `MatMulNBits` has them: column by column, in blocks that each have a scale.
// A row of the input lies in the same blocks: a block's 16-bit integers, then a 32-bit correction
// for the weights' zero point, and then its scale.

import { compile, doWhile, f32, f32x4, i16x8, I32, i32, i32x4, V128, v128 } from "./assembler.js";

export const BLOCK_TRAILER_BYTES = 8;

// The weights in a turn of the inner loop. With more, V8 runs out of registers.
export const STRIDE = 16;

/**
 * A function that multiplies `rows` rows of the input with all columns, `together` at a time.
 * It takes pointers to the input, the weights, their scales and zero points, and the output.
 */
export function compileKernel(memory, shape, rows, together) {
  const { bits, blockSize, blocks, columns, hasZeroPoints, isSigned } = shape;
  const inputBlock = 2 * blockSize + BLOCK_TRAILER_BYTES;
  const inputRow = blocks * inputBlock;
  // The columns that go together lie far apart, so each is one long run, which processors prefetch.
  const gap = columns / together;
  const [gapBlocks, gapBytes] = [gap * blocks, (gap * blocks * blockSize * bits) / 8];

  return compile(memory, 5, ([start, weights, scales, zeroPoints, output], local) => {
    const [input, blockEnd, inputEnd, outputEnd] = range(4).map(() => local(I32));
    const [values, fifteens] = [local(V128), local(V128)];
    const unpacked = range(together).map(() => local(V128));
    const cells = range(rows).flatMap((row) =>
      range(together).map((column) => ({ row, column, dot: local(V128), total: local(V128) })),
    );
    const advance = (place, bytes) => place.set(i32.add(place.get, i32.const(bytes)));

    const startBlock = ({ row, column, dot }) => {
      const correction = v128.load32Zero(input.get, row * inputRow + 2 * blockSize);
      if (!hasZeroPoints) return dot.set(correction);
      const repeated = v128.load8Splat(zeroPoints.get, column * gapBlocks);
      return dot.set(i32x4.multiply(correction, i32x4.shiftRightUnsigned(repeated, i32.const(24))));
    };

    // With four bits, eight bytes hold 16 weights: the even ones low, and the odd ones high.
    const eightWeights = (column, group) => {
      const offset = column * gapBytes + (bits === 8 ? 8 * group : 0);
      if (isSigned) return v128.load8x8Signed(weights.get, offset);
      const bytes = v128.load8x8Unsigned(weights.get, offset);
      if (bits === 8) return bytes;
      return group % 2
        ? i16x8.shiftRightUnsigned(bytes, i32.const(4))
        : v128.and(bytes, fifteens.get);
    };

    const addEight = (group) => [
      unpacked.map((vector, column) => vector.set(eightWeights(column, group))),
      cells.map(({ row, column, dot }) => [
        column === 0 ? values.set(v128.load(input.get, row * inputRow + 16 * group)) : [],
        dot.set(i32x4.add(dot.get, i32x4.dot(unpacked[column].get, values.get))),
      ]),
    ];

    const endBlock = ({ row, column, dot, total }) => {
      const scale = f32x4.multiply(
        v128.load32Splat(input.get, row * inputRow + 4),
        v128.load32Splat(scales.get, 4 * column * gapBlocks),
      );
      return total.set(f32x4.add(total.get, f32x4.multiply(f32x4.fromIntegers(dot.get), scale)));
    };

    const store = ({ row, column, total }) => {
      const lanes = range(4).map((lane) => f32x4.lane(total.get, lane));
      const sum = lanes.reduce((first, second) => f32.add(first, second));
      return f32.store(output.get, 4 * (row * columns + column * gap), sum);
    };

    const stride = [
      range(STRIDE / 8).map(addEight),
      advance(input, 2 * STRIDE),
      advance(weights, (STRIDE * bits) / 8),
    ];
    const block = [
      cells.map(startBlock),
      blockEnd.set(i32.add(input.get, i32.const(2 * blockSize))),
      doWhile(stride, i32.lessUnsigned(input.get, blockEnd.get)),
      cells.map(endBlock),
      advance(input, BLOCK_TRAILER_BYTES),
      advance(scales, 4),
      advance(zeroPoints, 1),
    ];
    const someColumns = [
      input.set(start.get),
      cells.map(({ total }) => total.set(v128.zero)),
      doWhile(block, i32.lessUnsigned(input.get, inputEnd.get)),
      cells.map(store),
      advance(output, 4),
    ];
    return [
      fifteens.set(i16x8.splat(i32.const(15))),
      inputEnd.set(i32.add(start.get, i32.const(inputRow))),
      outputEnd.set(i32.add(output.get, i32.const(4 * gap))),
      doWhile(someColumns, i32.lessUnsigned(output.get, outputEnd.get)),
    ];
  });
}

function range(count) {
  return [...Array(count).keys()];
}
