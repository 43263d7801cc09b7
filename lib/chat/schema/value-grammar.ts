import { type Notation, NumberText, SPACED_JSON, stringifyExact, toExact } from "../../json.js";
import { either, except, type Lark, quote } from "../lark.js";
import {
  type Branch,
  branches,
  branchShape,
  type Loose,
  type ObjectShape,
  objectShape,
  REF_PREFIX,
  referent,
  splitsExactly,
} from "./loose.js";
import type { ValueSchema } from "./schema.js";
import { escapedGrammar } from "./string-grammar.js";

/** llguidance's rule parameters have this many bits, one for each key that has been written. */
const TRACKED_KEYS = 64;
/** Longer repetitions make large grammars. */
const LARGEST_COUNT = 1000;
/** Up to this many, literals compile faster than a `%json` does. */
const SHORT_ENUM = 32;
const JSON_OPTIONS = '"x-guidance":{"whitespace_flexible":false,"item_separator":", ","key_separator":": "}';

export interface ObjectSyntax {
  open: string;
  separator: string;
  close: string;
  member(grammar: ValueGrammar, name: string, node: Loose): string;
  /** A member whose key is none of `taken`. */
  otherMember(grammar: ValueGrammar, taken: string[], node: Loose): string;
}

export interface ValueSyntax {
  /** Then whatever is not an object or an array of them is left to llguidance's `%json`. */
  isJson: boolean;
  notation: Notation;
  nulls: string[];
  object: ObjectSyntax;
  constantString(grammar: ValueGrammar, text: string): string;
  string(grammar: ValueGrammar, node: Branch): string;
}

export const JSON_SYNTAX: ValueSyntax = {
  isJson: true,
  notation: SPACED_JSON,
  nulls: ["null"],
  object: {
    open: "{",
    separator: ", ",
    close: "}",
    member: (grammar, name, node) => `${quote(JSON.stringify(name))} ": " ${grammar.value(node)}`,
    otherMember(grammar, taken, node) {
      const key = except(
        String.raw`/"([^"\\\x00-\x1f]|\\["\\nrt])*"/`,
        taken.map((name) => JSON.stringify(name)),
      );
      return `${grammar.lark.terminal(key)} ": " ${grammar.value(node)}`;
    },
  },
  constantString: (_, text) => quote(JSON.stringify(text)),
  string(grammar, node) {
    const { inputGrammar, isCoarse } = grammar.schema;
    return inputGrammar
      ? `"\\"" ${escapedGrammar(grammar.lark, inputGrammar, isCoarse)} "\\""`
      : grammar.json(node);
  },
};

/** The members of `$defs` that the JSON `text` leads to. All of them in every rule would be quadratic. */
function definitionsFor(text: string, root: Loose): string[] {
  const members = new Map([["", text]]);
  // A map's loop also visits what is added during it.
  for (const member of members.values()) {
    for (const rest of member.split(`"$ref":"${REF_PREFIX}`).slice(1)) {
      const name = rest.slice(0, rest.indexOf('"'));
      const definition = root.$defs?.get(name);
      if (definition && !members.has(name)) members.set(name, `"${name}":${stringifyExact(definition)}`);
    }
  }
  return [...members.values()].slice(1);
}

/** `node` in llguidance's `%json`: keys in the schema's order, and no whitespace to get lost in. */
export function jsonRule(lark: Lark, node: Loose, root: Loose): string {
  const { $defs, ...own } = node;
  const text = stringifyExact(own);
  const reached = definitionsFor(text, root);
  const definitions = reached.length > 0 ? `"$defs":{${reached.join()}}` : "";
  return lark.rule(`%json {${[text.slice(1, -1), definitions, JSON_OPTIONS].filter(Boolean).join()}}`);
}

/** Writes a schema as Lark rules in which an object's keys come in any order, each once. */
export class ValueGrammar {
  readonly #root: Loose;
  readonly #rules = new Map<Loose, string>();
  readonly #anything: Loose = {};

  constructor(
    readonly lark: Lark,
    readonly schema: ValueSchema,
    private readonly syntax: ValueSyntax,
  ) {
    this.#root = schema.loosened();
  }

  /** The whole schema as one list of members. */
  arguments(syntax: ObjectSyntax): string {
    return this.#object(objectShape(this.#root, this.#root), syntax);
  }

