// The undo and redo stacks. An entry is the list of moves that one decision made.
//
// They are stored before a move is sent, so they are complete after a reload. The storage key has
// the access token, because ids are valid for one run of the server only.

const STORAGE_KEY = `history${location.search}`;
const MAX_ENTRY_COUNT = 500;

const stacks = JSON.parse(sessionStorage.getItem(STORAGE_KEY)) ?? { undo: [], redo: [] };

function storeStacks() {
  // Cleared first: if the stacks exceed the quota, a reload must not restore an outdated version.
  sessionStorage.clear();
  try {
    sessionStorage.setItem(STORAGE_KEY, JSON.stringify(stacks));
  } catch (error) {
    if (error.name !== "QuotaExceededError") throw error;
  }
}

export function recordMoves(moves) {
  stacks.undo = [...stacks.undo, moves].slice(-MAX_ENTRY_COUNT);
  stacks.redo = [];
  storeStacks();
}

/** @param {"undo"|"redo"} direction */
export const hasEntry = (direction) => stacks[direction].length > 0;

/** Return the moves that reverse the last entry of `direction`, and push them on the other stack. */
export function reverseEntry(direction) {
  const moves = stacks[direction]
    .pop()
    .map((move) => ({ ...move, before: move.after, after: move.before }));
  stacks[direction === "undo" ? "redo" : "undo"].push(moves);
  storeStacks();
  return moves;
}

export function renameLabel(name, newName) {
  for (const { before, after } of [...stacks.undo, ...stacks.redo].flat()) {
    for (const annotation of [before, after]) {
      if (annotation.label === name) annotation.label = newName;
    }
  }
  storeStacks();
}
