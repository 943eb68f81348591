// ---- Elements and figures

const $ = (selector, within = document) => within.querySelector(selector);
const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);
const figure = (value, digits) => (value ? value.toFixed(digits) : "–");
const count = (value) => value.toLocaleString("en");

function say(element, text) {
  // Writing the same text again would make a screen reader repeat it.
  if (element.textContent !== (text ?? "")) element.textContent = text;
  element.hidden = !text;
}

// ---- Asking the server

const failure = (code, message) => Object.assign(new Error(message), { code });

function headers() {
  const key = $("#key").value.trim();
  // fetch throws on other characters. No server's key has them, so such a key is simply wrong.
  const authorization = /^[!-~]+$/.test(key) ? { Authorization: `Bearer ${key}` } : {};
  return { "Content-Type": "application/json", ...authorization };
}

async function request(path, options) {
  const response = await fetch(path, { ...options, headers: headers() }).catch(() => {
    throw failure("unreachable", "The server does not answer. Is it still running?");
  });
  if (response.ok) return response;
  const error = (await response.json().catch(() => null))?.error;
  const message = error?.message ?? `The server answered with status ${response.status}.`;
  throw failure(error?.code, message);
}

// `onProgress` hears how many of a long prompt's tokens have been read, and of how many.
async function* chunks(response, onProgress) {
  // Safari cannot iterate over a stream with `for await`.
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const next = () => reader.read().catch(() => ({ done: true }));
  let unfinished = "";
  for (let read; !(read = await next()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      const progress = line.match(/^: keepalive (\d+)\/(\d+)/);
      if (progress) onProgress({ done: Number(progress[1]), total: Number(progress[2]) });
      if (!line.startsWith("data:")) continue;
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw failure(chunk.error.code, chunk.error.message);
      yield chunk;
    }
  }
  throw failure("closed", "The connection closed before the reply ended.");
}

// Calls `show` with the server's /status now and then, or with null and the error, until `signal`.
async function watchStatus(signal, everyMs, show) {
  while (!signal.aborted) {
    if (!document.hidden) {
      const asked = request("status", { signal }).then((response) => response.json());
      const answer = await asked.then((status) => [status], (error) => [null, error]);
      if (!signal.aborted) show(...answer);
    }
    await new Promise((done) => setTimeout(done, everyMs));
  }
}
