// A history that ends in the middle of the assistant's turn, and that turn as the model would have written it.

import { randomUUID } from "node:crypto";
import { type Exact, mapStrings, parseExact } from "../json.js";
import { type Dialect, type ReasoningStyle, writeCalls } from "./dialects/dialect.js";
import { CUT_ARGUMENTS, type Turn, type TurnCall } from "./history.js";
import type { Message } from "./types.js";

const CUT = randomUUID();
const JSON_PART = /"(?:[^"\\]|\\u[\da-f]{4}|\\[^u])*(?:(")(\s*:)?)?|[[\]{},]/gi;

export interface BegunTurn extends Turn {
  /** "none" if it shows no reasoning, "open" if it stops inside it. */
  reasoningState: "none" | "open" | "closed";
}

/** `turn`, if the history's last message may be only its start. Calls that are whole await their results. */
export function begunTurn(
  turn: Turn | undefined,
  last: Message | undefined,
  style?: ReasoningStyle,
): BegunTurn | undefined {
  if (turn?.role !== "assistant" || last?.role !== "assistant") return undefined;
  if (turn.calls.length > 0 && !turn.calls.at(-1)?.arguments.has(CUT_ARGUMENTS)) return undefined;
  if (!style) return { ...turn, reasoningState: "none" };
  const content = turn.content.trimStart();
  if (content.startsWith(style.open) && turn.calls.length === 0) {
    const reasoning = content.slice(style.open.length).trimStart();
    return { ...turn, content: "", reasoning, reasoningState: "open" };
  }
  const isClosed =
    last.content.trimStart().startsWith(style.open) ||
    (turn.reasoning && (turn.content || turn.calls.length > 0));
  return { ...turn, reasoningState: isClosed ? "closed" : turn.reasoning ? "open" : "none" };
}

/** The arguments of JSON text that was cut short, up to the end of its last string value, where `CUT` stands. */
function argumentsUpToCut(json: string): Map<string, Exact> | undefined {
  let closers = "";
  let isKey = false;
  let last: { end: number; closers: string } | undefined;
  for (const { 0: part, 1: closingQuote = "", 2: colon, index } of json.matchAll(JSON_PART)) {
    if (part === "{" || part === "[") closers = (part === "{" ? "}" : "]") + closers;
    else if (part === "}" || part === "]") closers = closers.slice(1);
    else if (part !== "," && !isKey && !colon)
      last = { end: index + part.length - closingQuote.length, closers };
    isKey = (part === "{" || part === ",") && closers.startsWith("}");
  }
  try {
    const values = last && parseExact(`${json.slice(0, last.end)}${CUT}"${last.closers}`);
    return values instanceof Map ? values : undefined;
  } catch {
    return undefined;
  }
}

/** What follows the last string value is a few tokens, which the model writes again in its own notation. */
function writeCutCalls(dialect: Dialect, calls: TurnCall[], guard: (text: string) => string): string {
  const kept = calls.slice(dialect.separator === undefined ? -1 : 0);
  const values = argumentsUpToCut(String(kept.at(-1)?.arguments.get(CUT_ARGUMENTS)));
  const guarded = kept.map((call, i) => ({
    ...call,
    name: guard(call.name) + (i === kept.length - 1 && !values ? CUT : ""),
    arguments: mapStrings(
      i === kept.length - 1 ? (values ?? new Map()) : call.arguments,
      guard,
    ) as TurnCall["arguments"],
  }));
  const text = writeCalls(dialect, guarded);
  return text.slice(0, text.indexOf(CUT));
}

/** `guard` protects the client's text. `isOpened` says that the prompt has already begun the reasoning. */
export function writeBegunTurn(
  { reasoning, reasoningState, content, calls }: BegunTurn,
  { dialect, reasoning: style }: { dialect: Dialect; reasoning: ReasoningStyle | undefined },
  isOpened: boolean,
  guard: (text: string) => string,
): string {
  let text = "";
  if (style && reasoningState !== "none") {
    const { open, close, gap = "" } = style;
    text += (isOpened ? "" : open + gap) + guard(reasoning);
    if (reasoningState === "closed") text += gap + close + gap + gap;
  }
  if (calls.length === 0) return content ? text + (dialect.answerOpen ?? "") + guard(content) : text;
  return text + (content && `${guard(content)}\n`) + writeCutCalls(dialect, calls, guard);
}
