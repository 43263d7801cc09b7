// Patterns as Python, Go, Java, .NET and PCRE write them, in the strict JavaScript form that the validator compiles.

import { type AST, RegExpParser, visitRegExpAST } from "@eslint-community/regexpp";

const NAMED_SETS: Record<string, string> = {
  alnum: "a-zA-Z0-9",
  alpha: "a-zA-Z",
  ascii: "\\x00-\\x7f",
  blank: " \\t",
  digit: "0-9",
  graph: "!-~",
  lower: "a-z",
  print: " -~",
  punct: "!-\\/:-@\\[-`{-~",
  space: "\\s",
  upper: "A-Z",
  word: "\\w",
  xdigit: "0-9a-fA-F",
};
const ANCHORS: Record<string, string> = { A: "^", Z: "$", z: "$" };
const ESCAPE = String.raw`\\(?:[pPux]\{[^}]*\}|[pP][A-Z]|[\s\S])`;
const SET_PART = new RegExp(String.raw`${ESCAPE}|\[:\w+:\]|[\s\S]`, "g");
const PART = new RegExp(
  String.raw`${ESCAPE}|\[\^?\]?(?:\[:\w+:\]|\\[\s\S]|[^\]\\])*\]|\(\?(?:#[^)]*\)|P=\w+\)|P<|>)|(?:[*+?]|\{\d*,?\d*\})\+?|[\s\S]`,
  "g",
);

/** Gives the inside of a set as `{ set }`. */
function modernEscape(part: string): string | { set: string } {
  const [, letter = "", braced, bare] = /^\\([\s\S])(?:\{(.*)\}|(.))?$/.exec(part) ?? [];
  const name = braced ?? bare;
  if (letter === "x" && name) return `\\u{${name}}`;
  if (letter === "h") return { set: " \\t" };
  if (name && /p/i.test(letter)) {
    const set = letter === "p" && NAMED_SETS[name.toLowerCase()];
    const property = name.replace(/^Is/, "");
    return set ? { set } : `\\${letter}{${isStrict(`\\p{${property}}`) ? "" : "Script="}${property}}`;
  }
  const isNeedless = /[\s!"#%&',\-:;<=>@_`~]/.test(letter);
  return isNeedless ? `\\x${letter.charCodeAt(0).toString(16).padStart(2, "0")}` : part;
}

function modernSet(set: string): string {
  const [, open = "", inside = ""] = /^(\[\^?)([\s\S]*)\]$/.exec(set) ?? [];
  const parts = inside.match(SET_PART) ?? [];
  const isClass = (part = ""): boolean => /^(\\[wdshp]|\[:)/i.test(part);
  const modern = parts.map((part, i) => {
    if (part.startsWith("[:")) return NAMED_SETS[part.slice(2, -2)] ?? part;
    // A hyphen beside a class such as \w stands for itself.
    if (part === "-" && (isClass(parts[i - 1]) || isClass(parts[i + 1]))) return "\\x2d";
    if (part === "]" || part === "[") return `\\${part}`;
    const escaped = part.startsWith("\\") ? modernEscape(part) : part;
    return typeof escaped === "string" ? escaped : escaped.set;
  });
  return `${open}${modern.join("")}]`;
}

function modernPart(part: string, flags: string): string {
  if (part.startsWith("\\")) {
    const escaped = ANCHORS[part.slice(1)] ?? modernEscape(part);
    return typeof escaped === "string" ? escaped : `[${escaped.set}]`;
  }
  if (part.length > 1 && part.startsWith("[")) return modernSet(part);
  if (part.startsWith("(?#")) return "";
  if (part.startsWith("(?P=")) return `\\k<${part.slice(4, -1)}>`;
  // Possessive and atomic forms only prune a search.
  if (/^([*+?]|\{(\d+,?\d*|,\d+)\})\+?$/.test(part))
    return part.replace(/(?<=.)\+$/, "").replace("{,", "{0,");
  if (/^[{}\]]/.test(part)) return part.replace(/[{}\]]/g, "\\$&");
  const lineAnchors = flags.includes("m") && { "^": "(?<![^\\n])", $: "(?![^\\n])" };
  const others: Record<string, string> = {
    "(?P<": "(?<",
    "(?>": "(?:",
    ...lineAnchors,
    ...(flags.includes("s") && { ".": "[\\s\\S]" }),
  };
  return others[part] ?? part;
}

function isStrict(pattern: string): boolean {
  try {
    return Boolean(new RegExp(pattern, "u"));
  } catch {
    return false;
  }
}

function otherCase(code: number): string {
  const letter = String.fromCodePoint(code);
  const other = letter === letter.toLowerCase() ? letter.toUpperCase() : letter.toLowerCase();
  return other !== letter && [...other].length === 1 ? other : "";
}

/** Spells out both cases of every letter where the flag `i` holds: a schema's pattern can have no flags. */
function withoutModifiers(pattern: string): string {
  const edits: [start: number, end: number, text: string][] = [];
  const ignoresCase = (node: AST.Node | null): boolean => {
    if (node?.type === "Group" && node.modifiers?.remove?.ignoreCase) return false;
    return (
      node !== null && ((node.type === "Group" && node.modifiers?.add.ignoreCase) || ignoresCase(node.parent))
    );
  };
  visitRegExpAST(new RegExpParser().parsePattern(pattern, 0, pattern.length, { unicode: true }), {
    onModifiersEnter: ({ start, end }) => void edits.push([start, end, ""]),
    onCharacterEnter(node) {
      const other = node.parent.type !== "CharacterClassRange" && ignoresCase(node) && otherCase(node.value);
      if (!other) return;
      const both = node.raw + other;
      edits.push([node.start, node.end, node.parent.type === "CharacterClass" ? both : `[${both}]`]);
    },
    onCharacterClassRangeEnter(node) {
      const [low, high] = [otherCase(node.min.value), otherCase(node.max.value)];
      if (low && high && low <= high && ignoresCase(node))
        edits.push([node.start, node.start, `${low}-${high}`]);
    },
  });
  let [text, at] = ["", 0];
  for (const [start, end, replacement] of edits)
    [text, at] = [text + pattern.slice(at, start) + replacement, end];
  return text + pattern.slice(at);
}

/** Throws if it is no regular expression in any of these dialects. */
export function strictPattern(pattern: string): string {
  const hasModifiers = /\(\?[a-z-]+[:)]/.test(pattern);
  if (!hasModifiers && isStrict(pattern)) return pattern;
  const [, anchor = "", flags = "", rest = pattern] = /^(\^?)\(\?([aimsux]+)\)([\s\S]*)$/.exec(pattern) ?? [];
  let body = anchor + rest;
  if (flags.includes("x")) body = body.replace(/(\\[\s\S]|\[(?:\\[\s\S]|[^\]\\])*\])|\s+|#.*/g, "$1");
  let modern = body.replace(PART, (part) => modernPart(part, flags));
  if (flags.includes("i")) modern = withoutModifiers(`(?i:${modern})`).slice("(?:".length, -1);
  else if (hasModifiers) modern = withoutModifiers(modern);
  return new RegExp(modern, "u") && modern;
}
