export const $ = (id) => document.getElementById(id);

// Text always goes in through `textContent`, so nothing that a model writes is ever read as HTML.
export function element(tag, text = "", className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

export function showError(message) {
  $("error").textContent = message;
  $("error").hidden = !message;
}
