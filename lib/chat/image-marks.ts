import type { Span } from "../engine/addon.js";

/** Among spans and fresh tokens, image `index` is this one number; and the other way round. */
export const imageSpan = (index: number): number => -1 - index;

/** The text between the marks, and a span for each. */
export function splitAtImages(text: string, marks: string[]): Span[] {
  if (marks.length === 0) return [text];
  const spans = new Map(marks.map((mark, index) => [mark, imageSpan(index)]));
  return text.split(new RegExp(`(${marks.join("|")})`)).flatMap((part) => spans.get(part) ?? (part || []));
}

export function withoutMarks(text: string, marks: string[]): string {
  return marks.length === 0 ? text : text.replace(new RegExp(marks.join("|"), "g"), "");
}
