// Changing the rate of samples, with a windowed sinc. A browser does this only for files.

const ZERO_CROSSINGS = 16; // Of the sinc, on each side.
const PASSED_SHARE = 0.97; // Of the frequencies that the lower rate can hold.
const KAISER_BETA = 9;
const MOST_PHASES = 1024;

const greatestDivisor = (a, b) => (b ? greatestDivisor(b, a % b) : a);

/** Both rates are integers. Beyond their ends, the samples count as silence. */
export function resampled(samples, from, to) {
  if (from === to) return samples;
  const cutoff = PASSED_SHARE * Math.min(to / from, 1);
  const reach = Math.ceil(ZERO_CROSSINGS / cutoff);
  // A new sample lies at one of these places between two old ones, and each has its filter.
  const phases = Math.min(to / greatestDivisor(from, to), MOST_PHASES);
  const filters = Array.from({ length: phases }, (_, i) => filterAt(i / phases, cutoff, reach));
  const result = new Float32Array(Math.round((samples.length * to) / from));
  for (let index = 0; index < result.length; index++) {
    const place = Math.round(((index * from) / to) * phases);
    const [filter, first] = [filters[place % phases], Math.floor(place / phases) - reach + 1];
    const end = Math.min(filter.length, samples.length - first);
    let sum = 0;
    for (let tap = Math.max(-first, 0); tap < end; tap++) sum += filter[tap] * samples[first + tap];
    result[index] = sum;
  }
  return result;
}

function filterAt(fraction, cutoff, reach) {
  const weights = Float64Array.from({ length: 2 * reach }, (_, tap) => {
    const distance = tap - reach + 1 - fraction;
    const angle = Math.PI * cutoff * distance;
    const window = bessel(KAISER_BETA * Math.sqrt(1 - (distance / reach) ** 2));
    return (angle ? Math.sin(angle) / angle : 1) * window;
  });
  const total = weights.reduce((sum, weight) => sum + weight);
  return weights.map((weight) => weight / total);
}

/** The modified Bessel function of order 0, by its series. */
function bessel(x) {
  let sum = 0;
  for (let [k, term] = [1, 1]; term > 1e-12; term *= (x / (2 * k++)) ** 2) sum += term;
  return sum;
}
