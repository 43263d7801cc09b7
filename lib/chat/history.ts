import { invalidField } from "../errors.js";
import { type Exact, mapStrings, parseExact, toExact } from "../json.js";
import type { ReasoningStyle } from "./dialects/dialect.js";
import type { Message, PastCall } from "./types.js";

export interface TurnCall {
  /** Made from the call's position: nine letters and digits, as Mistral's templates demand. */
  id: string;
  name: string;
  arguments: Map<string, Exact>;
  result?: string | undefined;
}

export interface Turn {
  role: "user" | "assistant";
  content: string;
  reasoning: string;
  calls: TurnCall[];
}

/** The one form that templates are rendered from. Each result sits with the call that it answers. */
export interface History {
  system: string;
  turns: Turn[];
}

/** The only key of a call whose arguments are not JSON. Its value is their text. */
export const CUT_ARGUMENTS = "incomplete_arguments";

export function userTurn(content: string): Turn {
  return { role: "user", content, reasoning: "", calls: [] };
}

export function paragraphs(...texts: string[]): string {
  // `join` would copy a growing text at every addition.
  return texts.reduce((all, text) => (all && text ? `${all}\n\n${text}` : all || text), "");
}

/** A result in a user's turn. It has no tags, because small models would repeat them. */
export function resultAsText(name: string, result: string): string {
  return `Result of ${name}:\n${result}`;
}

function argumentsOf({ arguments: given }: PastCall): Map<string, Exact> {
  let value = toExact(given);
  // Some clients encode twice.
  for (let depth = 0; typeof value === "string" && value.trim() && depth < 2; depth++) {
    try {
      value = parseExact(value);
    } catch {
      // A streamed call that the token limit cut short comes back like this.
      return new Map([[CUT_ARGUMENTS, value]]);
    }
  }
  if (value instanceof Map) return value;
  return value === null || (typeof value === "string" && !value.trim())
    ? new Map()
    : new Map([["input", value]]);
}

/** Clients that keep the raw reply send its reasoning back inside the content. */
function separateReasoning(content: string, style: ReasoningStyle | undefined): [string, string] {
  const text = content.trimStart();
  const end = style && text.startsWith(style.open) ? text.indexOf(style.close) : -1;
  if (!style || end < 0) return ["", content];
  return [text.slice(style.open.length, end).trim(), text.slice(end + style.close.length).trimStart()];
}

export function normalizeHistory(messages: Message[], style?: ReasoningStyle): History {
  if (messages.length === 0) throw invalidField("messages", "at least one message is needed");
  const history: History = { system: "", turns: [] };
  const { turns } = history;
  let callCount = 0;
  /** The calls of the last assistant turn that have no result yet, with the ids that the client gave. */
  let open: { id: string | undefined; call: TurnCall }[] = [];

  const addUserText = (content: string): void => {
    const last = turns.at(-1);
    if (last?.role === "user") last.content = paragraphs(last.content, content);
    else turns.push(userTurn(content));
  };

  for (const message of messages) {
    if (message.role === "system" && turns.length === 0) {
      history.system = paragraphs(history.system, message.content);
    } else if (message.role === "assistant") {
      const [inlineReasoning, content] = separateReasoning(message.content, style);
      let turn = turns.at(-1);
      if (turn?.role !== "assistant" || open.length < turn.calls.length) {
        turn = { role: "assistant", content: "", reasoning: "", calls: [] };
        turns.push(turn);
        open = [];
      }
      turn.content = paragraphs(turn.content, content);
      turn.reasoning = paragraphs(turn.reasoning, message.reasoning || inlineReasoning);
      for (const past of message.calls ?? []) {
        const id = `call${String(++callCount).padStart(5, "0")}`;
        const call = { id, name: past.name, arguments: argumentsOf(past) };
        turn.calls.push(call);
        open.push({ id: past.id, call });
      }
    } else if (message.role === "tool") {
      const byId = message.callId ? open.findIndex(({ id }) => id === message.callId) : -1;
      const byName = byId < 0 && message.name ? open.findIndex(({ call }) => call.name === message.name) : -1;
      const [answered] = open.splice(Math.max(byId, byName, 0), 1);
      if (answered) answered.call.result = message.content;
      else addUserText(resultAsText(message.name ?? "a tool", message.content));
    } else {
      // Many templates drop or refuse a system message that is not the first.
      addUserText(message.content);
    }
  }
  return history;
}

/** Applies `change` to all text that came from the client. */
export function mapHistory({ system, turns }: History, change: (text: string) => string): History {
  return {
    system: change(system),
    turns: turns.map(({ role, content, reasoning, calls }) => ({
      role,
      content: change(content),
      reasoning: change(reasoning),
      calls: calls.map((call) => ({
        id: call.id,
        name: change(call.name),
        arguments: mapStrings(call.arguments, change) as Map<string, Exact>,
        result: call.result === undefined ? undefined : change(call.result),
      })),
    })),
  };
}
