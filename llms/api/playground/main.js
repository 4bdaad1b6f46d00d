import { startChat } from "./chat.js";
import { lastAsCurl, request, stop } from "./client.js";
import { startEditor } from "./editor.js";
import { buildOptions } from "./options.js";
import { $, element, showError } from "./page.js";
import { startTokens } from "./tokens.js";

const tabs = [...document.querySelectorAll("[role=tab]")];

function select(chosen) {
  for (const tab of tabs) {
    tab.setAttribute("aria-selected", tab === chosen);
    tab.tabIndex = tab === chosen ? 0 : -1;
    $(tab.getAttribute("aria-controls")).hidden = tab !== chosen;
  }
}

async function showModel() {
  try {
    const [model] = (await (await request("v1/models")).json()).data;
    $("model").textContent = `${model.id} · ${model.max_model_len.toLocaleString("en")} tokens`;
    $("no-infill").hidden = model.fill_in_the_middle;
    showError("");
  } catch (error) {
    showError(error.message);
    if (error.status === 503) setTimeout(showModel, 1000);
  }
}

async function copyAsCurl() {
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(lastAsCurl());
  } else {
    // Browsers offer the clipboard's API only over HTTPS and on localhost.
    const holder = document.body.appendChild(element("textarea", lastAsCurl(), "unseen"));
    holder.select();
    document.execCommand("copy");
    holder.remove();
  }
  $("copy").textContent = "Copied";
  setTimeout(() => ($("copy").textContent = "Copy as curl"), 1200);
}

tabs.forEach((tab, index) => {
  tab.addEventListener("click", () => select(tab));
  tab.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (!step) return;
    const next = tabs.at((index + step) % tabs.length);
    select(next);
    next.focus();
  });
});
document.addEventListener("keydown", ({ key }) => key === "Escape" && stop());
$("stop").addEventListener("click", stop);
$("copy").addEventListener("click", copyAsCurl);
$("key").addEventListener("change", showModel);

select(tabs[0]);
startEditor();
startTokens();
startChat();
showModel();
buildOptions(await (await request("openapi.json")).json());
