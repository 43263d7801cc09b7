// Checks a client's JSON Schema, and rewrites older and looser spellings into draft 2020-12's.

import { dereference, type Schema } from "@cfworker/json-schema";
import { messageOf } from "../../errors.js";
import { isObject } from "../../json.js";
import { strictPattern } from "./regex-dialects.js";
import { JSON_TYPES, typesNamed } from "./type-names.js";

export type SchemaNode = boolean | SchemaObject;
export type SchemaObject = Record<string, unknown>;

export class SchemaFault extends Error {
  constructor(path: string, keyword: string, problem: string) {
    super(`"${keyword}" at ${path} ${problem}`);
  }
}

export const NUMBERS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
export const COUNTS = ["Length", "Items", "Properties", "Contains"].flatMap((what) => [
  `min${what}`,
  `max${what}`,
]);
/** These apply to the same value as the schema that holds them. */
const IN_PLACE = ["allOf", "anyOf", "oneOf", "not", "if", "then", "else", "dependentSchemas", "dependencies"];
export const LISTS = ["allOf", "anyOf", "oneOf", "prefixItems"];
export const MAPS = ["properties", "patternProperties", "dependentSchemas", "dependencies"];
export const SUBSCHEMAS = [
  ...new Set([...IN_PLACE, ...LISTS, ...MAPS]),
  ...["items", "additionalItems", "unevaluatedItems", "contains"],
  ...["additionalProperties", "unevaluatedProperties", "propertyNames"],
];

function readPattern(pattern: unknown, path: string, keyword: string): string {
  if (typeof pattern !== "string") throw new SchemaFault(path, keyword, "must be a string");
  try {
    return strictPattern(pattern);
  } catch (error) {
    throw new SchemaFault(path, keyword, `is not a regular expression: ${messageOf(error)}`);
  }
}

function normalizeType(node: SchemaObject, path: string): void {
  if (node.type === undefined) return;
  const types = [node.type].flat().flatMap((type) => {
    const known = typesNamed(String(type));
    if (!known) throw new SchemaFault(path, "type", `names the unknown type ${JSON.stringify(type)}`);
    return known;
  });
  const all = new Set(node.nullable === true ? [...types, "null"] : types);
  if (all.size === JSON_TYPES.length) delete node.type;
  else node.type = [...all];
}

function normalizeKeywords(node: SchemaObject, path: string): void {
  // Serialisers that write every field of a class give null for the unset ones.
  for (const keyword of Object.keys(node))
    if (node[keyword] === null && keyword !== "const") delete node[keyword];
  normalizeType(node, path);
  for (const [exclusive, bound] of [
    ["exclusiveMinimum", "minimum"],
    ["exclusiveMaximum", "maximum"],
  ] as const) {
    if (typeof node[exclusive] === "boolean") node[exclusive] = node[exclusive] ? node[bound] : undefined;
  }
  if (typeof node.required === "boolean") delete node.required;
  const expect = (keywords: string[], what: string, isValid: (value: unknown) => boolean): void => {
    const wrong = keywords.find((keyword) => node[keyword] !== undefined && !isValid(node[keyword]));
    if (wrong) throw new SchemaFault(path, wrong, `must be ${what}`);
  };
  expect(NUMBERS, "a number", Number.isFinite);
  expect(["multipleOf"], "above 0", (value) => Number(value) > 0);
  expect(COUNTS, "a whole number of 0 or more", (value) => Number.isInteger(value) && Number(value) >= 0);
  expect([...LISTS, "enum"], "an array", Array.isArray);
  expect([...MAPS, "dependentRequired"], "an object", isObject);
  expect(
    ["required"],
    "an array of names",
    (value) => Array.isArray(value) && value.every((name) => typeof name === "string"),
  );
  expect(["$ref", "$dynamicRef", "format"], "a string", (value) => typeof value === "string");

  if (node.pattern !== undefined) node.pattern = readPattern(node.pattern, path, "pattern");
  if (isObject(node.patternProperties)) {
    const entries = Object.entries(node.patternProperties);
    node.patternProperties = Object.fromEntries(
      entries.map(([key, value]) => [readPattern(key, path, "patternProperties"), value]),
    );
  }
  // Draft 3 marks a required property inside the property.
  const marked = Object.entries(node.properties ?? {}).filter(
    ([, value]) => isObject(value) && value.required === true,
  );
  if (marked.length > 0)
    node.required = [...((node.required as string[]) ?? []), ...marked.map(([name]) => name)];
}

