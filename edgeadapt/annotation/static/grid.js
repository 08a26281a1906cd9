// The grid of cards, and the selection.
//
// A card stays where it is until the user opens a view again. A label is written on its card, so a
// wrong one is visible, and no other image moves under the pointer or into the selection.
import { Card } from "./card.js";
import { clamp, createElement, getElement } from "./dom.js";
import { PENDING_VIEW, createSections, sortByScore } from "./views.js";
import { workspace } from "./workspace.js";

// The images after the focus are loaded early, so that fast labeling does not wait for them.
const PRELOADED_CARD_COUNT = 16;

const gridElement = getElement("grid");

const listSectionElements = (card) => [...card.element.parentNode.children];

/** Dispatches "change" when the view or the selection changes, and "activate" on a double click. */
class Grid extends EventTarget {
  /** The open view, or null until the workspace has loaded. */
  view = null;
  cards = [];
  selectedCards = new Set();
  focusedCard = null;
  // The last section, while it collects new images and the user has not selected any of them.
  #newSection = null;

  /** Lay out `view` with the images `extraIds`, and select those, or else the first image. */
  openView(view, extraIds = []) {
    const ids = new Set(extraIds);
    const items = [...workspace.current.items.values()].filter(
      (item) => view.matches(item) || ids.has(item.id),
    );
    this.view = view;
    this.cards = [];
    this.#newSection = null;
    gridElement.replaceChildren();
    for (const section of createSections(view, items)) {
      this.#appendSection(
        section.title,
        section.items.map((item) => this.#createCard(item)),
      );
    }
    getElement("scroller").scrollTop = 0;
    this.selectCards(
      ids.size ? this.cards.filter(({ id }) => ids.has(id)) : this.cards.slice(0, 1),
    );
  }

