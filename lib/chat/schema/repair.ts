// Schemas as generators and MCP servers really write them. Each repair gives a plain meaning to what is
// malformed as it stands, or fits no value.

import { type Exact, NumberText } from "../../json.js";
import { COUNTS, LISTS, MAPS, NUMBERS, SUBSCHEMAS } from "./normalize.js";
import { typesNamed } from "./type-names.js";

type Node = Map<string, Exact>;

const DEFINITIONS = ["$defs", "definitions"];
const NUMERAL = /^-?(0|[1-9]\d*)(\.\d+)?$/;
/** Go, PHP and Lua write these for a keyword that is unset, whatever its type. */
const UNSET_IF_EMPTY = new Set([
  ...LISTS,
  ...MAPS,
  ...DEFINITIONS,
  "required",
  "type",
  "format",
  "$ref",
  "additionalProperties",
]);

const isEmpty = (value: Exact): boolean => value === "" || (Array.isArray(value) && value.length === 0);
const typesOf = (node: Node): string[] =>
  [node.get("type") ?? []].flat().flatMap((type) => typesNamed(String(type)) ?? []);

function repairEmptyValues(node: Node, isTool: boolean): void {
  for (const [keyword, value] of node) {
    const isEmptyMap = value instanceof Map && value.size === 0;
    if (keyword === "properties" && isEmpty(value)) node.set(keyword, new Map());
    else if (UNSET_IF_EMPTY.has(keyword) && isEmpty(value)) node.delete(keyword);
    else if (keyword === "required" && isEmptyMap) node.delete(keyword);
    else if (keyword === "enum" && isTool && (isEmpty(value) || isEmptyMap)) node.delete(keyword);
  }
}

function repairSpellings(node: Node): void {
  for (const keyword of [...NUMBERS, ...COUNTS]) {
    const value = node.get(keyword);
    if (typeof value === "string" && NUMERAL.test(value)) node.set(keyword, new NumberText(value));
  }
  const [required, type] = [node.get("required"), node.get("type")];
  if (typeof required === "string")
    node.set("required", /^(true|false)$/i.test(required) ? /^t/i.test(required) : [required]);
  if (type instanceof Map && typeof type.get("type") === "string")
    for (const entry of type) node.set(...entry);
}

function repairPlaces(node: Node): void {
  const properties = node.get("properties");
  const required = properties instanceof Map && properties.get("required");
  if (properties instanceof Map && Array.isArray(required) && required.length > 0) {
    properties.delete("required");
    if (!Array.isArray(node.get("required"))) node.set("required", required);
  }
}

function asType(value: Exact, type: string | undefined): Exact {
  if (type === "string")
    return value instanceof NumberText ? value.text : typeof value === "boolean" ? String(value) : value;
  if (typeof value !== "string") return value;
  if (type === "boolean" && /^(true|false)$/i.test(value)) return /^t/i.test(value);
  return (type === "integer" || type === "number") && NUMERAL.test(value) ? new NumberText(value) : value;
}

/** An enum beside `array` describes the items, and one of another type's values is of that type's spellings. */
function repairEnum(node: Node): void {
  const values = node.get("enum");
  const [type, ...others] = typesOf(node).filter((name) => name !== "null");
  if (!Array.isArray(values) || others.length > 0) return;
  if (type !== "array")
    return void node.set(
      "enum",
      values.map((value) => asType(value, type)),
    );
  if (values.some(Array.isArray)) return;
  const items = node.get("items");
  node.delete("enum");
  node.set("items", new Map([["enum", values], ...(items instanceof Map ? items : [])]));
}

class Repair {
  readonly #definitions: Node = new Map();
  readonly #referring: Node[] = [];

  constructor(private readonly isTool: boolean) {}

  run(given: Exact): Exact {
    const root = this.#schema(given);
    if (root instanceof Map) for (const node of this.#referring) this.#relink(node, root);
    return root;
  }

  #schema(node: Exact): Exact {
    // A type's name alone, or nothing at all, in a schema's place.
    if (typeof node === "string" && typesNamed(node)) return new Map([["type", node]]);
    if (node === null || isEmpty(node)) return new Map();
    if (!(node instanceof Map)) return node;
    repairEmptyValues(node, this.isTool);
    repairSpellings(node);
    repairPlaces(node);
    if (this.isTool) repairEnum(node);
    if (node.has("$ref")) this.#referring.push(node);
    for (const [keyword, value] of node) {
      if (value === null || !(SUBSCHEMAS.includes(keyword) || DEFINITIONS.includes(keyword))) continue;
      if (Array.isArray(value))
        node.set(
          keyword,
          value.map((item) => this.#schema(item)),
        );
      else if (!MAPS.includes(keyword) && !DEFINITIONS.includes(keyword))
        node.set(keyword, this.#schema(value));
      else if (value instanceof Map && keyword !== "dependencies")
        this.#each(value, DEFINITIONS.includes(keyword));
    }
    return node;
  }

  #each(schemas: Node, areDefinitions: boolean): void {
    for (const [name, schema] of schemas) {
      schemas.set(name, this.#schema(schema));
      if (areDefinitions && !this.#definitions.has(name))
        this.#definitions.set(name, schemas.get(name) ?? true);
    }
  }

  /** A schema that was pasted into another still refers to its definitions as if it were the root. */
  #relink(node: Node, root: Node): void {
    const [, place = "", name = ""] =
      /^#\/(\$defs|definitions|components\/schemas)\/([^/]+)$/.exec(String(node.get("$ref"))) ?? [];
    const [listed, definition] = [root.get(place.split("/")[0] ?? ""), this.#definitions.get(name)];
    if (definition === undefined || (listed instanceof Map && (listed.has(name) || listed.has("schemas"))))
      return;
    const own = root.get("$defs");
    root.set("$defs", (own instanceof Map ? own : new Map()).set(name, definition));
    node.set("$ref", `#/$defs/${name}`);
  }
}

/** Changes `schema` in place. Only a tool's is repaired where it is well-formed and means something else. */
export function repaired(schema: Exact, isTool: boolean): Exact {
  return new Repair(isTool).run(schema);
}
