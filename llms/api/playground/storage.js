// What outlives a reload. It stays in this browser.
import { announce } from "./page.js";

const PREFIX = "tabstop.";
const unsaved = new Set();
let isForgetting = false;

export const isSaving = () => unsaved.size === 0;

// The API key is kept only until the tab closes.
const storageOf = (name) => (name === "key" ? sessionStorage : localStorage);

export function load(name, fallback) {
  try {
    return JSON.parse(storageOf(name).getItem(PREFIX + name)) ?? fallback;
  } catch {
    return fallback;
  }
}

export function save(name, value) {
  if (isForgetting) return;
  try {
    storageOf(name).setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
  announce("saved");
}

// Gives `adopt` what another tab saves, so that this one does not write its older copy over it.
export function watch(name, fallback, adopt) {
  addEventListener("storage", ({ key, newValue }) => key === PREFIX + name && adopt(JSON.parse(newValue) ?? fallback));
  // A page that the Back button revives has missed those events.
  addEventListener("pageshow", ({ persisted }) => persisted && !unsaved.has(name) && adopt(load(name, fallback)));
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
