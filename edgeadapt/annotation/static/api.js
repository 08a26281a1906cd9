// The HTTP client.

// Browsers limit the total size of keepalive requests, so only small bodies use the option.
const MAX_KEEPALIVE_BODY_LENGTH = 4000;

/** Append the page's query string, which holds the access token, to `path`. */
export const buildUrl = (path) => path + location.search;

export const NO_RESPONSE_MESSAGE = "The server is not responding. Is `edgeadapt label` running?";

function throwConnectionError() {
  throw new Error(NO_RESPONSE_MESSAGE);
}

async function parseResponse(response) {
  // The body is truncated if the server exits while it sends the response.
  if (response.ok) return response.json().catch(throwConnectionError);
  if (response.status === 403) {
    throw new Error("This page is out of date. Open the URL that `edgeadapt label` printed last.");
  }
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ?? `The server returned HTTP status ${response.status}.`);
}

/**
 * Send a GET request, or a POST request if `body` is given.
 *
 * @param {string} path URL path, relative to the page.
 * @param {object} [body] Request body, sent as JSON.
 * @returns {Promise<object>} The parsed response. Rejects with a message for the user.
 */
export async function requestJson(path, body) {
  const serializedBody = JSON.stringify(body);
  const options = serializedBody && {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: serializedBody,
    priority: "high",
    // The label is saved even if the page is reloaded immediately after the key press.
    keepalive: serializedBody.length < MAX_KEEPALIVE_BODY_LENGTH,
  };
  return parseResponse(await fetch(buildUrl(path), options).catch(throwConnectionError));
}

/** Return {content, etag}, or null if the content still has the entity tag `etag`. */
export async function requestJsonIfChanged(path, etag) {
  const headers = etag ? { "If-None-Match": etag } : {};
  const response = await fetch(buildUrl(path), { headers }).catch(throwConnectionError);
  if (response.status === 304) return null;
  return { content: await parseResponse(response), etag: response.headers.get("ETag") };
}
