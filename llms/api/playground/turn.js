// One question and its reply, as the chat shows them.
import { codeBlock, renderMarkdown } from "./markdown.js";
import { element, setText } from "./page.js";

// By a turn's state. A reply that ended by itself has none.
const MARKS = {
  waiting: "Waits for the reply above.",
  length: "Cut off at max_tokens, or at the end of the model's context.",
  cancelled: "Stopped.",
  interrupted: "Interrupted when the page closed.",
  failed: "Failed.",
};

export class TurnElement {
  #turn;
  #thoughts = element("p");
  #thinking = element("details", "thinking", element("summary", "", "Thinking"), this.#thoughts);
  #answer = element("div", "answer");
  #mark = element("p", "mark");
  #retry = element("button", "small", "Try again");

  constructor(turn, onRetry) {
    this.#turn = turn;
    this.#retry.addEventListener("click", onRetry);
    const ending = element("div", "ending", this.#mark, this.#retry);
    const question = element("p", "question", turn.question);
    this.root = element("article", "turn", question, this.#thinking, this.#answer, ending);
    this.draw();
  }

  draw() {
    const { answer, thinking, state, problem, schema } = this.#turn;
    const isEmpty = state === "stop" && !answer.trim();
    this.root.setAttribute("aria-busy", state === "writing");
    this.#thinking.hidden = !thinking.trim();
    setText(this.#thoughts, thinking.trim());
    this.#drawAnswer(schema && answer ? [codeBlock(answer, "json")] : renderMarkdown(answer));
    setText(this.#mark, isEmpty ? "The reply was empty." : `${MARKS[state] ?? ""} ${problem}`.trim());
    this.#retry.hidden = !this.#mark.textContent || state === "waiting";
  }

  // Blocks that are finished stay as they are, and so does a selection in them.
  #drawAnswer(blocks) {
    const drawn = [...this.#answer.children];
    blocks.forEach((block, index) => {
      if (!drawn[index]) this.#answer.append(block);
      else if (!drawn[index].isEqualNode(block)) drawn[index].replaceWith(block);
    });
    for (const block of drawn.slice(blocks.length)) block.remove();
  }
}
