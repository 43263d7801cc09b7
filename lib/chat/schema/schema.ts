import { type Schema, validate } from "@cfworker/json-schema";
import { messageOf } from "../../errors.js";
import { within } from "../../event-loop.js";
import { type Exact, parseExact, stringifyExact, toPlain } from "../../json.js";
import type { TextGrammar } from "../types.js";
import { branches, type Loose } from "./loose.js";
import { Loosener, SCALAR_KEYWORDS, scalarSchema } from "./loosen.js";
import { SchemaDocument, SchemaFault, type SchemaNode, type SchemaObject } from "./normalize.js";
import { repaired } from "./repair.js";
import { refusal, type SchemaSource } from "./source.js";

const TIMEOUT_MS = 1000;
/** With one of these, checking a small value can take for ever. Without, it is linear. */
const SLOW_KEYWORDS = ["pattern", "patternProperties", "format", "$ref", "$dynamicRef", "$recursiveRef"];

const documentOf = ({ json, param }: SchemaSource): SchemaDocument =>
  new SchemaDocument(toPlain(repaired(parseExact(json), param === "tools")) as SchemaNode);

function check({ lookup }: SchemaDocument, node: SchemaNode, value: unknown): ReturnType<typeof validate> {
  return validate(value, node as Schema, "2020-12", lookup);
}

function bounded<T>({ nodes }: SchemaDocument, work: () => T): T {
  const maySpin = [...nodes].some((node) => SLOW_KEYWORDS.some((keyword) => node[keyword] !== undefined));
  return maySpin ? within(TIMEOUT_MS, work) : work();
}

function asObject(loose: Loose): Loose {
  const all = branches(loose, loose);
  if (!all.some(({ type }) => type === "object")) throw new SchemaFault("#", "type", "must allow an object");
  return all.every(({ type }) => type === "object") ? loose : { ...loose, type: "object" };
}

/** What a grammar can enforce of a client's schema. `violation` checks the rest. */
export class ValueSchema {
  readonly inputGrammar: TextGrammar | undefined;
  readonly isCoarse: boolean;
  readonly #loose: Loose;
  #isExact: boolean;

  constructor(source: SchemaSource) {
    const { inputGrammar, isCoarse = false, refused, param } = source;
    this.inputGrammar = inputGrammar;
    this.isCoarse = isCoarse;
    try {
      const document = documentOf(source);
      const isValid = (node: SchemaObject, value: unknown): boolean => {
        // Checking each of a long enum's values against that enum would be quadratic.
        const rest = node.const === undefined ? Object.create(node, { enum: { value: undefined } }) : node;
        return check(document, rest, value).valid;
      };
      const loosener = new Loosener(
        document,
        { refused: refused && new Set(refused), isCoarse, needsEveryProperty: param === "tools" },
        isValid,
      );
      this.#loose = bounded(document, () => (param === "tools" ? asObject(loosener.run()) : loosener.run()));
      this.#isExact = loosener.isExact;
    } catch (error) {
      throw refusal(
        source,
        error instanceof SchemaFault ? error.message : `it cannot be read: ${messageOf(error)}`,
      );
    }
  }

  loosened(): Loose {
    return this.#loose;
  }

  /** Whether the grammar alone guarantees a valid value, so that it can stream unchecked. */
  get isEnforced(): boolean {
    return this.#isExact;
  }

  noteUnenforced(): void {
    this.#isExact = false;
  }
}

/** Ever plainer forms of a tool's schema that cannot be used. Each still has every parameter. */
export function salvagedSchemas(source: SchemaSource): SchemaSource[] {
  const root = repaired(parseExact(source.json), true);
  const given = root instanceof Map ? root : new Map<string, Exact>();
  const listed = given.get("properties");
  const properties = listed instanceof Map ? [...listed] : [];
  const required = [given.get("required")].flat().filter((name) => properties.some(([key]) => key === name));
  const formWith = (kept: [string, Exact][], needed: unknown[]): SchemaSource => {
    const { $defs, definitions } = Object.fromEntries(given);
    const described = kept.length > 0 && { properties: new Map(kept), required: needed };
    return {
      ...source,
      inputGrammar: undefined,
      json: stringifyExact({ type: "object", ...described, $defs, definitions }),
    };
  };
  const isUsable = (property: [string, Exact]): boolean => {
    try {
      return Boolean(new ValueSchema(formWith([property], [])));
    } catch {
      return false;
    }
  };
  return [isUsable, () => false].map((isKept) =>
    formWith(
      properties.map((property) => (isKept(property) ? property : [property[0], true])),
      required,
    ),
  );
}

/** Each scalar keyword of `source` as a schema of its own. */
export function scalarSchemas(source: SchemaSource): Map<string, Loose> {
  const schemas = [...documentOf(source).nodes].flatMap((node) =>
    SCALAR_KEYWORDS.filter((keyword) => node[keyword] !== undefined).map((keyword) =>
      scalarSchema(node, keyword),
    ),
  );
  return new Map(schemas.map((schema) => [JSON.stringify(schema), schema]));
}

/** Why the JSON text `json` is not valid, naming the keyword, or nothing if it is. */
export function violation(source: SchemaSource, json: string): string | undefined {
  try {
    const document = documentOf(source);
    const { valid, errors } = bounded(document, () => check(document, document.root, JSON.parse(json)));
    if (valid) return undefined;
    const cause = errors.findLast(({ keyword }) => keyword !== "false") ?? errors[0];
    return `"${cause?.keyword}" fails at ${cause?.instanceLocation}`;
  } catch (error) {
    return error instanceof SyntaxError ? "it is not JSON" : `it could not be checked: ${messageOf(error)}`;
  }
}
