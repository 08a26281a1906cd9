"""The tutorial's video: where its bays are, and what each contains."""

import cv2

FRAME_WIDTH = 640
BAY_POSITIONS = {"left": (40, 100), "middle": (240, 100), "right": (440, 100)}
BAY_SIZE = 160
CLASS_NAMES = ["empty", "nut", "washer"]


def draw_regions(page):
    """Drag a box over each bay in the open region editor, and name it."""
    page.locator("#region-editor").wait_for()
    bounds = page.locator("#region-canvas img").bounding_box()
    scale = bounds["width"] / FRAME_WIDTH
    for name, (x, y) in BAY_POSITIONS.items():
        for offset, mouse_action in ((0, page.mouse.down), (BAY_SIZE, page.mouse.up)):
            page.mouse.move(bounds["x"] + scale * (x + offset), bounds["y"] + scale * (y + offset))
            mouse_action()
        page.keyboard.type(name)


def classify_bay(bgr_image):
    """Return the class of one bay, from the outline of the part in it."""
    image = cv2.cvtColor(bgr_image, cv2.COLOR_BGR2GRAY)[8:-8, 8:-8]
    mask = (image > 1.5 * image[0, 0]).astype("uint8")
    if mask.mean() < 0.1:
        return "empty"
    outline = max(cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0], key=len)
    return "nut" if len(cv2.approxPolyDP(outline, 3, closed=True)) <= 7 else "washer"
