// The little of Markdown that replies about code need: fences, tables, headings, inline code and bold.
//
// Models write code outside fences too, where `**`, `#` and backticks are operators and comments. Nothing can tell
// those from Markdown's marks, so the marks stay in the text, and only its style changes.
import { coloured } from "./highlight.js";
import { copy, element } from "./page.js";

const OPENING_FENCE = /^(?<indent> *)(?<fence>`{3,}) *(?<label>[^`]*)$/;
const HEADING = /^(#{1,6} )(.*\S.*)$/s;
const TABLE_RULE = /^(?=.*\|)\s*\|?(\s*:?-+:?\s*\|)*\s*:?-+:?\s*\|?\s*$/;
const INLINE = /(`[^`\n]+`|(?<!\S)\*\*\w[^*`\n]*(?<!\s)\*\*(?![^\s.,:;!?]))/;

export function codeBlock(code, label) {
  const button = element("button", "small", "Copy");
  button.addEventListener("click", () => copy(code, button));
  const caption = element("figcaption", "", label || "code", button);
  return element("figure", "code-block", caption, element("pre", "", ...coloured(code, label.split(/\s/)[0])));
}

const faint = (marks) => element("span", "markup", marks);

function inline(text) {
  // The captured parts stand at the odd places.
  return text.split(INLINE).map((part, index) => {
    if (index % 2 === 0) return part;
    const [tag, marks] = part[0] === "`" ? ["code", "`"] : ["strong", "**"];
    return element(tag, "", faint(marks), part.slice(marks.length, -marks.length), faint(marks));
  });
}

// A bar in backticks, after a backslash or beside another bar is code.
function cellsOf(line) {
  const cells = [""];
  for (const [piece] of line.trim().matchAll(/`[^`]*`|\\\||\|{2,}|[^]/g)) {
    if (piece === "|") cells.push("");
    else cells[cells.length - 1] += piece;
  }
  return cells.slice(cells[0] ? 0 : 1, cells.at(-1) ? undefined : -1).map((cell) => cell.trim());
}

// The rows of the table that starts at that line, if one does. A row with a bar too many stays text.
function tableAt(lines, start) {
  if (!TABLE_RULE.test(lines[start + 1] ?? "")) return [];
  const width = cellsOf(lines[start + 1]).length;
  const end = lines.findIndex((line, index) => index >= start && !(line.includes("|") && cellsOf(line).length === width));
  return lines.slice(start, end < 0 ? undefined : end).map(cellsOf);
}

function table([head, , ...body]) {
  const row = (cells, tag) => element("tr", "", ...cells.map((cell) => element(tag, "", ...inline(cell))));
  return element("table", "", row(head, "th"), ...body.map((cells) => row(cells, "td")));
}

function paragraphs(lines) {
  const text = lines.join("\n");
  return text.trim() ? [element("p", "", ...inline(text.replace(/^\n+/, "").trimEnd()))] : [];
}

function prose(lines) {
  const blocks = [];
  let done = 0;
  for (let index = 0; index < lines.length; index = Math.max(index + 1, done)) {
    const rows = tableAt(lines, index);
    const [, marks, title] = lines[index].match(HEADING) ?? [];
    if (!rows.length && !title) continue;
    blocks.push(...paragraphs(lines.slice(done, index)));
    blocks.push(rows.length ? table(rows) : element("h2", "", faint(marks), ...inline(title)));
    done = index + (rows.length || 1);
  }
  return [...blocks, ...paragraphs(lines.slice(done))];
}

// A fence that is indented further, as in a docstring, is part of the code.
function closes(line, { indent, fence }) {
  const marks = line.trim();
  return marks.startsWith(fence) && /^`+$/.test(marks) && line.indexOf("`") < indent.length + 4;
}

// A fence that is still open, as in a stream, runs to the end.
function splitAtFences(text) {
  const blocks = [{ lines: [] }];
  for (const line of text.split("\n")) {
    const { lines, opening } = blocks.at(-1);
    if (opening && closes(line, opening)) blocks.push({ lines: [] });
    else if (!opening && OPENING_FENCE.test(line)) blocks.push({ lines: [], opening: line.match(OPENING_FENCE).groups });
    else lines.push(line);
  }
  return blocks;
}

// A fence in a list is indented with its code. Taking that indent from only some lines would change the code.
function codeOf(lines, { indent }) {
  const isIndented = lines.every((line) => !line.trim() || line.startsWith(indent));
  return lines.map((line) => (isIndented ? line.slice(indent.length) : line)).join("\n");
}

export function renderMarkdown(text) {
  return splitAtFences(text).flatMap(({ lines, opening }) =>
    opening ? [codeBlock(codeOf(lines, opening), opening.label)] : prose(lines),
  );
}
