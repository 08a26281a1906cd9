// DOM and text helpers.

export const getElement = (id) => document.getElementById(id);

/** Create an element. String children become text nodes, so names are never parsed as HTML. */
export function createElement(tagName, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/** Set an element's text if it differs, so that a screen reader does not announce it again. */
export function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export const clamp = (value, minimum, maximum) => Math.max(minimum, Math.min(maximum, value));

export const formatImageCount = (count) => `${count} ${count === 1 ? "image" : "images"}`;
