import { stop, stream } from "./client.js";
import { $, element } from "./page.js";

const log = $("messages");

function add(role, text) {
  const bubble = log.appendChild(element("p", text, role));
  log.scrollTop = log.scrollHeight;
  return bubble;
}

async function send() {
  const text = $("message").value;
  if (!text.trim()) return;
  $("message").value = "";
  const question = add("user", text);
  const messages = [...log.children].map((bubble) => ({ role: bubble.className, content: bubble.textContent }));
  const reply = add("assistant", "");
  await stream("v1/chat/completions", { max_tokens: 512, temperature: 0.4 }, { messages }, ({ delta }) => {
    reply.append(delta.content ?? "");
    log.scrollTop = log.scrollHeight;
  });
  if (!reply.textContent && reply === log.lastChild) {
    // Nothing came back, so the question returns to the box to be sent again.
    question.remove();
    $("message").value ||= text;
  }
  if (!reply.textContent) reply.remove();
}

export function startChat() {
  $("chat-form").addEventListener("submit", (event) => {
    event.preventDefault();
    send();
  });
  $("message").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    send();
  });
  $("clear").addEventListener("click", () => {
    log.replaceChildren();
    stop();
  });
}
