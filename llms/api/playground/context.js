// What the model was given: the retrieved passages, and the prompt with its cached part marked.
import { connection } from "./connection.js";
import { coloured } from "./highlight.js";
import { $, count, element, listen } from "./page.js";
import { fetchJson } from "./server.js";
import { shownView, views } from "./views.js";

let drawn;

async function draw() {
  const { latest, running } = shownView;
  // The count of cached tokens comes last in a reply.
  if ($("context").hidden || latest === drawn || (running && latest && !latest.usage)) return;
  drawn = latest;
  $("no-context").hidden = Boolean(latest);
  $("given").hidden = !latest;
  if (!latest) return;
  drawPassages(latest);
  await drawPrompt(latest);
}

function drawPassages({ body, passages = [] }) {
  const hasRepository = connection.defaults[body.model]?.has_repository;
  $("retrieved").hidden = shownView !== views.editor;
  $("no-repository").hidden = passages.length > 0 || hasRepository;
  $("no-match").hidden = passages.length > 0 || !hasRepository;
  const figures = passages.map(({ path, line, text }) => {
    const code = element("pre", "", ...coloured(text.trimEnd(), path));
    return element("figure", "code-block", element("figcaption", "", `${path}:${line}`), code);
  });
  $("passages").replaceChildren(...figures);
}

// The server does not name what token healing took back, but the model wrote it again just before the reply.
function findTakenBack({ body: { prompt = "" }, text }, given, written) {
  if (given.endsWith(prompt)) return "";
  for (let length = Math.min(prompt.length, written.length - text.length); length > 0; length--) {
    if (written.startsWith(prompt.slice(-length) + text)) return prompt.slice(-length);
  }
  return "";
}

async function drawPrompt(exchange) {
  const { body, promptIds, writtenIds, usage } = exchange;
  const cachedCount = usage?.prompt_tokens_details.cached_tokens ?? 0;
  const detokenize = async (tokens) => (await fetchJson("detokenize", { model: body.model, tokens })).prompt;
  let parts;
  let takenBack = "";
  try {
    const runs = [promptIds, promptIds.slice(0, cachedCount), [...promptIds, ...writtenIds]];
    const [whole, start, withReply] = await Promise.all(runs.map(detokenize));
    takenBack = findTakenBack(exchange, whole, withReply.slice(whole.length));
    // The cached tokens may end inside a character.
    const cached = start.replace(/\ufffd+$/, "");
    parts = [element("mark", "", cached), whole.slice(cached.length), element("span", "taken-back", takenBack)];
  } catch {
    parts = ["The server did not turn the prompt's tokens into text."];
  }
  if (exchange !== drawn) return;
  const shares = [element("mark", "", `${cachedCount} from the cache`), `, ${promptIds.length - cachedCount} prefilled`];
  const unknown = ["the request ended before it reported on the cache"];
  $("prompt-size").replaceChildren(`${count(promptIds.length, "token")}: `, ...(usage ? shares : unknown));
  $("healing-note").hidden = !takenBack;
  $("prompt-text").replaceChildren(...parts);
  $("prompt-text").scrollTop = $("prompt-text").scrollHeight;
}

export function startContext() {
  listen(["view", "progress", "panel"], draw);
}
