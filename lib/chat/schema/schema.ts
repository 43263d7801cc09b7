import { runInNewContext } from "node:vm";
import { type Schema, validate } from "@cfworker/json-schema";
import { LlamaloopError, messageOf } from "../../errors.js";
import { toExact, toPlain } from "../../json.js";
import type { TextGrammar } from "../types.js";
import { branches, type Loose } from "./loose.js";
import { Loosener, type Loosening, SCALAR_KEYWORDS } from "./loosen.js";
import { SchemaDocument, SchemaFault, type SchemaNode, type SchemaObject } from "./normalize.js";

const TIMEOUT_MS = 1000;
/** With one of these, checking a small value can take for ever. Without, it is linear. */
const SLOW_KEYWORDS = ["pattern", "patternProperties", "format", "$ref", "$dynamicRef", "$recursiveRef"];
const sandbox = { work: (): unknown => undefined };

/** A client's schema for a value: what a grammar can enforce of it, and the full check for the rest. */
export class ValueSchema {
  /** For a custom tool: what its `input` must match. */
  inputGrammar: TextGrammar | undefined;
  readonly #document: SchemaDocument;
  readonly #loosening: Loosening = { refused: new Map(), isCoarse: false };
  #loose: Loose = {};
  #isExact = true;

  /** `label` says whose schema it is, in errors. */
  constructor(
    schema: unknown,
    readonly label: string,
    readonly param = "tools",
  ) {
    this.#document = this.#blamed(() => new SchemaDocument(toPlain(toExact(schema)) as SchemaNode));
    this.#loosen();
  }

  loosened(): Loose {
    return this.#loose;
  }

  /** Whether the grammar alone guarantees a valid value, so that it can stream unchecked. */
  get isEnforced(): boolean {
    return this.#isExact;
  }

  /** Set by `keepStructureOnly`. */
  get isCoarse(): boolean {
    return this.#loosening.isCoarse;
  }

  noteUnenforced(): void {
    this.#isExact = false;
  }

  /** Why the JSON text `json` is not valid, naming the keyword, or nothing if it is. */
  violation(json: string): string | undefined {
    try {
      const { valid, errors } = this.#bounded(() => this.#validate(this.#document.root, JSON.parse(json)));
      if (valid) return undefined;
      const cause = errors.findLast(({ keyword }) => keyword !== "false") ?? errors[0];
      return `"${cause?.keyword}" fails at ${cause?.instanceLocation}`;
    } catch (error) {
      return error instanceof SyntaxError ? "it is not JSON" : `it could not be checked: ${messageOf(error)}`;
    }
  }

  /** Drops, one by one, the keywords that `compiles` refuses. */
  async dropRefusedKeywords(compiles: (node: Loose) => Promise<boolean>): Promise<void> {
    for (const node of this.#document.nodes) {
      const refused = new Set<string>();
      for (const keyword of SCALAR_KEYWORDS) {
        const type = /Length|pattern|format/.test(keyword)
          ? "string"
          : /Items/.test(keyword)
            ? "array"
            : "number";
        if (node[keyword] !== undefined && !(await compiles({ type, [keyword]: node[keyword] })))
          refused.add(keyword);
      }
      if (node.patternProperties) refused.add("patternProperties");
      this.#loosening.refused.set(node, refused);
    }
    this.#loosen();
  }

  keepStructureOnly(): void {
    this.#loosening.isCoarse = true;
    this.#loosen();
  }

  refusal(problem: string): LlamaloopError {
    return new LlamaloopError("invalid_schema", `${this.label}: ${problem}`, { param: this.param });
  }

  protected narrow(loose: Loose): Loose {
    return loose;
  }

  #validate(node: SchemaNode, value: unknown): ReturnType<typeof validate> {
    return validate(value, node as Schema, "2020-12", this.#document.lookup);
  }

  #loosen(): void {
    const isValid = (node: SchemaObject, value: unknown): boolean => {
      // Checking each of a long enum's values against that enum would be quadratic.
      const rest = node.const === undefined ? Object.create(node, { enum: { value: undefined } }) : node;
      return this.#validate(rest, value).valid;
    };
    const loosener = new Loosener(this.#document, this.#loosening, isValid);
    this.#loose = this.#blamed(() => this.#bounded(() => this.narrow(loosener.run())));
    this.#isExact &&= loosener.isExact;
  }

  /** This runs on the event loop. */
  #bounded<T>(work: () => T): T {
    const maySpin = [...this.#document.nodes].some((node) =>
      SLOW_KEYWORDS.some((keyword) => node[keyword] !== undefined),
    );
    if (!maySpin) return work();
    sandbox.work = work;
    return runInNewContext("work()", sandbox, { timeout: TIMEOUT_MS });
  }

  #blamed<T>(work: () => T): T {
    try {
      return work();
    } catch (error) {
      throw this.refusal(
        error instanceof SchemaFault ? error.message : `it cannot be read: ${messageOf(error)}`,
      );
    }
  }
}

/** A tool's parameters, which are always an object. */
export class ToolSchema extends ValueSchema {
  protected override narrow(loose: Loose): Loose {
    const all = branches(loose, loose);
    if (!all.some(({ type }) => type === "object"))
      throw new SchemaFault("#", "type", "must allow an object");
    return all.every(({ type }) => type === "object") ? loose : { ...loose, type: "object" };
  }
}
