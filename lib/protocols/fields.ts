// Request fields that several APIs share. Unknown fields are ignored; null means absent.

import { z } from "zod";
import type { Format, SamplingOptions } from "../chat/types.js";
import { invalidField, LlamaloopError, unsupportedField } from "../errors.js";
import { inTurns } from "../event-loop.js";
import { isObject, readPlain } from "../json.js";

const UNSUPPORTED = { unsupported: true };

export function optional<T>(shape: z.ZodType<T>): z.ZodOptional<z.ZodType<T | undefined>> {
  return shape
    .nullable()
    .transform((value) => value ?? undefined)
    .optional();
}

/** An array that is checked up to its first wrong item. Zod's own describes every one, which can take seconds. */
export function list<T>(item: z.ZodType<T>, fewest = 0): z.ZodType<T[]> {
  return z
    .array(z.unknown())
    .min(fewest)
    .transform((given, context) => {
      const items: T[] = [];
      for (const value of given) {
        const result = item.safeParse(value);
        if (!result.success) {
          for (const issue of result.error.issues)
            context.addIssue({ ...issue, path: [items.length, ...issue.path], continue: false });
          return z.NEVER;
        }
        items.push(result.data);
      }
      return items;
    });
}

/** Fails the field as a feature that we lack, not as a mistake. */
export function lacking(context: z.RefinementCtx, message: string, path: PropertyKey[] = []): never {
  context.addIssue({ code: "custom", message, path, params: UNSUPPORTED });
  return z.NEVER;
}

/** A field that would change the answer and that we lack. It may be absent, empty or `neutral`. */
export function unsupported(message: string, neutral?: unknown): z.ZodOptional {
  const isIdle = (value: unknown): boolean =>
    !value || value === neutral || (Array.isArray(value) && value.length === 0);
  return z
    .unknown()
    .transform((value, context) => (isIdle(value) ? undefined : lacking(context, message)))
    .optional();
}

/** Of a union's failures, the one that got furthest says the most. */
function deepest(issue: z.core.$ZodIssue): z.core.$ZodIssue {
  if (issue.code !== "invalid_union") return issue;
  const inner = issue.errors
    .flat()
    .map(deepest)
    .sort((a, b) => b.path.length - a.path.length)[0];
  return inner && (inner.path.length > 0 || inner.code === "custom")
    ? { ...inner, path: [...issue.path, ...inner.path] }
    : issue;
}

export function parseFields<T>(shape: z.ZodType<T>, body: unknown): T {
  const result = shape.safeParse(body);
  if (result.success) return result.data;
  const issue = result.error.issues.map(deepest)[0];
  const param = z.core.toDotPath(issue?.path ?? []) || "body";
  const isUnsupported = issue?.code === "custom" && issue.params?.unsupported;
  throw (isUnsupported ? unsupportedField : invalidField)(param, issue?.message ?? "is not valid");
}

export async function parseBody(bytes: Uint8Array): Promise<unknown> {
  try {
    return await inTurns(readPlain(new TextDecoder().decode(bytes)));
  } catch (error) {
    const problem = error instanceof RangeError ? "is too complex" : "is not valid JSON";
    throw new LlamaloopError("invalid_request", `body: ${problem}: ${(error as Error).message}`, {
      param: "body",
    });
  }
}

/** Passed on untouched, so that its key order and number text can still be found. */
export const JsonObject = z.custom<Record<string, unknown>>(isObject, "expected an object");
export const JsonSchema = z.custom<unknown>(
  (value) => isObject(value) || typeof value === "boolean",
  "expected a JSON Schema",
);

const TEXT_PARTS = new Set([
  "text",
  "input_text",
  "output_text",
  "reasoning_text",
  "summary_text",
  "refusal",
]);

/** A string, null, or parts of text, as one string. */
export const Content = z
  .unknown()
  .optional()
  .transform((content, context): string => {
    if (content == null || typeof content === "string") return content ?? "";
    const parts: unknown[] = Array.isArray(content) ? content : [content];
    const texts: string[] = [];
    for (const part of parts) {
      const {
        type = "text",
        text,
        refusal,
      } = isObject(part) ? part : { type: "text", text: part, refusal: undefined };
      if (!TEXT_PARTS.has(String(type)))
        return lacking(context, `${type} content is not supported; send text only`, [texts.length]);
      const value = text ?? refusal;
      if (typeof value !== "string") {
        context.addIssue({ code: "custom", message: "expected a string, or parts with text" });
        return z.NEVER;
      }
      texts.push(value);
    }
    return texts.join("\n");
  });

