// A loosened schema: the keywords that a grammar can enforce, and ways to look at them.

import { NumberText } from "../../json.js";
import { JSON_TYPES } from "./type-names.js";

export type JsonType = (typeof JSON_TYPES)[number];

export interface Loose {
  type?: JsonType | JsonType[];
  /** An integer too large for a JavaScript number is a `NumberText`. */
  enum?: unknown[];
  $ref?: string;
  anyOf?: Loose[];
  allOf?: Loose[];
  properties?: Map<string, Loose | false>;
  required?: string[];
  patternProperties?: Map<string, Loose | false>;
  additionalProperties?: Loose | false;
  prefixItems?: Loose[];
  items?: Loose | false;
  minItems?: number;
  maxItems?: number;
  minLength?: number;
  maxLength?: number;
  pattern?: string;
  format?: string;
  minimum?: number;
  maximum?: number;
  exclusiveMinimum?: number;
  exclusiveMaximum?: number;
  multipleOf?: number;
  /** On the root only. A `$ref` is `#/$defs/` and a key of this. */
  $defs?: Map<string, Loose>;
}

/** A schema for values of one type, with no references or alternatives at its top. */
export interface Branch extends Loose {
  type: JsonType;
}

export const REF_PREFIX = "#/$defs/";
const MOST_BRANCHES = 256;

const NUMBER_KEYWORDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"] as const;
export const KEYWORDS_BY_TYPE = {
  object: ["properties", "required", "patternProperties", "additionalProperties"],
  array: ["prefixItems", "items", "minItems", "maxItems"],
  string: ["minLength", "maxLength", "pattern", "format"],
  number: NUMBER_KEYWORDS,
  integer: NUMBER_KEYWORDS,
  boolean: [],
  null: [],
} as const;

export function typeOf(value: unknown): JsonType {
  if (value === null) return "null";
  if (Number.isInteger(value) || value instanceof NumberText) return "integer";
  return Array.isArray(value) ? "array" : (typeof value as JsonType);
}

export function referent(node: Loose, root: Loose): Loose | undefined {
  return node.$ref === undefined ? undefined : root.$defs?.get(node.$ref.slice(REF_PREFIX.length));
}

function ownBranches(node: Loose): Branch[] {
  const declared = [node.type ?? JSON_TYPES].flat();
  const types = [...new Set(declared)].filter((type) => type !== "integer" || !declared.includes("number"));
  return types.flatMap((type) => {
    const branch: Branch = { type };
    for (const keyword of KEYWORDS_BY_TYPE[type])
      if (node[keyword] !== undefined) Object.assign(branch, { [keyword]: node[keyword] });
    if (!node.enum) return [branch];
    const values = node.enum.filter(
      (value) => typeOf(value) === type || (type === "number" && typeOf(value) === "integer"),
    );
    return values.length > 0 ? [{ type, enum: values }] : [];
  });
}

/** Allows at least the values that both allow. */
function merge(a: Branch, b: Branch): Branch[] {
  const isNumeric = [a.type, b.type].every((type) => type === "number" || type === "integer");
  if (a.type !== b.type && !isNumeric) return [];
  const merged: Branch = { ...a, ...b, type: a.type === b.type ? a.type : "integer" };
  if (a.required && b.required) merged.required = [...new Set([...a.required, ...b.required])];
  if (a.properties && b.properties) {
    merged.properties = new Map(a.properties);
    for (const [name, theirs] of b.properties) {
      const ours = a.properties.get(name);
      merged.properties.set(name, ours === undefined ? theirs : ours && theirs && { allOf: [ours, theirs] });
    }
  }
  return [merged];
}

interface Split {
  branches: Branch[];
  isExact: boolean;
}

/** By root, then by node. References can reach one node along exponentially many paths. */
const splits = new WeakMap<Loose, Map<Loose, Split>>();

function split(node: Loose, root: Loose): Split {
  const known = splits.get(root) ?? new Map<Loose, Split>();
  splits.set(root, known);
  let result = known.get(node);
  if (result) return result;

  const target = referent(node, root);
  const parts = [...(node.allOf ?? []), ...(target ? [target] : [])].map((part) => split(part, root));
  if (node.anyOf) {
    const options = node.anyOf.map((option) => split(option, root));
    parts.push({
      branches: options.flatMap(({ branches }) => branches),
      isExact: options.every(({ isExact }) => isExact),
    });
  }
  const { $defs, ...keywords } = node;
  const needsMerging = node.allOf || (parts.length > 0 && Object.keys(keywords).length > 1);
  result = { branches: ownBranches(node), isExact: !needsMerging && parts.every(({ isExact }) => isExact) };
  for (const { branches: next } of parts) {
    const sofar = result.branches;
    // Past the cap, a part is left to the final check.
    if (next.length * Math.ceil(sofar.length / JSON_TYPES.length) > MOST_BRANCHES) result.isExact = false;
    else result.branches = next.flatMap((b) => sofar.flatMap((a) => merge(a, b)));
  }
  known.set(node, result);
  return result;
}

/** The alternatives of `node`, one type each. Together they allow at least what it does. */
export function branches(node: Loose | false, root: Loose): Branch[] {
  return node ? split(node, root).branches : [];
}

/** Whether `branches` allows no more than `node` does. */
export function splitsExactly(node: Loose, root: Loose): boolean {
  return split(node, root).isExact;
}

export interface ObjectShape {
  properties: Map<string, Loose | false>;
  required: Set<string>;
  /** For keys that are not listed. */
  others: Loose | false;
  isExact: boolean;
}

export function branchShape({
  properties,
  required = [],
  patternProperties,
  additionalProperties = {},
}: Branch): ObjectShape {
  const patterned = [...(patternProperties?.values() ?? []), additionalProperties].filter(
    (node) => node !== false,
  );
  const others = patterned.length > 1 ? { anyOf: patterned } : (patterned[0] ?? false);
  const listed = new Map(properties);
  for (const name of required) if (!listed.has(name)) listed.set(name, others);
  return { properties: listed, required: new Set(required), others, isExact: !patternProperties };
}

/** One list of properties for all the objects that `node` allows, for notations that have no other form. */
export function objectShape(node: Loose, root: Loose): ObjectShape {
  const objects = branches(node, root).filter(({ type }) => type === "object");
  const shapes = objects.map(branchShape);
  const union = (nodes: (Loose | false | undefined)[]): Loose | false => {
    const present = nodes.filter((part) => part !== undefined && part !== false);
    return present.length > 1 ? { anyOf: present } : (present[0] ?? false);
  };
  const names = new Set(shapes.flatMap(({ properties }) => [...properties.keys()]));
  return {
    properties: new Map(
      [...names].map((name) => [name, union(shapes.map(({ properties }) => properties.get(name)))]),
    ),
    required: new Set([...names].filter((name) => shapes.every(({ required }) => required.has(name)))),
    others: union(shapes.map(({ others }) => others)),
    isExact:
      shapes.length === 1 &&
      shapes.every(({ isExact }) => isExact) &&
      !objects[0]?.enum &&
      splitsExactly(node, root),
  };
}
