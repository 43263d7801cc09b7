import { z } from "zod";
import { type Metadata, readSettings, readText } from "./folder.js";

export const TokenType = { normal: 1, control: 3, userDefined: 4, unused: 5 } as const;

const Step = z.looseObject({ type: z.string() });
const Tokenizer = z.object({
  added_tokens: z.array(z.object({ id: z.int(), content: z.string(), special: z.boolean() })),
  normalizer: Step.nullish(),
  pre_tokenizer: Step.extend({ pretokenizers: z.array(Step).optional() }).nullish(),
  post_processor: z.unknown().optional(),
  model: z.object({
    type: z.string().default("BPE"),
    vocab: z.custom<Record<string, number>>(),
    merges: z.custom<(string | string[])[]>().optional(),
    byte_fallback: z.boolean().optional(),
    ignore_merges: z.boolean().optional(),
  }),
});
const Named = z
  .union([z.string(), z.object({ content: z.string() }).transform(({ content }) => content)])
  .nullish();
const TokenizerConfig = z.object({
  bos_token: Named,
  eos_token: Named,
  add_bos_token: z.boolean().nullish(),
  chat_template: z
    .union([z.string(), z.array(z.object({ name: z.string(), template: z.string() }))])
    .nullish(),
});
const GenerationConfig = z
  .object({ eos_token_id: z.union([z.int(), z.array(z.int())]).nullish() })
  .optional();

const words = (digits: string): string =>
  String.raw`(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|${digits}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`;

/** llama.cpp knows pre-tokenizers by name. A wrong name gives wrong tokens and no error. */
const PRE_TOKENIZERS = new Map([
  ["ByteLevel(words)", "gpt-2"],
  ["Digits(each) ByteLevel(words)", "smollm"],
  [`Split(${words(String.raw`\p{N}{1,3}`)}) ByteLevel() ignore_merges`, "llama-bpe"],
  [`NFC Split(${words(String.raw`\p{N}`)}) ByteLevel()`, "qwen2"],
]);

function describeStep(step: z.infer<typeof Step>): string {
  if (step.type === "Digits") return `Digits(${step.individual_digits ? "each" : "runs"})`;
  if (step.type === "ByteLevel") {
    return `ByteLevel(${step.use_regex === false ? "" : "words"}${step.add_prefix_space ? " add_prefix_space" : ""})`;
  }
  const pattern = z.object({ Regex: z.string() }).safeParse(step.pattern).data?.Regex;
  return step.type === "Split" && step.behavior === "Isolated" && !step.invert
    ? `Split(${pattern})`
    : step.type;
}

function preTokenizerName({ normalizer, pre_tokenizer, model }: z.infer<typeof Tokenizer>): string {
  if (model.type !== "BPE" || model.byte_fallback) {
    throw new Error(
      `the tokenizer is ${model.byte_fallback ? "SentencePiece BPE" : model.type}, not byte-level BPE`,
    );
  }
  const steps = pre_tokenizer ? (pre_tokenizer.pretokenizers ?? [pre_tokenizer]) : [];
  const parts = [normalizer?.type, ...steps.map(describeStep), model.ignore_merges && "ignore_merges"];
  const description = parts.filter(Boolean).join(" ");
  const name = PRE_TOKENIZERS.get(description);
  if (!name) throw new Error(`the pre-tokenizer "${description}" is not supported`);
  return name;
}

async function chatTemplates(folder: string, config: z.infer<typeof TokenizerConfig>): Promise<Metadata> {
  const templates = (await readText(folder, "chat_template.jinja")) ?? config.chat_template ?? [];
  const named = typeof templates === "string" ? [{ name: "default", template: templates }] : templates;
  return Object.fromEntries(
    named.map(({ name, template }) => [
      `tokenizer.chat_template${name === "default" ? "" : `.${name}`}`,
      template,
    ]),
  );
}

export async function bpeTokenizer(folder: string, size: number): Promise<Metadata> {
  const tokenizer = await readSettings(folder, "tokenizer.json", Tokenizer);
  const config = await readSettings(folder, "tokenizer_config.json", TokenizerConfig);
  const generation = await readSettings(folder, "generation_config.json", GenerationConfig);
  const pre = preTokenizerName(tokenizer);

  // An embedding table is often longer than its vocabulary.
  const tokens = Array.from({ length: size }, (_, id) => `[PAD${id}]`);
  const types = new Int32Array(size).fill(TokenType.unused);
  const define = (id: number, text: string, type: number): void => {
    if (id >= size) throw new Error(`the token ${text} is outside the model's vocab_size of ${size}`);
    tokens[id] = text;
    types[id] = type;
  };
  for (const [text, id] of Object.entries(tokenizer.model.vocab)) define(id, text, TokenType.normal);
  for (const { id, content, special } of tokenizer.added_tokens) {
    define(id, content, special ? TokenType.control : TokenType.userDefined);
  }

  const idOf = (text: string | null | undefined): number | undefined =>
    text && tokens.includes(text) ? tokens.indexOf(text) : undefined;
  const endings = new Set(
    [idOf(config.eos_token), generation?.eos_token_id].flat().filter((id) => id != null),
  );
  const [eos, endOfTurn, endOfMessage] = endings;
  if (eos === undefined) throw new Error("no end-of-text token is named");
  const startsWithBos = JSON.stringify(tokenizer.post_processor ?? null).includes(
    `"single":[{"SpecialToken":{"id":${JSON.stringify(config.bos_token)}`,
  );

  return {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": pre,
    "tokenizer.ggml.tokens": tokens,
    "tokenizer.ggml.token_type": types,
    "tokenizer.ggml.merges": (tokenizer.model.merges ?? []).map((merge) => [merge].flat().join(" ")),
    "tokenizer.ggml.bos_token_id": idOf(config.bos_token),
    "tokenizer.ggml.eos_token_id": eos,
    "tokenizer.ggml.eot_token_id": endOfTurn,
    "tokenizer.ggml.eom_token_id": endOfMessage,
    "tokenizer.ggml.add_bos_token": config.add_bos_token ?? startsWithBos,
    ...(await chatTemplates(folder, config)),
  };
}
