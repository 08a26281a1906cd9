// The enlarged view. It covers the grid only, so the classes and commands work as they do there.
import { buildUrl } from "./api.js";
import { describeItem } from "./card.js";
import { createElement, getElement, setText } from "./dom.js";
import { grid } from "./grid.js";

const previewElement = getElement("preview");

// The images of the focused card and the next one, by id. Each has its own element, because one
// whose `src` changes keeps showing the previous image until the new one has loaded.
let images = new Map();

export const isPreviewOpen = () => !previewElement.hidden;

export const getPreviewImage = () => images.get(grid.focusedCard.id);

export function setPreviewOpen(isOpen) {
  previewElement.hidden = !isOpen;
  images.clear();
  renderPreview();
}

export function renderPreview() {
  const card = grid.focusedCard;
  if (!card) previewElement.hidden = true;
  if (!isPreviewOpen()) return;
  // Only the image that is shown can be selected. Selecting it renders the preview again.
  if (grid.selectedCards.size > 1) return grid.selectCards([card]);
  const index = grid.cards.indexOf(card);
  const loadImage = (id) => createElement("img", { alt: "", src: buildUrl(`image/large/${id}`) });
  images = new Map(
    grid.cards.slice(index, index + 2).map(({ id }) => [id, images.get(id) ?? loadImage(id)]),
  );
  if (!getPreviewImage().isConnected)
    getElement("preview-image").replaceChildren(getPreviewImage());
  const position = `${index + 1} of ${grid.cards.length}`;
  const caption = [describeItem(card.id).text, position, card.element.title].join(" · ");
  setText(getElement("preview-caption"), caption);
}
