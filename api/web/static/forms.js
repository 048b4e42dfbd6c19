// Forms that act without leaving the page.

import { refresh } from "./live.js";
import { ask, explain } from "./server.js";

const TYPING_MS = 200;
let typing;

// A `data-filter` form is kept in the address as it is typed.
function filter(form) {
  const address = new URL(location.href);
  address.searchParams.delete("page");
  for (const [name, value] of new FormData(form)) {
    if (value) address.searchParams.set(name, value);
    else address.searchParams.delete(name);
  }
  history.replaceState(null, "", address);
  clearTimeout(typing);
  typing = setTimeout(refresh, TYPING_MS);
}

// A `data-in-place` form is posted, and the page then shows its effect or why it had none.
async function post(form, submitter) {
  document.querySelector(".toast")?.remove();
  try {
    await ask(form.action, { method: "POST", body: new URLSearchParams(new FormData(form, submitter)) });
    if (form.popover) form.hidePopover();
    await refresh();
    form.reset();
  } catch (error) {
    toast(explain(error));
  }
}

// As a popover, it is shown above an open dialog.
export function toast(message) {
  const note = Object.assign(document.createElement("p"), { className: "toast", role: "alert", popover: "manual" });
  note.textContent = message;
  document.body.append(note);
  note.showPopover();
  document.addEventListener("click", () => note.remove(), { once: true });
}

document.addEventListener("input", ({ target }) => {
  if (target.form?.matches("[data-filter]")) filter(target.form);
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.matches("[data-filter], [data-in-place]")) event.preventDefault();
  if (form.matches("[data-in-place]")) post(form, event.submitter);
});
