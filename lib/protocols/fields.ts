// Request fields that several APIs share. Unknown fields are ignored; null means absent.

import { z } from "zod";
import type { Format, Reasoning, SamplingOptions } from "../chat/types.js";
import { invalidField, LlamaloopError, unsupportedField } from "../errors.js";
import { inTurns } from "../event-loop.js";
import { isObject, parseJson, readPlain } from "../json.js";
import { decodeText } from "../text.js";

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

const isUnsupported = (issue: z.core.$ZodIssue | undefined): boolean =>
  issue?.code === "custom" && issue.params?.unsupported;

/** Of a union's failures, the one that got furthest says the most. */
function deepest(issue: z.core.$ZodIssue): z.core.$ZodIssue {
  if (issue.code !== "invalid_union") return issue;
  const all = issue.errors.flat().map(deepest);
  const inner = all.find(isUnsupported) ?? all.sort((a, b) => b.path.length - a.path.length)[0];
  return inner && (inner.path.length > 0 || inner.code === "custom")
    ? { ...inner, path: [...issue.path, ...inner.path] }
    : issue;
}

export function parseFields<T>(shape: z.ZodType<T>, body: unknown): T {
  const result = shape.safeParse(body);
  if (result.success) return result.data;
  const issue = result.error.issues.map(deepest)[0];
  const param = z.core.toDotPath(issue?.path ?? []) || "body";
  throw (isUnsupported(issue) ? unsupportedField : invalidField)(param, issue?.message ?? "is not valid");
}

