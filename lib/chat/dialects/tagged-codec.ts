// Each argument between tags of its own: strings as they are, other values as JSON.

import {
  type Exact,
  endsInsideString,
  escapeJson,
  parseExact,
  SPACED_JSON,
  toPlain,
  writeValue,
} from "../../json.js";
import { type Cursor, Incomplete, type Reading } from "../cursor.js";
import { either, except, quote } from "../lark.js";
import { type Branch, branches, type JsonType, type Loose, objectShape, typeOf } from "../schema/loose.js";
import { rawString } from "../schema/string-grammar.js";
import { JSON_SYNTAX, ValueGrammar } from "../schema/value-grammar.js";
import type { ArgumentTypes, Codec } from "./dialect.js";
import { WORD_AS_JSON } from "./literal-codec.js";

interface TaggedFormat {
  /** An argument, with `$KEY` and `$VALUE`. */
  member: string;
  /** The form for strings, where it differs. Otherwise only the schema tells `7` from `"7"`. */
  stringMember?: string;
  /** The template prints `True`, `False` and `None`, so the model has learnt to. */
  pythonWords?: boolean;
  /** A string with `<`, `&` or a line break stands in a CDATA section. */
  hasCdata?: boolean;
}

const PYTHON_WORDS = { boolean: ["True", "False"], null: ["None"] };
const CDATA = { open: "<![CDATA[", close: "]]>" };
/** Outside a section, a string leaves `<` to the section's opening, or the greedy lexer would swallow that. */
const NOT_A_SECTION = "/([^<](?s:.*))?/";

/** Text that is another type's JSON is that type, if the schema allows it; otherwise it is a string. */
function interpret(text: string, types: Set<JsonType>): string {
  try {
    const json = Object.hasOwn(WORD_AS_JSON, text) ? (WORD_AS_JSON[text] ?? text) : text;
    const type = typeOf(toPlain(parseExact(json)));
    if (type !== "string" && (types.has(type) || (type === "integer" && types.has("number")))) return json;
  } catch {}
  return JSON.stringify(text);
}

export function taggedCodec({ member, stringMember = member, pythonWords, hasCdata }: TaggedFormat): Codec {
  const [beforeKey = "", beforeOther = "", afterValue = ""] = member.split(/\$KEY|\$VALUE/);
  const [, beforeString = ""] = stringMember.split(/\$KEY|\$VALUE/);
  const marksStrings = beforeString !== beforeOther;

  function stringGrammar(grammar: ValueGrammar, node: Branch): string {
    if (!hasCdata) return rawString(grammar, node, afterValue);
    const section = `${quote(CDATA.open)} ${rawString(grammar, node, CDATA.close + afterValue)}`;
    if (grammar.schema.inputGrammar) return section;
    return either([section, rawString(grammar, node, afterValue, [NOT_A_SECTION])]);
  }

  function memberGrammar(grammar: ValueGrammar, node: Loose, key: (after: string) => string): string {
    const { lark, schema } = grammar;
    const all = branches(node, schema.loosened());
    const strings = all.filter(({ type }) => type === "string");
    const others = all.filter(({ type }) => type !== "string");
    const options = strings.map((branch) => `${key(beforeString)} ${stringGrammar(grammar, branch)}`);
    // Free text that looks like a number would be read as one, which its schema may forbid.
    if (strings.length > 0 && others.some(({ type }) => type !== "null") && !marksStrings)
      schema.noteUnenforced();
    if (others.length > 0) {
      const values = others.flatMap((branch) => {
        const isWord = pythonWords && (branch.type === "boolean" || branch.type === "null");
        const words = isWord ? PYTHON_WORDS[branch.type as "boolean" | "null"] : [];
        const allowed = words.filter(
          (word) => !branch.enum || branch.enum.includes(JSON.parse(WORD_AS_JSON[word] ?? "")),
        );
        return [grammar.value(branch), ...allowed.map(quote)];
      });
      options.push(`${key(beforeOther)} ${either(values)} ${lark.markup(afterValue)}`);
    }
    return either(options);
  }

  function* readMember(
    cursor: Cursor,
    allowed: ArgumentTypes | undefined,
    emit: (json: string) => void,
  ): Reading {
    let key = "";
    const opener = yield* cursor.streamUntil([beforeString, beforeOther], (text) => {
      key += text;
    });
    if (opener === undefined) throw new Incomplete();
    yield* cursor.expect(opener);
    const types = new Set(allowed?.listed.get(key) ?? allowed?.others);
    if (marksStrings && opener === beforeOther) types.delete("string");
    emit(`${JSON.stringify(key)}: `);
    const isSection = hasCdata && (yield* cursor.skip(CDATA.open));
    if (isSection || (types.has("string") && (marksStrings || types.size === 1))) {
      emit('"');
      yield* cursor.streamThrough(isSection ? CDATA.close + afterValue : afterValue, (text) =>
        emit(escapeJson(text)),
      );
      emit('"');
    } else if (types.has("string")) {
      emit(interpret(yield* cursor.readThrough(afterValue), types));
    } else {
      // A string inside the JSON may hold the closing tag.
      let text = yield* cursor.readThrough(afterValue);
      while (endsInsideString(text)) text += afterValue + (yield* cursor.readThrough(afterValue));
      emit(interpret(text, types));
    }
  }

  return {
    markup: member + stringMember,
    escapesStrings: false,
    write(values) {
      const raw = (text: string): string =>
        hasCdata && /[<&\n]/.test(text) ? CDATA.open + text + CDATA.close : text;
      const write = ([key, value]: [string, Exact]): string =>
        typeof value === "string"
          ? beforeKey + key + beforeString + raw(value) + afterValue
          : beforeKey + key + beforeOther + writeValue(value, SPACED_JSON) + afterValue;
      return Array.from(values, write).join("");
    },
    grammar(lark, schema) {
      const grammar = new ValueGrammar(lark, schema, JSON_SYNTAX);
      const otherKey = (taken: string[]) => (after: string) =>
        lark.textAround(beforeKey, except("/[A-Za-z0-9_.-]+/", taken), after);
      return grammar.arguments({
        open: "",
        separator: "",
        close: "",
        member: (_, name, node) =>
          memberGrammar(grammar, node, (after) => lark.markup(beforeKey, name, after)),
        otherMember: (_, taken, node) => memberGrammar(grammar, node, otherKey(taken)),
      });
    },
    argumentTypes(root) {
      const { properties, others } = objectShape(root, root);
      const typesOf = (node: Loose | false): JsonType[] => branches(node, root).map(({ type }) => type);
      return {
        listed: new Map(Array.from(properties, ([name, node]) => [name, typesOf(node)])),
        others: typesOf(others),
      };
    },
    *read(cursor, types, emit) {
      emit("{");
      for (let isFirst = true; yield* cursor.skip(beforeKey); isFirst = false) {
        if (!isFirst) emit(", ");
        yield* readMember(cursor, types, emit);
      }
      emit("}");
    },
  };
}
