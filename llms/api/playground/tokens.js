// A completion coloured by probability, with each token's alternatives.
import { stream } from "./client.js";
import { $, element } from "./page.js";

const sheet = $("coloured");
const tip = $("alternatives");
const details = new WeakMap();

function complete() {
  const prompt = $("tokens-prompt").value;
  sheet.replaceChildren(element("span", prompt));
  let offset = [...prompt].length;
  stream("v1/completions", { max_tokens: 64, temperature: 0 }, { prompt, logprobs: 5 }, ({ text, logprobs }) => {
    // The text is cut at the offsets, because a token alone may be part of a character or of a stop string.
    const characters = [...text];
    const cuts = [...logprobs.text_offset.map((each) => each - offset), characters.length];
    sheet.lastChild.append(characters.slice(0, cuts[0]).join(""));
    logprobs.tokens.forEach((token, index) => {
      const shown = characters.slice(cuts[index], cuts[index + 1]).join("");
      if (shown) sheet.append(tokenSpan(shown, token, logprobs.token_logprobs[index], logprobs.top_logprobs[index]));
    });
    offset += characters.length;
  });
}

function tokenSpan(text, token, logprob, alternatives) {
  const span = element("span", text, "token");
  span.style.setProperty("--probability", Math.exp(logprob));
  span.tabIndex = sheet.children.length === 1 ? 0 : -1;
  span.setAttribute("aria-describedby", tip.id);
  details.set(span, { token, alternatives });
  return span;
}

function showAlternatives({ target }) {
  tip.hidden = !details.has(target);
  if (tip.hidden) return;
  const { token, alternatives } = details.get(target);
  const sorted = Object.entries(alternatives).sort((a, b) => b[1] - a[1]);
  tip.replaceChildren(
    ...sorted.map(([text, logprob]) => {
      const row = element("div", "", text === token ? "chosen" : "");
      const visible = text.replaceAll("\n", "↵").replaceAll("\t", "→").replaceAll(" ", "·");
      row.append(element("span", visible), element("span", `${(100 * Math.exp(logprob)).toFixed(1)}%`));
      row.style.setProperty("--probability", Math.exp(logprob));
      return row;
    }),
  );
  const box = target.getBoundingClientRect();
  const below = box.bottom + 6 + tip.offsetHeight < innerHeight;
  tip.style.left = `${Math.min(box.left, innerWidth - tip.offsetWidth - 8)}px`;
  tip.style.top = `${below ? box.bottom + 6 : box.top - tip.offsetHeight - 6}px`;
}

export function startTokens() {
  $("tokens-form").addEventListener("submit", (event) => {
    event.preventDefault();
    complete();
  });
  $("tokens-prompt").addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) complete();
  });
  for (const name of ["pointerover", "focusin"]) sheet.addEventListener(name, showAlternatives);
  for (const name of ["pointerleave", "focusout"]) sheet.addEventListener(name, () => (tip.hidden = true));
  sheet.addEventListener("keydown", ({ key, target }) => {
    ({ ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling })[key]?.focus();
  });
}
