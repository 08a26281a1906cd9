// The steps of preprocessing.json, whose parsed content is `config`.
// An image is {data, width, height}, with uint8 RGB data. A box is {x, y, width, height}.
import sharp from "sharp";

import { averageBlocks, resizeImage, roundHalfToEven } from "./resize.js";

const clamp = (value, minimum, maximum) => Math.min(Math.max(value, minimum), maximum);

/** Decode a path or a Buffer. */
export async function decodeImage(source, config) {
  const { data, info } = await sharp(source, { ignoreIcc: !config.color_profiles })
    .autoOrient()
    .flatten({ background: "white" })
    .toColorspace("srgb")
    .raw()
    .toBuffer({ resolveWithObject: true });
  return { data, width: info.width, height: info.height };
}

/** Decode a whole frame. libjpeg's reduced scales, which sharp does not expose, average blocks. */
export async function decodeWholeFrame(source, config) {
  const frame = await decodeImage(source, config);
  const { format } = await sharp(source).metadata();
  const maxSize = Math.min(frame.width, frame.height) / (config.jpeg_min_side ?? Infinity);
  const blockSize = format === "jpeg" && [8, 4, 2].find((size) => size <= maxSize);
  return blockSize ? averageBlocks(frame, blockSize, Math.ceil) : frame;
}

/** Return the box that the model sees of a detector's box, which may have fractional pixels. */
export function addBoxMargin(box, frame, config) {
  const extendRange = (start, length, frameLength) => {
    const margin = config.box_margin * length;
    const first = clamp(roundHalfToEven(start - margin), 0, frameLength);
    return [first, clamp(roundHalfToEven(start + length + margin), 0, frameLength) - first];
  };
  const [x, width] = extendRange(box.x, box.width, frame.width);
  const [y, height] = extendRange(box.y, box.height, frame.height);
  return { x, y, width, height };
}

/** Return the boxes of a parsed regions.json, scaled to a frame of the same aspect ratio. */
export function scaleRegions({ frame: size, regions }, frame) {
  const scales = [frame.width / size.width, frame.height / size.height];
  if (Math.min(...scales) < 0.99 * Math.max(...scales)) throw createSizeError(size, frame);
  const scaleRange = (start, length, side) => {
    const scale = (value) => roundHalfToEven((value * frame[side]) / size[side]);
    const first = Math.min(scale(start), frame[side] - 1);
    return [first, Math.max(scale(start + length) - first, 1)];
  };
  return regions.map((region) => {
    const [x, width] = scaleRange(region.x, region.width, "width");
    const [y, height] = scaleRange(region.y, region.height, "height");
    return { x, y, width, height };
  });
}

/** Return the box to classify in a frame that has neither regions nor detections. */
export function getDefaultBox(frame, { crop }) {
  if (crop && (frame.width !== crop.frame_width || frame.height !== crop.frame_height)) {
    throw createSizeError({ width: crop.frame_width, height: crop.frame_height }, frame);
  }
  return crop ?? { x: 0, y: 0, width: frame.width, height: frame.height };
}

function createSizeError({ width, height }, frame) {
  return new Error(`Expected a ${width}x${height} frame, got ${frame.width}x${frame.height}.`);
}

/** Return the model's input for one box of a frame: a Uint8Array of shape (height, width, 3). */
export function preprocessBox(frame, box, config) {
  if (!(box.width > 0 && box.height > 0)) throw new Error("The box has no pixels in the frame.");
  let scales = [config.width / box.width, config.height / box.height];
  scales = scales.map((scale) => scale / config.crop_pct);
  if (config.resize === "center") scales.fill(Math.max(...scales));
  if (config.resize === "pad") scales.fill(Math.min(...scales));
  const columns = computeWindow(box.x, box.width, scales[0], config.width);
  const rows = computeWindow(box.y, box.height, scales[1], config.height);

  const visible = createImage(columns.length, rows.length, [0]);
  copyPixels(frame, columns.start, rows.start, visible, 0, 0);
  const resized = resizeImage(visible, columns.targetLength, rows.targetLength, config.upscaling);
  const input = createImage(config.width, config.height, config.fill);
  const left = Math.floor((input.width - resized.width) / 2);
  const top = Math.floor((input.height - resized.height) / 2);
  copyPixels(resized, 0, 0, input, left, top);
  return input.data;
}

/** Return the centered range of one axis that reaches the model, and its resized length. */
function computeWindow(boxStart, boxLength, scale, inputLength) {
  const length = clamp(roundHalfToEven(inputLength / scale), 1, boxLength);
  return {
    start: boxStart + Math.floor((boxLength - length) / 2),
    length,
    targetLength: clamp(roundHalfToEven(boxLength * scale), 1, inputLength),
  };
}

function createImage(width, height, color) {
  return { data: Buffer.alloc(width * height * 3, Uint8Array.from(color)), width, height };
}

/** Copy the largest rectangle that fits both images at the given offsets. */
function copyPixels(source, sourceX, sourceY, destination, x, y) {
  const width = Math.min(source.width - sourceX, destination.width - x);
  const height = Math.min(source.height - sourceY, destination.height - y);
  for (let row = 0; row < height; row++) {
    const start = ((sourceY + row) * source.width + sourceX) * 3;
    const pixels = source.data.subarray(start, start + width * 3);
    destination.data.set(pixels, ((y + row) * destination.width + x) * 3);
  }
}
