import type { Vocabulary } from "../../engine/vocabulary.js";
import { isObject } from "../../json.js";
import { imageSpan, splitAtImages } from "../image-marks.js";

type Render = (input: Record<string, unknown>) => string;

/** What the template writes for a part of the type "image", if that is markup, which no client can write. */
function placeholderOf(render: Render, vocabulary: Vocabulary): string | undefined {
  const content = [{ type: "text", text: "BEFORE" }, { type: "image" }, { type: "text", text: "AFTER" }];
  try {
    const written =
      /BEFORE(.*)AFTER/s.exec(render({ messages: [{ role: "user", content }] }))?.[1]?.trim() ?? "";
    return vocabulary.split(written).some((span) => typeof span === "number") ? written : undefined;
  } catch {
    return undefined;
  }
}

/**
 * A template may lay text out otherwise beside an image, so one that knows images gets the user's as typed parts.
 * Their marks then replace what it wrote. Anywhere else a mark passes through as text.
 */
export function withImageParts(render: Render, vocabulary: Vocabulary, marks: string[]): Render {
  const placeholder = marks.length > 0 && placeholderOf(render, vocabulary);
  if (!placeholder) return render;
  return (input) => {
    const shown: string[] = [];
    const typed = (span: string | number): unknown => {
      if (typeof span === "string") return { type: "text", text: span };
      shown.push(marks[imageSpan(span)] ?? "");
      return { type: "image" };
    };
    const messages = [input.messages].flat().map((message) => {
      if (!isObject(message) || message.role !== "user") return message;
      const [first] = [message.content].flat();
      const spans = splitAtImages(String(isObject(first) ? first.text : first), marks);
      return spans.some((span) => typeof span === "number")
        ? { ...message, content: spans.map(typed) }
        : message;
    });
    const pieces = render({ ...input, messages }).split(placeholder);
    return pieces.length === shown.length + 1
      ? pieces.map((piece, i) => piece + (shown[i] ?? "")).join("")
      : render(input);
  };
}
