// `MatMulNBits` and `MatMulIntegerToFloat`: inputs times weights of eight or four bits, in integer
// arithmetic. The second has one block for each column, and takes inputs that are rounded already.

import { ELEMENT_TYPES } from "../protobuf.js";
import { sizeOf } from "../tensors.js";
import { BLOCK_TRAILER_BYTES, compileKernel } from "./matmul-kernel.js";

const MAX_ROWS_TOGETHER = 4;

/** For all matrices of one shape, as `step/plan.js` describes it. */
export class QuantizedMatmul {
  #runtime;
  #shape;
  #kernels = []; // By the number of rows that they take.

  constructor(runtime, shape) {
    this.#runtime = runtime;
    this.#shape = { ...shape, blocks: Math.ceil(shape.depth / shape.blockSize) };
  }

  /** Takes the inputs of `MatMulNBits`, and gives its output. Each row depends on no other. */
  runBlocks([input, weights, scales, zeroPoints, , bias]) {
    const runtime = this.#runtime;
    const { depth, columns } = this.#shape;
    const output = this.#multiply(input, weights, scales, zeroPoints, (row, pointer, size) => {
      const values = runtime.view(Float32Array, input.pointer + 4 * row * depth, depth);
      this.#round(values, pointer, size);
    });
    if (bias) {
      const sums = runtime.view(Float32Array, output.pointer, sizeOf(output.dims));
      const terms = runtime.view(Float32Array, bias.pointer, columns);
      for (let index = 0; index < sums.length; index++) sums[index] += terms[index % columns];
    }
    return output;
  }

  /** The same for `MatMulIntegerToFloat`, whose weights must lie column by column. */
  runColumns([input, weights, inputScales, scales, middle]) {
    const runtime = this.#runtime;
    const { depth } = this.#shape;
    const [zero] = runtime.view(Uint8Array, middle.pointer, 1);
    const stride = sizeOf(inputScales.dims) > 1 ? 4 : 0;
    return this.#multiply(input, weights, scales, null, (row, pointer) => {
      const levels = runtime.view(Uint8Array, input.pointer + row * depth, depth);
      const shorts = runtime.view(Int16Array, pointer, depth);
      for (let i = 0; i < depth; i++) shorts[i] = levels[i] - zero;
      const [scale] = runtime.view(Float32Array, inputScales.pointer + stride * row, 1);
      runtime.view(Float32Array, pointer + 2 * depth, 2).set([0, scale]);
    });
  }

  /** Turns weights that lie row by row into such that lie column by column, in their place. */
  transpose({ pointer }) {
    const { depth, columns } = this.#shape;
    const copy = this.#runtime.allocate(depth * columns); // An array would linger as garbage.
    const view = (start) => this.#runtime.view(Uint8Array, start, depth * columns);
    const [bytes, byRow] = [view(pointer), view(copy)];
    byRow.set(bytes);
    for (let column = 0, place = 0; column < columns; column++) {
      for (let row = 0; row < depth; row++) bytes[place++] = byRow[row * columns + column];
    }
    this.#runtime.free(copy);
  }

  /** `writeRow` puts a row of the input at a pointer, as the kernel takes it. */
  #multiply(input, weights, scales, zeroPoints, writeRow) {
    const runtime = this.#runtime;
    const { columns, blocks, blockSize } = this.#shape;
    const leading = input.dims.slice(0, -1);
    const rows = sizeOf(leading);
    const rowBytes = blocks * (2 * blockSize + BLOCK_TRAILER_BYTES);
    const output = runtime.createTensor(
      ELEMENT_TYPES.float32,
      [...leading, columns],
      4 * rows * columns,
    );
    const rounded = runtime.allocate(MAX_ROWS_TOGETHER * rowBytes);

    for (let first = 0; first < rows; first += MAX_ROWS_TOGETHER) {
      const count = Math.min(MAX_ROWS_TOGETHER, rows - first);
      for (let row = 0; row < count; row++) {
        writeRow(first + row, rounded + row * rowBytes, rowBytes);
      }
      const target = output.pointer + 4 * first * columns;
      this.#kernel(count)(
        rounded,
        weights.pointer,
        scales.pointer,
        zeroPoints?.pointer ?? 0,
        target,
      );
    }
    runtime.free(rounded);
    return output;
  }

  /** A tensor of four-bit zero points with a byte for each, which is how the kernel reads them. */
  widened(zeroPoints) {
    const runtime = this.#runtime;
    const { columns, blocks } = this.#shape;
    const wide = runtime.createTensor(ELEMENT_TYPES.uint8, [columns, blocks], columns * blocks);
    const stride = Math.ceil(blocks / 2);
    const packed = runtime.view(Uint8Array, zeroPoints.pointer, columns * stride);
    const bytes = runtime.view(Uint8Array, wide.pointer, columns * blocks);
    for (let column = 0; column < columns; column++) {
      for (let block = 0; block < blocks; block++) {
        const pair = packed[column * stride + (block >> 1)];
        bytes[column * blocks + block] = block % 2 ? pair >> 4 : pair & 15;
      }
    }
    return wide;
  }

  #kernel(rows) {
    // Each row and column needs two vector registers, of which x86 has 16.
    const together = [rows === 1 ? 4 : 2, 2, 1].find((count) => this.#shape.columns % count === 0);
    this.#kernels[rows] ??= compileKernel(this.#runtime.memory, this.#shape, rows, together);
    return this.#kernels[rows];
  }

  /** Writes a row of the input as the kernel takes it. */
  #round(values, pointer, size) {
    const { bits, inputBits, blockSize, hasZeroPoints } = this.#shape;
    const shorts = this.#runtime.view(Int16Array, pointer, size / 2).fill(0);
    const integers = this.#runtime.view(Int32Array, pointer, size / 4);
    const floats = this.#runtime.view(Float32Array, pointer, size / 4);
    const highest = 2 ** (inputBits - 1) - 1;
    const zeroPoint = hasZeroPoints ? 1 : 2 ** (bits - 1); // Or else the kernel multiplies by it.

    for (let start = 0, place = 0; start < values.length; start += blockSize) {
      const count = Math.min(blockSize, values.length - start);
      let largest = 0;
      for (let i = 0; i < count; i++) largest = Math.max(largest, Math.abs(values[start + i]));
      const factor = largest ? Math.fround(highest / largest) : 0;
      let sum = 0;
      for (let i = 0; i < count; i++) {
        const integer = Math.floor(values[start + i] * factor + 0.5);
        // With four bits, the eight even places of every 16 come before the odd ones.
        shorts[place + (bits === 8 ? i : (i & ~15) + 8 * (i & 1) + ((i & 15) >> 1))] = integer;
        sum += integer;
      }
      place += blockSize;
      integers[place / 2] = -zeroPoint * sum;
      floats[place / 2 + 1] = largest / highest;
      place += BLOCK_TRAILER_BYTES / 2;
    }
  }
}
