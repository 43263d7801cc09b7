import { type Exact, isObject, toExact } from "../../json.js";
import { branches, type JsonType, KEYWORDS_BY_TYPE, type Loose, REF_PREFIX } from "./loose.js";
import { type SchemaDocument, SchemaFault, type SchemaNode, type SchemaObject } from "./normalize.js";
import { JSON_TYPES } from "./type-names.js";

const BOUNDS = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"] as const;
/** Enforced while sampling, unless llguidance turns out to refuse a particular one. */
export const SCALAR_KEYWORDS = [
  ...KEYWORDS_BY_TYPE.string,
  ...BOUNDS,
  "multipleOf",
  "minItems",
  "maxItems",
] as const;
/** llguidance's reading of these can differ from the validator's in corners. */
const APPROXIMATE = ["pattern", "format", "multipleOf", "patternProperties"];
const UNENFORCEABLE = [
  ...["not", "if", "contains", "$dynamicRef", "$recursiveRef", "minProperties", "maxProperties"],
  ...["dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"],
];
/** With one of these, keys may be described elsewhere than in `properties`. */
const SPREADING = ["allOf", "anyOf", "oneOf", "$ref", "patternProperties", "propertyNames", ...UNENFORCEABLE];
const FORMATS = new Set([
  "date-time",
  "time",
  "date",
  "duration",
  "email",
  "hostname",
  "ipv4",
  "ipv6",
  "uuid",
  "uri",
]);

/** `SchemaSource` explains the fields. */
export interface Loosening {
  refused: Set<string> | undefined;
  isCoarse: boolean;
  /** A property that no value fits is then a fault, unless the schema plainly forbids it. */
  needsEveryProperty: boolean;
}

/** One keyword of `node` as a schema of its own. Its JSON is its key among the refused. */
export function scalarSchema(node: SchemaObject, keyword: string): Loose {
  const type = /Length|pattern|format/.test(keyword) ? "string" : /Items/.test(keyword) ? "array" : "number";
  return { type, [keyword]: node[keyword] };
}

/** A schema that no value satisfies is the reason why. */
type Result = Loose | SchemaFault;
const isFault = (result: Result | undefined): result is SchemaFault => result instanceof SchemaFault;
const orFalse = (result: Result): Loose | false => !isFault(result) && result;

function isTrivial(node: unknown): boolean {
  return node === true || (isObject(node) && Object.keys(node).length === 0);
}

/** Derives from a schema what a grammar can enforce of it. */
export class Loosener {
  /** Whether every value that the result allows also satisfies the original. */
  isExact = true;
  readonly #definitions = new Map<string, Loose>();
  readonly #references = new Map<SchemaNode, Map<boolean, Result>>();
  #count = 0;

  constructor(
    private readonly document: SchemaDocument,
    private readonly loosening: Loosening,
    private readonly isValid: (node: SchemaObject, value: unknown) => boolean,
  ) {}

  run(): Loose {
    const root = this.#loosen(this.document.root, "#", true);
    if (isFault(root)) throw root;
    return this.#definitions.size > 0 ? { ...root, $defs: this.#definitions } : root;
  }

  /** `standsAlone` says that no other schema describes the same value. */
  #loosen(node: unknown, path: string, standsAlone: boolean): Result {
    if (!isObject(node)) return node ? {} : new SchemaFault(path, "false", "allows no value");
    const fault = (keyword: string, problem: string): SchemaFault =>
      new SchemaFault(this.document.pathOf(node), keyword, problem);
    if (isTrivial(node.not)) return fault("not", "allows no value");
    if (node.enum !== undefined || node.const !== undefined) {
      const candidates = node.const === undefined ? (node.enum as unknown[]) : [node.const];
      const written = toExact(node) as Map<string, Exact>;
      const texts = (node.const === undefined ? written.get("enum") : [written.get("const")]) as Exact[];
      const values = candidates.flatMap((value, i) => {
        if (!this.isValid(node, value)) return [];
        return [Number.isInteger(value) && !Number.isSafeInteger(value) ? texts[i] : value];
      });
      if (values.length > 0) return { enum: values };
      return fault(node.const === undefined ? "enum" : "const", "has no value that the schema allows");
    }

