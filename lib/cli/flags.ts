import { type Command, InvalidArgumentError, Option } from "commander";
import type { NamedOptions } from "../models/companions.js";
import { parseDuration } from "../models/duration.js";

export const MODEL_HELP =
  "a profile, owner/repo[:quant], a GGUF file, a folder of safetensors or a model of Ollama's";

/** An option that its `LLAMALOOP_*` variable can also set. An empty variable counts as unset. */
export function flag(flags: string, description: string): Option {
  const option = new Option(flags, description);
  const variable = `LLAMALOOP_${option.name().replaceAll("-", "_").toUpperCase()}`;
  // Commander would take any value as turning a switch on.
  if ((option.isBoolean() ? /^(0|false|no|off|)$/i : /^$/).test(process.env[variable] ?? ""))
    delete process.env[variable];
  return option.env(variable);
}

function numeric(option: Option, expected: string, parse: (text: string) => number | false): Option {
  return option.argParser((text) => {
    const value = text.trim() === "" ? false : parse(text);
    if (value === false || Number.isNaN(value)) throw new InvalidArgumentError(`Expected ${expected}.`);
    return value;
  });
}

export function count(flags: string, description: string, least = 1, most = 2 ** 24): Option {
  return numeric(flag(flags, description), `a whole number from ${least} to ${most}`, (text) => {
    return Number.isInteger(Number(text)) && Number(text) >= least && Number(text) <= most && Number(text);
  });
}

export function duration(flags: string, description: string): Option {
  return numeric(flag(flags, description), "seconds, or a duration such as 5m", parseDuration);
}

/** Several values, from repeating the flag or separated by commas. */
export function repeatable(flags: string, description: string): Option {
  return flag(flags, description).argParser((text, earlier: string[] = []) => {
    const values = text
      .split(",")
      .map((value) => value.trim())
      .filter(Boolean);
    if (values.length === 0) throw new InvalidArgumentError("Expected a value.");
    return [...earlier, ...values];
  });
}

export interface ModelFlags
  extends Pick<
    NamedOptions,
    | "pool"
    | "threads"
    | "gpu"
    | "kernels"
    | "draft"
    | "mmproj"
    | "lora"
    | "chatTemplate"
    | "cacheConversations"
  > {
  ctx?: number;
  levers?: "auto" | "stock";
  ramCache?: number;
  diskCache?: number;
}

export function modelFlags(command: Command): Command {
  return command
    .addOption(count("-c, --ctx <tokens>", "one conversation's room (default: fitted to the machine)", 16))
    .addOption(count("--pool <tokens>", "the room that running conversations share (default: --ctx)"))
    .addOption(count("-t, --threads <count>", "compute threads (default: the usable cores)", 1, 512))
    .addOption(
      flag("--gpu <mode>", "use a GPU if there is one, insist, or never").choices(["auto", "on", "off"]),
    )
    .addOption(flag("--chat-template <file>", "a Jinja template to use in place of the model's"))
    .addOption(
      flag("--draft <model>", "a smaller model that guesses for it, or off (default: the profile's)"),
    )
    .addOption(
      flag(
        "--mmproj <file>",
        "the projector that encodes images, or off (default: the one beside the model)",
      ),
    )
    .addOption(repeatable("--lora <file[:scale]>", "a GGUF adapter or a PEFT folder; repeat it for several"))
    .addOption(flag("--kernels <kind>", "stock turns off our CPU kernels").choices(["auto", "stock"]))
    .addOption(
      flag("--levers <kind>", "stock turns off shared prefixes, forced tokens and drafts").choices([
        "auto",
        "stock",
      ]),
    )
    .addOption(
      count("--ram-cache <MiB>", "for idle conversations (default: an eighth of memory, at most 8192)", 0),
    )
    .addOption(count("--disk-cache <MiB>", "for system-and-tools prefixes (default: 4096)", 0))
    .addOption(flag("--cache-conversations", "keep conversations in the disk cache too"));
}

export function modelOptions({
  ctx,
  pool,
  threads,
  gpu,
  kernels,
  levers,
  draft,
  mmproj,
  lora,
  chatTemplate,
  ramCache,
  diskCache,
  cacheConversations,
}: ModelFlags): NamedOptions {
  return {
    context: ctx,
    pool,
    threads,
    gpu,
    kernels,
    levers,
    draft,
    mmproj,
    lora,
    chatTemplate,
    ramCacheMib: ramCache,
    diskCacheMib: diskCache,
    cacheConversations,
  };
}

export interface SamplingFlags {
  system?: string;
  temperature?: number;
  maxTokens?: number;
  seed?: number;
}

export function samplingFlags(command: Command): Command {
  return command
    .addOption(flag("-s, --system <text>", "a system message"))
    .addOption(
      numeric(flag("--temperature <number>", "0 always takes the likeliest token"), "a number", Number),
    )
    .addOption(count("--max-tokens <count>", "the longest reply"))
    .addOption(count("--seed <number>", "makes sampling repeatable", 0, Number.MAX_SAFE_INTEGER));
}
