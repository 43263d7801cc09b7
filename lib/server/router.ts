import { Router } from "express";
import { ANTHROPIC, translateCount, translateMessages } from "../protocols/anthropic.js";
import { OPENAI } from "../protocols/openai/errors.js";
import { ollamaRoutes } from "./ollama-routes.js";
import { openAiRoutes } from "./openai-routes.js";
import { responsesRoutes } from "./responses-routes.js";
import { Routes } from "./route.js";
import type { Service } from "./service.js";

function anthropicRoutes(service: Service): Router {
  const routes = new Routes(service, ANTHROPIC);
  const countTokens = routes.handle(({ call, body }) => {
    const { model, request } = translateCount(body);
    return service.withModel(call, { model: service.pool.nameForText(model) }, async (lease) => ({
      input_tokens: await lease.model.countTokens({ ...request, scope: call.scope }, call.controller.signal),
    }));
  });
  return Router()
    .post("/v1/messages", routes.reply(translateMessages))
    .post("/v1/messages/count_tokens", countTokens);
}

/** Every API's routes. Requests for other paths pass through untouched. */
export function apiRouter(service: Service): Router {
  const preflight = new Routes(service, OPENAI).handle(({ request, response }) => {
    response.status(204).set({
      "access-control-allow-methods": "GET, POST, DELETE",
      "access-control-allow-headers": request.headers["access-control-request-headers"] ?? "",
      "access-control-max-age": "600",
    });
    response.end();
  }, "open");
  return Router()
    .options(/^\/(v1\/|api\/|(de)?tokenize$)/, preflight)
    .use(openAiRoutes(service), responsesRoutes(service), anthropicRoutes(service), ollamaRoutes(service));
}
