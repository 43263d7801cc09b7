// Grammars for the inside of a string: unquoted between tags, or JSON-escaped.

import { invalidField } from "../../errors.js";
import { escapeJson } from "../../json.js";
import { ANY_TEXT, either, type Lark, quote, regex } from "../lark.js";
import type { TextGrammar } from "../types.js";
import type { Branch } from "./loose.js";
import type { ValueGrammar } from "./value-grammar.js";

/** One thing that a regex matches a character with, or else a piece of its syntax (group 1). */
const REGEX_PART =
  /(\(\?(?:[a-z-]*[:)]|P?<\w+>)|\{\d+,?\d*\}|[()|*+?^$])|\[\^?\]?(?:\\.|[^\]\\])*\]|\\(?:[pPux]\{[^}]*\}|x..|u....|.)|./gsu;
const ESCAPED_CHARACTERS = ['"', "\\", "\n", "\r", "\t"];

/** Lark's regexes match whole lexemes, and have no anchors. */
export function wholeMatch(pattern: string): string {
  return pattern.replace(/^\^/, "").replace(/(?<!\\)((?:\\\\)*)\$$/, "$1");
}

/** A regex that matches the JSON-escaped form of whatever `pattern` matches. */
function escapedPattern(pattern: string, flags: string): string {
  const dotAll = flags.includes("s") || /\(\?[a-z]*s/.test(pattern);
  return pattern.replace(REGEX_PART, (part, syntax) => {
    if (syntax) return part;
    const source = part === "." ? (dotAll ? "[\\s\\S]" : "[^\\n]") : part;
    const matcher = new RegExp(source, source.includes("\\p{") || source.includes("\\P{") ? "u" : "");
    const escapes = ESCAPED_CHARACTERS.filter((character) => matcher.test(character));
    const set = /^[^\\[]$/u.test(source) ? `\\x{${source.codePointAt(0)?.toString(16)}}` : source;
    const plain = String.raw`[${set}&&[^"\\\x00-\x1f]]`;
    return `(?:${[plain, ...escapes.map((character) => escapeJson(character).replaceAll("\\", "\\\\"))].join("|")})`;
  });
}

/** The terminals of Lark's `common` library that can match a character that JSON escapes. */
const COMMON_TERMINALS: Record<string, string> = {
  LF: "\\n",
  CR: "\\r",
  NEWLINE: "(?:\\r?\\n)+",
  WS: "[ \\t\\r\\n]+",
  WS_INLINE: "[ \\t]+",
  ESCAPED_STRING: '"(?:[^"\\\\\\n]|\\\\.)*"',
};
const LARK_PART =
  /(?:\/\/|#).*|%import common\.(\w+)(?:\s*->\s*(\w+))?|%(json|regex|lark)|"((?:\\.|[^"\\])*)"(i?)|\/((?:\\.|[^/\\])+)\/([a-z]*)/g;

function escapedLark(definition: string): string {
  return definition.replace(LARK_PART, (part, imported, alias, nested, text, textFlags, pattern, flags) => {
    if (nested) throw invalidField("tools", `%${nested} cannot be used in a custom tool's grammar`);
    if (text !== undefined) return quote(escapeJson(JSON.parse(`"${text}"`))) + textFlags;
    if (pattern) return regex(escapedPattern(pattern, flags)) + flags;
    const common = Object.hasOwn(COMMON_TERMINALS, imported) ? COMMON_TERMINALS[imported] : undefined;
    return common ? `${alias ?? imported}: ${regex(escapedPattern(common, ""))}` : part;
  });
}

const RULE_PART = new RegExp(
  `${LARK_PART.source}|%\\w+.*|->\\s*\\w+|(?:^\\s*[?!])?\\b(?<name>[a-z_][a-z0-9_]*)\\b`,
  "gm",
);

/**
 * Makes every rule a terminal, so that the whole text is one lexeme. Between two lexemes, the greedy
 * lexer would take the backslash of `\n` for the start of a `\"` in the first, and could not back up.
 */
function asOneLexeme(definition: string): string {
  const renamed = definition.replace(RULE_PART, (part, ...groups) => {
    const { name } = groups.at(-1);
    return name ? `RULE_${name.toUpperCase()}` : part.startsWith("->") ? "" : part;
  });
  return `start: RULE_START\n${renamed}`;
}

/** A client's grammar as a symbol of ours. */
export function embeddedGrammar(lark: Lark, { syntax, definition }: TextGrammar): string {
  return syntax === "lark"
    ? lark.rule(`%lark {\n${definition}\n}`)
    : lark.terminal(regex(wholeMatch(definition)));
}

/** The same for the inside of a JSON string. A grammar that `nests` cannot be one lexeme. */
export function escapedGrammar(lark: Lark, { syntax, definition }: TextGrammar, nests: boolean): string {
  if (syntax === "regex") return lark.terminal(regex(escapedPattern(wholeMatch(definition), "")));
  const escaped = escapedLark(definition);
  return embeddedGrammar(lark, {
    syntax,
    definition: nests || escaped.includes("%ignore") ? escaped : asOneLexeme(escaped),
  });
}

/** An unquoted string that fits `node`, and the markup `end` after it. Free text must also match `limits`. */
export function rawString(
  { lark, schema }: ValueGrammar,
  node: Branch,
  end: string,
  limits: string[] = [],
): string {
  const { inputGrammar } = schema;
  if (inputGrammar?.syntax === "lark") return `${embeddedGrammar(lark, inputGrammar)} ${lark.markup(end)}`;
  if (inputGrammar) return lark.textUntil(end, embeddedGrammar(lark, inputGrammar));
  if (node.enum) return either(node.enum.map((text) => lark.markup("", String(text), end)));

  const { minLength, maxLength, pattern } = node;
  const rules = [...limits];
  if (minLength !== undefined || maxLength !== undefined)
    rules.push(`/(?s:.{${minLength ?? 0},${maxLength ?? ""}})/`);
  if (pattern !== undefined) {
    const ascii = wholeMatch(pattern).replace(
      /\\./g,
      (part) => ({ "\\d": "[0-9]", "\\w": "[0-9A-Za-z_]" })[part] ?? part,
    );
    const [before, after] = [pattern.startsWith("^"), wholeMatch(`x${pattern}`) !== `x${pattern}`].map(
      (isAnchored) => (isAnchored ? "" : "(?s:.*)"),
    );
    rules.push(regex(`${before}(?:${ascii})${after}`));
  }
  return lark.textUntil(end, rules.join(" & ") || ANY_TEXT);
}
