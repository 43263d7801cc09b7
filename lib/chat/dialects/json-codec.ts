import { SPACED_JSON, writeValue } from "../../json.js";
import type { Cursor, Reading } from "../cursor.js";
import { JSON_SYNTAX, ValueGrammar } from "../schema/value-grammar.js";
import type { Codec } from "./dialect.js";

/** Passes on one JSON object as it is. The grammar has already seen to its syntax. */
function readObject(cursor: Cursor, emit: (json: string) => void): Reading {
  let depth = 0;
  let isInString = false;
  let isEscaped = false;
  return cursor.scan((text) => {
    for (let i = 0; i < text.length; i++) {
      const character = text[i];
      if (isEscaped) isEscaped = false;
      else if (character === '"') isInString = !isInString;
      else if (isInString) isEscaped = character === "\\";
      else if (character === "{") depth++;
      else if (character === "}" && --depth === 0) {
        emit(text.slice(0, i + 1));
        return i + 1;
      }
    }
    emit(text);
    return undefined;
  });
}

export const JSON_CODEC: Codec = {
  markup: "",
  escapesStrings: true,
  write: (values) => writeValue(values, SPACED_JSON),
  grammar: (lark, schema) => new ValueGrammar(lark, schema, JSON_SYNTAX).value(schema.loosened()),
  read: (cursor, _, emit) => readObject(cursor, emit),
};
