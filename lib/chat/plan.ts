import type { Dialect, ReasoningStyle } from "./dialects/dialect.js";
import type { ValueSchema } from "./schema/schema.js";
import type { TextGrammar } from "./types.js";

export interface CallableTool {
  name: string;
  schema: ValueSchema;
}

/** What a reply may consist of. Its grammar and its parser are both made from this. */
export interface ReplyPlan {
  dialect: Dialect;
  /** "open" when the prompt has already begun the reasoning; "optional" when the model may. */
  reasoning: { style: ReasoningStyle; state: "open" | "optional" } | undefined;
  tools: CallableTool[];
  parallelCalls: boolean;
  /** What may be written instead of calls. Only "text" may also come before them. */
  answer: "none" | "text" | { schema: ValueSchema } | { grammar: TextGrammar };
}
