import fc from "fast-check";
import { object } from "./requests.js";

const TRICKY = [
  '"',
  "\\",
  "\n",
  "'",
  "}",
  ", ",
  "🦩",
  "é",
  "7",
  "null",
  "<",
  " ",
  "\t",
  "word",
  "</tool_call>",
  '<|"|>',
  "<|im_end|>",
  "[TOOL_CALLS]",
];

/** Pairs of a schema and a value that it allows. `avoid` is text that strings must not hold. */
export function schemaWithValue(avoid = []) {
  const text = fc
    .array(fc.constantFrom(...TRICKY.filter((part) => !avoid.includes(part))), { maxLength: 5 })
    .map((parts) => parts.join(""));
  const pair = (schema, values) => values.map((value) => ({ schema, value }));
  const { record } = fc.letrec((tie) => ({
    any: fc.oneof(
      { maxDepth: 3, depthSize: "small" },
      pair({ type: "string" }, text),
      text.map((value) => ({
        schema: { type: "string", maxLength: 80, minLength: [...value].length },
        value,
      })),
      text.map((value) => ({ schema: { enum: ["other", value] }, value })),
      pair({ type: "string", pattern: "^R\\d{3}$" }, fc.constant("R204")),
      pair({ type: "integer", minimum: -5, maximum: 500 }, fc.integer({ min: -5, max: 500 })),
      pair({ type: "number" }, fc.constantFrom(0, -1.5, 20, 1.23456789012345)),
      pair({ type: "boolean" }, fc.boolean()),
      pair({ type: ["integer", "null"] }, fc.constantFrom(null, 3)),
      pair({ anyOf: [{ type: "string" }, { type: "null" }] }, fc.constantFrom(null, "7", "some text")),
      pair({ $ref: "#/$defs/Tree" }, fc.constantFrom({}, { children: [{ children: [] }, {}] })),
      pair({}, fc.constantFrom("free", 1, [true, null], { deep: { er: "x" } })),
      pair(
        { type: "array", prefixItems: [{ type: "integer" }, { const: "a" }], items: false },
        fc.constantFrom([], [1], [1, "a"]),
      ),
      fc.tuple(tie("any"), fc.nat(3)).map(([{ schema, value }, count]) => ({
        schema: { type: "array", items: schema, minItems: Math.min(count, 2), maxItems: 3 },
        value: Array(count).fill(value),
      })),
      tie("record"),
    ),
    record: fc
      .uniqueArray(
        fc.tuple(
          fc.constantFrom("a", "ab", "path", "max_size", "x-y", "naïve key"),
          tie("any"),
          fc.nat(2),
          fc.nat(),
        ),
        { selector: ([name]) => name, maxLength: 4 },
      )
      .map((members) => ({
        schema: object(
          Object.fromEntries(members.map(([name, { schema }]) => [name, schema])),
          members.filter(([, , presence]) => presence === 2).map(([name]) => name),
        ),
        // In another order than the schema's, and without some of the optional ones.
        value: Object.fromEntries(
          members
            .filter(([, , presence]) => presence > 0)
            .sort((a, b) => a[3] - b[3])
            .map(([name, { value }]) => [name, value]),
        ),
      })),
  }));
  const $defs = { Tree: object({ children: { type: "array", items: { $ref: "#/$defs/Tree" } } }, []) };
  return record.map(({ schema, value }) => ({ schema: { ...schema, $defs }, value }));
}
