// The region editor: draw, move and resize named boxes on a full frame, and save regions.json.
import { buildUrl, requestJson } from "./api.js";
import { clamp, createElement, getElement } from "./dom.js";
import {
  MIN_REGION_SIZE,
  getOppositeCorner,
  moveBox,
  setBoxField,
  spanBox,
} from "./region_geometry.js";
import { showError } from "./status.js";

const CORNERS = ["top-left", "top-right", "bottom-left", "bottom-right"];
// In screen pixels. A pointer that moves less than this clicks, and does not drag.
const DRAG_THRESHOLD = 3;

const dialog = getElement("region-editor");
const canvas = getElement("region-canvas");
const frameImage = canvas.querySelector("img");
const statusElement = getElement("region-status");
const fields = getElement("region-fields");

let frame = null;
let regions = [];
let selectedRegion = null;
let savedRegionsJson = "[]";
// During a drag: the pointerdown event, the region's box before it, and a function of the pointer.
let drag = null;

export const hasUnsavedRegions = () => dialog.open && JSON.stringify(regions) !== savedRegionsJson;

function createBox(region, size, ...children) {
  const box = createElement("div", { className: "box" }, ...children);
  Object.assign(box.style, {
    left: `${(100 * region.x) / size.width}%`,
    top: `${(100 * region.y) / size.height}%`,
    width: `${(100 * region.width) / size.width}%`,
    height: `${(100 * region.height) / size.height}%`,
  });
  return box;
}

function renderBoxes() {
  const boxes = regions.map((region) => {
    const box = createBox(region, frame, createElement("span", {}, region.name));
    if (region !== selectedRegion) return box;
    box.classList.add("selected");
    box.append(...CORNERS.map((corner) => createElement("i", { className: corner })));
    return box;
  });
  getElement("region-boxes").replaceChildren(...boxes);
  for (const [index, row] of [...getElement("region-list").children].entries()) {
    row.classList.toggle("selected", regions[index] === selectedRegion);
  }
  fields.disabled = !selectedRegion;
  for (const input of fields.elements) input.value = selectedRegion?.[input.name] ?? "";
  if (hasUnsavedRegions()) statusElement.textContent = "Not saved yet.";
}

function createRegionRow(region) {
  const onfocus = () => {
    selectedRegion = region;
    renderBoxes();
  };
  const oninput = (event) => {
    region.name = event.target.value;
    renderBoxes();
  };
  const onclick = () => {
    regions = regions.filter((other) => other !== region);
    selectedRegion = null;
    renderRegions();
  };
  return createElement(
    "div",
    { className: "row" },
    createElement("input", { value: region.name, ariaLabel: "Region name", onfocus, oninput }),
    createElement("button", { ariaLabel: "Remove region", onclick }, "×"),
  );
}

function renderRegions() {
  getElement("region-list").replaceChildren(...regions.map(createRegionRow));
  renderBoxes();
}

/** Return the pointer position in frame pixels, independent of the displayed size. */
function getFramePoint({ clientX, clientY }) {
  const { left, top, width, height } = frameImage.getBoundingClientRect();
  return {
    x: Math.round(clamp((clientX - left) / width, 0, 1) * frame.width),
    y: Math.round(clamp((clientY - top) / height, 0, 1) * frame.height),
  };
}

function findUnusedName() {
  let number = regions.length + 1;
  while (regions.some((region) => region.name === String(number))) number += 1;
  return String(number);
}

function startDrag(event) {
  if (event.button !== 0 || drag) return;
  const start = getFramePoint(event);
  const box = !event.shiftKey && event.target.closest("#region-boxes .box");
  const index = box ? [...box.parentNode.children].indexOf(box) : -1;
  selectedRegion = regions[index] ?? { name: findUnusedName(), ...start, width: 0, height: 0 };
  if (!box) regions.push(selectedRegion);
  const original = { ...selectedRegion };
  const anchor = box ? getOppositeCorner(original, event.target.className) : start;
  const getBox =
    box && !CORNERS.includes(event.target.className)
      ? ({ x, y }) => moveBox(original, original.x + x - start.x, original.y + y - start.y, frame)
      : (point) => spanBox(anchor, point);
  drag = { event, original, region: selectedRegion, getBox, hasMoved: false };
  canvas.setPointerCapture(event.pointerId);
}

function updateDrag(event) {
  if (drag?.event.pointerId !== event.pointerId) return;
  const distance = Math.hypot(
    event.clientX - drag.event.clientX,
    event.clientY - drag.event.clientY,
  );
  drag.hasMoved ||= distance >= DRAG_THRESHOLD;
  if (!drag.hasMoved) return;
  Object.assign(drag.region, drag.getBox(getFramePoint(event)));
  renderBoxes();
}

function endDrag(event) {
  if (drag?.event.pointerId !== event.pointerId) return;
  const { region, original } = drag;
  drag = null;
  if (Math.min(region.width, region.height) < MIN_REGION_SIZE) Object.assign(region, original);
  if (!region.width) {
    regions.pop();
    selectedRegion = null;
  }
  renderRegions();
  if (region.width && !original.width) getElement("region-list").lastChild.firstChild.select();
}

function updateField({ target }) {
  if (Number.isFinite(target.valueAsNumber)) {
    Object.assign(
      selectedRegion,
      setBoxField(selectedRegion, target.name, target.valueAsNumber, frame),
    );
  }
  renderBoxes();
}

async function loadFrame() {
  frameImage.src = buildUrl("frame");
  await frameImage.decode().catch(() => {
    throw new Error("There is no full frame to draw on. Run `edgeadapt collect` first.");
  });
  return { width: frameImage.naturalWidth, height: frameImage.naturalHeight };
}

export async function openRegionEditor() {
  let stored;
  try {
    stored = await requestJson("regions");
    frame = await loadFrame();
  } catch (error) {
    showError(error.message);
    return;
  }
  const { saved, in_use: inUse } = stored;
  const fitsFrame = (document) =>
    document?.frame.width === frame.width && document.frame.height === frame.height;
  regions = structuredClone([saved, inUse].find(fitsFrame)?.regions ?? []);
  selectedRegion = null;
  savedRegionsJson = JSON.stringify(regions);
  statusElement.textContent =
    saved && !fitsFrame(saved) ? "regions.json is for another frame size, so it is not shown." : "";
  const boxesInUse = inUse?.regions.map((region) => createBox(region, inUse.frame)) ?? [];
  getElement("regions-in-use").replaceChildren(...boxesInUse);
  getElement("in-use-hint").hidden = !inUse;
  canvas.style.setProperty("--aspect-ratio", frame.width / frame.height);
  renderRegions();
  dialog.showModal();
}

async function saveRegions() {
  const submittedJson = JSON.stringify(regions);
  statusElement.textContent = "Saving…";
  try {
    const { path } = await requestJson("regions", { frame, regions });
    savedRegionsJson = submittedJson;
    statusElement.textContent = `Saved as ${path}. Pass it as --regions to collect, with a new --out, and to predict.`;
    renderBoxes();
  } catch (error) {
    statusElement.textContent = `Not saved. ${error.message}`;
  }
}

function closeRegionEditor(event) {
  event.preventDefault();
  if (!hasUnsavedRegions() || confirm("Close without saving the regions?")) dialog.close();
}

canvas.onpointerdown = startDrag;
canvas.onpointermove = updateDrag;
canvas.onpointerup = endDrag;
canvas.onpointercancel = endDrag;
fields.onchange = updateField;
dialog.oncancel = closeRegionEditor;
getElement("save-regions").onclick = saveRegions;
getElement("close-regions").onclick = closeRegionEditor;
