// What the page reports: the last action, whether it is saved, and errors.
import { getElement, setText } from "./dom.js";
import { workspace } from "./workspace.js";

const errorElement = getElement("error");

export function showNotice(text, { isWarning = false } = {}) {
  setText(getElement("notice"), text);
  getElement("notice").classList.toggle("warning", isWarning);
}

/** Show an error until the user dismisses it. */
export function showError(text) {
  errorElement.hidden = false;
  setText(errorElement.firstChild, text);
}

export function renderSaveStatus() {
  const { connectionError, queue } = workspace;
  const pendingText = connectionError ? `${queue.length} not saved` : `Saving ${queue.length}…`;
  setText(getElement("save-status"), queue.length ? pendingText : "All saved");
  getElement("save-status").classList.toggle("warning", Boolean(connectionError && queue.length));
  const retryText = queue.length ? " Not saved yet: keep this page open, and it will retry." : "";
  setText(getElement("connection-error"), connectionError ? connectionError + retryText : "");
  getElement("connection-error").hidden = !connectionError;
}

errorElement.lastChild.onclick = () => (errorElement.hidden = true);
