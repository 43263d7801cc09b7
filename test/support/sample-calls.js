import { expect } from "vitest";
import { GENERIC } from "../../lib/chat/dialects/catalog.js";
import { writeCalls } from "../../lib/chat/dialects/dialect.js";
import { branches } from "../../lib/chat/schema/loose.js";
import { ValueSchema } from "../../lib/chat/schema/schema.js";
import { stringifyExact, toExact } from "../../lib/json.js";
import { callable, compilerFor } from "./plans.js";

const FORMATS = {
  uri: "https://example.com/a",
  uuid: "123e4567-e89b-42d3-a456-426614174000",
  date: "2027-01-02",
  "date-time": "2027-01-02T03:04:05Z",
  email: "a@example.com",
};

function sampleOf(node, root, depth) {
  const [branch] = branches(node, root);
  const {
    type,
    enum: values,
    minimum,
    exclusiveMinimum,
    maximum,
    minLength = 1,
    minItems = 1,
    items = {},
  } = branch;
  if (values) return values[0];
  if (type === "string") return FORMATS[branch.format] ?? "a".repeat(minLength);
  if (type === "number" || type === "integer")
    return Math.min(Math.max(1, minimum ?? 1, (exclusiveMinimum ?? 0) + 1), maximum ?? Infinity);
  if (type === "array")
    return (
      branch.prefixItems?.map((item) => sampleOf(item, root, depth + 1)) ??
      Array(items && depth < 8 ? minItems : 0).fill(items && depth < 8 && sampleOf(items, root, depth + 1))
    );
  if (type !== "object") return type === "boolean" ? true : null;
  const wanted = [...(branch.properties ?? [])].filter(
    ([name]) => depth < 6 || branch.required?.includes(name),
  );
  const unlisted = (branch.required ?? []).map((name) => [name, 1]);
  return Object.fromEntries([
    ...unlisted,
    ...wanted.map(([name, property]) => [name, sampleOf(property, root, depth + 1)]),
  ]);
}

/** A call that has every one of the tool's parameters passes its grammar and its check. */
export async function expectCallableInFull(engine, name, parameters) {
  const tool = callable(name, { parameters });
  const { grammar, plan } = await compilerFor(engine)({ dialect: GENERIC, tools: [tool] });
  const loose = new ValueSchema(tool.schema).loosened();
  const values = sampleOf(loose, loose, 0);
  expect(Object.keys(values), name).toEqual(expect.arrayContaining(Object.keys(parameters.properties ?? {})));
  const text = writeCalls(GENERIC, [{ id: "", name, arguments: toExact(values) }]);
  expect(await engine.fit(grammar, await engine.tokenize([text])), text).toBe("whole");
  expect(await plan.tools[0].schema.violation(stringifyExact(values)), text).toBeUndefined();
}
