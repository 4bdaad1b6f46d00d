// The choice of model, and what is known about it.
import { connection } from "./connection.js";
import { $, announce, count, listen, setText } from "./page.js";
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

// A phone has room for only the start of a name, so the owner is left out unless it tells two models apart.
function labelOf({ id }) {
  const withoutOwner = (name) => name.split("/").pop();
  const namesakes = connection.models.filter((model) => withoutOwner(model.id) === withoutOwner(id));
  return namesakes.length > 1 ? id : withoutOwner(id);
}

function drawMenu() {
  $("model").replaceChildren(...connection.models.map((model) => new Option(labelOf(model), model.id)));
  $("model").disabled = false;
  drawChoice();
}

function describe({ max_model_len, fill_in_the_middle, fim_format }) {
  const format = fill_in_the_middle ? `FIM: ${fim_format ?? "yes"}` : "No FIM";
  return max_model_len ? `${format} · ${count(max_model_len, "token")}` : format;
}

function drawChoice() {
  const model = modelOf(shownView);
  if (!model) return;
  $("model").value = $("model").title = model.id;
  setText($("model-facts"), shownView.running && !model.loaded ? "Loading the model…" : describe(model));
  $("no-fim").hidden = model.fill_in_the_middle;
}

// A model's facts are certain only once its first request has loaded it.
async function learnAboutLoadedModel() {
  const model = modelOf(shownView);
  if (!model || model.loaded || shownView.latest?.body.model !== model.id) return;
  // After a failure the old facts stay, and the next request reports it.
  Object.assign(model, await fetchJson(`v1/models/${encodeURIComponent(model.id)}`).catch(() => null));
  drawChoice();
}

export function startModels() {
  listen(["connected"], drawMenu);
  listen(["view", "progress"], drawChoice);
  listen(["view", "progress"], learnAboutLoadedModel);
  $("model").addEventListener("change", () => {
    chosenIds[shownView.name] = $("model").value;
    save("models", chosenIds);
    shownView.clearFailure();
    drawChoice();
    announce("model");
  });
}
