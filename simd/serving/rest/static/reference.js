// Shows openapi.json as a page.

import { byId, h } from "./dom.js";

const spec = await (await fetch("openapi.json")).json();

const link = (anchor, ...children) => Object.assign(h("a", ...children), { href: `#${anchor}` });
const section = (id, ...children) => Object.assign(h("section.card", ...children), { id });
const prose = (text = "") => text.split("`").map((part, index) => (index % 2 ? h("code", part) : part));
const table = (title, rows) =>
  rows.length ? [h("h3", title), h("table", ...rows.map((cells) => h("tr", ...cells.map((c) => h("td", ...c)))))] : [];
const signature = ({ method, path }) => h("code", h(`span.method.${method}`, method.toUpperCase()), path);

function typeOf(schema) {
  const either = (options) => options.flatMap((option, index) => (index ? [" | ", ...option] : option));
  const name = schema.$ref?.split("/").at(-1);
  if (name) return [link(name, name)];
  if (schema.anyOf) return either(schema.anyOf.map(typeOf));
  if (schema.enum) return either(schema.enum.map((value) => [JSON.stringify(value)]));
  if (schema.items) return ["[", ...typeOf(schema.items), "]"];
  return either([schema.type ?? "any"].flat().map((type) => [type]));
}

function field(name, schema, required) {
  const notes = [
    required && "Required.",
    schema.maximum !== undefined && `At most ${schema.maximum}.`,
    schema.default != null && `By default ${JSON.stringify(schema.default)}.`,
  ];
  const text = [schema.description, ...notes].filter(Boolean).join(" ");
  return [[h("code", name)], [h("code.quiet", ...typeOf(schema))], prose(text)];
}

function answer([status, { content = {}, description }]) {
  const types = Object.entries(content).flatMap(([type, { schema }]) => [...(schema ? typeOf(schema) : [type]), " "]);
  return [[h("code", status)], [h("code.quiet", ...types)], status < 300 ? [] : [description]];
}

function example({ method, path, operation }) {
  const parts = [
    "curl",
    method !== "get" && `-X ${method.toUpperCase()}`,
    !operation.security && '-H "Authorization: Bearer $SIMD_TOKEN"',
    new URL(`.${path.replace("{id}", "ID")}`, location.href),
    operation.requestBody && `-d '{"env": "HalfCheetah-v5"}'`,
  ];
  return h("pre", parts.filter(Boolean).join(" "));
}

function route(entry) {
  const { operationId, description, parameters = [], requestBody, responses } = entry.operation;
  return section(
    operationId,
    h("h2", signature(entry)),
    h("p", ...prose(description)),
    example(entry),
    ...table("Parameters", parameters.map(({ name, schema, required }) => field(name, schema, required))),
    ...table("Body", requestBody ? [field("JSON", requestBody.content["application/json"].schema, true)] : []),
    ...table("Answers", Object.entries(responses).sort().map(answer)),
  );
}

function model([name, schema]) {
  const isRequest = name.endsWith("Request");
  const fields = Object.entries(schema.properties ?? {}).map(([key, value]) =>
    field(key, value, isRequest && schema.required.includes(key)),
  );
  return section(name, h("h2", name), schema.enum && h("code", ...typeOf(schema)), ...table("Fields", fields));
}

const routes = Object.entries(spec.paths).flatMap(([path, methods]) =>
  Object.entries(methods).map(([method, operation]) => ({ path, method, operation })),
);
byId("contents").append(...routes.map((entry) => link(entry.operation.operationId, signature(entry))));
byId("reference").append(
  h("p", spec.info.description),
  ...routes.map(route),
  h("h1", "Objects"),
  ...Object.entries(spec.components.schemas).map(model),
);
