// Shows openapi.json in Swagger UI, signed in if the dashboard in this tab is.

import { session } from "./api.js";

const spec = await (await fetch("openapi.json")).json();
const viewer = SwaggerUIBundle({
  dom_id: "#reference",
  spec: { ...spec, servers: [{ url: new URL(".", location).href }] }, // With any prefix of a reverse proxy.
  tryItOutEnabled: true,
  validatorUrl: null,
  onComplete: () => session.token && viewer.preauthorizeApiKey("token", session.token),
});
