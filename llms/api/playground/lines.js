// Code as elements, one for each line, and the way between offsets in the text and places among the elements.
import { asNode, highlight } from "./highlight.js";
import { element } from "./page.js";

function splitIntoLines(pieces) {
  const lines = [[]];
  for (const { text, kind } of pieces) {
    text.split("\n").forEach((part, index) => {
      if (index > 0) lines.push([]);
      if (part) lines.at(-1).push({ text: part, kind });
    });
  }
  return lines;
}

// An empty line needs the break to have a height.
const contentOf = (pieces) => (pieces.length ? pieces.map(asNode) : [element("br")]);

export class Lines {
  #root;
  #drawn = []; // what each line's element was built from

  constructor(root) {
    this.#root = root;
  }

  // Replaces only the lines that differ, so that a keystroke in a long file stays quick.
  draw(text, language) {
    const lines = splitIntoLines(highlight(text, language));
    const before = this.#drawn;
    const after = lines.map((pieces) => JSON.stringify(pieces));
    const shortest = Math.min(before.length, after.length);
    let sameAtStart = 0;
    while (sameAtStart < shortest && before[sameAtStart] === after[sameAtStart]) sameAtStart++;
    let sameAtEnd = 0;
    while (sameAtStart + sameAtEnd < shortest && before.at(-1 - sameAtEnd) === after.at(-1 - sameAtEnd)) sameAtEnd++;

    this.#drawn = after;
    if (before.length === after.length) {
      // A new element would have the browser number all the lines again.
      for (let index = sameAtStart; index < lines.length - sameAtEnd; index++) {
        this.#root.children[index].replaceChildren(...contentOf(lines[index]));
      }
    } else {
      this.#replaceBetween(sameAtStart, sameAtEnd, lines.slice(sameAtStart, lines.length - sameAtEnd));
    }
  }

  #replaceBetween(keptAtStart, keptAtEnd, lines) {
    const changed = new Range();
    changed.setStart(this.#root, keptAtStart);
    changed.setEnd(this.#root, this.#root.childNodes.length - keptAtEnd);
    changed.deleteContents();
    const fresh = new DocumentFragment();
    for (const pieces of lines) fresh.append(element("div", "", ...contentOf(pieces)));
    changed.insertNode(fresh);
  }

  // The text, after the browser has edited the elements itself. The next `draw` builds them all anew.
  readBack() {
    this.#drawn = [];
    return [...this.#root.childNodes].map((line) => line.textContent).join("\n");
  }

  offsetOf(node, offsetInNode) {
    const before = new Range();
    let offset = 0;
    for (const [index, line] of this.#root.childNodes.entries()) {
      if (node === this.#root && index === offsetInNode) return offset;
      if (line.contains(node)) {
        before.setStart(line, 0);
        before.setEnd(node, offsetInNode);
        return offset + before.toString().length;
      }
      offset += line.textContent.length + 1;
    }
    return Math.max(0, offset - 1);
  }

  // The node and the offset in it, as a Range takes them.
  placeOf(offset) {
    let line = this.#root.firstChild;
    while (offset > line.textContent.length) {
      offset -= line.textContent.length + 1;
      line = line.nextSibling;
    }
    const texts = document.createTreeWalker(line, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
      if (offset <= texts.currentNode.length) return [texts.currentNode, offset];
      offset -= texts.currentNode.length;
    }
    return [line, 0];
  }

  rangeAt(offset) {
    const range = new Range();
    range.setStart(...this.placeOf(offset));
    return range;
  }

  boxAt(offset) {
    const range = this.rangeAt(offset);
    // A range in an empty line has no box.
    const holder = range.startContainer instanceof Text ? range.startContainer.parentNode : range.startContainer;
    return range.getClientRects()[0] ?? holder.getBoundingClientRect();
  }
}
