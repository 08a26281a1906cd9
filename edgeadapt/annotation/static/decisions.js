// Labeling, skipping, undo and redo. Every move that the page makes passes through this module.
import { isImageLoaded } from "./card.js";
import { formatImageCount } from "./dom.js";
import { grid } from "./grid.js";
import { hasEntry, recordMoves, reverseEntry } from "./history.js";
import { getPreviewImage, isPreviewOpen } from "./preview.js";
import { showNotice } from "./status.js";
import { PENDING_VIEW, SKIPPED_VIEW, VALIDATION_VIEW, createClassView } from "./views.js";
import { workspace } from "./workspace.js";

// A key that follows a refused one this closely was meant for a later image, so it is refused too.
const REFUSAL_INTERVAL_MS = 600;

let lastRefusal = { time: -Infinity, reason: "" };

/** Return whether to refuse the input, because of `reason` or of an input just before it. */
function refuseInput(reason) {
  const time = performance.now();
  if (!reason && time - lastRefusal.time >= REFUSAL_INTERVAL_MS) return false;
  lastRefusal = { time, reason: reason || lastRefusal.reason };
  showNotice(`Nothing changed. ${lastRefusal.reason}`, { isWarning: true });
  return true;
}

const findConnectionProblem = () => workspace.connectionError && "Labels cannot be saved now.";

/** Return why the user cannot have seen the selected images, or null. */
function findVisibilityProblem(cards, isSkip) {
  if (!isPreviewOpen() && !grid.isSelectionOnScreen()) {
    grid.scrollToFocus();
    return "The selection was off screen. Check it, and try again.";
  }
  const images = isPreviewOpen() ? [getPreviewImage()] : cards.map((card) => card.image);
  if (!images.every((image) => image.complete)) return "Wait for the image to load, and try again.";
  if (!isSkip && !images.every(isImageLoaded)) return "An image cannot be shown. Skip it.";
  return null;
}

function describeMoves(moves) {
  const getTarget = ({ after }) =>
    ({ labeled: `“${after.label}”`, skipped: "skipped", pending: "no label" })[after.status];
  const targets = [...new Set(moves.map(getTarget))].join(", ");
  const name = moves.length === 1 && workspace.current.items.get(moves[0].id)?.name;
  return name ? `${targets}: ${name}` : `${targets}: ${formatImageCount(moves.length)}`;
}

/**
 * Annotate the selected images, and select the next one.
 *
 * @param {string} status "labeled" or "skipped".
 * @param {function} getLabel Returns an item's new label, or undefined to leave the item as it is.
 */
function annotateSelection(status, getLabel) {
  const cards = grid.cards.filter((card) => grid.selectedCards.has(card));
  if (!cards.length) return showNotice("No image is selected. Click one, or press an arrow key.");
  const moves = cards
    .map((card) => workspace.current.items.get(card.id))
    .filter((item) => item && getLabel(item) !== undefined)
    .map((item) => ({
      type: "move",
      id: item.id,
      before: { status: item.status, label: item.label },
      after: { status, label: getLabel(item) },
    }));
  const problem =
    findConnectionProblem() ||
    findVisibilityProblem(cards, status === "skipped") ||
    (!moves.length && "The image has no guess to confirm, or was moved elsewhere.");
  if (refuseInput(problem)) return;
  recordMoves(moves);
  workspace.submitChanges(moves);
  showNotice(`${status === "skipped" ? "Marked" : "Labelled"} as ${describeMoves(moves)}`);
  grid.selectNext(cards[0]);
}

export function labelSelection(classIndex) {
  const name = workspace.current.classes[classIndex];
  if (name) annotateSelection("labeled", () => name);
  else refuseInput("That key has no class. Press n to add one.");
}

export function confirmPredictions() {
  const getGuess = (item) => (item.status === "pending" ? item.prediction?.label : undefined);
  annotateSelection("labeled", getGuess);
}

export function skipSelection() {
  annotateSelection("skipped", () => null);
}

/** Return the view that `item` belongs to. */
function findView(item) {
  const getClasses = () => workspace.current.classes;
  const statusView = [PENDING_VIEW, VALIDATION_VIEW, SKIPPED_VIEW].find((view) =>
    view.matches(item),
  );
  return statusView ?? createClassView(getClasses().indexOf(item.label), getClasses);
}

/** Undo or redo one decision, and select its images. */
export function stepHistory(direction) {
  if (!grid.view) return;
  if (
    refuseInput(
      findConnectionProblem() || (!hasEntry(direction) && `There is nothing to ${direction}.`),
    )
  ) {
    return;
  }
  const moves = reverseEntry(direction);
  workspace.submitChanges(moves);
  showNotice(
    `${direction === "undo" ? "Undone, back to" : "Redone, set to"} ${describeMoves(moves)}`,
  );
  const items = moves.map(({ id }) => workspace.current.items.get(id)).filter(Boolean);
  if (items.length)
    grid.revealImages(
      items.map(({ id }) => id),
      findView(items[0]),
    );
}
