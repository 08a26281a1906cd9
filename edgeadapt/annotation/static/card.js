// The card that shows one image in the grid, and its caption.
import { buildUrl } from "./api.js";
import { createElement, setText } from "./dom.js";
import { workspace } from "./workspace.js";

export const isImageLoaded = (image) => image.complete && image.naturalWidth > 0;

/** Return {text, state} for an image's label, or for its prediction while it has no label. */
export function describeItem(id) {
  const item = workspace.current.items.get(id);
  if (!item) return { text: "Moved elsewhere", state: "missing" };
  const savedItem = workspace.saved.items.get(id);
  const text = { labeled: item.label, skipped: "Skipped", pending: "No label" }[item.status];
  if (savedItem.status !== item.status || savedItem.label !== item.label) {
    return { text: `Not saved: ${text}`, state: "unsaved" };
  }
  if (item.status === "pending" && item.prediction) {
    const { label, score } = item.prediction;
    return { text: `${Math.round(100 * score)}% ${label}?`, state: "guess" };
  }
  return { text: item.status === "labeled" ? `✓ ${text}` : text, state: item.status };
}

export class Card {
  constructor({ id, name }) {
    this.id = id;
    this.image = createElement("img", { loading: "lazy", alt: "", draggable: false });
    this.caption = createElement("figcaption");
    // The end of a name, with the time and the region, is what distinguishes it.
    const fileName = createElement("small", {}, createElement("bdi", {}, name));
    this.element = createElement("figure", { title: name }, this.image, fileName, this.caption);
    this.image.onerror = () => this.element.classList.add("failed");
    this.loadImage();
    this.render();
  }

  get hasFailed() {
    return this.element.classList.contains("failed");
  }

  loadImage() {
    this.element.classList.remove("failed");
    this.image.src = buildUrl(`image/small/${this.id}`);
  }

  render() {
    const { text, state } = describeItem(this.id);
    setText(this.caption, text);
    if (this.element.dataset.state !== state) this.element.dataset.state = state;
  }
}
