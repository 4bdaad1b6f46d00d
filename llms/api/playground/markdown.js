// The little of Markdown that replies about code need: fences, inline code and bold. It all stays text.
import { coloured } from "./highlight.js";
import { copy, element } from "./page.js";

const OPENING_FENCE = /^(?<indent> *)(?<fence>`{3,}|~{3,}) *(?<language>[^`\s]*)[^`]*$/;

export function codeBlock(code, language) {
  const button = element("button", "small", "Copy");
  button.addEventListener("click", () => copy(code, button));
  const caption = element("figcaption", "", language || "code", button);
  return element("figure", "code-block", caption, element("pre", "", ...coloured(code, language)));
}

function paragraph(text) {
  // The captured parts stand at the odd places.
  const parts = text.split(/(`[^`\n]+`|\*\*\w[^*`\n]*\*\*)/).map((part, index) => {
    if (index % 2 === 0) return part;
    return part[0] === "`" ? element("code", "", part.slice(1, -1)) : element("strong", "", part.slice(2, -2));
  });
  return element("p", "", ...parts);
}

function closes(line, { fence }) {
  const marks = line.trim();
  return marks.startsWith(fence) && marks.replaceAll(fence[0], "") === "";
}

// A fence that is still open, as in a stream, runs to the end.
function splitAtFences(text) {
  const blocks = [{ lines: [] }];
  for (const line of text.split("\n")) {
    const { lines, opening } = blocks.at(-1);
    if (opening && closes(line, opening)) blocks.push({ lines: [] });
    else if (opening) lines.push(line.startsWith(opening.indent) ? line.slice(opening.indent.length) : line);
    else if (OPENING_FENCE.test(line)) blocks.push({ lines: [], opening: line.match(OPENING_FENCE).groups });
    else lines.push(line);
  }
  return blocks;
}

export function renderMarkdown(text) {
  return splitAtFences(text).flatMap(({ lines, opening }) => {
    const content = lines.join("\n");
    if (opening) return [codeBlock(content, opening.language)];
    return content.trim() ? [paragraph(content.replace(/^\n+/, "").trimEnd())] : [];
  });
}
