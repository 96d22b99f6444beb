// Just enough of WebAssembly's binary format to write the matmul. Code is nested arrays of bytes.
// An instruction is a function of the code for its operands, as in the folded text format.

import { varint } from "../bytes.js";

export const [I32, V128] = [0x7f, 0x7b];

const [FUNCTION, NO_RESULT, END, SIMD] = [0x60, 0x40, 0x0b, 0xfd];
const SECTION = { type: 1, import: 2, function: 3, export: 7, code: 10 };
const SHARED_MEMORY = [0x02, 0x03, varint(0), varint(2 ** 16)]; // Of any size up to 4 GB.

function instruction(...opcode) {
  return (...operands) => [operands, opcode];
}

function simd(number) {
  return instruction(SIMD, varint(number));
}

/** It takes an address, a constant offset and, to store, a value. No alignment is promised. */
function access(...opcode) {
  return (address, offset = 0, value = []) => [address, value, opcode, 0, varint(offset)];
}

function signed(number) {
  return number < 64 ? [number] : [(number % 128) + 128, signed(number >> 7)];
}

export const i32 = {
  const: (number) => [0x41, signed(number)],
  add: instruction(0x6a),
  lessUnsigned: instruction(0x49),
};
export const f32 = { store: access(0x38), add: instruction(0x92) };
export const v128 = {
  zero: [SIMD, 0x0c, Array(16).fill(0)],
  load: access(SIMD, 0x00),
  load8x8Signed: access(SIMD, 0x01),
  load8x8Unsigned: access(SIMD, 0x02),
  load8Splat: access(SIMD, 0x07),
  load32Splat: access(SIMD, 0x09),
  load32Zero: access(SIMD, 0x5c),
  and: simd(0x4e),
};
export const i16x8 = { splat: simd(0x10), shiftRightUnsigned: simd(0x8d) };
export const i32x4 = {
  splat: simd(0x11),
  add: simd(0xae),
  multiply: simd(0xb5),
  shiftRightUnsigned: simd(0xad),
  dot: simd(0xba),
};
export const f32x4 = {
  lane: (vector, index) => [vector, SIMD, 0x1f, index],
  fromIntegers: simd(0xfa),
  add: simd(0xe4),
  multiply: simd(0xe6),
};

/** Runs `body`, and again while `condition` holds. */
export function doWhile(body, condition) {
  return [0x03, NO_RESULT, body, condition, 0x0d, 0, END];
}

/**
 * A function of `count` 32-bit integers, over a shared memory. `write(parameters, local)` gives its
 * code. `local(type)` makes a variable, which like a parameter has the code `get` and `set(value)`.
 */
export function compile(memory, count, write) {
  const types = [];
  const local = (type) => {
    const index = varint(types.push(type) - 1);
    return { get: [0x20, index], set: (value) => [value, 0x21, index] };
  };
  const code = write(
    Array.from({ length: count }, () => local(I32)),
    local,
  );
  const locals = list(types.slice(count).map((type) => [1, type]));
  const sections = [
    [SECTION.type, [FUNCTION, list(types.slice(0, count)), list([])]],
    [SECTION.import, [name("heap"), name("memory"), SHARED_MEMORY]],
    [SECTION.function, 0],
    [SECTION.export, [name("run"), 0, 0]],
    [SECTION.code, sized([locals, code, END])],
  ].map(([id, item]) => [id, sized(list([item]))]);
  const bytes = Uint8Array.from([0x00, 0x61, 0x73, 0x6d, 1, 0, 0, 0, sections].flat(Infinity));
  return new WebAssembly.Instance(new WebAssembly.Module(bytes), { heap: { memory } }).exports.run;
}

function list(items) {
  return [varint(items.length), items];
}

function sized(code) {
  return list(code.flat(Infinity));
}

function name(text) {
  return list([...new TextEncoder().encode(text)]);
}
