// Keyboard and pointer input. One physical gesture runs at most one command.

// The shortcut of each class, by index. g, n, s and u are commands.
export const CLASS_KEYS = "1234567890qwertyiopadfhjklzxcvbm";
// Some touch browsers do not count taps in `event.detail`.
const DOUBLE_TAP_INTERVAL_MS = 300;

/** Return an event's key, such as "Enter", "u", "Shift+u" or "Control+z". */
function getShortcut({ key, ctrlKey, metaKey, shiftKey }) {
  const isShiftedLetter = shiftKey && /^[a-z]$/i.test(key);
  const name = key.length === 1 ? key.toLowerCase() : key;
  return `${ctrlKey || metaKey ? "Control+" : ""}${isShiftedLetter ? "Shift+" : ""}${name}`;
}

/**
 * Run commands on key presses, unless a dialog is open.
 *
 * @param {Map<string, function>} commands Functions of the event, by shortcut.
 */
export function bindKeys(commands) {
  document.addEventListener("keydown", (event) => {
    // Auto-repeat would act on images that the user has not seen, also through a focused button.
    const isRepeat = event.repeat && !event.key.startsWith("Arrow");
    if (isRepeat && event.key === "Enter") event.preventDefault();
    if (event.altKey || !event.key || document.querySelector("dialog[open]")) return;
    const activatesButton = event.target.matches("button") && ["Enter", " "].includes(event.key);
    const command = commands.get(getShortcut(event));
    if (!command || activatesButton) return;
    event.preventDefault();
    if (!isRepeat) command(event);
  });
}

/** Make the second click of a double click on a button do nothing, and call `onIgnored` instead. */
export function ignoreRepeatedClicks(onIgnored) {
  let lastClick = { button: null, time: -Infinity };
  const handleClick = (event) => {
    const button = event.target.closest("button");
    if (!button || button.matches("#previous-image, #next-image")) return;
    const isDoubleTap =
      button === lastClick.button &&
      matchMedia("(pointer: coarse)").matches &&
      event.timeStamp - lastClick.time < DOUBLE_TAP_INTERVAL_MS;
    lastClick = { button, time: event.timeStamp };
    if (event.detail < 2 && !isDoubleTap) return;
    event.preventDefault();
    event.stopPropagation();
    onIgnored(button);
  };
  document.addEventListener("click", handleClick, { capture: true });
}

/** Keep a clicked button from taking the focus, so that Enter and Space apply to the images. */
export function preventButtonFocus() {
  document.addEventListener("mousedown", (event) => {
    if (event.target.closest("dialog") || !event.target.closest("button")) return;
    event.preventDefault();
    document.activeElement.blur();
  });
}
