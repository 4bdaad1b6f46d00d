// Keeps a scrolling box at its end as it fills or changes size, unless the reader has scrolled up.

const SLACK = 8;

export class Follower {
  #box;
  #lastEnd = 0;

  constructor(box) {
    this.#box = box;
    new ResizeObserver(() => this.around(() => {})).observe(box);
  }

  around(change) {
    const { scrollTop, scrollHeight, clientHeight } = this.#box;
    // A box that has shrunk is no longer at its end, though nobody scrolled.
    const isFollowing = scrollTop + SLACK > Math.min(this.#lastEnd, scrollHeight - clientHeight);
    change();
    if (isFollowing) this.goToEnd();
    else this.#lastEnd = Infinity;
  }

  goToEnd() {
    // A hidden box cannot scroll. It catches up when it is shown.
    if (this.#box.clientHeight === 0) return;
    this.#box.scrollTop = this.#box.scrollHeight;
    this.#lastEnd = this.#box.scrollTop;
  }
}
