// What outlives a reload. It stays in this browser.
//
// Each tab works on a copy of its own, in its session's storage. A new tab starts from what any tab saved last.
import { announce } from "./page.js";

const PREFIX = "tabstop.";
const unsaved = new Set();
let isForgetting = false;

export const isSaving = () => unsaved.size === 0;

export function load(name, fallback) {
  let saved = null;
  try {
    saved = JSON.parse(sessionStorage.getItem(PREFIX + name) ?? localStorage.getItem(PREFIX + name));
    sessionStorage.setItem(PREFIX + name, JSON.stringify(saved));
  } catch {
    // The first `save` reports it.
  }
  return saved ?? fallback;
}

export function save(name, value) {
  if (isForgetting) return;
  try {
    const text = JSON.stringify(value);
    sessionStorage.setItem(PREFIX + name, text);
    // The API key is kept only until the tab closes.
    if (name !== "key") localStorage.setItem(PREFIX + name, text);
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
  announce("saved");
}

export function keepField(field) {
  const property = field.type === "checkbox" ? "checked" : "value";
  field[property] = load(field.id, field[property]);
  field.addEventListener("input", () => save(field.id, field[property]));
}

export function forgetEverything() {
  // A reply that is still arriving would save itself again before the page goes.
  isForgetting = true;
  for (const storage of [localStorage, sessionStorage]) {
    const names = Object.keys(storage).filter((name) => name.startsWith(PREFIX));
    for (const name of names) storage.removeItem(name);
  }
  location.reload();
}
