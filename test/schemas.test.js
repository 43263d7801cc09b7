import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, describe, expect, test } from "vitest";
import { z } from "zod";
import { DIALECTS, GENERIC } from "../lib/chat/dialects/catalog.js";
import { writeCalls } from "../lib/chat/dialects/dialect.js";
import { branches } from "../lib/chat/schema/loose.js";
import { ValueSchema, violation } from "../lib/chat/schema/schema.js";
import { Engine } from "../lib/engine/engine.js";
import {
  parseExact,
  parseJson,
  SPACED_JSON,
  stringifyExact,
  toExact,
  toPlain,
  writeValue,
} from "../lib/json.js";
import { MODELS, referenceData } from "./support/files.js";
import { callable, compilerFor, jsonAnswer } from "./support/plans.js";
import { object } from "./support/requests.js";
import { expectCallableInFull } from "./support/sample-calls.js";

let engine;
let compile;
beforeAll(async () => {
  engine = await Engine.load(MODELS.marked, { describeOnly: true });
  engine.start("");
  compile = compilerFor(engine);
});
afterAll(() => engine.close());

/** Says, for a tool with this one argument, who refuses a value: "grammar", "check" or "nobody". */
async function judgeOf(schema, dialect = GENERIC, rest = {}) {
  const tools = [callable("act", { parameters: object({ value: schema }, ["value"], rest) })];
  const { grammar, plan } = await compile({ dialect, tools });
  const [tool] = plan.tools;
  const judge = async (value) => {
    const text = writeCalls(dialect, [{ id: "abcdefgh1", name: "act", arguments: toExact({ value }) }]);
    if ((await engine.fit(grammar, await engine.tokenize([text]))) !== "whole") return "grammar";
    const problem = await tool.schema.violation(stringifyExact({ value }));
    if (problem) expect(tool.schema.isEnforced, "a call that can fail is held back").toBe(false);
    return problem ? "check" : "nobody";
  };
  return judge;
}

const text = (rest) => ({ type: "string", ...rest });
const fromZod = (shape) => z.toJSONSchema(shape);
const kinds = z.discriminatedUnion("kind", [
  z.object({ kind: z.literal("a"), n: z.int() }),
  z.object({ kind: z.literal("b") }),
]);
const many = Object.fromEntries(Array.from({ length: 80 }, (_, i) => [`k${i}`, { type: "integer" }]));

