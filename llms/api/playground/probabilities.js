// A completion coloured by probability, with each token's alternatives.
import { Follower } from "./follower.js";
import { describeEnd, generate } from "./generate.js";
import { $, count, element, setText } from "./page.js";
import { keepField, load, save } from "./storage.js";
import { ScoredReply } from "./tokens.js";
import { views } from "./views.js";

const ALTERNATIVES = 5;

const sheet = $("completion");
const follower = new Follower(sheet);
let result = null; // the `prompt`, the streamed `choices`, and the `mark` that says how they ended
let reply;
let pieces = [];
let spans = [];
let selected = -1;
let jumps = 0;

const visible = (text) => text.replaceAll("\n", "↵").replaceAll("\t", "⇥").replaceAll(" ", "·");

function percent(probability) {
  const share = 100 * probability;
  return `${share < 0.001 ? share.toExponential(2) : share.toPrecision(3)}%`;
}

async function complete() {
  const asked = { prompt: $("prompt").value, choices: [], mark: describeEnd("interrupted") };
  const fields = { prompt: asked.prompt, logprobs: ALTERNATIVES };
  const { end, problem } = await generate(views.probabilities, fields, ({ text, logprobs }) => {
    // The last result stays until there is something to put in its place.
    if (result !== asked) show(asked);
    asked.choices.push({ text, logprobs });
    add([{ text, logprobs }]);
  });
  if (result !== asked) return;
  asked.mark = describeEnd(end, problem);
  setText($("completion-mark"), asked.mark);
  save("completion", result);
}

function show(shown) {
  result = shown;
  reply = new ScoredReply(result.prompt);
  spans = [];
  jumps = 0;
  select(-1);
  setText($("completion-mark"), "");
  sheet.replaceChildren(element("span", "given", result.prompt));
  follower.goToEnd();
  add(result.choices);
}

function add(choices) {
  for (const choice of choices) reply.add(choice);
  pieces = reply.pieces;
  follower.around(drawNewPieces);
  $("least-likely").disabled = pieces.length === 0;
}

function drawNewPieces() {
  // The last piece may have gained the rest of a character.
  for (let index = Math.max(0, spans.length - 1); index < pieces.length; index++) {
    spans[index] ??= sheet.appendChild(buildSpan(index));
    const { text, probability, tokens } = pieces[index];
    // The style sheet marks line breaks and tokens without text, which would have no width.
    const [first, ...later] = text.split("\n");
    spans[index].replaceChildren(first, ...later.flatMap((line) => [element("span", "break"), `\n${line}`]));
    spans[index].dataset.unwritten = text ? "" : visible(tokens.map((token) => token.spelling).join(""));
    spans[index].style.setProperty("--probability", probability.toFixed(3));
  }
}

function buildSpan(index) {
  const span = element("span", "token");
  span.addEventListener("pointermove", ({ pointerType }) => pointerType === "mouse" && select(index));
  span.addEventListener("click", () => select(index));
  return span;
}

function buildBar({ spelling, probability }, isChosen) {
  const label = element("span", "", visible(spelling));
  const row = element("li", isChosen ? "chosen" : "", label, element("span", "", percent(probability)));
  row.style.setProperty("--probability", probability.toFixed(3));
  return row;
}

function select(index) {
  if (index === selected) return;
  sheet.querySelector(".selected")?.classList.remove("selected");
  selected = index;
  $("no-token").hidden = index >= 0;
  $("token").hidden = index < 0;
  if (index < 0) return;
  spans[index].classList.add("selected");
  const { text, probability, tokens } = pieces[index];
  const [first] = tokens;
  $("token-text").textContent = visible(text || first.spelling);
  $("token-probability").textContent = percent(probability);
  if (tokens.length > 1) {
    $("token-note").textContent = `The product of ${count(tokens.length, "token")}`;
    $("alternatives").replaceChildren(...tokens.map((token) => buildBar(token, false)));
  } else {
    $("token-note").textContent = "Its probability, and the best alternatives";
    const bars = first.alternatives.map((each) => buildBar(each, each.spelling === first.spelling));
    $("alternatives").replaceChildren(...bars);
  }
}

function goTo(index) {
  if (!spans[index]) return;
  select(index);
  spans[index].scrollIntoView({ block: "nearest" });
}

// Each press goes on to the next least likely.
function jumpToLeastLikely() {
  const ranked = [...pieces.keys()].sort((first, second) => pieces[first].probability - pieces[second].probability);
  goTo(ranked[jumps++ % ranked.length]);
}

export function startProbabilities() {
  keepField($("prompt"));
  const saved = load("completion", null);
  if (saved) {
    show(saved);
    setText($("completion-mark"), saved.mark);
  }
  addEventListener("pagehide", () => views.probabilities.running && save("completion", result));
  $("prompt-form").addEventListener("submit", (event) => {
    event.preventDefault();
    complete();
  });
  $("prompt").addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    if (key === "Enter" && (ctrlKey || metaKey)) complete();
  });
  $("least-likely").addEventListener("click", jumpToLeastLikely);
  sheet.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) goTo(selected + step);
  });
}
