// One question and its reply, as the chat shows them.
import { describeEnd } from "./generate.js";
import { codeBlock, renderMarkdown } from "./markdown.js";
import { element, setText } from "./page.js";

const WAITING = "Waits for the reply above.";

// Many chat templates insist that the roles alternate, so only a question with a reply is sent again.
export const hasReply = ({ answer }) => answer.trim() !== "";

export class TurnElement {
  #turn;
  #thoughts = element("p");
  #thinking = element("details", "thinking", element("summary", "", "Thinking"), this.#thoughts);
  #answer = element("div", "answer");
  #mark = element("p", "mark");
  #retry = element("button", "small retry", "Try again");
  #raw = element("button", "small", "Raw");
  #leftOut = element("p", "left-out hint", "It has no reply, so the model is not shown it with later messages.");
  #isRaw = false;

  constructor(turn, onRetry) {
    this.#turn = turn;
    this.#retry.addEventListener("click", onRetry);
    this.#raw.addEventListener("click", () => {
      this.#isRaw = !this.#isRaw;
      this.draw();
    });
    const ending = element("div", "ending", this.#raw, this.#mark, this.#retry);
    const question = element("p", "question", turn.question);
    this.root = element("article", "turn", question, this.#thinking, this.#answer, ending, this.#leftOut);
    this.draw();
  }

  draw() {
    const { answer, thinking, state, problem } = this.#turn;
    const isAnswered = hasReply(this.#turn);
    const end = state === "waiting" ? WAITING : describeEnd(state, problem);
    this.root.setAttribute("aria-busy", state === "writing");
    this.root.classList.toggle("answered", isAnswered);
    this.#thinking.hidden = !thinking.trim();
    setText(this.#thoughts, thinking.trim());
    this.#drawAnswer(this.#render());
    setText(this.#mark, state === "stop" && !isAnswered ? "The reply was empty." : end);
    this.#raw.hidden = !answer;
    this.#raw.setAttribute("aria-pressed", this.#isRaw);
    this.#retry.hidden = !this.#mark.textContent || state === "waiting";
    this.#leftOut.hidden = isAnswered || this.#retry.hidden;
  }

  #render() {
    const { answer, schema } = this.#turn;
    if (answer && this.#isRaw) return [codeBlock(answer, "text")];
    return answer && schema ? [codeBlock(answer, "json")] : renderMarkdown(answer);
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