describe.each([
  ["an unanchored pattern", text({ pattern: "[a-z]", maxLength: 4 }), "A1b", "A1", "grammar"],
  ["regex shorthand", text({ pattern: "^R\\d{3}$" }), "R204", "R20", "grammar"],
  ["a needless escape", text({ pattern: "^ok\\=1\\-[\\w-.]$" }), "ok=1-.", "ok=2-a", "grammar"],
  ["Python's anchors and groups", text({ pattern: "\\A(?P<x>a+)\\Z" }), "aa", "ab", "grammar"],
  ["an inline flag", text({ pattern: "(?i)^(on|o[f-g]f)$" }), "OfF", "of", "grammar"],
  ["a flag on a group", text({ pattern: "^(?i:a)b$" }), "Ab", "AB", "grammar"],
  ["POSIX's and Java's classes", text({ pattern: "^[[:digit:]]\\p{Alpha}\\pL$" }), "1aé", "aaa", "grammar"],
  ["PCRE's pruning", text({ pattern: "(?x) ^ (?>a) b++ c{,2} $ # three" }), "abbc", "abccc", "grammar"],
  [
    "an enum beside its array",
    { type: "array", items: text(), enum: ["a", "b"] },
    ["b", "a"],
    ["c"],
    "grammar",
  ],
  ["an enum in another type", { type: "integer", enum: ["1", "2"] }, 2, 3, "grammar"],
  ["a type as a list in a string", { type: "integer, boolean" }, true, 1.5, "grammar"],
  ["a type of Python's", { type: "Optional[List[str]]" }, null, 1, "grammar"],
  ["a type of Java's", { type: "long" }, 7, 1.5, "grammar"],
  ["a type's name for a schema", { type: "array", items: "integer" }, [1], ["a"], "grammar"],
  [
    "Go's empty values",
    { type: "integer", enum: [], format: "", anyOf: [], items: null },
    1,
    true,
    "grammar",
  ],
  ["PHP's and Lua's", { type: "object", properties: [], required: {} }, {}, 1, "grammar"],
  ["a count as text", text({ maxLength: "2" }), "ab", "abc", "grammar"],
  [
    "required among the properties",
    { type: "object", properties: { a: text(), required: ["a"] } },
    { a: "" },
    {},
    "grammar",
  ],
  [
    "definitions below the root",
    { $defs: { N: { type: "integer" } }, type: "array", items: { $ref: "#/$defs/N" } },
    [1],
    [true],
    "grammar",
  ],
  ["a lookahead", text({ pattern: "^(?!bad)[a-z]+$", maxLength: 5 }), "good", "badly", "check"],
  [
    "a length beside a lookahead",
    text({ pattern: "^(?!bad)[a-z]+$", maxLength: 5 }),
    "good",
    "goodness",
    "grammar",
  ],
  ["a huge length", text({ maxLength: 90000 }), "milk", 7, "grammar"],
  ["zod's email", fromZod(z.email()), "ada@example.org", "ada", "grammar"],
  ["zod's date-time", fromZod(z.iso.datetime()), "2027-01-02T03:04:05Z", "2027-13-02", "grammar"],
  ["zod's integer", fromZod(z.int()), -9007199254740991, 1.5, "grammar"],
  ["zod's tuple", fromZod(z.tuple([z.string(), z.number()])), ["a", 1], [1, "a"], "grammar"],
  ["zod's record", fromZod(z.record(z.string(), z.number())), { a: 1, b: 2 }, { a: "x" }, "grammar"],
  ["zod's union", fromZod(kinds), { n: 1, kind: "a" }, { kind: "b", n: 1 }, "grammar"],
  [
    "zod's loose object",
    fromZod(z.looseObject({ a: z.number() })),
    { more: [1], a: 1 },
    { more: 1 },
    "grammar",
  ],
  [
    "zod's old optional",
    { anyOf: [{ anyOf: [{ not: {} }, { type: "boolean" }] }, { type: "null" }] },
    null,
    1,
    "grammar",
  ],
  ["OpenAPI's nullable", { type: "integer", nullable: true }, null, true, "grammar"],
  ["draft 4's exclusive bound", { type: "integer", minimum: 1, exclusiveMinimum: true }, 2, 1, "grammar"],
  [
    "draft 7's tuple",
    { type: "array", items: [{ type: "integer" }], additionalItems: false },
    [1],
    [1, 2],
    "grammar",
  ],
  ["a type in capitals", { type: "INTEGER", description: null }, 1, true, "grammar"],
  ["an unknown format", { type: "integer", format: "int32" }, 1, true, "grammar"],
  ["an empty object", { type: "object", properties: {} }, {}, [], "grammar"],
  ["unique items", { type: "array", items: { type: "integer" }, uniqueItems: true }, [1, 2], [1, 1], "check"],
  ["overlapping oneOf", { oneOf: [{ type: "integer" }, { type: "number", minimum: 5 }] }, 1, 6, "check"],
  [
    "if and then",
    {
      ...object({ a: { type: "integer" } }),
      if: { properties: { a: { const: 1 } } },
      ["then".trim()]: { required: ["b"] },
    },
    { a: 1, b: 2 },
    { a: 1 },
    "check",
  ],
  ["dependencies", { type: "object", dependencies: { a: ["b"] } }, { a: 1, b: 2 }, { a: 1 }, "check"],
  [
    "merged objects",
    { allOf: [object({ a: { type: "integer" } }), object({ b: { type: "integer" } })] },
    { a: 1, b: 2 },
    { a: 1 },
    "grammar",
  ],
  ["80 properties", object(many, ["k79"]), { k70: 1, k79: 1, k0: 1 }, { k0: 1 }, "grammar"],
])("%s", (name, schema, valid, invalid, refusedBy) => {
  test(`allows a valid value, and the ${refusedBy} refuses an invalid one`, async () => {
    const judge = await judgeOf(schema);
    expect([await judge(valid), await judge(invalid)]).toEqual(["nobody", refusedBy]);
  });

  test.each(["qwen-coder", "gemma", "lfm2"])("also holds in the %s notation", async (dialect) => {
    const judge = await judgeOf(
      schema,
      DIALECTS.find(({ name }) => name === dialect),
    );
    expect(await judge(valid)).toBe("nobody");
    // Between tags, the number 7 is the string "7".
    if (name !== "a huge length") expect(await judge(invalid)).not.toBe("nobody");
  });
});

test("pydantic's references are resolved", async () => {
  const $defs = {
    Box: object({ size: { allOf: [{ $ref: "#/$defs/Size" }], default: "small" } }),
    Size: { enum: ["small", "large"] },
  };
  const judge = await judgeOf({ $ref: "#/$defs/Box", description: "A box" }, GENERIC, { $defs });
  expect([
    await judge({ size: "large" }),
    await judge('{"size": "large"}'),
    await judge({ size: "small", more: 1 }),
  ]).toEqual(["nobody", "grammar", "grammar"]);
});

