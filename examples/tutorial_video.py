"""Generate the tutorial's video: three bays on a bench, with changing parts and decreasing light.

python examples/tutorial_video.py bench.mp4
"""

import sys

import cv2
import numpy as np

rng = np.random.default_rng(0)
writer = cv2.VideoWriter(sys.argv[1], cv2.VideoWriter_fourcc(*"mp4v"), 5, (640, 360))
bays = [None] * 3
for frame_index in range(600):
    frame = np.full((360, 640, 3), (120, 135, 145), np.uint8)
    for bay_index in range(3):
        left = 40 + 200 * bay_index
        if frame_index == 0 or rng.random() < 0.06:
            label = rng.choice(["empty", "washer", "nut"])
            color = rng.integers(150, 250) + rng.integers(-25, 5, 3)
            bays[bay_index] = label, rng.integers(-18, 19, 2), rng.uniform(0, 1), color.tolist()
        label, offset, rotation, color = bays[bay_index]
        cv2.rectangle(frame, (left, 100, 160, 160), (70, 60, 50), cv2.FILLED)
        center = np.array([left + 80, 180]) + offset
        if label != "empty":
            angles = rotation + np.linspace(0, 2 * np.pi, 7 if label == "nut" else 60)
            outline = center + 50 * np.stack([np.cos(angles), np.sin(angles)], 1)
            cv2.fillPoly(frame, [outline.astype(np.int32)], color, cv2.LINE_AA)
            cv2.circle(frame, center.tolist(), 20, (70, 60, 50), cv2.FILLED, cv2.LINE_AA)
    writer.write(cv2.convertScaleAbs(frame, alpha=1 - frame_index / 1500))
writer.release()
