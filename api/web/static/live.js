// Keeps a page fresh by fetching it again, and says so when that fails.

import { morph } from "./morph.js";
import { ask, explain, parse, rest } from "./server.js";

const main = document.querySelector("main");
const banner = document.getElementById("offline");
let freshAt = new Date();
let requests = 0;

export async function refresh() {
  const request = ++requests;
  try {
    const page = parse(await ask(location.href));
    if (request !== requests) return; // A later one has been sent, perhaps with other filters.
    localiseTimes(page);
    morph(main, page.querySelector("main"));
    document.dispatchEvent(new Event("refreshed"));
    freshAt = new Date();
    banner.hidden = true;
  } catch (error) {
    const message = `${explain(error)} This is the page as of ${freshAt.toLocaleTimeString()}. Trying again…`;
    if (banner.textContent !== message) banner.textContent = message;
    banner.hidden = false;
  }
}

const inFull = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "long" });
const timeOfDay = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const dayOfYear = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const dayAndYear = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

function localiseTimes(page) {
  const now = new Date();
  for (const time of page.querySelectorAll("time")) {
    const moment = new Date(time.dateTime);
    time.title = inFull.format(moment);
    if (time.classList.contains("clock")) {
      const date = moment.getFullYear() === now.getFullYear() ? dayOfYear : dayAndYear;
      const day = moment.toDateString() === now.toDateString() ? "" : `${date.format(moment)} `;
      time.textContent = day + timeOfDay.format(moment);
    }
  }
}

async function keepFresh() {
  await rest();
  for (;;) {
    const beganMs = performance.now();
    await refresh();
    await rest(beganMs);
  }
}

localiseTimes(document);
if ("live" in main.dataset) keepFresh();