test.each([
  [{ $ref: "#/$defs/Gone" }, '"$ref" at #/properties/value points to #/$defs/Gone'],
  [{ $ref: "#/properties/value" }, '"$ref" at #/properties/value leads back to itself'],
  [{ type: "integer", minimum: 5, maximum: 1 }, '"minimum" at #/properties/value'],
  [{ type: "integer", minimum: 1.2, maximum: 1.8 }, '"minimum" at #/properties/value'],
  [text({ minLength: 3, maxLength: 2 }), '"minLength" at #/properties/value'],
  [{ type: "array", minItems: 1, items: { not: {} } }, '"not" at #/properties/value/items'],
  [text({ enum: [[]] }), '"enum" at #/properties/value'],
  [{ allOf: [text(), { type: "integer" }] }, '"allOf" at #/properties/value'],
  [object({}, ["a"], { additionalProperties: false }), '"required" at #/properties/value'],
  [object({ a: { type: "integer", enum: ["x"] } }, []), '"enum" at #/properties/value/properties/a'],
  [{ type: "strung" }, '"type" at #/properties/value names the unknown type'],
  [text({ pattern: "(" }), '"pattern" at #/properties/value is not a regular expression'],
  [text({ maxLength: "five" }), '"maxLength" at #/properties/value must be a whole number'],
  [text({ pattern: "^a{5}$", maxLength: 2 }), "Unsatisfiable"],
])("%j is refused by tool, path and keyword", async (schema, reason) => {
  await expect(judgeOf(schema)).rejects.toMatchObject({
    status: 400,
    message: expect.stringContaining(reason),
  });
  await expect(judgeOf(schema)).rejects.toThrow(/^tool "act": /);
});

test("a pattern that backtracks for ever fails its check instead of hanging", () => {
  const { schema } = jsonAnswer(text({ pattern: "^(a+)+$" }));
  expect(violation(schema, `"${"a".repeat(60)}b"`)).toMatch(/could not be checked/);
});

test("references that double at every level are read in linear time", async () => {
  const next = (i) => ({ $ref: `#/$defs/d${i + 1}` });
  const $defs = Object.fromEntries(
    Array.from({ length: 41 }, (_, i) => [
      `d${i}`,
      i < 40 ? { anyOf: [next(i), next(i)] } : { type: "null" },
    ]),
  );
  const schema = new ValueSchema(jsonAnswer(object({ value: next(-1) }, ["value"], { $defs })).schema);
  expect(branches(schema.loosened().properties.get("value"), schema.loosened()).length).toBeLessThanOrEqual(
    256,
  );
});

test("an integer too large for JavaScript stays exact in an enum", async () => {
  const judge = await judgeOf(parseJson('{"enum": [1234567890123456789]}'));
  expect([await judge(1234567890123456789n), await judge(1234567890123456800n)]).toEqual([
    "nobody",
    "grammar",
  ]);
});

test("an answer keeps its schema's key order, even for keys like numbers", async () => {
  const schema = parseJson(
    '{"type": "object", "properties": {"b": {"const": 0}, "2": {"const": 0}}, "required": ["b", "2"]}',
  );
  const { grammar } = await compile({ dialect: GENERIC, answer: jsonAnswer(schema) });
  expect(await engine.fit(grammar, await engine.tokenize(['{"b": 0, "2": 0}']))).toBe("whole");
});

const bfcl = referenceData("bfcl");
test.runIf(bfcl)(
  "every tool of BFCL's, as it is written there, can be called with all of its parameters",
  async () => {
    const files = readdirSync(bfcl).filter((name) => name.endsWith(".json"));
    const lines = files.flatMap((name) => readFileSync(join(bfcl, name), "utf8").trim().split("\n"));
    const tools = lines.flatMap((line) => parseJson(line).function);
    expect(tools.length).toBeGreaterThan(500);
    for (const { name, parameters } of tools) await expectCallableInFull(engine, name, parameters);
  },
);

const suite = referenceData("json-schema-suite");
test.runIf(suite)(
  "the JSON Schema Test Suite: nothing invalid passes both the grammar and the check",
  async () => {
    const count = { schemas: 0, refused: 0, valid: 0, validAccepted: 0, invalid: 0, invalidByGrammar: 0 };
    const escaped = [];
    for (const file of readdirSync(suite).filter((name) => name.endsWith(".json"))) {
      for (const group of parseExact(readFileSync(join(suite, file), "utf8"))) {
        const cases = group
          .get("tests")
          .map((one) => ({ isValid: one.get("valid"), json: writeValue(one.get("data"), SPACED_JSON) }));
        count.schemas++;
        let compiled;
        try {
          compiled = await compile({ dialect: GENERIC, answer: jsonAnswer(toPlain(group.get("schema"))) });
        } catch (error) {
          expect(error.code).toBe("invalid_schema");
          // Only a schema that nothing satisfies, or that needs another document, may be refused.
          if (cases.some(({ isValid }) => isValid)) expect(error.message).toMatch(/is not in this schema/);
          count.refused++;
          continue;
        }
        for (const { isValid, json } of cases) {
          const isAccepted = (await engine.fit(compiled.grammar, await engine.tokenize([json]))) === "whole";
          count[isValid ? "valid" : "invalid"]++;
          if (isAccepted === isValid) count[isValid ? "validAccepted" : "invalidByGrammar"]++;
          const { schema } = compiled.plan.answer;
          const isCaught = !schema.isEnforced && (await schema.violation(json));
          if (isAccepted && !isValid && !isCaught)
            escaped.push(`${file}: ${group.get("description")}: ${json}`);
        }
      }
    }
    console.log(count);
    expect(escaped).toEqual([]);
    expect(count.validAccepted / count.valid).toBeGreaterThan(0.85);
  },
);
