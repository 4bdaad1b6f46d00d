// The chat. A question that is sent during a reply waits its turn, so nothing is cut or lost.
import { Follower } from "./follower.js";
import { generate } from "./generate.js";
import { $, announce, listen, markField } from "./page.js";
import { keepField, load, save } from "./storage.js";
import { TurnElement } from "./turn.js";
import { views } from "./views.js";

const UNANSWERED = { answer: "", thinking: "", problem: "", state: "waiting" };

const log = $("turns");
const follower = new Follower(log);
const elements = new Map(); // by turn, in the conversation's order
let isAnswering = false;

const turns = () => [...elements.keys()];
const firstWaiting = () => turns().find((turn) => turn.state === "waiting");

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

// Many chat templates insist that the roles alternate, so a question without a reply joins the next one.
function messagesUpTo(last) {
  const messages = [];
  for (const { question, answer } of turns().slice(0, turns().indexOf(last) + 1)) {
    if (messages.at(-1)?.role === "user") messages.at(-1).content += `\n\n${question}`;
    else messages.push({ role: "user", content: question });
    if (answer) messages.push({ role: "assistant", content: answer });
  }
  return messages;
}

async function answer(turn) {
  update(turn, { state: "writing" });
  const fields = { messages: messagesUpTo(turn) };
  const { schema } = turn;
  if (schema) fields.response_format = { type: "json_schema", json_schema: { name: "reply", schema } };
  const { end, problem = "" } = await generate(views.chat, fields, ({ delta }) => {
    const thinking = turn.thinking + (delta.reasoning_content ?? "");
    update(turn, { thinking, answer: turn.answer + (delta.content ?? "") });
  });
  update(turn, { state: end, problem });
  // Stop means the questions that wait, too.
  while (end === "stopped" && firstWaiting()) update(firstWaiting(), { state: "stopped" });
}

async function ask(turn) {
  if (drawSchemaProblem()) return;
  update(turn, { ...UNANSWERED, schema: readSchema().schema });
  if (isAnswering) return;
  isAnswering = true;
  while (firstWaiting()) await answer(firstWaiting());
  isAnswering = false;
}

function send() {
  const question = $("message").value;
  if (!question.trim() || drawSchemaProblem()) return;
  $("message").value = "";
  save("message", "");
  const turn = { question, ...UNANSWERED };
  add(turn);
  follower.goToEnd();
  ask(turn);
}

function startOver() {
  views.chat.stop();
  views.chat.failure = null;
  elements.clear();
  log.replaceChildren();
  save("turns", []);
  announce("progress");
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

// Says whether the schema cannot even be sent. What the server thinks of it is shown in the same place.
function drawSchemaProblem() {
  const { problem } = readSchema();
  const { param, message } = views.chat.failure ?? {};
  $("schema-field").hidden = !$("use-schema").checked;
  markField($("schema"), $("schema-problem"), problem ?? (param?.startsWith("response_format") ? message : ""));
  return Boolean(problem);
}

function onSchemaChange() {
  views.chat.failure = null;
  announce("progress");
}

export function startChat() {
  for (const id of ["message", "schema", "use-schema"]) keepField($(id));
  for (const turn of load("turns", [])) {
    add(["waiting", "writing"].includes(turn.state) ? { ...turn, state: "interrupted" } : turn);
  }
  $("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  $("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  $("new-chat").addEventListener("click", startOver);
  for (const id of ["schema", "use-schema"]) $(id).addEventListener("input", onSchemaChange);
  listen(["progress"], drawSchemaProblem);
  drawSchemaProblem();
}
