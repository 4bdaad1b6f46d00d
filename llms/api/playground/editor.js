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
let suggestion = null;
let pause = 0;
let tabLeaves = false;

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
  if (anchor !== head || shownView !== views.editor) return;
  const asked = (suggestion = new Suggestion(area.state));
  const confidence = $("confidence").valueAsNumber;
  const fields = { prompt: asked.prefix, suffix: asked.suffix, path: $("path").value, min_confidence: confidence };
  const { end } = await generate(views.editor, fields, ({ text }) => {
    asked.text += text;
    draw();
  });
  if (asked !== suggestion) return;
  if (asked.text) setText($("spoken"), `Suggestion: ${asked.text}`);
  else if (end === "stop") draw(confidence ? "No suggestion at this confidence" : "No suggestion here");
}

function suggestAfterPause() {
  dismiss();
  pause = setTimeout(suggest, PAUSE_MS);
}

function accept(size) {
  area.readSelection();
  if (!suggestion?.text) return;
  // Nothing goes in unseen: if it has been scrolled away, the first press brings it back.
  if (area.isCaretInView) area.edit((state) => replace(state, suggestion.part(size)));
  else area.reveal();
}

function onEdit() {
  save("code", area.state);
  if (suggestion?.follow(area.state)) draw();
  else suggestAfterPause();
}

function onMove() {
  save("code", area.state);
  dismiss();
}

function commandFor({ key, shiftKey, ctrlKey, metaKey, altKey }) {
  const isModified = ctrlKey || metaKey || altKey;
  if (key === "Tab" && (tabLeaves || isModified)) return null;
  if (key === "Tab" && shiftKey) return () => area.edit(outdent);
  if (key === "Tab") return suggestion?.text ? () => accept("all") : () => area.edit(indent);
  if (key === "Enter" && isModified) return suggest;
  const size = { ArrowRight: "word", ArrowDown: "line" }[key];
  return size && isModified && !shiftKey && suggestion?.text ? () => accept(size) : null;
}

function onKey(event) {
  if (event.isComposing || MODIFIERS.includes(event.key)) return;
  area.readSelection();
  const command = commandFor(event);
  tabLeaves = event.key === "Escape";
  if (command) {
    event.preventDefault();
    command();
  } else if (/^(Escape|Delete|Backspace|Arrow|Home|End|Page)/.test(event.key)) {
    // Before the browser acts on the key, or it would count the ghost's lines.
    dismiss();
  }
}

function drawConfidence() {
  const confidence = $("confidence").valueAsNumber;
  $("confidence-value").textContent = confidence ? confidence.toFixed(2) : "off";
}

function startButtons() {
  for (const size of SIZES) $(`accept-${size}`).addEventListener("click", () => accept(size));
  $("suggest").addEventListener("click", suggest);
  $("dismiss").addEventListener("click", dismiss);
  // The code keeps the focus, so that a phone's keyboard stays open.
  $("editor-actions").addEventListener("mousedown", (event) => event.preventDefault());
  $("editor-actions").addEventListener("click", () => $("code").focus());
  if (navigator.platform.startsWith("Mac")) {
    for (const key of document.querySelectorAll("kbd")) key.textContent = key.textContent.replace("Ctrl", "⌘");
  }
}

export function startEditor() {
  keepField($("path"));
  keepField($("confidence"));
  const state = load("code", { text: SAMPLE, anchor: SAMPLE.length, head: SAMPLE.length });
  area = new CodeArea($("code"), state, $("path").value);
  area.addEventListener("edit", onEdit);
  area.addEventListener("move", onMove);
  $("code").addEventListener("keydown", onKey);
  for (const name of ["blur", "pointerdown"]) $("code").addEventListener(name, () => (tabLeaves = false));
  $("path").addEventListener("input", () => {
    area.language = $("path").value;
    suggestAfterPause();
  });
  $("confidence").addEventListener("input", () => {
    drawConfidence();
    suggestAfterPause();
  });
  listen(["connected", "options"], suggestAfterPause);
  listen(["view"], dismiss);
  startButtons();
  drawConfidence();
  draw();
  $("code").focus();
}
