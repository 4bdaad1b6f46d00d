// Small helpers that every part of the page uses.

export const $ = (id) => document.getElementById(id);

// Strings go in as text nodes, so nothing that a model writes is ever read as HTML.
export function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

// Parts that do not know each other talk through these.
const EVENTS = [
  "connected", // the server has described its models and options
  "disconnected", // it is away, or wants a key
  "view", // another view is shown
  "panel", // a side panel opened or closed
  "model", // the shown view has another model
  "options", // the shown view has other options
  "progress", // a request began, got its first piece or ended
  "failure", // a view's failure was set or cleared
  "saved", // something was written to storage, or could not be
];
const announcements = new EventTarget();

function known(name) {
  if (!EVENTS.includes(name)) throw new Error(`There is no event called ${name}.`);
  return name;
}

export const announce = (name) => announcements.dispatchEvent(new Event(known(name)));

export function listen(names, listener) {
  for (const name of names) announcements.addEventListener(known(name), () => listener());
}

// Writing the same text again would make a screen reader repeat it.
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function markField(field, note, problem) {
  field.setAttribute("aria-invalid", Boolean(problem));
  setText(note, problem);
}

export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

export async function copy(text, button) {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(text);
  } else {
    // Browsers offer the clipboard's API only over HTTPS and on localhost.
    const holder = document.body.appendChild(element("textarea", "unseen", text));
    holder.select();
    document.execCommand("copy");
    holder.remove();
    button.focus();
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1500);
}