  /** Update the captions, and append the images that have entered the view. */
  render() {
    if (!this.view) return;
    for (const card of this.cards) card.render();
    const shownIds = new Set(this.cards.map((card) => card.id));
    const newItems = [...workspace.current.items.values()].filter(
      (item) => this.view.matches(item) && !shownIds.has(item.id),
    );
    if (!newItems.length) return;
    const cards = newItems.map((item) => this.#createCard(item));
    if (this.#newSection) {
      cards.push(...this.cards.splice(-this.#newSection.lastChild.children.length));
      this.#newSection.remove();
    }
    const entries = cards.map((card) => ({ ...workspace.current.items.get(card.id), card }));
    const title = this.view === PENDING_VIEW ? "New, least sure first" : "New";
    this.#newSection = this.#appendSection(
      title,
      sortByScore(entries).map(({ card }) => card),
    );
  }

  /** Return whether a card's image still belongs to the view, and so awaits a decision. */
  matchesView(card) {
    const item = workspace.current.items.get(card.id);
    return Boolean(item && this.view.matches(item));
  }

  selectCards(cards, cardToFocus = cards.at(-1)) {
    for (const card of this.selectedCards) card.element.classList.remove("selected");
    this.selectedCards = new Set(cards);
    for (const card of cards) {
      card.element.classList.add("selected");
      if (this.#newSection?.contains(card.element)) this.#newSection = null;
    }
    this.focusedCard = cardToFocus ?? null;
    const index = this.cards.indexOf(cardToFocus) + 1;
    for (const card of [...cards, ...this.cards.slice(index, index + PRELOADED_CARD_COUNT)]) {
      card.image.loading = "eager";
    }
    this.scrollToFocus();
    this.dispatchEvent(new Event("change"));
  }

  /** Select the images `ids`, in another view if the open one lacks any of them. */
  revealImages(ids, fallbackView) {
    const idSet = new Set(ids);
    const cards = this.cards.filter((card) => idSet.has(card.id));
    if (cards.length === ids.length) this.selectCards(cards, cards[0]);
    else this.openView(fallbackView, ids);
  }

  /** Select the first image after `card` that awaits a decision, or nothing. */
  selectNext(card) {
    const laterCards = this.cards.slice(this.cards.indexOf(card) + 1);
    const nextCard = laterCards.find((other) => this.matchesView(other));
    this.selectCards(nextCard ? [nextCard] : []);
    if (!nextCard) getElement("view-end").scrollIntoView({ block: "nearest" });
  }

  /** Select the images that await a decision: all of them, or those in the focused section. */
  selectRemaining({ inSection }) {
    if (inSection && !this.focusedCard) return;
    const elements = inSection && new Set(listSectionElements(this.focusedCard));
    const cards = this.cards.filter(
      (card) => this.matchesView(card) && (!elements || elements.has(card.element)),
    );
    if (cards.length)
      this.selectCards(cards, cards.includes(this.focusedCard) ? this.focusedCard : cards[0]);
  }

  /** @param {string} arrowKey The `key` of an arrow key's event. */
  moveFocus(arrowKey, extendSelection = false) {
    const card = this.focusedCard
      ? this.#findNeighbor(this.focusedCard, arrowKey)
      : (this.cards.find((other) => this.matchesView(other)) ?? this.cards.at(-1));
    if (card) this.selectCards(extendSelection ? [...this.selectedCards, card] : [card], card);
  }

  scrollToFocus() {
    this.focusedCard?.element.scrollIntoView({ block: "nearest" });
  }

  /** Return whether the center of a selected image is inside the scrolled area. */
  isSelectionOnScreen() {
    const { top, bottom } = getElement("scroller").getBoundingClientRect();
    return [this.focusedCard, ...this.selectedCards].some((card) => {
      if (!this.selectedCards.has(card)) return false;
      const { y, height } = card.image.getBoundingClientRect();
      return top <= y + height / 2 && y + height / 2 <= bottom;
    });
  }

  #findNeighbor(card, arrowKey) {
    const step = arrowKey === "ArrowLeft" || arrowKey === "ArrowUp" ? -1 : 1;
    const index = this.cards.indexOf(card);
    if (arrowKey === "ArrowLeft" || arrowKey === "ArrowRight") {
      return this.cards[clamp(index + step, 0, this.cards.length - 1)];
    }
    // The card in the adjacent row that is nearest to this column. Rows can be incomplete.
    const { x, y } = card.element.getBoundingClientRect();
    let nearest = null;
    for (let other = index + step; this.cards[other]; other += step) {
      const bounds = this.cards[other].element.getBoundingClientRect();
      if (bounds.y === y) continue;
      if (nearest && bounds.y !== nearest.y) break;
      const distance = Math.abs(bounds.x - x);
      if (!nearest || distance < nearest.distance) {
        nearest = { card: this.cards[other], y: bounds.y, distance };
      }
    }
    return nearest?.card ?? card;
  }

  #createCard(item) {
    const card = new Card(item);
    card.element.onclick = (event) => this.#handleClick(card, event);
    return card;
  }

  #appendSection(title, cards) {
    const container = createElement("div", { className: "cards" });
    for (const card of cards) {
      container.append(card.element);
      this.cards.push(card);
    }
    const heading = createElement("h2", {}, title);
    return gridElement.appendChild(createElement("section", {}, heading, container));
  }

  #handleClick(card, event) {
    if (card.hasFailed) card.loadImage();
    const scroller = getElement("scroller");
    const { scrollTop } = scroller;
    if (event.shiftKey && this.focusedCard) {
      const indices = [this.focusedCard, card].map((other) => this.cards.indexOf(other));
      const range = this.cards.slice(Math.min(...indices), Math.max(...indices) + 1);
      this.selectCards([...this.selectedCards, ...range], card);
    } else if (event.ctrlKey || event.metaKey) {
      const otherCards = [...this.selectedCards].filter((other) => other !== card);
      this.selectCards(this.selectedCards.has(card) ? otherCards : [...otherCards, card]);
    } else {
      this.selectCards([card]);
      if (event.detail === 2) this.dispatchEvent(new Event("activate"));
    }
    // Scrolling would put another card under the second click of a double click.
    scroller.scrollTop = scrollTop;
  }
}

export const grid = new Grid();
