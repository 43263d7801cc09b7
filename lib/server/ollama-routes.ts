import { Router } from "express";
import { embed } from "../chat/embeddings.js";
import { invalidField, LlamaloopError, toLlamaloopError } from "../errors.js";
import { removeFetched } from "../models/catalog.js";
import type { Progress } from "../models/progress.js";
import { hubSource, pull } from "../models/resolve.js";
import { parseFields } from "../protocols/fields.js";
import {
  nanoseconds,
  OLLAMA,
  translateOllamaChat,
  translateOllamaGenerate,
} from "../protocols/ollama/generate.js";
import {
  EmbedFields,
  LegacyEmbedFields,
  NameFields,
  OLLAMA_VERSION,
  pullFrame,
  runningFrame,
  showFrame,
  tagFrame,
} from "../protocols/ollama/models.js";
import type { Frame } from "../protocols/protocol.js";
import { FrameStream } from "./http.js";
import { type Exchange, Routes } from "./route.js";
import type { Service } from "./service.js";

const PROGRESS_INTERVAL_MS = 100;

/** The one route that downloads. It takes hub names only, never a path. */
async function pullModel(service: Service, { call, body, response }: Exchange): Promise<Frame | undefined> {
  const { model = "", stream = true } = parseFields(NameFields, body);
  const source = hubSource(model);
  if (!source)
    throw invalidField("model", "expected a profile, or a Hugging Face repository as owner/repo[:quant]");
  let lines: FrameStream | undefined;
  let lastSent = 0;
  const send = (frame: Frame): void => void lines?.send([frame])?.catch(() => {});
  const onProgress = (progress: Progress): void => {
    if (progress.completed < progress.total && Date.now() - lastSent < PROGRESS_INTERVAL_MS) return;
    lastSent = Date.now();
    send(pullFrame(progress));
  };
  try {
    await service.admitted(call, 1, async () => {
      if (stream) lines = new FrameStream(response, call, service.heartbeatMs);
      send({ status: "pulling manifest" });
      const path = await pull(source, { onProgress, signal: call.controller.signal });
      await service.pool.add({
        name: service.pool.findExact(model)?.name ?? model.replace(/:latest$/, ""),
        path,
      });
    });
    send({ status: "success" });
    return stream ? undefined : { status: "success" };
  } catch (error) {
    if (!lines) throw error;
    return void send(OLLAMA.errorBody(toLlamaloopError(error)));
  } finally {
    lines?.end(true);
  }
}

async function deleteModel({ pool }: Service, { body }: Exchange): Promise<Frame> {
  const { model = "" } = parseFields(NameFields, body);
  const served = pool.findExact(model);
  if (!served) throw new LlamaloopError("model_not_found", "model not found", { param: "model" });
  const isAdapter = pool.cardOf(model).name !== served.name;
  const source = isAdapter ? undefined : hubSource(served.name);
  if (!source) throw invalidField("model", "it is the operator's own file, which this server never deletes");
  await pool.remove(served);
  await removeFetched(source);
  return {};
}

export function ollamaRoutes(service: Service): Router {
  const routes = new Routes(service, OLLAMA);
  const { pool } = service;
  const router = Router();
  router.post("/api/chat", routes.reply(translateOllamaChat));
  router.post("/api/generate", routes.reply(translateOllamaGenerate));
  router.get(
    "/api/version",
    routes.handle(() => ({ version: OLLAMA_VERSION }), "keyed"),
  );
  router.get(
    "/api/tags",
    routes.handle(() => ({ models: pool.cards.map(tagFrame) })),
  );
  router.get(
    "/api/ps",
    routes.handle(() => ({
      models: pool.models.flatMap(({ card, expires, loaded }) =>
        loaded ? [runningFrame(card, expires, loaded.engine.facts.gpuLayers > 0)] : [],
      ),
    })),
  );
  router.post(
    "/api/show",
    routes.handle(({ body }) => showFrame(pool.cardOf(parseFields(NameFields, body).model))),
  );
  router.post(
    "/api/pull",
    routes.handle((exchange) => pullModel(service, exchange)),
  );
  router.delete(
    "/api/delete",
    routes.handle((exchange) => deleteModel(service, exchange)),
  );
  router.post(
    "/api/embed",
    routes.handle(({ call, body }) => {
      const {
        model,
        input = [],
        keep_alive: keepAliveMs,
        truncate = true,
        dimensions,
      } = parseFields(EmbedFields, body);
      const started = performance.now();
      return service.withModel(call, { model, keepAliveMs }, async (lease) => {
        const { vectors, tokens } = await embed(lease.model.engine, input, {
          truncate,
          dimensions,
          signal: call.controller.signal,
        });
        return {
          model: lease.name,
          embeddings: vectors.map((vector) => [...vector]),
          total_duration: nanoseconds(performance.now() - started),
          load_duration: nanoseconds(lease.loadMs),
          prompt_eval_count: tokens,
        };
      });
    }),
  );
  router.post(
    "/api/embeddings",
    routes.handle(({ call, body }) => {
      const {
        model,
        prompt,
        truncate = true,
        keep_alive: keepAliveMs,
      } = parseFields(LegacyEmbedFields, body);
      return service.withModel(call, { model, keepAliveMs }, async (lease) => ({
        embedding: [
          ...((await embed(lease.model.engine, prompt ? [prompt] : [], { truncate })).vectors[0] ?? []),
        ],
      }));
    }),
  );
  return router;
}
