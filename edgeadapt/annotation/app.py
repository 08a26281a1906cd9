"""The Flask application: the labeling page and its JSON API, behind an access token."""

import dataclasses
import secrets
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flask
from werkzeug import Response

from edgeadapt.annotation.grouping import cluster_ungrouped_images
from edgeadapt.annotation.store import AnnotationStore
from edgeadapt.annotation.summary import summarize_workspace
from edgeadapt_runtime.errors import EdgeAdaptError
from edgeadapt_runtime.image.decoding import read_image
from edgeadapt_runtime.image.jpeg import encode_jpeg
from edgeadapt_runtime.utils.wsgi import SECURITY_HEADERS

_STATIC_DIRECTORY = Path(__file__).with_name("static")
_MAX_IMAGE_SIDES = {"small": 320, "large": 1600}


def create_app(store: AnnotationStore, token: str, on_finish: Callable[[], object]) -> flask.Flask:
    """Create the WSGI application.

    Args:
        store: The images and labels to serve.
        token: The value that every request must have in its URL.
        on_finish: Called after the response to the page's Finish button has been sent.

    Returns:
        The application.
    """
    # A module's imports lose the query string, so static files have the token in their path.
    app = flask.Flask(__name__, static_url_path=f"/static/{token}")
    clustering_lock = threading.Lock()

    @app.before_request
    def check_token() -> None:
        if flask.request.endpoint == "static":
            return
        # The token is not a cookie, because browsers send a cookie to every port of its host.
        request_token = flask.request.args.get("token", "")
        if not secrets.compare_digest(request_token.encode(), token.encode()):
            flask.abort(403, "Open the complete URL that `edgeadapt label` printed.")

    @app.after_request
    def add_security_headers(response: flask.Response) -> flask.Response:
        response.headers.update(SECURITY_HEADERS)
        return response

    @app.errorhandler(EdgeAdaptError)
    @app.errorhandler(OSError)
    def handle_error(error: Exception) -> tuple[dict[str, str], int]:
        return {"error": str(error)}, 400

    @app.get("/")
    def render_index() -> str:
        module_names = sorted(path.name for path in _STATIC_DIRECTORY.glob("*.js"))
        return flask.render_template("index.html", module_names=module_names)

    @app.get("/state")
    def get_state() -> Response:
        # The page polls this, so an unchanged state is not sent again.
        response = flask.jsonify(store.get_state())
        response.add_etag()
        return response.make_conditional(flask.request)

    @app.post("/changes")
    def apply_changes() -> dict[str, Any]:
        changes = _get_request_field("changes", list)
        return store.apply_changes(_get_request_field("id", str), changes)

    @app.get("/image/<any(small, large):size>/<int:image_id>")
    def get_image(size: str, image_id: int) -> flask.Response:
        return _create_jpeg_response(store.find_image(image_id), _MAX_IMAGE_SIDES[size])

    @app.post("/group")
    def group_images() -> dict[str, Any]:
        with clustering_lock:
            cluster_ungrouped_images(store.workspace)
        return {}

    @app.get("/frame")
    def get_reference_frame() -> flask.Response:
        return _create_jpeg_response(store.find_reference_frame(), None)

    @app.get("/regions")
    def get_regions() -> dict[str, Any]:
        return store.get_regions()

    @app.post("/regions")
    def save_regions() -> dict[str, str]:
        return {"path": str(store.save_regions(flask.request.get_json()).absolute())}

    @app.get("/summary")
    def get_summary() -> dict[str, Any]:
        return dataclasses.asdict(summarize_workspace(store.workspace))

    @app.post("/finish")
    def finish_session() -> flask.Response:
        response = flask.jsonify(get_summary())
        response.call_on_close(on_finish)
        return response

    return app


def _get_request_field(name: str, expected_type: Any) -> Any:
    """Return a field of the request's JSON body, or raise if it is not an `expected_type`."""
    body = flask.request.get_json()
    if not isinstance(body, dict) or not isinstance(body.get(name), expected_type):
        raise EdgeAdaptError(f"The request field {name!r} is missing or has the wrong type.")
    return body.get(name)


def _create_jpeg_response(path: Path | None, max_side: int | None) -> flask.Response:
    """Decode and re-encode `path`, so that only images are served, and as `fit` decodes them."""
    if path is None:
        flask.abort(404)
    pixels = read_image(path, max_side and max_side // 2)
    return flask.Response(encode_jpeg(pixels, quality=88, max_side=max_side), mimetype="image/jpeg")
