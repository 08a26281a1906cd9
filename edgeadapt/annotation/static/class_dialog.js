// The dialog that adds, renames and removes a class.
//
// It opens and closes without waiting for the server, so the keys of a name never run as commands.
import { getElement } from "./dom.js";
import { renameLabel } from "./history.js";
import { showNotice } from "./status.js";
import { workspace } from "./workspace.js";

const dialog = getElement("class-dialog");
const nameInput = getElement("class-name");

// The class that is being edited, or null for a new one.
let editedName = null;

/** As `normalize_class_name` in Python. */
const normalizeName = (name) =>
  name
    .toUpperCase()
    .toLowerCase()
    .replaceAll(/[\s_-]/g, " ");

/** Return why `name` cannot be used, or "". The server has the complete rules. */
function findNameProblem(name) {
  if (!name || /^\.|[/\\]/.test(name)) return "Use a name with no slash and no leading dot.";
  const existingName = workspace.current.classes.find(
    (other) => other && other !== editedName && normalizeName(other) === normalizeName(name),
  );
  return existingName ? `The class “${existingName}” exists.` : "";
}

function showHint(text, isWarning = false) {
  getElement("class-hint").textContent = text;
  getElement("class-hint").classList.toggle("warning", isWarning);
}

/** Open the dialog for the class at `index`, or without an index for a new class. */
export function openClassDialog(index) {
  editedName = workspace.current.classes[index] ?? null;
  const hasImages = [...workspace.current.items.values()].some((item) => item.label === editedName);
  getElement("class-title").textContent = editedName ? `Rename “${editedName}”` : "New class";
  getElement("submit-class").textContent = editedName ? "Rename" : "Add";
  getElement("remove-class").hidden = !editedName || hasImages;
  showHint(editedName ? "fit matches classes to the model's by name." : "");
  nameInput.value = editedName ?? "";
  dialog.showModal();
  nameInput.select();
}

function submitChange(change, notice) {
  dialog.close();
  nameInput.blur();
  workspace.submitChanges([change]);
  showNotice(notice);
}

function submitName(event) {
  event.preventDefault();
  const name = nameInput.value.trim().normalize("NFC");
  const problem = findNameProblem(name);
  if (problem) {
    showHint(problem, true);
  } else if (editedName) {
    renameLabel(editedName, name);
    const change = { type: "rename-class", name: editedName, newName: name };
    submitChange(change, `Renamed “${editedName}” to “${name}”.`);
  } else {
    submitChange({ type: "add-class", name }, `Added the class “${name}”.`);
    getElement("classes").lastChild.scrollIntoView({ block: "nearest" });
  }
}

dialog.querySelector("form").onsubmit = submitName;
getElement("cancel-class").onclick = () => dialog.close();
getElement("remove-class").onclick = () =>
  submitChange({ type: "remove-class", name: editedName }, `Removed the class “${editedName}”.`);
