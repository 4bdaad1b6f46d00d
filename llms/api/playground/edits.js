// Edits, as functions from one state of the code to the next.
// A state is the `text` and a selection, which runs from `anchor` to the caret at `head`.
import { highlight } from "./highlight.js";

export const selectionOf = ({ anchor, head }) => [Math.min(anchor, head), Math.max(anchor, head)];

const lineStart = (text, offset) => text.slice(0, offset).lastIndexOf("\n") + 1;

// As the file's first indented line has it. A lone space is more likely part of a block comment.
function indentUnit(text) {
  const [first] = text.match(/^(\t| {2,})/m) ?? [];
  return first === "\t" || first === "  " ? first : "    ";
}

export function replace(state, inserted, [start, end] = selectionOf(state)) {
  const caret = start + inserted.length;
  return { text: state.text.slice(0, start) + inserted + state.text.slice(end), anchor: caret, head: caret };
}

// The text before `end`, with comments and strings blanked so that their punctuation does not count.
function codeBefore(text, end, language) {
  const blanked = (piece) => piece.text.replace(/./g, piece.kind === "comment" ? " " : "_");
  const pieces = highlight(text.slice(0, end), language);
  return pieces.map((piece) => (["comment", "string"].includes(piece.kind) ? blanked(piece) : piece.text)).join("");
}

const indentAt = (text, offset) => text.slice(lineStart(text, offset), offset).match(/^[ \t]*/)[0];

export function breakLine(state, language) {
  const [start] = selectionOf(state);
  const line = codeBefore(state.text, start, language).slice(lineStart(state.text, start));
  const deeper = /[:{[(]\s*$/.test(line) ? indentUnit(state.text) : "";
  return replace(state, `\n${indentAt(state.text, start)}${deeper}`);
}

// A closing bracket that starts a line goes under the line that opened it.
export function type(state, typed, [start, end] = selectionOf(state), language) {
  const from = lineStart(state.text, start);
  if (/^[)\]}]$/.test(typed) && /^[ \t]+$/.test(state.text.slice(from, start))) {
    const opened = [];
    for (const { 0: bracket, index } of codeBefore(state.text, start, language).matchAll(/[()[\]{}]/g)) {
      if ("([{".includes(bracket)) opened.push(index);
      else opened.pop();
    }
    if (opened.length) return replace(state, indentAt(state.text, opened.at(-1)) + typed, [from, end]);
  }
  return replace(state, typed, [start, end]);
}

// Within an indent of spaces, Backspace goes back a whole level.
export function backspace(state, range) {
  const before = state.text.slice(lineStart(state.text, state.head), state.head);
  if (state.anchor !== state.head || !/^ +$/.test(before)) return replace(state, "", range);
  const { length } = indentUnit(state.text);
  return replace(state, "", [state.head - (before.length % length || length), state.head]);
}

export function indent(state) {
  const unit = indentUnit(state.text);
  if (state.anchor !== state.head) return changeLines(state, (line) => line && unit + line);
  const column = state.head - lineStart(state.text, state.head);
  return replace(state, unit.slice(column % unit.length));
}

export function outdent(state) {
  const level = new RegExp(`^(\t| {1,${indentUnit(state.text).length}})`);
  return changeLines(state, (line) => line.replace(level, ""));
}

// Changes the start of each selected line, and keeps the same text selected.
function changeLines(state, change) {
  const [start, end] = selectionOf(state);
  let { anchor, head } = state;
  let offset = 0;
  const lines = state.text.split("\n").map((line) => {
    const from = offset;
    offset += line.length + 1;
    const isSelected = start < offset && (from < end || from === start);
    if (!isSelected) return line;
    const changed = change(line);
    const shiftOf = (place) => (place > from ? Math.max(changed.length - line.length, from - place) : 0);
    anchor += shiftOf(state.anchor);
    head += shiftOf(state.head);
    return changed;
  });
  return { text: lines.join("\n"), anchor, head };
}