function subschemas(node: SchemaObject, keyword: string): [step: string, child: unknown][] {
  const value = node[keyword];
  if (value === undefined) return [];
  if (!MAPS.includes(keyword) && !Array.isArray(value)) return [[keyword, value]];
  return Object.entries(value as object)
    .filter(([, child]) => !(keyword === "dependencies" && Array.isArray(child)))
    .map(([key, child]) => [`${keyword}/${key}`, child]);
}

/** A checked schema, with its references resolved. It takes ownership of `root` and changes it. */
export class SchemaDocument {
  readonly lookup: Record<string, Schema | boolean>;
  readonly #paths = new Map<SchemaObject, string>();
  readonly #inPlace = new Map<SchemaObject, SchemaNode[]>();

  constructor(readonly root: SchemaNode) {
    // One reading for every draft: each keyword means what it meant in the draft that has it.
    if (isObject(root)) delete root.$schema;
    try {
      this.lookup = dereference(root as Schema);
    } catch (error) {
      throw new SchemaFault("#", "$id", `is not usable: ${messageOf(error)}`);
    }
    this.#visit(root, "#", "schema");
    const checked = new Set<SchemaNode>();
    for (const node of this.#paths.keys()) this.#refuseCycle(node, new Set(), checked);
  }

  get nodes(): Iterable<SchemaObject> {
    return this.#paths.keys();
  }

  pathOf(node: SchemaObject): string {
    return this.#paths.get(node) ?? "#";
  }

  target(node: SchemaObject): SchemaNode | undefined {
    return node.$ref === undefined ? undefined : this.lookup[String(node.__absolute_ref__ ?? node.$ref)];
  }

  #visit(node: unknown, path: string, keyword: string): void {
    if (typeof node === "boolean" || this.#paths.has(node as SchemaObject)) return;
    if (!isObject(node)) throw new SchemaFault(path, keyword, "must be a schema: an object or a boolean");
    this.#paths.set(node, path);
    normalizeKeywords(node, path);
    const inPlace: SchemaNode[] = [];
    this.#inPlace.set(node, inPlace);
    for (const name of SUBSCHEMAS) {
      for (const [step, child] of subschemas(node, name)) {
        this.#visit(child, `${path}/${step}`, name);
        if (IN_PLACE.includes(name)) inPlace.push(child as SchemaNode);
      }
    }
    if (node.$dynamicRef !== undefined) this.#visitDefinitions();
    if (node.$ref === undefined) return;
    const target = this.target(node);
    if (target === undefined)
      throw new SchemaFault(path, "$ref", `points to ${node.$ref}, which is not in this schema`);
    inPlace.push(target);
    this.#visit(target, String(node.$ref), "$ref");
  }

  /** Where a dynamic reference leads depends on the value, so every candidate is checked. */
  #visitDefinitions(): void {
    for (const node of Object.values(this.lookup)) {
      if (isObject(node) && node.$dynamicAnchor)
        this.#visit(node, `#${node.$dynamicAnchor}`, "$dynamicAnchor");
    }
  }

  #refuseCycle(node: SchemaNode, trail: Set<SchemaNode>, checked: Set<SchemaNode>): void {
    if (typeof node === "boolean" || checked.has(node)) return;
    if (trail.has(node))
      throw new SchemaFault(this.pathOf(node), "$ref", "leads back to itself without describing a value");
    trail.add(node);
    for (const child of this.#inPlace.get(node) ?? []) this.#refuseCycle(child, trail, checked);
    checked.add(node);
  }
}
