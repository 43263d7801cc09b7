import { LlamaloopError } from "../../errors.js";
import { jsonText } from "../../json.js";
import type { Format, TextGrammar, Tool } from "../types.js";

const CUSTOM_PARAMETERS = '{"type":"object","properties":{"input":{"type":"string"}},"required":["input"]}';
const NO_PARAMETERS = '{"type":"object","properties":{}}';

/** A client's schema, not yet read. */
export interface SchemaSource {
  json: string;
  /** Whose schema it is, in errors. */
  label: string;
  /** A tool's value is always an object. */
  param: "tools" | "response_format";
  /** For a custom tool: what its `input` must match. */
  inputGrammar?: TextGrammar | undefined;
  /** Set once llguidance has refused the schema: the keywords that it also refuses alone. */
  refused?: string[];
  /** Keeps types and structure only: the last resort when it refuses a combination. */
  isCoarse?: boolean;
}

export function toolSchema({ name, parameters, custom }: Tool): SchemaSource {
  const given = jsonText(parameters);
  const isAbsent = parameters == null || /^(\{\s*\}|\[\s*\]|"")$/.test(given);
  const json = custom ? CUSTOM_PARAMETERS : isAbsent ? NO_PARAMETERS : given;
  return { json, label: `tool "${name}"`, param: "tools", inputGrammar: custom?.grammar };
}

export function answerOf(
  format: Format | undefined,
): "text" | { schema: SchemaSource } | { grammar: TextGrammar } {
  if (format?.type !== "json") return format ? { grammar: format.grammar } : "text";
  const { schema = { type: "object" } } = format;
  return { schema: { json: jsonText(schema), label: "the response's schema", param: "response_format" } };
}

export function refusal({ label, param }: SchemaSource, problem: string): LlamaloopError {
  return new LlamaloopError("invalid_schema", `${label}: ${problem}`, { param });
}
