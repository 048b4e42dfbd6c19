// <shoal-log source chooser>: the end of a log, followed as it grows. `chooser` is the id of a list of workers.

import { ask, parse, rest } from "./server.js";

const MOST_LINES = 5000;
const NEAR_PX = 24;
const CUT = "Earlier lines are left out. Download gives them all.";

class Log extends HTMLElement {
  #run = 0;

  connectedCallback() {
    if (this.#run) return;
    const chooser = document.getElementById(this.getAttribute("chooser"));
    chooser.addEventListener("change", () => this.#follow(chooser.value));
    this.#follow(chooser.value);
  }

  async #follow(worker) {
    const run = ++this.#run;
    const address = new URL(this.getAttribute("source"), location.href);
    address.searchParams.set("worker", worker);
    this.replaceChildren();
    while (this.isConnected) {
      const html = await ask(address).catch(() => ""); // The page's banner tells of a failure.
      if (run !== this.#run) return;
      const lines = [...parse(html).body.children];
      if (lines.length) {
        address.searchParams.set("cursor", lines.at(-1).dataset.cursor);
        this.#append(lines);
      }
      await rest();
    }
  }

  #append(lines) {
    // Someone who has scrolled up is reading, and is left in peace.
    const isAtEnd = this.scrollHeight - this.scrollTop - this.clientHeight < NEAR_PX;
    this.append(...lines);
    const oldest = [...this.children].slice(0, -MOST_LINES);
    for (const line of oldest) line.remove();
    if (oldest.length && !this.firstElementChild.matches(".gap")) {
      this.prepend(Object.assign(document.createElement("p"), { className: "gap", textContent: CUT }));
    }
    if (isAtEnd) this.scrollTop = this.scrollHeight;
  }
}

customElements.define("shoal-log", Log);
