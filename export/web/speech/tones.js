// Finding sounds with a pitch, which a model from scratch may have learned in place of speech.

const TONE_RATIO = 100; // Of a tone's power to that of the frequencies on either side of it.
const LOWEST_BIN = 4; // The hum of mains is lower.
const BESIDE = [3, 4, 5, 6, 7, 8]; // How many bins away those frequencies are.

/** Whether each frame, and the one before it, has a sharp peak in its spectrum. */
export function tonesIn(frames) {
  const peaks = frames.map((frame) => hasPeak(powerOf(frame)));
  return peaks.map((peak, index) => peak && Boolean(peaks[index - 1]));
}

function hasPeak(power) {
  const mean = (bin, side) => BESIDE.reduce((sum, x) => sum + (power[bin + side * x] ?? 0), 0) / BESIDE.length;
  const isPeak = (value, bin) => value > TONE_RATIO * Math.max(mean(bin, -1), mean(bin, 1));
  return power.slice(0, -BESIDE.at(-1)).some((value, bin) => bin >= LOWEST_BIN && isPeak(value, bin));
}

/** Under a Hann window, by Cooley and Tukey's transform. The frame's length is a power of 2. */
function powerOf(frame) {
  const size = frame.length;
  const [real, imaginary] = [new Float64Array(size), new Float64Array(size)];
  for (let index = 0, reversed = 0; index < size; index++) {
    real[reversed] = frame[index] * Math.sin((Math.PI * index) / (size - 1)) ** 2;
    for (let bit = size >> 1; bit && !((reversed ^= bit) & bit); ) bit >>= 1;
  }
  for (let half = 1; half < size; half *= 2) {
    for (let offset = 0; offset < half; offset++) {
      const angle = (-Math.PI * offset) / half;
      const cos = Math.cos(angle);
      const sin = Math.sin(angle);
      for (let low = offset, high = offset + half; low < size; low += 2 * half, high += 2 * half) {
        const x = real[high] * cos - imaginary[high] * sin;
        const y = real[high] * sin + imaginary[high] * cos;
        real[high] = real[low] - x;
        imaginary[high] = imaginary[low] - y;
        real[low] += x;
        imaginary[low] += y;
      }
    }
  }
  return real.subarray(0, size / 2 + 1).map((x, bin) => x * x + imaginary[bin] ** 2 + 1e-6);
}
