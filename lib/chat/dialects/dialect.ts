import type { Exact } from "../../json.js";
import type { Cursor, Reading } from "../cursor.js";
import type { TurnCall } from "../history.js";
import type { Lark } from "../lark.js";
import type { JsonType, Loose } from "../schema/loose.js";
import type { ValueSchema } from "../schema/schema.js";

/** The types that each of a tool's arguments may have. */
export interface ArgumentTypes {
  listed: Map<string, JsonType[]>;
  others: JsonType[];
}

/** How a call's arguments are written. */
export interface Codec {
  /** The codec's own markers. */
  markup: string;
  /** Whether string values are JSON-escaped. */
  escapesStrings: boolean;
  write(values: Map<string, Exact>): string;
  /** A Lark expression for the arguments. It tells `schema` about whatever it cannot enforce. */
  grammar(lark: Lark, schema: ValueSchema): string;
  /** For a codec whose `read` cannot tell a value's type from its text. */
  argumentTypes?(schema: Loose): ArgumentTypes;
  /** Reads the arguments and emits them, as they come, as JSON text. */
  read(cursor: Cursor, types: ArgumentTypes | undefined, emit: (json: string) => void): Reading;
}

/** One model family's way of writing calls. The grammar, the parser and the writer all follow it. */
export interface Dialect {
  name: string;
  /** Before the first call. */
  open?: string;
  /** A call, with `$NAME`, `$ARGUMENTS` and perhaps `$ID`. Of several forms, the first is the one written. */
  call: string | string[];
  /** Between calls. Without one, a reply has a single call. */
  separator?: string;
  /** After the last call. */
  close?: string;
  /** What this family's models are known to write in place of its trigger, also after text. */
  otherOpeners?: string[];
  codec: Codec;
  /** What `$ID` matches, as a regex. */
  id?: string;
  /** Before an answer that is not a call. */
  answerOpen?: string;
  /** Finds the family in a template that does not render past calls. */
  hint?: RegExp;
}

export interface ReasoningStyle {
  open: string;
  close: string;
  /** Between each marker and the reasoning. */
  gap?: string;
  /** Finds the style in a template, if `close` does not. */
  hint?: string;
}

/** A form of call, cut at its slots: `lead NAME afterName slot text slot text …`. */
export interface CallForm {
  lead: string;
  afterName: string;
  rest: { slot: "ID" | "ARGUMENTS"; after: string }[];
}

export function callForms({ call }: Dialect): CallForm[] {
  return [call].flat().map((form) => {
    const [lead = "", tail = ""] = form.split("$NAME");
    const [afterName = "", ...parts] = tail.split(/\$(?=ID|ARGUMENTS)/);
    const rest = parts.map((part) => {
      const slot = part.startsWith("ID") ? ("ID" as const) : ("ARGUMENTS" as const);
      return { slot, after: part.slice(slot.length) };
    });
    return { lead, afterName, rest };
  });
}

/** What comes before the first call's name, for each form. */
export function callLeads(dialect: Dialect): string[] {
  return callForms(dialect).map(({ lead }) => (dialect.open ?? "") + lead);
}

/** The marker that ends text and starts the calls. Without one, calls can only open a reply. */
export function triggerOf(dialect: Dialect): string | undefined {
  const leads = callLeads(dialect);
  return leads.length > 1 ? undefined : /^(<[^>]*>|<[\w ]+=|\[[A-Z_]+\])/.exec(leads.join())?.[0];
}

export function writeCalls(dialect: Dialect, calls: TurnCall[]): string {
  const [form = ""] = [dialect.call].flat();
  const written = calls.map((call) => {
    const slots = { $NAME: call.name, $ID: call.id, $ARGUMENTS: dialect.codec.write(call.arguments) };
    // An id that is not the template's nine characters is a count.
    if (dialect.id === NUMERIC_ID) slots.$ID = String(calls.indexOf(call));
    return form.replace(/\$(NAME|ID|ARGUMENTS)/g, (slot) => slots[slot as keyof typeof slots]);
  });
  return (dialect.open ?? "") + written.join(dialect.separator ?? "\n") + (dialect.close ?? "");
}

export const NUMERIC_ID = "[0-9]{1,4}";

export function markupOf(dialect: Dialect, style: ReasoningStyle | undefined): string {
  const { open, call, separator, close, answerOpen, codec } = dialect;
  return [open, call, separator, close, answerOpen, codec.markup, style?.open, style?.close].join("\n");
}
