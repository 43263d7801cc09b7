import { Router } from "express";
import { z } from "zod";
import { invalidField, LlamaloopError } from "../errors.js";
import { parseFields } from "../protocols/fields.js";
import type { Frame } from "../protocols/protocol.js";
import { RESPONSES, type ResponseMemory, translateResponse } from "../protocols/responses/request.js";
import type { StoredResponse } from "../protocols/responses/store.js";
import { sendReply } from "./http.js";
import { type Exchange, Routes } from "./route.js";
import type { Service } from "./service.js";

const PageFields = z.object({
  limit: z.coerce.number().int().min(1).max(100).default(20),
  order: z.enum(["asc", "desc"]).default("desc"),
  after: z.string().optional(),
});

export function storedMemory({ responses }: Service, scope: string): ResponseMemory {
  return {
    newId: () => responses.newId(),
    find: (id) => responses.get(scope, id),
    keep(response, isStored) {
      // One that was deleted while it ran stays deleted.
      if (isStored && (response.isRunning || responses.get(scope, response.id)))
        responses.set(scope, response);
    },
  };
}

function inputPage({ input }: StoredResponse, query: unknown): Frame {
  const { limit, order, after } = parseFields(PageFields, query);
  const all = order === "asc" ? input : input.toReversed();
  const start = all.findIndex(({ id }) => id === after) + 1;
  if (after && start === 0) throw invalidField("after", "no input item has this id");
  const data = all.slice(start, start + limit);
  return {
    object: "list",
    data,
    first_id: data[0]?.id ?? null,
    last_id: data.at(-1)?.id ?? null,
    has_more: start + limit < all.length,
  };
}

export function responsesRoutes(service: Service): Router {
  const routes = new Routes(service, RESPONSES);
  const stored = ({ call, request }: Exchange): StoredResponse => {
    const found = service.responses.get(call.scope, String(request.params.id));
    if (!found) throw new LlamaloopError("not_found", "no such response is stored here");
    return found;
  };

  const router = Router();
  router.post(
    "/v1/responses",
    routes.handle(({ call, body, response }) => {
      const translation = translateResponse(body, storedMemory(service, call.scope));
      call.responseId = translation.id;
      if (!translation.isBackground || translation.stream)
        return sendReply(service, call, translation, response);
      // It outlives its connection; the client polls for it.
      return new Promise<Frame>((resolve, reject) => {
        service
          .reply(call, translation, { begin: (writer) => resolve(writer.whole()), send: () => undefined })
          .catch(reject);
      });
    }),
  );
  router.post(
    "/v1/responses/input_tokens",
    routes.handle(({ call, body }) => {
      const { model, requests } = translateResponse(body, storedMemory(service, call.scope));
      return service.withModel(call, { model: service.pool.nameForText(model) }, async (lease) => ({
        object: "response.input_tokens",
        input_tokens: await lease.model.countTokens(
          { ...requests[0], scope: call.scope },
          call.controller.signal,
        ),
      }));
    }),
  );
  router.get(
    "/v1/responses/:id",
    routes.handle((exchange) => stored(exchange).snapshot()),
  );
  router.get(
    "/v1/responses/:id/input_items",
    routes.handle((exchange) => inputPage(stored(exchange), exchange.request.query)),
  );
  router.post(
    "/v1/responses/:id/cancel",
    routes.handle(async (exchange) => {
      const { id, snapshot } = stored(exchange);
      await service.cancel(exchange.call.scope, id);
      return snapshot();
    }),
  );
  router.delete(
    "/v1/responses/:id",
    routes.handle((exchange) => {
      const { id } = stored(exchange);
      return { id, object: "response.deleted", deleted: service.responses.delete(exchange.call.scope, id) };
    }),
  );
  return router;
}
