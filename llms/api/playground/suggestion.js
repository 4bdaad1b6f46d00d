// A suggestion for one place in the code. It grows as the model writes, and shrinks as it is typed or accepted.

const PARTS = {
  all: /^[^]*/,
  line: /^\s*.*/,
  word: /^\s*(?:[\p{L}\p{M}\p{N}_]+|[^\p{L}\p{M}\p{N}_\s]+)?/u,
};

export class Suggestion {
  text = "";

  constructor({ text, head }) {
    this.prefix = text.slice(0, head);
    this.suffix = text.slice(head);
  }

  // `size` is "all", "line" or "word". A part longer than `limit` is cut after a line, or else a word, if it can be.
  part(size, limit) {
    const [part] = this.text.match(PARTS[size]);
    if (part.length <= limit) return part;
    const withNext = part.slice(0, limit + 1);
    return (withNext.match(/^[^]*\S.*(?=\n)/) ?? withNext.match(/^[^]*\S(?=\s)/))?.[0] ?? part.slice(0, limit);
  }

  // Says whether an edit only entered the start of the suggestion. If so, the rest remains.
  follow({ text, head }) {
    const entered = text.slice(this.prefix.length, head);
    const fits = entered && this.text.startsWith(entered) && text === this.prefix + entered + this.suffix;
    if (!fits || entered === this.text) return false;
    this.prefix += entered;
    this.text = this.text.slice(entered.length);
    return true;
  }
}
