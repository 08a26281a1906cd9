// The buttons of the views and the classes, and the next step at the end of a view.
//
// No button appears or disappears, and a new class goes last, so that none of them moves. The
// counts are those on disk.
import { openClassDialog } from "./class_dialog.js";
import { labelSelection } from "./decisions.js";
import { createElement, formatImageCount, getElement, setText } from "./dom.js";
import { grid } from "./grid.js";
import { hasEntry } from "./history.js";
import { CLASS_KEYS } from "./input.js";
import { openSummary } from "./summary_dialog.js";
import { PENDING_VIEW, SKIPPED_VIEW, VALIDATION_VIEW, createClassView } from "./views.js";
import { workspace } from "./workspace.js";

const VIEWS_BY_BUTTON = new Map([
  [getElement("pending-view"), PENDING_VIEW],
  [getElement("validation-view"), VALIDATION_VIEW],
  [getElement("skipped-view"), SKIPPED_VIEW],
]);
const classList = getElement("classes");
const [viewEndText, nextStepButton] = getElement("view-end").children;

const countMatches = ({ items }, view) => [...items.values()].filter(view.matches).length;

function createClassRow(index) {
  const view = createClassView(index, () => workspace.current.classes);
  const shortcut = createElement("kbd", {}, CLASS_KEYS[index] ?? "");
  return createElement(
    "div",
    { className: "row" },
    createElement(
      "button",
      { className: "label", onclick: () => labelSelection(index) },
      shortcut,
      createElement("span"),
    ),
    createElement("button", { className: "count", onclick: () => grid.openView(view) }),
    createElement("button", { className: "edit", onclick: () => openClassDialog(index) }, "…"),
  );
}

function renderClasses() {
  const { classes } = workspace.current;
  const shots = [...workspace.saved.items.values()].filter((item) => !item.validation);
  const shotsByLabel = Map.groupBy(shots, (item) => item.label);
  while (classList.children.length > classes.length) classList.lastChild.remove();
  for (const [index, name] of classes.entries()) {
    const row = classList.children[index] ?? classList.appendChild(createClassRow(index));
    row.classList.toggle("removed", name === null);
    const [labelButton, countButton, editButton] = row.children;
    const count = shotsByLabel.get(workspace.saved.classes[index] ?? name)?.length ?? 0;
    setText(labelButton.lastChild, name ?? "");
    setText(countButton, name === null ? "" : String(count));
    labelButton.title = name;
    countButton.title = `Review the images of ${name}`;
    countButton.ariaCurrent = String(grid.view?.classIndex === index);
    editButton.title = editButton.ariaLabel = `Rename or remove ${name}`;
  }
}

function renderNextStep() {
  const remainingCount = countMatches(workspace.current, grid.view);
  const nextView = [PENDING_VIEW, VALIDATION_VIEW].find((view) =>
    countMatches(workspace.current, view),
  );
  const text = remainingCount
    ? `${formatImageCount(remainingCount)} in this view.`
    : "No image is left in this view.";
  setText(viewEndText, text);
  setText(
    nextStepButton,
    nextView
      ? `Label ${nextView === PENDING_VIEW ? "the remaining" : "the validation"} images`
      : "Review and finish",
  );
  nextStepButton.onclick = () => (nextView ? grid.openView(nextView) : openSummary());
  getElement("view-end").hidden = Boolean(grid.focusedCard && remainingCount);
}

export function runNextStep() {
  nextStepButton.click();
}

export function renderSidebar() {
  for (const [button, view] of VIEWS_BY_BUTTON) {
    setText(button.lastChild, String(countMatches(workspace.saved, view)));
    button.ariaCurrent = String(grid.view === view);
    button.onclick = () => grid.openView(view);
  }
  for (const direction of ["undo", "redo"]) {
    getElement(direction).ariaDisabled = String(!hasEntry(direction));
  }
  renderClasses();
  if (grid.view) renderNextStep();
}
