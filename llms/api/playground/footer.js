// The footer: figures about the shown view's last request, Copy as curl, and Stop.
import { $, copy, listen } from "./page.js";
import { asCurl } from "./server.js";
import { shownView } from "./views.js";

const UNKNOWN = "–";
// A reply that arrives in one burst says nothing about the model's speed.
const SHORTEST_TIMED_MS = 20;

function describeSpeed({ usage, decodeMs }) {
  if (!usage || usage.completion_tokens < 2 || decodeMs < SHORTEST_TIMED_MS) return UNKNOWN;
  return `${Math.round((1000 * (usage.completion_tokens - 1)) / decodeMs)} tokens/s`;
}

function draw() {
  const { lastBody, latest, running } = shownView;
  const usage = latest?.usage;
  $("wait").textContent = latest ? `${Math.round(latest.waitMs)} ms` : UNKNOWN;
  $("speed").textContent = latest ? describeSpeed(latest) : UNKNOWN;
  $("cached").textContent = usage ? `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens}` : UNKNOWN;
  $("copy").disabled = !lastBody;
  $("stop").disabled = !running;
}

function copyAsCurl() {
  const { lastBody: body, latest } = shownView;
  const seed = latest?.body === body ? latest.seed : null;
  // A larger seed has been rounded here. It is the server's own default, so the server will use it again.
  const repeatable = Number.isSafeInteger(seed) ? { ...body, seed } : body;
  copy(asCurl(shownView.route, repeatable), $("copy"));
}

export function startFooter() {
  listen(["view", "progress"], draw);
  $("copy").addEventListener("click", copyAsCurl);
  $("stop").addEventListener("click", () => shownView.stop());
  document.addEventListener("keydown", ({ key, isComposing }) => {
    if (key === "Escape" && !isComposing) shownView.stop();
  });
}
