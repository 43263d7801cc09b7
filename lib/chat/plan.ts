import type { ArgumentTypes, Dialect, ReasoningStyle } from "./dialects/dialect.js";
import type { SchemaSource } from "./schema/source.js";
import type { TextGrammar } from "./types.js";

/** What came of a schema when its grammar was written. */
export interface SchemaTraits {
  /** Whether the grammar alone guarantees a valid value, so that it can stream unchecked. */
  isEnforced: boolean;
  types: ArgumentTypes | undefined;
}

/** A schema as a running reply knows it. */
export interface CheckedSchema extends SchemaTraits {
  label: string;
  /** Why the JSON text is not valid, or nothing if it is. */
  violation(json: string): Promise<string | undefined>;
}

export interface CallableTool<Schema = CheckedSchema> {
  name: string;
  schema: Schema;
}

/** What a reply may consist of. Its grammar and its parser are both made from this. */
export interface ReplyPlan<Schema = CheckedSchema> {
  dialect: Dialect;
  /** "open" when the prompt has already begun the reasoning; "optional" when the model may. */
  reasoning: { style: ReasoningStyle; state: "open" | "optional" } | undefined;
  tools: CallableTool<Schema>[];
  /** Set if calls are in sight but none may be made: the tools that are shown. The reply stops at an opener. */
  barred?: string[] | undefined;
  parallelCalls: boolean;
  /** What may be written instead of calls. Only "text" may also come before them. */
  answer: "none" | "text" | { schema: Schema } | { grammar: TextGrammar };
}

/** A plan as plain data, with its dialect by `dialectIndex`. */
export type PortablePlan = Omit<ReplyPlan<SchemaSource>, "dialect"> & { dialect: number };

/** The tools' schemas are counted first, and then the answer's. */
export function mapSchemas<From, To>(
  plan: ReplyPlan<From>,
  change: (schema: From, index: number) => To,
): ReplyPlan<To> {
  const { tools, answer } = plan;
  return {
    ...plan,
    tools: tools.map(({ name, schema }, i) => ({ name, schema: change(schema, i) })),
    answer:
      typeof answer === "object" && "schema" in answer
        ? { schema: change(answer.schema, tools.length) }
        : answer,
  };
}
