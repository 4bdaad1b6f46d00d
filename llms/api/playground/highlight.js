// Colours code by its words alone. That is rough, but serves any language and any half-written line.
import { element } from "./page.js";

const KEYWORDS = new Set(
  `and as assert async await break case catch class const continue def default defer del do elif else end enum except
  export extends extern false False final finally fn for from func function if impl implements import in instanceof
  interface is lambda let local loop match mod mut namespace new nil None not null or package pass private protected
  pub public raise return self static struct super switch then this throw throws trait true True try typedef typeof
  undefined use using var void while with yield`.split(/\s+/),
);

// What is left open ends with its line, or with the file where it may span lines.
const QUOTED = /"(?:\\.|[^"\\\n])*"?|'(?:\\.|[^'\\\n])*'?/;
const TRIPLE_QUOTED = /"""[^]*?(?:"""|$)|'''[^]*?(?:'''|$)/;
const BACKQUOTED = /`(?:\\[^]|[^`\\])*`?/;
// In Rust a lone quote starts a lifetime.
const RUST_QUOTED = /"(?:\\[^]|[^"\\])*"?|'(?:\\[^'\n]*|[^'\\\n])'/;
const SLASH_COMMENT = /\/\/.*|\/\*[^]*?(?:\*\/|$)/;

function syntax(names, comment, ...strings) {
  const string = strings.map((each) => each.source).join("|");
  const pattern = `(?<comment>${comment.source})|(?<string>${string})|(?<number>\\d[\\w.]*)|[\\p{L}_$][\\p{L}\\w$]*`;
  return { names: names.split(" "), pattern: new RegExp(pattern, "gu") };
}

// By the endings of files, and the names on code fences.
const SYNTAXES = [
  syntax("py pyi python rb ruby sh bash zsh shell pl r toml yaml yml makefile", /#.*/, TRIPLE_QUOTED, QUOTED),
  syntax("js mjs cjs jsx javascript ts tsx typescript go golang json", SLASH_COMMENT, BACKQUOTED, QUOTED),
  syntax("c h cc cpp hpp c++ cs csharp java kt kotlin scala swift dart php zig", SLASH_COMMENT, TRIPLE_QUOTED, QUOTED),
  syntax("rs rust", SLASH_COMMENT, RUST_QUOTED),
  syntax("lua sql hs haskell", /--.*/, QUOTED),
];

function kindOf(match, code) {
  const named = ["comment", "string", "number"].find((name) => match.groups[name]);
  if (named) return named;
  if (KEYWORDS.has(match[0])) return "keyword";
  return code[match.index + match[0].length] === "(" ? "call" : "";
}

// Cuts code into pieces, each a `text` with its `kind`. `language` is a file's path or a language's name.
export function highlight(code, language) {
  const name = language.toLowerCase().split(/[./]/).pop();
  const found = SYNTAXES.find(({ names }) => names.includes(name));
  const pieces = [];
  let done = 0;
  for (const match of found ? code.matchAll(found.pattern) : []) {
    const kind = kindOf(match, code);
    if (!kind) continue;
    pieces.push({ text: code.slice(done, match.index), kind: "" }, { text: match[0], kind });
    done = match.index + match[0].length;
  }
  pieces.push({ text: code.slice(done), kind: "" });
  return pieces.filter(({ text }) => text);
}

export const asNode = ({ text, kind }) => (kind ? element("span", kind, text) : text);

export const coloured = (code, language) => highlight(code, language).map(asNode);
