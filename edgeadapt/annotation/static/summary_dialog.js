// The dialog behind Finish: what is left, what each class lacks, and the `fit` command.
import { requestJson } from "./api.js";
import { createElement, formatImageCount, getElement } from "./dom.js";
import { workspace } from "./workspace.js";

const RECOMMENDED_SHOT_COUNT = 5;

const dialog = getElement("summary-dialog");

const createCell = (text, className = "") => createElement("td", { className }, String(text));

function createClassRow(name, summary) {
  const getCount = (counts) => (Object.hasOwn(counts, name) ? counts[name] : 0);
  const shotCount = getCount(summary.shots);
  const validationCount = getCount(summary.validation);
  const missingShotCount = RECOMMENDED_SHOT_COUNT - shotCount;
  const usesValidation = [...workspace.saved.items.values()].some((item) => item.validation);
  const shotCell =
    missingShotCount > 0
      ? createCell(`${shotCount} (needs ${missingShotCount} more)`, "warning")
      : createCell(shotCount);
  const validationCell =
    usesValidation && !validationCount
      ? createCell("none", "warning")
      : createCell(validationCount);
  return createElement("tr", {}, createCell(name), shotCell, validationCell);
}

function renderSummary(summary, titlePrefix = "") {
  const { waiting, problem } = summary;
  const progress = waiting
    ? `${formatImageCount(waiting)} still to label`
    : "No image is left to label";
  getElement("summary-title").textContent = titlePrefix + progress;
  const classNames = workspace.saved.classes.filter(Boolean);
  getElement("class-counts").replaceChildren(
    ...classNames.map((name) => createClassRow(name, summary)),
  );
  getElement("fit-problem").textContent = problem ? `Not ready to fit. ${problem}` : "";
  getElement("fit-instructions").hidden = Boolean(problem);
  getElement("command").textContent = problem ? "" : summary.command;
  getElement("resume").classList.toggle("primary", Boolean(waiting || problem));
  getElement("stop").classList.toggle("primary", !waiting && !problem);
  getElement("summary").hidden = false;
}

function showSummaryError(error) {
  getElement("summary-error").textContent = error.message;
}

export async function openSummary() {
  getElement("summary-title").textContent = "Waiting for the server…";
  getElement("summary-error").textContent = "";
  getElement("summary").hidden = true;
  getElement("stop").disabled = true;
  dialog.showModal();
  await workspace.waitUntilSaved();
  try {
    renderSummary(await requestJson("summary"));
    getElement("stop").disabled = false;
  } catch (error) {
    showSummaryError(error);
  }
}

async function stopServer() {
  try {
    await workspace.waitUntilSaved();
    renderSummary(await requestJson("finish", {}), "Server stopped. ");
    workspace.stopPolling();
    getElement("summary-buttons").hidden = true;
    // Nothing behind the dialog can be saved any more.
    dialog.onclose = () => dialog.showModal();
    if (!dialog.open) dialog.showModal();
  } catch (error) {
    showSummaryError(error);
  }
}

getElement("resume").onclick = () => dialog.close();
getElement("stop").onclick = stopServer;
