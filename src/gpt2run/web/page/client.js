// The server's API. Addresses are relative, so that the page works below a path prefix.

/** `code` is the server's, or `unreachable`, `cut_off` or `unexpected`. */
export class Failure extends Error {
  constructor({ code, message = "", param = null }, status = 0, retryAfterS = 0) {
    super(message);
    Object.assign(this, { code, param, status, retryAfterS });
  }
}

const HOME = location.origin + location.pathname; // The address bar later shows items' links.

export const address = (path) => new URL(path, HOME).href;

export class Client {
  #authorisation = {};

  /** The key stays in this object. A header holds bytes, and the server compares UTF-8. */
  useKey(key) {
    const bytes = String.fromCharCode(...new TextEncoder().encode(key));
    this.#authorisation = { Authorization: `Bearer ${bytes}` };
  }

  get hasKey() {
    return "Authorization" in this.#authorisation;
  }

  async get(path, signal) {
    const response = await this.#send(path, { signal });
    return response.json().catch(() => {
      throw new Failure({ code: "unexpected" }, response.status);
    });
  }

  /** Resolves once the server has accepted the request, to its events. */
  async generate(path, fields, signal) {
    const body = JSON.stringify({ ...fields, stream: true });
    const headers = { "Content-Type": "application/json" };
    const response = await this.#send(path, { method: "POST", body, headers, signal });
    if (!response.headers.get("Content-Type")?.startsWith("text/event-stream")) {
      throw new Failure({ code: "unexpected" }, response.status);
    }
    return events(response.body);
  }

  async #send(path, options) {
    const headers = { ...options.headers, ...this.#authorisation };
    const response = await fetch(address(path), { ...options, headers }).catch(() => {
      throw new Failure({ code: "unreachable" });
    });
    if (response.ok) return response;
    // The platform in front of the server has errors of its own, which are not JSON.
    const error = (await response.json().catch(() => null))?.error;
    const retryAfterS = Number(response.headers.get("Retry-After")) || 0;
    throw new Failure(error?.code ? error : { code: "unexpected" }, response.status, retryAfterS);
  }
}

/** Ends only at `[DONE]`. A stream that merely closes has failed. */
async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure({ code: "cut_off" });
    const lines = (unfinished + value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Failure(event.error);
      yield event.choices ? fromChat(event) : event;
    }
  }
}

function fromChat({ choices: [choice], usage }) {
  const { delta, finish_reason: reason, finish_cause: cause } = choice ?? {};
  return { text: delta?.content, thought: delta?.reasoning_content, finish_reason: cause ?? reason, usage };
}