    const loose: Loose = node.type ? { type: node.type as JsonType[] } : {};
    this.#copyScalars(node, loose);
    const faults = new Map<JsonType, SchemaFault | undefined>([
      ["object", this.#loosenObject(node, loose, standsAlone)],
      ["array", this.#loosenArray(node, loose)],
      ...(["string", "number", "integer"] as const).map(
        (type) => [type, this.#rangeFault(node, type)] as const,
      ),
    ]);
    const declared = [loose.type ?? JSON_TYPES].flat();
    const possible = declared.filter((type) => !faults.get(type));
    if (possible.length === 0) return faults.get(declared[0] ?? "null") ?? fault("type", "allows no value");
    if (possible.length < declared.length) {
      loose.type = possible;
      const kept = new Set<string>(possible.flatMap((type) => KEYWORDS_BY_TYPE[type]));
      for (const keyword of Object.values(KEYWORDS_BY_TYPE).flat())
        if (!kept.has(keyword)) delete loose[keyword];
    }

    const namesAreFree =
      isTrivial(node.propertyNames ?? true) || JSON.stringify(node.propertyNames) === '{"type":["string"]}';
    if (
      node.uniqueItems ||
      !namesAreFree ||
      [...UNENFORCEABLE, ...APPROXIMATE].some((keyword) => node[keyword] !== undefined)
    ) {
      this.isExact = false;
    }
    return this.#combine(node, loose, standsAlone);
  }

  #copyScalars(node: SchemaObject, loose: Loose): void {
    for (const keyword of SCALAR_KEYWORDS) {
      const value = node[keyword];
      if (value === undefined || (keyword === "format" && !FORMATS.has(String(value)))) continue;
      const { isCoarse, refused } = this.loosening;
      if (isCoarse || refused?.has(JSON.stringify(scalarSchema(node, keyword)))) this.isExact = false;
      else Object.assign(loose, { [keyword]: value });
    }
  }

  #rangeFault(node: SchemaObject, type: "string" | "number" | "integer"): SchemaFault | undefined {
    const {
      minimum = -Infinity,
      maximum = Infinity,
      exclusiveMinimum = -Infinity,
      exclusiveMaximum = Infinity,
    } = node as Loose;
    const isEmpty = {
      string: Number(node.minLength) > Number(node.maxLength),
      number:
        minimum > maximum ||
        minimum >= exclusiveMaximum ||
        exclusiveMinimum >= Math.min(maximum, exclusiveMaximum),
      integer:
        Math.max(Math.ceil(minimum), Math.floor(exclusiveMinimum) + 1) >
        Math.min(Math.floor(maximum), Math.ceil(exclusiveMaximum) - 1),
    }[type];
    const keyword =
      type === "string" ? "minLength" : (BOUNDS.find((bound) => node[bound] !== undefined) ?? "");
    return isEmpty
      ? new SchemaFault(this.document.pathOf(node), keyword, "leaves no value below the upper bound")
      : undefined;
  }

