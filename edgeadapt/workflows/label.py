"""The `label` workflow: serve the labeling page for a workspace."""

import contextlib
import secrets
import threading
from pathlib import Path

from edgeadapt.annotation.store import AnnotationStore
from edgeadapt.annotation.summary import AnnotationSummary, summarize_workspace
from edgeadapt.config import LabelConfig
from edgeadapt.option_schema import accept_options
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.utils.imports import import_optional
from edgeadapt_runtime.workspace import SUPPORT_SPLIT, VALIDATION_SPLIT, Workspace


@accept_options(LabelConfig)
def label(config: LabelConfig) -> AnnotationSummary:
    """Serve a web page for labelling the frames that `collect` selected.

    The call blocks until the user finishes on the page, or presses Ctrl-C. Each label is saved
    immediately, by moving the image to `shots/CLASS/` or `validation/CLASS/`. The server listens
    on the loopback interface only, and rejects requests without the token in its URL. Images that
    were copied to `to-label/` without `collect` can be labelled too.

    Returns:
        An `AnnotationSummary` with the number of labelled images of each class, and the
        `edgeadapt fit` command to run next.

    Raises:
        EdgeAdaptError: `directory` is not a workspace, or `port` is unavailable.

    Example:
        >>> summary = edgeadapt.label("camera")
        >>> print(summary.command)
    """
    workspace = Workspace(Path(config.directory))
    if not any((workspace.root / name).is_dir() for name in (*SUPPORT_SPLIT, *VALIDATION_SPLIT)):
        raise EdgeAdaptError(
            f"{config.directory} has no {SUPPORT_SPLIT.pending} directory. Run "
            f"`edgeadapt collect`, or put images in {workspace.root / SUPPORT_SPLIT.pending}."
        )
    # Imported here, so that `help(edgeadapt)` works without Flask and Waitress.
    for module_name in ("flask", "waitress"):
        import_optional(module_name, module_name, "The labelling page")
    from edgeadapt.annotation.app import create_app
    from edgeadapt.annotation.server import serve_on_loopback

    workspace.read_state()  # Report a damaged state file here, not in the browser.
    store = AnnotationStore(workspace)
    token = secrets.token_urlsafe(24)
    finished = threading.Event()
    app = create_app(store, token, on_finish=finished.set)
    with serve_on_loopback(app, config.port) as base_url, contextlib.suppress(KeyboardInterrupt):
        config.on_ready(f"{base_url}?token={token}")
        finished.wait()
    return summarize_workspace(workspace)
