// Undo and redo. The browser's own history is lost whenever a script redraws a line.

const MAX_STEPS = 300;

export class UndoHistory {
  #undoable = [];
  #redoable = [];
  #run = null;

  // Edits of one `run`, such as typing, make a single step for each word.
  record(before, after, run) {
    const last = this.#undoable.at(-1);
    const isInWord = before.anchor === before.head && /\S/.test(before.text.charAt(before.head - 1));
    const continues = run && run === this.#run && isInWord && before.head === last.after.head;
    if (continues) last.after = after;
    else this.#undoable.push({ before, after });
    if (this.#undoable.length > MAX_STEPS) this.#undoable.shift();
    this.#redoable = [];
    this.#run = run;
  }

  // Each gives the state to go to, if there is one.
  undo() {
    return this.#move(this.#undoable, this.#redoable)?.before;
  }

  redo() {
    return this.#move(this.#redoable, this.#undoable)?.after;
  }

  #move(from, to) {
    const step = from.pop();
    if (step) to.push(step);
    this.#run = null;
    return step;
  }
}
