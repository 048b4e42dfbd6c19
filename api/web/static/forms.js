// Sends forms. If one does not get through, the page stays, with what was typed, and says why.

import { refresh } from "./live.js";
import { Refusal, SignedOut, ask, explain, send, unsent } from "./server.js";

const TYPING_MS = 200;
const SIGN_IN = new URL("../sign-in", import.meta.url);
const sending = new Set();
let typing;
let checked = null;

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

function post(form, submitter, options = {}) {
  return send(form.action, { method: "POST", body: new URLSearchParams(new FormData(form, submitter)), ...options });
}

// A `data-in-place` form is posted, and the page then shows its effect.
async function postInPlace(form, submitter) {
  await post(form, submitter);
  if (form.popover) form.hidePopover();
  await refresh();
  form.reset();
}

// A `data-leaves` form is posted, and the browser then goes where the server leads. That may take minutes.
async function postAndLeave(form, submitter) {
  location.assign((await post(form, submitter, { signal: null })).url);
}

// The browser itself sends any other form, once it is known that the server is there and the sign-in holds.
async function checkAndSubmit(form, submitter) {
  await ask(location.href).catch((error) => {
    // Any other refusal is about this page, and not about the form.
    if (error instanceof SignedOut || !(error instanceof Refusal)) throw error;
  });
  checked = form;
  form.requestSubmit(submitter);
  checked = null;
}

async function submit(form, submitter) {
  if (sending.has(form)) return;
  sending.add(form);
  unsent.add(form);
  form.ariaBusy = "true";
  document.querySelector(".toast")?.remove();
  try {
    if (form.matches("[data-in-place]")) await postInPlace(form, submitter);
    else if (form.matches("[data-leaves]")) await postAndLeave(form, submitter);
    else await checkAndSubmit(form, submitter);
    unsent.delete(form);
  } catch (error) {
    if (error instanceof SignedOut) offerSignIn(form);
    else toast(explain(error));
  } finally {
    sending.delete(form);
    form.ariaBusy = null;
  }
}

// Signing in happens in another tab, since it may lead through other sites. So nothing typed need be stored.
function offerSignIn(form) {
  const link = Object.assign(document.createElement("a"), { href: SIGN_IN, target: "_blank" });
  link.textContent = "Sign in in a new tab";
  // The note goes inside the form, because a click anywhere else would close a dialog.
  show(form, "This was not sent, because your sign-in has ended. ", link, ", then come back and send it again.");
}

export function toast(message) {
  const note = show(document.body, message);
  document.addEventListener("click", () => note.remove(), { once: true });
}

// As a popover, it is shown above an open dialog.
function show(parent, ...content) {
  const note = Object.assign(document.createElement("p"), { className: "toast", role: "alert", popover: "manual" });
  note.append(...content);
  parent.append(note);
  note.showPopover();
  return note;
}

/** Whether a form changes something, and needs a sign-in for that. */
function acts(form) {
  return form?.method === "post" && !new URL(form.action).pathname.startsWith("/ui/sign-");
}

document.addEventListener("input", ({ target: { form } }) => {
  if (form?.matches("[data-filter]")) filter(form);
  if (acts(form)) unsent.add(form);
});

document.addEventListener("reset", ({ target }) => unsent.delete(target));

document.addEventListener("submit", (event) => {
  const form = event.target;
  if (form.matches("[data-filter]")) event.preventDefault();
  if (!acts(form) || form === checked) return;
  event.preventDefault();
  submit(form, event.submitter);
});
