import { startChat } from "./chat.js";
import { connect } from "./connection.js";
import { startContext } from "./context.js";
import { startEditor } from "./editor.js";
import { startFooter } from "./footer.js";
import { startModels } from "./models.js";
import { startNotice } from "./notice.js";
import { startOptions } from "./options.js";
import { $ } from "./page.js";
import { startPanels } from "./panels.js";
import { startProbabilities } from "./probabilities.js";
import { forgetEverything } from "./storage.js";
import { startViews } from "./views.js";

$("forget").addEventListener("click", () => {
  if (confirm("Clear the code, chat, options and API key that this browser keeps?")) forgetEverything();
});

// These draw themselves when a view is shown, so they start before the views do.
startNotice();
startModels();
startOptions();
startContext();
startFooter();

startViews();
startPanels();
startEditor();
startProbabilities();
startChat();
connect();
