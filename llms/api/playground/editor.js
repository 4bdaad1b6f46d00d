// The editor's view: when to ask for a suggestion, and the keys and buttons that accept one.
import { CodeArea } from "./code-area.js";
import { indent, outdent, replace } from "./edits.js";
import { generate } from "./generate.js";
import { $, listen, setText } from "./page.js";
import { keepField, load, save } from "./storage.js";
import { Suggestion } from "./suggestion.js";
import { shownView, views } from "./views.js";

const PAUSE_MS = 60;
const SAMPLE = 'def fibonacci(n):\n    """Return the nth Fibonacci number."""\n    if n';
const SIZES = ["all", "line", "word"];
const MODIFIERS = ["Shift", "Control", "Alt", "AltGraph", "Meta", "CapsLock"];

let area;
let savedText;
let suggestion = null;
let pause = 0;
let tabLeaves = false;
let wasLastPointing = false;

function draw(status = "") {
  const text = suggestion?.text ?? "";
  area.showGhost(text);
  for (const size of SIZES) $(`accept-${size}`).disabled = !text;
  $("suggest").hidden = Boolean(text);
  $("dismiss").hidden = !text;
  setText($("editor-status"), status);
}

function dismiss() {
  clearTimeout(pause);
  views.editor.stop();
  suggestion = null;
  draw();
}

async function suggest() {
  dismiss();
  const { anchor, head } = area.state;
  if (anchor !== head || area.isComposing || shownView !== views.editor) return;
  const asked = (suggestion = new Suggestion(area.state));
  const confidence = $("confidence").valueAsNumber;
  const fields = { prompt: asked.prefix, suffix: asked.suffix, path: $("path").value, min_confidence: confidence };
  const { end } = await generate(views.editor, fields, ({ text }) => {
    asked.text += text;
    draw();
  });
  if (asked !== suggestion) return;
  // Half a suggestion would pass for a whole one.
  if (end === "failed") dismiss();
  else if (asked.text) setText($("spoken"), `Suggestion: ${asked.text}`);
  else if (end === "stop") draw(confidence ? "No suggestion at this confidence" : "No suggestion here");
}

function suggestInSight() {
  suggest();
  area.reveal();
}

function suggestAfterPause() {
  dismiss();
  pause = setTimeout(suggest, PAUSE_MS);
}

function accept(size) {
  area.readSelection();
  if (!suggestion?.text) return;
  // Nothing goes in unseen. What is out of sight stays suggested, and is scrolled to for the next press.
  const accepted = suggestion.part(size, area.measureGhostInSight());
  if (accepted) area.edit((state) => replace(state, accepted));
  else area.bringIntoSight();
}

// The caret is saved apart, so that a mere click never saves this tab's code over another's newer code.
function saveState() {
  const { text, anchor, head } = area.state;
  if (text !== savedText) save("code", { text });
  savedText = text;
  save("caret", { anchor, head });
}

// The caret may have been in a longer text.
function stateOf(text, { anchor = text.length, head = text.length }) {
  return { text, anchor: Math.min(anchor, text.length), head: Math.min(head, text.length) };
}

function onEdit() {
  saveState();
  if (suggestion?.follow(area.state)) draw();
  else suggestAfterPause();
}

function onMove() {
  saveState();
  dismiss();
}

function commandFor({ key, shiftKey, ctrlKey, metaKey, altKey }) {
  const isModified = ctrlKey || metaKey || altKey;
  if (key === "Tab" && (tabLeaves || isModified)) return null;
  if (key === "Tab" && shiftKey) return () => area.edit(outdent);
  if (key === "Tab") return suggestion?.text ? () => accept("all") : () => area.edit(indent);
  if (key === "Enter" && isModified) return suggestInSight;
  const size = { ArrowRight: "word", ArrowDown: "line" }[key];
  return size && isModified && !shiftKey && suggestion?.text ? () => accept(size) : null;
}

function onKey(event) {
  if (event.isComposing || MODIFIERS.includes(event.key)) return;
  area.readSelection();
  const command = commandFor(event);
  tabLeaves = event.key === "Escape" && !suggestion?.text;
  if (command) {
    event.preventDefault();
    command();
  } else if (/^(Escape|Delete|Backspace|Arrow|Home|End|Page)/.test(event.key)) {
    // Before the browser acts on the key, or it would count the ghost's lines.
    dismiss();
  }
}

// A click on a menu or a button takes the focus, but the next key is meant for the code. Whoever came by keys stays.
function onKeyAnywhere(event) {
  if (MODIFIERS.includes(event.key) || !wasLastPointing) return;
  wasLastPointing = false;
  const { key, target, shiftKey, ctrlKey, metaKey, altKey } = event;
  const isInField = target.matches("#code, input:not([type=range])");
  if (shownView !== views.editor || isInField || ctrlKey || metaKey || altKey) return;
  if (!(key === "Tab" ? suggestion?.text && !shiftKey : /^\S$/u.test(key))) return;
  $("code").focus();
  onKey(event);
}

function drawConfidence() {
  const confidence = $("confidence").valueAsNumber;
  $("confidence-value").textContent = confidence ? confidence.toFixed(2) : "off";
}

function startButtons() {
  for (const size of SIZES) $(`accept-${size}`).addEventListener("click", () => accept(size));
  $("suggest").addEventListener("click", suggestInSight);
  $("dismiss").addEventListener("click", dismiss);
  // The code keeps the focus, so that a phone's keyboard stays open.
  $("editor-actions").addEventListener("mousedown", (event) => event.preventDefault());
  $("editor-actions").addEventListener("click", () => area.finishComposing(), { capture: true });
  $("editor-actions").addEventListener("click", () => $("code").focus());
  if (navigator.platform.startsWith("Mac")) {
    for (const key of document.querySelectorAll("kbd")) key.textContent = key.textContent.replace("Ctrl", "⌘");
  }
}

export function startEditor() {
  keepField($("path"));
  keepField($("confidence"));
  savedText = load("code", { text: SAMPLE }).text;
  area = new CodeArea($("code"), stateOf(savedText, load("caret", {})), $("path").value);
  area.addEventListener("edit", onEdit);
  area.addEventListener("move", onMove);
  $("code").addEventListener("keydown", onKey);
  document.addEventListener("keydown", onKeyAnywhere);
  document.addEventListener("pointerdown", () => (wasLastPointing = true));
  for (const name of ["blur", "pointerdown"]) $("code").addEventListener(name, () => (tabLeaves = false));
  $("path").addEventListener("input", () => {
    area.language = $("path").value;
    suggestAfterPause();
  });
  $("confidence").addEventListener("input", () => {
    drawConfidence();
    suggestAfterPause();
  });
  listen(["connected", "model", "options"], suggestAfterPause);
  listen(["view"], dismiss);
  startButtons();
  drawConfidence();
  draw();
  $("code").focus();
}
