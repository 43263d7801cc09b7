import type { ProposedCall } from "../client/types.js";
import { isObject } from "../json.js";
import type { ExpectedCall } from "./task.js";

/** Case, spaces and the punctuation that BFCL's checker ignores make no difference. */
const folded = (text: string): string =>
  text
    .toLowerCase()
    .replace(/[ ,./\-_*^]/g, "")
    .replaceAll("'", '"');

/**
 * Whether `value` is what `pattern` asks for: an equal value, one of `$anyOf`, or text that has
 * `$contains`. Null also stands for a key that is left out. Keys that a pattern lacks are free unless `isClosed`.
 */
function matches(pattern: unknown, value: unknown, isClosed: boolean): boolean {
  if (typeof pattern === "string") return typeof value === "string" && folded(value) === folded(pattern);
  if (Array.isArray(pattern)) {
    return (
      Array.isArray(value) &&
      value.length === pattern.length &&
      pattern.every((item, i) => matches(item, value[i], isClosed))
    );
  }
  if (!isObject(pattern)) return pattern === (value ?? null);
  if (Array.isArray(pattern.$anyOf)) return pattern.$anyOf.some((option) => matches(option, value, isClosed));
  if (typeof pattern.$contains === "string")
    return typeof value === "string" && folded(value).includes(folded(pattern.$contains));
  return isObject(value) && wrongKey(pattern, value, isClosed) === undefined;
}

export function wrongKey(
  pattern: Record<string, unknown>,
  value: Record<string, unknown>,
  isClosed: boolean,
): string | undefined {
  const keys = Object.keys(isClosed ? { ...pattern, ...value } : pattern);
  return keys.find((key) => !(key in pattern && matches(pattern[key], value[key], isClosed)));
}

export function isCallOf(expected: ExpectedCall, call: ProposedCall, isClosed: boolean): boolean {
  return expected.name === call.name && matches(expected.arguments, call.input, isClosed);
}

/** A number counts only whole, with or without its thousands' commas and trailing zeros. */
export function mentions(answer: string, wording: string): boolean {
  const plain = answer.toLowerCase().replace(/(?<=\d),(?=\d{3})/g, "");
  if (!/^\d+(\.\d+)?$/.test(wording)) return plain.includes(wording.toLowerCase());
  return (plain.match(/\d+(\.\d+)?/g) ?? []).some((number) => Number(number) === Number(wording));
}
