// An editable area for code, in colour and with ghost text.
//
// The element that is seen is the one that is edited, so clicks, selection and scrolling are the browser's own.
// Edits are taken from the browser, applied to the text and drawn. Those it will not give up, such as an input
// method's, are left to it and read back.
//
// Events: "edit" after the user changed the text, and "move" when the caret went elsewhere in any other way.
import * as edits from "./edits.js";
import { UndoHistory } from "./history.js";
import { Lines } from "./lines.js";
import { element } from "./page.js";

const SCROLL_MARGIN = 12;
const DOUBLE_CLICK_MS = 500;

export class CodeArea extends EventTarget {
  #root;
  #lines;
  #state;
  #language;
  #history = new UndoHistory();
  // The style sheet draws its text from an attribute, so it cannot be selected, copied or taken for code.
  #ghost = element("span", "ghost");
  #ghostText = "";
  #isComposing = false;
  #isMouseDown = false;
  #ghostRemoval = 0;
  #scrollAtCaret = 0; // where the area was scrolled to when the caret last moved or was revealed

  constructor(root, state, language) {
    super();
    this.#root = root;
    this.#lines = new Lines(root);
    this.#state = state;
    this.language = language;

    root.addEventListener("beforeinput", (event) => this.#takeOver(event));
    root.addEventListener("input", () => this.#isComposing || this.#readBack());
    root.addEventListener("compositionstart", () => this.#startComposing());
    root.addEventListener("compositionend", () => this.#readBack());
    root.addEventListener("keydown", (event) => this.#undoByKey(event));
    root.addEventListener("copy", (event) => this.#copy(event));
    root.addEventListener("cut", (event) => this.#copy(event));
    // Moving text by dragging is two edits, and drawing the first would lose the place of the second.
    root.addEventListener("dragstart", (event) => event.preventDefault());
    root.addEventListener("focus", () => this.#drawSelection());
    root.addEventListener("mousedown", ({ button }) => (this.#isMouseDown = button === 0));
    for (const name of ["mouseup", "contextmenu", "blur"]) addEventListener(name, () => this.#releaseMouse());
    document.addEventListener("selectionchange", () => this.readSelection());
    // As when the area is first shown, or a phone's keyboard opens.
    new ResizeObserver(() => this.#followCaret()).observe(root);
  }

  get state() {
    return this.#state;
  }

  set language(language) {
    this.#language = language;
    this.#draw();
  }

  get isComposing() {
    return this.#isComposing;
  }

  // Makes an input method's unfinished text part of the code, as the browser does when the focus leaves.
  finishComposing() {
    if (!this.#isComposing) return;
    this.#root.blur();
    this.#root.focus();
  }

  // The length of the ghost text that can be read now, from its start.
  measureGhostInSight() {
    if (!this.#ghost.isConnected) return 0;
    const sight = this.#sight;
    const { top, bottom } = this.#ghost.getBoundingClientRect();
    if (top < sight.top) return 0;
    if (bottom <= sight.bottom) return this.#ghostText.length;

    // No range reaches into text that a style sheet draws, so shorter texts are tried in its place.
    const { scrollTop } = this.#root;
    const characters = [...this.#ghostText];
    const startOf = (count) => characters.slice(0, count).join("");
    let [fits, overflows] = [0, characters.length];
    while (overflows - fits > 1) {
      const middle = (fits + overflows) >> 1;
      this.#ghost.dataset.text = startOf(middle);
      if (top + this.#ghost.getBoundingClientRect().height <= sight.bottom) fits = middle;
      else overflows = middle;
    }
    this.#ghost.dataset.text = this.#ghostText;
    this.#root.scrollTop = scrollTop;
    return startOf(fits).length;
  }

  // As `reveal`, but it scrolls the page too.
  bringIntoSight() {
    this.#root.scrollIntoView({ block: "nearest" });
    this.reveal();
  }

  // `change` is a function of edits.js.
  edit(change, run = null) {
    this.readSelection();
    const before = this.#state;
    const after = change(before);
    if (after.text !== before.text) this.#history.record(before, after, run);
    this.#goTo(after, "edit");
  }

  // Shows text at the caret, until the next edit. An empty text removes it.
  showGhost(text) {
    this.#ghostText = text;
    this.#drawGhost();
    if (text) this.#followCaret();
  }

  // Scrolls to the caret, and to as much of the ghost text as fits with it.
  reveal() {
    if (this.#isMouseDown) return;
    const caret = this.#lines.boxAt(this.#state.head);
    const { bottom } = this.#ghostText ? this.#ghost.getBoundingClientRect() : caret;
    const view = this.#root.getBoundingClientRect();
    const toShowBottom = bottom + SCROLL_MARGIN - view.bottom;
    const toShowCaret = caret.top - SCROLL_MARGIN - view.top;
    this.#root.scrollTop += Math.min(Math.max(0, toShowBottom), toShowCaret);
    this.#scrollAtCaret = this.#root.scrollTop;
  }

  // The browser reports a new selection late, so whatever acts on the selection calls this first.
  readSelection() {
    const { anchorNode, anchorOffset, focusNode, focusOffset } = getSelection();
    if (this.#isComposing || !this.#hasFocus || !this.#root.contains(anchorNode)) return;
    const anchor = this.#lines.offsetOf(anchorNode, anchorOffset);
    const head = this.#lines.offsetOf(focusNode, focusOffset);
    if (anchor === this.#state.anchor && head === this.#state.head) return;
    this.#state = { ...this.#state, anchor, head };
    this.#scrollAtCaret = this.#root.scrollTop;
    this.dispatchEvent(new Event("move"));
  }

  // A user who has scrolled since the caret last moved is left there.
  #followCaret() {
    const { scrollTop, scrollHeight, clientHeight } = this.#root;
    const expected = Math.min(this.#scrollAtCaret, scrollHeight - clientHeight);
    if (clientHeight && Math.abs(scrollTop - expected) < 2) this.reveal();
  }

  // The part of the area that is neither scrolled out of the page nor under a keyboard.
  get #sight() {
    const { offsetTop, height } = visualViewport;
    const frames = [this.#root, this.#root.closest("main")].map((each) => each.getBoundingClientRect());
    return {
      top: Math.max(offsetTop, ...frames.map(({ top }) => top)),
      bottom: Math.min(offsetTop + height, ...frames.map(({ bottom }) => bottom)),
    };
  }

  get #hasFocus() {
    return document.activeElement === this.#root;
  }

  #takeOver(event) {
    if (this.#isComposing || !event.cancelable) return;
    event.preventDefault();
    const { inputType } = event;
    const [target] = event.getTargetRanges();
    const range = target && [
      this.#lines.offsetOf(target.startContainer, target.startOffset),
      this.#lines.offsetOf(target.endContainer, target.endOffset),
    ];
    const text = (event.data ?? event.dataTransfer?.getData("text/plain") ?? "").replace(/\r\n?/g, "\n");
    const breakLine = (state) => edits.breakLine(state, this.#language);
    const type = (state) => edits.type(state, text, range, this.#language);
    if (inputType === "historyUndo") this.#goTo(this.#history.undo(), "move");
    else if (inputType === "historyRedo") this.#goTo(this.#history.redo(), "move");
    else if (inputType === "insertParagraph" || inputType === "insertLineBreak") this.edit(breakLine, "typing");
    else if (inputType === "deleteContentBackward") this.edit((state) => edits.backspace(state, range), "deleting");
    else if (inputType.startsWith("delete")) this.edit((state) => edits.replace(state, "", range));
    else if (inputType === "insertText") this.edit(type, "typing");
    else if (inputType.startsWith("insert") && text) this.edit((state) => edits.replace(state, text, range));
  }

  #startComposing() {
    this.readSelection();
    this.#isComposing = true;
    this.dispatchEvent(new Event("move"));
  }

  #readBack() {
    this.#isComposing = false;
    const { focusNode, focusOffset } = getSelection();
    const caret = this.#lines.offsetOf(focusNode, focusOffset);
    const after = { text: this.#lines.readBack(), anchor: caret, head: caret };
    if (after.text !== this.#state.text) this.#history.record(this.#state, after, null);
    this.#goTo(after, "edit");
  }

  // With nothing in its own history, the browser sends no event for these keys.
  #undoByKey(event) {
    const { key, code, ctrlKey, metaKey, altKey, shiftKey } = event;
    if (!(ctrlKey || metaKey) || altKey || this.#isComposing) return;
    // On a keyboard without Latin letters, shortcuts go by the key's place.
    const letter = /^[ -~]$/.test(key) ? key.toUpperCase() : code.replace("Key", "");
    if (letter !== "Z" && !(letter === "Y" && ctrlKey)) return;
    event.preventDefault();
    this.#goTo(letter === "Y" || shiftKey ? this.#history.redo() : this.#history.undo(), "move");
  }

  // The browser would copy the colours too.
  #copy(event) {
    this.readSelection();
    const selected = this.#state.text.slice(...edits.selectionOf(this.#state));
    event.preventDefault();
    if (!selected) return;
    event.clipboardData.setData("text/plain", selected);
    if (event.type === "cut") this.edit((state) => edits.replace(state, ""));
  }

  #releaseMouse() {
    if (!this.#isMouseDown) return;
    this.readSelection();
    this.#isMouseDown = false;
    // A dismissed ghost keeps its room for a moment, so that a second click lands where the first did.
    clearTimeout(this.#ghostRemoval);
    this.#ghostRemoval = setTimeout(() => this.#drawGhost(), this.#ghostText ? 0 : DOUBLE_CLICK_MS);
  }

  #goTo(state, eventName) {
    if (!state) return;
    this.#state = state;
    this.#ghostText = "";
    this.#draw();
    this.reveal();
    this.dispatchEvent(new Event(eventName));
  }

  #draw() {
    this.#ghost.remove();
    this.#lines.draw(this.#state.text, this.#language);
    this.#drawSelection();
    this.#drawGhost();
  }

  #drawSelection() {
    // Setting it would take the focus from wherever that is.
    if (!this.#hasFocus || this.#isComposing) return;
    const { anchor, head } = this.#state;
    getSelection().setBaseAndExtent(...this.#lines.placeOf(anchor), ...this.#lines.placeOf(head));
  }

  #drawGhost() {
    this.#ghost.classList.toggle("dismissed", !this.#ghostText);
    // Lines that moved under a pressed button would turn a click into a selection.
    if (this.#isMouseDown) return;
    this.#ghost.dataset.text = this.#ghostText;
    if (!this.#ghostText) {
      this.#ghost.remove();
    } else if (!this.#ghost.isConnected) {
      this.#lines.rangeAt(this.#state.head).insertNode(this.#ghost);
      this.#drawSelection();
    }
  }
}
