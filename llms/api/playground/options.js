// The side bar. Its fields come from the server's own description, so every option is there.
import { $, element } from "./page.js";

const COMMON = ["max_tokens", "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "stop"];
// The views set these themselves, or show only one choice.
const NOT_OPTIONS = [
  "prompt", "suffix", "stream", "stream_options", "response_format", "n", "best_of", "echo", "logprobs", "return_token_ids",
];

const readers = new Map();

export function buildOptions(description) {
  const { properties } = description.paths["/v1/completions"].post.requestBody.content["application/json"].schema;
  const others = Object.keys(properties).filter(
    (name) => !COMMON.includes(name) && !NOT_OPTIONS.includes(name) && !properties[name]["x-alias-of"],
  );
  $("common-options").replaceChildren(...COMMON.map((name) => field(name, properties[name])));
  $("other-options").replaceChildren(...others.map((name) => field(name, properties[name])));
}

export function chosenOptions() {
  return Object.fromEntries([...readers].map(([name, read]) => [name, read()]).filter(([, value]) => value !== undefined));
}

function field(name, { description, anyOf }) {
  const choices = anyOf.flatMap((kind) => kind.enum ?? (kind.type === "boolean" ? [true, false] : []));
  const input = choices.length ? menu(choices) : box(name, anyOf[0]);
  input.name = name;
  readers.set(name, () => (input.value === "" ? undefined : parse(name, input.value, anyOf[0].type)));
  const label = element("label", name);
  label.title = description;
  label.append(input);
  return label;
}

function menu(choices) {
  const select = element("select");
  select.append(new Option("default", ""), ...choices.map((choice) => new Option(choice, JSON.stringify(choice))));
  return select;
}

function box(name, kind) {
  const input = element("input");
  input.placeholder = name === "stop" ? "such as \\n" : { array: "[1, 2]", object: '{"word": 5}' }[kind.type] ?? "default";
  if (kind.type === "integer" || kind.type === "number") {
    Object.assign(input, { type: "number", step: kind.type === "integer" ? 1 : "any", min: kind.minimum ?? "", max: kind.maximum ?? "" });
  }
  return input;
}

function parse(name, text, type) {
  if (type === "string") return text;
  if (type === "integer" || type === "number") return Number(text);
  if (name === "stop" && !text.startsWith('["')) return text.replaceAll("\\n", "\n").replaceAll("\\t", "\t");
  try {
    return JSON.parse(text);
  } catch {
    throw new Error(`${name} must be written as JSON.`);
  }
}
