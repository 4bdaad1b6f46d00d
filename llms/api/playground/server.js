// HTTP: requests, server-sent events, and failures.
import { load, save } from "./storage.js";

export const NO_ANSWER = 0;
const DATA = "data: ";

let key = load("key", "");

export const hasKey = () => key !== "";

export function setKey(value) {
  key = value;
  save("key", key);
}

export class ServerError extends Error {
  constructor(status, { message, param, code } = {}) {
    super(message ?? `The server answered with status ${status}. Its log may say why.`);
    Object.assign(this, { status, param, code });
  }
}

function noAnswer() {
  throw new ServerError(NO_ANSWER);
}

async function request(path, body, signal) {
  // A header cannot hold such a key, and `fetch` would fail as if the server were down.
  if (/[^ -\xff]/.test(key)) throw new ServerError(401);
  const headers = { "content-type": "application/json" };
  if (key) headers.authorization = `Bearer ${key}`;
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: JSON.stringify(body), signal }).catch(noAnswer);
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new ServerError(response.status, refusal?.error);
}

export async function fetchJson(path, body) {
  return (await request(path, body)).json().catch(noAnswer);
}

export async function* fetchEvents(path, body, signal) {
  const response = await request(path, body, signal);
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  while (true) {
    const { value, done } = await reader.read().catch(noAnswer);
    if (done) noAnswer();
    const messages = (unfinished + value).split("\n\n");
    unfinished = messages.pop();
    for (const message of messages.filter((each) => each.startsWith(DATA))) {
      if (message === `${DATA}[DONE]`) return;
      const event = JSON.parse(message.slice(DATA.length));
      if (event.error) throw new ServerError(500, event.error);
      yield event;
    }
  }
}

// The key itself stays out of the clipboard.
export function asCurl(path, body) {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const words = ["curl", quote(new URL(path, location.href).href), "-H", quote("content-type: application/json")];
  if (key) words.push("-H", '"authorization: Bearer $TABSTOP_API_KEY"');
  return [...words, "-d", quote(JSON.stringify(body))].join(" ");
}
