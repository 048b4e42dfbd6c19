// Requests to the server, and the pace at which they are repeated.

const LEAST_REST_MS = 2000;
const PATIENCE_MS = 15000;

/** The server answered, and said no. */
export class Refusal extends Error {}

export class SignedOut extends Refusal {}

/** The forms that hold something which the server has not taken yet. Leaving the page would lose it. */
export const unsent = new Set();

export function parse(html) {
  return new DOMParser().parseFromString(html, "text/html");
}

/** A good reply. If the sign-in has ended, the page is loaded again to ask for a new one, unless a form is unsent. */
export async function send(address, options = {}) {
  const reply = await fetch(address, { signal: AbortSignal.timeout(PATIENCE_MS), ...options });
  if (reply.redirected && new URL(reply.url).pathname.endsWith("/sign-in")) {
    if (![...unsent].some((form) => form.isConnected)) location.reload();
    throw new SignedOut("Your sign-in has ended. Sign in again in another tab, to keep what you have typed here.");
  }
  if (reply.ok) return reply;
  const problem = parse(await reply.text()).getElementById("problem");
  throw problem ? new Refusal(problem.textContent) : new Error(reply.statusText);
}

/** The body of a good reply. */
export async function ask(address, options = {}) {
  return (await send(address, options)).text();
}

export function explain(error) {
  return error instanceof Refusal ? error.message : "The server cannot be reached.";
}

/** Waits after work that began at `beganMs`: longer if that was slow, and for as long as the tab is hidden. */
export async function rest(beganMs = performance.now()) {
  const restMs = Math.min(Math.max(LEAST_REST_MS, 4 * (performance.now() - beganMs)), PATIENCE_MS);
  await new Promise((resolve) => setTimeout(resolve, restMs));
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}
