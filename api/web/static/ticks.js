// <shoal-ticks>: remembers which boxes of its form are ticked, while their rows come and go with the filters,
// the tabs and the pages. It shows how many there are, and the form sends them all.

const key = `ticks:${location.pathname}`;

class Ticks extends HTMLElement {
  #form = null;
  #ticked = new Set();

  connectedCallback() {
    if (this.#form) return;
    this.#form = this.closest("form");
    this.#restore();
    addEventListener("pageshow", () => this.#restore());
    document.addEventListener("refreshed", () => this.#show());
    document.addEventListener("change", ({ target }) => {
      if (target.form !== this.#form) return;
      if (target.checked) this.#ticked.add(target.value);
      else this.#ticked.delete(target.value);
      this.#save();
    });
    this.#form.addEventListener("reset", () => {
      this.#ticked.clear();
      this.#save();
    });
    this.#form.addEventListener("formdata", ({ formData }) => {
      const name = this.getAttribute("name");
      formData.delete(name);
      for (const value of this.#ticked) formData.append(name, value);
    });
  }

  #restore() {
    this.#ticked = new Set(JSON.parse(sessionStorage.getItem(key)));
    this.#show();
  }

  #save() {
    sessionStorage.setItem(key, JSON.stringify([...this.#ticked]));
    this.#show();
  }

  #show() {
    const boxes = [...this.#form.elements].filter((field) => field.type === "checkbox");
    for (const box of boxes) box.checked = this.#ticked.has(box.value);
    const count = this.#ticked.size;
    const elsewhere = count - new Set(boxes.filter((box) => box.checked).map((box) => box.value)).size;
    this.textContent = count ? `${count} ticked${elsewhere ? `, ${elsewhere} not listed here` : ""}` : "";
  }
}

customElements.define("shoal-ticks", Ticks);
