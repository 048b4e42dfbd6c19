// npm's oidc-provider on a free loopback port, with pages that load nothing and ask for no password.
// It prints its issuer. `POST /control` replaces any of the fields of `state`.
import { createServer } from "node:http";
import { createRequire } from "node:module";
import { json, text } from "node:stream/consumers";

// Unlike `import`, `require` looks in NODE_PATH.
const { default: Provider } = await import(createRequire(import.meta.url).resolve("oidc-provider"));

const state = {
  clients: [],
  keys: [],
  people: {}, // Claims by subject.
  idTokenS: 600,
  claimsInIdToken: false,
  outage: null, // "error" or "hang".
};
const held = [];
let provider;

const page = (body) => `<!doctype html><title>Provider</title><link rel="icon" href="data:,">${body}`;
const withButton = (id, label) => (context, form) => {
  context.body = page(`${form}<button form="${id}">${label}</button>`);
};

function configure() {
  provider = new Provider(issuer, {
    clients: state.clients,
    clientAuthMethods: state.clients.map((client) => client.token_endpoint_auth_method),
    jwks: { keys: state.keys },
    cookies: { keys: ["only for tests"] },
    claims: { email: ["email", "email_verified"], profile: ["preferred_username", "groups", "realm"] },
    conformIdTokenClaims: !state.claimsInIdToken,
    pkce: { required: () => true },
    rotateRefreshToken: true,
    ttl: { IdToken: () => state.idTokenS },
    findAccount: (_, sub) => state.people[sub] && { accountId: sub, claims: () => ({ sub, ...state.people[sub] }) },
    renderError: (context, out) => { context.body = page(`<p>${out.error}</p>`); },
    features: {
      devInteractions: { enabled: false },
      deviceFlow: {
        enabled: true,
        userCodeInputSource: withButton("op.deviceInputForm", "Continue"),
        userCodeConfirmSource: withButton("op.deviceConfirmForm", "Confirm"),
        successSource: (context) => { context.body = page("<h1>Confirmed</h1>"); },
      },
    },
  });
}

async function interact(request, response) {
  const { params } = await provider.interactionDetails(request, response);
  if (request.method === "GET") {
    response.setHeader("Content-Type", "text/html");
    return response.end(page(`<form method="post"><input name="subject" aria-label="Subject">
      <button>Allow</button><button name="deny" value="yes">Deny</button></form>`));
  }
  const form = new URLSearchParams(await text(request));
  if (form.has("deny")) return provider.interactionFinished(request, response, { error: "access_denied" });
  const accountId = form.get("subject");
  const grant = new provider.Grant({ accountId, clientId: params.client_id });
  grant.addOIDCScope(params.scope);
  const result = { login: { accountId }, consent: { grantId: await grant.save() } };
  return provider.interactionFinished(request, response, result);
}

const server = createServer(async (request, response) => {
  if (request.url === "/control") {
    Object.assign(state, await json(request));
    configure();
    if (!state.outage) held.splice(0).forEach((one) => one.writeHead(503).end());
    response.end(JSON.stringify({ held: held.length }));
  } else if (state.outage === "hang") {
    held.push(response);
  } else if (state.outage) {
    response.writeHead(503).end("Down");
  } else if (request.url.startsWith("/interaction/")) {
    await interact(request, response);
  } else {
    provider.callback()(request, response);
  }
});
await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
// To a browser this is another site than 127.0.0.1, as a real provider is.
const issuer = `http://localhost:${server.address().port}`;
console.log(issuer);
// Its notices are about development settings. Nobody reads them, and a full pipe would block.
console.info = console.warn = () => {};
