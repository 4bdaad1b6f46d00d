// The three views, and the tabs that choose one. Each has its own model, options and request.
import { $, announce } from "./page.js";
import { load, save } from "./storage.js";

class View {
  running = null; // the AbortController of the request under way
  lastBody = null; // that of the last request, even if it was refused
  latest = null; // the last request that got an answer, and what is known about that
  #failure = null;

  constructor(name, route, defaults) {
    this.name = name;
    this.route = route;
    this.defaults = defaults;
    this.tab = $(`${name}-tab`);
  }

  // Why the last request failed: a `message`, and the `param` that it is about.
  get failure() {
    return this.#failure;
  }

  fail(failure) {
    this.#failure = failure;
    announce("failure");
  }

  clearFailure() {
    this.#failure = null;
    announce("failure");
  }

  // `end` is how the request is then said to have ended.
  stop(end = "cancelled") {
    this.running?.abort(end);
  }
}

export const views = {
  editor: new View("editor", "v1/completions", { max_tokens: 64, temperature: 0, stop: ["\n\n"] }),
  probabilities: new View("probabilities", "v1/completions", { max_tokens: 64, temperature: 0 }),
  chat: new View("chat", "v1/chat/completions", { max_tokens: 1024, temperature: 0.4 }),
};

export let shownView = views[load("view", "")] ?? views.editor;

function show(chosen) {
  shownView = chosen;
  for (const view of Object.values(views)) {
    view.tab.setAttribute("aria-selected", view === chosen);
    view.tab.tabIndex = view === chosen ? 0 : -1;
    $(view.name).hidden = view !== chosen;
  }
  save("view", chosen.name);
  announce("view");
}

export function startViews() {
  Object.values(views).forEach((view, index, all) => {
    view.tab.addEventListener("click", () => show(view));
    // Leaving the page cuts the request, which would pass for the server's failure.
    addEventListener("beforeunload", () => view.stop("interrupted"));
    view.tab.addEventListener("keydown", ({ key }) => {
      const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
      if (!step) return;
      show(all.at((index + step) % all.length));
      shownView.tab.focus();
    });
  });
  show(shownView);
}