export async function parseBody(bytes: Uint8Array): Promise<unknown> {
  try {
    return await inTurns(readPlain(decodeText(bytes)));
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

/** PHP writes an empty object as a list, and some clients write the schema's JSON text. */
export const Parameters = z
  .preprocess((value) => {
    if (value === "" || (Array.isArray(value) && value.length === 0)) return undefined;
    return typeof value === "string" && value.startsWith("{") ? parsedOr(value) : value;
  }, optional(JsonSchema))
  .optional();

function parsedOr(text: string): unknown {
  try {
    return parseJson(text);
  } catch {
    return text;
  }
}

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

const otherSampler = (neutral?: number): z.ZodOptional =>
  unsupported("this sampler is not supported", neutral);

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
  typical_p: share,
  mirostat: otherSampler(),
  mirostat_mode: otherSampler(),
  dry_multiplier: otherSampler(),
  xtc_probability: otherSampler(),
  dynatemp_range: otherSampler(),
  top_a: otherSampler(),
  top_n_sigma: otherSampler(-1),
  tfs_z: otherSampler(1),
  use_beam_search: otherSampler(),
  min_tokens: unsupported("a least length is not supported"),
  ignore_eos: unsupported("a reply always ends at the model's end of text"),
  stop_token_ids: unsupported("use stop, with the tokens' text"),
  bad_words: unsupported("use logit_bias"),
  allowed_token_ids: unsupported("use a regex as response_format"),
  truncate_prompt_tokens: unsupported("use truncate, which drops whole turns"),
  lora: optional(list(z.object({ id: z.int().min(0), scale: optional(z.number().min(-100).max(100)) }))),
};

export function samplingOf(fields: z.output<z.ZodObject<typeof SAMPLING_FIELDS>>): SamplingOptions {
  return {
    temperature: fields.temperature,
    topP: fields.top_p,
    minP: fields.min_p,
    typicalP: fields.typical_p,
    topK: fields.top_k,
    seed: fields.seed === undefined ? undefined : fields.seed % 2 ** 53,
    presencePenalty: fields.presence_penalty,
    frequencyPenalty: fields.frequency_penalty,
    repeatPenalty: fields.repeat_penalty ?? fields.repetition_penalty,
    repeatWindow: fields.repeat_last_n,
    lora: fields.lora,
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

/** vLLM's and SGLang's ways to constrain an answer, and llama-server's. */
export const CONSTRAINT_FIELDS = {
  json_schema: Parameters,
  guided_json: Parameters,
  regex: optional(z.string()),
  guided_regex: optional(z.string()),
  guided_choice: optional(list(z.string())),
  structured_outputs: optional(
    z.object({
      json: Parameters,
      json_object: optional(z.boolean()),
      regex: optional(z.string()),
      choice: optional(list(z.string())),
      grammar: GBNF,
      structural_tag: unsupported("structural tags are not supported"),
    }),
  ),
  grammar: GBNF,
  guided_grammar: GBNF,
  ebnf: GBNF,
};

/** The API's `own` format, or another server's spelling of one. Two that differ cannot both be followed. */
export function formatOf(
  own: Format | undefined,
  fields: z.output<z.ZodObject<typeof CONSTRAINT_FIELDS>>,
): Format | undefined {
  const { structured_outputs: structured } = fields;
  const schema = fields.json_schema ?? fields.guided_json ?? structured?.json;
  const choices = fields.guided_choice ?? structured?.choice;
  const definition =
    fields.regex ||
    fields.guided_regex ||
    structured?.regex ||
    choices?.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|");
  const isAnyJson = own?.type === "json" && own.schema === undefined;
  if (
    [own && !(isAnyJson && schema !== undefined), schema !== undefined, definition].filter(Boolean).length > 1
  )
    throw invalidField("response_format", "the request has more than one constraint on its answer");
  if (definition) return { type: "grammar", grammar: { syntax: "regex", definition } };
  return schema !== undefined || structured?.json_object ? { type: "json", schema } : own;
}

const Switch = z.union([z.boolean(), z.string()], "expected a boolean or a level");

/** Each vendor and server has its own switch for reasoning, and clients send any of them to any server. */
export const TEMPLATE_FIELDS = {
  chat_template_kwargs: optional(JsonObject),
  reasoning_effort: optional(z.string()),
  reasoning: optional(
    Switch.or(
      z.object({ effort: optional(z.string()), enabled: optional(z.boolean()), max_tokens: TokenLimit }),
    ),
  ),
  thinking: optional(Switch.or(z.object({ type: optional(z.string()), budget_tokens: TokenLimit }))),
  think: optional(Switch),
  enable_thinking: optional(z.boolean()),
  reasoning_budget_tokens: TokenLimit,
  thinking_budget: TokenLimit,
  thinking_token_budget: TokenLimit,
  chat_template: unsupported("a request cannot bring a template; start the server with --chat-template"),
  documents: unsupported("documents are not supported; put them in a message"),
};

export function reasoningOf(fields: z.output<z.ZodObject<typeof TEMPLATE_FIELDS>>): Reasoning {
  const reasoning = typeof fields.reasoning === "object" ? fields.reasoning : { enabled: fields.reasoning };
  const thinking = typeof fields.thinking === "object" ? fields.thinking : { type: fields.thinking };
  const switches = [
    fields.reasoning_effort,
    "effort" in reasoning && reasoning.effort ? reasoning.effort : reasoning.enabled,
    thinking.type,
    fields.think,
    fields.enable_thinking,
  ]
    .filter((value) => value !== undefined && value !== "")
    .map(String);
  const isOff = switches.some((value) => /^(false|none|off|disabled)$/.test(value));
  return {
    enabled: switches.length > 0 ? !isOff : undefined,
    effort: isOff
      ? undefined
      : switches.find((value) => !/^(true|on|enabled|adaptive|auto|default)$/.test(value)),
    budgetTokens:
      fields.reasoning_budget_tokens ??
      ("budget_tokens" in thinking ? thinking.budget_tokens : undefined) ??
      ("max_tokens" in reasoning ? reasoning.max_tokens : undefined) ??
      fields.thinking_budget ??
      fields.thinking_token_budget,
  };
}

export const TRUNCATION_FIELDS = {
  truncate: optional(z.boolean()),
  truncation: optional(z.enum(["auto", "disabled"])),
};

export const truncates = ({
  truncate,
  truncation,
}: z.output<z.ZodObject<typeof TRUNCATION_FIELDS>>): boolean => truncate ?? truncation === "auto";
