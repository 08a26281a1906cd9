// Boxes in frame pixels. A box is {x, y, width, height}, and a frame is {width, height}.
import { clamp } from "./dom.js";

export const MIN_REGION_SIZE = 4;

/** Return the box with the opposite corners `first` and `second`. */
export const spanBox = (first, second) => ({
  x: Math.min(first.x, second.x),
  y: Math.min(first.y, second.y),
  width: Math.abs(first.x - second.x),
  height: Math.abs(first.y - second.y),
});

/** Return `box` at the position `x`, `y`, or as near to it as the frame allows. */
export const moveBox = ({ width, height }, x, y, frame) => ({
  x: clamp(x, 0, frame.width - width),
  y: clamp(y, 0, frame.height - height),
  width,
  height,
});

/** Return `box` with one field set to `value`, or as near to it as the frame allows. */
export function setBoxField(box, field, value, frame) {
  const { x, y, width, height } = { ...box, [field]: Math.round(value) };
  const size = {
    width: clamp(width, MIN_REGION_SIZE, frame.width - box.x),
    height: clamp(height, MIN_REGION_SIZE, frame.height - box.y),
  };
  return moveBox(size, x, y, frame);
}

/** @param {string} corner Such as "top-left". */
export const getOppositeCorner = ({ x, y, width, height }, corner) => ({
  x: corner.endsWith("left") ? x + width : x,
  y: corner.startsWith("top") ? y + height : y,
});
