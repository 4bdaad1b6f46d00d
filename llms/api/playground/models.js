// The choice of model, and what is known about it.
import { adviceFor, concernsConnection, connection, loseConnection } from "./connection.js";
import { $, announce, count, listen } from "./page.js";
import { fetchJson } from "./server.js";
import { load, save } from "./storage.js";
import { shownView, views } from "./views.js";

const chosenIds = load("models", {});

export function modelOf(view) {
  const { models } = connection;
  const chosen = models.find((model) => model.id === chosenIds[view.name]);
  const forChat = models.find((model) => model.chat_default && view === views.chat);
  return chosen ?? forChat ?? models[0];
}

function drawMenu() {
  $("model").replaceChildren(...connection.models.map((model) => new Option(model.id)));
  $("model").disabled = false;
  drawChoice();
}

function drawChoice() {
  const model = modelOf(shownView);
  if (!model) return;
  $("model").value = model.id;
  $("no-fim").hidden = model.fill_in_the_middle !== false;
  if (model.max_model_len === null) {
    $("model-facts").textContent = "Loading…";
    loadModel(model, shownView);
  } else {
    const format = model.fill_in_the_middle ? `FIM: ${model.fim_format ?? "yes"}` : "No FIM";
    $("model-facts").textContent = `${format} · ${count(model.max_model_len, "token")}`;
  }
}

// The list says little about a model that has never been loaded. Asking for it by name loads it.
async function loadModel(model, view) {
  try {
    Object.assign(model, await fetchJson(`v1/models/${encodeURIComponent(model.id)}`));
    drawChoice();
  } catch (error) {
    if (modelOf(shownView) === model) $("model-facts").textContent = "Not loaded";
    if (concernsConnection(error)) loseConnection(error);
    else if (modelOf(view) === model) view.failure = { message: adviceFor(error) };
    announce("progress");
  }
}

export function startModels() {
  listen(["connected"], drawMenu);
  listen(["view"], drawChoice);
  $("model").addEventListener("change", () => {
    chosenIds[shownView.name] = $("model").value;
    save("models", chosenIds);
    shownView.failure = null;
    drawChoice();
    announce("options");
  });
}
