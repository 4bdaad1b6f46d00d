// Whether the server can be used, and what it offers. While it is away, it is asked again and again.
import { announce } from "./page.js";
import { NO_ANSWER, fetchJson, hasKey } from "./server.js";

const RETRY_MS = 1000;
// A proxy answers with the others for a server that is down.
const AWAY = [NO_ANSWER, 502, 504];

export const connection = { problem: "", needsKey: false, models: [], schemas: {}, defaults: {} };
let retry = 0;

export async function connect() {
  clearTimeout(retry);
  try {
    const paths = ["v1/models", "openapi.json", "playground/defaults.json"];
    const [models, description, defaults] = await Promise.all(paths.map((path) => fetchJson(path)));
    const body = description.paths["/v1/completions"].post.requestBody.content["application/json"].schema;
    // If no model writes text, the others stay in the menu, and the server's refusal says what to do.
    const writers = models.data.filter((model) => model.purpose === "generate");
    Object.assign(connection, { models: writers.length ? writers : models.data });
    Object.assign(connection, { schemas: body.properties, defaults });
    Object.assign(connection, { problem: "", needsKey: false });
    announce("connected");
  } catch (error) {
    loseConnection(error);
  }
}

// Such a failure would meet any request, whatever was in it. A server that is starting or stopping fails its probe.
export async function concernsConnection({ status }) {
  if ([...AWAY, 401].includes(status)) return true;
  return status >= 500 && (await fetchJson("health").catch(() => null)) === null;
}

export function loseConnection(error) {
  connection.problem = adviceFor(error);
  connection.needsKey = error.status === 401;
  clearTimeout(retry);
  if (!connection.needsKey) retry = setTimeout(connect, RETRY_MS);
  announce("disconnected");
}

function adviceFor({ status, message }) {
  if (AWAY.includes(status)) return "The server does not answer. Check that tabstop serve is running.";
  if (status !== 401) return message;
  return hasKey() ? "The server refused that API key. Enter another." : "This server needs an API key. Enter yours.";
}
