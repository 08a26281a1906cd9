// The entry point: connects the commands to their keys and buttons, and loads the workspace.
import { requestJson } from "./api.js";
import { openClassDialog } from "./class_dialog.js";
import { confirmPredictions, labelSelection, skipSelection, stepHistory } from "./decisions.js";
import { getElement } from "./dom.js";
import { grid } from "./grid.js";
import { CLASS_KEYS, bindKeys, ignoreRepeatedClicks, preventButtonFocus } from "./input.js";
import { isPreviewOpen, renderPreview, setPreviewOpen } from "./preview.js";
import { hasUnsavedRegions, openRegionEditor } from "./region_editor.js";
import { renderSidebar, runNextStep } from "./sidebar.js";
import { renderSaveStatus, showError, showNotice } from "./status.js";
import { openSummary } from "./summary_dialog.js";
import { PENDING_VIEW } from "./views.js";
import { workspace } from "./workspace.js";

// If grouping takes longer, the images are shown ungrouped until the view is opened again.
const GROUPING_TIMEOUT_MS = 5000;

const moveFocus = (event) => grid.moveFocus(event.key, event.shiftKey);

// Each command is [function, the id of its button or null, ...shortcuts].
const COMMANDS = [
  [confirmPredictions, "confirm"],
  [() => (grid.focusedCard ? confirmPredictions() : runNextStep()), null, "Enter"],
  [skipSelection, "skip", "s"],
  [() => stepHistory("undo"), "undo", "u", "Control+z"],
  [() => stepHistory("redo"), "redo", "Shift+u", "Control+Shift+z", "Control+y"],
  [() => grid.selectRemaining({ inSection: true }), "select-group", "g"],
  [() => grid.selectRemaining({ inSection: false }), null, "Control+a"],
  [moveFocus, null, "ArrowLeft", "ArrowRight", "ArrowUp", "ArrowDown"],
  [() => grid.moveFocus("ArrowLeft"), "previous-image"],
  [() => grid.moveFocus("ArrowRight"), "next-image"],
  [() => setPreviewOpen(!isPreviewOpen()), "enlarge", " "],
  [() => setPreviewOpen(false), "close-preview", "Escape"],
  [() => openClassDialog(), "new-class", "n"],
  [openRegionEditor, "edit-regions"],
  [openSummary, "finish"],
  ...[...CLASS_KEYS].map((key, index) => [() => labelSelection(index), null, key]),
];

function bindInput() {
  bindKeys(new Map(COMMANDS.flatMap(([command, , ...keys]) => keys.map((key) => [key, command]))));
  for (const [command, buttonId] of COMMANDS) if (buttonId) getElement(buttonId).onclick = command;
  preventButtonFocus();
  ignoreRepeatedClicks((button) => {
    if (button.matches(".label, #confirm, #skip, #undo, #redo")) {
      showNotice("A double click counts as one click.", { isWarning: true });
    }
  });
  addEventListener("beforeunload", (event) => {
    if (workspace.queue.length || hasUnsavedRegions()) event.preventDefault();
  });
}

function bindRendering() {
  let wasDisconnected = false;
  workspace.addEventListener("change", () => {
    if (wasDisconnected && !workspace.connectionError) {
      for (const card of grid.cards) if (card.hasFailed) card.loadImage();
      setPreviewOpen(isPreviewOpen());
    }
    wasDisconnected = Boolean(workspace.connectionError);
    grid.render();
    renderSaveStatus();
  });
  for (const source of [workspace, grid]) {
    source.addEventListener("change", renderPreview);
    source.addEventListener("change", renderSidebar);
  }
  workspace.addEventListener("reject", ({ detail }) => showError(`Not saved. ${detail}`));
  grid.addEventListener("activate", () => setPreviewOpen(true));
}

async function loadWorkspace() {
  const timeout = new Promise((resolve) => setTimeout(resolve, GROUPING_TIMEOUT_MS));
  await Promise.race([
    requestJson("group", {}).catch(({ message }) => showError(message)),
    timeout,
  ]);
  await workspace.startPolling();
  if (!grid.view) grid.openView(PENDING_VIEW);
  const hasClasses = workspace.current.classes.some(Boolean);
  showNotice(
    hasClasses
      ? "A class labels the selected images. Shift-click or Ctrl-click selects several."
      : "Start by adding your classes with New class.",
  );
}

bindInput();
bindRendering();
await loadWorkspace();
