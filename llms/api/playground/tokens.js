// Groups a reply's tokens into pieces of text that can be shown.

// The server spells a token that is not whole UTF-8 by its bytes. These first bytes go on with a character.
const CONTINUES_CHARACTER = /^bytes:\\x[89ab]/;

export class ScoredReply {
  #characters = []; // the server's offsets count code points
  #tokens = [];
  #promptLength;

  constructor(prompt) {
    this.#promptLength = [...prompt].length;
  }

  add({ text, logprobs }) {
    this.#characters.push(...text);
    logprobs.tokens.forEach((spelling, index) => {
      this.#tokens.push({
        spelling,
        offset: logprobs.text_offset[index] - this.#promptLength,
        probability: Math.exp(logprobs.token_logprobs[index]),
        alternatives: Object.entries(logprobs.top_logprobs[index])
          .map(([other, logprob]) => ({ spelling: other, probability: Math.exp(logprob) }))
          .sort((first, second) => second.probability - first.probability),
      });
    });
  }

  // Each is one token, or all that share a character. An end token or a stop string has no `text`.
  get pieces() {
    const groups = [];
    for (const token of this.#tokens) {
      if (groups.length && CONTINUES_CHARACTER.test(token.spelling)) groups.at(-1).push(token);
      else groups.push([token]);
    }
    return groups.map((tokens, index) => ({
      tokens,
      text: this.#characters.slice(tokens[0].offset, groups[index + 1]?.[0].offset).join(""),
      probability: tokens.reduce((product, token) => product * token.probability, 1),
    }));
  }
}
