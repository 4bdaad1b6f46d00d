// The side panel, which shows the options, the context or nothing.
import { $, announce } from "./page.js";
import { load, save } from "./storage.js";

const NAMES = ["options", "context"];
// On a phone, a panel takes room that the view needs.
const isWide = matchMedia("(min-width: 761px) and (min-height: 521px)").matches;

function show(chosen) {
  for (const name of NAMES) {
    $(name).hidden = name !== chosen;
    $(`${name}-toggle`).setAttribute("aria-expanded", name === chosen);
  }
  save("panel", chosen);
  announce("panel");
}

export function startPanels() {
  for (const name of NAMES) {
    $(`${name}-toggle`).addEventListener("click", () => show($(name).hidden ? name : ""));
  }
  show(isWide ? load("panel", "options") : "");
}
