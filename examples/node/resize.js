// The runtime's anti-aliased resize. An image is {data, width, height}, with uint8 RGB data.

const CHANNEL_COUNT = 3;
// The largest downscaling factor that one interpolation step applies without visible aliasing.
const MAX_DIRECT_DOWNSCALE = 1.125;

// A filter maps an output index to the [input index, weight] pairs of one axis.
const createKernelFilter = (radius, getWeight) => (index, factor) => {
  const center = (index + 0.5) * factor - 0.5;
  const first = Math.floor(center) - radius + 1;
  return Array.from({ length: 2 * radius }, (_, offset) => [
    first + offset,
    getWeight(Math.abs(first + offset - center)),
  ]);
};

const FILTERS = {
  bilinear: createKernelFilter(1, (distance) => 1 - distance),
  // OpenCV's cubic kernel, with a = -0.75.
  bicubic: createKernelFilter(2, (distance) =>
    distance <= 1
      ? (1.25 * distance - 2.25) * distance ** 2 + 1
      : -0.75 * (distance - 1) * (distance - 2) ** 2,
  ),
  area(index, factor) {
    const start = index * factor;
    const end = start + factor;
    return Array.from({ length: Math.ceil(end) - Math.floor(start) }, (_, offset) => {
      const position = Math.floor(start) + offset;
      return [position, (Math.min(position + 1, end) - Math.max(position, start)) / factor];
    });
  },
};

/** Round as Python does: a half goes to the even neighbor. */
export function roundHalfToEven(value) {
  return Math.abs(value % 1) === 0.5 ? 2 * Math.round(value / 2) : Math.round(value);
}

// OpenCV interpolates linearly with 11-bit weights, and truncates the intermediate values. That
// changes a pixel by at most 1, which is enough to move a score by a few hundredths.
const toFixedPoint = (weight) => roundHalfToEven(2048 * weight);

function sumFixedPoint(getPixel, rowTaps, columnTaps) {
  let sum = 0;
  for (const row of rowTaps) {
    let rowSum = 0;
    for (const column of columnTaps) rowSum += column.fixedWeight * getPixel(row, column);
    sum += (row.fixedWeight * (rowSum >> 4)) >> 16;
  }
  return (sum + 2) >> 2;
}

function sumFloatingPoint(getPixel, rowTaps, columnTaps) {
  let sum = 0;
  for (const row of rowTaps) {
    for (const column of columnTaps) sum += row.weight * column.weight * getPixel(row, column);
  }
  return Math.round(sum);
}

/** Apply a filter along both axes. Indices beyond an edge repeat the pixel at that edge. */
function resampleImage(image, width, height, filter) {
  const listTaps = (length, inputLength, stride) =>
    Array.from({ length }, (_, index) =>
      filter(index, inputLength / length).map(([position, weight]) => ({
        offset: stride * Math.min(Math.max(position, 0), inputLength - 1),
        weight,
        fixedWeight: toFixedPoint(weight),
      })),
    );
  const sumTaps = filter === FILTERS.bilinear ? sumFixedPoint : sumFloatingPoint;
  const allColumnTaps = listTaps(width, image.width, CHANNEL_COUNT);
  const channelReaders = [0, 1, 2].map(
    (channel) => (row, column) => image.data[row.offset + column.offset + channel],
  );
  const data = new Uint8ClampedArray(width * height * CHANNEL_COUNT);
  let index = 0;
  for (const rowTaps of listTaps(height, image.height, image.width * CHANNEL_COUNT)) {
    for (const columnTaps of allColumnTaps) {
      for (const getPixel of channelReaders) data[index++] = sumTaps(getPixel, rowTaps, columnTaps);
    }
  }
  return { data, width, height };
}

/** Average blocks of `size` x `size` pixels. `round` decides whether to keep a partial block. */
export function averageBlocks(image, size, round) {
  const filter = (index) =>
    Array.from({ length: size }, (_, offset) => [size * index + offset, 1 / size]);
  return resampleImage(image, round(image.width / size), round(image.height / size), filter);
}

/**
 * Resize an image, ignoring its aspect ratio.
 *
 * @param {string} upscaling "bilinear" or "bicubic".
 */
export function resizeImage(image, width, height, upscaling) {
  const factors = [image.width / width, image.height / height];
  const factor = Math.max(...factors);
  const hasEvenSides = image.width % 2 === 0 && image.height % 2 === 0;
  if (Math.min(...factors) >= 2 && (hasEvenSides || factor > 4 * MAX_DIRECT_DOWNSCALE)) {
    return resizeImage(averageBlocks(image, 2, roundHalfToEven), width, height, upscaling);
  }
  if (factor <= MAX_DIRECT_DOWNSCALE)
    return resampleImage(image, width, height, FILTERS[upscaling]);
  const multiple = [2, 4].find((candidate) => factor <= candidate * MAX_DIRECT_DOWNSCALE);
  // Without such a multiple the aspect ratio is extreme, and only the longer side is averaged.
  const intermediate = multiple
    ? resampleImage(image, multiple * width, multiple * height, FILTERS.bilinear)
    : resampleImage(
        image,
        Math.min(width, image.width),
        Math.min(height, image.height),
        FILTERS.area,
      );
  return resizeImage(intermediate, width, height, upscaling);
}
