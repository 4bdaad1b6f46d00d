// Turns what was typed for an option into its value, or says what is wrong with it. Nothing is guessed.

const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;

export class OptionError extends Error {}

export function parseOption(name, text, { anyOf: [kind] }) {
  if (name === "stop") return parseStops(text);
  if (kind.type === "string") return text;
  if (kind.type === "integer" || kind.type === "number") return parseNumber(text.trim(), kind);
  if (kind.type === "array") return parseJson(text, "Write a JSON list, such as [1, 2].");
  return parseJson(text, "Write a JSON object, in braces.");
}

function parseNumber(text, { type, minimum = -Infinity, maximum = Infinity }) {
  if (!NUMBER.test(text)) throw new OptionError(`“${text}” is not a number.`);
  const number = Number(text);
  if (Math.abs(number) > Number.MAX_SAFE_INTEGER) {
    throw new OptionError(`A browser would round this. Keep within ±${Number.MAX_SAFE_INTEGER}.`);
  }
  if (type === "integer" && !Number.isInteger(number)) throw new OptionError("It must be a whole number.");
  if (number < minimum) throw new OptionError(`It must be at least ${minimum}.`);
  if (number > maximum) throw new OptionError(`It must be at most ${maximum}.`);
  return number;
}

function parseStops(text) {
  if (/^\s*(".*"|\[\s*".*|\[\s*\])\s*$/.test(text)) {
    return parseJson(text, 'Write a JSON list, such as ["\\n", "return"].');
  }
  const unescaped = text.replaceAll("\\n", "\n").replaceAll("\\t", "\t");
  const parts = unescaped.split(/, */);
  if (parts.length > 1 && parts.every(Boolean)) {
    throw new OptionError(`Write ${JSON.stringify(parts)} for several stops, or ${JSON.stringify(unescaped)} for one.`);
  }
  return unescaped;
}

function parseJson(text, advice) {
  try {
    return JSON.parse(text);
  } catch {
    throw new OptionError(advice);
  }
}
