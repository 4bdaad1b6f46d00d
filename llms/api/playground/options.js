// The options panel. Its fields come from the server's own description, so every option is there.
import { connection } from "./connection.js";
import { modelOf } from "./models.js";
import { OptionError, parseOption } from "./option-values.js";
import { $, announce, element, listen, markField } from "./page.js";
import { load, save } from "./storage.js";
import { shownView } from "./views.js";

const COMMON = ["max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"];
// The views set these themselves, or show only one choice.
const LEFT_OUT = [
  "n", "best_of", "echo", "logprobs", "min_confidence", "response_format", "return_token_ids", "return_passages",
];

const typed = load("options", {}); // by view, then by option
const fields = new Map();
const beforeReset = {}; // by view, until it has other options
const sentStops = element("p", "hint");

const typedIn = (view) => (typed[view.name] ??= {});

const serverDefaultsOf = (view) => connection.defaults[modelOf(view).id];

// A view's own defaults give way to what the server was configured with.
function ownDefaultsOf(view) {
  const { configured } = serverDefaultsOf(view);
  return Object.fromEntries(Object.entries(view.defaults).filter(([name]) => !configured.includes(name)));
}

function read(view) {
  const values = {};
  const problems = {};
  for (const [name, text] of Object.entries(typedIn(view))) {
    if (text === "" || !fields.has(name)) continue;
    try {
      values[name] = parseOption(name, text, connection.schemas[name]);
    } catch (error) {
      problems[name] = error.message;
    }
  }
  return { values, problems };
}

export function optionsOf(view) {
  const { values, problems } = read(view);
  const [wrong] = Object.keys(problems);
  if (wrong) throw new OptionError(`Correct ${wrong} under Options. ${problems[wrong]}`);
  return { ...ownDefaultsOf(view), ...values };
}

function build() {
  const names = Object.keys(serverDefaultsOf(shownView).values);
  const others = names.filter((name) => ![...COMMON, ...LEFT_OUT].includes(name));
  // New fields would take the focus from one that is being typed in.
  if ([...fields.keys()].join() !== [...COMMON, ...others].join()) {
    fields.clear();
    $("common-options").replaceChildren(...COMMON.map(buildRow));
    $("other-options").replaceChildren(...others.map(buildRow));
  }
  drawValues();
}

function buildRow(name) {
  const { description, anyOf } = connection.schemas[name];
  const choices = anyOf.flatMap((kind) => kind.enum ?? (kind.type === "boolean" ? [true, false] : []));
  const input = choices.length ? buildMenu(choices) : buildBox();
  const label = element("label", "", name);
  const note = element("p", "field-problem");
  label.htmlFor = input.id = `option-${name}`;
  label.title = description.replaceAll("`", "");
  note.id = `${input.id}-problem`;
  input.setAttribute("aria-describedby", note.id);
  input.addEventListener("input", () => change({ ...typedIn(shownView), [name]: input.value }));
  fields.set(name, { input, note });
  return element("div", "option", label, input, note, name === "stop" ? sentStops : "");
}

function buildMenu(choices) {
  const options = choices.map((choice) => new Option(choice, JSON.stringify(choice)));
  return element("select", "", new Option("", ""), ...options);
}

// Of type "number", it would hide text such as "5-" from the script.
function buildBox() {
  return Object.assign(element("input"), { autocomplete: "off", autocapitalize: "off", spellcheck: false });
}

function change(texts, undone = null) {
  beforeReset[shownView.name] = undone;
  typed[shownView.name] = texts;
  save("options", typed);
  shownView.clearFailure();
  announce("options");
}

function describeDefault(name) {
  const value = ownDefaultsOf(shownView)[name] ?? serverDefaultsOf(shownView).values[name];
  if (value === null) return name === "seed" ? "random" : "unset";
  const text = JSON.stringify(value);
  return ["[]", "{}", '""'].includes(text) ? "none" : text;
}

function drawValues() {
  $("options-title").textContent = `${shownView.tab.textContent} options`;
  for (const [name, { input }] of fields) {
    input.value = typedIn(shownView)[name] ?? "";
    if (input.options) input.options[0].text = `(${describeDefault(name)})`;
    else input.placeholder = describeDefault(name);
  }
  drawProblems();
}

function drawProblems() {
  const { values, problems } = read(shownView);
  sentStops.textContent = "stop" in values ? `Sent as ${JSON.stringify([values.stop].flat())}` : "";
  $("reset-options").textContent = beforeReset[shownView.name] ? "Undo reset" : "Reset";
  const { param, message } = shownView.failure ?? {};
  for (const [name, { input, note }] of fields) {
    const problem = problems[name] ?? (name === param ? message : "");
    markField(input, note, problem);
    if (problem && !COMMON.includes(name)) $("more-options").open = true;
  }
}

export function startOptions() {
  listen(["connected"], build);
  listen(["view", "model"], drawValues);
  listen(["options", "failure"], drawProblems);
  $("reset-options").addEventListener("click", () => {
    const earlier = beforeReset[shownView.name];
    if (earlier) change(earlier);
    else change({}, typedIn(shownView));
    drawValues();
  });
}