export const Stop = optional(
  z.union([z.string().transform((text) => [text]), list(z.string())], "expected a string or strings"),
);

/** llama-server and Ollama write -1 for no limit. */
export const TokenLimit = optional(
  z
    .int()
    .min(-2)
    .transform((count) => (count < 0 ? undefined : count)),
);

export const ModelName = optional(z.string().transform((name) => name || undefined));

const penalty = optional(z.number().min(-2).max(2));
const share = optional(z.number().min(0).max(1));
const BiasObject = z
  .custom<object>(isObject, "expected an object")
  .transform((biases): unknown => Object.entries(biases))
  .pipe(list(z.tuple([z.string().regex(/^\d+$/, "expected a token's id"), z.number().min(-100).max(100)])));
const LogitBias = z.union([BiasObject, list(z.tuple([z.int(), z.number()]))]);

export const SAMPLING_FIELDS = {
  temperature: optional(z.number().min(0).max(100)),
  top_p: share,
  min_p: share,
  top_k: optional(z.int().min(-1)),
  seed: optional(z.number().refine(Number.isInteger, "expected an integer")),
  presence_penalty: penalty,
  frequency_penalty: penalty,
  repeat_penalty: optional(z.number().min(0).max(100)),
  repetition_penalty: optional(z.number().min(0).max(100)),
  repeat_last_n: optional(z.int().min(-1)),
  logit_bias: optional(LogitBias),
  typical_p: unsupported("this sampler is not supported", 1),
  mirostat: unsupported("this sampler is not supported"),
  dry_multiplier: unsupported("this sampler is not supported"),
  xtc_probability: unsupported("this sampler is not supported"),
};

export function samplingOf(fields: z.output<z.ZodObject<typeof SAMPLING_FIELDS>>): SamplingOptions {
  return {
    temperature: fields.temperature,
    topP: fields.top_p,
    minP: fields.min_p,
    topK: fields.top_k,
    seed: fields.seed === undefined ? undefined : fields.seed % 2 ** 53,
    presencePenalty: fields.presence_penalty,
    frequencyPenalty: fields.frequency_penalty,
    repeatPenalty: fields.repeat_penalty ?? fields.repetition_penalty,
    repeatWindow: fields.repeat_last_n,
    logitBias: fields.logit_bias?.map(([token, bias]) => ({ token: Number(token), bias })),
  };
}

export const TextGrammarFields = z.object({ syntax: z.enum(["lark", "regex"]), definition: z.string() });

/** Chat completions nest a format's fields under its type's name; Responses does not. */
export const FormatField = z
  .discriminatedUnion("type", [
    z.object({ type: z.literal("text") }),
    z.object({ type: z.literal("json_object"), schema: optional(JsonSchema) }),
    z.object({
      type: z.literal("json_schema"),
      schema: optional(JsonSchema),
      json_schema: optional(z.object({ schema: optional(JsonSchema) })),
    }),
    TextGrammarFields.partial().extend({ type: z.literal("grammar"), grammar: optional(TextGrammarFields) }),
  ])
  .transform((format, context): Format | undefined => {
    if (format.type === "text") return undefined;
    if (format.type === "json_object") return { type: "json", schema: format.schema };
    const schema = format.type === "json_schema" ? (format.json_schema?.schema ?? format.schema) : undefined;
    const grammar =
      format.type === "grammar" ? TextGrammarFields.safeParse(format.grammar ?? format).data : undefined;
    if (schema !== undefined) return { type: "json", schema };
    if (grammar) return { type: "grammar", grammar };
    context.addIssue({
      code: "custom",
      message: format.type === "grammar" ? "needs syntax and definition" : "needs a schema",
    });
    return z.NEVER;
  });

export const GBNF = unsupported(
  'GBNF is not supported; use response_format of type "json_schema" or "grammar" (Lark or regex)',
);

export const TEMPLATE_FIELDS = {
  chat_template_kwargs: optional(JsonObject),
  reasoning_budget_tokens: TokenLimit,
};

export function effortOf(effort: string | undefined): { enabled?: boolean; effort?: string } {
  if (effort === undefined) return {};
  if (effort === "none") return { enabled: false };
  return { enabled: true, effort: { minimal: "low", xhigh: "high", max: "high" }[effort] ?? effort };
}
