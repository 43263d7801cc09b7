import { destination, pino } from "pino";
import { invalidField, messageOf } from "../errors.js";
import { listFetched } from "../models/catalog.js";
import { listOllamaModels } from "../models/ollama-store.js";
import { ModelPool } from "../models/pool.js";
import { type LocalModel, nameOfSource, resolveDefaultModel, resolveModel } from "../models/resolve.js";
import { isLoopback } from "../server/access.js";
import { Server } from "../server/server.js";
import { Service } from "../server/service.js";
import { type ModelFlags, modelOptions } from "./flags.js";
import { describeBackend, notify, withProgress } from "./terminal.js";

/** Under the 30 s that Kubernetes allows before it kills. */
const DEFAULT_DRAIN_MS = 25_000;

interface ServeFlags extends ModelFlags {
  model?: string[];
  all?: boolean;
  port: number;
  host: string;
  apiKey?: string[];
  allowNoKey?: boolean;
  allowOrigin?: string[];
  allowHost?: string[];
  keepAlive?: number;
  memory?: number;
  maxQueue?: number;
  maxBody?: number;
  maxConnections?: number;
  drain?: number;
  replica?: string;
  logLevel: string;
}

export async function addModels(
  pool: ModelPool,
  { model: named = [], all }: Pick<ServeFlags, "model" | "all">,
): Promise<void> {
  await withProgress(async (onProgress) => {
    const locals: LocalModel[] = [];
    for (const model of named) locals.push(await resolveModel(model, { onProgress }));
    const twin = locals.find((a) =>
      locals.some((b) => a.name.toLowerCase() === b.name.toLowerCase() && a.path !== b.path),
    );
    if (twin) throw invalidField("--model", `two models would both be called ${twin.name}`);
    for (const { source, path } of all ? await listFetched() : []) {
      if (!locals.some((local) => local.path === path)) locals.push({ name: nameOfSource(source), path });
    }
    const ollamas = all ? await listOllamaModels() : [];
    if (locals.length === 0) locals.push(...ollamas.splice(0, 1));
    if (locals.length === 0) locals.push(await resolveDefaultModel(console.log, { onProgress }));
    for (const local of locals) await pool.add(local, onProgress);
    // Ollama has models that only its own engine runs.
    for (const local of ollamas)
      if (!pool.findExact(local.name))
        await pool
          .add(local, onProgress)
          .catch((error) => notify(`Leaving out ${local.name}: ${messageOf(error)}`));
  });
  pool.answersToAnyName = pool.models.length === 1;
}

function stopOnSignals(server: Server, drainMs: number): void {
  const stop = (): void => {
    // A second signal does not wait.
    if (server.service.state === "draining") process.exit(1);
    void server.close(Math.min(drainMs, 2 ** 31 - 1)).then(() => process.exit(0));
  };
  process.on("SIGTERM", stop).on("SIGINT", stop);
}

export async function serve(flags: ServeFlags): Promise<void> {
  if (!isLoopback(flags.host) && !flags.apiKey && !flags.allowNoKey) {
    throw invalidField(
      "--host",
      `${flags.host} can be reached from other machines; add --api-key, or --allow-no-key`,
    );
  }
  if (!/^[a-z0-9-]{0,32}$/i.test(flags.replica ?? ""))
    throw invalidField("--replica", "expected up to 32 letters, digits or hyphens");
  const logger = pino(
    { level: flags.logLevel, base: null, formatters: { level: (level) => ({ level }) } },
    destination({ dest: 2, sync: false }),
  );
  const pool = new ModelPool({
    ...modelOptions(flags),
    onNotice: (line) => logger.error(line),
    keepAliveMs: flags.keepAlive,
    memoryMib: flags.memory,
  });
  const service = new Service(pool, {
    apiKeys: flags.apiKey,
    allowOrigins: flags.allowOrigin,
    allowHosts: [flags.host, ...(flags.allowHost ?? [])],
    maxQueue: flags.maxQueue,
    maxBodyMib: flags.maxBody,
    replica: flags.replica,
    logger,
  });
  const server = await Server.listen(service, flags);
  console.log(`Listening on ${server.url}`);
  await addModels(pool, flags);

  service.metrics.watchProcess();
  stopOnSignals(server, flags.drain ?? DEFAULT_DRAIN_MS);
  service.state = "ready";
  for (const { card, loaded } of pool.models) {
    const tools = card.dialect
      ? `, ${card.toolSupport} tool calls${card.toolSupport === "native" ? ` (${card.dialect})` : ""}`
      : "";
    const where = loaded ? `on ${describeBackend(loaded.engine)}` : "on demand";
    console.log(`Serving ${card.name} ${where}: ${card.quantization}, context ${card.contextTokens}${tools}`);
  }
  console.log(
    `Ready. OpenAI clients: ${server.url}/v1  Anthropic and Ollama clients: ${server.url}  Playground: ${server.url}/playground`,
  );
}
