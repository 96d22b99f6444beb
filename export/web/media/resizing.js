// Resizing a picture to the very bytes that Pillow gives. A canvas's filters vary with the browser.
//
// A picture is `{data, width, height, channels}`, with a byte for each channel, row after row.

const FRACTION_BITS = 22; // Pillow's weights are integers with so many bits after the point.

const sinc = (x) => (x === 0 ? 1 : Math.sin(Math.PI * x) / (Math.PI * x));

/** Keys's cubic convolution, with a slope of -0.5 at 1. */
function cubic(x) {
  const distance = Math.abs(x);
  if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
  return distance < 2 ? -0.5 * (((distance - 5) * distance + 8) * distance - 4) : 0;
}

function hamming(x) {
  if (x === 0) return 1;
  const window = Math.fround(0.54) + Math.fround(0.46) * Math.cos(Math.PI * x);
  return Math.abs(x) < 1 ? sinc(x) * window : 0;
}

// Each gives the `weight` of a pixel at some distance, which is 0 beyond its `radius`.
const FILTERS = {
  box: { radius: 0.5, weight: (x) => Number(x > -0.5 && x <= 0.5) },
  bilinear: { radius: 1, weight: (x) => Math.max(1 - Math.abs(x), 0) },
  hamming: { radius: 1, weight: hamming },
  bicubic: { radius: 2, weight: cubic },
  lanczos: { radius: 3, weight: (x) => (x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0) },
};

/**
 * The part `box` of the picture as resized to `size`, which are `[top, left, height, width]` and
 * `[height, width]`. The rest is never computed. What lies outside the picture is black.
 */
export function resized(picture, size, filter, [top, left, height, width] = [0, 0, ...size]) {
  const rows = tapsOf(picture.height, size[0], filter, top, height);
  const columns = tapsOf(picture.width, size[1], filter, left, width);
  // Each pass rounds to bytes, so their order shows in the result. This is Pillow 13's.
  const lostRows = picture.height - size[0];
  if (lostRows > Math.max(2 * (picture.width - size[1]), 0)) return across(down(picture, rows), columns);
  const read = rows.filter(({ weights }) => weights.length);
  const [first, end] = [read[0].first, read.at(-1).first + read.at(-1).weights.length];
  const stride = picture.width * picture.channels;
  const band = { ...picture, data: picture.data.subarray(first * stride, end * stride), height: end - first };
  return down(across(band, columns), rows.map((tap) => ({ ...tap, first: tap.first - first })));
}

/** For each of `count` new pixels from `start`: the `first` old one that it reads, and `weights`. */
function tapsOf(oldSize, newSize, filter, start, count) {
  const tap = (filter === "nearest" ? nearestTaps : filterTaps)(oldSize, newSize, FILTERS[filter]);
  return Array.from({ length: count }, (_, index) => {
    const place = start + index;
    return place < 0 || place >= newSize ? { first: 0, weights: new Int32Array() } : tap(place);
  });
}

/** When it shrinks a picture, the filter grows as much, which is the antialiasing. */
function filterTaps(oldSize, newSize, { radius, weight }) {
  const scale = oldSize / newSize;
  const growth = Math.max(scale, 1);
  return (place) => {
    const centre = (place + 0.5) * scale;
    const first = Math.max(Math.trunc(centre - radius * growth + 0.5), 0);
    const end = Math.min(Math.trunc(centre + radius * growth + 0.5), oldSize);
    const at = (_, index) => weight((first + index - centre + 0.5) * (1 / growth));
    const shares = Array.from({ length: end - first }, at);
    const total = shares.reduce((sum, share) => sum + share, 0) || 1;
    const fixed = (share) => (share / total) * 2 ** FRACTION_BITS;
    const rounded = (number) => Math.trunc(number + Math.sign(number) / 2);
    return { first, weights: Int32Array.from(shares.map(fixed), rounded) };
  };
}

/** Pillow adds up its steps, which decides where a centre falls just between two pixels. */
function nearestTaps(oldSize, newSize) {
  const step = oldSize / newSize;
  let [reached, centre] = [0, step / 2];
  return (place) => {
    for (; reached < place; reached++) centre += step;
    return { first: Math.trunc(centre), weights: Int32Array.of(2 ** FRACTION_BITS) };
  };
}

function across({ data, width, height, channels }, taps) {
  const result = new Uint8ClampedArray(height * taps.length * channels);
  let end = 0;
  for (let row = 0; row < height; row++) {
    for (const { first, weights } of taps) {
      const start = (row * width + first) * channels;
      for (let channel = 0; channel < channels; channel++) {
        result[end++] = weighted(data, start + channel, channels, weights);
      }
    }
  }
  return { data: result, width: taps.length, height, channels };
}

function down({ data, width, channels }, taps) {
  const stride = width * channels;
  const result = new Uint8ClampedArray(taps.length * stride);
  let end = 0;
  for (const { first, weights } of taps) {
    for (let place = 0; place < stride; place++) {
      result[end++] = weighted(data, first * stride + place, stride, weights);
    }
  }
  return { data: result, width, height: taps.length, channels };
}

function weighted(data, start, stride, weights) {
  let sum = 1 << (FRACTION_BITS - 1);
  for (let index = 0; index < weights.length; index++) {
    sum = (sum + Math.imul(data[start + index * stride], weights[index])) | 0;
  }
  return sum >> FRACTION_BITS;
}
