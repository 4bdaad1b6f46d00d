// The code editor, with a suggestion as ghost text.
import { stop, stream } from "./client.js";
import { $ } from "./page.js";

const PAUSE_MS = 60;
const DEFAULTS = { max_tokens: 48, temperature: 0, stop: "\n\n" };

const source = $("source");
let ghost = "";
let ghostAt = 0;
let before = "";
let timer = 0;

function draw() {
  const at = ghost ? ghostAt : source.value.length;
  $("before").textContent = source.value.slice(0, at);
  $("ghost").textContent = ghost;
  $("after").textContent = `${source.value.slice(at)}\n`;
  $("mirror").scrollTo(source.scrollLeft, source.scrollTop);
}

function dismiss() {
  clearTimeout(timer);
  stop();
  ghost = "";
  draw();
}

async function suggest() {
  dismiss();
  ghostAt = source.selectionEnd;
  before = source.value.slice(0, ghostAt);
  await stream("v1/completions", DEFAULTS, { prompt: before, suffix: source.value.slice(ghostAt) }, (choice) => {
    ghost += choice.text;
    draw();
  });
  $("spoken").textContent = ghost && `Suggestion: ${ghost}`;
}

function insert(text) {
  // Unlike setting the value, this can be undone.
  if (document.execCommand("insertText", false, text)) return;
  source.setRangeText(text, source.selectionStart, source.selectionEnd, "end");
  onInput();
}

function onInput() {
  const now = source.value.slice(0, source.selectionEnd);
  const suggested = before + ghost;
  const rest = now.length > before.length && suggested.startsWith(now) ? suggested.slice(now.length) : "";
  const wasWhole = $("stop").disabled;
  dismiss();
  if (rest && wasWhole) {
    [ghost, ghostAt, before] = [rest, now.length, now];
    draw();
  } else {
    timer = setTimeout(suggest, PAUSE_MS);
  }
}

function onKey(event) {
  if (event.isComposing) return;
  if (event.key === "Tab" && ghost && !event.shiftKey) {
    insert(ghost);
  } else if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
    suggest();
  } else if (event.key === "Enter") {
    const line = source.value.slice(0, source.selectionStart).split("\n").pop();
    insert(`\n${line.match(/^[ \t]*/)[0]}`);
  } else {
    if (/^(Escape|Arrow|Home|End|Page)/.test(event.key)) dismiss();
    return;
  }
  event.preventDefault();
}

export function startEditor() {
  source.addEventListener("input", onInput);
  source.addEventListener("keydown", onKey);
  source.addEventListener("pointerdown", dismiss);
  source.addEventListener("scroll", draw);
  source.setSelectionRange(source.value.length, source.value.length);
  source.focus();
  draw();
}
