// Runs a view's request, and records what the footer and the context panel show about it.
import { adviceFor, concernsConnection, connect, connection, loseConnection } from "./connection.js";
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

// Calls `onChoice` with each streamed piece. The result's `end` is the finish reason, "stopped" or "failed".
export async function generate(view, fields, onChoice) {
  view.stop();
  const controller = (view.running = new AbortController());
  announce("progress");
  try {
    // The saved model and options mean nothing until the server has described itself.
    if (!modelOf(view)) await connect();
    if (!modelOf(view)) return { end: "failed", problem: connection.problem };
    const body = { model: modelOf(view).id, ...optionsOf(view), ...fields };
    return { end: await stream(view, body, controller.signal, onChoice) };
  } catch (error) {
    if (controller.signal.aborted) return { end: "stopped" };
    if (concernsConnection(error)) loseConnection(error);
    else view.failure = error;
    return { end: "failed", problem: adviceFor(error) };
  } finally {
    if (view.running === controller) view.running = null;
    announce("progress");
  }
}

async function stream(view, body, signal, onChoice) {
  const began = performance.now();
  const exchange = { body };
  let finishReason = null;
  for await (const { choices, seed, usage } of fetchEvents(view.route, { ...body, ...REPORTING }, signal)) {
    signal.throwIfAborted();
    const elapsed = performance.now() - began;
    if (view.latest !== exchange) {
      const [{ encoder_token_ids, prompt_token_ids, passages }] = choices;
      Object.assign(exchange, { seed, passages, promptIds: encoder_token_ids ?? prompt_token_ids, waitMs: elapsed });
      view.latest = exchange;
      view.failure = null;
      announce("progress");
    }
    if (usage) Object.assign(exchange, { usage, decodeMs: elapsed - exchange.waitMs });
    for (const choice of choices) {
      finishReason = choice.finish_reason ?? finishReason;
      onChoice(choice);
    }
  }
  signal.throwIfAborted();
  return finishReason;
}
