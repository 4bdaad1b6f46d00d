// Runs a view's request, and records what the footer and the context panel show about it.
import { concernsConnection, connect, connection, loseConnection } from "./connection.js";
import { modelOf } from "./models.js";
import { optionsOf } from "./options.js";
import { announce } from "./page.js";
import { fetchEvents } from "./server.js";

const REPORTING = {
  stream: true,
  stream_options: { include_usage: true },
  return_token_ids: true,
  return_passages: true,
};

// By how a reply ended. One that ended by itself has none.
const MARKS = {
  length: "Cut off at max_tokens, or at the end of the model's context.",
  cancelled: "Stopped.",
  interrupted: "Interrupted when the page closed.",
  failed: "Failed.",
};

export const describeEnd = (end, problem = "") => `${MARKS[end] ?? ""} ${problem}`.trim();

// It stays beside the reply after the server is back, so it is in the past tense. The notice says what holds now.
function lostConnection() {
  return { end: "failed", problem: connection.needsKey ? "An API key was needed." : "The server was not available." };
}

// Puts a refusal in the page's terms, since the server knows only the API's.
function explain({ message, param, code }, { messages, response_format }) {
  if (response_format && param?.startsWith("response_format")) {
    return { message: message.replace(/^response_format\S*/, "The schema"), param: "schema" };
  }
  if (code !== "context_length_exceeded") return { message, param };
  const advice = messages ? "Send a shorter message, or start a new chat." : "Shorten the prompt.";
  return { message: `${message} ${advice}`, param };
}

// Calls `onChoice` with each streamed piece. The result's `end` is the finish reason, or a key of MARKS.
export async function generate(view, fields, onChoice) {
  view.stop();
  const controller = (view.running = new AbortController());
  announce("progress");
  try {
    // The saved model and options mean nothing until the server has described itself.
    if (!modelOf(view)) await connect();
    if (!modelOf(view)) return lostConnection();
    const body = { model: modelOf(view).id, ...optionsOf(view), ...fields };
    view.lastBody = body;
    return { end: await stream(view, body, controller.signal, onChoice) };
  } catch (error) {
    const isLost = !controller.signal.aborted && (await concernsConnection(error));
    if (controller.signal.aborted) return { end: controller.signal.reason };
    if (isLost) {
      view.clearFailure();
      loseConnection(error);
      return lostConnection();
    }
    const failure = explain(error, fields);
    view.fail(failure);
    // The reason stands beside the schema.
    return { end: "failed", problem: failure.param === "schema" ? "The schema was refused." : failure.message };
  } finally {
    if (view.running === controller) view.running = null;
    announce("progress");
  }
}

async function stream(view, body, signal, onChoice) {
  const began = performance.now();
  const exchange = { body, text: "", writtenIds: [] };
  let finishReason = null;
  for await (const { choices, seed, usage } of fetchEvents(view.route, { ...body, ...REPORTING }, signal)) {
    signal.throwIfAborted();
    const elapsed = performance.now() - began;
    if (view.latest !== exchange) {
      const [{ encoder_token_ids, prompt_token_ids, passages }] = choices;
      Object.assign(exchange, { seed, passages, promptIds: encoder_token_ids ?? prompt_token_ids, waitMs: elapsed });
      view.latest = exchange;
      view.clearFailure();
      announce("progress");
    }
    if (usage) Object.assign(exchange, { usage, decodeMs: elapsed - exchange.waitMs });
    for (const choice of choices) {
      finishReason = choice.finish_reason ?? finishReason;
      exchange.text += choice.text ?? "";
      exchange.writtenIds.push(...(choice.token_ids ?? []));
      onChoice(choice);
    }
  }
  signal.throwIfAborted();
  return finishReason;
}
