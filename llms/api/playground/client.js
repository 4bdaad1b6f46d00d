// Talks to the server, one request at a time, and fills in the footer.
import { chosenOptions } from "./options.js";
import { $, showError } from "./page.js";

let running = null;
let last = null;

export async function request(path, init = {}) {
  const key = $("key").value.trim();
  const headers = { "content-type": "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...init, headers });
  if (response.status === 401) $("key-field").hidden = false;
  if (!response.ok) {
    const body = await response.json().catch(() => null);
    throw Object.assign(new Error(body?.error?.message ?? response.statusText), { status: response.status });
  }
  return response;
}

export function stop() {
  running?.abort();
}

// Calls `onChoice` with each streamed piece. `defaults` yield to the options in the side bar, and `fields` do not.
export async function stream(path, defaults, fields, onChoice) {
  stop();
  const mine = (running = new AbortController());
  $("stop").disabled = false;
  showError("");
  try {
    const body = { ...defaults, ...chosenOptions(), ...fields };
    last = { path, body };
    $("copy").disabled = false;
    const began = performance.now();
    const streamed = JSON.stringify({ ...body, stream: true, stream_options: { include_usage: true } });
    let first = null;
    for await (const event of events(await request(path, { method: "POST", body: streamed, signal: mine.signal }))) {
      if (mine.signal.aborted) break;
      if (event.error) throw new Error(event.error.message);
      if (first === null) showWait((first = performance.now()) - began);
      if (event.usage) showUsage(event.usage, performance.now() - first);
      event.choices.forEach(onChoice);
    }
  } catch (error) {
    if (!mine.signal.aborted) showError(error.message);
  } finally {
    if (running === mine) $("stop").disabled = true;
  }
}

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const lines = (pending + part.value).split("\n\n");
    pending = lines.pop();
    yield* lines.filter((line) => line !== "data: [DONE]").map((line) => JSON.parse(line.slice("data: ".length)));
  }
}

function showWait(milliseconds) {
  $("wait").textContent = `${Math.round(milliseconds)} ms`;
  $("speed").textContent = $("cached").textContent = "–";
}

function showUsage(usage, milliseconds) {
  const later = usage.completion_tokens - 1;
  if (later > 0 && milliseconds > 1) $("speed").textContent = `${Math.round((1000 * later) / milliseconds)} tokens/s`;
  $("cached").textContent = `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} tokens`;
}

// The key itself stays out of the clipboard.
export function lastAsCurl() {
  const quote = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = $("key").value ? ' -H "authorization: Bearer $TABSTOP_API_KEY"' : "";
  const url = new URL(last.path, location.href).href;
  return `curl ${quote(url)}${key} -H 'content-type: application/json' -d ${quote(JSON.stringify(last.body))}`;
}
