// The page's copy of the workspace, and the queue of changes that the server has not confirmed.
//
// A state is {items, classes}. `items` maps ids to images, as AnnotationStore describes them, and
// `classes` has null at the index of a removed class. A change is one of:
//   {type: "move", id, before, after}, where `before` and `after` are {status, label}
//   {type: "add-class", name}, {type: "rename-class", name, newName}, {type: "remove-class", name}
// One batch of changes is in flight at a time, so the server applies them in input order.
import { NO_RESPONSE_MESSAGE, requestJson, requestJsonIfChanged } from "./api.js";

const POLL_INTERVAL_MS = 3000;
const RETRY_INTERVAL_MS = 1000;
const STALL_TIMEOUT_MS = 4000;
const MAX_BATCH_LENGTH = 500;
const EMPTY_STATE = { items: new Map(), classes: [] };

const sleep = (duration) => new Promise((resolve) => setTimeout(resolve, duration));

function applyChange({ items, classes }, change) {
  if (change.type === "move") {
    if (items.has(change.id)) items.set(change.id, { ...items.get(change.id), ...change.after });
    return;
  }
  const index = classes.indexOf(change.name);
  if (change.type === "add-class") {
    if (index < 0) classes.push(change.name);
    return;
  }
  const label = change.newName ?? null;
  if (index >= 0) classes[index] = label;
  for (const [id, item] of items) {
    const updatedItem = { ...item };
    if (item.label === change.name) updatedItem.label = label;
    if (item.prediction?.label === change.name) {
      updatedItem.prediction = label && { ...item.prediction, label };
    }
    items.set(id, updatedItem);
  }
}

/** Dispatches "change" after any update, and "reject" with the server's reason as `detail`. */
class Workspace extends EventTarget {
  /** The state on disk. */
  saved = EMPTY_STATE;
  /** The state on disk with the queued changes applied. */
  current = this.saved;
  /** Why changes cannot be saved at the moment, or null. */
  connectionError = null;
  queue = [];
  #batchCount = 0;
  #etag = null;
  #isPolling = true;

  submitChanges(changes) {
    const wasIdle = !this.queue.length;
    this.queue = this.queue.concat(changes);
    this.#notifyListeners();
    if (wasIdle) this.#sendQueue();
  }

  /** Resolve when the queue is empty. */
  async waitUntilSaved() {
    while (this.queue.length) {
      await new Promise((resolve) => this.addEventListener("change", resolve, { once: true }));
    }
  }

  /** Read the state, and keep reading it, because `serve` and other tabs change it too. */
  async startPolling() {
    await this.#pollState();
    while (this.saved === EMPTY_STATE) {
      await sleep(RETRY_INTERVAL_MS);
      await this.#pollState();
    }
    this.#pollPeriodically();
  }

  stopPolling() {
    this.#isPolling = false;
  }

  async #pollPeriodically() {
    while (this.#isPolling) {
      await sleep(POLL_INTERVAL_MS);
      if (this.#isPolling && !document.hidden) await this.#pollState();
    }
  }

  async #pollState() {
    if (this.queue.length) return;
    const batchCount = this.#batchCount;
    const [update, error] = await requestJsonIfChanged("state", this.#etag).then(
      (response) => [response, null],
      ({ message }) => [null, message],
    );
    // A batch that was sent in the meantime may be newer than this response.
    if (batchCount !== this.#batchCount) return;
    if (!update && error === this.connectionError) return;
    if (update) this.#storeState(update.content, update.etag);
    this.#setConnectionError(error);
  }

  async #sendQueue() {
    while (this.queue.length) {
      this.#batchCount += 1;
      const changes = this.queue.slice(0, MAX_BATCH_LENGTH);
      const response = await this.#sendBatch({
        id: crypto.getRandomValues(new Uint32Array(4)).join(),
        changes,
      });
      this.queue = this.queue.slice(changes.length);
      this.#storeState(response, null);
      this.#setConnectionError(null);
      for (const detail of response.errors)
        this.dispatchEvent(new CustomEvent("reject", { detail }));
    }
  }

  /** Send a batch until it is answered. The server recognizes a repeated batch by its id. */
  async #sendBatch(batch) {
    while (true) {
      const timer = setTimeout(
        () => this.#setConnectionError(NO_RESPONSE_MESSAGE),
        STALL_TIMEOUT_MS,
      );
      try {
        return await requestJson("changes", batch);
      } catch (error) {
        this.#setConnectionError(error.message);
      } finally {
        clearTimeout(timer);
      }
      await sleep(RETRY_INTERVAL_MS);
    }
  }

  #storeState({ items, classes, partial }, etag) {
    const entries = items.map((item) => [item.id, item]);
    this.saved = { items: new Map(partial ? [...this.saved.items, ...entries] : entries), classes };
    this.#etag = etag;
  }

  #setConnectionError(message) {
    this.connectionError = message;
    this.#notifyListeners();
  }

  #notifyListeners() {
    this.current = { items: new Map(this.saved.items), classes: [...this.saved.classes] };
    for (const change of this.queue) applyChange(this.current, change);
    this.dispatchEvent(new Event("change"));
  }
}

export const workspace = new Workspace();
