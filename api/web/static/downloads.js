// A browser saves whatever a `download` link leads to, even an error or the sign-in page. So each link is
// tried first, and a failure is told instead. The browser still fetches the file itself, however large it is.

import { toast } from "./forms.js";
import { ask, explain } from "./server.js";

async function leadsToFile(address) {
  const reply = await fetch(address);
  await reply.body?.cancel();
  return reply.ok && reply.headers.has("Content-Disposition");
}

async function download(address) {
  try {
    // `ask` throws the server's reason, and deals with a sign-in that has ended.
    if (!(await leadsToFile(address))) await ask(address);
    Object.assign(document.createElement("a"), { href: address, download: "" }).click();
  } catch (error) {
    toast(`Nothing was downloaded. ${explain(error)}`);
  }
}

document.addEventListener("click", (event) => {
  const link = event.target.closest("a[download]");
  if (!link) return;
  event.preventDefault();
  download(link.href);
});