  #children(node: SchemaObject, keyword: string): Map<string, Result> {
    const children = node[keyword] as SchemaObject;
    // JavaScript puts keys such as "2" first; the original order is what the model is shown.
    const original = toExact(children);
    const names = original instanceof Map ? [...original.keys()] : [];
    const path = `${this.document.pathOf(node)}/${keyword}`;
    return new Map(names.map((name) => [name, this.#loosen(children[name], `${path}/${name}`, true)]));
  }

  #loosenObject(node: SchemaObject, loose: Loose, standsAlone: boolean): SchemaFault | undefined {
    const path = this.document.pathOf(node);
    const required = [...new Set(node.required as string[] | undefined)];
    const properties = node.properties ? this.#children(node, "properties") : undefined;
    const asLoose = (results: Map<string, Result>): Map<string, Loose | false> =>
      new Map(Array.from(results, ([name, result]) => [name, orFalse(result)]));
    for (const [name, result] of this.loosening.needsEveryProperty ? (properties ?? []) : []) {
      const given = (node.properties as SchemaObject)[name];
      if (isFault(result) && isObject(given) && !isTrivial(given.not)) throw result;
    }
    if (properties) loose.properties = asLoose(properties);
    if (required.length > 0) loose.required = required;

    const isPatterned = node.patternProperties !== undefined;
    const dropsPatterns = isPatterned && this.loosening.refused !== undefined;
    if (isPatterned && !dropsPatterns)
      loose.patternProperties = asLoose(this.#children(node, "patternProperties"));
    const unlisted = required.find((name) => !properties?.has(name));
    if (node.additionalProperties !== undefined && !dropsPatterns) {
      loose.additionalProperties = orFalse(
        this.#loosen(node.additionalProperties, `${path}/additionalProperties`, true),
      );
    } else if (
      properties &&
      standsAlone &&
      !unlisted &&
      SPREADING.every((keyword) => node[keyword] === undefined)
    ) {
      // Whoever lists properties does not want invented ones, although the schema would allow them.
      if (properties.size > 0 || node === this.document.root) loose.additionalProperties = false;
    }
    if (unlisted !== undefined && loose.additionalProperties === false && !isPatterned) {
      return new SchemaFault(path, "required", `names "${unlisted}", which additionalProperties forbids`);
    }
    return required.map((name) => properties?.get(name)).find(isFault);
  }

  #loosenArray(node: SchemaObject, loose: Loose): SchemaFault | undefined {
    const path = this.document.pathOf(node);
    const isOldTuple = Array.isArray(node.items);
    const [head, rest] = isOldTuple ? [node.items, node.additionalItems] : [node.prefixItems, node.items];
    const prefix = ((head ?? []) as unknown[]).map((item, i) =>
      this.#loosen(item, `${path}/prefixItems/${i}`, true),
    );
    const tail = this.#loosen(rest ?? true, `${path}/items`, true);
    const items = [...prefix, tail];
    const firstFault = items.findIndex(isFault);
    const usable = firstFault < 0 ? prefix : prefix.slice(0, firstFault);
    if (usable.length > 0) loose.prefixItems = usable as Loose[];
    if (rest !== undefined || firstFault >= 0) loose.items = firstFault < 0 && orFalse(tail);
    if (firstFault >= 0 && Number(node.minItems) > firstFault) return items.find(isFault);
    if (Number(node.minItems) > Number(node.maxItems))
      return new SchemaFault(path, "minItems", "is above maxItems");
    return undefined;
  }

  #combine(node: SchemaObject, own: Loose, standsAlone: boolean): Result {
    const path = this.document.pathOf(node);
    const unions = (["anyOf", "oneOf"] as const).filter((keyword) => node[keyword]);
    const all = (node.allOf ?? []) as unknown[];
    const target = this.document.target(node);
    const partCount = all.length + unions.length + (target === undefined ? 0 : 1);
    const isWhole =
      standsAlone &&
      partCount === 1 &&
      !own.properties &&
      !own.required &&
      UNENFORCEABLE.every((k) => !(k in node));

    const parts = all.map((part, i) => this.#loosen(part, `${path}/allOf/${i}`, isWhole));
    if (target !== undefined) parts.push(this.#reference(target, String(node.$ref), isWhole));
    for (const keyword of unions) {
      const options = (node[keyword] as unknown[]).map((part, i) =>
        this.#loosen(part, `${path}/${keyword}/${i}`, isWhole),
      );
      const anyOf = options.filter((option): option is Loose => !isFault(option));
      parts.push(
        anyOf.length > 0 ? { anyOf } : new SchemaFault(path, keyword, "has no branch that allows a value"),
      );
      if (keyword === "oneOf" && anyOf.length > 1) this.isExact = false;
    }
    const fault = parts.find(isFault);
    if (fault) return fault;
    const [only, ...more] = parts as Loose[];
    if (!only) return own;
    if (more.length === 0 && Object.keys(own).length === 0) return only;
    const combined = { ...own, allOf: [only, ...more] };
    if (branches(combined, { $defs: this.#definitions }).length === 0) {
      return new SchemaFault(
        path,
        all.length > 0 ? "allOf" : (unions[0] ?? "$ref"),
        "combines types that no value has at once",
      );
    }
    if (!this.loosening.isCoarse) return combined;
    this.isExact = false;
    return { anyOf: branches(combined, { $defs: this.#definitions }) };
  }

  #reference(target: SchemaNode, path: string, standsAlone: boolean): Result {
    const variants = this.#references.get(target) ?? new Map<boolean, Result>();
    this.#references.set(target, variants);
    const known = variants.get(standsAlone);
    if (known) return known;
    const name = `d${this.#count++}`;
    const reference = { $ref: REF_PREFIX + name };
    variants.set(standsAlone, reference);
    const definition = this.#loosen(target, path, standsAlone);
    // A recursive use may already have taken the reference, so it must lead somewhere.
    this.#definitions.set(name, isFault(definition) ? { type: "null" } : definition);
    if (!isFault(definition)) return reference;
    this.isExact = false;
    variants.set(standsAlone, definition);
    return definition;
  }
}
