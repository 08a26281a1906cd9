"""A workspace to label, and `edgeadapt label` in a subprocess."""

import json
import subprocess
import sys
import urllib.error
import urllib.request
import uuid

import edgeadapt
from support.datasets import generate_labeled_images, write_images


def collect_workspace(parent_directory, model, **options):
    """Return a workspace with 9 pending images, which have predictions, and 2 for validation."""
    images, _ = generate_labeled_images(12, seed=6, size=96)
    source = write_images(parent_directory / "frames", images)
    # The name needs quoting in the `fit` command.
    output_directory = parent_directory / "it's mine"
    edgeadapt.collect(
        source, output_directory, count=9, validation=2, teacher="none", model=model, **options
    )
    return output_directory


def create_move(image_id, old_label, new_label):
    """Return the change that relabels an image. A label of None means that it is pending."""
    before, after = (
        {"status": "pending" if label is None else "labeled", "label": label}
        for label in (old_label, new_label)
    )
    return {"type": "move", "id": image_id, "before": before, "after": after}


class AnnotationServer:
    """Runs `edgeadapt label --json` on `workspace` until it is closed."""

    def __init__(self, workspace, *options):
        code = "from edgeadapt.cli import main; main()"
        command = [sys.executable, "-c", code, "label", workspace, "--json", *options]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        self.url = json.loads(self.process.stdout.readline())["url"]

    def send_request(self, path, body=None, url=None):
        """Return the parsed JSON or the bytes of the response, or the status code of an error."""
        request = urllib.request.Request(
            (url or self.url).replace("/?", f"/{path}?"),
            None if body is None else json.dumps(body).encode(),
            {"Content-Type": "application/json"},
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request) as response:
                content = response.read()
        except urllib.error.HTTPError as error:
            return error.code
        return json.loads(content) if content.startswith(b"{") else content

    def send_changes(self, *changes, batch_id=None):
        body = {"id": batch_id or uuid.uuid4().hex, "changes": changes}
        return self.send_request("changes", body)

    def label_images(self, image_ids, label):
        """Add the class `label`, and move pending images to it."""
        moves = [create_move(image_id, None, label) for image_id in image_ids]
        return self.send_changes({"type": "add-class", "name": label}, *moves)

    def close(self):
        self.process.kill()
        self.process.communicate()
