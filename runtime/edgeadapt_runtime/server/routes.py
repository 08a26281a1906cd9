"""The Flask application: predictions, camera state, health, metrics and the status page."""

from __future__ import annotations

import json
import time
from typing import Any

import flask
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from werkzeug.exceptions import BadRequest, HTTPException, NotFound
from werkzeug.routing import BaseConverter

from edgeadapt_runtime.errors import ImageError
from edgeadapt_runtime.server.access import RateLimiter, check_access
from edgeadapt_runtime.server.camera import Camera, format_results
from edgeadapt_runtime.server.service import Service
from edgeadapt_runtime.server.status_page import encode_preview, render_status_page
from edgeadapt_runtime.utils.text import format_list
from edgeadapt_runtime.utils.wsgi import SECURITY_HEADERS


class _NameConverter(BaseConverter):
    """Matches any camera name, including one with a slash."""

    regex = "(?s:.+?)"
    part_isolating = False


def create_app(service: Service) -> flask.Flask:
    """Return the WSGI application that serves `service`."""
    app = flask.Flask(__name__)
    app.url_map.converters["name"] = _NameConverter
    app.url_map.merge_slashes = False
    app.json.sort_keys = False  # type: ignore[attr-defined]
    rate_limiter = RateLimiter(service.config.http.max_requests_per_second)

    def find_camera(name: str) -> Camera:
        if name not in service.cameras:
            raise NotFound(f"There is no camera {name!r}. Use {format_list(service.cameras)}.")
        return service.cameras[name]

    @app.before_request
    def check_request() -> None:
        check_access(flask.request._get_current_object(), service.config.http.token)  # type: ignore[attr-defined]

    @app.after_request
    def finish_response(response: flask.Response) -> flask.Response:
        response.headers.extend(SECURITY_HEADERS)
        if camera_name := flask.g.get("camera_name"):
            service.metrics.responses.labels(camera_name, response.status_code).inc()
        return response

    @app.errorhandler(HTTPException)
    def format_error(error: HTTPException) -> flask.Response:
        body = json.dumps({"error": error.description})
        return flask.Response(body, error.code, error.get_headers(), mimetype="application/json")

    @app.post("/cameras/<name:name>/predict")
    def predict(name: str) -> flask.Response:
        camera = find_camera(name)
        flask.g.camera_name = name
        rate_limiter.admit_request()
        try:
            content = _read_image_content()
            if camera.config.source:  # The image is not one of the camera's frames.
                results = camera.model.predict(content, None, camera.config.regions)
            else:
                results = camera.process_frame(content, time.monotonic())
        except ImageError as error:
            raise BadRequest(str(error)) from error
        return flask.jsonify(format_results(name, results))

    @app.post("/predict")
    def predict_with_only_camera() -> flask.Response:
        if len(service.cameras) > 1:
            raise NotFound("There are several cameras. Use /cameras/NAME/predict.")
        return predict(*service.cameras)

    @app.get("/cameras")
    def list_cameras() -> dict[str, Any]:
        return {name: camera.to_json() for name, camera in service.cameras.items()}

    @app.get("/cameras/<name:name>")
    def get_camera(name: str) -> dict[str, Any]:
        return find_camera(name).to_json()

    @app.get("/frame.jpg")
    def get_latest_frame() -> flask.Response:
        frame = find_camera(flask.request.args["camera"]).get_snapshot().frame
        if frame is None:
            raise NotFound("The camera has no frame yet.")
        return flask.Response(encode_preview(frame), mimetype="image/jpeg")

    @app.get("/health")
    def get_health() -> tuple[dict[str, Any], int]:
        errors = [model.inference_error for model in service.models.values()]
        if any(errors):
            return {"status": "failing", "error": next(filter(None, errors))}, 503
        return {"status": "ok"}, 200

    @app.get("/metrics")
    def get_metrics() -> flask.Response:
        return flask.Response(service.metrics.render_text(), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/")
    def get_status_page() -> str:
        return render_status_page(service)

    return app


def _read_image_content() -> bytes:
    """Return the request's body, or the only file of a multipart form."""
    request = flask.request
    if request.mimetype != "multipart/form-data":
        content = request.get_data()
    else:
        files = [file for _, file in request.files.items(multi=True)]
        content = files[0].read() if len(files) == 1 else b""
    if not content:
        raise BadRequest("Send one encoded image, as the body or as a form's only file.")
    return content
