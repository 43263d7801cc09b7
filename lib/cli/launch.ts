import { once } from "node:events";
import { constants } from "node:os";
import { basename } from "node:path";
import spawn from "cross-spawn";
import which from "which";
import { z } from "zod";
import { invalidField, LlamaloopError } from "../errors.js";
import { ModelPool } from "../models/pool.js";
import { Server } from "../server/server.js";
import { Service } from "../server/service.js";
import { AGENTS, type Target } from "./agents.js";
import { modelOptions } from "./flags.js";
import { describe } from "./inspect.js";
import type { TalkFlags } from "./run.js";
import { addModels } from "./serve.js";
import { notify } from "./terminal.js";

/** Agents insist on a key, and a server without keys takes any. */
const ANY_KEY = "llamaloop";
const ADVISED_CONTEXT = 65_536;

interface LaunchFlags extends TalkFlags {
  url?: string;
  port: number;
  apiKey?: string;
  print?: boolean;
}

type Served = Omit<Target, "apiKey">;

const Listing = z.object({
  data: z.array(
    z.object({
      id: z.string(),
      owned_by: z.literal("llamaloop"),
      context_length: z.int(),
      features: z.array(z.string()),
    }),
  ),
});

/** The wanted model on a running server. What is on the usual port may be anything, and is then passed over. */
async function findRunning({
  url: given,
  port,
  model,
  apiKey = ANY_KEY,
}: LaunchFlags): Promise<Served | undefined> {
  const url = given?.replace(/\/+(v1\/*)?$/, "") ?? `http://127.0.0.1:${port}`;
  const response = await fetch(`${url}/v1/models`, {
    headers: { authorization: `Bearer ${apiKey}` },
    signal: AbortSignal.timeout(5000),
  }).catch(() => undefined);
  const models = Listing.safeParse(await response?.json().catch(() => undefined)).data?.data;
  const names = model && [model, basename(model).replace(/\.gguf$/i, "")];
  const found = models?.find(
    ({ id, features }) => features.includes("tools") && (!names || names.includes(id)),
  );
  if (found) return { url, model: found.id, contextTokens: found.context_length };
  if (given === undefined) return undefined;
  const problem = models
    ? `it serves no chat model${model ? ` called ${model}` : ""}`
    : response?.status === 401
      ? "it needs --api-key"
      : "no llamaloop server is ready there";
  throw invalidField("--url", problem);
}

/** In this process, so that it ends with the agent. */
async function startServer(flags: LaunchFlags): Promise<[Served, Server]> {
  const pool = new ModelPool({ ...modelOptions(flags), cacheConversations: true, onNotice: notify });
  await addModels(pool, { model: flags.model ? [flags.model] : [] });
  const service = new Service(pool, { apiKeys: flags.apiKey ? [flags.apiKey] : [] });
  const server = await Server.listen(service, { port: 0, host: "127.0.0.1" });
  service.state = "ready";
  const { name, contextTokens, adapters } = pool.find(undefined).card;
  return [{ url: server.url, model: adapters.find(Boolean) ?? name, contextTokens }, server];
}

async function describeServer(flags: LaunchFlags): Promise<Served> {
  const [{ name }, { engine }] = await describe(flags);
  notify(`No server is running. These settings are for \`llamaloop serve\` with the same flags.`);
  return { url: `http://127.0.0.1:${flags.port}`, model: name, contextTokens: engine.facts.contextTokens };
}

const quoted = (word: string): string =>
  /^[\w./:=@-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

async function runAgent(program: string, args: string[], env: Record<string, string>): Promise<number> {
  const child = spawn(program, args, { stdio: "inherit", env: { ...process.env, ...env } });
  // The terminal sends Ctrl-C to the agent too, which decides what it means.
  process.on("SIGINT", () => {});
  for (const signal of ["SIGTERM", "SIGHUP"] as const) process.on(signal, () => child.kill(signal));
  const [status, signal] = (await once(child, "exit")) as [number | null, NodeJS.Signals];
  return status ?? 128 + constants.signals[signal];
}

export async function launch(
  name: keyof typeof AGENTS,
  ownArgs: string[],
  flags: LaunchFlags,
): Promise<void> {
  const { title, npmPackage, leastContext, settings } = AGENTS[name];
  const program = flags.print ? name : await which(name, { nothrow: true });
  if (!program)
    throw new LlamaloopError("not_found", `${title} is not installed; run \`npm install -g ${npmPackage}\``);

  const running = await findRunning(flags);
  const [served, server] = running
    ? [running]
    : flags.print
      ? [await describeServer(flags)]
      : await startServer(flags);
  try {
    if (served.contextTokens < leastContext) {
      const advice = running ? "restart the server with" : "choose a model that was trained on more, or add";
      throw new LlamaloopError(
        "context_length_exceeded",
        `${title} needs a context of ${leastContext} tokens or more, and ${served.model} has ${served.contextTokens}; ${advice} --ctx ${ADVISED_CONTEXT}`,
      );
    }
    const { env, args } = settings({ ...served, apiKey: flags.apiKey ?? ANY_KEY });
    if (flags.print) {
      const lines = Object.entries(env).map(([key, value]) => `${key}=${quoted(value)}`);
      return console.log([...lines, [name, ...args, ...ownArgs].map(quoted).join(" ")].join(" \\\n"));
    }
    notify(
      `Running ${title} on ${served.model} at ${served.url}, with a context of ${served.contextTokens}.`,
    );
    process.exitCode = await runAgent(program, [...args, ...ownArgs], env);
  } finally {
    await server?.close();
  }
}
