// One sentence about what is wrong now. It is worked out from the page's state, so it cannot go stale.
import { connect, connection } from "./connection.js";
import { $, listen, setText } from "./page.js";
import { setKey } from "./server.js";
import { isSaving } from "./storage.js";
import { shownView } from "./views.js";

const NOT_SAVED = "The browser's storage is full or turned off, so a reload will lose your work. Copy what you need.";

function draw() {
  const { failure } = shownView;
  // The chat shows this one beside its schema.
  const refusal = failure?.param === "schema" ? "" : failure?.message;
  const problem = connection.problem || refusal || (isSaving() ? "" : NOT_SAVED);
  $("notice").hidden = !problem;
  $("key-form").hidden = !connection.needsKey;
  setText($("problem"), problem);
}

async function submitKey(event) {
  event.preventDefault();
  setKey($("key").value.trim());
  $("key").value = "";
  await connect();
  // The form has gone, and the focus would go with it.
  if (!connection.needsKey) $(shownView.name).querySelector("#code, .ask textarea").focus();
}

export function startNotice() {
  listen(["connected", "disconnected", "view", "failure", "saved"], draw);
  $("key-form").addEventListener("submit", submitKey);
}
