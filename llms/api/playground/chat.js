// The chat. A question that is sent during a reply waits its turn, so nothing is cut or lost.
import { Follower } from "./follower.js";
import { generate } from "./generate.js";
import { $, listen, markField } from "./page.js";
import { keepField, load, save } from "./storage.js";
import { TurnElement, hasReply } from "./turn.js";
import { views } from "./views.js";

const UNFINISHED = ["waiting", "writing"];

const log = $("turns");
const follower = new Follower(log);
const elements = new Map(); // by turn, in the conversation's order
// The turns that have yet to be answered, each with its `schema` and the `earlierState` of a reply that it had.
const queue = new Map();
let isAnswering = false;
let previousTurns = []; // the conversation that New chat put aside

const turns = () => [...elements.keys()];

function add(turn) {
  elements.set(turn, new TurnElement(turn, () => ask(turn)));
  log.append(elements.get(turn).root);
}

function update(turn, changes) {
  if (!elements.has(turn)) return;
  Object.assign(turn, changes);
  follower.around(() => elements.get(turn).draw());
  save("turns", turns());
}

function messagesUpTo(last) {
  const earlier = turns().slice(0, turns().indexOf(last)).filter(hasReply);
  const messages = earlier.flatMap(({ question, answer }) => [
    { role: "user", content: question },
    { role: "assistant", content: answer },
  ]);
  return [...messages, { role: "user", content: last.question }];
}

async function answer(turn) {
  const asked = queue.get(turn);
  const { schema } = asked;
  update(turn, { state: "writing" });
  const fields = { messages: messagesUpTo(turn) };
  if (schema) fields.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  const reply = { answer: "", thinking: "", schema };
  const { end, problem } = await generate(views.chat, fields, ({ delta, finish_reason }) => {
    reply.thinking += delta.reasoning_content ?? "";
    reply.answer += delta.content ?? "";
    // An earlier reply stays until there is something to put in its place.
    if (!(reply.thinking || reply.answer || finish_reason)) return;
    asked.earlierState = null;
    update(turn, reply);
  });
  // A turn that was put aside has been finished already.
  if (queue.get(turn) !== asked) return;
  finish(turn, end, problem);
  // Stop means the questions that wait, too.
  if (end === "cancelled" || end === "interrupted") finishAll(end);
}

function finish(turn, state, problem = "") {
  const { earlierState } = queue.get(turn);
  queue.delete(turn);
  if (earlierState) update(turn, { state: earlierState, problem: problem && `Trying again failed. ${problem}` });
  else update(turn, { state, problem });
}

function finishAll(state) {
  for (const turn of queue.keys()) finish(turn, state);
}

async function ask(turn) {
  const { schema, problem } = readSchema();
  if (problem) return;
  queue.set(turn, { schema, earlierState: turn.answer || turn.thinking ? turn.state : null });
  update(turn, { state: "waiting", problem: "" });
  if (isAnswering) return;
  isAnswering = true;
  while (queue.size) await answer([...queue.keys()][0]);
  isAnswering = false;
}

function send() {
  const question = $("message").value;
  if (!question.trim() || readSchema().problem) return;
  $("message").value = "";
  save("message", "");
  const turn = { question, answer: "", thinking: "", problem: "", state: "waiting" };
  add(turn);
  follower.goToEnd();
  ask(turn);
}

function show(shownTurns) {
  elements.clear();
  log.replaceChildren();
  for (const turn of shownTurns) add({ ...turn, state: UNFINISHED.includes(turn.state) ? "interrupted" : turn.state });
  follower.goToEnd();
  $("previous-chat").hidden = previousTurns.length === 0;
}

// The conversation that is shown becomes the previous one, so the next press of Previous chat brings it back.
function switchTo(shownTurns) {
  views.chat.stop();
  views.chat.clearFailure();
  finishAll("cancelled");
  previousTurns = turns();
  show(shownTurns);
  save("previous-turns", previousTurns);
  save("turns", turns());
  $("message").focus();
}

function readSchema() {
  if (!$("use-schema").checked) return {};
  try {
    const schema = JSON.parse($("schema").value);
    return schema?.constructor === Object ? { schema } : { problem: "A schema is a JSON object, in braces." };
  } catch (error) {
    return { problem: `The schema is not JSON: ${error.message}` };
  }
}

// Why the schema cannot be sent, or else why the server refused it.
function drawSchemaField() {
  const { param, message } = views.chat.failure ?? {};
  $("schema-field").hidden = !$("use-schema").checked;
  markField($("schema"), $("schema-problem"), readSchema().problem ?? (param === "schema" ? message : ""));
}

function onSchemaChange() {
  views.chat.clearFailure();
  drawSchemaField();
}

export function startChat() {
  for (const id of ["message", "schema", "use-schema"]) keepField($(id));
  previousTurns = load("previous-turns", []);
  show(load("turns", []));
  $("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  $("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  $("new-chat").addEventListener("click", () => elements.size && switchTo([]));
  $("previous-chat").addEventListener("click", () => switchTo(previousTurns));
  for (const id of ["schema", "use-schema"]) $(id).addEventListener("input", onSchemaChange);
  listen(["failure"], drawSchemaField);
  drawSchemaField();
}
