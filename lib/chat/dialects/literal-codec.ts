// Notations that are JSON in all but spelling: Python's keyword arguments, and Gemma's.

import { COMPACT_JSON, escapeJson, type Notation, SPACED_JSON, writeValue } from "../../json.js";
import { type Cursor, Incomplete, type Reading } from "../cursor.js";
import { either, except, quote } from "../lark.js";
import { rawString } from "../schema/string-grammar.js";
import { JSON_SYNTAX, type ObjectSyntax, ValueGrammar, type ValueSyntax } from "../schema/value-grammar.js";
import type { Codec } from "./dialect.js";

type Emit = (json: string) => void;

export const WORD_AS_JSON: Record<string, string> = { True: "true", False: "false", None: "null" };
const BARE_KEY = /^[A-Za-z_][\w.-]*$/;

/** Reads a string and emits it as JSON, or returns false if none comes next. */
type ReadString = (cursor: Cursor, emit: Emit) => Reading<boolean>;

function* readItems(cursor: Cursor, close: string, emit: Emit, readItem: () => Reading): Reading {
  for (let isFirst = true; !(yield* cursor.skip(close)); isFirst = false) {
    if (!isFirst) {
      yield* cursor.expect(",");
      yield* cursor.takeWhile(/ /);
      emit(", ");
    }
    yield* readItem();
  }
}

function* readMembers(cursor: Cursor, close: string, readString: ReadString, emit: Emit): Reading {
  emit("{");
  yield* readItems(cursor, close, emit, function* () {
    if (!(yield* readString(cursor, emit))) emit(JSON.stringify(yield* cursor.takeWhile(/[\w.-]/)));
    if (!(yield* cursor.take([":", "="]))) throw new Incomplete();
    yield* cursor.takeWhile(/ /);
    emit(": ");
    yield* readValue(cursor, readString, emit);
  });
  emit("}");
}

function* readValue(cursor: Cursor, readString: ReadString, emit: Emit): Reading {
  if (yield* readString(cursor, emit)) return;
  if (yield* cursor.skip("{")) return yield* readMembers(cursor, "}", readString, emit);
  if (yield* cursor.skip("[")) {
    emit("[");
    yield* readItems(cursor, "]", emit, () => readValue(cursor, readString, emit));
    return emit("]");
  }
  const word = yield* cursor.takeWhile(/[\w.+-]/);
  if (!word) throw new Incomplete();
  emit(WORD_AS_JSON[word] ?? word);
}

function bareKeys(object: ObjectSyntax, colon: string): ObjectSyntax {
  return {
    ...object,
    member(grammar, name, node) {
      const key = BARE_KEY.test(name) ? quote(name) : grammar.constant(name);
      return `${key} ${quote(colon)} ${grammar.value(node)}`;
    },
    otherMember(grammar, taken, node) {
      const key = grammar.lark.terminal(except("/[A-Za-z_][A-Za-z0-9_.-]*/", taken));
      return `${key} ${quote(colon)} ${grammar.value(node)}`;
    },
  };
}

const GEMMA_QUOTE = '<|"|>';
const GEMMA_NOTATION: Notation = {
  ...COMPACT_JSON,
  string: (text) => GEMMA_QUOTE + text + GEMMA_QUOTE,
  key: (text) => (BARE_KEY.test(text) ? text : GEMMA_QUOTE + text + GEMMA_QUOTE),
};
const GEMMA_SYNTAX: ValueSyntax = {
  isJson: false,
  notation: GEMMA_NOTATION,
  object: bareKeys({ ...JSON_SYNTAX.object, separator: "," }, ":"),
  // The template prints a null argument as Python does.
  nulls: ["null", "None"],
  constantString: ({ lark }, text) => lark.markup(GEMMA_QUOTE, text, GEMMA_QUOTE),
  string: (grammar, node) => `${grammar.lark.markup(GEMMA_QUOTE)} ${rawString(grammar, node, GEMMA_QUOTE)}`,
};

const readGemmaString: ReadString = function* (cursor, emit) {
  if (!(yield* cursor.skip(GEMMA_QUOTE))) return false;
  emit('"');
  yield* cursor.streamThrough(GEMMA_QUOTE, (text) => emit(escapeJson(text)));
  emit('"');
  return true;
};

export const GEMMA_CODEC: Codec = {
  markup: GEMMA_QUOTE,
  escapesStrings: false,
  write: (values) => writeValue(values, GEMMA_NOTATION),
  grammar(lark, schema) {
    return new ValueGrammar(lark, schema, GEMMA_SYNTAX).arguments(GEMMA_SYNTAX.object);
  },
  *read(cursor, _, emit) {
    yield* cursor.expect("{");
    yield* readMembers(cursor, "}", readGemmaString, emit);
  },
};

const PYTHON_NOTATION: Notation = { ...SPACED_JSON, true: "True", false: "False", null: "None" };
const SINGLE_QUOTED = String.raw`/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/`;
const PYTHON_SYNTAX: ValueSyntax = {
  ...JSON_SYNTAX,
  isJson: false,
  notation: PYTHON_NOTATION,
  nulls: ["None"],
  // A JSON string is a Python string too, and only that kind can be held to a schema.
  string(grammar, node) {
    const asJson = JSON_SYNTAX.string(grammar, node);
    return Object.keys(node).length === 1 ? either([asJson, grammar.lark.terminal(SINGLE_QUOTED)]) : asJson;
  },
};
const KEYWORD_ARGUMENTS = bareKeys({ ...JSON_SYNTAX.object, open: "(", close: ")" }, "=");

const readPythonString: ReadString = function* (cursor, emit) {
  const mark = yield* cursor.take(['"', "'"]);
  if (!mark) return false;
  emit('"');
  let isEscaped = false;
  yield* cursor.scan((text) => {
    let json = "";
    for (let i = 0; i < text.length; i++) {
      const character = text.charAt(i);
      if (!isEscaped && character === mark) {
        emit(`${json}"`);
        return i + 1;
      }
      if (isEscaped) json += character === "'" ? character : `\\${character}`;
      else if (character !== "\\") json += character === '"' ? '\\"' : character;
      isEscaped = !isEscaped && character === "\\";
    }
    emit(json);
    return undefined;
  });
  return true;
};

export const PYTHON_CODEC: Codec = {
  markup: "",
  escapesStrings: true,
  write(values) {
    const key = (name: string): string => (BARE_KEY.test(name) ? name : JSON.stringify(name));
    return `(${Array.from(values, ([name, value]) => `${key(name)}=${writeValue(value, PYTHON_NOTATION)}`).join(", ")})`;
  },
  grammar: (lark, schema) => new ValueGrammar(lark, schema, PYTHON_SYNTAX).arguments(KEYWORD_ARGUMENTS),
  *read(cursor, _, emit) {
    yield* cursor.expect("(");
    yield* readMembers(cursor, ")", readPythonString, emit);
  },
};
