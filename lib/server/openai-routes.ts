import { Router } from "express";
import { z } from "zod";
import { embed, rerank } from "../chat/embeddings.js";
import { invalidField } from "../errors.js";
import type { ModelCard } from "../models/card.js";
import { list, ModelName, optional, parseFields } from "../protocols/fields.js";
import { translateChat } from "../protocols/openai/chat.js";
import { translateCompletion } from "../protocols/openai/completions.js";
import {
  EmbeddingFields,
  embeddingsFrame,
  RerankFields,
  rerankFrame,
} from "../protocols/openai/embeddings.js";
import { OPENAI } from "../protocols/openai/errors.js";
import type { Frame } from "../protocols/protocol.js";
import { Routes } from "./route.js";
import type { Service } from "./service.js";

const LONGEST_TEXT = 2 << 20;
const TokenizeFields = z.object({
  model: ModelName,
  content: z.string().max(LONGEST_TEXT, `the limit is ${LONGEST_TEXT} characters`),
  add_special: optional(z.boolean()),
  parse_special: optional(z.boolean()),
  with_pieces: optional(z.boolean()),
});
const DetokenizeFields = z.object({ model: ModelName, tokens: list(z.int().min(0)) });

/** OpenAI's fields, Anthropic's for the same route, and ours. */
function modelFrame(card: ModelCard): Frame {
  return {
    id: card.name,
    object: "model",
    created: Math.floor(card.modified.getTime() / 1000),
    owned_by: "llamaloop",
    type: "model",
    display_name: card.name,
    created_at: card.modified.toISOString(),
    context_length: card.contextTokens,
    max_model_len: card.contextTokens,
    max_input_tokens: card.contextTokens,
    max_tokens: card.contextTokens,
    capabilities: null,
    input_modalities: card.capabilities.includes("vision") ? ["text", "image"] : ["text"],
    features: card.capabilities,
    tool_support: card.toolSupport,
    dialect: card.dialect,
  };
}

export function openAiRoutes(service: Service): Router {
  const routes = new Routes(service, OPENAI);
  const { pool } = service;
  const router = Router();
  router.post("/v1/chat/completions", routes.reply(translateChat));
  router.post("/v1/completions", routes.reply(translateCompletion));
  router.get(
    "/v1/models",
    // Codex reads `models`. An entry there would replace its own instructions.
    routes.handle(() => ({ object: "list", data: pool.cards.map(modelFrame), has_more: false, models: [] })),
  );
  router.get(
    "/v1/models/*id",
    routes.handle(({ request }) => modelFrame(pool.cardOf([request.params.id].flat().join("/")))),
  );

  router.post(
    "/v1/embeddings",
    routes.handle(({ call, body }) => {
      const fields = parseFields(EmbeddingFields, body);
      const options = { ...fields, signal: call.controller.signal };
      return service.withModel(call, { model: fields.model }, async ({ model, name }) =>
        embeddingsFrame(fields, name, await embed(model.engine, fields.input, options)),
      );
    }),
  );
  router.post(
    "/v1/rerank",
    routes.handle(({ call, body }) => {
      const fields = parseFields(RerankFields, body);
      const options = { ...fields, signal: call.controller.signal };
      return service.withModel(call, { model: fields.model }, async ({ model, name }) =>
        rerankFrame(fields, name, await rerank(model.engine, fields.query, fields.documents, options)),
      );
    }),
  );

  router.post(
    "/tokenize",
    routes.handle(({ call, body }) => {
      const {
        model,
        content,
        add_special,
        parse_special = true,
        with_pieces,
      } = parseFields(TokenizeFields, body);
      return service.withModel(call, { model }, async ({ model: { engine } }) => {
        const { vocabulary, facts } = engine;
        const inner = await engine.tokenize(parse_special ? vocabulary.splitPrompt(content) : [content]);
        const tokens = add_special ? [...facts.opening, ...inner, ...facts.closing] : [...inner];
        return { tokens: with_pieces ? tokens.map((id) => ({ id, piece: vocabulary.text(id) })) : tokens };
      });
    }),
  );
  router.post(
    "/detokenize",
    routes.handle(({ call, body }) => {
      const { model, tokens } = parseFields(DetokenizeFields, body);
      return service.withModel(call, { model }, async ({ model: { engine } }) => {
        const { vocabulary } = engine;
        if (tokens.some((token) => token >= vocabulary.size))
          throw invalidField("tokens", `the vocabulary has ${vocabulary.size}`);
        return { content: Buffer.concat(tokens.map((token) => vocabulary.bytes(token))).toString() };
      });
    }),
  );
  return router;
}
