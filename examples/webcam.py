"""Print a camera's predicted label whenever it changes.

python examples/webcam.py ./deploy [camera:0 | rtsp://... | video.mp4]
"""

import sys

from edgeadapt_runtime import Classifier, Smoother

classifier = Classifier(sys.argv[1])
smoother = Smoother(seconds=0.5)
for frame in classifier.stream(sys.argv[2] if len(sys.argv) > 2 else 0):
    if frame.unfamiliar:  # Out of distribution: a covered lens, or an object of no known class.
        continue
    for event in smoother.update(frame):
        print(f"frame {event.index}: {event.label}", flush=True)
