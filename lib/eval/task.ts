import { z } from "zod";
import type { ChatMessage, FunctionTool } from "../client/types.js";
import { JsonObject, optional } from "../protocols/fields.js";

export interface ExpectedCall {
  name: string;
  /** A pattern; see `matches`. */
  arguments: Record<string, unknown>;
  result: string;
  /** What the first such call gets in place of the result. */
  firstError?: string | undefined;
}

export interface Task {
  id: string;
  /** The row of the table that it counts in. */
  kind: string;
  messages: ChatMessage[];
  tools: FunctionTool[];
  /** In any order, and in any step. */
  calls: ExpectedCall[];
  /** The answer must hold one wording of each. */
  facts: string[][];
  /** Only the first reply counts, and it must hold these calls and arguments and no others. */
  isSingleReply: boolean;
}

export const Messages = z.array(z.custom<ChatMessage>((value) => JsonObject.safeParse(value).success)).min(1);
export const ToolShape = z.object({
  name: z.string(),
  description: optional(z.string()),
  parameters: optional(JsonObject),
});
