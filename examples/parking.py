"""Monitor a parking lot: report each space that changes, detect drift, and reload updated models.

python examples/parking.py ./deploy spaces.json rtsp://...
"""

import sys
import threading
import time

from edgeadapt_runtime import Classifier, DriftMonitor, EdgeAdaptError, Smoother

bundle, regions_path, source = sys.argv[1:]
classifier = Classifier(bundle)
smoother = Smoother(seconds=2)
monitor = DriftMonitor(window=2000, every=1000)


def run_maintenance() -> None:
    """Check for drift and for an updated bundle every 10 minutes."""
    while True:
        time.sleep(600)
        if (drift := monitor.check()) and drift.drifted:
            print(f"Drift: {drift.cause}, at {drift.score:.1f} times its threshold.", flush=True)
        try:
            classifier.reload()
        except EdgeAdaptError as error:
            print(f"Keeping the old model. {error}", flush=True)


threading.Thread(target=run_maintenance, daemon=True).start()
for frame in classifier.stream(source, regions=regions_path, wait_for_source=True):
    monitor.add(frame)
    for event in smoother.update(frame):
        print(f"{event.region} is {event.label}", flush=True)