  json(node: Loose): string {
    return jsonRule(this.lark, node, this.#root);
  }

  value(given: Loose): string {
    const keywords = Object.keys(given);
    const target = keywords.length === 1 && referent(given, this.#root);
    const node = keywords.length === 0 ? this.#anything : target || given;
    let name = this.#rules.get(node);
    if (name) return name;
    const isExact = splitsExactly(node, this.#root);
    const all = isExact || !this.syntax.isJson ? branches(node, this.#root) : [];
    if (this.syntax.isJson && !all.some((branch) => this.#needsOwnRule(branch))) return this.json(node);
    if (!isExact) this.schema.noteUnenforced();
    name = this.lark.declare();
    this.#rules.set(node, name);
    this.lark.define(name, all.map((branch) => this.#branch(branch)).join(" | "));
    return name;
  }

  constant(value: unknown): string {
    const { notation, nulls, object } = this.syntax;
    if (typeof value === "string") return this.syntax.constantString(this, value);
    if (value === null) return either(nulls.map(quote));
    if (typeof value !== "object" || value instanceof NumberText)
      return quote(typeof value === "boolean" ? notation[`${value}`] : stringifyExact(value));
    const comma = ` ${quote(notation.comma)} `;
    if (Array.isArray(value)) return `"[" ${value.map((item) => this.constant(item)).join(comma)} "]"`;
    const exact = toExact(value);
    const names = exact instanceof Map ? [...exact.keys()] : [];
    const members = names.map((name) => object.member(this, name, { enum: [Reflect.get(value, name)] }));
    return `"{" ${members.join(comma)} "}"`;
  }

  #needsOwnRule(branch: Branch): boolean {
    if (branch.enum) return branch.enum.length <= SHORT_ENUM;
    if (branch.type === "string") return this.schema.inputGrammar !== undefined;
    if (branch.patternProperties || branch.prefixItems) return false;
    if (branch.type === "object") return branch.properties !== undefined || branch.required !== undefined;
    const isShort = Math.max(branch.minItems ?? 0, branch.maxItems ?? 0) <= LARGEST_COUNT;
    return isShort && branches(branch.items ?? false, this.#root).some(({ properties }) => properties);
  }

  #branch(branch: Branch): string {
    if (this.syntax.isJson && !this.#needsOwnRule(branch)) return this.json(branch);
    if (branch.enum) return either(branch.enum.map((value) => this.constant(value)));
    switch (branch.type) {
      case "object":
        return this.#object(branchShape(branch), this.syntax.object);
      case "array":
        return this.#array(branch);
      case "string":
        return this.syntax.string(this, branch);
      case "boolean":
        return either([this.constant(true), this.constant(false)]);
      case "null":
        return this.constant(null);
      default:
        return this.json(branch);
    }
  }

  #array({ prefixItems = [], items = {}, minItems = 0, maxItems = Infinity }: Branch): string {
    const isLong = minItems > LARGEST_COUNT || (Number.isFinite(maxItems) && maxItems > LARGEST_COUNT);
    if (isLong) this.schema.noteUnenforced();
    const least = Math.min(minItems, LARGEST_COUNT);
    const most = Math.min(isLong ? Infinity : maxItems, items ? Infinity : prefixItems.length);
    const comma = quote(this.syntax.notation.comma);
    const listed = Math.max(prefixItems.length, 1);
    const from = (i: number): string => {
      const node = prefixItems[i] ?? items;
      if (i >= most || !node) return "";
      if (i >= listed)
        return `(${comma} ${this.value(node)}){${Math.max(0, least - i)},${most < Infinity ? most - i : ""}}`;
      const rest = `${i > 0 ? comma : ""} ${this.value(node)} ${from(i + 1)}`;
      return i < least ? rest : `(${rest})?`;
    };
    return `"[" ${from(0)} "]"`;
  }

  #object({ properties, required, others, isExact }: ObjectShape, syntax: ObjectSyntax): string {
    const { lark } = this;
    const members = [...properties]
      .flatMap(([name, node]) =>
        node ? [{ isRequired: required.has(name), rule: syntax.member(this, name, node) }] : [],
      )
      .sort((a, b) => Number(b.isRequired) - Number(a.isRequired));
    const tracked = members.slice(0, TRACKED_KEYS);
    const repeatable = members.slice(TRACKED_KEYS).map(({ rule }) => rule);
    if (others) repeatable.push(syntax.otherMember(this, [...properties.keys()], others));
    if (!isExact || members.length > TRACKED_KEYS) this.schema.noteUnenforced();
    const [open, separator, close] = [syntax.open, syntax.separator, syntax.close].map(
      (text) => text && quote(text),
    );
    if (tracked.length + repeatable.length === 0) return `${open} ${close}`;

    const [member, after] = [lark.declare(), lark.declare()];
    const options = [
      ...tracked.map(({ rule }, bit) => `${rule} ${after}::set_bit(${bit}) %if bit_clear(${bit})`),
      ...repeatable.map((rule) => `${rule} ${after}::_`),
    ];
    const requiredCount = tracked.filter(({ isRequired }) => isRequired).length;
    const mayEnd = requiredCount > 0 ? ` %if is_ones([0:${requiredCount}])` : "";
    const mayGoOn = repeatable.length === 0 ? ` %if not(is_ones([0:${tracked.length}]))` : "";
    lark.define(`${member}::_`, options.join("\n  | "));
    lark.define(`${after}::_`, `""${mayEnd}\n  | ${separator} ${member}::_${mayGoOn}`);
    return `${open} ${lark.rule(`${member}::0x0`)}${requiredCount > 0 ? "" : "?"} ${close}`;
  }
}
